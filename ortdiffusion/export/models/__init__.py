"""A family says which networks a model has, how its files are laid out and how it is run."""

import dataclasses
from collections.abc import Collection

from ortdiffusion.errors import InputError, check_choice
from ortdiffusion.export.models.controlnet import UNetControlNet
from ortdiffusion.export.models.family import AddOnSource, Family
from ortdiffusion.export.models.flux import Flux
from ortdiffusion.export.models.flux2 import Flux2
from ortdiffusion.export.models.ip_adapter import IpAdapter
from ortdiffusion.export.models.qwen_image import QwenImage
from ortdiffusion.export.models.stable_diffusion import StableDiffusion, StableDiffusionXL
from ortdiffusion.export.models.upscaler import Upscaler
from ortdiffusion.export.models.z_controlnet import ZImageControlNet
from ortdiffusion.export.models.z_image import ZImage
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.options import ExportOptions, flag_of
from ortdiffusion.export.sources.checkpoint import Checkpoint
from ortdiffusion.export.sources.source import CONFIG_FILE, INDEX_FILE, Component, Source
from ortdiffusion.manifest import ADD_ON_TITLES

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


ADD_ONS: tuple[type[AddOnSource], ...] = (IpAdapter, UNetControlNet, Upscaler, ZImageControlNet)
# An add-on is exported whole, and serves models of any size and precision.
_IDLE_OPTIONS = ("only", "vae", "config", "static", "io_dtype")


def open_add_on_file(file: Checkpoint, options: ExportOptions) -> Source | None:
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
    where = f"on this {ADD_ON_TITLES[add_on.stated.kind]}"
    for field in dataclasses.fields(options):
        is_idle = field.name in _IDLE_OPTIONS and field.name not in kind.own_options
        if is_idle and getattr(options, field.name) != field.default:
            raise InputError(f"{flag_of(field.name)} has no effect {where}. Leave it out.")
    check_options_apply(options, add_on.networks.values(), where)
    return add_on
