"""Quantised products for CUDA, which reaches its tensor cores only with fp16 activations.

The stored weights are those of `integers`, and the scaling against overflow is that of `floats`.
"""

import math

from ortdiffusion.export.graph.builder import FLOAT, FLOAT16
from ortdiffusion.export.precision.matmul.floats import TINY, WEIGHT_LENGTH, Float16Layers
from ortdiffusion.export.precision.matmul.integers import Int4Layers, Int8Layers, IntegerLayers
from ortdiffusion.export.precision.matmul.reduced import ReducedLayers


class CudaIntegerLayers(IntegerLayers, Float16Layers):
    table_type = ReducedLayers.table_type

    def block_product(self, x: str, levels: str, scales: str, inputs: int, outputs: int) -> str:
        op = self.op
        # A row is longest if every level is at its extreme. This is worked out while loading.
        longest_block = math.sqrt(self.block) * 2 ** (self.bits - 1)
        lengths = op("Max", self.graph.reduce("ReduceL2", scales, [1]), TINY)
        row_divisors = op("Mul", lengths, longest_block / WEIGHT_LENGTH)
        half_scales = op("Cast", op("Div", scales, row_divisors), to=FLOAT16)

        half, divisor = self.shortened(x, [-1])
        y = op("Cast", super().block_product(half, levels, half_scales, inputs, outputs), to=FLOAT)
        return op("Mul", op("Mul", y, divisor), op("Reshape", row_divisors, [outputs]))


class CudaInt8Layers(CudaIntegerLayers, Int8Layers):
    pass


class CudaInt4Layers(CudaIntegerLayers, Int4Layers):
    pass
