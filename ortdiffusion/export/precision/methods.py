"""The ways to write a network at each precision. A network names a table of them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, TypeAlias

from ortdiffusion.export.layers import Matmul, Module
from ortdiffusion.export.precision import blocks, converted, kernels
from ortdiffusion.export.precision.calibrated import candidates
from ortdiffusion.export.precision.int8_layers import CalibratedMatmul
from ortdiffusion.export.precision.packed import PackedFloats, PackedMatmul, Shapes, packed_bytes
from ortdiffusion.export.precision.qdq import QdqMatmul, UnfusedMatmul
from ortdiffusion.export.precision.rotated import RotatedInt8Matmul
from ortdiffusion.manifest import KERNELS_VARIANT
from ortdiffusion.runtime.engine.providers import PROVIDERS

# "peaks" are each value's largest magnitude, which `fp16.to_fp16` converts a graph by.
# "calibration" on real steps gives a `Scheme`, which the matmul writer is made with.
# "inputs" of its layers, from real steps if there are any, give it `sketches`.
Measuring: TypeAlias = Literal["peaks", "calibration", "inputs"]


@dataclass(frozen=True)
class Method:
    """How a network is written at one precision."""

    matmul: Callable[..., Matmul] = Matmul
    measuring: Measuring | None = None  # what must be known before the graph is written
    # The weights' bytes, from a module and its parameters' shapes; 0 if the method can't apply.
    # Without this, the graph is built to find out.
    size: Callable[[Module, Shapes], int] | None = None
    providers: list[str] | None = None  # those that have its operators, if others lack them
    # What replaces it in a row of targets.py, by the row's name. A variant's has the same weights.
    by_target: Mapping[str, "Method"] = field(default_factory=dict)
    is_packed: bool = False  # whether its weights are stored as the CPU kernels read them
    beside_packed: "Method | None" = None  # what replaces it if the other parts run on the kernels

    @property
    def has_kernels(self) -> bool:
        return KERNELS_VARIANT in self.by_target

    def for_target(self, name: str) -> "Method":
        return self.by_target.get(name, self)


def _calibrated_size(root: Module, shapes: Shapes) -> int:
    """Return the least size: calibration may keep more layers in bf16."""
    quantised = [name for name in candidates(root, ()) if f"{name}.weight" in shapes]
    return packed_bytes(shapes, quantised) if quantised else 0


def _uniform_size(itemsize: int) -> Callable[[Module, Shapes], int]:
    return lambda root, shapes: itemsize * sum(map(math.prod, shapes.values()))


def in_blocks(
    bits: int, block: int, rounds_activations: bool = True, **by_target: Method
) -> Method:
    """Return the method that has a scale for each `block` weights."""
    usual, cuda, on_kernels = (
        partial(writer, bits=bits, block=block, rounds_activations=rounds_activations)
        for writer in (blocks.BlockMatmul, blocks.CudaBlockMatmul, kernels.KernelBlocks)
    )
    measuring: Measuring | None = "inputs" if bits == 4 else None
    by_target |= {"cuda": Method(cuda, measuring), KERNELS_VARIANT: Method(on_kernels)}
    return Method(usual, measuring, by_target=by_target)


def rotated_int8(portable: Method) -> Method:
    """Return the int8 that is fastest on the CPU. CUDA takes blocks in its place."""
    by_target = {"cuda": in_blocks(8, 64).for_target("cuda"), "portable": portable}
    by_target[KERNELS_VARIANT] = Method(kernels.KernelRotatedInt8)
    return Method(RotatedInt8Matmul, providers=["cpu"], by_target=by_target)


FP32_ONLY = {"fp32": Method(size=_uniform_size(4))}
FLOATS = FP32_ONLY | {"fp16": Method(measuring="peaks", size=_uniform_size(2))}
_QDQ = Method(QdqMatmul, "calibration")
_UNFUSED = Method(UnfusedMatmul, "calibration", providers=["openvino"])
WEIGHT_ONLY = Method(converted.WeightOnlyMatmul)
_ABSENT = Method(size=_uniform_size(0))
# For convolutional networks. Without the CPU kernels, it is computed in fp32.
PACKED = {
    "bf16": Method(
        PackedMatmul,
        size=lambda root, shapes: packed_bytes(shapes),
        by_target={KERNELS_VARIANT: Method(kernels.KernelMatmul), "portable": _ABSENT},
        is_packed=True,
    )
}
_PACKED_FLOATS = Method(
    PackedFloats, by_target={KERNELS_VARIANT: Method(kernels.KernelFloats)}, is_packed=True
)
# For a convolutional network that must stay in fp32, where Winograd's method still gains.
EXACT = {"fp32": Method(size=_uniform_size(4), beside_packed=_PACKED_FLOATS)}
# For networks of diffusers' resnet and attention blocks.
CALIBRATED = PACKED | {
    "int8": Method(
        CalibratedMatmul,
        measuring="calibration",
        size=_calibrated_size,
        providers=["cpu"],
        by_target={
            "portable": _QDQ,
            "unfused": _UNFUSED,
            KERNELS_VARIANT: Method(kernels.KernelMatmul, "calibration"),
        },
        is_packed=True,
    )
}
# For networks whose work is nearly all in linear layers. Only QDQ and int4 are measured.
LARGE_ENCODER = FP32_ONLY | {
    "fp16": Method(converted.Float16Matmul),
    "bf16": Method(
        converted.BFloat16Matmul,
        providers=[name for name, row in PROVIDERS.items() if "bf16" in row.precisions],
        by_target={
            **dict.fromkeys(("cuda", "portable"), Method(converted.BFloat16Matmul)),
            "cpu": Method(converted.WidenedMatmul, providers=["cpu"]),
            KERNELS_VARIANT: Method(kernels.KernelBFloat16),
        },
    ),
    "int8": in_blocks(8, 64, portable=WEIGHT_ONLY),
    "int4": in_blocks(4, 32),
}
# A denoiser runs at every step, so its speed counts for more.
LARGE_DENOISER = LARGE_ENCODER | {"int8": rotated_int8(portable=_QDQ)}
