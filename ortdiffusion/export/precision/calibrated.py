"""Calibrated int8: which layers can have it, and how each is measured, rounded and written."""

import collections
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, Generic, Literal, TypeAlias, TypeVar

import numpy as np
import torch
from diffusers.models.attention_processor import Attention
from torch import Tensor

from ortdiffusion.export.layers import Matmul, Module, ModuleWeights
from ortdiffusion.export.precision.packed import PackedMatmul
from ortdiffusion.onnxgraph.builder import CONTRIB_DOMAIN, FLOAT, INT8, INT32, UINT8, Graph, Weight
from ortdiffusion.onnxgraph.layouts import STRIP

Kind: TypeAlias = Literal["conv", "row-conv", "fixed", "per-token", "widened", "attention"]
Layer = TypeVar("Layer")  # in int8, as one of the writers rounds it
_Multiply = Callable[[str, str, str], str]  # a quantised input by a weight, its steps and a bias

# A layer norm gives every token the same length, so measured ranges hold for other inputs. A group
# norm doesn't: a small subject on a plain ground peaks far higher than a busy image. So
# convolutions scale each image as it comes, and the other matmuls each token.
_KINDS: dict[Kind, str] = {
    # A decoder's peaks grow with the image's size. So it scales each row, and has no output range
    # to clip at. Its first blocks are a tenth of the work, and most of the error.
    "row-conv": r"decoder\.up_blocks\.[1-9]\.resnets\.\d+\.conv[12]",
    "conv": r"(?!decoder).*resnets\.\d+\.conv[12]",
    "fixed": r".*\.(attn1\.to_[qkv]|attn2\.to_q|ff\.net\.0\.proj)",
    "per-token": r".*\.(proj_in|proj_out|attn[12]\.to_out\.0|ff\.net\.2)",
}
# Only the CPU kernels compute these in int8. Other graphs widen the convolutions' weights to fp32.
# Cross-attention is left out: a prompt's first token takes nearly all of its weight, so eight bits
# would lose the others.
_KERNEL_KINDS: dict[Kind, str] = {
    "widened": r".*\.(conv_shortcut|(up|down)samplers\.0\.conv|resnets\.\d+\.conv[12])",
    "attention": r".*\.attn1",
}
CONVOLUTIONS = ("conv", "row-conv")
MIDDLE, LEVELS = 128, 127  # of uint8, and to either side of it
LEAST_IMAGE_SCALE = 0.7  # a SiLU's negative side doesn't shrink with its peaks
_SILU_LOW = -0.2785
# For the ranges that can't be found at run time. Less clipped trained models on new prompts.
_HEADROOM = 1.25
TINY = 1e-20  # the least divisor


def channels_last(module: Module, values: Tensor) -> Tensor:
    """Return [images, positions..., channels]. A vector for a whole image is one position."""
    if isinstance(module, torch.nn.Conv2d):
        return values.movedim(1, -1)
    return values[:, None] if values.ndim == 2 else values


class Ranges:
    """Statistics of a layer's input and output, each as [images, channels]."""

    def __init__(self) -> None:
        self.input_low = self.input_high = self.input_mean = torch.empty(0)
        self.output_low = self.output_high = torch.empty(0)

    def note(self, module: Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        x, y = (channels_last(module, v).flatten(1, -2) for v in (inputs[0], output))
        self.input_low = torch.cat([self.input_low, x.amin(1)])
        self.input_high = torch.cat([self.input_high, x.amax(1)])
        self.input_mean = torch.cat([self.input_mean, x.mean(1)])
        self.output_low = torch.cat([self.output_low, y.amin(1)])
        self.output_high = torch.cat([self.output_high, y.amax(1)])


class Watch:
    """The ranges of these layers and the work of all, gathered while the module runs."""

    def __init__(self, root: Module, layers: Collection[str]) -> None:
        self._root = root
        self.ranges = {name: Ranges() for name in layers}
        self.work: collections.Counter[str] = collections.Counter()  # multiplications

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in self._root.named_modules():
                if name in self.ranges:
                    hooks.enter_context(module.register_forward_hook(self.ranges[name].note))
                if isinstance(module, torch.nn.Conv2d | torch.nn.Linear | Attention):
                    count = partial(self._count, name)
                    hooks.enter_context(module.register_forward_hook(count, with_kwargs=True))
            yield

    def _count(
        self, name: str, module: Module, inputs: Any, named: dict[str, Any], output: Tensor
    ) -> None:
        if isinstance(module, Attention):
            context = named.get("encoder_hidden_states")
            keys = output[0].numel() // module.query_dim if context is None else context.shape[1]
            self.work[name] += 2 * output.numel() * keys
        else:
            self.work[name] += output.numel() * module.weight[0].numel()


def candidates(
    root: Module, foreign_prefixes: tuple[str, ...], on_kernels: bool = False
) -> dict[str, Kind]:
    """Return the layers that may become int8, each with the first kind that it matches."""
    kinds, found = _KINDS | (_KERNEL_KINDS if on_kernels else {}), {}
    for name, module in root.named_modules():
        kind = next((kind for kind, pattern in kinds.items() if re.fullmatch(pattern, name)), None)
        if kind and not name.startswith(foreign_prefixes) and _can_round(module):
            found[name] = kind
    return found


def _can_round(module: Module) -> bool:
    if isinstance(module, Attention):
        return not module.upcast_attention
    return bool(module.weight.shape[1] % 2 == 0)


@dataclass(frozen=True)
class Rounded:
    """A layer in int8.

    Its input is `(q - input_zero) * input_steps * scale`, and an output is
    `sums * weight_steps * scale + bias`. `scale` is found for each image, row or token, or is 1.
    """

    kind: Kind
    input_steps: Tensor
    input_zero: int
    weight: Tensor  # int8, [out, in] or [out, in, 3, 3]
    weight_steps: Tensor
    bias: Tensor
    # A "conv" layer's `sums * weight_steps` is rounded too, to `q * output_steps + output_low`.
    output_steps: Tensor
    output_low: Tensor

    @property
    def input_high(self) -> Tensor:
        return self.input_steps * (255 - self.input_zero)

    def simulate_kernels(self, module: Module, x: Tensor) -> Tensor:
        """Return what the CPU kernels compute, which give each pixel or token its own range."""
        x = x / self.input_steps
        low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
        step = (high - low).clamp(min=TINY) / 255
        return self._unrounded(module, x.sub_(low).div_(step).round_().mul_(step).add_(low))

    def simulate(self, module: Module, x: Tensor) -> Tensor:
        """Return what the standard graph computes, for an input with its channels last."""
        if self.kind == "widened":
            return self._unrounded(module, x / self.input_steps)
        scale = torch.ones(1)
        if self.kind in CONVOLUTIONS:
            axes = (1, 2) if self.kind == "conv" else 2
            scale = _image_scales(x.amax(axes, keepdim=True), self.input_high)
        elif self.kind == "per-token":
            scale = (x / self.input_steps).abs().amax(-1, keepdim=True).clamp(min=TINY) / LEVELS
        x = _uint8(x / (self.input_steps * scale) + self.input_zero) - self.input_zero
        if self.kind != "conv":
            return self._unrounded(module, x * scale)
        sums = self._sums(module, x)
        levels = _uint8((sums * self.weight_steps - self.output_low) / self.output_steps)
        return (levels * self.output_steps + self.output_low) * scale + self.bias

    def _unrounded(self, module: Module, x: Tensor) -> Tensor:
        return self._sums(module, x) * self.weight_steps + self.bias

    def _sums(self, module: Module, x: Tensor) -> Tensor:
        if self.weight.ndim == 2:
            return x @ self.weight.float().T
        operands = (x.movedim(-1, 1), self.weight.float(), None, module.stride, module.padding)
        return torch.nn.functional.conv2d(*operands).movedim(1, -1)


def round_layer(kind: Kind, weight: Tensor, bias: Tensor | None, ranges: Ranges) -> Rounded:
    shape = weight.shape if kind in (*CONVOLUTIONS, "widened") else weight.shape[:2]
    weight = weight.flatten(2) if weight.ndim > 2 else weight[..., None]  # [out, in, taps]
    bias = torch.zeros(len(weight)) if bias is None else bias
    input_steps, input_zero = _input_steps(kind, weight, ranges)
    weight = weight * input_steps[:, None]

    scales = _image_scales(ranges.input_high, input_steps * (255 - input_zero))
    lows, highs = ((ends - bias) / scales for ends in (ranges.output_low, ranges.output_high))
    centre = (lows + highs).mean(0) / 2
    radius = torch.maximum(highs.amax(0) - centre, centre - lows.amin(0))
    radius = radius.maximum(radius.median()).clamp(min=TINY) * _HEADROOM

    steps = unsaturated_steps(weight)
    steps = steps.maximum((centre.abs() + radius) / 2**29)  # a convolution's offset is an int32
    levels = (weight / steps[:, None, None]).round_()
    # The mean of what rounding the weights does is known, so the bias takes it back.
    lost = weight.sum(2) - levels.sum(2) * steps[:, None]
    bias = bias + lost @ (ranges.input_mean.mean(0) / input_steps)
    stored = levels.to(torch.int8).reshape(shape)
    low = ((centre - radius) / steps).round() * steps
    return Rounded(kind, input_steps, input_zero, stored, steps, bias, 2 * radius / 255, low)


def unsaturated_steps(weight: Tensor) -> Tensor:
    """Return the step size for each output of [out, in, taps].

    Without VNNI, x86 adds the products of two neighbouring inputs in 16 bits, and saturates.
    That can't happen if each pair's sum is an int8 too, which costs less than a whole bit.
    """
    pairs = weight[:, 0::2] + weight[:, 1::2]
    return torch.maximum(largest(weight, (1, 2)), largest(pairs, (1, 2))) / LEVELS


def token_steps(graph: Graph, x: str, axis: int) -> str:
    """Write the nodes that find each token's step size at run time."""
    low, high = (graph.reduce(end, x, [axis]) for end in ("ReduceMin", "ReduceMax"))
    return graph.op("Div", graph.op("Max", graph.op("Neg", low), high, TINY), float(LEVELS))


def largest(values: Tensor, axes: tuple[int, ...]) -> Tensor:
    return torch.maximum(values.amax(axes), -values.amin(axes))


@dataclass(frozen=True)
class Scheme:
    kinds: dict[str, Kind]  # of the layers to quantise
    ranges: dict[str, Ranges]
    share: float  # of the network's multiplications, attention's included
    activation_bits: int | None = None  # if it is written as QDQ
    exact: Collection[str] = ()  # the modules that even bf16 would harm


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
        return (
            self.per_channel(module, "bias") if self.kind_of(module) else super().conv_bias(module)
        )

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
        """Declare these outputs' packed levels, and each tap's sum of them, for the kernels."""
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


def _input_steps(kind: Kind, weight: Tensor, ranges: Ranges) -> tuple[Tensor, int]:
    """Return the steps and zero point. The weights share uneven channels (Xiao et al. 2023)."""
    low, high = ranges.input_low.amin(0).clamp(max=0), ranges.input_high.amax(0).clamp(min=0)
    if kind in CONVOLUTIONS:
        low = torch.full_like(low, _SILU_LOW / LEAST_IMAGE_SCALE)
        high = high.maximum(-low)
    else:  # symmetric, since OpenVINO's matmuls take no zero point
        high = high.maximum(-low) * (_HEADROOM if kind == "fixed" else 1)
        low = -high
    sizes = torch.maximum(-low, high)
    sizes = sizes.maximum(sizes.median() / 2).clamp(min=TINY)  # a quiet channel may wake up
    weights = largest(weight, (0, 2))
    balance = (sizes / weights.clamp(min=max(float(weights.max()) * 1e-6, TINY))).sqrt()
    lowest, highest = float((low / balance).min()), float((high / balance).max())
    step = max(highest - lowest, TINY) / 255
    return balance * step, round(-lowest / step) if kind in CONVOLUTIONS else MIDDLE


def _image_scales(peaks: Tensor, high: Tensor) -> Tensor:
    """Return how much the steps must grow, so that no channel's peak is above its `high`."""
    return (peaks / high).amax(-1, keepdim=True).clamp(min=LEAST_IMAGE_SCALE)


def _uint8(levels: Tensor) -> Tensor:
    return levels.round().clamp(0, 255)
