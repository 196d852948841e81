"""An export, decided and checked before any weight is read."""

import datetime
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from ortdiffusion.errors import InputError, size_text
from ortdiffusion.export.contents import Contents
from ortdiffusion.export.layers.cuda import CudaLayers
from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.export.layers.tuned import CpuLayers, TunedLayers
from ortdiffusion.export.networks import Sizes
from ortdiffusion.export.options import WIDE_QDQ_OPSET, ExportOptions
from ortdiffusion.export.precision.calibrated import Scheme
from ortdiffusion.export.precision.methods import Measuring, Method
from ortdiffusion.export.sources.source import Source
from ortdiffusion.manifest import FORMAT_VERSION, PRECISIONS, Manifest, Part, Recipe, StaticSizes
from ortdiffusion.onnxgraph.builder import INT8, Graph
from ortdiffusion.onnxgraph.files import PROTOBUF_LIMIT
from ortdiffusion.request import check_side
from ortdiffusion.runtime.adapters.lora import Scaled, read_lora, stack
from ortdiffusion.runtime.engine.machine import suited_precision
from ortdiffusion.runtime.engine.providers import PROVIDERS, Provider
from ortdiffusion.runtime.models import NAMINGS

log = logging.getLogger(__name__)

_LAYERS = {"portable": Layers, "ort": TunedLayers, "cuda": CudaLayers}  # by target


class Base(NamedTuple):
    """An existing export, which draws with a new add-on to give it real inputs."""

    folder: Path
    manifest: Manifest
    provider: str

    @property
    def recipe(self) -> Recipe:
        return self.manifest.recipe_to_draw(self.folder)


@dataclass(frozen=True)
class Plan:
    source: Source
    contents: Contents
    options: ExportOptions
    precision: str
    static: StaticSizes | None
    is_for_measuring: bool = False
    variant: Literal["unfused", "cpu", "cuda"] | None = None  # see `variants`
    schemes: dict[str, Scheme] = field(default_factory=dict)  # by part, once it is calibrated
    base: Base | None = None
    # Shared with its copies: by part, and by whether it is for the portable target.
    _sizes: dict[tuple[str, bool], dict[str, int]] = field(default_factory=dict)

    @property
    def parts(self) -> list[str]:
        return [self.options.only] if self.options.only else list(self.contents.networks)

    @property
    def parts_taking_base(self) -> list[str]:
        return [part for part in self.parts if "base" in self.contents.networks[part].own_options]

    @property
    def providers(self) -> list[str]:
        target = self.options.target
        graphs = [(self.precision_of(p), target, self._able(self.method(p))) for p in self.parts]
        return [name for name, row in PROVIDERS.items() if all(row.can_run(*g) for g in graphs)]

    @property
    def precisions(self) -> list[str]:
        """The precisions that some part can have with this target, from the most exact."""

        def is_possible(plan: Plan) -> bool:
            parts = [part for part in self.parts if plan.precision_of(part) == plan.precision]
            if self.options.target == "portable":
                parts = [part for part in parts if plan.method(part).is_portable]
            return bool(parts and plan.providers)

        return [name for name in PRECISIONS if is_possible(replace(self, precision=name))]

    @property
    def is_for_cuda(self) -> bool:
        return "cuda" in (self.variant, self.options.target)

    @property
    def is_portable(self) -> bool:
        """Whether its precisions are those in standard operators."""
        return self.options.target == "portable" and not self.is_for_measuring

    def for_measuring(self, target: str = "ort") -> "Plan":
        """Return a plan for graphs that only supply real inputs: fp32, or int8 if too large."""
        options = ExportOptions(target=target, opset=self.options.opset, slim=False)
        return replace(self, options=options, precision="int8", is_for_measuring=True, schemes={})

    def methods(self, part: str) -> dict[str, Method]:
        """Return the network's method for each precision, as this target has it."""
        rows = self.contents.networks[part].methods.items()
        if self.is_for_measuring:  # which runs on the CPU, whatever the target
            return dict(rows)
        target = "cuda" if self.is_for_cuda else self.options.target
        return {name: method.by_target.get(target, method) for name, method in rows}

    def method(self, part: str) -> Method:
        return self.methods(part)[self.precision_of(part)]

    def precision_of(self, part: str) -> str:
        network = self.contents.networks[part]
        if self.is_for_measuring and not network.is_large:
            return "fp32"
        sizes = self.weight_bytes(part)
        if self.precision == "int4" and "int4" not in sizes and network.is_large:
            return "int8"  # fp32 might not fit
        return self.precision if self.precision in sizes else "fp32"

    def parts_needing(self, measuring: Measuring) -> list[str]:
        return [part for part in self.parts if self.method(part).measuring == measuring]

    def provider_limits(self, part: str) -> dict[str, list[str]]:
        """Return `manifest.Part.providers`."""
        limits = {name: each.providers for name, each in self.methods(part).items()}
        limits[self.precision_of(part)] = self._able(self.method(part))
        return {name: able for name, able in limits.items() if able}

    def _able(self, method: Method) -> list[str] | None:
        """Return the providers that can run a method's graphs, if others can't."""
        if method.providers and method.unfused_matmul and self._has_variants:
            return [*method.providers, "openvino"]
        return method.providers

    def weight_bytes(self, part: str) -> dict[str, int]:
        """Return the size of the part's weights at each precision that it can have."""
        if (key := (part, self.is_portable)) not in self._sizes:
            sizes = {name: self._size(part, each) for name, each in self.methods(part).items()}
            self._sizes[key] = {name: size for name, size in sizes.items() if size}
        return self._sizes[key]

    def _size(self, part: str, method: Method) -> int:
        network, denoiser = self.contents.networks[part], self.contents.denoiser
        if method.measuring == "calibration":  # a model's decoder follows its denoiser in that
            rows = self.methods(denoiser.part).values() if denoiser and self.contents.recipe else ()
            has_steps = any(row.measuring == "calibration" for row in rows)
            is_lone_vae = network.role == "vae" and self.options.only == part
            if not (has_steps or is_lone_vae) and "base" not in network.own_options:
                return 0
            if self.is_portable and not self.qdq_candidates(part):
                return 0
        if method.size:
            counts = {name: math.prod(shape) for name, shape in network.shapes().items()}
            return method.size(network.skeleton, counts)
        return self._unmeasured_graph(part, method).weight_bytes

    def _unmeasured_graph(self, part: str, method: Method) -> Graph:
        layers = partial(Layers, matmul=method.matmul)
        return self.contents.networks[part].build(Graph(part, 20, True), Sizes(), layers)

    def qdq_candidates(self, part: str) -> list[str]:
        """Return the layers that calibration may choose to write as QDQ."""
        weights = self._unmeasured_graph(part, self.methods(part)["int8"]).weights
        return [n.removesuffix(".weight") for n, each in weights.items() if each.dtype == INT8]

    def activation_bits(self, part: str) -> int | None:
        return self.schemes[part].activation_bits if part in self.schemes else None

    def opset_of(self, part: str) -> int:
        return max(self.options.opset, WIDE_QDQ_OPSET if self.activation_bits(part) == 16 else 0)

    def stored_bytes(self, part: str) -> int:
        return self.weight_bytes(part)[self.precision_of(part)]

    def has_stages(self, part: str) -> bool:
        options = self.options
        is_plain = self.is_for_measuring or options.target == "portable" or options.scalar_timestep
        return self.contents.networks[part].has_stages and self._shares_weights and not is_plain

    @property
    def _shares_weights(self) -> bool:
        """Whether a part may have several graphs, which read one data file."""
        return self.options.external_data and self.options.save_onnx is None

    @property
    def _has_variants(self) -> bool:
        return self.options.target == "ort" and self._shares_weights and not self.is_for_measuring

    def takes_adapters(self, part: str) -> bool:
        is_kept = not self.is_for_measuring and self.options.save_onnx is None
        return is_kept and self.contents.networks[part].takes_adapters

    def cfg_of(self, part: str) -> str:
        return self.options.cfg if self.contents.networks[part].role == "step" else "host"

    def variants(self, part: str) -> dict[str, "Plan"]:
        """Return plans for graphs that suit some providers better, over the same weights."""
        if not self._has_variants:
            return {}
        # Compilers fuse attention themselves, and would leave ONNX Runtime's node to the host.
        is_for_cpu = self._able(self.method(part)) == ["cpu"]
        variants = {} if is_for_cpu else {"unfused": replace(self, variant="unfused")}
        if self.precision_of(part) == "fp32":
            variants["cpu"] = replace(self, variant="cpu")
        if "cuda" in self.providers:
            variants["cuda"] = replace(self, variant="cuda")
        return variants

    def graph(self, part: str, sizes: Sizes | None = None) -> Graph:
        """Build the graph without guidance. What still needs measuring is left in fp32."""
        network, method = self.contents.networks[part], self.method(part)
        is_tuned = self.options.target != "portable"
        fused = is_tuned and self.variant != "unfused"
        graph = Graph(part, self.opset_of(part), fused, staged=is_tuned, for_cuda=self.is_for_cuda)
        layers: Callable[..., Layers] = _LAYERS[self.options.target]
        matmul = method.matmul
        if self.variant == "unfused":  # fp16 is measured on this, so it keeps the target's names
            matmul = method.unfused_matmul or matmul
        elif self.variant == "cpu" or method.providers == ["cpu"]:
            layers = partial(CpuLayers, area=math.prod(network.sample_size(1)))
        if method.measuring == "calibration":
            matmul = partial(matmul, scheme=self.schemes.get(part, Scheme({}, {}, 0)))
        sizes = sizes or self._exported_sizes(part)
        return network.build(graph, sizes, partial(layers, matmul=matmul))

    def example_sizes(self, part: str) -> Sizes:
        """Return the static sizes, or for a dynamic graph some odd ones."""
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
                is_static=True,
            )
        return replace(sizes, timestep=[] if self.options.scalar_timestep else None)

    def _exported_sizes(self, part: str) -> Sizes:
        if self.static:
            sizes = self.example_sizes(part)
            return sizes if self.cfg_of(part) == "host" else replace(sizes, batch="batch")
        if self.options.scalar_timestep:
            return Sizes(timestep=[])
        return Sizes(timestep=["timesteps"] if self.options.target == "portable" else None)

    def manifest(self, parts: dict[str, Part]) -> Manifest:
        contents, recipe = self.contents, self.contents.recipe
        if recipe and self.static:
            width, height = self.static.width, self.static.height
            defaults = replace(recipe.defaults, width=width, height=height)
            recipe = replace(recipe, defaults=defaults)
        return Manifest(
            format_version=FORMAT_VERSION,
            family=contents.family_name,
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
            add_on=contents.add_on.manifest_entry if contents.add_on else None,
        )


def make_plan(
    source: Source, contents: Contents, options: ExportOptions, provider: Provider
) -> Plan:
    static = _static_sizes(contents, options)
    plan = _with_precision(Plan(source, contents, options, "fp32", static), provider)
    denoiser = contents.denoiser
    if options.base is not None:
        _check_base_applies(plan)
    if denoiser and options.cfg != "host" and (reason := denoiser.why_no_guidance_inside):
        raise InputError(f"--cfg {options.cfg} doesn't apply: {reason}. Leave it out.")
    for part in plan.parts:
        check_sequence_length(plan, part)
        check_fits_inline(plan, part, plan.stored_bytes(part))
        plan.graph(part)  # refuses a network with layers that aren't known
    if denoiser and options.checkpoint:
        denoiser.weights.apply_fine_tune(Path(options.checkpoint))
    if options.loras:
        _bake(contents, options)
    if not plan.providers:
        raise InputError(
            f"This model's {plan.precision} doesn't run on CUDA, so it conflicts with "
            f"--target cuda. Use {' or '.join(plan.precisions)}."
        )
    _advise_on_precision(plan, provider)
    if not options.prompt_length:
        log.warning(
            "With --no-prompt-length the padding counts as caption, so pictures differ from "
            "those of other exports."
        )
    if options.only and plan.precision_of(options.only) == "fp32" and plan.precision == "fp16":
        log.warning("The %s stays in fp32, since fp16 may not be exact enough.", options.only)
    return plan


def _check_base_applies(plan: Plan) -> None:
    if not plan.parts_taking_base:
        raise InputError(
            f"--base has no effect on {plan.source.label}: it is for a ControlNet of Stable "
            "Diffusion or SDXL. Leave it out."
        )
    options = plan.options
    if plan.precision == "fp32" and options.validate == "none" and not options.save_calibration:
        raise InputError("--base has no effect on fp32 with --validate none. Leave it out.")


def _advise_on_precision(plan: Plan, provider: Provider) -> None:
    if provider.is_gpu or provider.compiles or plan.options.target != "ort":
        return
    networks = (plan.contents.networks[part] for part in plan.parts)
    if any(each.role in ("step", "control") and not each.is_large for each in networks):
        suited, reason = suited_precision()
        if suited != plan.precision and suited in plan.precisions:
            log.info("--precision %s suits this CPU. %s", suited, reason)


def _bake(contents: Contents, options: ExportOptions) -> None:
    networks = {part: n for part, n in contents.networks.items() if n.takes_adapters}
    encoders = [part for part, network in networks.items() if network.role == "prompt"]
    weights = {part: network.weights for part, network in networks.items()}
    loras = [Scaled(read_lora(path, weights, encoders, NAMINGS), s, s) for path, s in options.loras]
    stacked = stack(loras, encoders)
    for warning in stacked.warnings:
        log.warning("%s", warning)
    for part, layers in stacked.changes.items():
        networks[part].weights.lora = layers
    interfaces = {part: networks[part].interface() for part in encoders}
    widths = {part: each["width"] for part, each in interfaces.items() if "width" in each}
    for embedding in stacked.embeddings:
        try:
            if options.save_onnx or not options.external_data:
                raise InputError("An export with one graph for each part can't hold embeddings.")
            for part, vectors in embedding.fitted(widths).items():
                networks[part].weights.embeddings.setdefault(embedding.word, vectors)
        except InputError as error:
            log.warning("The word %r of %s is left out. %s", embedding.word, embedding.file, error)


def _with_precision(plan: Plan, provider: Provider) -> Plan:
    precision, networks = plan.options.plain_precision(provider), plan.contents.networks
    is_add_on = plan.contents.add_on is not None

    def applies(precision: str) -> bool:
        return any(precision in plan.weight_bytes(part) for part in plan.parts)

    if plan.options.precision == "auto":
        is_large = any(networks[part].is_large for part in plan.parts)
        if is_large and precision == "fp32" and plan.options.target != "portable":
            precision = "int8"
        if is_add_on and not applies(precision):
            precision = "fp32"
        log.info("Precision: %s (chosen for %s)", precision, provider.name)
    elif (is_add_on or precision != "fp16") and not applies(precision):
        fault = f"doesn't apply to this model's {', '.join(plan.parts)}"
        if not is_add_on and any(precision in plan.methods(part) for part in plan.parts):
            fault += ". It needs a model that can draw, with layers to calibrate in its denoiser "
            fault += "and in this part"
        raise InputError(f"--precision {precision} {fault}. Use {' or '.join(plan.precisions)}.")
    return replace(plan, precision=precision)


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
