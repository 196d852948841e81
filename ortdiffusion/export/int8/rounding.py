"""Which layers can be int8, and how each is rounded."""

import re
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch

from ortdiffusion.export.int8.ranges import Ranges
from ortdiffusion.export.networks.layers import Module

Kind: TypeAlias = Literal["conv", "fixed", "per-token"]

# A norm bounds the inputs of the first two kinds, so that measured ranges hold for other prompts.
# Nothing bounds those of the third, so each token is scaled as it comes.
_KINDS: dict[Kind, str] = {
    "conv": r".*resnets\.\d+\.conv[12]",
    "fixed": r".*\.(proj_in|attn1\.to_[qkv]|attn2\.to_q|ff\.net\.0\.proj)",
    "per-token": r".*\.(proj_out|attn[12]\.to_out\.0|ff\.net\.2)",
}
MIDDLE, LEVELS = 128, 127  # of uint8, and to either side of it
_OUTPUT_HEADROOM = 1.2
_TINY = 1e-20


def candidates(root: Module, foreign_prefixes: tuple[str, ...]) -> dict[str, Kind]:
    return {
        name: kind
        for name, module in root.named_modules()
        for kind, pattern in _KINDS.items()
        if re.fullmatch(pattern, name)
        and not name.startswith(foreign_prefixes)
        and module.weight.shape[1] % 2 == 0
    }


@dataclass(frozen=True)
class Rounded:
    """The input is `(q - input_zero) * input_steps`, and an output `sums * weight_steps + bias`."""

    kind: Kind
    input_steps: torch.Tensor
    input_zero: int
    weight: torch.Tensor  # int8, [out, in] or [out, in, 3, 3]
    weight_steps: torch.Tensor
    bias: torch.Tensor
    # A convolution's output is rounded too, to `(q - output_zeros) * output_steps`.
    output_steps: torch.Tensor
    output_zeros: torch.Tensor

    def simulate(self, x: torch.Tensor) -> torch.Tensor:
        """What the graph computes, for an input with its channels last."""
        x, weight, token_steps = x / self.input_steps, self.weight.float(), torch.ones(1)
        if self.kind == "per-token":
            token_steps = x.abs().amax(-1, keepdim=True).clamp(min=_TINY) / LEVELS
        x = _clipped((x / token_steps).round(), self.input_zero)
        if self.kind != "conv":
            return x @ weight.T * self.weight_steps * token_steps + self.bias
        sums = torch.nn.functional.conv2d(x.movedim(-1, 1), weight, padding=1).movedim(1, -1)
        levels = ((sums * self.weight_steps + self.bias) / self.output_steps).round()
        return _clipped(levels, self.output_zeros) * self.output_steps


def round_layer(
    kind: Kind, weight: torch.Tensor, bias: torch.Tensor | None, ranges: Ranges
) -> Rounded:
    shape = weight.shape if kind == "conv" else weight.shape[:2]
    weight = weight.flatten(2) if weight.ndim > 2 else weight[..., None]  # [out, in, taps]
    input_steps, input_zero = _input_steps(weight, ranges)
    if kind == "per-token":
        input_zero = MIDDLE
    weight = weight * input_steps[:, None]

    low, high = ranges.output_low.clamp(max=0), ranges.output_high.clamp(min=0)
    span = (high - low).maximum((high - low).median()).clamp(min=_TINY) * _OUTPUT_HEADROOM
    output_steps = span / (2 * LEVELS)
    output_zeros = (MIDDLE - (low + high) / 2 / output_steps).round().clamp(0, 255)

    steps = unsaturated_steps(weight)
    bias = torch.zeros(len(weight)) if bias is None else bias
    steps = steps.maximum((bias.abs() + span) / 2**29)  # a convolution's bias is an int32
    levels = (weight / steps[:, None, None]).round_()
    # The mean of what rounding the weights does is known, so the bias takes it back.
    lost = weight.sum(2) - levels.sum(2) * steps[:, None]
    bias = bias + lost @ (ranges.input_mean / input_steps)
    stored = levels.to(torch.int8).reshape(shape)
    return Rounded(kind, input_steps, input_zero, stored, steps, bias, output_steps, output_zeros)


def unsaturated_steps(weight: torch.Tensor) -> torch.Tensor:
    """For each output of [out, in, taps].

    Without VNNI, x86 adds the products of two neighbouring inputs in 16 bits, and saturates.
    That can't happen if each pair's sum is an int8 too, which costs less than a whole bit.
    """
    pairs = weight[:, 0::2] + weight[:, 1::2]
    return torch.maximum(_largest(weight, (1, 2)), _largest(pairs, (1, 2))) / LEVELS


def _input_steps(weight: torch.Tensor, ranges: Ranges) -> tuple[torch.Tensor, int]:
    """An uneven channel's burden is shared between input and weights (Xiao et al. 2023)."""
    low, high = ranges.input_low.clamp(max=0), ranges.input_high.clamp(min=0)
    sizes = torch.maximum(-low, high)
    sizes = sizes.maximum(sizes.median() / 2).clamp(min=_TINY)  # a quiet channel may wake up
    weights = _largest(weight, (0, 2))
    balance = (sizes / weights.clamp(min=max(float(weights.max()) * 1e-6, _TINY))).sqrt()
    lowest, highest = float((low / balance).min()), float((high / balance).max())
    step = max(highest - lowest, _TINY) / 255
    return balance * step, round(-lowest / step)


def _largest(values: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    return torch.maximum(values.amax(axes), -values.amin(axes))


def _clipped(levels: torch.Tensor, zero: torch.Tensor | int) -> torch.Tensor:
    return (levels + zero).clamp(0, 255) - zero
