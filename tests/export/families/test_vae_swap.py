import re
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import save_file

from ortdiffusion import Pipeline
from ortdiffusion.errors import ModelError
from ortdiffusion.export import export_model
from ortdiffusion.manifest import Manifest
from tests.support import oracle
from tests.support.checkpoints import TINY_VAE, VAE, XL_VAE, random_tensors, write_network
from tests.support.paths import edit_json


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


def original_name(name):
    """diffusers' name for a VAE tensor, as the original Stable Diffusion code has it."""
    for pattern, replacement in (
        (r"mid_block.resnets.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        (r"up_blocks.(\d)", lambda m: f"up.{3 - int(m[1])}"),
        (r"mid_block.attentions.0", "mid.attn_1"),
        (r"to_out.0", "proj_out"),
        (r"to_([qkv])", r"\1"),
        (r"group_norm", "norm"),
        (r"down_blocks", "down"),
        (r"resnets", "block"),
        (r"(up|down)samplers.0", r"\1sample"),
        (r"conv_shortcut", "nin_shortcut"),
        (r"conv_norm_out", "norm_out"),
    ):
        name = re.sub(pattern, replacement, name)
    return name


def test_a_single_file_with_the_original_names(small, tmp_path):
    tensors = {
        original_name(name): values[..., None, None] if values.ndim == 2 else values
        for name, values in random_tensors(VAE, seed=5).items()
    }
    save_file(tensors | {"model_ema.decay": torch.ones(1)}, tmp_path / "vae.safetensors")
    stock = diffusers.AutoencoderKL.from_pretrained(write_network(tmp_path / "same", VAE, seed=5))
    check(small("sd15"), tmp_path / "vae.safetensors", stock)


def test_the_test_uses_the_published_names(model_configs):
    listing = model_configs.parent / "checkpoint-keys" / "shapes" / "VAE-v1-SD.txt"
    published = {line.split()[0] for line in listing.read_text().splitlines() if line}
    config = VAE | {"layers_per_block": 2, "block_out_channels": [4, 8, 16, 16]}
    assert set(map(original_name, random_tensors(config, 0))) == published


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
