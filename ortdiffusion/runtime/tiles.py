"""Running an image-to-image function on overlapping tiles, all of one shape."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise, product, starmap
from typing import NamedTuple

import numpy as np

from ortdiffusion.arrays import Array


class Tile(NamedTuple):
    """A rectangle of an image, in units such as latents."""

    rows: range
    columns: range

    def slices(self, scale: int) -> tuple[slice, slice]:
        """Return the tile's place in a map that has `scale` values along each unit's side."""
        return _scaled(self.rows, scale), _scaled(self.columns, scale)

    def within(self, outer: "Tile") -> "Tile":
        """Return the tile's place, counted from the corner of one around it."""
        pairs = zip(self, outer, strict=True)
        return Tile(*(range(own.start - rim.start, own.stop - rim.start) for own, rim in pairs))


def in_tiles(
    function: Callable[[Array], Array], values: Array, tile: int, scale_in: int, scale_out: int
) -> Array:
    """Blend the tiles' results. `tile` is in latents, of `scale_in` inputs, `scale_out` outputs."""
    height, width = (side // scale_in for side in values.shape[2:])
    total: Array | None = None
    for (rows, row_weights), (columns, column_weights) in product(
        _faded_spans(height, tile, scale_out), _faded_spans(width, tile, scale_out)
    ):
        piece = function(values[..., _scaled(rows, scale_in), _scaled(columns, scale_in)])
        if total is None:
            total = np.zeros((*piece.shape[:2], height * scale_out, width * scale_out), np.float32)
        weights = np.outer(row_weights, column_weights)
        total[..., _scaled(rows, scale_out), _scaled(columns, scale_out)] += piece * weights
    assert total is not None
    return total


def with_margins(height: int, width: int, tile: int, margin: int) -> list[tuple[Tile, Tile]]:
    """Return equal tiles, each with the part to keep of it.

    The kept parts cover the image once, and lie at least `margin` from any rim inside the image.
    """
    rows, columns = (_equal_spans(side, tile, 2 * margin) for side in (height, width))
    tiles = starmap(Tile, product(rows, columns))
    kept = starmap(Tile, product(_without_overlap(rows), _without_overlap(columns)))
    return list(zip(tiles, kept, strict=True))


def _without_overlap(spans: list[range]) -> Iterator[range]:
    middles = ((one.stop + other.start) // 2 for one, other in pairwise(spans))
    return starmap(range, pairwise([0, *middles, spans[-1].stop]))


def _equal_spans(length: int, tile: int, overlap: int) -> list[range]:
    count = max(1, math.ceil((length - overlap) / (tile - overlap)))
    size = math.ceil((length + (count - 1) * overlap) / count)
    starts = np.linspace(0, length - size, count).round().astype(int).tolist()
    return [range(start, start + size) for start in starts]


def _faded_spans(length: int, tile: int, scale: int) -> list[tuple[range, Array]]:
    """Return equal tiles along one side, with weights that add up to one where they overlap."""
    overlap = tile // 4
    spans = _equal_spans(length, tile, overlap)
    size = len(spans[0])
    # A tile's rim is wrong, as it saw padding there, so its weight fades in slowly at first.
    from_rim = np.minimum(np.arange(size * scale), np.arange(size * scale)[::-1]) + 0.5
    fade = np.sin(np.minimum(from_rim / (overlap * scale), 1) * np.pi / 2) ** 2
    sums = np.zeros(length * scale)
    for span in spans:
        sums[_scaled(span, scale)] += fade
    return [(span, (fade / sums[_scaled(span, scale)]).astype(np.float32)) for span in spans]


def _scaled(span: range, scale: int) -> slice:
    return slice(span.start * scale, span.stop * scale)
