"""An export, decided and checked before any weight is read."""

import dataclasses
import datetime
import logging
import math
from dataclasses import dataclass, field
from pathlib import Path

from ortdiffusion.errors import InputError, size_text
from ortdiffusion.export.contents import Contents
from ortdiffusion.export.graph import Graph
from ortdiffusion.export.networks.network import Sizes
from ortdiffusion.export.networks.vae import Vae
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.overlay import Overlay
from ortdiffusion.export.products import LAYERS
from ortdiffusion.export.sources import Source
from ortdiffusion.export.writer import PROTOBUF_LIMIT
from ortdiffusion.manifest import DENOISERS, FORMAT_VERSION, PRECISIONS, Manifest, Part, StaticSizes
from ortdiffusion.runtime.providers import PROVIDERS, Provider
from ortdiffusion.runtime.request import check_side

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    source: Source
    contents: Contents
    options: ExportOptions
    precision: str
    static: StaticSizes | None
    _sizes: dict[str, dict[str, int]] = field(default_factory=dict)  # shared with its variants

    @property
    def parts(self) -> list[str]:
        return [self.options.only] if self.options.only else list(self.contents.networks)

    def draft(self, target: str = "ort") -> "Plan":
        """Graphs that only supply real inputs: fp32, or int8 where that is too large."""
        options = ExportOptions(target=target, opset=self.options.opset, slim=False)
        return dataclasses.replace(self, options=options, precision="int8")

    def precision_of(self, part: str) -> str:
        return self.precision if self.precision in self.weight_bytes(part) else "fp32"

    def needs_ranges(self, part: str) -> bool:
        is_half = self.precision_of(part) == "fp16"
        return is_half and not self.contents.networks[part].reduces_products

    def weight_bytes(self, part: str) -> dict[str, int]:
        """At each precision that the part can have."""
        if part not in self._sizes:
            network = self.contents.networks[part]
            whole = 4 * sum(map(math.prod, network.shapes().values()))
            sizes = {"fp32": whole}
            if network.reduces_products:
                for precision in PRECISIONS[1:]:
                    graph = network.build(Graph(part, 20, True), Sizes(), LAYERS[precision])
                    sizes[precision] = sum(weight.size for weight in graph.weights.values())
            elif not (isinstance(network, Vae) and network.needs_fp32):
                sizes["fp16"] = whole // 2
            self._sizes[part] = sizes
        return self._sizes[part]

    def stored_bytes(self, part: str) -> int:
        return self.weight_bytes(part)[self.precision_of(part)]

    def cfg_of(self, part: str) -> str:
        return self.options.cfg if part in DENOISERS else "host"

    def graph(self, part: str, sizes: Sizes | None = None) -> Graph:
        """Without guidance, and in fp32 if it `needs_ranges`."""
        network = self.contents.networks[part]
        graph = Graph(part, self.options.opset, fused=self.options.target == "ort")
        layers = LAYERS[self.precision_of(part) if network.reduces_products else "fp32"]
        return network.build(graph, sizes or self._exported_sizes(part), layers)

    def trial_sizes(self, part: str) -> Sizes:
        """The static sizes, or for a dynamic graph some odd ones."""
        sizes = self.contents.networks[part].odd_sizes
        if static := self.static:
            downscale, denoiser = self.contents.downscale, self.contents.denoiser
            sizes = Sizes(
                batch=static.batch,
                sequence=static.sequence_length,
                latent_height=static.height // downscale,
                latent_width=static.width // downscale,
                frames=denoiser.interface().get("frames", 1) if denoiser else 1,
                prompt_length=self.options.prompt_length,
            )
        return dataclasses.replace(sizes, timestep=[] if self.options.scalar_timestep else None)

    def _exported_sizes(self, part: str) -> Sizes:
        if self.static:
            sizes = self.trial_sizes(part)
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


def make_plan(
    source: Source, contents: Contents, options: ExportOptions, provider: Provider
) -> Plan:
    static = _static_sizes(contents, options)
    plan = _with_precision(Plan(source, contents, options, "fp32", static), provider)
    denoiser = contents.denoiser
    if denoiser and options.cfg != "host" and (reason := denoiser.why_no_guidance_inside()):
        raise InputError(f"--cfg {options.cfg} doesn't apply: {reason}. Leave it out.")
    for part in plan.parts:
        check_sequence_length(plan, part)
        check_fits_inline(plan, part, plan.stored_bytes(part))
        plan.graph(part)  # refuses a network with layers that aren't known
    if denoiser and options.checkpoint:
        denoiser.overlay = Overlay(Path(options.checkpoint), denoiser.shapes())
    if not options.prompt_length:
        log.warning(
            "With --no-prompt-length the padding counts as caption, so pictures differ from "
            "those of other exports."
        )
    kept = [part for part in plan.parts if plan.precision_of(part) != plan.precision]
    if kept and plan.precision == "fp16":
        faster = contents.family.fp16_vae if contents.family else None
        log.warning(
            "The VAE is marked force_upcast, as it may overflow in fp16, so %s in fp32.%s",
            "it stays" if len(kept) > 1 else f"the {kept[0]} stays",
            f" For a faster one, add --vae {faster}" if faster else "",
        )
    return plan


def _with_precision(plan: Plan, provider: Provider) -> Plan:
    options = plan.options
    precision = options.plain_precision(provider)
    is_large = any(plan.contents.networks[part].reduces_products for part in plan.parts)
    if options.precision == "auto":
        if is_large and precision == "fp32" and options.target != "portable":
            precision = "int8"  # Z-Image takes 24 GB in fp32
        log.info("Precision: %s (chosen for %s)", precision, provider.name)
    elif not is_large and precision not in ("fp32", "fp16"):
        raise InputError(
            f"--precision {precision} is for Z-Image's transformer and text encoder. "
            "Use fp32 or fp16."
        )
    return dataclasses.replace(plan, precision=precision)


def _static_sizes(contents: Contents, options: ExportOptions) -> StaticSizes | None:
    if not options.static:
        return None
    downscale = contents.downscale
    width = options.width or (options.latent_width or 0) * downscale or contents.size[0]
    height = options.height or (options.latent_height or 0) * downscale or contents.size[1]
    check_side("width", width, contents.side_multiple)
    check_side("height", height, contents.side_multiple)
    length = options.sequence_length or contents.sequence_length
    return StaticSizes(width, height, options.batch or 1, length)


def check_sequence_length(plan: Plan, part: str) -> None:
    if plan.static:
        plan.contents.networks[part].check_sequence_length(plan.static.sequence_length)


def check_fits_inline(plan: Plan, part: str, size: int) -> None:
    if not plan.options.external_data and size > PROTOBUF_LIMIT:
        raise InputError(
            f"The {part} has {size_text(size)} of weights, and one ONNX file holds at most 2 GB. "
            "Leave out --no-external-data."
        )
