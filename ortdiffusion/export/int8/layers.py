"""The chosen layers in int8, and all others as the CPU has them in fp32."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ortdiffusion.export.graph import CONTRIB_DOMAIN, FLOAT, INT8, INT32, UINT8, Graph, Weight
from ortdiffusion.export.int8.ranges import Ranges
from ortdiffusion.export.int8.rounding import LEVELS, MIDDLE, Kind, Rounded, round_layer
from ortdiffusion.export.networks.layers import Module
from ortdiffusion.export.tuning.cpu import CpuLayers
from ortdiffusion.export.tuning.general import HALVES
from ortdiffusion.runtime.arrays import Array


@dataclass(frozen=True)
class Scheme:
    kinds: dict[str, Kind]  # of the layers to quantise
    ranges: dict[str, Ranges]
    share: float  # of the network's multiplications, attention's included


class CalibratedLayers(CpuLayers):
    def __init__(
        self, graph: Graph, root: Module, read: Callable[[str], Array], area: int, scheme: Scheme
    ) -> None:
        super().__init__(graph, root, read, area)
        self._scheme = scheme
        # A layer's pieces are written one after another, so only the last need be kept.
        self._rounded = functools.lru_cache(1)(self._round)

    def _linear(self, module: Module, x: str) -> str:
        return (
            self._products(module, x, ("",))[0]
            if self._kind(module)
            else super()._linear(module, x)
        )

    def halves(self, module: Module, x: str) -> list[str]:
        return (
            self._products(module, x, HALVES) if self._kind(module) else super().halves(module, x)
        )

    def _conv(self, module: Module, x: str, pads: list[int]) -> str:
        if not self._kind(module):
            return super()._conv(module, x, pads)
        piece = functools.partial(self._piece, module)
        inputs, outputs = (module.in_channels,), (module.out_channels,)

        def bias(layer: Rounded) -> torch.Tensor:
            offset = (layer.output_zeros - MIDDLE) * layer.output_steps
            return ((layer.bias + offset) / layer.weight_steps).round()

        with self.inside(module):
            steps = piece("input_steps", inputs, FLOAT, lambda r: r.input_steps)
            zeros = piece("input_zeros", inputs, UINT8, lambda r: torch.full(inputs, r.input_zero))
            y = self.op(
                "QLinearConv",
                *(self.op("QuantizeLinear", x, steps, zeros, axis=1, dtype=UINT8), 1.0),
                piece("input_zero", (), UINT8, lambda r: torch.tensor(r.input_zero)),
                piece("weight", tuple(module.weight.shape), INT8, lambda r: r.weight),
                piece("weight_steps", outputs, FLOAT, lambda r: r.weight_steps / r.output_steps),
                *(np.int8(0), 1.0, np.uint8(MIDDLE), piece("bias", outputs, INT32, bias)),
                pads=[1] * 4,
            )
            steps = piece("output_steps", outputs, FLOAT, lambda r: r.output_steps)
            zeros = piece("output_zeros", outputs, UINT8, lambda r: r.output_zeros)
            return self.op("DequantizeLinear", y, steps, zeros, axis=1, dtype=FLOAT)

    def _products(self, module: Module, x: str, suffixes: tuple[str, ...]) -> list[str]:
        """The outputs are divided evenly among `suffixes`."""
        op, piece = self.op, functools.partial(self._piece, module)
        inputs, outputs = module.weight.shape[1], len(module.weight) // len(suffixes)

        def product(x: str, zero: str, token_steps: str | None, index: int) -> str:
            suffix, rows = suffixes[index], slice(index * outputs, (index + 1) * outputs)
            weight = piece(f"weight{suffix}", (inputs, outputs), INT8, lambda r: r.weight[rows].T)
            steps = piece(
                f"weight_steps{suffix}", (outputs,), FLOAT, lambda r: r.weight_steps[rows]
            )
            bias = piece(f"bias{suffix}", (outputs,), FLOAT, lambda r: r.bias[rows])
            operands = (x, weight, 1.0, steps, zero, *(() if token_steps else ("", bias)))
            y = op("MatMulIntegerToFloat", *operands, domain=CONTRIB_DOMAIN, dtype=FLOAT)
            return op("Add", op("Mul", y, token_steps), bias) if token_steps else y

        with self.inside(module):
            x = op("Mul", x, piece("balance", (inputs,), FLOAT, lambda r: 1 / r.input_steps))
            token_steps = None
            if self._kind(module) == "per-token":
                low, high = (self.graph.reduce(end, x, [-1]) for end in ("ReduceMin", "ReduceMax"))
                token_steps = op("Div", op("Max", op("Neg", low), high, 1e-20), float(LEVELS))
                x = op("Mul", x, op("Reciprocal", token_steps))
            zero = piece("input_zero", (), UINT8, lambda r: torch.tensor(r.input_zero))
            x = op("QuantizeLinear", x, 1.0, zero, dtype=UINT8)
            return [product(x, zero, token_steps, index) for index in range(len(suffixes))]

    def _kind(self, module: Module) -> Kind | None:
        return self._scheme.kinds.get(self.name_of(module))

    def _piece(
        self,
        module: Module,
        label: str,
        shape: tuple[int, ...],
        dtype: int,
        pick: Callable[[Rounded], torch.Tensor],
    ) -> str:
        name = self.name_of(module)
        self.used |= {f"{name}.weight", f"{name}.bias"}
        weight = Weight(shape, dtype, lambda: pick(self._rounded(module)).numpy())
        return self.graph.weight(f"{name}.{label}", weight.as_type(dtype))

    def _round(self, module: Module) -> Rounded:
        name = self.name_of(module)
        weight = torch.from_numpy(self._read(f"{name}.weight"))
        bias = None if module.bias is None else torch.from_numpy(self._read(f"{name}.bias"))
        return round_layer(self._scheme.kinds[name], weight, bias, self._scheme.ranges[name])
