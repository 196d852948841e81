"""The three transforms of Winograd's F(2 x 2, 3 x 3): of pixels, weights and sums.

Each applies one formula along the rows, and again along the columns, which gives 16 *terms*. The
method's halves are left to the sums, so that integer weights stay whole.
"""

from ortdiffusion.runtime.kernels.language import Address, kernel, read_float, read_int
from ortdiffusion.runtime.kernels.modes import (
    BFLOAT16,
    INT16_LEVELS,
    PANEL_BYTES,
    VECTOR_BYTES,
    Mode,
)
from ortdiffusion.runtime.kernels.norms import LOW_AT, STEP_AT, TINY
from ortdiffusion.runtime.kernels.products import TABLE_BYTES
from ortdiffusion.runtime.kernels.tiles import Tile, load_tile, stacked, store_tile, zeros
from ortdiffusion.runtime.kernels.vectors import (
    load_activations,
    load_words,
    store_activations,
    to_words,
)


@kernel
def _step(entry: Address) -> Tile:
    return zeros(1, 1) + read_float(read_int(entry) + STEP_AT)


@kernel
def _steps_along(table: Address) -> Tile:
    a, b = _step(table), _step(table + TABLE_BYTES)
    c, d = _step(table + 2 * TABLE_BYTES), _step(table + 3 * TABLE_BYTES)
    return stacked(a + c, b + c, b + c, b + d)


@kernel
def _choose_steps(table: Address, to: Address, stride: int, per_steps: Address) -> None:
    """Give each term the int16 step at which the sum of its four pixels' ranges just fits."""
    a, b = _steps_along(table), _steps_along(table + 4 * TABLE_BYTES)
    c, d = _steps_along(table + 8 * TABLE_BYTES), _steps_along(table + 12 * TABLE_BYTES)
    steps = stacked(a + c, b + c, b + c, b + d) * (255 / INT16_LEVELS) + TINY
    store_tile(to - VECTOR_BYTES, stride, steps)
    store_tile(per_steps, VECTOR_BYTES, 1 / steps)


@kernel
def _pixel(mode: Mode, entry: Address, channel: int) -> Tile:
    row = read_int(entry)
    x = load_activations(mode, row + channel * mode.activation_bytes)
    return x * read_float(row + STEP_AT) + read_float(row + LOW_AT) if mode.is_int8 else x


@kernel
def _pixels_along(mode: Mode, table: Address, channel: int) -> Tile:
    a, b = _pixel(mode, table, channel), _pixel(mode, table + TABLE_BYTES, channel)
    c = _pixel(mode, table + 2 * TABLE_BYTES, channel)
    d = _pixel(mode, table + 3 * TABLE_BYTES, channel)
    return stacked(a - c, b + c, c - b, b - d)


@kernel
def _store_terms(
    mode: Mode, given: Mode, to: Address, stride: int, per_steps: Address, terms: Tile
) -> None:
    if mode.is_int8:
        terms *= load_tile(terms, per_steps, VECTOR_BYTES)
    if given.format == BFLOAT16:  # whose rows are loaded as words
        store_tile(to, stride, to_words(mode, terms))
    else:
        store_activations(mode.of_terms, to, stride, terms)


@kernel
def transform_pixels(
    mode: Mode,
    given: Mode,
    table: Address,
    channels: int,
    to: Address,
    stride: int,
    scratch: Address,
) -> None:
    """Write a square's row for each term, from rows in the `given` format.

    In int16, the vector before each row is its header.
    """
    if mode.is_int8:
        _choose_steps(table, to, stride, scratch)
    for channel in range(0, channels, given.loaded_channels):
        own, steps = to + channel * mode.of_terms.activation_bytes, 4 * VECTOR_BYTES
        b = _pixels_along(given, table + 4 * TABLE_BYTES, channel)
        c = _pixels_along(given, table + 8 * TABLE_BYTES, channel)
        _store_terms(mode, given, own + 4 * stride, stride, scratch + steps, b + c)
        _store_terms(mode, given, own + 8 * stride, stride, scratch + 2 * steps, c - b)
        _store_terms(mode, given, own, stride, scratch, _pixels_along(given, table, channel) - c)
        d = _pixels_along(given, table + 12 * TABLE_BYTES, channel)
        _store_terms(mode, given, own + 12 * stride, stride, scratch + 3 * steps, b - d)


@kernel
def _weights_along(mode: Mode, taps: Address, tap_bytes: int) -> Tile:
    a, c = load_words(mode, taps), load_words(mode, taps + 2 * tap_bytes)
    middle, ends = load_words(mode, taps + tap_bytes), a + c
    return stacked(a, ends + middle, ends - middle, c)


@kernel
def transform_weights(mode: Mode, strip: Address, tap_bytes: int, to: Address, stride: int) -> None:
    """Write a strip's weights for each term."""
    for at in range(0, tap_bytes, VECTOR_BYTES):
        own = to + at * (mode.depth // mode.of_terms.depth)
        a = _weights_along(mode, strip + at, tap_bytes)
        c = _weights_along(mode, strip + at + 6 * tap_bytes, tap_bytes)
        store_tile(own, stride, to_words(mode, a))
        store_tile(own + 12 * stride, stride, to_words(mode, c))
        ends, middle = a + c, _weights_along(mode, strip + at + 3 * tap_bytes, tap_bytes)
        store_tile(own + 4 * stride, stride, to_words(mode, ends + middle))
        store_tile(own + 8 * stride, stride, to_words(mode, ends - middle))


@kernel
def _sums_along(terms: Address, stride: int) -> Tile:
    like = zeros(1, 1)
    b, c = load_tile(like, terms + stride, 0), load_tile(like, terms + 2 * stride, 0)
    a, d = load_tile(like, terms, 0), load_tile(like, terms + 3 * stride, 0)
    return stacked((b + c) * 0.5 + a, (b - c) * 0.5 - d)


@kernel
def transform_sums(terms: Address, stride: int, upper: Address, lower: Address) -> None:
    """Turn a panel of a square's terms into the sums of its upper two pixels, and its lower."""
    for at in range(0, PANEL_BYTES, VECTOR_BYTES):
        own = terms + at
        b, c = _sums_along(own + 4 * stride, stride), _sums_along(own + 8 * stride, stride)
        store_tile(upper + at, PANEL_BYTES, (b + c) * 0.5 + _sums_along(own, stride))
        store_tile(lower + at, PANEL_BYTES, (b - c) * 0.5 - _sums_along(own + 12 * stride, stride))
