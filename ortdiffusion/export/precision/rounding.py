"""Choosing the levels and scales of a weight's blocks.

Given a sketch of the layer's inputs, each channel's rounding error is made up for by the channels
that follow, as far as their inputs move together (GPTQ, Frantar et al. 2023).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ortdiffusion.export.precision.converted import channel_sizes, reciprocal
from ortdiffusion.export.precision.rotated import in_chunks, rotated, with_signs
from ortdiffusion.export.precision.sketches import Sketch
from ortdiffusion.runtime.kernels.modes import ROTATED

_STRETCHES = (0.92, 1.0, 1.08)  # of the scale that just holds a block's largest weight
# A usual channel's variance, as a share of the largest, below which float64 couldn't solve for it.
_LEAST_USUAL = 1e-10
_DAMPING = 0.6  # how much every channel is taken to vary by itself, whatever the sketch saw


class Blocks(NamedTuple):
    levels: Tensor  # int8 [outputs, blocks, block]
    scales: Tensor  # [outputs, blocks]
    balance: Tensor  # [inputs], which the weight was divided by


def round_blocks(weight: Tensor, bits: int, block: int, sketch: Sketch | None = None) -> Blocks:
    """Round a weight. Four bits are rotated, so that other channels can make up for an outlier."""
    balance, middle = with_signs(channel_sizes(weight)), 1 << (bits - 1)

    def even(rows: Tensor) -> Tensor:
        rows = rows * reciprocal(balance)
        return rotated(rows) if bits == 4 else _padded(rows, block)

    def nearest(rows: Tensor) -> tuple[Tensor, Tensor]:
        blocks = even(rows).unflatten(1, (-1, block))
        scales = _scales(blocks, 2, middle)
        return _levels(blocks * reciprocal(scales), middle).to(torch.int8), scales[..., 0]

    if sketch is not None and (covariance := _covariance(sketch, balance)):
        columns = torch.empty(covariance[0].shape[1], len(weight))
        chunks = in_chunks(weight)
        for rows, to in zip(chunks, columns.T.split(len(chunks[0])), strict=True):
            to.copy_(even(rows))
        return Blocks(*_with_feedback(columns, *covariance, middle, block), balance)
    levels, scales = map(torch.cat, zip(*map(nearest, in_chunks(weight)), strict=True))
    return Blocks(levels, scales, balance)


def _covariance(sketch: Sketch, balance: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return `directions` and `own` for the rotated inputs, unless nearly all of those are zero.

    Their covariance is taken as `directions.T @ directions + diag(own)`.
    """
    squares = sketch.squares * balance.double() ** 2
    if not (usual := squares.median()) > _LEAST_USUAL * squares.max():
        return None
    directions = (sketch.directions.double() * balance / usual.sqrt()).float()
    rest = _padded((squares / usual - directions.square().sum(0)).clamp(min=0), ROTATED)
    own = rest.view(-1, ROTATED).mean(1).repeat_interleave(ROTATED)
    return rotated(directions).double(), own + _DAMPING * (1 + own.mean())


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
    columns: Tensor, directions: Tensor, own: Tensor, middle: int, block: int
) -> tuple[Tensor, Tensor]:
    """Return the levels and scales of an [inputs, outputs] weight.

    By Woodbury's identity, `gram` stands for the inverse covariance of the channels still to come.
    """
    gram = torch.eye(len(directions)) + (directions / own) @ directions.T
    drift = torch.zeros(len(directions), columns.shape[1])  # of each output along each direction
    levels = torch.empty(columns.shape[1], len(own) // block, block, dtype=torch.int8)
    scales = torch.empty(levels.shape[:2])
    for number, exact in enumerate(columns.split(block)):
        these = slice(number * block, (number + 1) * block)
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
    shares = (factor / factor.diag()[:, None]).T.float().contiguous()
    errors = torch.empty_like(units)
    for channel, (row, error) in enumerate(zip(units, errors, strict=True)):
        torch.addmv(row, errors[:channel].T, shares[channel, :channel], out=row)
        error.copy_(row)
        torch.sub(_levels(row, middle), error, out=error)
    return units
