"""int8 in standard QuantizeLinear and DequantizeLinear (QDQ) nodes, with fixed ranges.

Compilers take one step size for a whole activation. So each channel is first divided by its own
range, and the weights take that back (Xiao et al. 2023).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ortdiffusion.export.layers import Module
from ortdiffusion.export.precision import calibrated
from ortdiffusion.export.precision.calibrated import TINY, Kind, Ranges
from ortdiffusion.export.precision.int8_layers import CalibratedMatmul, SchemeMatmul
from ortdiffusion.onnxgraph.builder import FLOAT, INT8, UINT8, UINT16, Graph

# By the activations' bits.
_LEVELS = {8: 127, 16: 32767}
# Other sizes and prompts peak higher than calibration's. With 8 bits, more costs too much rounding.
_HEADROOM = {8: 2, 16: 8}
_WEIGHTS_SHARE = {8: 1 / 2, 16: 1 / 3}  # of the channels' unevenness
# Narrower layers read or write latents and pixels: little work, and errors that nothing averages.
_LEAST_CHANNELS = 16


@dataclass(frozen=True)
class QdqLayer:
    """A layer in int8. Its activations are quantised from minus to plus their ranges.

    A range is one number, or one for each channel. The output is quantised only with 16 bits.
    """

    bits: int
    input_ranges: Tensor
    weight: Tensor  # int8, in torch's layout
    weight_steps: Tensor  # for an input that is divided by its ranges
    output_ranges: Tensor
    bias: Tensor

    def simulate(self, module: Module, x: Tensor) -> Tensor:
        """Return what the graph computes, for an input with its channels last."""
        x, weight = self._quantised(x / self.input_ranges), self.weight.float()
        if weight.ndim == 2:
            y = x @ weight.T
        else:
            convolve = torch.nn.functional.conv2d
            y = convolve(x.movedim(-1, 1), weight, None, module.stride, module.padding)
            y = y.movedim(1, -1)
        y *= self.weight_steps
        if self.bits == 16:
            y = self._quantised(y / self.output_ranges) * self.output_ranges
        return y + self.bias

    def _quantised(self, values: Tensor) -> Tensor:
        levels = _LEVELS[self.bits]
        return values.mul_(levels).round_().clamp_(-levels - 1, levels).div_(levels)


def _scales_channels(bits: int, weight: Tensor) -> bool:
    """Return True if each channel gets its own range. 16 bits are enough for a whole map."""
    return bool(bits == 8 or weight.ndim == 2)


def round_layer(bits: int, weight: Tensor, bias: Tensor | None, ranges: Ranges) -> QdqLayer:
    offsets = torch.zeros(len(weight)) if bias is None else bias
    inputs = _ranges(bits, ranges.input_low, ranges.input_high)
    outputs = _ranges(bits, ranges.output_low - offsets, ranges.output_high - offsets)
    taps = weight.reshape(*weight.shape[:2], -1)  # [out, in, taps]
    if _scales_channels(bits, weight):
        columns, share = calibrated.largest(taps, (0, 2)), _WEIGHTS_SHARE[bits]
        columns = columns.clamp(min=max(float(columns.max()) * 1e-6, TINY))
        balance = inputs**share / columns ** (1 - share)
        inputs = balance * (inputs / balance).max()
    else:
        inputs, outputs = inputs.max(), outputs.max()
    taps = taps * inputs[..., None]

    steps = calibrated.largest(taps, (1, 2)) / calibrated.LEVELS
    steps = (calibrated.unsaturated_steps(taps) if bits == 8 else steps).clamp(min=TINY)
    sums = taps.sum(2)
    levels = taps.div_(steps[:, None, None]).round_()
    if bias is not None:  # which takes back the mean of what rounding the weights does
        lost = sums - levels.sum(2) * steps[:, None]
        offsets = bias + lost @ (ranges.input_mean.mean(0) / inputs)
    return QdqLayer(bits, inputs, levels.to(torch.int8).view(weight.shape), steps, outputs, offsets)


def _ranges(bits: int, lows: Tensor, highs: Tensor) -> Tensor:
    peaks = torch.maximum(-lows, highs).amax(0)
    peaks = peaks.maximum(peaks.median() / 2)  # a quiet channel may wake up
    return peaks.clamp(min=TINY) * _HEADROOM[bits]


def dequantised(graph: Graph, levels: str, steps: str, axis: int) -> str:
    """Return in floats an int8 weight that has a step for each output channel."""
    # TensorRT takes only zeros, and some compilers want them stated.
    zeros = np.zeros(graph.weights[steps].shape, np.int8)
    return graph.op("DequantizeLinear", levels, steps, zeros, axis=axis, dtype=FLOAT)


class QdqMatmul(SchemeMatmul[QdqLayer]):
    """A writer of the scheme's layers as QDQ. Without a scheme it writes all that could be."""

    @property
    def _bits(self) -> int:
        return (self.scheme and self.scheme.activation_bits) or 8

    def round(self, kind: Kind, weight: Tensor, bias: Tensor | None, ranges: Ranges) -> QdqLayer:
        return round_layer(self._bits, weight, bias, ranges)

    def conv(self, module: Module, x: str, pads: list[int]) -> str | None:
        if not self._is_chosen(module):
            return None
        shape = tuple(module.weight.shape)
        weight = self.piece(module, "weight", shape, lambda r: r.weight, INT8)
        attributes = {"kernel_shape": module.kernel_size, "strides": module.stride, "pads": pads}
        return self._layer(module, x, weight, partial(self.op, "Conv", **attributes))

    def linear(self, module: Module, x: str, suffixes: tuple[str, ...] = ("",)) -> list[str]:
        if not self._is_chosen(module):
            return super().linear(module, x, suffixes)
        shape = tuple(module.weight.shape[1::-1])
        weight = self.piece(module, "weight", shape, lambda r: r.weight.flatten(1).T, INT8)
        return [self._layer(module, x, weight, partial(self.op, "MatMul"))]

    def _layer(
        self, module: Module, x: str, weight: str, multiply: Callable[[str, str], str]
    ) -> str:
        piece, (outputs, inputs) = partial(self.piece, module), module.weight.shape[:2]
        axis, trailing = (0, (1, 1)) if len(self.graph.weights[weight].shape) == 4 else (1, ())
        levels, is_wide = _LEVELS[self._bits], self._bits == 16

        def product(x: str, pick_steps: Callable[[QdqLayer], Tensor]) -> str:
            steps = piece("weight_steps", (outputs,), lambda r: pick_steps(r).clamp(min=TINY))
            return multiply(x, dequantised(self.graph, weight, steps, axis))

        # An NPU computes in integers only between a DQ and a Q, so 16 bits have both.
        with self.parameters.inside(module):
            if _scales_channels(self._bits, module.weight):
                balance = piece("balance", (inputs, *trailing), lambda r: 1 / r.input_ranges)
                x = self._quantised(self.op("Mul", x, balance), 1 / levels)
                y = product(x, lambda r: r.weight_steps / (r.output_ranges if is_wide else 1))
                if is_wide:
                    ranges = piece("output_ranges", (outputs,), lambda r: r.output_ranges)
                    y = self.op("Mul", self._quantised(y, 1 / levels), ranges)
            else:
                x = self._quantised(x, piece("input_step", (), lambda r: r.input_ranges / levels))
                y = product(x, lambda r: r.weight_steps / r.input_ranges)
                y = self._quantised(y, piece("output_step", (), lambda r: r.output_ranges / levels))
            if module.bias is None:
                return y
            return self.op("Add", y, piece("bias", (outputs, *trailing), lambda r: r.bias))

    def _quantised(self, x: str, step: float | str) -> str:
        zero, dtype = (np.int8(0), INT8) if self._bits == 8 else (np.uint16(32768), UINT16)
        levels = self.op("QuantizeLinear", x, step, zero, dtype=dtype)
        return self.op("DequantizeLinear", levels, step, zero, dtype=FLOAT)

    def _is_chosen(self, module: Module) -> bool:
        if self.scheme:
            return self.kind_of(module) is not None
        outputs, inputs = module.weight.shape[:2]
        is_wide = min(outputs, inputs) >= _LEAST_CHANNELS
        return is_wide and inputs % 2 == 0 and not self.graph.in_precise_scope


class UnfusedMatmul(CalibratedMatmul):
    """The calibrated layers in standard operators, over the same weights, for OpenVINO.

    Unlike in `QdqMatmul`, scales are still found at run time. Only the step of 1 is fixed.
    """

    scales_queries = True  # which makes OpenVINO's attention a tenth faster

    def quantised_conv(self, module: Module, x: str) -> str:
        op, graph = self.op, self.graph
        per_channel = partial(self.per_channel, module, shape=[1, -1, 1, 1])
        peaks = graph.reduce("ReduceMax", x, [2, 3])
        fill = graph.reduce("ReduceMax", op("Div", peaks, per_channel("input_high")), [1])
        scale = op("Max", fill, calibrated.LEAST_IMAGE_SCALE)
        x = op("Mul", x, op("Reciprocal", op("Mul", scale, per_channel("input_steps"))))
        weight = dequantised(graph, *self.conv_operands(module), axis=0)
        y = op("Conv", self.quantise(module, x), weight, kernel_shape=[3, 3], pads=[1] * 4)
        y = op("Mul", op("Mul", y, per_channel("output_steps")), scale)
        return op("Add", y, per_channel("bias"))

    def token_steps(self, x: str) -> str:
        peaks = self.graph.reduce("ReduceMax", self.op("Abs", x), [-1])
        return self.op("Div", self.op("Max", peaks, TINY), float(calibrated.LEVELS))

    def quantise(self, module: Module, x: str) -> str:
        # Matmuls take no zero point.
        is_signed = self.kind_of(module) not in calibrated.CONVOLUTIONS
        zero = np.int8(0) if is_signed else self.zero_point(module)
        levels = self.op("QuantizeLinear", x, 1.0, zero, dtype=INT8 if is_signed else UINT8)
        return self.op("DequantizeLinear", levels, 1.0, zero, dtype=FLOAT)

    def product(self, module: Module, x: str, weight: str, steps: str, bias: str) -> str:
        y = self.op("MatMul", x, dequantised(self.graph, weight, steps, axis=1))
        return self.op("Add", y, bias) if bias else y
