"""An export, decided and checked before any weight is read."""

import dataclasses
import datetime
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ortdiffusion.errors import InputError, size_text
from ortdiffusion.export.families.contents import Contents
from ortdiffusion.export.graph.builder import Graph
from ortdiffusion.export.graph.writer import PROTOBUF_LIMIT
from ortdiffusion.export.layers.cpu import CpuLayers
from ortdiffusion.export.layers.cuda import CudaLayers
from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.export.layers.tuned import TunedLayers
from ortdiffusion.export.networks.network import Sizes
from ortdiffusion.export.networks.vae import Vae
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.precision.int8.layers import CalibratedLayers, Scheme
from ortdiffusion.export.precision.int8.rounding import candidates
from ortdiffusion.export.precision.matmul import CUDA_LAYERS, LAYERS
from ortdiffusion.export.precision.matmul.rotated import RotatedInt8Layers
from ortdiffusion.export.sources.source import Source
from ortdiffusion.manifest import (
    CALIBRATED_PARTS,
    DENOISERS,
    FORMAT_VERSION,
    PRECISIONS,
    Manifest,
    Part,
    StaticSizes,
)
from ortdiffusion.runtime.adapters.lora import Scaled, read_lora, stack
from ortdiffusion.runtime.providers.table import PROVIDERS, Provider
from ortdiffusion.runtime.request.request import check_side

log = logging.getLogger(__name__)

_TARGET_LAYERS = {"portable": Layers, "ort": TunedLayers, "cuda": CudaLayers}


@dataclass(frozen=True)
class Plan:
    source: Source
    contents: Contents
    options: ExportOptions
    precision: str
    static: StaticSizes | None
    is_draft: bool = False
    fused: bool = True  # where the target allows it
    for_cpu: bool = False
    for_cuda: bool = False  # as a variant of the `ort` target
    schemes: dict[str, Scheme] = field(default_factory=dict)  # for int8, once it is calibrated
    _sizes: dict[str, dict[str, int]] = field(default_factory=dict)  # shared with its variants

    @property
    def parts(self) -> list[str]:
        return [self.options.only] if self.options.only else list(self.contents.networks)

    @property
    def calibrated_parts(self) -> list[str]:
        int8 = (part for part in self.parts if self.precision_of(part) == "int8")
        return [part for part in int8 if part in CALIBRATED_PARTS]

    @property
    def providers(self) -> list[str]:
        target = self.options.target
        precisions = {part: self.precision_of(part) for part in self.parts}.items()
        graphs = [(name, target, self.provider_limits(part).get(name)) for part, name in precisions]
        return [name for name, row in PROVIDERS.items() if all(row.can_run(*g) for g in graphs)]

    def provider_limits(self, part: str) -> dict[str, list[str]]:
        """See `manifest.Part.providers`."""
        is_rotated = part == "transformer" and self.options.target != "cuda"
        return {"int8": ["cpu"]} if part in CALIBRATED_PARTS or is_rotated else {}

    @property
    def is_for_cuda(self) -> bool:
        return self.for_cuda or self.options.target == "cuda"

    def draft(self, target: str = "ort", fused: bool = True) -> "Plan":
        """Graphs that only supply real inputs: fp32, or int8 where that is too large."""
        options = ExportOptions(target=target, opset=self.options.opset, slim=False)
        changes: dict[str, Any] = {"precision": "int8", "is_draft": True, "schemes": {}}
        return dataclasses.replace(self, options=options, fused=fused, **changes)

    def precision_of(self, part: str) -> str:
        if self.is_draft and part in CALIBRATED_PARTS:
            return "fp32"
        return self.precision if self.precision in self.weight_bytes(part) else "fp32"

    def needs_ranges(self, part: str) -> bool:
        is_half = self.precision_of(part) == "fp16"
        return is_half and not self.contents.networks[part].reduces_products

    def has_stages(self, part: str) -> bool:
        options = self.options
        is_plain = self.is_draft or options.target == "portable" or options.scalar_timestep
        return part in DENOISERS and options.external_data and not is_plain

    def takes_adapters(self, part: str) -> bool:
        return not self.is_draft and not isinstance(self.contents.networks[part], Vae)

    def variants(self, part: str) -> dict[str, "Plan"]:
        """For graphs that suit some providers better, over the same weights."""
        is_shared = self.options.target == "ort" and self.options.external_data
        if self.is_draft or not is_shared or part in self.schemes:
            return {}
        # Compilers fuse attention themselves, and would leave ONNX Runtime's node to the host.
        variants = {"unfused": dataclasses.replace(self, fused=False)}
        if self.precision_of(part) == "fp32":
            variants["cpu"] = dataclasses.replace(self, for_cpu=True)
        if "cuda" in self.providers:
            variants["cuda"] = dataclasses.replace(self, for_cuda=True)
        return variants

    def weight_bytes(self, part: str) -> dict[str, int]:
        """At each precision that the part can have. Calibration may keep more layers in fp32."""
        if part not in self._sizes:
            network = self.contents.networks[part]
            counts = {name: math.prod(shape) for name, shape in network.shapes().items()}
            sizes = {"fp32": 4 * sum(counts.values())}
            if network.reduces_products:
                for precision in PRECISIONS[1:]:
                    layers = self._reduced_layers(part, precision)
                    graph = network.build(Graph(part, 20, True), Sizes(), layers)
                    sizes[precision] = graph.weight_bytes
            elif not (isinstance(network, Vae) and network.needs_fp32):
                sizes["fp16"] = sizes["fp32"] // 2
            if (
                part in CALIBRATED_PARTS
                and self.contents.recipe
                and "unet" in self.contents.networks
            ):
                names = candidates(network.skeleton, network.foreign_prefixes)
                if saved := 3 * sum(counts[f"{name}.weight"] for name in names):
                    sizes["int8"] = sizes["fp32"] - saved
            self._sizes[part] = sizes
        return self._sizes[part]

    def stored_bytes(self, part: str) -> int:
        return self.weight_bytes(part)[self.precision_of(part)]

    def cfg_of(self, part: str) -> str:
        return self.options.cfg if part in DENOISERS else "host"

    def graph(self, part: str, sizes: Sizes | None = None) -> Graph:
        """Without guidance, and in fp32 if it `needs_ranges`."""
        is_tuned = self.options.target != "portable"
        fused = is_tuned and self.fused
        graph = Graph(part, self.options.opset, fused, staged=is_tuned, for_cuda=self.is_for_cuda)
        sizes = sizes or self._exported_sizes(part)
        return self.contents.networks[part].build(graph, sizes, self._layers(part))

    def _layers(self, part: str) -> Callable[..., Layers]:
        network = self.contents.networks[part]
        if network.reduces_products:
            return self._reduced_layers(part, self.precision_of(part))
        area = math.prod(network.sample_size(1))
        if part in self.schemes:
            return partial(CalibratedLayers, area=area, scheme=self.schemes[part])
        if self.for_cpu:
            return partial(CpuLayers, area=area)
        return _TARGET_LAYERS[self.options.target]

    def _reduced_layers(self, part: str, precision: str) -> type[Layers]:
        is_for_cpu = precision in self.provider_limits(part)
        layers = CUDA_LAYERS if self.is_for_cuda and not self.is_draft else LAYERS
        return RotatedInt8Layers if is_for_cpu else layers[precision]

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
                frames=denoiser.frames if denoiser else 1,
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
            providers=self.providers,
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
        denoiser.apply_fine_tune(Path(options.checkpoint))
    if options.loras:
        _bake(contents, options)
    if not plan.providers:
        raise InputError(
            "This model's int8 runs only on the CPU, so it conflicts with --target cuda. Use fp16."
        )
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


def _bake(contents: Contents, options: ExportOptions) -> None:
    networks = {part: n for part, n in contents.networks.items() if not isinstance(n, Vae)}
    shapes = {part: network.layer_shapes() for part, network in networks.items()}
    encoders = [part for part, network in networks.items() if network.role == "prompt"]
    loras = [Scaled(read_lora(path, shapes, encoders), s, s) for path, s in options.loras]
    for part, layers in stack(loras, encoders).items():
        networks[part].lora = layers


def _with_precision(plan: Plan, provider: Provider) -> Plan:
    options = plan.options
    precision = options.plain_precision(provider)
    is_large = any(plan.contents.networks[part].reduces_products for part in plan.parts)
    if options.precision == "auto":
        if is_large and precision == "fp32" and options.target != "portable":
            precision = "int8"  # Z-Image takes 24 GB in fp32
        log.info("Precision: %s (chosen for %s)", precision, provider.name)
    elif precision != "fp16" and all(precision not in plan.weight_bytes(p) for p in plan.parts):
        able = "Z-Image's transformer and text encoder"
        if precision == "int8":
            able += ", and for the UNet and VAE decoder of a model that can draw"
        raise InputError(f"--precision {precision} is for {able}. Use fp32 or fp16.")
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
