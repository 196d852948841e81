import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors.torch import save_file

from ortdiffusion import Pipeline
from ortdiffusion.errors import ModelError
from ortdiffusion.export import export_model
from ortdiffusion.manifest import Manifest
from tests.support import oracle
from tests.support.checkpoints import parameters_of, random_tensors, write_network
from tests.support.configs import TINY_VAE, VAE, XL_VAE
from tests.support.paths import edit_json, read_json
from tests.support.reading import checked
from tests.support.single_files import VAE_NAMES, published_listing, replaced, write_hollow


def check(source, swap, stock_vae):
    folder = export_model(source, "out", vae=swap, provider="cpu", slim=False)
    validation = Manifest.read(folder).validation
    assert max(validation.graph_errors.values()) < 1e-4
    assert validation.image.psnr >= 70
    result = Pipeline(folder, provider="cpu").generate("a dog", seed=1)
    oracle.assert_matches(result, oracle.load(source, vae=stock_vae))


def test_a_swapped_vae_keeps_the_denoisers_scale(small, tmp_path):
    swap = write_network(tmp_path / "vae", VAE | {"scaling_factor": 0.5}, seed=77)
    check(
        small("sdxl"), swap, diffusers.AutoencoderKL.from_pretrained(swap, scaling_factor=0.13025)
    )


def test_per_channel_scales_and_shifts(small, tmp_path):
    source = shutil.copytree(small("sdxl"), tmp_path / "source")
    edit_json(source / "vae" / "config.json", latents_mean=[9, 0, -5, 2], latents_std=[1, 2, 3, 4])
    check(source, None, diffusers.AutoencoderKL.from_pretrained(source / "vae"))


def test_taesd(small, tmp_path):
    swap = write_network(tmp_path / "taesd", TINY_VAE)
    check(small("sd15"), swap, diffusers.AutoencoderTiny.from_pretrained(swap))


def test_a_single_file_with_the_original_names(small, tmp_path):
    tensors = {
        replaced(name, VAE_NAMES): values[..., None, None] if values.ndim == 2 else values
        for name, values in random_tensors(VAE, seed=5).items()
    }
    save_file(tensors | {"model_ema.decay": torch.ones(1)}, tmp_path / "vae.safetensors")
    stock = diffusers.AutoencoderKL.from_pretrained(write_network(tmp_path / "same", VAE, seed=5))
    check(small("sd15"), tmp_path / "vae.safetensors", stock)


@pytest.mark.parametrize(
    ("model", "config", "message"),
    [
        ("sd15", VAE | {"latent_channels": 16}, "16 latent channels"),
        ("sd15", XL_VAE, "VAE of the sdxl family"),
        ("sdxl", VAE | {"scaling_factor": 0.18215}, "VAE of the sd family"),
    ],
)
def test_a_vae_of_another_family_is_refused(small, tmp_path, model, config, message):
    with pytest.raises(ModelError, match=message):
        export_model(small(model), "out", vae=write_network(tmp_path / "vae", config))


@pytest.mark.parametrize("name", ["unet", "unet/diffusion_pytorch_model.safetensors"])
def test_what_is_no_vae_is_refused(small, name):
    with pytest.raises(ModelError, match=r"(not a|no) VAE"):
        export_model(small("sd15"), "out", vae=small("sd15") / name)


def test_a_single_file_of_another_size_exports_alone_with_its_config(small):
    save_file(random_tensors(VAE, seed=5), "vae.safetensors")
    options = {"only": "vae_encoder", "provider": "cpu", "slim": False}
    with pytest.raises(ModelError, match=r"If it came with a config\.json"):
        export_model("vae.safetensors", **options)
    folder = export_model("vae.safetensors", config=small("sd15"), **options)
    assert Manifest.read(folder).validation.graph_errors["vae_encoder"] < 1e-4


@pytest.mark.parametrize("name", ["flux2-vae", "qwen-image-2.1-vae", "flux-dev/vae", "taesd"])
def test_the_published_single_files_tell_their_architecture(checkpoint_keys, model_configs, name):
    if name.endswith("-vae"):
        shapes, _ = published_listing(checkpoint_keys / "single-files" / f"{name}.txt")
    else:
        config = read_json(model_configs / name / "config.json")
        shapes = {key: list(each.shape) for key, each in parameters_of(config).items()}
    file = write_hollow(Path("vae.safetensors"), shapes)
    for part in ("vae_decoder", "vae_encoder"):
        assert checked(file, part, only=part).shapes()
