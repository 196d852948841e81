"""What the reduced precisions have in common."""

import functools
from abc import ABC, abstractmethod
from typing import ClassVar

from onnx import helper

from ortdiffusion.arrays import Array
from ortdiffusion.export.graph.builder import BFLOAT16, FLOAT, Weight
from ortdiffusion.export.layers.matmul import Matmul, Module, Parameters


class ReducedMatmul(Matmul, ABC):
    """A writer that converts each weight by itself. Matmuls in a precise scope stay in fp32."""

    table_type: ClassVar[int] = BFLOAT16  # Qwen3's published type, so nothing is lost

    def __init__(self, parameters: Parameters) -> None:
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
