"""The table of targets: how a graph is written for each, and which variants it has."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from ortdiffusion.export.layers import Layers
from ortdiffusion.export.layers.kernels import KernelLayers, MatrixKernelLayers
from ortdiffusion.export.layers.tuned import CpuLayers, CudaLayers, TunedLayers
from ortdiffusion.export.passes import with_plain_upsamplers
from ortdiffusion.manifest import KERNELS_VARIANT, PRECISIONS
from ortdiffusion.onnxgraph.builder import Graph
from ortdiffusion.runtime.engine.providers import Provider


@dataclass(frozen=True)
class Target:
    """One way to write a graph: an export's target, or a variant over the same weights.

    A variant's files have its name before `.onnx`, and a provider's row names the one it runs.
    A precision that is written differently for a row says so in `Method.by_target`.
    """

    name: str
    layers: type[Layers]
    _: KW_ONLY
    cpu_layers: type[Layers] | None = None  # in place of `layers`, if only the CPU runs the method
    packed_layers: type[Layers] | None = None  # likewise, if the method's weights are packed
    passes: tuple[Callable[[Graph], None], ...] = ()  # which change the finished graph in place
    precisions: tuple[str, ...] = PRECISIONS
    variants: tuple["Target", ...] = ()
    # A variant is written only if this provider runs the whole export. One that names no provider
    # is left out of a part that only the CPU runs, whose own graph suits that already.
    provider: str | None = None
    needs_kernels: bool = False  # whether it is written only for a method that the kernels have
    is_fused: bool = True  # whether attention and norms are ONNX Runtime's fused nodes
    for_cuda: bool = False  # whether a run must read nothing from the host
    # Whether it is for other compilers: one whole graph, and int8 as QDQ with fixed ranges.
    is_standard: bool = False

    @property
    def has_kernels(self) -> bool:
        return any(row.needs_kernels for row in self.variants)

    def plain_precision(self, precision: str, provider: Provider) -> str:
        """Return the precision, with `auto` as it is for a model that fits without quantisation."""
        if precision != "auto":
            return precision
        return "fp16" if provider.is_gpu or self.for_cuda else "fp32"


_VARIANTS = (
    # Compilers fuse attention themselves, and would leave ONNX Runtime's node to the host.
    Target("unfused", TunedLayers, is_fused=False),
    Target("cpu", CpuLayers, precisions=("fp32", "bf16")),
    Target("cuda", TunedLayers, passes=(with_plain_upsamplers,), provider="cuda", for_cuda=True),
    Target(
        KERNELS_VARIANT,
        MatrixKernelLayers,
        packed_layers=KernelLayers,
        provider="cpu",
        needs_kernels=True,
    ),
)
ORT = Target("ort", TunedLayers, cpu_layers=CpuLayers, variants=_VARIANTS)
CUDA = Target("cuda", CudaLayers, for_cuda=True)
PORTABLE = Target(
    "portable",
    Layers,
    precisions=("fp32", "fp16", "bf16", "int8"),  # int4 needs MatMulNBits
    is_fused=False,
    is_standard=True,
)
TARGETS = {row.name: row for row in (ORT, CUDA, PORTABLE)}
