"""Choosing the levels and scales of a weight's blocks.

Given a sketch of the layer's inputs, each channel's rounding error is made up for by the channels
that follow, as far as their inputs move together (GPTQ, Frantar et al. 2023).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ortdiffusion.export.precision.calibrated import TINY
from ortdiffusion.export.precision.converted import channel_sizes, reciprocal
from ortdiffusion.export.precision.rotated import in_chunks, with_signs
from ortdiffusion.export.precision.sketches import Sketch

_STRETCHES = (0.92, 1.0, 1.08)  # of the scale that just holds a block's largest weight
# A channel that matters more gets finer steps, by this power of its share (AWQ, Lin et al. 2024).
_EMPHASIS, _LEAST_SHARE, _MOST_SHARE = 0.3, 0.25, 16
_DAMPING = 0.3  # how much every channel is taken to vary by itself, whatever the sketch saw


class Blocks(NamedTuple):
    levels: Tensor  # int8 [outputs, blocks, block]
    scales: Tensor  # [outputs, blocks]
    balance: Tensor  # [inputs], which the weight was divided by


def round_blocks(weight: Tensor, bits: int, block: int, sketch: Sketch | None = None) -> Blocks:
    balance, middle = with_signs(channel_sizes(weight)), 1 << (bits - 1)
    if sketch is not None and (shares := sketch.squares.sqrt() * balance.abs()).median() > TINY:
        balance /= (shares / shares.median()).clamp(_LEAST_SHARE, _MOST_SHARE) ** _EMPHASIS
        return Blocks(*_with_feedback(weight, balance, middle, block, sketch), balance)

    def nearest(rows: Tensor) -> tuple[Tensor, Tensor]:
        blocks = _padded(rows * reciprocal(balance), block).unflatten(1, (-1, block))
        scales = _scales(blocks, 2, middle)
        return _levels(blocks * reciprocal(scales), middle).to(torch.int8), scales[..., 0]

    levels, scales = map(torch.cat, zip(*map(nearest, in_chunks(weight)), strict=True))
    return Blocks(levels, scales, balance)


def _padded(values: Tensor, block: int) -> Tensor:
    return torch.nn.functional.pad(values, (0, -values.shape[-1] % block))


def _levels(values: Tensor, middle: int) -> Tensor:
    return values.round_().clamp_(-middle, middle - 1)


def _scales(blocks: Tensor, axis: int, middle: int) -> Tensor:
    low, high = blocks.amin(axis, keepdim=True), blocks.amax(axis, keepdim=True)
    # The largest weight takes the lowest level, which has no positive twin.
    widest = torch.where(-low > high, low, high) / -middle
    if middle > 8:
        return widest
    units, best, most = blocks * reciprocal(widest), widest, torch.zeros_like(widest)
    for stretch in _STRETCHES:  # each with the scale that suits its levels, by least squares
        levels = _levels(units / stretch, middle)
        overlap = (units * levels).sum(axis, keepdim=True)
        factor = overlap / levels.square_().sum(axis, keepdim=True).clamp(min=1)
        best = torch.where(overlap * factor > most, widest * factor, best)
        most = most.maximum(overlap * factor)
    return best


def _with_feedback(
    weight: Tensor, balance: Tensor, middle: int, block: int, sketch: Sketch
) -> tuple[Tensor, Tensor]:
    """Return the levels and scales. The inputs' covariance is `directions.T @ directions + own`.

    Its inverse is never formed. By Woodbury's identity, `gram` gives it for the channels to come.
    """
    directions, squares = (
        sketch.directions.double() * balance,
        sketch.squares * balance.double() ** 2,
    )
    own = (squares - directions.square().sum(0)).clamp(min=0)
    own = _padded(own, block) + _DAMPING * (squares.median() + own.mean())
    # On a scale that fp32 holds, whatever the weights' size.
    directions, own = _padded(directions, block) / own.median().sqrt(), own / own.median()
    gram = torch.eye(len(directions)) + (directions / own) @ directions.T
    drift = torch.zeros(len(directions), len(weight))  # of each output along each direction
    levels = torch.empty(len(weight), len(own) // block, block, dtype=torch.int8)
    scales, evenly = torch.empty(levels.shape[:2]), reciprocal(balance)
    for number in range(levels.shape[1]):
        these = slice(number * block, (number + 1) * block)
        exact = _padded(weight[:, these] * evenly[these], block).T.contiguous()
        weighted = directions[:, these] / own[these]
        gains = torch.linalg.solve(gram, weighted)
        inverse = torch.diag(1 / own[these]) - weighted.T @ gains
        wanted = exact.addmm(gains.T.float(), drift, alpha=-1)
        scale = _scales(wanted, 0, middle)
        chosen = _in_turn(wanted.mul_(reciprocal(scale)), inverse, middle)
        drift.addmm_(directions[:, these].float(), chosen * scale - exact)
        gram -= weighted @ directions[:, these].T
        levels[:, number], scales[:, number] = chosen.T, scale[0]
    return levels, scales


def _in_turn(units: Tensor, inverse: Tensor, middle: int) -> Tensor:
    """Round a block's [channels, outputs] in place, passing each channel's error to later ones."""
    factor = torch.linalg.cholesky(inverse, upper=True)
    shares, errors = (
        (factor / factor.diag()[:, None]).T.float().contiguous(),
        torch.empty_like(units),
    )
    for channel, (row, error) in enumerate(zip(units, errors, strict=True)):
        torch.addmv(row, errors[:channel].T, shares[channel, :channel], out=row)
        error.copy_(row)
        torch.sub(_levels(row, middle), error, out=error)
    return units
