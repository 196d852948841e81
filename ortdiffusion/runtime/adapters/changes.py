"""What adapters do to a layer: a trainer's tensors, as terms that stay about as small as those.

A term is a matrix that is added to the layer's weight, flattened to [outputs, inputs * kernel].
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from ortdiffusion.arrays import Array, Tensors

Gains: TypeAlias = Array | float  # one for each output or input channel, or one for all
_MAX_ELEMENTS = 2**26  # of a product of factors; Z-Image's largest layer has 2**25.4


class Factors(NamedTuple):
    """`up @ down`, as in a LoRA (Hu et al. 2021)."""

    down: Array
    up: Array

    def dense(self) -> Array:
        return self.up @ self.down

    def scaled(self, outputs: Gains, inputs: Array | None = None) -> "Factors":
        return Factors(_by_inputs(self.down, inputs), _by_outputs(self.up, outputs))

    def rows(self, start: int, stop: int) -> "Factors":
        return Factors(self.down, self.up[start:stop])


class Hadamard(NamedTuple):
    """Two low-rank matrices multiplied element by element, as in a LoHa (Yeh et al. 2023)."""

    down: Array
    up: Array
    other_down: Array
    other_up: Array

    def dense(self) -> Array:
        product: Array = (self.up @ self.down) * (self.other_up @ self.other_down)
        return product

    def scaled(self, outputs: Gains, inputs: Array | None = None) -> "Hadamard":
        return self._replace(down=_by_inputs(self.down, inputs), up=_by_outputs(self.up, outputs))

    def rows(self, start: int, stop: int) -> "Hadamard":
        return self._replace(up=self.up[start:stop], other_up=self.other_up[start:stop])


class Kronecker(NamedTuple):
    """The rows from `start` to `stop` of `kron(left, right)`, as in a LoKr (Yeh et al. 2023)."""

    left: Array
    right: Array
    start: int
    stop: int
    # A DoRA's gains, which neither matrix can take up.
    output_gains: Array | None = None
    input_gains: Array | None = None

    def dense(self) -> Array:
        product = np.kron(self.left, self.right)[self.start : self.stop]
        outputs = 1.0 if self.output_gains is None else self.output_gains
        return _by_outputs(_by_inputs(product, self.input_gains), outputs)

    def scaled(self, outputs: Gains, inputs: Array | None = None) -> "Kronecker":
        term = self if inputs is None else self._replace(input_gains=inputs)
        if isinstance(outputs, np.ndarray):
            return term._replace(output_gains=outputs)
        return term._replace(left=_by_outputs(self.left, outputs))

    def rows(self, start: int, stop: int) -> "Kronecker":
        gains = None if self.output_gains is None else self.output_gains[start:stop]
        height, count = len(self.right), stop - start
        block, first = divmod(self.start + start, height)
        left = self.left[block : block - (first + count) // -height]
        return self._replace(left=left, start=first, stop=first + count, output_gains=gains)


class Dense(NamedTuple):
    """A whole difference of weights."""

    values: Array

    def dense(self) -> Array:
        return self.values

    def scaled(self, outputs: Gains, inputs: Array | None = None) -> "Dense":
        return Dense(_by_outputs(_by_inputs(self.values, inputs), outputs))

    def rows(self, start: int, stop: int) -> "Dense":
        return Dense(self.values[start:stop])


Term: TypeAlias = Factors | Hadamard | Kronecker | Dense


@dataclass(frozen=True, eq=False)
class Change:
    """A layer's new weight: W + sum(terms) + output_growth[:, None] * W + input_growth * W."""

    terms: tuple[Term, ...] = ()
    bias: Array | None = None  # added to the layer's own
    output_growth: Array | None = None
    input_growth: Array | None = None
    own_bias: Array | None = None  # the layer's, which doesn't grow with its outputs

    def scaled(self, scale: float) -> "Change":
        vectors = (self.bias, self.output_growth, self.input_growth)
        bias, outputs, inputs = (None if v is None else v * scale for v in vectors)
        terms = tuple(term.scaled(scale) for term in self.terms)
        return Change(terms, bias, outputs, inputs, self.own_bias)

    def swapped(self) -> "Change":
        """Return the change with the two halves of its outputs swapped. `own_bias` stays."""
        terms = tuple(
            term._replace(up=swap_halves(term.up))
            if isinstance(term, Factors)
            else Dense(swap_halves(term.dense()))
            for term in self.terms
        )
        vectors = (self.bias, self.output_growth)
        bias, outputs = (None if v is None else swap_halves(v) for v in vectors)
        return Change(terms, bias, outputs, self.input_growth, self.own_bias)

    def applied(self, attribute: str, values: Array) -> Array:
        """Return the layer's `weight` or `bias` with the change applied."""
        if attribute == "bias":
            return values if self.bias is None else values + self.bias
        total = weight = values.reshape(len(values), -1)
        for term in self.terms:
            total = total + term.dense()
        if self.output_growth is not None:
            total = total + _by_outputs(weight, self.output_growth)
        if self.input_growth is not None:
            total = total + _by_inputs(weight, self.input_growth)
        return total.reshape(values.shape)


class Form(NamedTuple):
    """A term as a file stores it, before alpha scales it."""

    term: Term
    rank: int | None  # what alpha is divided by, if the tensors show it
    shape: tuple[int, int]


class UnpairedError(Exception):
    """A layer's tensors are incomplete, or their shapes don't agree."""


def form_of(tensors: Tensors, max_rank: int | None = None) -> Form | None:
    """Take a term's tensors out of `tensors`, and return it, or None if there are none.

    `max_rank` keeps only the first rows of a plain LoRA, as the web UI does for a DyLoRA.
    """
    try:
        if "down" in tensors or "up" in tensors:
            return _lora(tensors, max_rank)
        if any(name.startswith("hada_") for name in tensors):
            first, second = (_pair(tensors, "hada", side) for side in "12")
            _require(_shape(first) == _shape(second))
            term = Hadamard(first.down, first.up, other_down=second.down, other_up=second.up)
            return Form(term, len(first.down), _shape(first))
        if any(name.startswith("lokr_") for name in tensors):
            return _lokr(tensors)
        if "diff" in tensors:
            values = _matrix(tensors.pop("diff"), least_axes=1)
            return Form(Dense(values), None, (len(values), values.shape[1]))
    except KeyError:
        raise UnpairedError from None
    return None


def fits(form: Form, shape: Sequence[int]) -> bool:
    """Return whether the term has the shape of this weight."""
    outputs, *inputs = shape
    if isinstance(form.term, Kronecker) and inputs[:1] and inputs[0] % form.term.left.shape[1]:
        return False
    return form.shape == (outputs, math.prod(inputs))


def combined(changes: Sequence[Change]) -> Change:
    """Return the sum of changes to one layer. Its rank is the sum of theirs."""
    if len(changes) == 1:
        return changes[0]
    every = [term for change in changes for term in change.terms]
    terms: list[Term] = [term for term in every if isinstance(term, Hadamard | Kronecker)]
    if factors := [term for term in every if isinstance(term, Factors)]:
        downs, ups = zip(*factors, strict=True)
        terms.append(Factors(np.vstack(downs), np.hstack(ups)))
    if (values := _sum([term.values for term in every if isinstance(term, Dense)])) is not None:
        terms.append(Dense(values))
    return Change(
        terms=tuple(terms),
        bias=_sum([change.bias for change in changes]),
        output_growth=_sum([change.output_growth for change in changes]),
        input_growth=_sum([change.input_growth for change in changes]),
        own_bias=next((c.own_bias for c in changes if c.own_bias is not None), None),
    )


def swap_halves(values: Array) -> Array:
    return np.roll(values, len(values) // 2, axis=0)


def magnitude_gains(weight: Array, term: Term, magnitudes: Array, on_inputs: bool) -> Array:
    """Return DoRA's gains (Liu et al. 2024): magnitude / |weight + term|, by output or input."""
    if isinstance(term, Factors) and not on_inputs:
        # |w + u @ down|^2 = |w|^2 + (2 w @ down.T + u @ down @ down.T) . u, with no dense term.
        rows, (down, up) = weight.reshape(len(weight), -1), term
        crossed = 2 * (rows @ down.T) + up @ (down @ down.T)
        squares = np.einsum("oi,oi->o", rows, rows) + np.einsum("or,or->o", crossed, up)
    else:
        total = (term.dense().reshape(weight.shape) + weight).reshape(*weight.shape[:2], -1)
        squares = np.einsum("oik,oik->i" if on_inputs else "oik,oik->o", total, total)
    lengths = np.sqrt(squares.clip(0))
    gains: Array = np.divide(magnitudes, lengths, out=np.ones_like(lengths), where=lengths > 0)
    return gains


def _sum(arrays: Sequence[Array | None]) -> Array | None:
    present = [array for array in arrays if array is not None]
    return sum(present[1:], present[0]) if present else None


def _by_outputs(matrix: Array, gains: Gains) -> Array:
    if isinstance(gains, np.ndarray):
        gains = gains[:, None]
    elif gains == 1:
        return matrix
    scaled: Array = matrix * gains
    return scaled


def _by_inputs(matrix: Array, gains: Array | None) -> Array:
    return matrix if gains is None else matrix * np.repeat(gains, matrix.shape[1] // len(gains))


def _lora(tensors: Tensors, max_rank: int | None) -> Form:
    down, up = _matrix(tensors.pop("down")), _matrix(tensors.pop("up"))
    if "mid" in tensors:
        down, max_rank = _folded(tensors.pop("mid"), down), None
    _require(up.shape[1] == len(down))
    factors = Factors(down[:max_rank], np.ascontiguousarray(up[:, :max_rank]))
    return Form(factors, len(down), _shape(factors))


def _lokr(tensors: Tensors) -> Form:
    sides, rank = [], None
    for side in "12":
        if f"lokr_w{side}" in tensors:
            sides.append(_matrix(tensors.pop(f"lokr_w{side}")))
        else:
            factors = _pair(tensors, "lokr", side)
            _require(math.prod(_shape(factors)) <= _MAX_ELEMENTS)
            sides.append(factors.dense())
            rank = len(factors.down)
    left, right = sides
    outputs = len(left) * len(right)
    return Form(Kronecker(left, right, 0, outputs), rank, (outputs, left.shape[1] * right.shape[1]))


def _pair(tensors: Tensors, kind: str, side: str) -> Factors:
    """Return LyCORIS' `a @ b`. With a Tucker core between them, it stores `a` transposed."""
    up, down = (_matrix(tensors.pop(f"{kind}_w{side}_{end}")) for end in "ab")
    if (core := tensors.pop(f"{kind}_t{side}", None)) is not None:
        down, up = _folded(core, down), np.ascontiguousarray(up.T)
    _require(up.shape[1] == len(down))
    return Factors(down, up)


def _folded(core: Array, down: Array) -> Array:
    """Return one convolution that does the work of a 1 x 1 `down` and then of `core`."""
    _require(core.ndim >= 2 and core.size > 0 and core.shape[1] == len(down))
    _require(core.size // len(down) * down.shape[1] <= _MAX_ELEMENTS)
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
