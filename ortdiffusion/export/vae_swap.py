"""Opening the VAE that `--vae` names, and checking that it suits the model."""

import json
import os
from pathlib import Path

import diffusers
from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint
from safetensors.torch import save_file

from ortdiffusion.errors import ModelError
from ortdiffusion.export.checkpoints import Checkpoint
from ortdiffusion.export.families import FAMILIES
from ortdiffusion.export.families.family import Family
from ortdiffusion.export.networks.vae import Vae, VaeDecoder
from ortdiffusion.export.options import PathLike
from ortdiffusion.export.sources import INDEX_FILE, Component, open_folder, open_source

_LDM_PREFIXES = ("first_stage_model.", "vae.")
_VAE_MODULES = ("encoder.", "decoder.", "quant_conv.", "post_quant_conv.")


def open_vae(name: PathLike, own: Vae, family: Family, scratch: Path, offline: bool) -> Component:
    if os.path.isfile(name):  # noqa: PTH113 (False for impossible names too)
        component = _convert_file(Path(name), own, scratch / "vae")
    else:
        source = open_source(name, None, offline)
        component = Component(source, "vae" if INDEX_FILE in source.files else "")
    if not component.class_name.startswith("Autoencoder"):
        raise ModelError(f"{name} is a {component.class_name}, not a VAE. Check --vae.")
    _check_suits(VaeDecoder(component), own, family)
    return component


def _check_suits(vae: Vae, own: Vae, family: Family) -> None:
    label = vae.component.label
    if vae.interface() != own.interface():
        raise ModelError(
            f"{label} has {vae.channels} latent channels at 1/{vae.downscale} size, and this model "
            f"has {own.channels} at 1/{own.downscale}. Use a VAE of the {family.name} family."
        )
    scale = vae.component.config.get("scaling_factor")
    for other in FAMILIES.values():
        if (
            other.name != family.name
            and scale == other.vae_scale != own.skeleton.config.scaling_factor
        ):
            raise ModelError(
                f"{label} is a VAE of the {other.name} family (its scaling_factor is {scale}), and "
                f"would scramble the colours of an {family.name} model. Use {family.fp16_vae}, say."
            )


def _convert_file(path: Path, own: Vae, folder: Path) -> Component:
    """A single file has no config, so it takes that of the VAE it replaces."""
    checkpoint = Checkpoint([path])
    tensors = {}
    for stored in checkpoint.shapes:
        name = next((stored[len(p) :] for p in _LDM_PREFIXES if stored.startswith(p)), stored)
        if name.startswith(_VAE_MODULES):
            tensors[name] = checkpoint.tensor(stored)
    config = own.component.config
    if "decoder.layers.0.weight" in tensors:
        channels = tensors["decoder.layers.0.weight"].shape[1]
        config = {"_class_name": diffusers.AutoencoderTiny.__name__, "latent_channels": channels}
    elif "decoder.conv_in.weight" not in tensors:
        raise ModelError(f"{path} holds no VAE. Check --vae.")
    elif (channels := tensors["decoder.conv_in.weight"].shape[1]) != own.channels:
        raise ModelError(
            f"{path} has {channels} latent channels, and this model has {own.channels}. "
            "Use a VAE of the model's own family."
        )
    elif "decoder.mid.block_1.conv1.weight" in tensors:
        try:
            tensors = convert_ldm_vae_checkpoint(tensors, own.skeleton.config)
        except KeyError as error:
            raise ModelError(
                f"{path} lacks {error}. Use a VAE of the model's own family."
            ) from error
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, folder / "diffusion_pytorch_model.safetensors")
    return Component(open_folder(folder, path.name))
