"""Exporting an IP-Adapter: its files, and finding its image encoder."""

import shutil
from pathlib import Path

import pytest
import torch

from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.export import export_model
from ortdiffusion.export.contents import read_contents
from ortdiffusion.export.job import open_model
from ortdiffusion.export.models.stable_diffusion.unet import UNet
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.plan import make_plan
from ortdiffusion.export.sources.source import Component, open_folder
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.engine.providers import PROVIDERS
from ortdiffusion.runtime.models.ip_adapter import blocks_of
from tests.support import ip_adapters
from tests.support.checkpoints import parameters_of
from tests.support.configs import SMALL
from tests.support.ip_adapters import ENCODER, encoder_tensors, save, write_encoder
from tests.support.paths import DEMO_SOURCE, read_json, write_json
from tests.support.single_files import write_hollow, write_published

QUICK = {"slim": False, "validate": "none", "provider": "cpu"}
PLAIN, PLUS = "sd15.bin", "sd15-plus.safetensors"


@pytest.fixture(scope="module")
def files(small):
    return small(ip_adapters.write)


def tensors(**options):
    return ip_adapters.tensors_for(SMALL["sd15"][1]["unet"], **options)


def plan_of(file, **options):
    chosen = ExportOptions(**options)
    source = open_model(file, chosen)
    contents = read_contents(source, chosen)
    return make_plan(source, contents, chosen, PROVIDERS["cpu"])


def weights(folder, part="image_encoder"):
    return Manifest.read(folder).files[f"{part}/model.onnx.data"]


@pytest.mark.parametrize(
    ("name", "precision", "bound"),
    [(PLAIN, "fp32", 1e-5), (PLUS, "fp16", 5e-3), (PLUS, "int8", 0.05)],
)
def test_each_graph_is_validated(files, exported, name, precision, bound):
    manifest = Manifest.read(exported(files / name, precision=precision))
    assert (manifest.kind, manifest.add_on.scale) == ("ip-adapter", 1)
    assert {(part.role, part.precision) for part in manifest.parts.values()} == {
        ("hint", precision)
    }
    errors = manifest.validation.graph_errors
    assert errors.keys() == {"image_encoder", "ip_adapter"} and max(errors.values()) < bound


def test_plus_neither_stores_nor_needs_the_layers_that_it_does_not_read(files, exported):
    unread = ("layers.2.", "post_layernorm", "visual_projection", "position_ids")
    kept = {n: v for n, v in encoder_tensors().items() if not any(each in n for each in unread)}
    write_json(Path("cut/config.json"), ENCODER)
    save(Path("cut/model.safetensors"), kept)
    folder = export_model(files / PLUS, "out", image_encoder="cut", **QUICK)
    assert weights(folder) == weights(exported(files / PLUS, slim=False, validate="none"))
    stored = Manifest.read(folder).parts["image_encoder"].weight_bytes["fp32"]
    assert stored == sum(each.nbytes for each in kept.values())


def test_a_whole_clip_on_the_hub_serves_as_the_encoder_and_keeps_its_licence(hub, files, exported):
    config = {"architectures": ["CLIPModel"], "vision_config": ENCODER | {"projection_dim": 512}}
    write_json(Path("clip/config.json"), config | {"projection_dim": ENCODER["projection_dim"]})
    text = {"logit_scale": torch.ones(()), "text_projection.weight": torch.ones(24, 8)}
    save(Path("clip/model.safetensors"), encoder_tensors() | text)
    Path("clip/README.md").write_text("---\nlicense: mit\n---\n")
    save(Path("own/a.bin"), tensors())
    Path("own/README.md").write_text("---\nlicense: apache-2.0\n---\n")
    hub.repositories |= {"laion/clip": Path("clip").absolute(), "me/own": Path("own").absolute()}
    folder = export_model("me/own/a.bin", image_encoder="laion/clip", provider="cpu", slim=False)
    assert weights(folder) == weights(exported(files / PLAIN, slim=False, validate="none"))
    licences = {source: each.name for source, each in Manifest.read(folder).licences.items()}
    assert licences == {"laion/clip": "mit", "me/own/a.bin": "apache-2.0"}


@pytest.fixture
def h94(hub):
    """As published, an adapter may lie beside the encoder that it doesn't use."""
    folder = hub.repositories["h94/IP-Adapter"] = Path("hub-copy").absolute()
    write_encoder(folder / "models/image_encoder", projection_dim=1024)
    write_encoder(folder / "sdxl_models/image_encoder", projection_dim=1280)
    save(folder / "models/h.safetensors", tensors(features=1024))
    save(folder / "models/g.safetensors", tensors(features=1280))
    save(folder / "sdxl_models/h.bin", tensors(features=1024))
    return folder


@pytest.mark.parametrize(
    ("name", "encoder"),
    [
        ("models/h.safetensors", "models"),
        ("models/g.safetensors", "sdxl_models"),
        ("sdxl_models/h.bin", "models"),
    ],
)
def test_the_encoder_that_fits_is_found_in_a_clone_a_mirror_or_the_original(
    hub, h94, name, encoder
):
    def downloaded():
        return [(repository, file) for repository, file, _ in hub.downloads if "model.s" in file]

    expected = weights(export_model(h94 / name, "from-clone", **QUICK))
    assert not hub.downloads
    hub.repositories["me/mirror"] = h94
    assert weights(export_model(f"me/mirror/{name}", "from-mirror", **QUICK)) == expected
    assert downloaded() == [("me/mirror", f"{encoder}/image_encoder/model.safetensors")]
    alone = Path("downloads/deep", Path(name).name)
    alone.parent.mkdir(parents=True)
    assert weights(export_model(shutil.copy(h94 / name, alone), "alone", **QUICK)) == expected
    assert downloaded()[1:] == [("h94/IP-Adapter", f"{encoder}/image_encoder/model.safetensors")]
    hub.down = True
    for source in (alone, f"me/mirror/{name}"):
        assert weights(export_model(source, "again", offline=True, force=True, **QUICK)) == expected


def test_a_missing_or_wrong_encoder_is_refused_with_the_remedy(hub, files):
    large, odd = save(Path("a/h.bin"), tensors(features=1024)), save(Path("a/odd.bin"), tensors())
    lone = save(Path("encoder.safetensors"), encoder_tensors())
    for file, named, message in [
        (large, None, "needs the image encoder ViT-H"),
        (odd, None, "neither ViT-H nor ViT-bigG gives"),
        (large, files / "image_encoder", "reads 1024 features, as ViT-H gives, .* gives 24"),
        (odd, DEMO_SOURCE / "text_encoder", "isn't CLIP's image encoder"),
        (odd, large, "doesn't hold CLIP's image encoder"),
        (odd, lone, "its config isn't known"),
    ]:
        with pytest.raises(ModelError, match=f"{message}.*`image_encoder`") as refusal:
            export_model(file, "out", image_encoder=named, **QUICK)
        assert refusal.value.field == "image_encoder"
    with pytest.raises(InputError, match="`image_encoder` has no effect"):
        export_model(DEMO_SOURCE, "out", image_encoder=files / "image_encoder", **QUICK)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"ip_adapter.0.to_q_lora.down.weight": (4, 16)}, "FaceID"),
        ({"image_proj.proj.2.weight": (128, 1024)}, "FaceID"),
        ({"image_proj.proj.2.weight": (32, 40), "image_proj.proj.3.weight": (32,)}, "full-face"),
        ({"image_proj.proj_in.weight": (48, 512)}, "InstantID"),
        ({"ip_adapter.0.to_k_ip.weight": (16, 32)}, "for a transformer"),
        ({"ip_adapter.1.to_k_ip.weight": None}, "missing or unknown layers"),
        ({"ip_adapter.3.to_k_ip.weight": None}, "unexpected tensors.*ip_adapter.3.to_v_ip"),
        ({"ip_adapter.3.to_v_ip.weight": None}, "lack ip_adapter.3.to_v_ip"),
        ({"image_proj.pos_emb.weight": (10, 40)}, "unexpected tensors.*pos_emb"),
    ],
)
def test_other_kinds_are_refused_with_the_cause(files, changes, cause):
    shapes = {name: each.shape for name, each in tensors(plus=True).items()} | changes
    file = save(Path("a.bin"), {name: torch.ones(shape) for name, shape in shapes.items() if shape})
    with pytest.raises(ModelError, match=f"{cause}.*Use a plain, plus or plus-face"):
        export_model(file, "out", image_encoder=files / "image_encoder", **QUICK)


@pytest.mark.parametrize("name", ["sd15", "sd15-plus", "sdxl-vit-h", "sdxl-plus-vit-h"])
def test_the_published_tensors_are_all_taken_and_fit_their_unet(
    name, checkpoint_keys, model_configs
):
    lists, model, is_plus = checkpoint_keys / "ip-adapters", name[:4], "plus" in name
    file = write_published(Path("a.safetensors"), lists / f"{name}.txt")
    write_json(
        Path("image_encoder/config.json"),
        read_json(model_configs / "ip-adapter-encoder/config.json"),
    )
    write_published(Path("image_encoder/model.safetensors"), lists / "encoder-vit-h.txt")
    plan = plan_of(file)
    encoder, own = plan.contents.networks.values()
    own.check_weights()
    encoder.check_weights()
    assert plan.contents.family_name == {"sd15": "sd", "sdxl": "sdxl"}[model]
    assert encoder.feature_shape == ([257, 1280] if is_plus else [1024])
    assert (plan.parts["image_encoder"].stored_bytes == 4 * 632_076_800) != is_plus
    unet = UNet(Component(open_folder(model_configs / model), "unet"))
    widths = [block.width for block in blocks_of(unet.weights.layer_shapes())]
    assert widths == [width for key, width in own.interface().items() if key.startswith("key_")]
    assert own.interface()["tokens"] == (16 if is_plus else 4)


@pytest.mark.parametrize("name", ["ip-adapter-encoder", "ip-adapter-encoder-bigg"])
def test_a_published_encoder_in_one_file_gets_its_published_config(name, model_configs):
    config = ENCODER | read_json(model_configs / name / "config.json")
    shapes = {key: list(each.shape) for key, each in parameters_of(config).items()}
    file = save(Path("a.bin"), tensors(features=config["projection_dim"]))
    plan = plan_of(file, image_encoder=write_hollow(Path("clip_vision.safetensors"), shapes))
    encoder = plan.contents.networks["image_encoder"]
    encoder.check_weights()
    sizes = [key for key in (*ENCODER, "layer_norm_eps") if key != "architectures"]
    assert {key: getattr(encoder.config, key) for key in sizes} == {
        key: config[key] for key in sizes
    }
