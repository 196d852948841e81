"""Writing the layers that calibration chose for int8."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from ortdiffusion.export.layers import Matmul, Module, ModuleWeights
from ortdiffusion.export.precision.calibrated import (
    CONVOLUTIONS,
    LEAST_IMAGE_SCALE,
    LEVELS,
    TINY,
    Kind,
    Ranges,
    Rounded,
    Scheme,
    round_layer,
)
from ortdiffusion.export.precision.packed import PackedMatmul
from ortdiffusion.onnxgraph.builder import CONTRIB_DOMAIN, FLOAT, INT8, INT32, UINT8, Graph, Weight
from ortdiffusion.onnxgraph.layouts import STRIP

Layer = TypeVar("Layer")  # in int8, as one of the writers rounds it
_Multiply = Callable[[str, str, str], str]  # a quantised input by a weight, its steps and a bias


def token_steps(graph: Graph, x: str, axis: int) -> str:
    """Write the nodes that find each token's step size at run time."""
    low, high = (graph.reduce(end, x, [axis]) for end in ("ReduceMin", "ReduceMax"))
    return graph.op("Div", graph.op("Max", graph.op("Neg", low), high, TINY), float(LEVELS))


class SchemeMatmul(Matmul, ABC, Generic[Layer]):
    """A writer of the layers that a scheme has. Each is rounded when its weights are written."""

    def __init__(self, parameters: ModuleWeights, scheme: Scheme | None = None) -> None:
        super().__init__(parameters)
        self.scheme = scheme
        # A layer's pieces are written one after another, so only the last need be kept.
        self._rounded = lru_cache(1)(self._read_and_round)

    @abstractmethod
    def round(self, kind: Kind, weight: Tensor, bias: Tensor | None, ranges: Ranges) -> Layer: ...

    def kind_of(self, module: Module) -> Kind | None:
        return self.scheme.kinds.get(self.parameters.name_of(module)) if self.scheme else None

    def piece(
        self,
        module: Module,
        label: str,
        shape: tuple[int, ...],
        pick: Callable[[Layer], Tensor],
        dtype: int = FLOAT,
    ) -> str:
        """Declare a weight, whose values `pick` takes from the rounded layer."""
        name = self.parameters.name_of(module)
        self.parameters.used |= {f"{name}.weight", f"{name}.bias"}
        weight = Weight(shape, dtype, lambda: pick(self._rounded(module)).reshape(shape).numpy())
        return self.graph.weight(f"{name}.{label}", weight.as_type(dtype))

    def _read_and_round(self, module: Module) -> Layer:
        assert self.scheme is not None
        name, read = self.parameters.name_of(module), self.parameters.read
        weight = torch.from_numpy(read(f"{name}.weight"))
        bias = None if module.bias is None else torch.from_numpy(read(f"{name}.bias"))
        return self.round(self.scheme.kinds[name], weight, bias, self.scheme.ranges[name])


class CalibratedMatmul(SchemeMatmul[Rounded], PackedMatmul):
    """The scheme's layers in the CPU provider's operators, with scales found at run time."""

    def round(self, kind: Kind, weight: Tensor, bias: Tensor | None, ranges: Ranges) -> Rounded:
        return round_layer(kind, weight, bias, ranges)

    def type_of(self, name: str, shape: Sequence[int]) -> int | None:
        dtype = super().type_of(name, shape)
        return FLOAT if dtype and self.is_exact(name.partition(".weight")[0]) else dtype

    def is_exact(self, layer: str) -> bool:
        return self.scheme is not None and layer in self.scheme.exact

    def conv(self, module: Module, x: str, pads: list[int]) -> str | None:
        if self.kind_of(module) not in CONVOLUTIONS:
            return None
        with self.parameters.inside(module):
            return self.quantised_conv(module, x)

    def conv_weight(self, module: Module) -> str:
        if not self.kind_of(module):
            return super().conv_weight(module)
        packed, steps, balance, _ = self.widened_weights(module)
        levels = self.op("Cast", self.as_kernel(packed, module.weight.shape), to=FLOAT)
        factors = self.op("Mul", self.op("Reshape", steps, [-1, 1]), balance)
        return self.op("Mul", levels, self.op("Unsqueeze", factors, [2, 3]))

    def tap_matrices(self, module: Module) -> str:
        if not self.kind_of(module):
            return super().tap_matrices(module)
        packed, steps, balance, _ = self.widened_weights(module)
        levels = self.op("Cast", self.as_matrices(packed, module.weight.shape), to=FLOAT)
        return self.op("Mul", levels, self.op("Mul", self.op("Reshape", balance, [-1, 1]), steps))

    def conv_bias(self, module: Module) -> str | None:
        if not self.kind_of(module):
            return super().conv_bias(module)
        return self.per_channel(module, "bias")

    def widened_weights(self, module: Module) -> tuple[str, str, str, str]:
        """Return the packed weight, its steps, its inputs' factors, and its taps' sums."""
        weight, sums = self._levels(module, "", tuple(module.weight.shape), slice(None))
        self.conv_bias(module)  # declared with the rest, so that the layer is rounded only once
        return weight, self.per_channel(module, "weight_steps"), self.balance(module), sums

    def quantised_conv(self, module: Module, x: str) -> str:
        if self.kind_of(module) == "row-conv":
            return self._conv_by_rows(module, x)
        op, graph, per_channel = self.op, self.graph, partial(self.per_channel, module)
        inputs, outputs = module.in_channels, module.out_channels
        # A row for each channel of each image, so that one node applies all of their steps.
        sides, rows = graph.shape(x, 2, 4), op("Flatten", x, axis=2)
        peaks = op("Reshape", graph.reduce("ReduceMax", rows, [1]), [-1, inputs])
        fills = op("Div", peaks, per_channel("input_high"))
        scales = op("Max", graph.reduce("ReduceMax", fills, [1]), LEAST_IMAGE_SCALE)
        steps = op("Reshape", op("Mul", scales, per_channel("input_steps")), [-1])
        zero = self.zero_point(module)
        zeros = op("Expand", zero, graph.shape(steps))
        levels = op("QuantizeLinear", rows, steps, zeros, axis=0, dtype=UINT8)
        sums = op(
            "QLinearConv",
            *(graph.reshape(levels, -1, inputs, sides), 1.0, zero),
            *self.conv_operands(module),
            *(np.int8(0), 1.0, np.uint8(0)),
            self.piece(module, "offset", (outputs,), _output_offset, INT32),
            pads=[1] * 4,
        )
        steps = op("Reshape", op("Mul", scales, per_channel("output_steps")), [-1])
        y = op("DequantizeLinear", op("Flatten", sums, axis=2), steps, axis=0, dtype=FLOAT)
        bias = per_channel("bias")
        lows = op("Mul", scales, per_channel("output_low"))
        shift = op("Unsqueeze", op("Add", lows, bias), [2, 3])
        return op("Add", graph.reshape(y, -1, outputs, sides), shift)

    def _conv_by_rows(self, module: Module, x: str) -> str:
        """Convolve by matmuls, which unlike QLinearConv give floats, with a scale for each row.

        A Scan makes one row at a time. All rows at once would overflow the cache, and take twice as
        long.
        """
        op, graph = self.op, self.graph
        inputs, outputs, zero = module.in_channels, module.out_channels, self.zero_point(module)
        levels, scales = self._quantise_rows(module, x)
        padded = op("Pad", op("Transpose", levels, perm=[0, 2, 3, 1]), [0, 1, 1, 0] * 2, zero)
        scales = op("Reshape", op("Pad", scales, [0, 0, 1, 0] * 2, mode="edge"), [-1])
        pixels = op("Reshape", padded, [-1, inputs])

        # The padded rows are numbered through the batch. An output row reads three from its own on.
        batch, height, width = (op("Gather", graph.shape(padded), axis) for axis in range(3))
        numbers = op("Range", 0, op("Mul", batch, height), 1)
        numbers = op("Reshape", numbers, graph.shape(padded, 0, 2))
        columns = op("Unsqueeze", op("Range", 0, op("Sub", width, 2), 1), [1])
        windows = op("Add", columns, [0, 1, 2])

        packed, shares, _ = self.conv_weights(module)
        weight = op("Reshape", self.as_matrices(packed, module.weight.shape), [3, -1, outputs])
        kernel_rows = [op("Gather", weight, row) for row in range(3)]
        steps = op("Mul", shares, self.per_channel(module, "output_steps"))
        bias = self.per_channel(module, "bias")

        def product(first: str, offset: int) -> str:
            row = op("Add", first, offset)
            x = op("Flatten", op("Gather", pixels, op("Add", windows, op("Mul", row, width))))
            operands = (x, kernel_rows[offset], op("Gather", scales, row), steps, zero)
            last = ("", bias) if offset == 0 else ()
            return op("MatMulIntegerToFloat", *operands, *last, domain=CONTRIB_DOMAIN, dtype=FLOAT)

        rows = graph.scan(
            lambda first: op("Sum", *(product(first, offset) for offset in range(3))),
            op("Reshape", op("Slice", numbers, [0], [-2], [1]), [-1]),
        )
        y = graph.reshape(rows, -1, graph.shape(x, 2, 4), outputs)
        return op("Transpose", y, perm=[0, 3, 1, 2])

    def _quantise_rows(self, module: Module, x: str) -> tuple[str, str]:
        """Return a map's levels, and the scale of each row as [batch, 1, height, 1]."""
        op, graph = self.op, self.graph
        per_channel = partial(self.per_channel, module, shape=[-1, 1, 1])
        fills = op("Div", graph.reduce("ReduceMax", x, [3]), per_channel("input_high"))
        scales = op("Max", graph.reduce("ReduceMax", fills, [1]), LEAST_IMAGE_SCALE)
        steps = op("Reshape", op("Mul", scales, per_channel("input_steps")), [-1])
        zeros = op("Expand", self.zero_point(module), graph.shape(steps))
        levels = op("QuantizeLinear", op("Flatten", x, axis=3), steps, zeros, axis=0, dtype=UINT8)
        return op("Reshape", levels, graph.shape(x)), scales

    def conv_weights(self, module: Module) -> tuple[str, str, str]:
        """Return the packed weight, its steps as shares of the output's, and its taps' sums."""
        shape = tuple(module.weight.shape)
        weight, sums = self._levels(module, "", shape, slice(None))
        shares = self.piece(module, "weight_steps", shape[:1], _shares_of_output_steps)
        return weight, shares, sums

    def conv_operands(self, module: Module) -> tuple[str, str]:
        """Return the int8 weight in torch's layout, and its steps as shares of the output's."""
        packed, shares, _ = self.conv_weights(module)
        return self.as_kernel(packed, module.weight.shape), shares

    def linear_weights(
        self, module: Module, suffixes: tuple[str, ...], index: int
    ) -> tuple[str, str, str, str]:
        """Return the packed weight, bias, steps and sums of the outputs with this suffix."""
        suffix, outputs = suffixes[index], len(module.weight) // len(suffixes)
        rows, piece = slice(index * outputs, (index + 1) * outputs), partial(self.piece, module)
        weight, sums = self._levels(module, suffix, (outputs, module.weight.shape[1]), rows)
        steps = piece(f"weight_steps{suffix}", (outputs,), lambda r: r.weight_steps[rows])
        return weight, piece(f"bias{suffix}", (outputs,), lambda r: r.bias[rows]), steps, sums

    def balance(self, module: Module) -> str:
        return self.piece(module, "balance", (module.weight.shape[1],), lambda r: 1 / r.input_steps)

    def _levels(
        self, module: Module, suffix: str, shape: tuple[int, ...], rows: slice
    ) -> tuple[str, str]:
        """Declare the packed levels of the outputs in `rows`, and each tap's sum of them."""
        name = self.piece(module, f"weight{suffix}", shape, lambda r: r.weight[rows], INT8)
        strips, taps, *_ = self.graph.weights[self.pack(name, self.graph.weights[name])].shape

        def sums(layer: Rounded) -> Tensor:
            totals = layer.weight[rows].reshape(*shape[:2], taps).sum(1, dtype=torch.int32)
            return torch.nn.functional.pad(totals.T, [0, -shape[0] % STRIP])

        return name, self.piece(module, f"level_sums{suffix}", (taps, strips * STRIP), sums)

    def linear(self, module: Module, x: str, suffixes: tuple[str, ...] = ("",)) -> list[str]:
        if not self.kind_of(module):
            return super().linear(module, x, suffixes)
        shape = (len(module.weight) // len(suffixes), module.weight.shape[1])

        def output(multiply: _Multiply, index: int) -> str:
            packed, bias, steps, _ = self.linear_weights(module, suffixes, index)
            return multiply(self.as_matrices(packed, shape), steps, bias)

        with self.parameters.inside(module):
            multiply = self._quantise_tokens(module, x)
            return [output(multiply, index) for index in range(len(suffixes))]

    def _quantise_tokens(self, module: Module, x: str) -> _Multiply:
        op = self.op
        x = op("Mul", x, self.balance(module))
        if self.kind_of(module) == "fixed":
            return partial(self.product, module, self.quantise(module, x))
        token_steps = self.token_steps(x)
        levels = self.quantise(module, op("Mul", x, op("Reciprocal", token_steps)))

        def multiply(weight: str, steps: str, bias: str) -> str:
            y = self.product(module, levels, weight, steps, "")
            return op("Add", op("Mul", y, token_steps), bias)

        return multiply

    def token_steps(self, x: str) -> str:
        return token_steps(self.graph, x, -1)

    def quantise(self, module: Module, x: str) -> str:
        """Round a value that is already divided by its steps."""
        return self.op("QuantizeLinear", x, 1.0, self.zero_point(module), dtype=UINT8)

    def product(self, module: Module, x: str, weight: str, steps: str, bias: str) -> str:
        """Multiply what `quantise` gave by an [in, out] weight. The bias may be empty."""
        operands = (x, weight, 1.0, steps, self.zero_point(module), *(("", bias) if bias else ()))
        return self.op("MatMulIntegerToFloat", *operands, domain=CONTRIB_DOMAIN, dtype=FLOAT)

    def zero_point(self, module: Module) -> str:
        return self.piece(module, "input_zero", (), lambda r: torch.tensor(r.input_zero), UINT8)

    def per_channel(self, module: Module, field: str, shape: list[int] | None = None) -> str:
        """Declare this vector of a convolution's `Rounded`, and reshape it if `shape` is given."""
        count = module.in_channels if field.startswith("input") else module.out_channels
        values = self.piece(module, field, (count,), attrgetter(field))
        return self.op("Reshape", values, shape) if shape else values


def _shares_of_output_steps(layer: Rounded) -> Tensor:
    return layer.weight_steps / layer.output_steps


def _output_offset(layer: Rounded) -> Tensor:
    return (-layer.output_low / layer.weight_steps).round()
