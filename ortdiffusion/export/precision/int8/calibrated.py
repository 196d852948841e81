"""The layers that calibration chose, in int8. All others stay in fp32."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
import torch

from ortdiffusion.export.graph.builder import CONTRIB_DOMAIN, FLOAT, INT8, INT32, UINT8, Weight
from ortdiffusion.export.layers.matmul import Matmul, Module, Parameters
from ortdiffusion.export.precision.int8 import rounding
from ortdiffusion.export.precision.int8.statistics import Ranges

_Shape = tuple[int, ...]
_Pick = Callable[[rounding.Rounded], torch.Tensor]


@dataclass(frozen=True)
class Scheme:
    kinds: dict[str, rounding.Kind]  # of the layers to quantise
    ranges: dict[str, Ranges]
    share: float  # of the network's multiplications, attention's included
    activation_bits: int | None = None  # if it is written as QDQ


class CalibratedMatmul(Matmul):
    def __init__(self, parameters: Parameters, scheme: Scheme) -> None:
        super().__init__(parameters)
        self._scheme = scheme
        # A layer's pieces are written one after another, so only the last need be kept.
        self._rounded = functools.lru_cache(1)(self._round)

    def conv(self, module: Module, x: str, pads: list[int]) -> str | None:
        if not self._kind(module):
            return None
        op, graph, piece = self.op, self.graph, functools.partial(self._piece, module)
        inputs, outputs = (module.in_channels,), (module.out_channels,)
        with self.parameters.inside(module):
            # A row for each channel of each image, so that one node applies all of their steps.
            sides, rows = graph.shape(x, 2, 4), op("Flatten", x, axis=2)
            peaks = op("Reshape", graph.reduce("ReduceMax", rows, [1]), [-1, *inputs])
            fills = op("Div", peaks, piece("input_high", inputs, FLOAT, lambda r: r.input_high))
            scales = op("Max", graph.reduce("ReduceMax", fills, [1]), rounding.LEAST_IMAGE_SCALE)

            def scaled(label: str, shape: _Shape) -> str:
                return op("Mul", scales, piece(label, shape, FLOAT, attrgetter(label)))

            steps = op("Reshape", scaled("input_steps", inputs), [-1])
            zero = piece("input_zero", (), UINT8, lambda r: torch.tensor(r.input_zero))
            zeros = op("Expand", zero, graph.shape(steps))
            x = op("QuantizeLinear", rows, steps, zeros, axis=0, dtype=UINT8)
            y = op(
                "QLinearConv",
                *(graph.reshape(x, -1, *inputs, sides), 1.0, zero),
                piece("weight", tuple(module.weight.shape), INT8, lambda r: r.weight),
                piece("weight_steps", outputs, FLOAT, lambda r: r.weight_steps / r.output_steps),
                *(np.int8(0), 1.0, np.uint8(0)),
                piece("offset", outputs, INT32, lambda r: (-r.output_low / r.weight_steps).round()),
                pads=[1] * 4,
            )
            steps = op("Reshape", scaled("output_steps", outputs), [-1])
            y = op("DequantizeLinear", op("Flatten", y, axis=2), steps, axis=0, dtype=FLOAT)
            bias = piece("bias", outputs, FLOAT, lambda r: r.bias)
            shift = op("Unsqueeze", op("Add", scaled("output_low", outputs), bias), [2, 3])
            return op("Add", graph.reshape(y, -1, *outputs, sides), shift)

    def linear(self, module: Module, x: str, suffixes: tuple[str, ...] = ("",)) -> list[str]:
        if not self._kind(module):
            return super().linear(module, x, suffixes)
        op, piece = self.op, functools.partial(self._piece, module)
        inputs, outputs = module.weight.shape[1], len(module.weight) // len(suffixes)

        def output(x: str, zero: str, token_steps: str | None, index: int) -> str:
            suffix, rows = suffixes[index], slice(index * outputs, (index + 1) * outputs)
            shape = (outputs,)
            weight = piece(f"weight{suffix}", (inputs, outputs), INT8, lambda r: r.weight[rows].T)
            steps = piece(f"weight_steps{suffix}", shape, FLOAT, lambda r: r.weight_steps[rows])
            bias = piece(f"bias{suffix}", shape, FLOAT, lambda r: r.bias[rows])
            operands = (x, weight, 1.0, steps, zero, *(() if token_steps else ("", bias)))
            y = op("MatMulIntegerToFloat", *operands, domain=CONTRIB_DOMAIN, dtype=FLOAT)
            return op("Add", op("Mul", y, token_steps), bias) if token_steps else y

        with self.parameters.inside(module):
            x = op("Mul", x, piece("balance", (inputs,), FLOAT, lambda r: 1 / r.input_steps))
            token_steps = None
            if self._kind(module) == "per-token":
                token_steps = rounding.token_steps(self.graph, x, -1)
                x = op("Mul", x, op("Reciprocal", token_steps))
            zero = piece("input_zero", (), UINT8, lambda r: torch.tensor(r.input_zero))
            x = op("QuantizeLinear", x, 1.0, zero, dtype=UINT8)
            return [output(x, zero, token_steps, index) for index in range(len(suffixes))]

    def _kind(self, module: Module) -> rounding.Kind | None:
        return self._scheme.kinds.get(self.parameters.name_of(module))

    def _piece(self, module: Module, label: str, shape: _Shape, dtype: int, pick: _Pick) -> str:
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
