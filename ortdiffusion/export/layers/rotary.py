"""Rotary position embeddings (Su et al. 2021), in real numbers."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from ortdiffusion.arrays import Array
from ortdiffusion.export.layers import Layers, Rotate
from ortdiffusion.onnxgraph.builder import CONTRIB_DOMAIN, FLOAT


def signed(frequencies: Array, interleaved: bool) -> Array:
    """Return each channel's frequency. The first of a pair takes its partner's sine negated."""
    return np.stack([-frequencies, frequencies], axis=int(interleaved)).ravel()


def axis_frequencies(widths: Sequence[int], theta: float) -> list[Array]:
    """Return each channel's frequency for each axis, in pairs. Other axes' channels get 0."""
    own = [signed(theta ** -(np.arange(0, width, 2) / width), True) for width in widths]
    return [
        np.concatenate([values * (other == axis) for other, values in enumerate(own)])
        for axis in range(len(own))
    ]


def angles_at(layers: Layers, ids: str, frequencies: Sequence[Array]) -> str:
    """Return the angles for positions given as [batch, tokens, axes]."""
    # Not a MatMul, which a card may round to 10 bits.
    axes = zip(layers.chunks(ids, [1] * len(frequencies)), frequencies, strict=True)
    return reduce(partial(layers.op, "Add"), (layers.op("Mul", x, own) for x, own in axes))


def grid_angles(
    layers: Layers, sides: str, frequencies: tuple[Array, Array], origin: str | None = None
) -> str:
    """Return [1, tokens, width] for a grid's tokens, row by row, counted from `origin`."""
    op = layers.op
    places = list(map(layers.count_to, layers.chunks(sides, [1, 1])))
    if origin is not None:
        places = [
            op("Sub", *pair) for pair in zip(places, layers.chunks(origin, [1, 1]), strict=True)
        ]
    rows, columns = (
        op("Mul", op("Unsqueeze", op("Cast", place, to=FLOAT), axes), own)
        for place, axes, own in zip(places, ([1, 2], [1]), frequencies, strict=True)
    )
    return op("Reshape", op("Add", rows, columns), [1, -1, len(frequencies[0])])


class Rotation:
    """A rotation by `angles`: positions times `signed` frequencies, [batch or 1, tokens, width]."""

    def __init__(self, layers: Layers, angles: str, width: int, interleaved: bool) -> None:
        self._op, self.interleaved = layers.op, interleaved
        for_all_heads = layers.op("Unsqueeze", angles, [2])
        self.cos, self.sin = layers.op("Cos", for_all_heads), layers.op("Sin", for_all_heads)
        channels = np.arange(width)
        self._partners = channels ^ 1 if interleaved else np.roll(channels, width // 2)

    def __call__(self, x: str) -> str:
        """Rotate [batch, tokens, heads, width]."""
        op = self._op
        partners = op("Gather", x, self._partners, axis=3)
        return op("Add", op("Mul", x, self.cos), op("Mul", partners, self.sin))


def pair_rotation(layers: Layers, angles: str, width: int) -> Rotate:
    """Return the fastest rotation of interleaved pairs that the graph's provider has."""
    if not layers.has_fused_rotation:
        return Rotation(layers, angles, width, interleaved=True)
    # One node does it all, since the CPU gathers very slowly.
    op, shape = layers.op, layers.graph.shape
    table = op("Slice", op("Reshape", angles, [-1, width]), [1], [width], [1], [2])
    cos, sin = op("Cos", table), op("Sin", table)
    rows = op("Reshape", layers.count_to(shape(table, 0, 1)), shape(angles, 0, 2))

    def rotate(x: str) -> str:
        tokens = op("Reshape", x, [0, 0, -1])
        places = op("Expand", rows, shape(x, 0, 2))
        y = op("RotaryEmbedding", tokens, places, cos, sin, domain=CONTRIB_DOMAIN, interleaved=1)
        return op("Reshape", y, shape(x))

    return rotate
