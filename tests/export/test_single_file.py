"""Checkpoints in one file."""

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
from ortdiffusion.export.contents import read_contents
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.presets import PRESETS
from ortdiffusion.export.single_file import open_single_file
from ortdiffusion.manifest import Manifest
from tests.support import oracle
from tests.support.paths import read_shapes
from tests.support.single_files import LISTS, in_one_file, published_shapes, write_hollow

QUICK = {"provider": "cpu", "slim": False}


@pytest.fixture
def sd(small, checkpoint_keys):
    return in_one_file(checkpoint_keys, "sd1", small("deep-sd"))


def contents_of(path, **options):
    options = ExportOptions(**options)
    return read_contents(open_single_file(Path(path), options), options, "fp32", Path())


@pytest.mark.parametrize("name", LISTS)
def test_published_keys_fill_the_published_configs(name, checkpoint_keys, model_configs, hub):
    for preset in ("sd15", "sd21", "sdxl", "sdxl-refiner"):
        hub.repositories[PRESETS[preset].repository] = model_configs / preset
    file = write_hollow(Path("a.safetensors"), published_shapes(checkpoint_keys, name))
    contents = contents_of(file)
    for network in contents.networks.values():
        network.check_weights()
    recipe = contents.recipe
    assert (recipe.is_inpainting, recipe.is_refiner) == ("inpaint" in name, "refiner" in name)
    assert recipe.training.prediction == ("v" if name == "sd21" else "epsilon")
    assert recipe.defaults.width == {"sd1": 512, "sd2": 768, "sdx": 1024}[name[:3]]


def test_sd2s_prediction_is_a_guess_that_can_be_overridden(checkpoint_keys, model_configs, caplog):
    file = write_hollow(Path("a.safetensors"), published_shapes(checkpoint_keys, "sd21"))
    recipe = contents_of(file, config=model_configs / "sd21", prediction_type="epsilon").recipe
    assert (recipe.training.prediction, recipe.defaults.width) == ("epsilon", 512)
    assert "guess" not in caplog.text
    contents_of(file, config=model_configs / "sd21")
    assert "v is a guess" in caplog.text
    with pytest.raises(ModelError, match="is SD 2, and sd15 has the configs of another"):
        contents_of(file, config=model_configs / "sd15")
    with pytest.raises(ModelError, match=r"needs its configs.*--config"):
        contents_of(file, offline=True)


def test_markers_in_a_safetensors_file(small, sd):
    save_file(sd | {"v_pred": torch.zeros(0)}, "tensor.safetensors")
    save_file(sd, "metadata.safetensors", {"modelspec.prediction_type": "v"})
    for name in ("tensor.safetensors", "metadata.safetensors"):
        assert contents_of(name, config=small("deep-sd")).recipe.training.prediction == "v"
    overridden = contents_of(name, config=small("deep-sd"), prediction_type="epsilon")
    assert overridden.recipe.training.prediction == "epsilon"


def test_sdxl_draws_as_its_folder_does(small, checkpoint_keys, cli):
    source = small("deep-sdxl")
    save_file(in_one_file(checkpoint_keys, "sdxl", source), "My mix v1.5.safetensors")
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
        ("LoRA-v1A-UNET", "is a LoRA, not a model. Give it to --lora"),
        ("VAE-v1-SD", "is a VAE, not a model. Give it to --vae"),
        ("ControlNet-v1-SD", "is a ControlNet"),
        ("UNET-v1-SD", "without a text encoder"),
        ("CLIP-v1-SD", "isn't a checkpoint"),
    ],
)
def test_other_files_are_named_for_what_they_are(checkpoint_keys, listing, message):
    shapes = read_shapes(checkpoint_keys / "shapes" / f"{listing}.txt", rank=4)
    with pytest.raises(ModelError, match=message):
        export_model(write_hollow(Path("a.safetensors"), shapes))


def test_files_that_lack_something(small, sd):
    options = {"config": small("deep-sd"), **QUICK}
    save_file({n: v for n, v in sd.items() if "first_stage" not in n}, "bare.safetensors")
    with pytest.raises(ModelError, match=r"has no VAE\. Add one with --vae"):
        export_model("bare.safetensors", **options)
    Path("cut.safetensors").write_bytes(Path("bare.safetensors").read_bytes()[:-9])
    with pytest.raises(ModelError, match=r"cut\.safetensors.*Get the file again"):
        export_model("cut.safetensors", **options)
    with pytest.raises(InputError, match="--config is for a single file"):
        export_model(small("sd15"), **options)
