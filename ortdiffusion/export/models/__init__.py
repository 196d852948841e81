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
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.source import CONFIG_FILE, INDEX_FILE, Component, Source
from ortdiffusion.manifest import ADD_ON_TITLES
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
_OWN_OPTIONS = {"image_encoder", *(name for _, each in _NETWORKS for name in each.own_options)}
# An add-on is exported whole, and serves models of any size and precision.
_NOT_FOR_ADD_ONS = ("only", "vae", "config", "static", "io_dtype")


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
    reads = next((each.clip_reads for each in FAMILIES if each.name == family_name), {})
    return {*clip.STACKS, *clip.STATES}.difference(reads.get(part, clip.STATES))


def open_add_on_file(file: Checkpoint) -> Source | None:
    """Return a source whose config comes from the file's tensors, if the file is an add-on."""
    config = next(filter(None, (each.config_of(file) for each in ADD_ONS)), None)
    return Source.of_file(file, config) if config else None


def read_add_on(source: Source, options: ExportOptions) -> AddOnSource | None:
    if INDEX_FILE in source.files or CONFIG_FILE not in (*source.files, *source.edits):
        return None
    component = Component(source)
    kind = next((each for each in ADD_ONS if component.class_name in each.class_names), None)
    if kind is None:
        return None
    add_on = kind(component, options)
    where = f"on this {ADD_ON_TITLES[add_on.manifest_entry.kind]}"
    check_options_apply(options, add_on.networks.values(), where, refused=_NOT_FOR_ADD_ONS)
    return add_on
