"""Checkpoints in one file."""

import argparse
import collections
import re
import shutil
import sys
import types
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from ortdiffusion import Pipeline
from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.export import export_model
from ortdiffusion.export.sources.presets import PRESETS
from ortdiffusion.manifest import Manifest
from tests.support import oracle
from tests.support.checkpoints import write_network
from tests.support.paths import edit_json, read_json, read_shapes
from tests.support.reading import assert_reads, checked, contents_of
from tests.support.single_files import (
    LISTS,
    UNET,
    VAE,
    in_one_file,
    original_key,
    original_shapes,
    published_listing,
    published_shapes,
    tensors_in,
    write_hollow,
)

QUICK = {"provider": "cpu", "slim": False}
# What the original training code, the web UI and ComfyUI save beside the networks.
TRAINING_STATE = (
    "betas alphas_cumprod alphas_cumprod_prev sqrt_alphas_cumprod sqrt_one_minus_alphas_cumprod "
    "log_one_minus_alphas_cumprod sqrt_recip_alphas_cumprod sqrt_recipm1_alphas_cumprod logvar "
    "posterior_variance posterior_log_variance_clipped posterior_mean_coef1 posterior_mean_coef2 "
    "model_ema.decay model_ema.num_updates model_ema.diffusion_modelout2bias denoiser.sigmas "
    "first_stage_model.loss.logvar cond_stage_model.logit_scale embedding_manager.string_to_param"
)


@pytest.fixture
def sd(small):
    return in_one_file("sd1", small("deep-sd"))


@pytest.mark.parametrize("name", LISTS)
def test_published_keys_fill_the_published_configs(name, checkpoint_keys, model_configs, hub):
    for preset in ("sd15", "sd21", "sdxl", "sdxl-refiner"):
        hub.repositories[PRESETS[preset].repository] = model_configs / preset
    shapes = published_shapes(checkpoint_keys, name) | dict.fromkeys(TRAINING_STATE.split(), (1,))
    contents = contents_of(write_hollow(Path("a.safetensors"), shapes))
    for network in contents.networks.values():
        network.check_weights()
    recipe = contents.recipe
    assert (recipe.is_inpainting, recipe.is_refiner) == ("inpaint" in name, "refiner" in name)
    assert recipe.training.prediction == ("v" if name == "sd21" else "epsilon")
    assert recipe.defaults.width == {"sd1": 512, "sd2": 768, "sdx": 1024}[name[:3]]


def test_sd2s_prediction_is_a_guess_that_can_be_overridden(weightless, caplog):
    file = write_hollow(Path("a.safetensors"), original_shapes("sd2", weightless("sd21")))
    recipe = contents_of(file, config=weightless("sd21"), prediction_type="epsilon").recipe
    assert (recipe.training.prediction, recipe.defaults.width) == ("epsilon", 512)
    assert "guess" not in caplog.text
    contents_of(file, config=weightless("sd21"))
    assert "v is a guess" in caplog.text
    with pytest.raises(ModelError, match="is SD 2, and sd15 has the configs of another"):
        contents_of(file, config=weightless("sd15"))
    with pytest.raises(ModelError, match=r"needs its configs.*`config`") as refusal:
        contents_of(file, offline=True)
    assert refusal.value.field == "config"


def test_markers_in_a_safetensors_file(small, sd):
    save_file(sd | {"v_pred": torch.zeros(0)}, "tensor.safetensors")
    save_file(sd, "metadata.safetensors", {"modelspec.prediction_type": "v"})
    for name in ("tensor.safetensors", "metadata.safetensors"):
        assert contents_of(name, config=small("deep-sd")).recipe.training.prediction == "v"
    overridden = contents_of(name, config=small("deep-sd"), prediction_type="epsilon")
    assert overridden.recipe.training.prediction == "epsilon"


def test_sdxl_draws_as_its_folder_does(small, cli):
    source = small("deep-sdxl")
    save_file(in_one_file("sdxl", source), "My mix v1.5.safetensors")
    configs = shutil.copytree(source, "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    flags = ("--config", configs, "--provider", "cpu", "--no-slim")
    status, out, messages = cli("export", "My mix v1.5.safetensors", *flags)
    assert (status, Path(out.strip())) == (0, Path("models/My mix v1.5"))
    assert "is SDXL." in messages
    result = Pipeline("My mix v1.5", provider="cpu").generate("a dog", seed=1)
    oracle.assert_matches(result, oracle.load(source))


def test_a_ckpt_with_both_markers_and_training_state(small, sd, monkeypatch):
    path = "pytorch_lightning.callbacks.model_checkpoint"
    callback = type("ModelCheckpoint", (), {"__module__": path})
    tensors = sd | {"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0)}
    with monkeypatch.context() as patch:
        for name in ("pytorch_lightning", "pytorch_lightning.callbacks", path):
            patch.setitem(sys.modules, name, types.SimpleNamespace(ModelCheckpoint=callback))
        state = {"callbacks": {callback: {"best": np.float64(0.1)}}, "global_step": 7}
        torch.save({"state_dict": tensors, **state}, "a.ckpt")
    folder = export_model("a.ckpt", config=small("deep-sd"), **QUICK)
    assert Manifest.read(folder).validation.image.psnr >= 70
    stock = oracle.load(small("deep-sd"))
    stock.scheduler = diffusers.EulerDiscreteScheduler.from_config(
        stock.scheduler.config,
        prediction_type="v_prediction",
        rescale_betas_zero_snr=True,
        timestep_spacing="trailing",
    )
    oracle.assert_matches(Pipeline(folder, provider="cpu").generate("a dog", seed=1), stock)


def test_a_ckpt_that_would_run_code_is_refused():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    torch.save({"state_dict": {}, "trap": Trap()}, "a.ckpt")
    with pytest.raises(ModelError, match="could run code"):
        export_model("a.ckpt")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        ("LoRA-v1A-UNET", "is a LoRA, not a model. Give it to `lora`"),
        ("VAE-v1-SD", "is a VAE, not a model. Give it to `vae`"),
        ("UNET-v1-SD", "without a text encoder"),
        ("CLIP-v1-SD", "isn't a checkpoint"),
    ],
)
def test_other_published_files_are_named_for_what_they_are(checkpoint_keys, listing, message):
    shapes = read_shapes(checkpoint_keys / "shapes" / f"{listing}.txt", rank=4)
    with pytest.raises(ModelError, match=message):
        export_model(write_hollow(Path("a.safetensors"), shapes))


@pytest.mark.parametrize(
    ("prefix", "key", "message"),
    [
        (UNET, "lora_unet_{}.lora_down.weight", "is a LoRA, not a model. Give it to `lora`"),
        (VAE, "{}", "is a VAE, not a model. Give it to `vae`"),
        (f"{UNET}input_blocks.", "control_model.zero_convs.{}", "is a ControlNet"),
        (UNET, "{}", "without a text encoder"),
        ("cond_stage_model.transformer.", "{}", "isn't a checkpoint"),
        (f"{UNET}input_blocks.", UNET + "joint_blocks.{}", "such as SD 3"),
    ],
)
def test_other_files_are_named_for_what_they_are(sd, prefix, key, message):
    held = {name.removeprefix(prefix): v for name, v in sd.items() if name.startswith(prefix)}
    save_file({key.format(name): values for name, values in held.items()}, "a.safetensors")
    with pytest.raises(ModelError, match=message):
        export_model("a.safetensors")


def test_files_that_lack_something(small, sd):
    options = {"config": small("deep-sd"), **QUICK}
    save_file({n: v for n, v in sd.items() if "first_stage" not in n}, "bare.safetensors")
    with pytest.raises(ModelError, match=r"has no VAE\. Add one with `vae`"):
        export_model("bare.safetensors", **options)
    moved = {name.replace("stage_model.transformer", "stage_model.1"): v for name, v in sd.items()}
    save_file(moved, "moved.safetensors")
    with pytest.raises(ModelError, match="text encoders is missing or under names"):
        export_model("moved.safetensors", **options)
    Path("cut.safetensors").write_bytes(Path("bare.safetensors").read_bytes()[:-9])
    with pytest.raises(ModelError, match=r"cut\.safetensors.*Get the file again"):
        export_model("cut.safetensors", **options)
    with pytest.raises(InputError, match="`config` is for a single file"):
        export_model(small("sd15"), **options)


def test_the_published_map_gives_the_same_names(checkpoint_keys, model_configs):
    for family, configs in (("sd1", "sd15"), ("sdxl", "sdxl")):
        keys = read_json(checkpoint_keys / "keymaps" / f"stable_diffusion_{family}.json")
        original = {new: old for old, new in keys["ldm_diffusers_keymap"].items()}
        networks = contents_of(model_configs / configs).networks
        for part in ("unet", "vae_decoder", "vae_encoder"):
            spell, owner = networks[part].weights.parameters.aliases, part.partition("_")[0]
            for name in networks[part].shapes():
                assert original[f"{owner}_{name}"].endswith(f"_model.{spell(name)[0].key}")


@pytest.mark.parametrize(("family", "name"), [("sd1", "sd15"), ("sd2", "sd21"), ("sdxl", "sdxl")])
def test_the_made_up_files_have_the_published_names(checkpoint_keys, model_configs, family, name):
    ours = original_shapes(family, model_configs / name)
    published = published_shapes(checkpoint_keys, name)
    assert ours == {key: published[key] for key in ours}
    unread = r"position_ids|logit_scale|^cond_stage_model.*(resblocks\.23\.|text_projection)"
    assert all(re.search(unread, key) for key in published.keys() - ours.keys())


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_the_made_up_files_follow_the_published_map(checkpoint_keys, family):
    maps = read_json(checkpoint_keys / "keymaps" / f"stable_diffusion_{family}.json")
    parts = {"te": "text_encoder", "te0": "text_encoder", "te1": "text_encoder_2"}
    for old, new in maps["ldm_diffusers_keymap"].items():
        owner, name = new.split("_", 1)
        assert original_key(family, parts.get(owner, owner), name) == old


def test_nan_in_the_layer_that_sdxl_never_reads(small):
    source = small("deep-sdxl")
    tensors = in_one_file("sdxl", source)
    for name in tensors:
        if re.match(r"conditioner.embedders.0.*(layers\.1|final_layer_norm)\.", name):
            tensors[name] = tensors[name] * torch.nan
    save_file(tensors, "nan.safetensors")
    folder = export_model("nan.safetensors", config=source, **QUICK)
    result = Pipeline(folder, provider="cpu").generate("a dog", seed=1)
    oracle.assert_matches(result, oracle.load(source))
    alterations = Manifest.read(folder).validation.alterations
    assert alterations["text_encoder"][1].startswith("zeros replace NaN")
    assert alterations["scheduler"] == [
        "taken from deep-sdxl",
        "epsilon-prediction, which is a guess",
    ]


def test_sd2_with_its_encoder_where_sdxl_has_one(weightless, hub):
    hub.repositories[PRESETS["sd21"].repository] = weightless("sd21")
    shapes = {
        name.replace("cond_stage_model.", "conditioner.embedders.0."): shape
        for name, shape in original_shapes("sd2", weightless("sd21")).items()
    }
    encoder = checked(write_hollow(Path("a.safetensors"), shapes), "text_encoder")
    assert encoder.interface() == {"width": 1024}


@pytest.mark.parametrize(
    ("mark", "message"),
    [
        ("edm_mean", "trained with EDM"),
        ("edm_vpred.sigma_max", "trained with EDM"),
        ("depth_model.scale", "unexpected tensors.*depth_model.scale"),
        (f"{UNET}output_blocks.3.1.fuser.alpha", "unexpected tensors.*fuser.alpha.*`config`"),
    ],
)
def test_tensors_that_make_it_another_model(small, sd, mark, message):
    save_file(sd | {mark: torch.ones(1)}, "a.safetensors")
    with pytest.raises(ModelError, match=message):
        checked("a.safetensors", "unet", config=small("deep-sd"))
    if "unexpected" in message:
        unet = checked("a.safetensors", "unet", config=small("deep-sd"), ignore_unexpected=True)
        assert any(mark in change for change in unet.weights.alterations())


def test_a_tensor_under_two_names(small, sd):
    name = "cond_stage_model.transformer.text_model.final_layer_norm.bias"
    options, twin = {"config": small("deep-sd")}, name.replace("text_model.", "")
    save_file(sd | {twin: sd[name].clone()}, "equal.safetensors")
    save_file(sd | {twin: -sd[name]}, "unequal.safetensors")
    encoder = checked("equal.safetensors", "text_encoder", **options)
    assert_reads(encoder, tensors_in(small("deep-sd") / "text_encoder"))
    with pytest.raises(ModelError, match=r"unexpected tensors.*final_layer_norm\.bias"):
        checked("unequal.safetensors", "text_encoder", **options)


def test_a_file_with_blocks_removed_needs_its_own_configs(small):
    pruned = Path(shutil.copytree(small("deep-sdxl"), "pruned"))
    edit_json(pruned / "unet/config.json", mid_block_type="UNetMidBlock2D")  # as SSD-1B
    write_network(pruned / "unet", read_json(pruned / "unet/config.json"))
    save_file(in_one_file("sdxl", pruned), "a.safetensors")
    with pytest.raises(
        ModelError, match=r"lack mid_block.*Give `config` the model that"
    ) as refusal:
        checked("a.safetensors", "unet", config=small("deep-sdxl"))
    assert "again" not in str(refusal.value)
    assert_reads(checked("a.safetensors", "unet", config=pruned), tensors_in(pruned / "unet"))


def test_pickled_extras_are_ignored(small, sd, monkeypatch):
    module = types.ModuleType("omegaconf.listconfig")
    module.ListConfig = type("ListConfig", (), {"__module__": module.__name__})
    config = module.ListConfig()
    config.cache, config.kind = collections.defaultdict(dict, a={}), list
    extras = {
        "array": np.arange(3.0),
        "embeddings": torch.nn.ParameterDict({"*": torch.nn.Parameter(torch.ones(2))}),
        "hyper_parameters": argparse.Namespace(config=config, folder=Path("logs")),
    }
    with monkeypatch.context() as patch:
        for name in ("omegaconf", module.__name__):
            patch.setitem(sys.modules, name, module)
        torch.save({"state_dict": sd, **extras}, "a.ckpt")
    unet = checked("a.ckpt", "unet", config=small("deep-sd"))
    assert_reads(unet, tensors_in(small("deep-sd") / "unet"))


def test_a_file_is_read_by_its_content_whatever_its_suffix(small, sd):
    save_file(sd, "safe.ckpt")
    torch.save(sd, "pickled.safetensors")
    torch.save({"state_dict": sd}, "old.ckpt", _use_new_zipfile_serialization=False)
    for name in ("safe.ckpt", "pickled.safetensors", "old.ckpt"):
        unet = checked(name, "unet", config=small("deep-sd"))
        assert_reads(unet, tensors_in(small("deep-sd") / "unet"))
    with pytest.raises(ModelError, match="for a diffusers model its folder"):
        export_model(small("deep-sd") / "model_index.json")


def test_another_family_is_not_taken_for_its_vae(checkpoint_keys):
    shapes, _ = published_listing(checkpoint_keys / "derived" / "sd35-medium-single-file.txt")
    shapes = {UNET + name: [1] for name in shapes} | {"vae.decoder.conv_in.bias": [1]}
    with pytest.raises(ModelError, match="such as SD 3"):
        export_model(write_hollow(Path("a.safetensors"), shapes))


def test_comfyuis_published_keys_fill_z_image(checkpoint_keys, model_configs):
    shapes, _ = published_listing(checkpoint_keys / "single-files" / "z-image.txt")
    file = write_hollow(Path("z.safetensors"), shapes)
    transformer = checked(file, "transformer", config=model_configs / "z-image-turbo")
    assert transformer.weights.read("layers.29.attention.to_v.weight").shape == (3840, 3840)
