"""The layers whose work is matrix multiplication, in fp32. Other precisions override them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, TypeAlias

import numpy as np

from ortdiffusion.arrays import Array
from ortdiffusion.onnxgraph.builder import CONTRIB_DOMAIN, FLOAT, Graph, Weight

Module: TypeAlias = Any  # a torch module on the meta device
Read: TypeAlias = Callable[..., Array]  # gives a parameter's values by name, as `Network.read`


class ModuleWeights:
    """The parameters of the module `root`, as weights for `graph`."""

    def __init__(self, graph: Graph, root: Module, read: Read) -> None:
        self.graph, self.op, self.read = graph, graph.op, read
        self.used: set[str] = set()  # the parameters that the graph holds
        self._names = {module: name for name, module in root.named_modules()}

    def inside(self, module: Module, precise: bool = False) -> AbstractContextManager[None]:
        return self.graph.scope(self._names[module], precise)

    def name_of(self, module: Module) -> str:
        return str(self._names[module])

    def take(self, module: Module, attribute: str) -> tuple[str, Weight]:
        """Return a parameter's name and values, for the caller to store in some form."""
        name = f"{self._names[module]}.{attribute}".removeprefix(".")
        self.used.add(name)
        return name, Weight(tuple(getattr(module, attribute).shape), FLOAT, lambda: self.read(name))

    def parameter(self, module: Module, attribute: str, trailing_axes: int = 0) -> str:
        name, weight = self.take(module, attribute)
        shape = (*weight.shape, *[1] * trailing_axes)
        return self.graph.weight(name, weight.mapped(lambda v: v.reshape(shape), shape=shape))


class Matmul:
    """A matmul writer. Its layers take and return fp32 at every precision."""

    scales_queries: ClassVar[bool] = False  # in unfused attention, in place of the scores

    def __init__(self, parameters: ModuleWeights) -> None:
        self.parameters, self.graph, self.op = parameters, parameters.graph, parameters.op

    def linear(self, module: Module, x: str, suffixes: tuple[str, ...] = ("",)) -> list[str]:
        """Return the outputs in equal shares, one for each suffix of the weight's name."""

        def stored(attribute: str, index: int) -> str:
            name, weight = self.parameters.take(module, attribute)
            shape = (len(suffixes), weight.shape[0] // len(suffixes), *weight.shape[1:2])
            share = weight.mapped(lambda values: values.reshape(shape)[index], shape=shape[1:])
            return self.graph.weight(name + suffixes[index], share)

        def output(index: int) -> str:
            y = self.multiply(x, stored("weight", index))
            return y if module.bias is None else self.op("Add", y, stored("bias", index))

        with self.parameters.inside(module):
            return [output(index) for index in range(len(suffixes))]

    def multiply(self, x: str, name: str) -> str:
        """Multiply by a weight that is still in torch's layout, [out, in]."""
        weight = self.graph.weights[name]
        self.graph.weight(name, weight.mapped(np.transpose, shape=weight.shape[::-1]))
        return self.op("MatMul", x, name)

    def conv(self, module: Module, x: str, pads: list[int]) -> str | None:
        """Write a quantised convolution. Return None to leave one in floats, to the target."""
        return None

    def share_input(self, modules: Sequence[Module]) -> None:
        """Learn that these linear layers are about to read the same value."""

    def embedding(self, module: Module, ids: str) -> str:
        return self.op("Gather", self.parameters.parameter(module, "weight"), ids)

    def attention(
        self, query: str, key: str, value: str, heads: int, width: int, bias: str | None = None
    ) -> str:
        """Attend over [batch, tokens, heads * width]. The result has one name, fused or not."""
        is_scaled = self.graph.dtypes[query] != FLOAT  # a 16-bit query was scaled before its cast
        name = self.graph.fresh_name("attention")
        if self.graph.fused:
            optional = [] if bias is None else ["", "", bias]
            return self.op(
                "MultiHeadAttention",
                *(query, key, value, *optional),
                name=name,
                domain=CONTRIB_DOMAIN,
                num_heads=heads,
                scale=1.0 if is_scaled else None,
            )

        def by_head(x: str, order: list[int]) -> str:
            return self.op("Transpose", self.op("Reshape", x, [0, 0, heads, width]), perm=order)

        with self.graph.scope(name):
            if self.scales_queries:
                query, is_scaled = self.op("Mul", query, width**-0.5), True
            query, key = by_head(query, [0, 2, 1, 3]), by_head(key, [0, 2, 3, 1])
            scores = self.op("MatMul", query, key, name=scores_of(name))
            if not is_scaled:
                scores = self.op("Mul", scores, width**-0.5)
            if bias is not None:
                scores = self.op("Add", scores, bias)
            shares = self.op("Softmax", scores, axis=-1)
            mixed = self.op("MatMul", shares, by_head(value, [0, 2, 1, 3]))
            merged = self.op("Transpose", mixed, perm=[0, 2, 1, 3])
            return self.op("Reshape", merged, [0, 0, heads * width], name=name)


def scores_of(attention: str) -> str:
    """Return the name of an unfused attention's raw scores, which the fused one never shows."""
    return f"{attention}/scores"
