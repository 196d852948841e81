"""An export, decided and checked before any weight is read, and the graphs that follow from it."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

from ortdiffusion.errors import InputError, about, size_text
from ortdiffusion.export.contents import Contents
from ortdiffusion.export.layers import Layers
from ortdiffusion.export.networks import Sizes
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.options import WIDE_QDQ_OPSET, ExportOptions
from ortdiffusion.export.precision.calibrated import Scheme
from ortdiffusion.export.precision.methods import Measuring, Method
from ortdiffusion.export.precision.sketches import Sketch
from ortdiffusion.export.sources.source import Source
from ortdiffusion.export.targets import ORT, TARGETS, Target
from ortdiffusion.manifest import Cfg, Manifest, Recipe, StaticSizes, computed_precision
from ortdiffusion.messages import Message, option, warn
from ortdiffusion.onnxgraph.builder import INT8, UINT8, Graph
from ortdiffusion.onnxgraph.files import PROTOBUF_LIMIT
from ortdiffusion.request import check_side
from ortdiffusion.runtime import kernels
from ortdiffusion.runtime.adapters.lora import Scaled, read_lora, stack
from ortdiffusion.runtime.engine.machine import suited_precision
from ortdiffusion.runtime.engine.providers import PROVIDERS, Provider
from ortdiffusion.runtime.models import NAMINGS

log = logging.getLogger(__name__)


class BaseExport(NamedTuple):
    """An existing export, which generates with a new add-on to give it real inputs."""

    folder: Path
    manifest: Manifest
    provider: str

    @property
    def recipe(self) -> Recipe:
        return self.manifest.require_recipe(self.folder)


@dataclass(frozen=True)
class PartPlan:
    """What was decided for one network."""

    name: str
    network: Network
    methods: dict[str, Method]  # by precision, as the target has them
    weight_bytes: dict[str, int]  # at each precision that it can have
    precision: str = "fp32"
    cfg: Cfg = "host"
    has_stages: bool = False
    takes_adapters: bool = False
    is_beside_packed: bool = False  # whether the export's precision is one that the kernels run
    scheme: Scheme | None = None  # once it is calibrated
    sketches: dict[str, Sketch] | None = None  # likewise, in int4

    @property
    def method(self) -> Method:
        method = self.methods[self.precision]
        return (self.is_beside_packed and method.beside_packed) or method

    @property
    def has_packed_bf16(self) -> bool:
        return "bf16" in self.weight_bytes and self.methods["bf16"].is_packed

    @property
    def has_packed_fp32(self) -> bool:
        return "fp32" in self.methods and self.methods["fp32"].beside_packed is not None

    @property
    def stored_bytes(self) -> int:
        return self.weight_bytes[self.precision]


@dataclass(frozen=True)
class Plan:
    """What was decided for an export. `parts` are the networks that it writes."""

    source: Source
    contents: Contents
    options: ExportOptions
    target: Target
    provider: Provider  # which runs the new graphs, to validate them or record their inputs
    static: StaticSizes | None
    parts: dict[str, PartPlan]
    precision: str = "fp32"
    base: BaseExport | None = None

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the export's usual image."""
        return (self.static.width, self.static.height) if self.static else self.contents.size

    @property
    def part_taking_base(self) -> PartPlan | None:
        """The part whose real inputs come from a base model's steps, if there is one."""
        return next((p for p in self.parts.values() if "base" in p.network.own_options), None)

    def parts_needing(self, measuring: Measuring) -> list[str]:
        return [name for name, part in self.parts.items() if part.method.measuring == measuring]


def make_plan(
    source: Source,
    contents: Contents,
    options: ExportOptions,
    provider: Provider,
    existing: Manifest | None = None,
) -> Plan:
    """Decide the export, and raise if it can't be written as the options ask.

    `existing` is the export that a single part joins.
    """
    target, denoiser = TARGETS[options.target], contents.denoiser
    # Stages and variants are further graphs, which read the part's one data file.
    shares_weights = options.external_data and options.save_onnx is None
    has_stages = shares_weights and not target.is_standard and not options.scalar_timestep
    target = target if shares_weights else replace(target, variants=())
    plan = Plan(source, contents, options, target, provider, _static_sizes(contents, options), {})
    for name in [options.only] if options.only else contents.networks:
        network = contents.networks[name]
        plan.parts[name] = PartPlan(
            name,
            network,
            methods=_methods(network, target),
            weight_bytes=_weight_bytes(plan, name),
            cfg=cast(Cfg, options.cfg) if network.role == "step" else "host",
            has_stages=has_stages and network.has_stages,
            takes_adapters=network.takes_adapters and options.save_onnx is None,
        )
    plan = at_precision(plan, _choose_precision(plan, existing))
    _check_options_apply(plan)
    for part in plan.parts.values():
        if plan.static:
            part.network.check_sequence_length(plan.static.sequence_length)
        check_fits_inline(plan, part.name, part.stored_bytes)
        build_graph(plan, part, target)  # refuses a network with layers that aren't known
    if denoiser and options.checkpoint:
        denoiser.weights.apply_fine_tune(Path(options.checkpoint))
    if options.loras:
        with about("lora"):
            _bake_loras(contents, options)
    _advise(plan)
    return plan


def at_precision(plan: Plan, precision: str) -> Plan:
    """Return the plan at this precision. A part that lacks it gets a more exact one."""
    parts, is_packed = {}, plan.target.has_kernels and precision not in ("fp32", "fp16")
    for name, part in plan.parts.items():
        is_large_int4 = precision == "int4" and part.network.is_large  # whose fp32 might not fit
        fallback = "int8" if is_large_int4 else "fp32"
        if precision in ("int8", "int4") and part.has_packed_bf16:  # such as TAESD
            fallback = "bf16"
        own = precision if precision in part.weight_bytes else fallback
        parts[name] = replace(part, precision=own, is_beside_packed=is_packed)
    return replace(plan, precision=precision, parts=parts)


def scratch_plan(plan: Plan, names: Iterable[str], target: Target = ORT) -> Plan:
    """Return a plan for CPU graphs that only supply real inputs: fp32, or int8 if too large."""
    parts = {}
    for name in names:
        network = plan.contents.networks[name]
        precision = "int8" if network.is_large else "fp32"
        method = replace(network.methods[precision], by_target={})
        weight_bytes = {precision: _size(network, method)}
        parts[name] = PartPlan(name, network, {precision: method}, weight_bytes, precision)
    options = ExportOptions(opset=plan.options.opset, slim=False)
    target = replace(target, variants=())
    return replace(plan, options=options, target=target, precision="int8", parts=parts)


def possible_precisions(plan: Plan) -> list[str]:
    """Return the precisions that some part can have with this target, from the most exact."""
    offered = {precision for part in plan.parts.values() for precision in part.weight_bytes}
    precisions = [name for name in plan.target.precisions if name in offered]
    return [name for name in precisions if providers_of(at_precision(plan, name))]


def providers_of(plan: Plan) -> list[str]:
    """Return the providers that can run all of the plan's parts."""
    graphs = [
        (
            computed_precision(part.precision, part.method.is_packed),
            plan.target.name,
            provider_limits(plan, part).get(part.precision),
        )
        for part in plan.parts.values()
    ]
    return [name for name, row in PROVIDERS.items() if all(row.can_run(*g) for g in graphs)]


def provider_limits(plan: Plan, part: PartPlan) -> dict[str, list[str]]:
    """Return `manifest.Part.providers`. A variant in other operators admits more providers."""
    limits = {name: method.providers for name, method in part.methods.items() if method.providers}
    if part.precision in limits:
        methods = (part.method.for_target(row.name) for row in (plan.target, *plan.target.variants))
        providers = (name for method in methods for name in method.providers or ())
        limits[part.precision] = list(dict.fromkeys(providers))
    return limits


def variants_of(plan: Plan, part: PartPlan) -> list[Target]:
    """Return the rows of the part's further graphs, which suit some providers better."""
    is_cpu_only = provider_limits(plan, part).get(part.precision) == ["cpu"]
    rows = [row for row in plan.target.variants if part.precision in row.precisions]
    rows = [row for row in rows if part.method.has_kernels or not row.needs_kernels]
    providers = providers_of(plan)
    return [row for row in rows if (row.provider in providers if row.provider else not is_cpu_only)]


def runs_kernels(plan: Plan) -> bool:
    """Return whether the plan's provider would run its packed parts on the CPU kernels, here."""
    is_offered = plan.target.has_kernels and plan.provider.name == "cpu"
    return is_offered and bool(kernels.available().instructions)


def build_graph(plan: Plan, part: PartPlan, row: Target, sizes: Sizes | None = None) -> Graph:
    """Build a part's graph as this row has it. What still needs measuring is left in fp32."""
    network, method = part.network, part.method.for_target(row.name)
    is_wide = part.scheme and part.scheme.activation_bits == 16
    opset = max(plan.options.opset, WIDE_QDQ_OPSET if is_wide else 0)
    graph = Graph(part.name, opset, row.is_fused, staged=not row.is_standard, for_cuda=row.for_cuda)
    matmul = method.matmul
    if method.measuring == "calibration":
        matmul = partial(matmul, scheme=part.scheme or Scheme(kinds={}, ranges={}, share=0))
    elif method.measuring == "inputs":
        matmul = partial(matmul, sketches=part.sketches)
    kind = row.cpu_layers if row.cpu_layers and method.providers == ["cpu"] else row.layers
    kind = row.packed_layers if row.packed_layers and part.method.is_packed else kind
    layers = partial(kind, matmul=matmul, area=math.prod(network.sample_size(1)))
    return network.build(graph, sizes or _exported_sizes(plan, part), layers)


def qdq_candidates(network: Network, method: Method) -> list[str]:
    """Return the layers that calibration may choose to write as QDQ."""
    weights = _unmeasured_graph(network, method).weights.items()
    return [name.removesuffix(".weight") for name, weight in weights if weight.dtype == INT8]


def layers_in_blocks(plan: Plan, part: PartPlan) -> dict[str, int]:
    """Return the size of the blocks of each layer of an int4 part."""
    weights = build_graph(plan, part, plan.target).weights.items()
    return {n.removesuffix(".weight"): 2 * w.shape[-1] for n, w in weights if w.dtype == UINT8}


def example_sizes(plan: Plan, part: PartPlan) -> Sizes:
    """Return the static sizes, or for a dynamic graph some odd ones."""
    sizes = part.network.odd_sizes
    if static := plan.static:
        downscale, denoiser = plan.contents.downscale, plan.contents.denoiser
        sizes = Sizes(
            batch=static.batch,
            sequence=static.sequence_length,
            latent_height=static.height // downscale,
            latent_width=static.width // downscale,
            frames=denoiser.frames if denoiser else 1,
            prompt_length=plan.options.prompt_length,
            is_static=True,
        )
    return replace(sizes, timestep=[] if plan.options.scalar_timestep else None)


def check_fits_inline(plan: Plan, part: str, size: int) -> None:
    if not plan.options.external_data and size > PROTOBUF_LIMIT:
        raise InputError(
            f"The {part} has {size_text(size)} of weights, and one ONNX file holds at most 2 GB. "
            f"Leave out {option('external_data', False)}.",
            field="external_data",
        )


def _exported_sizes(plan: Plan, part: PartPlan) -> Sizes:
    if plan.static:
        sizes = example_sizes(plan, part)
        return sizes if part.cfg == "host" else replace(sizes, batch="batch")
    if plan.options.scalar_timestep:
        return Sizes(timestep=[])
    return Sizes(timestep=["timesteps"] if plan.target.is_standard else None)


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


def _methods(network: Network, target: Target) -> dict[str, Method]:
    return {name: method.for_target(target.name) for name, method in network.methods.items()}


def _weight_bytes(plan: Plan, part: str) -> dict[str, int]:
    """Return the size of a part's weights at each precision that it can have."""
    contents, network = plan.contents, plan.contents.networks[part]
    # Calibration needs real inputs. A model's decoder is calibrated only if its denoiser is.
    denoiser = contents.recipe and contents.denoiser
    step_methods = _methods(denoiser, plan.target).values() if denoiser else ()
    can_calibrate = (
        any(method.measuring == "calibration" for method in step_methods)
        or (network.role == "vae" and plan.options.only == part)
        or "base" in network.own_options
    )

    def applies(method: Method) -> bool:
        if method.measuring == "calibration":
            return can_calibrate
        return not (method.is_packed and plan.target.for_cuda)

    methods = _methods(network, plan.target).items()
    sizes = {precision: _size(network, method) for precision, method in methods if applies(method)}
    return {precision: size for precision, size in sizes.items() if size}


def _size(network: Network, method: Method) -> int:
    """Return the weights' bytes, or 0 if the method has no layer to act on."""
    if method.size:
        return method.size(network.skeleton, network.shapes())
    if method.measuring == "calibration" and not qdq_candidates(network, method):
        return 0
    return _unmeasured_graph(network, method).weight_bytes


def _unmeasured_graph(network: Network, method: Method) -> Graph:
    layers = partial(Layers, matmul=method.matmul)
    return network.build(Graph("unmeasured", 20, True), Sizes(), layers)


def _suits_bf16(plan: Plan, existing: Manifest | None) -> bool:
    """Return whether `auto` takes the kernels' bf16. A lone graph is most often for other tools."""
    if plan.options.only and not (existing and any(p.is_packed for p in existing.parts.values())):
        return False
    can_pack = any(part.has_packed_bf16 or part.has_packed_fp32 for part in plan.parts.values())
    if not (can_pack and runs_kernels(plan)):
        return False
    if any(part.network.role == "upscale" for part in plan.parts.values()):
        return True  # only the kernels have Winograd's method for such narrow layers
    instructions = kernels.available().instructions
    return instructions is not None and instructions.has_bf16


def _choose_precision(plan: Plan, existing: Manifest | None) -> str:
    precision = plan.target.plain_precision(plan.options.precision, plan.provider)
    parts, is_add_on = plan.parts.values(), plan.contents.add_on is not None
    offered = {name for part in parts for name in part.weight_bytes}
    if plan.target.has_kernels and any(part.has_packed_fp32 for part in parts):
        offered.add("bf16")
    if plan.options.precision == "auto":
        is_large = any(part.network.is_large for part in parts)
        if is_large and precision == "fp32" and not plan.target.is_standard:
            precision = "int8"
        if precision == "fp32" and _suits_bf16(plan, existing):
            precision = "bf16"
        if is_add_on and precision not in offered:
            precision = "fp32"
        log.info("Precision: %s (chosen for %s)", precision, plan.provider.name)
    elif (is_add_on or precision != "fp16") and precision not in offered:
        fault = f"doesn't apply to this model's {', '.join(plan.parts)}"
        if not is_add_on and any(precision in part.methods for part in parts):
            fault += ". It needs a model that can generate, with layers to calibrate in its "
            fault += "denoiser and in this part"
        remedy = f"Use {' or '.join(possible_precisions(plan))}."
        raise InputError(f"{option('precision', precision)} {fault}. {remedy}", field="precision")
    return precision


def _check_options_apply(plan: Plan) -> None:
    options, denoiser = plan.options, plan.contents.denoiser
    if options.base is not None:
        idle = f"{option('base')} has no effect on"
        if not plan.part_taking_base:
            reason = "it is for a ControlNet of Stable Diffusion or SDXL"
            raise InputError(f"{idle} {plan.source.label}: {reason}. Leave it out.", field="base")
        if plan.precision == "fp32" and options.validate == "none" and not options.save_calibration:
            unchecked = option("validate", "none")
            raise InputError(f"{idle} fp32 with {unchecked}. Leave it out.", field="base")
    if denoiser and options.cfg != "host" and (why := denoiser.why_no_guidance_inside):
        given = option("cfg", options.cfg)
        raise InputError(f"{given} doesn't apply: {why}. Leave it out.", field="cfg")
    if not providers_of(plan):
        raise InputError(
            f"This model's {plan.precision} needs another provider's operators, so it conflicts "
            f"with {option('target', options.target)}. "
            f"Use {' or '.join(possible_precisions(plan))}.",
            field="precision",
        )


def _advise(plan: Plan) -> None:
    """Log what the user may want to choose differently."""
    options, networks = plan.options, [part.network for part in plan.parts.values()]
    is_for_cpu = plan.target.cpu_layers and not (plan.provider.is_gpu or plan.provider.compiles)
    if is_for_cpu and any(n.role in ("step", "control") and not n.is_large for n in networks):
        suited, reason = suited_precision()
        if suited != plan.precision and suited in possible_precisions(plan):
            log.info(Message(f"{option('precision', suited)} suits this CPU. {reason}"))
    if not options.prompt_length:
        warn(
            f"With {option('prompt_length', False)} the padding counts as caption, so images "
            "differ from those of other exports.",
            "prompt_length",
        )
    if options.only and plan.precision != plan.parts[options.only].precision == "fp32":
        reason = f"since {plan.precision} may not be exact enough"
        warn(f"The {options.only} stays in fp32, {reason}.", "precision")


def _bake_loras(contents: Contents, options: ExportOptions) -> None:
    networks = {part: n for part, n in contents.networks.items() if n.takes_adapters}
    encoders = [part for part, network in networks.items() if network.role == "prompt"]
    weights = {part: network.weights for part, network in networks.items()}
    loras = [Scaled(read_lora(path, weights, encoders, NAMINGS), s, s) for path, s in options.loras]
    stacked = stack(loras, encoders)
    for warning in stacked.warnings:
        warn(warning)
    for part, layers in stacked.changes.items():
        networks[part].weights.lora = layers
    interfaces = {part: networks[part].interface() for part in encoders}
    widths = {part: sizes["width"] for part, sizes in interfaces.items() if "width" in sizes}
    for embedding in stacked.embeddings:
        try:
            if options.save_onnx or not options.external_data:
                raise InputError("An export with one graph for each part can't hold embeddings.")
            for part, vectors in embedding.fitted(widths).items():
                networks[part].weights.embeddings.setdefault(embedding.word, vectors)
        except InputError as error:
            warn(f"The word {embedding.word!r} of {embedding.file} is left out. {error.template}")
