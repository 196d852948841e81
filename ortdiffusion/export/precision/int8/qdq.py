"""int8 in standard QuantizeLinear and DequantizeLinear (QDQ) nodes, with fixed ranges.

Compilers take one scale for a whole activation. So each channel is first divided by its own range,
and the weights take that back (Xiao et al. 2023).
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ortdiffusion.export.graph.builder import FLOAT, INT8, UINT16, Graph, Weight
from ortdiffusion.export.layers.matmul import Matmul, Module, Parameters
from ortdiffusion.export.precision.int8 import rounding
from ortdiffusion.export.precision.int8.calibrated import Scheme
from ortdiffusion.export.precision.int8.statistics import Ranges
from ortdiffusion.runtime.arrays import Array

# By the activations' bits.
_LEVELS = {8: 127, 16: 32767}
# Other sizes and prompts peak higher than calibration's. With 8 bits, more costs too much rounding.
_HEADROOM = {8: 2, 16: 8}
_WEIGHTS_SHARE = {8: 1 / 2, 16: 1 / 3}  # of the channels' unevenness
# Narrower layers read or write latents and pixels: little work, and errors that nothing averages.
_LEAST_CHANNELS = 16
_TINY = 1e-20


@dataclass(frozen=True)
class QdqLayer:
    """A layer whose input, divided by `input_ranges`, is quantised from -1 to 1.

    With 16 bits its output is too, and is then multiplied by `output_ranges`.
    """

    bits: int
    input_ranges: torch.Tensor
    weight: torch.Tensor  # int8, in torch's layout
    weight_steps: torch.Tensor
    output_ranges: torch.Tensor
    bias: torch.Tensor

    def simulate(self, module: Module, x: torch.Tensor) -> torch.Tensor:
        """Return what the graph computes, for an input with its channels last."""
        x, weight = self._quantised(x / self.input_ranges), self.weight.float()
        if weight.ndim == 2:
            y = x @ weight.T
        else:
            convolve = torch.nn.functional.conv2d
            y = convolve(x.movedim(-1, 1), weight, None, module.stride, module.padding)
            y = y.movedim(1, -1)
        y = y * self.weight_steps
        return (self._quantised(y) if self.bits == 16 else y) * self.output_ranges + self.bias

    def _quantised(self, values: torch.Tensor) -> torch.Tensor:
        levels = _LEVELS[self.bits]
        return (values * levels).round_().clamp_(-levels - 1, levels).div_(levels)


_Pick = Callable[[QdqLayer], torch.Tensor]


def round_layer(
    bits: int, weight: torch.Tensor, bias: torch.Tensor | None, ranges: Ranges
) -> QdqLayer:
    shape, weight = weight.shape, weight.reshape(*weight.shape[:2], -1)  # [out, in, taps]
    offsets = torch.zeros(len(weight)) if bias is None else bias
    peaks = _peaks(ranges.input_low, ranges.input_high)
    columns = rounding.largest(weight, (0, 2))
    columns = columns.clamp(min=max(float(columns.max()) * 1e-6, _TINY))
    balance = peaks ** _WEIGHTS_SHARE[bits] / columns ** (1 - _WEIGHTS_SHARE[bits])
    input_ranges = balance * (peaks / balance).max() * _HEADROOM[bits]
    weight = weight * input_ranges[:, None]

    output_ranges = torch.ones(len(weight))
    if bits == 16:
        output_ranges = _peaks(ranges.output_low - offsets, ranges.output_high - offsets)
        output_ranges *= _HEADROOM[bits]
        steps = rounding.largest(weight, (1, 2)) / rounding.LEVELS
    else:
        steps = rounding.unsaturated_steps(weight)
    steps = steps.clamp(min=_TINY)
    levels = (weight / steps[:, None, None]).round_()
    if bias is not None:  # which takes back the mean of what rounding the weights does
        lost = weight.sum(2) - levels.sum(2) * steps[:, None]
        offsets = bias + lost @ (ranges.input_mean.mean(0) / input_ranges)
    stored, steps = levels.to(torch.int8).reshape(shape), (steps / output_ranges).clamp(min=_TINY)
    return QdqLayer(bits, input_ranges, stored, steps, output_ranges, offsets)


def _peaks(lows: torch.Tensor, highs: torch.Tensor) -> torch.Tensor:
    peaks = torch.maximum(-lows, highs).amax(0)
    return peaks.maximum(peaks.median() / 2).clamp(min=_TINY)  # a quiet channel may wake up


def dequantised(graph: Graph, levels: str, steps: str, axis: int) -> str:
    """Return in floats an int8 weight that has a step for each output channel."""
    # TensorRT takes only zeros, and some compilers want them stated.
    zeros = np.zeros(graph.weights[steps].shape, np.int8)
    return graph.op("DequantizeLinear", levels, steps, zeros, axis=axis, dtype=FLOAT)


class QdqMatmul(Matmul):
    """Writes the scheme's layers as QDQ. Without a scheme it writes all that could be."""

    def __init__(self, parameters: Parameters, scheme: Scheme | None = None) -> None:
        super().__init__(parameters)
        self._scheme, self._bits = scheme, (scheme and scheme.activation_bits) or 8
        # A layer's pieces are written one after another, so only the last need be kept.
        self._rounded = functools.lru_cache(1)(self._round)

    def conv(self, module: Module, x: str, pads: list[int]) -> str | None:
        if not self._is_chosen(module):
            return None
        weight = self._piece(module, tuple(module.weight.shape), lambda each: each.weight, INT8)
        attributes = {"kernel_shape": module.kernel_size, "strides": module.stride, "pads": pads}
        return self._layer(module, x, weight, functools.partial(self.op, "Conv", **attributes))

    def linear(self, module: Module, x: str, suffixes: tuple[str, ...] = ("",)) -> list[str]:
        if not self._is_chosen(module):
            return super().linear(module, x, suffixes)
        shape = tuple(module.weight.shape[1::-1])
        weight = self._piece(module, shape, lambda each: each.weight.flatten(1).T, INT8)
        return [self._layer(module, x, weight, functools.partial(self.op, "MatMul"))]

    def _layer(
        self, module: Module, x: str, weight: Weight, multiply: Callable[[str, str], str]
    ) -> str:
        name, (outputs, inputs) = self.parameters.name_of(module), module.weight.shape[:2]
        self.parameters.used |= {f"{name}.weight", f"{name}.bias"}
        axis, trailing = (0, (1, 1)) if len(weight.shape) == 4 else (1, ())

        def stored(label: str, shape: tuple[int, ...], pick: _Pick) -> str:
            return self.graph.weight(f"{name}.{label}", self._piece(module, shape, pick))

        with self.parameters.inside(module):
            balance = stored("balance", (inputs, *trailing), lambda each: 1 / each.input_ranges)
            x = self._quantised(self.op("Mul", x, balance))
            levels = self.graph.weight(f"{name}.weight", weight)
            steps = stored("weight_steps", (outputs,), lambda each: each.weight_steps)
            y = multiply(x, dequantised(self.graph, levels, steps, axis))
            if self._bits == 16:  # an NPU computes in integers only between a DQ and a Q
                ranges = stored(
                    "output_ranges", (outputs, *trailing), lambda each: each.output_ranges
                )
                y = self.op("Mul", self._quantised(y), ranges)
            if module.bias is None:
                return y
            return self.op("Add", y, stored("bias", (outputs, *trailing), lambda each: each.bias))

    def _quantised(self, x: str) -> str:
        zero, dtype = (np.int8(0), INT8) if self._bits == 8 else (np.uint16(32768), UINT16)
        step = 1 / _LEVELS[self._bits]
        levels = self.op("QuantizeLinear", x, step, zero, dtype=dtype)
        return self.op("DequantizeLinear", levels, step, zero, dtype=FLOAT)

    def _is_chosen(self, module: Module) -> bool:
        if self._scheme:
            return self.parameters.name_of(module) in self._scheme.kinds
        outputs, inputs = module.weight.shape[:2]
        is_wide = min(outputs, inputs) >= _LEAST_CHANNELS
        return is_wide and inputs % 2 == 0 and not self.graph.in_precise_scope

    def _piece(
        self, module: Module, shape: tuple[int, ...], pick: _Pick, dtype: int = FLOAT
    ) -> Weight:
        def load() -> Array:
            values: Array = pick(self._rounded(module)).reshape(shape).numpy()
            return values

        return Weight(shape, dtype, load)

    def _round(self, module: Module) -> QdqLayer:
        assert self._scheme is not None
        name, read = self.parameters.name_of(module), self.parameters.read
        bias = None if module.bias is None else torch.from_numpy(read(f"{name}.bias"))
        weight = torch.from_numpy(read(f"{name}.weight"))
        return round_layer(self._bits, weight, bias, self._scheme.ranges[name])
