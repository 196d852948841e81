"""The layouts in which an export stores weights, each beside its inverse.

A weight in torch's layout is [outputs, inputs, kernel...]. The inverses return that, in float32.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ortdiffusion.arrays import Array

if TYPE_CHECKING:
    from ortdiffusion.onnxgraph.builder import Weight

StoredPieces: TypeAlias = Mapping[str, "Weight"]  # in the order in which they were written

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
HALVES = (".values", ".gate")  # the suffixes of a GEGLU's two halves
TAPS = {(row, column): f".{row}{column}" for row in range(3) for column in range(3)}
# A parameter's name, and the suffix of one of its pieces.
PIECE = re.compile(r"(.+\.(?:weight|bias))(\.values|\.gate|\.\d+)?")
# The vectors that a rounded layer keeps beside its weight, and each one's power in that weight.
_OUTPUT_FACTORS = ("weight_steps{half}", "weight.scale", "output_steps", "output_ranges")
_INPUT_FACTORS = {"balance": 1, "weight.balance": 1, "input_steps": -1}


def restored(stored: StoredPieces, name: str, shape: Sequence[int], bits: int) -> Array:
    """Return a layer's weight or bias from its pieces, changed only by their rounding.

    `bits` is that of a weight in blocks, which its shape doesn't tell.
    """
    layer, _, attribute = name.rpartition(".")
    halves = HALVES if name + HALVES[0] in stored else ("",)
    if attribute == "bias":
        return np.concatenate([_floats(stored, name + half).ravel() for half in halves])
    if name + TAPS[0, 0] in stored:
        return _from_taps(stored, name).reshape(shape)
    if f"{name}.0" in stored:
        return _from_rotated(stored, name, shape[1]).reshape(shape)
    pieces = [_with_factors(stored, layer, half, shape[1], bits) for half in halves]
    return (np.concatenate(pieces) if pieces[1:] else pieces[0]).reshape(shape)


def to_tap(weight: Array, row: int, column: int) -> Array:
    """Return one tap of an upsampler's 3 x 3 kernel, as [inputs, outputs]."""
    return weight[..., row, column].T


def _from_taps(stored: StoredPieces, name: str) -> Array:
    return np.stack([_floats(stored, name + suffix).T for suffix in TAPS.values()], axis=-1)


def to_blocks(levels: Array, bits: int) -> Array:
    """Pack uint8 levels, [outputs, blocks, block], as MatMulNBits takes them."""
    return levels[..., 0::2] | levels[..., 1::2] << 4 if bits == 4 else levels


def _from_blocks(stored: StoredPieces, name: str, inputs: int, bits: int) -> Array:
    levels, middle = stored[name].load(), 1 << (bits - 1)
    if bits == 4:
        levels = np.stack([levels & 15, levels >> 4], axis=-1).reshape(*levels.shape[:2], -1)
    blocks = (levels.astype(np.float32) - middle) * _floats(stored, f"{name}.scales")[..., None]
    return np.reshape(blocks, (len(blocks), -1))[:, :inputs]


@functools.cache
def hadamard() -> Array:
    """Return the rotation that each group of channels gets before rounding. It undoes itself."""
    signs = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 7)
    matrix: Array = signs / np.sqrt(len(signs))
    return matrix


def to_rotated(levels: Array, steps: Array, outputs_at_once: int) -> dict[str, Array]:
    """Cut a rotated int8 weight into [inputs, some outputs] pieces, by their names' suffixes."""
    pieces: dict[str, Array] = {}
    for at in range(0, len(levels), outputs_at_once):
        rows = slice(at, at + outputs_at_once)
        pieces |= {f".{at}": levels[rows].T, f".{at}.scales": steps[rows]}
    return pieces


def _from_rotated(stored: StoredPieces, name: str, inputs: int) -> Array:
    pieces, at = [], 0
    while f"{name}.{at}" in stored:
        pieces.append(_floats(stored, f"{name}.{at}") * _floats(stored, f"{name}.{at}.scales"))
        at += pieces[-1].shape[1] or 1  # an empty piece, in a damaged graph, mustn't loop
    rotation = hadamard().astype(np.float32)
    groups = np.hstack(pieces).reshape(-1, len(rotation), at)
    columns = (rotation @ groups).reshape(-1, at)[:inputs]
    # Layers that read one value share the balance of the first of them.
    names = list(stored)
    earlier = reversed(names[: names.index(f"{name}.0")])
    balance = next((other for other in earlier if other.endswith(".balance")), f"{name}.balance")
    weight: Array = columns.T * _floats(stored, balance)
    return weight


def _with_factors(stored: StoredPieces, layer: str, half: str, inputs: int, bits: int) -> Array:
    """Return a weight that is stored in one piece, times the factors that were taken out of it."""
    name = f"{layer}.weight{half}"
    if f"{name}.scales" in stored:
        weight = _from_blocks(stored, name, inputs, bits)
    elif (weight := _floats(stored, name)).ndim == 2:  # as MatMul takes it
        weight = weight.T
    elif weight.shape[1] != inputs:
        weight = weight.transpose(TO_CHANNELS_FIRST)
    trailing = [1] * (weight.ndim - 2)
    for label in _OUTPUT_FACTORS:
        if (factor := f"{layer}.{label.format(half=half)}") in stored:
            weight *= _floats(stored, factor).reshape(-1, 1, *trailing)
    for label, power in _INPUT_FACTORS.items():
        if (factor := f"{layer}.{label}") in stored:
            weight *= _floats(stored, factor).reshape(-1, *trailing) ** power
    return weight


def _floats(stored: StoredPieces, name: str) -> Array:
    return np.require(stored[name].load(), np.float32, "W")
