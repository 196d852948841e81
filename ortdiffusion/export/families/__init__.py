"""A family says which networks a model has, how its files are laid out and how it is run."""

import dataclasses
from collections.abc import Collection

from ortdiffusion.errors import InputError, check_choice
from ortdiffusion.export.families.family import Family
from ortdiffusion.export.families.flux import Flux
from ortdiffusion.export.families.flux2 import Flux2
from ortdiffusion.export.families.qwen_image import QwenImage
from ortdiffusion.export.families.sd import StableDiffusion
from ortdiffusion.export.families.sdxl import StableDiffusionXL
from ortdiffusion.export.families.z_image import ZImage
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.options import ExportOptions, flag_of

# Where a single file or network suits several of them, it goes to the first.
FAMILIES: tuple[type[Family], ...] = (
    StableDiffusion,
    StableDiffusionXL,
    ZImage,
    Flux2,
    QwenImage,
    Flux,
)
LAYOUTS = [layout for family in FAMILIES for layout in family.layouts]
_NETWORKS = [pair for family in FAMILIES for pair in family.parts().items()]


def check_only(options: ExportOptions) -> None:
    """Refuse an `--only` that no family has, and options that can't act on that part."""
    check_choice("part", options.only, dict(_NETWORKS))
    networks = [network for part, network in _NETWORKS if part == options.only]
    check_options_apply(options, networks, f"with --only {options.only}")


def check_options_apply(
    options: ExportOptions, networks: Collection[Network | type[Network]], where: str
) -> None:
    """Refuse an option that is given, and acts only on networks other than these."""
    idle = {name for _, network in _NETWORKS for name in network.own_options} | {"image_encoder"}
    idle -= {name for network in networks for name in network.own_options}
    for field in dataclasses.fields(options):
        if field.name in idle and getattr(options, field.name) != field.default:
            raise InputError(f"{flag_of(field.name)} has no effect {where}. Leave it out.")
