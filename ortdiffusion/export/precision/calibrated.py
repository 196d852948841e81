"""The layers that calibration chose, in int8. All others stay in fp32."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
import torch

from ortdiffusion.export.layers.matmul import Matmul, Module, ModuleWeights
from ortdiffusion.export.precision import rounding
from ortdiffusion.export.precision.rounding import Ranges
from ortdiffusion.onnxgraph.builder import CONTRIB_DOMAIN, FLOAT, INT8, INT32, UINT8, Weight

_Shape = tuple[int, ...]
_Pick = Callable[[rounding.Rounded], torch.Tensor]
_Multiply = Callable[[str, str, str], str]  # a quantised input by a weight, its steps and a bias


@dataclass(frozen=True)
class Scheme:
    kinds: dict[str, rounding.Kind]  # of the layers to quantise
    ranges: dict[str, Ranges]
    share: float  # of the network's multiplications, attention's included
    activation_bits: int | None = None  # if it is written as QDQ


class CalibratedMatmul(Matmul):
    def __init__(self, parameters: ModuleWeights, scheme: Scheme) -> None:
        super().__init__(parameters)
        self._scheme = scheme
        # A layer's pieces are written one after another, so only the last need be kept.
        self._rounded = functools.lru_cache(1)(self._round)

    def conv(self, module: Module, x: str, pads: list[int]) -> str | None:
        if not self.kind_of(module):
            return None
        with self.parameters.inside(module):
            return self.quantised_conv(module, x)

    def quantised_conv(self, module: Module, x: str) -> str:
        if self.kind_of(module) == "row-conv":
            return self._conv_by_rows(module, x)
        op, graph, piece = self.op, self.graph, functools.partial(self.piece, module)
        inputs, outputs = (module.in_channels,), (module.out_channels,)
        # A row for each channel of each image, so that one node applies all of their steps.
        sides, rows = graph.shape(x, 2, 4), op("Flatten", x, axis=2)
        peaks = op("Reshape", graph.reduce("ReduceMax", rows, [1]), [-1, *inputs])
        fills = op("Div", peaks, piece("input_high", inputs, FLOAT, lambda r: r.input_high))
        scales = op("Max", graph.reduce("ReduceMax", fills, [1]), rounding.LEAST_IMAGE_SCALE)

        def scaled(label: str, shape: _Shape) -> str:
            return op("Mul", scales, piece(label, shape, FLOAT, attrgetter(label)))

        steps, zero = op("Reshape", scaled("input_steps", inputs), [-1]), self.zero_point(module)
        zeros = op("Expand", zero, graph.shape(steps))
        levels = op("QuantizeLinear", rows, steps, zeros, axis=0, dtype=UINT8)
        sums = op(
            "QLinearConv",
            *(graph.reshape(levels, -1, *inputs, sides), 1.0, zero),
            *self.conv_weights(module),
            *(np.int8(0), 1.0, np.uint8(0)),
            piece("offset", outputs, INT32, lambda r: (-r.output_low / r.weight_steps).round()),
            pads=[1] * 4,
        )
        steps = op("Reshape", scaled("output_steps", outputs), [-1])
        y = op("DequantizeLinear", op("Flatten", sums, axis=2), steps, axis=0, dtype=FLOAT)
        bias = piece("bias", outputs, FLOAT, lambda r: r.bias)
        shift = op("Unsqueeze", op("Add", scaled("output_low", outputs), bias), [2, 3])
        return op("Add", graph.reshape(y, -1, *outputs, sides), shift)

    def _conv_by_rows(self, module: Module, x: str) -> str:
        """Convolve by matmuls, which unlike QLinearConv give floats, with a scale for each row.

        A Scan makes one row at a time. All rows at once would overflow the cache, and take twice as
        long.
        """
        op, graph, piece = self.op, self.graph, functools.partial(self.piece, module)
        inputs, outputs, zero = module.in_channels, module.out_channels, self.zero_point(module)
        levels, scales = self._quantise_rows(module, x)
        padded = op("Pad", op("Transpose", levels, perm=[0, 2, 3, 1]), [0, 1, 1, 0] * 2, zero)
        scales = op("Reshape", op("Pad", scales, [0, 0, 1, 0] * 2, mode="edge"), [-1])
        pixels = op("Reshape", padded, [-1, inputs])

        # The padded rows are numbered through the batch. An output row reads three from its own on.
        batch, height, width = (op("Gather", graph.shape(padded), axis) for axis in range(3))
        numbers = op(
            "Reshape", op("Range", 0, op("Mul", batch, height), 1), graph.shape(padded, 0, 2)
        )
        columns = op("Unsqueeze", op("Range", 0, op("Sub", width, 2), 1), [1])
        windows = op("Add", columns, [0, 1, 2])

        weight, shares = self.conv_weights(module)
        weight = op("Reshape", op("Transpose", weight, perm=[2, 3, 1, 0]), [3, -1, outputs])
        kernel_rows = [op("Gather", weight, row) for row in range(3)]
        steps = op(
            "Mul", shares, piece("output_steps", (outputs,), FLOAT, lambda r: r.output_steps)
        )
        bias = piece("bias", (outputs,), FLOAT, lambda r: r.bias)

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

        def per_channel(label: str) -> str:
            values = self.piece(module, label, (module.in_channels,), FLOAT, attrgetter(label))
            return op("Reshape", values, [-1, 1, 1])

        fills = op("Div", graph.reduce("ReduceMax", x, [3]), per_channel("input_high"))
        scales = op("Max", graph.reduce("ReduceMax", fills, [1]), rounding.LEAST_IMAGE_SCALE)
        steps = op("Reshape", op("Mul", scales, per_channel("input_steps")), [-1])
        zeros = op("Expand", self.zero_point(module), graph.shape(steps))
        levels = op("QuantizeLinear", op("Flatten", x, axis=3), steps, zeros, axis=0, dtype=UINT8)
        return op("Reshape", levels, graph.shape(x)), scales

    def conv_weights(self, module: Module) -> tuple[str, str]:
        """Return the int8 weight, and its steps as shares of the output's."""
        piece, shape = functools.partial(self.piece, module), tuple(module.weight.shape)
        return (
            piece("weight", shape, INT8, lambda r: r.weight),
            piece("weight_steps", shape[:1], FLOAT, lambda r: r.weight_steps / r.output_steps),
        )

    def linear(self, module: Module, x: str, suffixes: tuple[str, ...] = ("",)) -> list[str]:
        if not self.kind_of(module):
            return super().linear(module, x, suffixes)
        piece = functools.partial(self.piece, module)
        inputs, outputs = module.weight.shape[1], len(module.weight) // len(suffixes)

        def output(multiply: _Multiply, index: int) -> str:
            suffix, rows = suffixes[index], slice(index * outputs, (index + 1) * outputs)
            return multiply(
                piece(f"weight{suffix}", (inputs, outputs), INT8, lambda r: r.weight[rows].T),
                piece(f"weight_steps{suffix}", (outputs,), FLOAT, lambda r: r.weight_steps[rows]),
                piece(f"bias{suffix}", (outputs,), FLOAT, lambda r: r.bias[rows]),
            )

        with self.parameters.inside(module):
            multiply = self._quantise_tokens(module, x)
            return [output(multiply, index) for index in range(len(suffixes))]

    def _quantise_tokens(self, module: Module, x: str) -> _Multiply:
        op, inputs = self.op, (module.weight.shape[1],)
        x = op("Mul", x, self.piece(module, "balance", inputs, FLOAT, lambda r: 1 / r.input_steps))
        if self.kind_of(module) == "fixed":
            return functools.partial(self.product, module, self.quantise(module, x))
        token_steps = self.token_steps(x)
        levels = self.quantise(module, op("Mul", x, op("Reciprocal", token_steps)))

        def multiply(weight: str, steps: str, bias: str) -> str:
            y = self.product(module, levels, weight, steps, "")
            return op("Add", op("Mul", y, token_steps), bias)

        return multiply

    def token_steps(self, x: str) -> str:
        return rounding.token_steps(self.graph, x, -1)

    def quantise(self, module: Module, x: str) -> str:
        """Round a value that is already divided by its steps."""
        return self.op("QuantizeLinear", x, 1.0, self.zero_point(module), dtype=UINT8)

    def product(self, module: Module, x: str, weight: str, steps: str, bias: str) -> str:
        """Multiply what `quantise` gave by an [in, out] weight. The bias may be empty."""
        operands = (x, weight, 1.0, steps, self.zero_point(module), *(("", bias) if bias else ()))
        return self.op("MatMulIntegerToFloat", *operands, domain=CONTRIB_DOMAIN, dtype=FLOAT)

    def zero_point(self, module: Module) -> str:
        return self.piece(module, "input_zero", (), UINT8, lambda r: torch.tensor(r.input_zero))

    def kind_of(self, module: Module) -> rounding.Kind | None:
        return self._scheme.kinds.get(self.parameters.name_of(module))

    def piece(self, module: Module, label: str, shape: _Shape, dtype: int, pick: _Pick) -> str:
        name = self.parameters.name_of(module)
        self.parameters.used |= {f"{name}.weight", f"{name}.bias"}
        weight = Weight(shape, dtype, lambda: pick(self._rounded(module)).numpy())
        return self.graph.weight(f"{name}.{label}", weight.as_type(dtype))

    def _round(self, module: Module) -> rounding.Rounded:
        name, read = self.parameters.name_of(module), self.parameters.read
        kind, ranges = self._scheme.kinds[name], self._scheme.ranges[name]
        weight = torch.from_numpy(read(f"{name}.weight"))
        bias = None if module.bias is None else torch.from_numpy(read(f"{name}.bias"))
        return rounding.round_layer(kind, weight, bias, ranges)
