"""An export, decided and checked before any weight is read."""

import dataclasses
import datetime
import logging
from dataclasses import dataclass
from pathlib import Path

from ortdiffusion.errors import InputError
from ortdiffusion.export.contents import Contents
from ortdiffusion.export.graph import Graph
from ortdiffusion.export.networks.clip import ClipText
from ortdiffusion.export.networks.network import Sizes
from ortdiffusion.export.networks.unet import UNet
from ortdiffusion.export.networks.vae import Vae
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.overlay import Overlay
from ortdiffusion.export.sources import Source
from ortdiffusion.export.writer import PROTOBUF_LIMIT
from ortdiffusion.manifest import FORMAT_VERSION, Manifest, Part, StaticSizes
from ortdiffusion.runtime.providers import PROVIDERS
from ortdiffusion.runtime.request import check_side

log = logging.getLogger(__name__)

_CLIP_LENGTH = 77


@dataclass(frozen=True)
class Plan:
    source: Source
    contents: Contents
    options: ExportOptions
    precision: str
    static: StaticSizes | None

    @property
    def parts(self) -> list[str]:
        return [self.options.only] if self.options.only else list(self.contents.networks)

    def precision_of(self, part: str) -> str:
        network = self.contents.networks[part]
        return "fp32" if isinstance(network, Vae) and network.needs_fp32 else self.precision

    def cfg_of(self, part: str) -> str:
        return self.options.cfg if part == "unet" else "host"

    def prompt_length(self, encoder: ClipText) -> int:
        return self.static.sequence_length if self.static else encoder.length

    def sizes(self, batch: int, width: int, height: int, sequence_length: int) -> Sizes:
        downscale = self.contents.downscale
        timestep: list[int] | None = [] if self.options.scalar_timestep else None
        return Sizes(batch, sequence_length, height // downscale, width // downscale, timestep)

    def graph(self, part: str, sizes: Sizes | None = None) -> Graph:
        """In fp32, without guidance, and unless `sizes` says otherwise at the exported sizes."""
        fused = self.options.target == "ort"
        network = self.contents.networks[part]
        return network.build(part, self.options.opset, fused, sizes or self._exported_sizes(part))

    def _exported_sizes(self, part: str) -> Sizes:
        if static := self.static:
            sizes = self.sizes(static.batch, static.width, static.height, static.sequence_length)
            return (
                sizes if self.cfg_of(part) == "host" else dataclasses.replace(sizes, batch="batch")
            )
        if self.options.scalar_timestep:
            return Sizes(timestep=[])
        return Sizes(timestep=["timesteps"] if self.options.target == "portable" else None)

    def manifest(self, parts: dict[str, Part]) -> Manifest:
        contents, recipe = self.contents, self.contents.recipe
        if recipe and self.static:
            width, height = self.static.width, self.static.height
            defaults = dataclasses.replace(recipe.defaults, width=width, height=height)
            recipe = dataclasses.replace(recipe, defaults=defaults)
        return Manifest(
            format_version=FORMAT_VERSION,
            family=contents.family.name if contents.family else None,
            source=self.source.label,
            revision=self.source.revision,
            created=datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
            precision=self.precision,
            target=self.options.target,
            providers=list(PROVIDERS),
            parts=parts,
            static=self.static,
            description=contents.notes.get("description", ""),
            subjects=contents.notes.get("subjects", []),
            recipe=recipe,
        )


def make_plan(source: Source, contents: Contents, options: ExportOptions, precision: str) -> Plan:
    plan = Plan(source, contents, options, precision, _static_sizes(contents, options))
    for part in plan.parts:
        _check_part(plan, part)
    unet = contents.networks.get("unet")
    if options.checkpoint and isinstance(unet, UNet):
        unet.overlay = Overlay(Path(options.checkpoint), unet.shapes())
    if kept := [part for part in plan.parts if plan.precision_of(part) != precision]:
        faster = contents.family.fp16_vae if contents.family else None
        log.warning(
            "The VAE is marked force_upcast, as it may overflow in fp16, so %s in fp32.%s",
            "it stays" if len(kept) > 1 else f"the {kept[0]} stays",
            f" For a faster one, add --vae {faster}" if faster else "",
        )
    return plan


def _static_sizes(contents: Contents, options: ExportOptions) -> StaticSizes | None:
    if not options.static:
        return None
    downscale = contents.downscale
    width = options.width or (options.latent_width or 0) * downscale or contents.size[0]
    height = options.height or (options.latent_height or 0) * downscale or contents.size[1]
    check_side("width", width, downscale)
    check_side("height", height, downscale)
    lengths = (n.length for n in contents.networks.values() if isinstance(n, ClipText))
    length = options.sequence_length or min(lengths, default=_CLIP_LENGTH)
    return StaticSizes(width, height, options.batch or 1, length)


def _check_part(plan: Plan, part: str) -> None:
    network, options = plan.contents.networks[part], plan.options
    check_sequence_length(plan, part)
    if plan.cfg_of(part) != "host" and "timestep_cond" in network.interface():
        raise InputError(
            f"--cfg {options.cfg} doesn't apply: this model has guidance built in, and never runs "
            "a negative prompt. Leave it out."
        )
    size = sum(weight.size for weight in plan.graph(part).weights.values())
    check_fits_inline(plan, part, size // 2 if plan.precision_of(part) == "fp16" else size)


def check_sequence_length(plan: Plan, part: str) -> None:
    network = plan.contents.networks[part]
    if isinstance(network, ClipText):
        length = plan.prompt_length(network)
        if not 3 <= length <= network.length:
            raise InputError(
                f"The {part} reads 3 to {network.length} tokens, not {length}. "
                "Change --sequence-length."
            )


def check_fits_inline(plan: Plan, part: str, size: int) -> None:
    if not plan.options.external_data and size > PROTOBUF_LIMIT:
        raise InputError(
            f"The {part} has {size / 1e9:.1f} GB of weights, and one ONNX file holds at most 2 GB. "
            "Leave out --no-external-data."
        )
