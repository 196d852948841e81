"""What the reduced precisions have in common."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from ortdiffusion.export.graph.builder import BFLOAT16, FLOAT, Graph, Weight
from ortdiffusion.export.layers.plain import Layers, Module
from ortdiffusion.runtime.arrays import Array


class ReducedLayers(Layers, ABC):
    """Products inside a precise scope are left in fp32."""

    table_type: ClassVar[int] = BFLOAT16  # Qwen3's published type, so nothing is lost

    def __init__(self, graph: Graph, root: Module, read: Callable[[str], Array]) -> None:
        super().__init__(graph, root, read)
        # A weight's pieces are written one after another, so only the last need be kept.
        self._pieces = functools.lru_cache(1)(lambda name: self.convert(read(name)))

    def product(self, x: str, name: str) -> str:
        if self.graph.in_precise_scope:
            return super().product(x, name)
        outputs, inputs = self.graph.weights[name].shape
        return self.reduced_product(x, name, inputs, outputs)

    def embedding(self, module: Module, ids: str) -> str:
        name = self.parameter(module, "weight")
        table = self.graph.weights[name].as_type(self.table_type)
        return self.op("Cast", self.op("Gather", self.graph.weight(name, table), ids), to=FLOAT)

    def piece(self, name: str, suffix: str, shape: tuple[int, ...], dtype: int) -> str:
        """Declare one of the arrays that `convert` makes of a weight."""
        return self.graph.weight(
            name + suffix, Weight(shape, dtype, lambda: self._pieces(name)[suffix])
        )

    @abstractmethod
    def convert(self, weight: Array) -> dict[str, Array]:
        """What is stored for an [out, in] weight, by the suffix that its name gets."""

    @abstractmethod
    def reduced_product(self, x: str, name: str, inputs: int, outputs: int) -> str:
        """From fp32 to fp32."""
