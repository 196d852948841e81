"""The three transforms of Winograd's F(4 x 4, 3 x 3), at the points 0, 1, -1, 2, -2 and infinity.

Its 36 terms magnify rounding errors too much for anything but fp32. They don't fit in registers,
so each transform goes along the rows into `scratch`, and from there along the columns.
"""

from ortdiffusion.runtime.kernels.language import Address, kernel, pieces, read_int
from ortdiffusion.runtime.kernels.modes import LANES, PANEL, PANEL_BYTES, VECTOR_BYTES, Mode
from ortdiffusion.runtime.kernels.products import TABLE_BYTES
from ortdiffusion.runtime.kernels.tiles import Tile, load_tile, stacked, store_tile, zeros
from ortdiffusion.runtime.kernels.vectors import load_words

SCRATCH_BYTES = 36 * PANEL_BYTES
_ROW_BYTES = 6 * PANEL_BYTES  # in the scratch


@kernel
def _at(address: Address) -> Tile:
    return load_tile(zeros(1, 1), address, 0)


@kernel
def _pixel_terms(a: Tile, b: Tile, c: Tile, d: Tile, e: Tile, f: Tile) -> Tile:
    even, odd, far_even, far_odd = e - 4 * c, d - 4 * b, e - c, d - b
    first, last = 4 * a + (e - 5 * c), 4 * b + (f - 5 * d)
    return stacked(
        first, even + odd, even - odd, far_even + 2 * far_odd, far_even - 2 * far_odd, last
    )


@kernel
def transform_pixels(
    table: Address, channels: int, to: Address, stride: int, scratch: Address
) -> None:
    """Write a square's row for each term."""
    for panel in range(pieces(channels, PANEL)):
        start, vectors = panel * PANEL_BYTES, pieces(min(channels - panel * PANEL, PANEL), LANES)
        for row in range(6):
            own = table + 6 * row * TABLE_BYTES
            a, b, c = read_int(own), read_int(own + TABLE_BYTES), read_int(own + 2 * TABLE_BYTES)
            own += 3 * TABLE_BYTES
            d, e, f = read_int(own), read_int(own + TABLE_BYTES), read_int(own + 2 * TABLE_BYTES)
            for at in range(start, start + vectors * VECTOR_BYTES, VECTOR_BYTES):
                terms = _pixel_terms(
                    _at(a + at), _at(b + at), _at(c + at), _at(d + at), _at(e + at), _at(f + at)
                )
                store_tile(scratch + row * _ROW_BYTES + at - start, PANEL_BYTES, terms)
        for column in range(6):
            for at in range(0, vectors * VECTOR_BYTES, VECTOR_BYTES):
                x = scratch + column * PANEL_BYTES + at
                y = x + 3 * _ROW_BYTES
                terms = _pixel_terms(
                    _at(x),
                    _at(x + _ROW_BYTES),
                    _at(x + 2 * _ROW_BYTES),
                    _at(y),
                    _at(y + _ROW_BYTES),
                    _at(y + 2 * _ROW_BYTES),
                )
                store_tile(to + column * stride + start + at, 6 * stride, terms)


@kernel
def _weight_terms(taps: Address, tap_bytes: int) -> Tile:
    a, b, c = _at(taps), _at(taps + tap_bytes), _at(taps + 2 * tap_bytes)
    near, far = (a + c) * (-1 / 6), a * (1 / 24) + c * (1 / 6)
    return stacked(
        a * (1 / 4),
        near - b * (1 / 6),
        near + b * (1 / 6),
        far + b * (1 / 12),
        far - b * (1 / 12),
        c,
    )


@kernel
def transform_weights(
    mode: Mode, strip: Address, tap_bytes: int, to: Address, stride: int, scratch: Address
) -> None:
    """Write a strip's weights for each term. A vector of bf16 words gives two of floats."""
    size, rows = mode.depth * VECTOR_BYTES, scratch + 3 * _ROW_BYTES
    for at in range(0, tap_bytes, VECTOR_BYTES):
        for tap in range(9):
            weights = load_words(mode, strip + at + tap * tap_bytes)
            store_tile(scratch + tap * size, VECTOR_BYTES, weights)
        for half in range(0, size, VECTOR_BYTES):
            for row in range(3):
                terms = _weight_terms(scratch + 3 * row * size + half, size)
                store_tile(rows + row * _ROW_BYTES + half, PANEL_BYTES, terms)
        for column in range(6):
            for half in range(0, size, VECTOR_BYTES):
                terms = _weight_terms(rows + column * PANEL_BYTES + half, _ROW_BYTES)
                store_tile(to + column * stride + mode.depth * at + half, 6 * stride, terms)


@kernel
def _sums(terms: Address, stride: int) -> Tile:
    b, c = _at(terms + stride), _at(terms + 2 * stride)
    d, e = _at(terms + 3 * stride), _at(terms + 4 * stride)
    even, odd, far_even, far_odd = b + c, b - c, d + e, d - e
    first, last = _at(terms) + even + far_even, _at(terms + 5 * stride) + odd + 8 * far_odd
    return stacked(first, odd + 2 * far_odd, even + 4 * far_even, last)


@kernel
def transform_sums(
    terms: Address, stride: int, outputs: int, to: Address, line_bytes: int, scratch: Address
) -> None:
    """Turn up to a panel of a square's terms into the sums of its four lines of pixels."""
    size = 4 * min(outputs, PANEL)
    for row in range(6):
        for at in range(0, size, VECTOR_BYTES):
            sums = _sums(terms + 6 * row * stride + at, stride)
            store_tile(scratch + row * _ROW_BYTES + at, PANEL_BYTES, sums)
    for column in range(0, 4 * PANEL_BYTES, PANEL_BYTES):
        for at in range(column, column + size, VECTOR_BYTES):
            store_tile(to + at, line_bytes, _sums(scratch + at, _ROW_BYTES))
