"""A layer's input: its norm, modulation, SiLU, rotation and rounding, in one pass over memory.

In int8 each pixel gets its own range, so nothing clips and no pixel depends on another.
"""

import math

from ortdiffusion.runtime.kernels.language import (
    Address,
    address_of,
    kernel,
    prefetch,
    read_float,
    record,
    record_at,
    round_up,
    sqrt,
    write_float,
)
from ortdiffusion.runtime.kernels.modes import (
    LONGEST_ACTIVATIONS,
    PANEL,
    PANEL_BYTES,
    ROTATED,
    ROUNDING_LENGTH,
    VECTOR_BYTES,
    Mode,
)
from ortdiffusion.runtime.kernels.tiles import (
    Tile,
    column_maxima,
    hadamard,
    lane_maximum,
    lane_minimum,
    lane_sum,
    load_panel,
    maximum,
    minimum,
    run_sums,
    stacked,
    store,
    store_tile,
    zeros,
)
from ortdiffusion.runtime.kernels.vectors import exp2, store_activations

LOG2_E = math.log2(math.e)
TINY = 1e-30  # the least divisor
# Before each row lies a header. In int8 it has the step, and the value of level 0.
HEADER_BYTES, STEP_AT, LOW_AT = 16, -8, -4
_AHEAD_BYTES = 8192
MOMENT_PIXELS = 128  # in a slot of the moments that a norm measures itself


@record
class Map:
    """One of the maps that are joined along their channels, with its moments.

    Moments are [images, slots, 1 + 2 * channels]. A slot has its number of pixels, each channel's
    mean over them, and each one's sum of squared deviations.
    """

    address: Address
    channels: int
    moments: Address
    slots: int
    pixels: int  # of an image


@record
class Operand:
    """What each of a map's values is multiplied by, or has added. Each axis may be broadcast."""

    address: Address
    image_bytes: int  # 0 if all images share it
    pixel_bytes: int  # likewise
    has_channels: int


@record
class Source:
    """A layer's input, and the rows that it is rounded to: one for each pixel."""

    first: Map
    second: Map
    third: Map
    fourth: Map
    fifth: Map
    maps: int  # how many of them are given
    images: int
    pixels: int  # of an image
    channels: int
    task_pixels: int
    is_layer_norm: int
    is_rms: int  # a layer norm that leaves the mean
    groups: int
    epsilon: float
    gains: Address
    shifts: Address
    affine: Address  # of a group norm: for each image, every channel's factor and then its term
    factor: Operand  # which modulate the norm's result
    term: Operand
    has_silu: int
    balance: Address
    rows: Address
    row_bytes: int  # with the header


@kernel
def map_at(source: Source, number: int) -> Map:
    first = address_of(source.first)
    map: Map = record_at(Map, first + number * (address_of(source.second) - first))
    return map


@kernel
def operand_at(operand: Operand, image: int, pixel: int) -> Address:
    """Return the address of a pixel's channels, or 0 if there is no such operand."""
    place = operand.address + image * operand.image_bytes + pixel * operand.pixel_bytes
    return place if operand.address else 0


@kernel
def load_operand(operand: Operand, pixel: Address, channel: int, count: int) -> Tile:
    if operand.has_channels:
        return load_panel(pixel + 4 * channel, count)
    return zeros(1, 4) + read_float(pixel)


@kernel
def slot_address(map: Map, image: int, slot: int) -> Address:
    return map.moments + 4 * (image * map.slots + slot) * (1 + 2 * map.channels)


@kernel
def measure(map: Map, image: int, slot: int, pixels: range, channels: range) -> None:
    """Write a slot's moments for some of its channels."""
    total, stride, count = map.channels, 4 * map.channels, len(pixels)
    moments = slot_address(map, image, slot)
    write_float(moments, count)
    for channel in range(channels.start, channels.stop, PANEL):
        start = map.address + (image * map.pixels + pixels.start) * stride + 4 * channel
        # From the first pixel, or a flat map's deviations would be lost beside its mean.
        origin, sums, squares = load_panel(start, total - channel), zeros(1, 4), zeros(1, 4)
        for pixel in range(count):
            x = load_panel(start + pixel * stride, total - channel) - origin
            sums += x
            squares += x * x
        mean = sums / count
        store(moments + 4 * (1 + channel), total - channel, origin + mean)
        store(moments + 4 * (1 + total + channel), total - channel, squares - mean * sums)


@kernel
def measure_task(mode: Mode, map: Map, task: int, scratch: Address) -> None:
    image, slot = divmod(task, map.slots)
    pixels = range(slot * MOMENT_PIXELS, min((slot + 1) * MOMENT_PIXELS, map.pixels))
    measure(map, image, slot, pixels, range(map.channels))


@kernel
def _sums(map: Map, image: int, first: int, stop: int) -> tuple[float, float]:
    """Return the sums of some channels' values and of their squares, in float64."""
    total, squares = 0.0, 0.0
    for slot in range(map.slots):
        moments = slot_address(map, image, slot)
        count = read_float(moments) * 1.0
        if count == 0:
            continue
        for channel in range(max(first, 0), min(stop, map.channels)):
            mean = read_float(moments + 4 * (1 + channel)) * 1.0
            total += count * mean
            squares += count * mean * mean + read_float(moments + 4 * (1 + map.channels + channel))
    return total, squares


@kernel
def affine_task(mode: Mode, source: Source, task: int, scratch: Address) -> None:
    """Turn one group's moments into a factor and a term for each of its channels."""
    image, group = divmod(task, source.groups)
    size, before, total, squares = source.channels // source.groups, 0, 0.0, 0.0
    first, stop, count = group * size, (group + 1) * size, size * source.pixels
    for number in range(source.maps):
        map = map_at(source, number)
        own_total, own_squares = _sums(map, image, first - before, stop - before)
        total, squares, before = total + own_total, squares + own_squares, before + map.channels
    mean = total / count
    variance = abs(squares / count - mean * mean)
    factors = source.affine + 8 * image * source.channels
    for channel in range(first, stop):
        factor = read_float(source.gains + 4 * channel) / sqrt(variance + source.epsilon)
        term = read_float(source.shifts + 4 * channel) - mean * factor
        write_float(factors + 4 * channel, factor)
        write_float(factors + 4 * (source.channels + channel), term)


@kernel
def standardise(x: Address, channels: int, epsilon: float, is_rms: int) -> tuple[float, float]:
    """Return a row's mean, or 0 if `is_rms`, and the reciprocal of its deviation from that."""
    sums, squares, whole = zeros(1, 4), zeros(1, 4), channels - channels % PANEL
    for channel in range(0, 0 if is_rms else channels, PANEL):
        sums += _load_ahead(x + 4 * channel, channels - channel)
    mean = lane_sum(sums) / channels
    for channel in range(0, whole, PANEL):
        deviations = _load_ahead(x + 4 * channel, PANEL) - mean
        squares += deviations * deviations
    total = lane_sum(squares) * 1.0
    for channel in range(whole, channels):
        total += (read_float(x + 4 * channel) - mean) ** 2
    return mean, 1 / sqrt(total / channels + epsilon)


@kernel
def _transform(mode: Mode, source: Source, pixel: int, to: Address) -> None:
    """Write one pixel's floats, after its norm, modulation and SiLU."""
    gains, shifts, has_silu, mean, scale = source.gains, source.shifts, source.has_silu, 0.0, 1.0
    (image, own), start = divmod(pixel, source.pixels), 0
    factor, term = operand_at(source.factor, image, own), operand_at(source.term, image, own)
    if source.is_layer_norm:
        x = source.first.address + 4 * pixel * source.channels
        mean, scale = standardise(x, source.channels, source.epsilon, source.is_rms)
    elif source.groups:
        gains = source.affine + 8 * image * source.channels
        shifts = gains + 4 * source.channels
    for number in range(source.maps):
        map = map_at(source, number)
        x, count = map.address + 4 * pixel * map.channels, map.channels
        for channel in range(0, count, PANEL):
            left, at = count - channel, 4 * (start + channel)
            y = _load_ahead(x + 4 * channel, left)
            if gains:
                y = (y - mean) * scale * load_panel(gains + at, left)
            if shifts:
                y += load_panel(shifts + at, left)
            if factor:
                y *= load_operand(source.factor, factor, start + channel, left)
            if term:
                y += load_operand(source.term, term, start + channel, left)
            if has_silu:
                y = y / (1 + exp2(mode, y * -LOG2_E, 4))
            store(to + at, left, y)
        start += count


@kernel
def _load_ahead(address: Address, count: int) -> Tile:
    """Load a panel, and prefetch a later one. The CPU itself stops at the end of each page."""
    for line in range(0, PANEL_BYTES, VECTOR_BYTES):
        prefetch(address + _AHEAD_BYTES + line)
    return load_panel(address, count)


@kernel
def _rotate_and_round(
    mode: Mode, source: Source, x: Address, row: Address, scratch: Address
) -> None:
    """Round a matrix's input. Rotated channels lie evenly about zero, so only a step is kept."""
    channels, balance = source.channels, source.balance
    peaks, squares, sums = zeros(1, 4), zeros(4, 1), zeros(1, 4)
    for channel in range(0, channels, ROTATED):
        left, at, later = channels - channel, 4 * channel, 4 * channel + PANEL_BYTES
        first = _load_ahead(x + at, left) * load_panel(balance + at, left)
        second = _load_ahead(x + later, left - PANEL) * load_panel(balance + later, left - PANEL)
        y = hadamard(stacked(first, second)) * ROTATED**-0.5
        store_tile(scratch + at, PANEL_BYTES, y)
        peaks, sums = maximum(peaks, column_maxima(maximum(y, 0 - y))), sums + first + second
        if mode.sums_runs:
            squares = maximum(squares, run_sums(y * y))
    longest = sqrt(lane_maximum(squares)) / (LONGEST_ACTIVATIONS - ROUNDING_LENGTH)
    step = max(lane_maximum(peaks) / 127, longest, TINY)
    write_float(row + STEP_AT, step + lane_sum(sums) * 0)  # NaN, which no level could show
    for channel in range(0, round_up(channels, ROTATED), PANEL):
        levels = load_panel(scratch + 4 * channel, PANEL) * (1 / step) + mode.middle
        store_activations(mode, row + channel, 0, levels)


@kernel
def _round(mode: Mode, source: Source, x: Address, row: Address, scratch: Address) -> None:
    channels, balance = source.channels, source.balance
    if not mode.is_int8:
        for channel in range(0, channels, PANEL):
            y = _load_ahead(x + 4 * channel, channels - channel)
            if balance:
                y *= load_panel(balance + 4 * channel, channels - channel)
            store_activations(mode, row + mode.activation_bytes * channel, 0, y)
        return
    if mode.is_matrix:
        _rotate_and_round(mode, source, x, row, scratch)
        return
    lows, highs, sums = zeros(1, 4), zeros(1, 4), zeros(1, 4)
    for channel in range(0, channels, PANEL):
        left = channels - channel
        y = _load_ahead(x + 4 * channel, left) * load_panel(balance + 4 * channel, left)
        lows, highs, sums = minimum(lows, y), maximum(highs, y), sums + y
        store(scratch + 4 * channel, PANEL, y)
    low = lane_minimum(lows)
    step = max(lane_maximum(highs) * 1.0 - low, TINY) / 255
    write_float(row + STEP_AT, step + lane_sum(sums) * 0)  # NaN, which no level could show
    write_float(row + LOW_AT, low - mode.lowest_level * step)
    per_step = 1 / step
    for channel in range(0, channels, PANEL):
        levels = (load_panel(scratch + 4 * channel, PANEL) - low) * per_step
        if mode.lowest_level:
            levels += mode.lowest_level
        store_activations(mode, row + channel, 0, levels)


@kernel
def is_changed(source: Source) -> bool:
    """Return whether anything is done to the input's values before they are rounded."""
    return bool(source.gains or source.factor.address or source.term.address or source.has_silu)


@kernel
def round_pixels(
    mode: Mode, source: Source, pixels: range, rows: Address, scratch: Address
) -> None:
    """Write some pixels' rows. Without `row_bytes` they are the norm's own output, in floats."""
    needs_transform = is_changed(source) or source.maps > 1
    for pixel in pixels:
        x = source.first.address + 4 * pixel * source.channels
        if needs_transform:
            x = scratch if source.row_bytes else rows + 4 * pixel * source.channels
            _transform(mode.fp32, source, pixel, x)
        if source.row_bytes:
            _round(mode, source, x, rows + pixel * source.row_bytes, scratch)


@kernel
def round_task(mode: Mode, source: Source, task: int, scratch: Address) -> None:
    stop = min((task + 1) * source.task_pixels, source.images * source.pixels)
    round_pixels(mode, source, range(task * source.task_pixels, stop), source.rows, scratch)


@kernel
def floats_bytes(source: Source) -> int:
    """Return the scratch that rounding takes, which is one pixel's floats."""
    size: int = 4 * round_up(source.channels, ROTATED)
    return size
