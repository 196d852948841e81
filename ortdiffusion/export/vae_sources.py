"""Opening a VAE: the one that the option `vae` names, or a single file that is exported alone."""

import re
from pathlib import Path
from typing import Any

from ortdiffusion.errors import ModelError
from ortdiffusion.export.models import FAMILIES
from ortdiffusion.export.models.family import FamilySource
from ortdiffusion.export.networks.vae import Vae
from ortdiffusion.export.options import ExportOptions, PathLike
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.kinds import vae_prefix
from ortdiffusion.export.sources.source import (
    CONFIG_FILE,
    INDEX_FILE,
    Component,
    Source,
    find_file,
    not_a_model,
    open_source,
)
from ortdiffusion.export.sources.vae_sizes import vae_sizes
from ortdiffusion.manifest import VAE_DECODER
from ortdiffusion.messages import option

_DECODERS = [family.vae[VAE_DECODER] for family in FAMILIES]
_FIRST_LAYERS = [decoder.first_layer for decoder in _DECODERS]
# The architecture of every published AutoencoderKL. Other classes' defaults are the published ones.
_KL_CONFIG = {
    "_class_name": "AutoencoderKL",
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
}


def open_vae(name: PathLike, own: Vae, family: FamilySource, offline: bool) -> Component:
    if path := find_file(name, None, offline):
        component = _open_file(path, own)
    else:
        component = _open_folder(name, offline)
    if not component.class_name.startswith("Autoencoder"):
        raise ModelError(f"{name} is a {component.class_name}, not a VAE. Check {option('vae')}.")
    if component.class_name not in own.class_names:
        raise ModelError(
            f"{name} is an {component.class_name}, and this model takes an "
            f"{' or an '.join(own.class_names)}. Use a VAE of the {family.name} family."
        )
    _check_suits(type(own)(component), own, family)
    component.source.ignores_unexpected = own.component.source.ignores_unexpected
    component.source.add_alteration(component.subfolder, f"swapped for {component.source.label}")
    return component


def open_lone_vae(file: Checkpoint, options: ExportOptions) -> Source | None:
    """Return a source for a file that holds only a VAE, whose tensors tell its architecture."""
    if file.has(prefix := vae_prefix(file)) and not file.without((prefix,)).tensors:
        file = file.under(prefix)
    if not (config := _tiny_config(file) or _published_config(file)):
        return None
    if options.config:
        config = _open_folder(options.config, options.offline).config
    return Source.of_file(file, config | vae_sizes(file, config))


def other_family(
    vae: Vae, found: type[FamilySource], evidence: str, own: type[FamilySource]
) -> ModelError:
    example = f", such as {own.example_vae}" if own.example_vae else ""
    return ModelError(
        f"{vae.component.label} is a VAE of the {found.name} family ({evidence}), and would "
        f"scramble the colours of this {own.name} model. Use one of its own family{example}."
    )


def _check_suits(vae: Vae, own: Vae, family: FamilySource) -> None:
    label = vae.component.label
    if vae.interface() != own.interface():
        raise ModelError(
            f"{label} has {vae.channels} latent channels at 1/{vae.downscale} size, and this model "
            f"has {own.channels} at 1/{own.downscale}. Use a VAE of the {family.name} family."
        )
    scale = vae.component.config.get("scaling_factor")
    if scale in (None, family.vae_scale, own.config.get("scaling_factor")):
        return
    for other in FAMILIES:
        if scale == other.vae_scale:
            raise other_family(vae, other, f"its scaling_factor is {scale}", type(family))


def _open_folder(name: PathLike, offline: bool) -> Component:
    source = open_source(name, None, offline)
    if not {INDEX_FILE, CONFIG_FILE} & {*source.files}:
        raise not_a_model(source.label, source.files, name)
    return Component(source, "vae" if INDEX_FILE in source.files else "")


def _open_file(path: Path, own: Vae) -> Component:
    """Open a single file, with the config of the VAE that it replaces and its own sizes."""
    whole = Checkpoint.open(path.name, [path])
    # A whole checkpoint has its VAE under a prefix.
    files = (
        inner for each in whole.unwrappings() for inner in (each.under(vae_prefix(each)), each)
    )
    file = next((each for each in files if each.has("decoder.")), whole)
    if not (config := _tiny_config(file)):
        config = own.component.config
        # Of the decoder's first layer. `own.channels` may count them in patches.
        channels = next(s[1] for n, s in own.shapes().items() if n.startswith("decoder.") and s[3:])
        if not (first := file.shape_of(*_FIRST_LAYERS)):
            raise ModelError(f"{path} holds no VAE. Check {option('vae')}.")
        if first[1] != channels:
            raise ModelError(
                f"{path} has {first[1]} latent channels, and this model's VAE has {channels}. "
                "Use a VAE of the model's own family."
            )
    remedy = "Use a VAE of the model's own family, or give one as a folder with its config."
    return Component(Source.of_file(file, config | vae_sizes(file, config)), remedy=remedy)


def _tiny_config(file: Checkpoint) -> dict[str, Any] | None:
    first = file.shape_of("decoder.layers.0")
    return {"_class_name": "AutoencoderTiny", "latent_channels": first[1]} if first[1:] else None


def _published_config(file: Checkpoint) -> dict[str, Any] | None:
    if not (first := file.shape_of(*_FIRST_LAYERS))[1:]:
        return None
    for decoder in _DECODERS:
        if decoder.file_mark and any(re.search(decoder.file_mark, key) for key in file.tensors):
            return {"_class_name": decoder.class_names[0]}
    optional = {f"use_{name}": file.has(f"{name}.") for name in ("quant_conv", "post_quant_conv")}
    return _KL_CONFIG | optional | {"latent_channels": first[1], "sample_size": 512}
