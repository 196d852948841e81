"""Matmuls in fp16, bf16 or int8, whose weights are converted one by one.

In integers, an input channel with huge activations and tiny weights would multiply its weights'
rounding errors, and drown the activations that share its scale. So every channel's weights are
first brought to the same size, and its activations scaled the other way. An activation is then
large only if its share of the result is, and the error stays a fixed share of the result.
"""

import functools
import math
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
import torch

from ortdiffusion.arrays import Array
from ortdiffusion.export.layers import Matmul, Module, ModuleWeights
from ortdiffusion.export.precision import calibrated
from ortdiffusion.export.precision.calibrated import LEVELS, TINY
from ortdiffusion.export.precision.qdq import dequantised
from ortdiffusion.onnxgraph.builder import BFLOAT16, FLOAT, FLOAT16, INT8, Weight, numpy_type

# No sum in a matmul exceeds the lengths of its two vectors multiplied: here 32,768.
_TOKEN_LENGTH, WEIGHT_LENGTH = 256.0, 128.0
_HALF_MASK = -30000.0  # a score of either sign still fits beside it
_BALANCING_ROUNDS = 3


class Matrix(NamedTuple):
    """A weight as the kernels' `Linear` takes it. An input that it lacks is empty."""

    weight: str
    balance: str = ""
    steps: str = ""
    scales: str = ""


class ReducedMatmul(Matmul, ABC):
    """A writer that converts each weight by itself. Matmuls in a precise scope stay in fp32."""

    table_type: ClassVar[int] = BFLOAT16  # Qwen3's published type, so nothing is lost

    def __init__(self, parameters: ModuleWeights) -> None:
        super().__init__(parameters)
        # A weight's pieces are written one after another, so only the last need be kept.
        self._pieces = functools.lru_cache(1)(self.pieces_of)

    def multiply(self, x: str, name: str) -> str:
        if self.graph.in_precise_scope:
            return super().multiply(x, name)
        outputs, inputs = self.graph.weights[name].shape
        return self.reduced_multiply(x, name, inputs, outputs)

    def embedding(self, module: Module, ids: str) -> str:
        name, weight = self.parameters.take(module, "weight")
        dtype = numpy_type(self.table_type)
        table = Weight(weight.shape, self.table_type, lambda: self.parameters.read(name, dtype))
        return self.op("Cast", self.op("Gather", self.graph.weight(name, table), ids), to=FLOAT)

    def piece(self, name: str, suffix: str, shape: tuple[int, ...], dtype: int) -> str:
        """Declare one of the arrays that `convert` makes of a weight."""
        return self.graph.weight(
            name + suffix, Weight(shape, dtype, lambda: self._pieces(name)[suffix])
        )

    def pieces_of(self, name: str) -> dict[str, Array]:
        return self.convert(self.parameters.read(name))

    @abstractmethod
    def convert(self, weight: Array) -> dict[str, Array]:
        """Return what is stored for an [out, in] weight, by the suffix that its name gets."""

    @abstractmethod
    def reduced_multiply(self, x: str, name: str, inputs: int, outputs: int) -> str:
        """Multiply by a converted weight, from fp32 to fp32."""


class Float16Matmul(ReducedMatmul):
    """fp16 that can't overflow: both factors get a known length, and fp32 scales the result back.

    The nodes that scale one input for several matmuls are equal, and get merged.
    """

    table_type: ClassVar[int] = FLOAT16

    def convert(self, weight: Array) -> dict[str, Array]:
        longest = math.sqrt(np.einsum("oi,oi->o", weight, weight).max())
        scale = 2.0 ** math.frexp(longest / WEIGHT_LENGTH)[1]  # a power of two rounds nothing
        return {"": (weight / scale).astype(np.float16).T, ".scale": np.array([scale], np.float32)}

    def reduced_multiply(self, x: str, name: str, inputs: int, outputs: int) -> str:
        half, divisor = self.normalised(x, [-1])
        y = self.op("MatMul", half, self.piece(name, "", (inputs, outputs), FLOAT16))
        factor = self.op("Mul", divisor, self.piece(name, ".scale", (1,), FLOAT))
        return self.op("Mul", self.op("Cast", y, to=FLOAT), factor)

    def normalised(self, x: str, axes: list[int]) -> tuple[str, str]:
        """Return `x` in fp16 with a known length along these axes, and what it was divided by."""
        length = self.op("Max", self.graph.reduce("ReduceL2", x, axes), TINY)
        divisor = self.op("Div", length, _TOKEN_LENGTH)
        return self.op("Cast", self.op("Div", x, divisor), to=FLOAT16), divisor

    def attention(
        self, query: str, key: str, value: str, heads: int, width: int, bias: str | None = None
    ) -> str:
        """Attend in fp16. A network uses a precise scope unless its norms bound the scores."""
        if self.graph.in_precise_scope:
            return super().attention(query, key, value, heads, width, bias)
        # By length and not by peak: ONNX Runtime 1.26 has no ReduceMax of opset 20 for CUDA.
        value, divisor = self.normalised(value, [1, 2])
        query = self.op("Mul", query, width**-0.5)
        query, key = (self.op("Cast", x, to=FLOAT16) for x in (query, key))
        if bias is not None:
            bias = self.op("Cast", self.op("Max", bias, _HALF_MASK), to=FLOAT16)
        mixed = super().attention(query, key, value, heads, width, bias)
        return self.op("Mul", self.op("Cast", mixed, to=FLOAT), divisor)


class BFloat16Matmul(ReducedMatmul):
    """bf16 by plain casts, as in torch's autocast, since it has the range of fp32."""

    def convert(self, weight: Array) -> dict[str, Array]:
        return {"": weight.astype(numpy_type(BFLOAT16)).T}

    def matrix(self, name: str, inputs: int, outputs: int) -> Matrix:
        return Matrix(self.piece(name, "", (inputs, outputs), BFLOAT16))

    def reduced_multiply(self, x: str, name: str, inputs: int, outputs: int) -> str:
        weight = self.matrix(name, inputs, outputs).weight
        return self.op("Cast", self.op("MatMul", self._narrow(x), weight), to=FLOAT)

    def attention(
        self, query: str, key: str, value: str, heads: int, width: int, bias: str | None = None
    ) -> str:
        if self.graph.in_precise_scope:
            return super().attention(query, key, value, heads, width, bias)
        query, key, value = map(self._narrow, (self.op("Mul", query, width**-0.5), key, value))
        bias = bias and self._narrow(bias)
        mixed = super().attention(query, key, value, heads, width, bias)
        return self.op("Cast", mixed, to=FLOAT)

    def _narrow(self, x: str) -> str:
        return self.op("Cast", x, to=BFLOAT16)


class WidenedMatmul(BFloat16Matmul):
    """The same weights for the CPU provider, which has no bf16 and widens them as it loads."""

    def reduced_multiply(self, x: str, name: str, inputs: int, outputs: int) -> str:
        weight = self.matrix(name, inputs, outputs).weight
        return self.op("MatMul", x, self.op("Cast", weight, to=FLOAT))

    def attention(
        self, query: str, key: str, value: str, heads: int, width: int, bias: str | None = None
    ) -> str:
        return Matmul.attention(self, query, key, value, heads, width, bias)


class WeightOnlyMatmul(ReducedMatmul):
    """int8 weights behind DequantizeLinear, with a scale for each output. Activations stay fp32."""

    table_type = Float16Matmul.table_type  # more compilers take it than bf16

    def convert(self, weight: Array) -> dict[str, Array]:
        values = torch.from_numpy(weight)
        balance = channel_sizes(values)
        values = values * reciprocal(balance)
        steps = (calibrated.largest(values, (1,)) / LEVELS).clamp(min=TINY)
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
