"""Matmuls with int8 or int4 weights.

An input channel with huge activations and tiny weights would multiply its weights' rounding
errors, and drown the activations that share its scale. So every channel's weights are first brought
to the same size, and its activations scaled the other way. An activation is then large only if
its share of the result is, and the error stays a fixed share of the result, with no calibration.
"""

import math

import numpy as np
import torch

from ortdiffusion.arrays import Array
from ortdiffusion.export.graph.builder import CONTRIB_DOMAIN, FLOAT, FLOAT16, INT8, UINT8
from ortdiffusion.export.layers.matmul import Parameters
from ortdiffusion.export.precision.int8.qdq import dequantised
from ortdiffusion.export.precision.int8.rounding import LEVELS, largest
from ortdiffusion.export.precision.matmul.floats import TINY, WEIGHT_LENGTH, Float16Matmul
from ortdiffusion.export.precision.matmul.reduced import ReducedMatmul

# As `accuracy_level`. In int8 they get a scale for each block too.
_FP32_ACTIVATIONS, _INT8_ACTIVATIONS = 1, 4
_BALANCING_ROUNDS = 3
_ELEMENTS_AT_A_TIME = 1 << 19  # stays in the cache


class BlockMatmul(ReducedMatmul):
    """Weights in blocks that each have a scale (`MatMulNBits`)."""

    def __init__(
        self, parameters: Parameters, bits: int, block: int, rounds_activations: bool = True
    ) -> None:
        super().__init__(parameters)
        self._accuracy = _INT8_ACTIVATIONS if rounds_activations else _FP32_ACTIVATIONS
        self.bits, self.block = bits, block

    def reduced_multiply(self, x: str, name: str, inputs: int, outputs: int) -> str:
        blocks = math.ceil(inputs / self.block)
        return self.block_multiply(
            self.op("Mul", x, self.piece(name, ".balance", (inputs,), FLOAT)),
            self.piece(name, "", (outputs, blocks, self.block * self.bits // 8), UINT8),
            self.piece(name, ".scales", (outputs, blocks), FLOAT),
            inputs,
            outputs,
        )

    def block_multiply(self, x: str, levels: str, scales: str, inputs: int, outputs: int) -> str:
        return self.op(
            "MatMulNBits",
            *(x, levels, scales),
            domain=CONTRIB_DOMAIN,
            K=inputs,
            N=outputs,
            bits=self.bits,
            block_size=self.block,
            accuracy_level=self._accuracy,
        )

    def convert(self, weight: Array) -> dict[str, Array]:
        values = torch.from_numpy(weight)
        balance = channel_sizes(values)
        evenly = reciprocal(balance)
        chunks = values.split(max(_ELEMENTS_AT_A_TIME // values.shape[1], 1))
        levels, scales = zip(*(self._round(chunk * evenly) for chunk in chunks), strict=True)
        pieces = {"": np.concatenate(levels), ".scales": np.concatenate(scales)}
        return pieces | {".balance": balance.numpy()}

    def _round(self, rows: torch.Tensor) -> tuple[Array, Array]:
        if missing := -rows.shape[1] % self.block:
            rows = torch.nn.functional.pad(rows, (0, missing))
        blocks = rows.unflatten(1, (-1, self.block))
        low, high = blocks.amin(2), blocks.amax(2)
        # The largest weight takes the lowest level, which has no positive twin.
        zero = 1 << (self.bits - 1)
        scales = torch.where(-low > high, low, high) / -zero
        blocks.mul_(reciprocal(scales)[..., None]).add_(zero).round_().clamp_(0, 2 * zero - 1)
        levels = blocks.to(torch.uint8).numpy()
        if self.bits == 4:
            levels = levels[..., 0::2] | levels[..., 1::2] << 4
        return levels, scales.numpy()


class CudaBlockMatmul(BlockMatmul, Float16Matmul):
    """The same weights with fp16 activations, which CUDA needs to reach its tensor cores."""

    table_type = ReducedMatmul.table_type

    def block_multiply(self, x: str, levels: str, scales: str, inputs: int, outputs: int) -> str:
        op = self.op
        # A row is longest if every level is at its extreme. This is worked out while loading.
        longest_block = math.sqrt(self.block) * 2 ** (self.bits - 1)
        lengths = op("Max", self.graph.reduce("ReduceL2", scales, [1]), TINY)
        row_divisors = op("Mul", lengths, longest_block / WEIGHT_LENGTH)
        half_scales = op("Cast", op("Div", scales, row_divisors), to=FLOAT16)

        half, divisor = self.normalised(x, [-1])
        y = op("Cast", super().block_multiply(half, levels, half_scales, inputs, outputs), to=FLOAT)
        return op("Mul", op("Mul", y, divisor), op("Reshape", row_divisors, [outputs]))


class WeightOnlyMatmul(ReducedMatmul):
    """int8 weights behind DequantizeLinear, with a scale for each output. Activations stay fp32."""

    table_type = Float16Matmul.table_type  # more compilers take it than bf16

    def convert(self, weight: Array) -> dict[str, Array]:
        values = torch.from_numpy(weight)
        balance = channel_sizes(values)
        values = values * reciprocal(balance)
        steps = (largest(values, (1,)) / LEVELS).clamp(min=TINY)
        levels = values.div_(steps[:, None]).round_().to(torch.int8)
        return {"": levels.T.numpy(), "_steps": steps.numpy(), ".balance": balance.numpy()}

    def reduced_multiply(self, x: str, name: str, inputs: int, outputs: int) -> str:
        x = self.op("Mul", x, self.piece(name, ".balance", (inputs,), FLOAT))
        levels = self.piece(name, "", (inputs, outputs), INT8)
        steps = self.piece(name, "_steps", (outputs,), FLOAT)
        return self.op("MatMul", x, dequantised(self.graph, levels, steps, axis=1))


def channel_sizes(weight: torch.Tensor) -> torch.Tensor:
    """Return the RMS of each input's weights, with large and small outputs counting alike."""
    squares = weight.square()
    outputs, inputs = weight.shape
    columns = torch.ones(inputs)
    for _ in range(_BALANCING_ROUNDS):
        rows = squares @ reciprocal(columns) / inputs
        columns = reciprocal(rows) @ squares / outputs
    return columns.sqrt()


def reciprocal(values: torch.Tensor) -> torch.Tensor:
    return torch.where(values.abs() > 1e-30, 1 / values, 0)
