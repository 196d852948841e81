"""Matmuls and attention in 16-bit floats."""

import functools
import math
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from onnx import helper

from ortdiffusion.arrays import Array
from ortdiffusion.export.layers.matmul import Matmul, Module, ModuleWeights
from ortdiffusion.onnxgraph.builder import BFLOAT16, FLOAT, FLOAT16, Weight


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
        dtype = helper.tensor_dtype_to_np_dtype(self.table_type)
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


# No sum in a matmul exceeds the lengths of its two vectors multiplied: here 32,768.
_TOKEN_LENGTH, WEIGHT_LENGTH = 256.0, 128.0
TINY = 1e-20
_HALF_MASK = -30000.0  # a score of either sign still fits beside it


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
        return {"": weight.astype(helper.tensor_dtype_to_np_dtype(BFLOAT16)).T}

    def reduced_multiply(self, x: str, name: str, inputs: int, outputs: int) -> str:
        weight = self.piece(name, "", (inputs, outputs), BFLOAT16)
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
