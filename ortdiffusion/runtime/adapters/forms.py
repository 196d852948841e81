"""One layer's tensors, as trainers store them, made into a term."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.runtime.adapters.changes import Dense, Factors, Hadamard, Kronecker, Term

_MOST_ELEMENTS = 2**26  # of a product of factors; Z-Image's largest layer has 2**25.4


class Form(NamedTuple):
    term: Term
    rank: int | None  # what alpha is divided by, if the tensors show it
    shape: tuple[int, int]


class UnpairedError(Exception):
    """A layer's tensors are incomplete, or their shapes don't agree."""


def form_of(tensors: Tensors, most_rank: int | None = None) -> Form | None:
    """Take a term's tensors out of `tensors`, and return it, or None if there are none.

    `most_rank` keeps only the first rows of a plain LoRA, as the web UI does for a DyLoRA.
    """
    try:
        if "down" in tensors or "up" in tensors:
            return _lora(tensors, most_rank)
        if any(name.startswith("hada_") for name in tensors):
            first, second = (_pair(tensors, "hada", side) for side in "12")
            _require(_shape(first) == _shape(second))
            return Form(Hadamard(*first, *second), len(first.down), _shape(first))
        if any(name.startswith("lokr_") for name in tensors):
            return _lokr(tensors)
        if "diff" in tensors:
            values = _matrix(tensors.pop("diff"), least_axes=1)
            return Form(Dense(values), None, (len(values), values.shape[1]))
    except KeyError:
        raise UnpairedError from None
    return None


def fits(form: Form, shape: Sequence[int]) -> bool:
    """Tell whether the term has the shape of this weight."""
    outputs, *inputs = shape
    if isinstance(form.term, Kronecker) and inputs[:1] and inputs[0] % form.term.left.shape[1]:
        return False
    return form.shape == (outputs, math.prod(inputs))


def _lora(tensors: Tensors, most_rank: int | None) -> Form:
    down, up = _matrix(tensors.pop("down")), _matrix(tensors.pop("up"))
    if "mid" in tensors:
        down, most_rank = _folded(tensors.pop("mid"), down), None
    _require(up.shape[1] == len(down))
    factors = Factors(down[:most_rank], np.ascontiguousarray(up[:, :most_rank]))
    return Form(factors, len(down), _shape(factors))


def _lokr(tensors: Tensors) -> Form:
    sides, rank = [], None
    for side in "12":
        if f"lokr_w{side}" in tensors:
            sides.append(_matrix(tensors.pop(f"lokr_w{side}")))
        else:
            factors = _pair(tensors, "lokr", side)
            _require(math.prod(_shape(factors)) <= _MOST_ELEMENTS)
            sides.append(factors.dense())
            rank = len(factors.down)
    left, right = sides
    outputs = len(left) * len(right)
    return Form(Kronecker(left, right, 0, outputs), rank, (outputs, left.shape[1] * right.shape[1]))


def _pair(tensors: Tensors, kind: str, side: str) -> Factors:
    """Return LyCORIS' `a @ b`. With a Tucker core between them, it stores `a` transposed."""
    up, down = (_matrix(tensors.pop(f"{kind}_w{side}_{each}")) for each in "ab")
    if (core := tensors.pop(f"{kind}_t{side}", None)) is not None:
        down, up = _folded(core, down), np.ascontiguousarray(up.T)
    _require(up.shape[1] == len(down))
    return Factors(down, up)


def _folded(core: Array, down: Array) -> Array:
    """Return one convolution that does the work of a 1 x 1 `down` and then of `core`."""
    _require(core.ndim >= 2 and core.size > 0 and core.shape[1] == len(down))
    _require(core.size // len(down) * down.shape[1] <= _MOST_ELEMENTS)
    folded: Array = down.T @ core.reshape(*core.shape[:2], -1)
    return folded.reshape(len(core), -1)


def _matrix(values: Array, least_axes: int = 2) -> Array:
    _require(values.ndim >= least_axes and values.size > 0)
    return values.reshape(len(values), -1)


def _shape(factors: Factors) -> tuple[int, int]:
    return len(factors.up), factors.down.shape[1]


def _require(condition: bool) -> None:
    if not condition:
        raise UnpairedError
