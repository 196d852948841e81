"""The layouts in which an export stores weights, each beside its inverse.

A weight in torch's layout is [outputs, inputs, kernel...]. The inverses return that, in float32.
"""

import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ortdiffusion.arrays import Array
from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.manifest import GRAPH_FILE, LAYERS_FILE, Manifest
from ortdiffusion.onnxgraph import reading

if TYPE_CHECKING:
    from ortdiffusion.onnxgraph.builder import Weight


StoredPieces: TypeAlias = Mapping[str, "Weight"]  # in the order in which they were written

TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)
STRIP = 16  # outputs, which lie together in a packed weight
_PIECE_OUTPUTS = 256  # of a rotated weight
FROM_PACKED = (0, 3, 2, 4, 1)  # to the order of torch's layout
HALVES = (".values", ".gate")  # the suffixes of a GEGLU's two halves
ROTATED_BALANCE = ".rotated_balance"  # the suffix that tells a weight in blocks which is rotated
TAPS = {(row, column): f".{row}{column}" for row in range(3) for column in range(3)}
# A parameter's name, and the suffix of one of its pieces.
_PIECE = re.compile(r"(.+\.(?:weight|bias))(\.values|\.gate|\.\d+)?")
# The vectors that a rounded layer keeps beside its weight, and each one's power in that weight.
_OUTPUT_FACTORS = ("weight_steps{half}", "weight.scale", "output_steps", "output_ranges")
_INPUT_FACTORS = {
    "balance": 1,
    "weight.balance": 1,
    f"weight{ROTATED_BALANCE}": 1,
    "input_steps": -1,
}


class StoredWeights:
    """One part's parameters, read back under torch's names. A DoRA needs their rows' lengths."""

    def __init__(self, folder: Path, manifest: Manifest, part: str) -> None:
        self._folder = folder / part
        self._bits = 4 if manifest.parts[part].precision == "int4" else 8
        files = [folder / name for name in manifest.files if name.startswith(f"{part}/")]
        graphs = [path for path in files if path.suffix == ".onnx"]
        # A packed export may have only stages.
        self._graphs = [path for path in graphs if path.name == GRAPH_FILE] or graphs

    def layer_shapes(self) -> dict[str, list[int]]:
        """Return the shape of each layer's weight, in the order of the network's modules."""
        return self._layers

    def shapes(self) -> dict[str, list[int]]:
        """Return the shape of each weight and bias that the graphs hold."""
        shapes = {}
        for name, piece in self._pieces.items():
            if match := _PIECE.fullmatch(name):
                layer, _, attribute = match[1].rpartition(".")
                shape = self._layers.get(layer) or [n for n in piece.shape if n != 1] or [1]
                shapes[match[1]] = shape[:1] if attribute == "bias" else shape
        return shapes

    def read(self, name: str) -> Array:
        """Return a layer's weight or bias, in float32 and in torch's layout."""
        layer = name.rpartition(".")[0]
        shape, pieces = self._layers[layer], self._pieces
        try:
            return restored(pieces, name, shape, self._bits)
        except (LookupError, OSError, ValueError, OverflowError) as error:
            raise ModelError(
                f"A DoRA needs the weights of {layer}, and those in {self._folder} can't be read: "
                f"{first_line(error)}. Export the model again, or merge the DoRA in with "
                "`ortdiffusion export --lora`."
            ) from error

    @functools.cached_property
    def _layers(self) -> dict[str, list[int]]:
        try:
            return dict(json.loads((self._folder / LAYERS_FILE).read_bytes()))
        except (OSError, ValueError) as error:
            raise ModelError(
                f"{self._folder.parent.name} doesn't list its layers, as a LoRA needs: "
                f"{first_line(error)}. Export the model with ortdiffusion."
            ) from error

    @functools.cached_property
    def _pieces(self) -> StoredPieces:
        pieces = {}
        for path in self._graphs:
            with reading(path) as file:
                pieces.update(file.weights())
        return pieces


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
    if f"{name}.0" in stored or (f"{name}.steps" in stored and f"{name}.scales" not in stored):
        return _from_rotated(stored, name, *shape[:2]).reshape(shape)
    sides = (shape[0] // len(halves), shape[1])
    pieces = [_with_factors(stored, layer, half, sides, bits) for half in halves]
    return (np.concatenate(pieces) if pieces[1:] else pieces[0]).reshape(shape)


def to_tap(weight: Array, row: int, column: int) -> Array:
    """Return one tap of an upsampler's 3 x 3 kernel, as [inputs, outputs]."""
    return weight[..., row, column].T


def _from_taps(stored: StoredPieces, name: str) -> Array:
    return np.stack([_floats(stored, name + suffix).T for suffix in TAPS.values()], axis=-1)


def packed_shape(shape: Sequence[int], itemsize: int) -> tuple[int, int, int, int, int]:
    """Return [strips of outputs, taps, steps, outputs of a strip, inputs of a step]."""
    (outputs, inputs, *kernel), depth = shape, 4 // itemsize
    return -(-outputs // STRIP), math.prod(kernel), -(-inputs // depth), STRIP, depth


def to_packed(weight: Array) -> Array:
    """Return a weight as the CPU kernels read it. Zeros fill the last strip and step."""
    strips, taps, steps, _, depth = packed_shape(weight.shape, weight.itemsize)
    outputs, inputs = weight.shape[:2]
    padded = np.zeros((strips * STRIP, steps * depth, taps), weight.dtype)
    padded[:outputs, :inputs] = weight.reshape(outputs, inputs, taps)
    return padded.reshape(strips, STRIP, steps, depth, taps).transpose(0, 4, 2, 1, 3)


def _from_packed(packed: Array, outputs: int, inputs: int) -> Array:
    """Return [outputs, inputs, taps] in float32. Whole words are moved, which is much faster."""
    strips, taps = packed.shape[:2]
    words = np.ascontiguousarray(packed.view(np.uint32).transpose(0, 3, 1, 2, 4))
    rows = words.view(packed.dtype).reshape(strips * STRIP, taps, -1)[:outputs, :, :inputs]
    return rows.astype(np.float32).transpose(0, 2, 1)


def to_blocks(levels: Array, bits: int) -> Array:
    """Pack uint8 levels, [outputs, blocks, block], as MatMulNBits takes them."""
    return levels[..., 0::2] | levels[..., 1::2] << 4 if bits == 4 else levels


def _from_blocks(stored: StoredPieces, name: str, inputs: int, bits: int) -> Array:
    levels, middle = stored[name].load(), 1 << (bits - 1)
    if bits == 4:
        levels = np.stack([levels & 15, levels >> 4], axis=-1).reshape(*levels.shape[:2], -1)
    blocks = (levels.astype(np.float32) - middle) * _floats(stored, f"{name}.scales")[..., None]
    rows = np.reshape(blocks, (len(blocks), -1))
    return (_unrotated(rows) if name + ROTATED_BALANCE in stored else rows)[:, :inputs]


@functools.cache
def hadamard() -> Array:
    """Return the rotation that each group of channels gets before rounding. It undoes itself."""
    signs = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 7)
    matrix: Array = signs / np.sqrt(len(signs))
    return matrix


def pieces_shape(outputs: int, inputs: int) -> tuple[int, int, int]:
    """Return [pieces, inputs, outputs of a piece]."""
    width = min(outputs + -outputs % STRIP, _PIECE_OUTPUTS)
    return -(-outputs // width), inputs, width


def to_pieces(weight: Array) -> Array:
    """Return a weight in pieces of its outputs. Zeros fill the last."""
    count, inputs, width = pieces_shape(*weight.shape)
    padded = np.pad(weight, [(0, count * width - len(weight)), (0, 0)])
    return padded.reshape(count, width, inputs).transpose(0, 2, 1)


def _rotated_pieces(stored: StoredPieces, name: str) -> list[Array]:
    """Return each piece's [inputs, some outputs]. An older export has a tensor for each."""
    if name in stored:
        return list(_floats(stored, name) * _floats(stored, f"{name}.steps")[:, None])
    pieces, at = [], 0
    while f"{name}.{at}" in stored:
        pieces.append(_floats(stored, f"{name}.{at}") * _floats(stored, f"{name}.{at}.scales"))
        at += pieces[-1].shape[1] or 1  # an empty piece, in a damaged graph, mustn't loop
    return pieces


def _unrotated(rows: Array) -> Array:
    rotation = hadamard().astype(np.float32)
    return np.reshape(rows.reshape(-1, len(rotation)) @ rotation, rows.shape)


def _from_rotated(stored: StoredPieces, name: str, outputs: int, inputs: int) -> Array:
    rows = _unrotated(np.hstack(_rotated_pieces(stored, name)).T[:outputs])[:, :inputs]
    # Layers that read one value share the balance of the first of them.
    names = list(stored)
    earlier = reversed(names[: names.index(name if name in stored else f"{name}.0")])
    balance = next((other for other in earlier if other.endswith(".balance")), f"{name}.balance")
    weight: Array = rows * _floats(stored, balance)
    return weight


def _with_factors(
    stored: StoredPieces, layer: str, half: str, sides: tuple[int, int], bits: int
) -> Array:
    """Return a weight that is stored in one piece, times the factors that were taken out of it."""
    name, (outputs, inputs) = f"{layer}.weight{half}", sides
    if f"{name}.scales" in stored:
        weight = _from_blocks(stored, name, inputs, bits)
    elif len(stored[name].shape) == len(FROM_PACKED):
        weight = _from_packed(stored[name].load(), outputs, inputs)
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
