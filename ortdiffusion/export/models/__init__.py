"""The families and add-ons. Each has its networks, file names and reference in one place."""

import dataclasses
from collections.abc import Collection

from ortdiffusion.errors import InputError, about, check_choice
from ortdiffusion.export.models.controlnet import UNetControlNet
from ortdiffusion.export.models.family import AddOnSource, FamilySource
from ortdiffusion.export.models.flux import Flux
from ortdiffusion.export.models.flux2 import Flux2
from ortdiffusion.export.models.ip_adapter import IpAdapter
from ortdiffusion.export.models.qwen_image import QwenImage
from ortdiffusion.export.models.stable_diffusion import StableDiffusion, StableDiffusionXL
from ortdiffusion.export.models.upscaler import Upscaler
from ortdiffusion.export.models.z_controlnet import ZImageControlNet
from ortdiffusion.export.models.z_image import ZImage
from ortdiffusion.export.networks import clip
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.messages import option

# Where a single file or network suits several of them, it goes to the first.
FAMILIES: tuple[type[FamilySource], ...] = (
    StableDiffusion,
    StableDiffusionXL,
    ZImage,
    Flux2,
    QwenImage,
    Flux,
)
ADD_ONS: tuple[type[AddOnSource], ...] = (IpAdapter, UNetControlNet, Upscaler, ZImageControlNet)
LAYOUTS = [layout for family in FAMILIES for layout in family.layouts]
_NETWORKS = [pair for family in FAMILIES for pair in family.parts().items()]
# The options that act on only some networks.
_OWN_OPTIONS = {"image_encoder", *(name for _, kind in _NETWORKS for name in kind.own_options)}


def check_only(options: ExportOptions) -> None:
    """Refuse an `only` that no family has, and options that can't act on that part."""
    with about("only"):
        check_choice("part", options.only, dict(_NETWORKS))
    networks = [network for part, network in _NETWORKS if part == options.only]
    check_options_apply(options, networks, f"with {option('only', options.only)}")


def check_options_apply(
    options: ExportOptions,
    networks: Collection[Network | type[Network]],
    where: str,
    refused: Collection[str] = (),
) -> None:
    """Refuse an option that is given, if it is `refused` or acts only on other networks."""
    idle = _OWN_OPTIONS.difference(*(network.own_options for network in networks)).union(refused)
    for field in dataclasses.fields(options):
        if field.name in idle and getattr(options, field.name) != field.default:
            given = option(field.name, False if field.default is True else None)
            raise InputError(f"{given} has no effect {where}. Leave it out.", field=field.name)


def unread_outputs(family_name: str | None, part: str) -> set[str]:
    """Return the outputs that a graph for this part may lack: those of CLIP that go unread."""
    reads = next((family.clip_reads for family in FAMILIES if family.name == family_name), {})
    return {*clip.STACKS, *clip.STATES}.difference(reads.get(part, clip.STATES))
