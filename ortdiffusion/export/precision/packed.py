"""Weights as the CPU kernels read them, and the standard nodes that unpack them for other graphs.

ONNX Runtime works those nodes out once, as it loads, and holds each one's result until all are
done. So they are few, though two transposes would be faster than one. The kernels need none.
"""

import math
import re
from collections.abc import Sequence
from typing import TypeAlias

from ortdiffusion.export.layers import Matmul, Module
from ortdiffusion.onnxgraph.builder import BFLOAT16, FLOAT, Weight, numpy_type
from ortdiffusion.onnxgraph.layouts import FROM_PACKED, STRIP, TAPS, packed_shape, to_packed

Shapes: TypeAlias = dict[str, tuple[int, ...]]  # of parameters, by name

# These run once for a prompt or a timestep, and read CLIP's outliers or the timestep's waves.
_LEFT_IN_FP32 = re.compile(r"attn2\.to_[kv]\.|time_emb|add_embedding")
_TO_MATRICES = (1, 2, 4, 0, 3)  # from the packed order to [taps, inputs, outputs]


def stored_type(name: str, shape: Sequence[int]) -> int | None:
    """Return the type of a packed weight that isn't int8, or None for one that isn't packed.

    A narrow layer reads or writes latents or pixels: little work, and nothing averages its errors.
    """
    if _LEFT_IN_FP32.search(name):
        return None
    return FLOAT if min(shape[:2]) < STRIP else BFLOAT16


def packed_bytes(shapes: Shapes, int8_layers: Sequence[str] = ()) -> int:
    """Return about how large a network's parameters are, with these layers in int8."""
    int8 = {f"{layer}.weight" for layer in int8_layers}

    def itemsize(name: str, shape: tuple[int, ...]) -> int:
        is_bf16 = len(shape) > 1 and stored_type(name, shape) == BFLOAT16
        return 1 if name in int8 else 2 if is_bf16 else 4

    return sum(math.prod(shape) * itemsize(name, shape) for name, shape in shapes.items())


class PackedMatmul(Matmul):
    """Layers whose weights are packed in bf16, and computed in fp32 without the kernels."""

    def multiply(self, x: str, name: str) -> str:
        weight = self.graph.weights[name]
        if (dtype := self.type_of(name, weight.shape)) is None:
            return super().multiply(x, name)
        matrix = self.as_matrices(self.pack(name, weight.as_type(dtype)), weight.shape)
        return self.op("MatMul", x, self._as_floats(matrix))

    def conv_weight(self, module: Module) -> str:
        return self._as_floats(self.as_kernel(self.packed_conv(module), module.weight.shape))

    def taps(self, module: Module) -> list[str]:
        matrices = self.tap_matrices(module)
        return [self.op("Gather", matrices, tap) for tap in range(len(TAPS))]

    def tap_matrices(self, module: Module) -> str:
        return self._as_floats(self.as_matrices(self.packed_conv(module), module.weight.shape))

    def type_of(self, name: str, shape: Sequence[int]) -> int | None:
        return None if self.graph.in_precise_scope else stored_type(name, shape)

    def pack(self, name: str, weight: Weight) -> str:
        """Declare a weight, given in torch's layout, as a packed one."""
        shape = packed_shape(weight.shape, numpy_type(weight.dtype).itemsize)
        return self.graph.weight(name, weight.mapped(to_packed, shape=shape))

    def packed_conv(self, module: Module) -> str:
        name, weight = self.parameters.take(module, "weight")
        return self.pack(name, weight.as_type(self.type_of(name, weight.shape) or FLOAT))

    def as_kernel(self, packed: str, shape: Sequence[int]) -> str:
        """Unpack a convolution's weight to torch's layout."""
        strips, _, steps, _, depth = self.graph.weights[packed].shape
        return self._unpacked(
            packed, FROM_PACKED, [strips * STRIP, steps * depth, *shape[2:]], shape
        )

    def as_matrices(self, packed: str, shape: Sequence[int]) -> str:
        """Unpack a weight to [inputs, outputs], and a convolution's to that for each tap."""
        strips, taps, steps, _, depth = self.graph.weights[packed].shape
        first = [taps] if shape[2:] else []
        padded = [*first, steps * depth, strips * STRIP]
        return self._unpacked(packed, _TO_MATRICES, padded, [*first, shape[1], shape[0]])

    def _unpacked(
        self, packed: str, order: Sequence[int], padded: list[int], shape: Sequence[int]
    ) -> str:
        values = self.op("Reshape", self.op("Transpose", packed, perm=order), padded)
        is_whole = padded == list(shape)
        return values if is_whole else self.op("Slice", values, [0] * len(shape), list(shape))

    def _as_floats(self, values: str) -> str:
        return values if self.graph.dtypes[values] == FLOAT else self.op("Cast", values, to=FLOAT)


class PackedFloats(PackedMatmul):
    """Layers whose weights are packed, and not rounded."""

    def type_of(self, name: str, shape: Sequence[int]) -> int | None:
        return super().type_of(name, shape) and FLOAT
