"""Calibrated int8: which layers can have it, and how each is measured and rounded."""

import collections
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

import torch
from diffusers.models.attention_processor import Attention
from torch import Tensor

from ortdiffusion.export.layers import Module
from ortdiffusion.runtime.kernels.modes import MIDDLE

Kind: TypeAlias = Literal["conv", "row-conv", "fixed", "per-token", "widened", "attention"]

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
LEVELS = 127  # to either side of the middle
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


def largest(values: Tensor, axes: tuple[int, ...]) -> Tensor:
    return torch.maximum(values.amax(axes), -values.amin(axes))


@dataclass(frozen=True)
class Scheme:
    kinds: dict[str, Kind]  # of the layers to quantise
    ranges: dict[str, Ranges]
    share: float  # of the network's multiplications, attention's included
    activation_bits: int | None = None  # if it is written as QDQ
    exact: Collection[str] = ()  # the modules that even bf16 would harm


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
