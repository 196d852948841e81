import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from ortdiffusion.errors import DownloadError, ModelError
from ortdiffusion.export import export_model
from ortdiffusion.export.sources.presets import PRESETS
from ortdiffusion.manifest import Manifest
from ortdiffusion.runtime.engine.providers import PROVIDERS
from tests.support.checkpoints import edit_tensors
from tests.support.hub import COMMIT
from tests.support.paths import edit_json, write_json

SD15 = "stable-diffusion-v1-5/stable-diffusion-v1-5"
WEIGHTS = [
    "text_encoder/model.safetensors",
    "unet/diffusion_pytorch_model.safetensors",
    "vae/diffusion_pytorch_model.safetensors",
]


def weights_fetched(hub):
    return [name for _, name, _ in hub.downloads if not name.endswith((".json", ".txt"))]


@pytest.fixture
def published(hub, small, tmp_path):
    """SD 1.5 on the stand-in hub, with the published repository's many siblings."""
    folder = shutil.copytree(small("sd15"), tmp_path / "repository")
    unwanted = [
        "v1-5-pruned-emaonly.safetensors",
        "v1-5-pruned.ckpt",
        "v1-inference.yaml",
        "safety_checker/config.json",
        "safety_checker/model.safetensors",
        "text_encoder/pytorch_model.bin",
        "text_encoder/pytorch_model.fp16.bin",
        "unet/diffusion_pytorch_model.bin",
        "unet/diffusion_pytorch_model.non_ema.safetensors",
        "unet/model.onnx",
    ]
    for name in unwanted:
        write_json(folder / name, "not to be read")
    for name in WEIGHTS:
        halved = {key: values.half() for key, values in load_file(folder / name).items()}
        save_file(halved, folder / name.replace(".", ".fp16."), {"format": "pt"})
    edit_json(folder / "model_index.json", safety_checker=["stable_diffusion", "Checker"])
    hub.repositories[SD15] = folder
    return folder


def test_a_gated_preset_downloads_one_variant_and_resumes(hub, published, cli, monkeypatch):
    hub.token = "hf_stand_in"
    status, _, err = cli("export", "sd15")
    assert status == 2 and "gated" in err and "HF_TOKEN" in err

    monkeypatch.setenv("HF_TOKEN", hub.token)
    hub.lost = {WEIGHTS[2]}
    hub.cut_once = {WEIGHTS[1]}
    # Larger than the client's buffer, so that there is something to resume from.
    edit_tensors_at(published / WEIGHTS[1], {"model_ema.padding": torch.zeros(3_000_000)})
    assert cli("export", "sd15", "--provider", "cpu")[0] == 1
    starts = [start for _, name, start in hub.downloads if name == WEIGHTS[1]]
    assert starts[0] == 0 < starts[1]

    hub.lost = set()
    status, out, err = cli("export", "sd15", "--provider", "cpu")
    assert (status, Path(out.strip())) == (0, Path("models/sd15"))
    assert "relative error" in err and "dB against diffusers" in err
    assert weights_fetched(hub) == [WEIGHTS[0], WEIGHTS[1], WEIGHTS[1], WEIGHTS[2]]
    manifest = Manifest.read(Path("models/sd15"))
    assert (manifest.source, manifest.revision) == (SD15, COMMIT)
    assert [path.name for path in Path("models").iterdir()] == ["sd15"]

    hub.down = True
    export_model("sd15", "again", offline=True, only="unet", provider="cpu")
    assert Manifest.read(Path("again")).revision == COMMIT


def edit_tensors_at(path, added):
    tensors = {name: values.clone() for name, values in load_file(path).items()}
    path.unlink()
    save_file(tensors | added, path, {"format": "pt"})


def test_one_part_in_fp16_downloads_only_its_half_size_file(hub, published):
    export_model("sd15", only="text_encoder", precision="fp16", provider="cpu")
    assert weights_fetched(hub) == ["text_encoder/model.fp16.safetensors"]


def test_an_fp16_sdxl_preset_keeps_its_own_vae(hub, small, tmp_path):
    source = shutil.copytree(small("sdxl"), tmp_path / "turbo")
    (source / "model_notes.json").unlink()
    hub.repositories = {(name := PRESETS["sdxl-turbo"].repository): source}
    manifest = Manifest.read(export_model("sdxl-turbo", precision="fp16", provider="cpu"))
    decoder, defaults = manifest.parts["vae_decoder"], manifest.recipe.defaults
    assert (decoder.source, decoder.precision) == (name, "fp16")
    assert (defaults.steps, defaults.guidance) == (1, 0)


def test_compare_exports_a_preset_and_matches_it(hub, published, cli):
    status, out, messages = cli("compare", "sd15", "--steps", 2, "--provider", "cpu")
    assert (status, Path(out.strip())) == (0, Path("samples/comparison.png")), messages
    assert weights_fetched(hub) == WEIGHTS and Manifest.read(Path("models/sd15")).source == SD15


def test_hub_failures_are_explained(hub, published):
    with pytest.raises(ModelError, match="no folder or hub repository"):
        export_model("nobody/nothing")
    with pytest.raises(ModelError, match="no such revision"):
        export_model("sd15", revision="v9")
    with pytest.raises(ModelError, match="download cache"):
        export_model("sd15", offline=True)
    with pytest.raises(ModelError, match="Did you mean 'sd15'"):
        export_model("sd1.5")
    hub.down = True
    with pytest.raises(DownloadError, match="Check the connection"):
        export_model("sd15")


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("model_index.json", {"_class_name": "StableDiffusion3Pipeline"}, "Diffusion3Pipeline"),
        ("unet/config.json", {"center_input_sample": True}, "center_input_sample"),
        ("unet/config.json", {"resnet_time_scale_shift": "scale_shift"}, "scale_shift"),
        ("unet/config.json", {"mid_block_type": "UNetMidBlock2DSimpleCrossAttn"}, "mid_block"),
        ("unet/config.json", {"in_channels": 8}, "takes 8 channels"),
        ("unet/config.json", {"block_out_channels": [16]}, "config.json"),
        ("vae/config.json", {"_class_name": "AsymmetricAutoencoderKL"}, "Asymmetric"),
        ("text_encoder/config.json", {"hidden_act": "mish"}, "mish"),
        ("scheduler/scheduler_config.json", {"prediction_type": "sample"}, "prediction type"),
        ("scheduler/scheduler_config.json", {"use_flow_sigmas": True}, "flow matching"),
        ("model_notes.json", {"steps": 0}, "`steps` must be"),
        ("model_notes.json", {"width": "wide"}, "`width` must be"),
        ("model_notes.json", {"height": 100}, "multiples of 8"),
    ],
)
def test_unsupported_models_are_refused_before_their_weights(hub, published, file, change, message):
    edit_json(published / file, **change)
    with pytest.raises(ModelError, match=message):
        export_model("sd15")
    assert not weights_fetched(hub)


def test_torch_files_and_shards_are_read(small, tmp_path):
    from diffusers import UNet2DConditionModel

    source = shutil.copytree(small("sd15"), tmp_path / "old")
    for name, stem in ((WEIGHTS[0], "pytorch_model"), (WEIGHTS[2], "diffusion_pytorch_model")):
        torch.save(load_file(source / name), (source / name).with_name(f"{stem}.bin"))
        (source / name).unlink()
    (source / WEIGHTS[1]).unlink()
    unet = UNet2DConditionModel.from_pretrained(small("sd15") / "unet")
    unet.save_pretrained(source / "unet", max_shard_size="300KB", variant="fp16")
    validation = Manifest.read(export_model(source, "out", provider="cpu")).validation
    assert max(validation.graph_errors.values()) < 1e-4


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("conv_out.bias"), "lack conv_out.bias"),
        (lambda tensors: tensors.update({"conv_out.bias": torch.ones(5)}), "has the shape"),
        (lambda tensors: tensors["conv_out.bias"].fill_(torch.nan), "NaN"),
    ],
)
def test_faulty_weights_are_named(small, tmp_path, edit, message):
    source = shutil.copytree(small("sd15"), tmp_path / "faulty")
    edit_tensors(source / "unet", edit)
    with pytest.raises(ModelError, match=message):
        export_model(source, "out", only="unet", slim=False)


@pytest.mark.parametrize("name", [WEIGHTS[1], "unet/config.json", "tokenizer/vocab.json"])
def test_truncated_files_are_named(published, name):
    (published / name).write_bytes((published / name).read_bytes()[:100])
    with pytest.raises(ModelError, match=name.split("/")[0]):
        export_model(published, "out")


@pytest.mark.parametrize(
    "name", ["sd15", "sd21", "lcm-dreamshaper", "sdxl", "sdxl-refiner", "sdxl-turbo"]
)
def test_published_configs_translate_whole(name, model_configs, tmp_path, caplog):
    """Building a graph fails if any parameter is left out of it."""
    from ortdiffusion.export import ExportOptions
    from ortdiffusion.export.contents import read_contents
    from ortdiffusion.export.plan import make_plan
    from ortdiffusion.export.sources.source import open_folder

    source, options = open_folder(model_configs / name), ExportOptions()
    contents = read_contents(source, options)
    recipe = make_plan(source, contents, options, PROVIDERS["cpu"]).contents.recipe
    sides = {"sd15": 512, "sd21": 768, "lcm-dreamshaper": 768, "sdxl-turbo": 512}
    assert recipe.defaults.width == sides.get(name, 1024)
    assert recipe.latents.scale == [0.13025 if "xl" in name else 0.18215]
    assert recipe.training.prediction == ("v" if name == "sd21" else "epsilon")
    assert "no exact match" not in caplog.text


def test_notes_as_people_type_them(small, tmp_path, caplog):
    source = shutil.copytree(small("sd15"), tmp_path / "noted")
    write_json(source / "model_notes.json", {"Steps": 3, "guidance": 2, "description": None})
    folder = export_model(source, "out", only="vae_decoder", validate="none")
    assert "Did you mean 'steps'" in caplog.text
    assert Manifest.read(folder).recipe.defaults.guidance == 2
    write_json(source / "model_notes.json", {"steps": "3"})
    with pytest.raises(ModelError, match=r"model_notes\.json.*whole number"):
        export_model(source, "other")
