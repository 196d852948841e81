"""A UNet's ControlNet from each kind of source, and the files that only look like one."""

from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_controlnet_checkpoint
from safetensors.torch import save_file

from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.export import export_model
from ortdiffusion.manifest import Manifest
from tests.support import controlnets
from tests.support.checkpoints import parameters_of, random_tensors
from tests.support.paths import read_json, read_shapes, write_json
from tests.support.reading import assert_reads, contents_of
from tests.support.single_files import UNET, UNET_NAMES, replaced, write_hollow

# As narrow as Stable Diffusion's groups and heads allow.
SD1 = {
    "_class_name": "ControlNetModel",
    "block_out_channels": [32, 32, 64],
    "conditioning_embedding_out_channels": [4, 4, 8, 12],
    "cross_attention_dim": 768,
    "down_block_types": ["CrossAttnDownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"],
}
OWN_NAMES = (
    (r"controlnet_cond_embedding.conv_in", "input_hint_block.0"),
    (r"controlnet_cond_embedding.conv_out", "input_hint_block.14"),
    (r"controlnet_cond_embedding.blocks.(\d)", lambda m: f"input_hint_block.{2 * int(m[1]) + 2}"),
    (r"controlnet_down_blocks.(\d+)", r"zero_convs.\1.0"),
    (r"controlnet_mid_block", "middle_block_out.0"),
)
# Those that change what a ControlNet computes, and that no tensor's shape shows.
UNSEEN = ("norm_eps", "norm_num_groups", "flip_sin_to_cos", "freq_shift", "global_pool_conditions")


def as_original(tensors, prefix="control_model."):
    return {prefix + replaced(name, (*OWN_NAMES, *UNET_NAMES)): v for name, v in tensors.items()}


def networks_of(source):
    contents = contents_of(source)
    for network in contents.networks.values():
        network.check_weights()
    return contents


def heads_of(module):
    return {name: each.heads for name, each in module.named_modules() if name.endswith("attn1")}


@pytest.fixture(scope="module")
def tensors():
    return random_tensors(SD1, 0)


def test_the_made_up_original_names_are_those_that_diffusers_converts(tensors):
    config = diffusers.ControlNetModel.from_config(SD1).config
    converted = convert_controlnet_checkpoint(as_original(tensors), config)
    assert converted.keys() == tensors.keys()
    assert all(converted[name].equal(values) for name, values in tensors.items())


@pytest.mark.parametrize("kind", ["diffusers", "original", "bare", "pickle", "with its model"])
def test_each_kind_of_single_file_gives_the_same_weights(tensors, kind):
    held = (
        tensors
        if kind == "diffusers"
        else as_original(tensors, "control_model." * (kind != "bare"))
    )
    if kind == "with its model":
        held |= {name: v + 1 for name, v in as_original(tensors, UNET).items()}
    path = Path("canny.pth" if kind == "pickle" else "canny.safetensors")
    (torch.save if kind == "pickle" else save_file)(held, path)
    contents = networks_of(path)
    assert contents.family_name == "sd" and not contents.add_on.manifest_entry.skips_negative
    for network in contents.networks.values():
        assert_reads(network, {name: values.numpy() for name, values in tensors.items()})


def test_a_file_from_the_hub_is_exported_and_validated(tensors, hub, cli):
    Path("repository").mkdir()
    torch.save(as_original(tensors), "repository/control_shuffle.pth")
    hub.repositories["me/controls"] = Path("repository")
    assert (
        cli("export", "me/controls/control_shuffle.pth", "--provider", "cpu", "--no-slim")[0] == 0
    )
    manifest = Manifest.read(Path("models/control_shuffle"))
    assert (manifest.format_version, manifest.kind, manifest.family) == (6, "controlnet", "sd")
    assert manifest.add_on.skips_negative
    assert manifest.validation.graph_errors.keys() == {"hint_encoder", "controlnet"}
    assert max(manifest.validation.graph_errors.values()) < 1e-4


def test_a_unions_repository_gives_the_plain_one_and_promax_by_its_file(hub):
    folder = controlnets.write_union(Path("union"))
    (weights,) = controlnets.write_union(Path("promax"), modes=8).glob("*.safetensors")
    weights.rename(folder / "diffusion_pytorch_model_promax.safetensors")
    hub.repositories["me/union"] = folder
    assert len(networks_of("me/union").add_on.manifest_entry.modes) == 6
    assert not any("promax" in file for _, file, _ in hub.downloads)
    (folder / "diffusion_pytorch_model.safetensors").unlink()
    assert networks_of(folder).add_on.manifest_entry.modes[-2:] == ["tile", "repaint"]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("controlnet-sd15-canny", {}),
        ("controlnet-sdxl", {}),
        ("controlnet-sdxl", {"transformer_layers_per_block": [0, 0, 1]}),
        (
            "controlnet-sdxl",
            {"down_block_types": ["DownBlock2D"] * 3, "mid_block_type": "UNetMidBlock2D"},
        ),
        ("controlnet-sdxl-union", {"_class_name": "ControlNetUnionModel", "num_control_type": 6}),
        ("controlnet-sdxl-union", {"_class_name": "ControlNetUnionModel", "num_control_type": 8}),
    ],
)
def test_a_single_file_implies_the_published_config(model_configs, name, changes):
    config = read_json(model_configs / name / "config.json") | changes
    shapes = {key: list(each.shape) for key, each in parameters_of(config).items()}
    single = networks_of(write_hollow(Path("a.safetensors"), shapes))
    Path("folder").mkdir()
    write_hollow(Path("folder/diffusion_pytorch_model.safetensors"), shapes)
    is_union = "union" in name
    write_json(
        Path("folder/config.json"),
        read_json(model_configs / name / "config.json") if is_union else config,
    )
    folder = networks_of("folder")
    assert single.add_on.manifest_entry == folder.add_on.manifest_entry
    assert len(single.add_on.manifest_entry.modes) == changes.get("num_control_type", 0)
    assert single.family_name == folder.family_name == ("sdxl" if "xl" in name else "sd")
    inferred, stated = (each.networks["controlnet"] for each in (single, folder))
    assert inferred.interface() == stated.interface()
    assert heads_of(inferred.skeleton) == heads_of(stated.skeleton)
    assert all(inferred.config[key] == stated.config[key] for key in UNSEEN)


def test_the_published_names_of_the_original_code_are_all_read(checkpoint_keys):
    shapes = read_shapes(checkpoint_keys / "shapes" / "ControlNet-v1-SD.txt")
    contents = networks_of(write_hollow(Path("a.safetensors"), shapes))
    assert sum(len(each.shapes()) for each in contents.networks.values()) == len(shapes)
    assert contents.networks["controlnet"].interface()["skip_11"] == 1280


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("lora_controlnet", "is a Control-LoRA"),
        ("difference", "its difference from a UNet"),
        ("lllite_unet_input_blocks_4_1.conditioning1.0.weight", "LLLite"),
        ("adapter.body.0.resnets.0.block1.weight", "is a T2I-Adapter"),
        ("body.0.block1.weight", "is a T2I-Adapter"),
        ("controlnet_blocks.0.weight", "for FLUX"),
        ("control_model.input_hint_block.0.weight", "only a part of a ControlNet"),
    ],
)
def test_its_relatives_are_named_for_what_they_are(key, message):
    save_file({key: torch.zeros(4, 3, 3, 3)}, "a.safetensors")
    with pytest.raises(ModelError, match=message):
        export_model("a.safetensors")


@pytest.mark.parametrize(
    "lost",
    ["zero_convs.3.", "input_blocks.2.0.out_layers.3.", "middle_block.", "input_hint_block.8."],
)
def test_a_file_that_lacks_layers_is_refused(tensors, lost):
    held = {name: values for name, values in as_original(tensors).items() if lost not in name}
    save_file(held, "a.safetensors")
    with pytest.raises(ModelError, match=r"a\.safetensors"):
        export_model("a.safetensors")


def test_a_file_of_unknown_widths_asks_for_its_config(small):
    (file,) = small(controlnets.write).glob("*.safetensors")
    with pytest.raises(ModelError, match=r"folder with its config\.json"):
        export_model(file)


@pytest.mark.parametrize(
    "option", [{"static": True}, {"cfg": "if"}, {"vae": "x"}, {"only": "unet"}]
)
def test_a_models_options_are_refused(small, option):
    with pytest.raises(InputError, match="has no effect on this ControlNet"):
        export_model(small(controlnets.write), **option)


def test_it_is_no_fine_tune(small):
    (file,) = small(controlnets.write).glob("*.safetensors")
    with pytest.raises(ModelError, match=r"is a ControlNet\. Export it by itself"):
        export_model(small("sd15"), checkpoint=file)
