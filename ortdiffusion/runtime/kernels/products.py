"""Convolutions and matmuls of rounded rows with packed weights, and all that follows their sums.

A task takes a *block* of output pixels and some *panels* of 64 outputs. A table holds the address
of the row that each pixel reads at each of the kernel's taps, so strides and padding need no copy.
Weights are [strips of 16 outputs, taps, steps, 16, depth], and a step is one vector of words.
"""

from ortdiffusion.runtime.kernels.language import (
    Address,
    kernel,
    new,
    pieces,
    prefetch,
    record,
    round_up,
    write_int,
)
from ortdiffusion.runtime.kernels.modes import LANES, PANEL, PANEL_BYTES, VECTOR_BYTES, Mode
from ortdiffusion.runtime.kernels.norms import (
    HEADER_BYTES,
    LOG2_E,
    LOW_AT,
    STEP_AT,
    Map,
    Operand,
    Source,
    floats_bytes,
    load_operand,
    measure,
    operand_at,
    round_pixels,
)
from ortdiffusion.runtime.kernels.signatures import Activation
from ortdiffusion.runtime.kernels.tiles import (
    Tile,
    load_column,
    load_panel,
    load_tile,
    maximum,
    minimum,
    store,
    store_tile,
    zeros,
)
from ortdiffusion.runtime.kernels.vectors import dot, exp2, load_addresses, to_floats

BLOCK_PIXELS = 240  # at most. It is a multiple of every tile's height.
SPARE_ROWS = 5  # which the last tile may have beyond the pixels
_TABLE_ROWS = BLOCK_PIXELS + SPARE_ROWS + 3
TABLE_BYTES = 8 * _TABLE_ROWS  # of one tap
SUMS_BYTES = _TABLE_ROWS * PANEL_BYTES
# Each activation is x / (1 + 2 ** (x * polynomial(x * x))). GELU's is within 0.00003.
_GELU, _TANH_GELU = (-2.30112134, -0.106775726, 0.0010142634), (-2.3022082, -0.10294324, 0.0)
_SILU = (-LOG2_E, 0.0, 0.0)
_MOST_SQUARE = 49  # beyond which GELU's polynomial would turn back


@record
class Weights:
    address: Address
    bias: Address
    steps: Address
    sums: Address
    strip_bytes: int
    # Of a matrix, which isn't packed.
    first: int  # the first of its outputs that this layer makes
    width: int  # its last axis
    scales: Address  # of its blocks, if it has those


@record
class Window:
    """The pixels that each place of a product reads. Places are in rows, as pixels are."""

    size: int
    stride: int
    padding: int  # before the first row and column
    height: int  # in places
    width: int


@record
class Product:
    source: Source
    source_height: int
    source_width: int
    format: int
    weights: Weights
    gate: Weights
    window: Window
    steps: int  # of one tap
    y: Map
    images: int
    height: int  # of the output
    width: int
    activation: int  # of the gate, if there is one
    gate_offset: int  # from the other sums to the gate's
    multiplier: Operand
    addend: Operand
    addend2: Operand
    slopes: Operand  # of a rectifier, below zero
    block_pixels: int
    blocks: int
    task_panels: int
    # If a task has all panels of a matmul, it rounds its own pixels, which then stay in the cache.
    rounds_own: int
    threads: int
    is_winograd: int
    reads_input: int  # as it is, so no rows are made


@record
class Sums:
    """The sums of one panel for some pixels, over some taps."""

    address: Address  # as [pixels, 64]
    pixels: int
    tables: Address
    first_tap: int
    taps: int
    first_output: int
    # To prefetch: the next weights, and the output and addend that these sums will meet.
    next_weights: Address
    y: Address
    addend: Address
    x: Address  # and a later task's input, so many lines for each pixel and strip
    x_lines: int


@kernel
def padding_row(source: Source) -> Address:
    """Return the row of zeros that comes before the pixels' rows."""
    return source.rows - source.row_bytes


@kernel
def _add_strips(mode: Mode, job: Product, weights: Weights, sums: Sums, output: int) -> None:
    """Make the sums of as many outputs as a tile has, from `output` on."""
    steps, outputs = pieces(job.source.channels, mode.depth), job.y.channels
    tiles = pieces(sums.pixels, mode.rows)
    strip_bytes, row_bytes = weights.strip_bytes, 4 * outputs
    strips = weights.address + output // LANES * strip_bytes
    is_last = output + mode.strips * LANES >= min(sums.first_output + PANEL, outputs)
    following = sums.next_weights if is_last else strips + mode.strips * strip_bytes
    shift = 4 * (output - sums.first_output)
    chunk = pieces(steps, pieces(steps * mode.strips, mode.chunk_vectors))
    share, like = pieces(chunk, tiles), zeros(mode.rows, mode.strips)
    x, x_share = sums.x, pieces(sums.x_lines * mode.strips, pieces(steps, chunk))
    for tap in range(sums.taps):
        table, first = sums.tables + tap * TABLE_BYTES, 0
        levels = weights.sums + 4 * ((sums.first_tap + tap) * round_up(outputs, LANES) + output)
        while first < steps:
            count = min(chunk, steps - first)
            own = strips + (sums.first_tap + tap) * steps * VECTOR_BYTES
            is_end = tap == sums.taps - 1 and first + count == steps
            ahead = following if is_end else own + (first + count) * VECTOR_BYTES
            for number in range(tiles):
                row = number * mode.rows
                for line in range(number * share, min((number + 1) * share, chunk)):
                    for strip in range(mode.strips):
                        prefetch(ahead + strip * strip_bytes + line * VECTOR_BYTES)
                rows, tile, start = load_addresses(like, table + 8 * row), like, first
                # A few prefetches at a time, since the CPU drops those that it has no room for.
                parts = mode.rows if (is_end and sums.y) or sums.x_lines else 1
                for part in range(parts):
                    for strip in range(mode.strips if is_end and sums.y else 0):
                        place = (row + part) * row_bytes + shift + strip * VECTOR_BYTES
                        prefetch(sums.y + place)
                        prefetch(sums.addend + place)
                    for _ in range(x_share):
                        prefetch(x)
                        x += VECTOR_BYTES
                    stop = first + count if part == parts - 1 else start + count // mode.rows
                    for step in range(start, stop):
                        at = own + step * VECTOR_BYTES
                        tile = dot(mode, tile, rows, step * mode.step_bytes, at, strip_bytes)
                    start = stop
                place = sums.address + row * PANEL_BYTES + shift
                tile = to_floats(mode, tile)
                if mode.is_integer:
                    tile *= load_column(like, rows, STEP_AT)
                if mode.is_int8 and first == 0:
                    lows = load_column(like, rows, LOW_AT)
                    tile += lows * load_tile(zeros(1, mode.strips), levels, 0)
                if tap or first:
                    tile += load_tile(like, place, PANEL_BYTES)
                store_tile(place, PANEL_BYTES, tile)
            first += count
    sums.x = x


@kernel
def add_panel(mode: Mode, job: Product, weights: Weights, sums: Sums) -> None:
    output, stop = sums.first_output, min(sums.first_output + PANEL, job.y.channels)
    while output < stop:
        strips = pieces(stop - output, LANES)
        if strips >= mode.strips:
            _add_strips(mode, job, weights, sums, output)
            output += mode.strips * LANES
        elif strips >= mode.half.strips:
            _add_strips(mode.half, job, weights, sums, output)
            output += mode.half.strips * LANES
        else:
            _add_strips(mode.narrow, job, weights, sums, output)
            output += LANES


@kernel
def panel_address(weights: Weights, output: int) -> Address:
    return weights.address + output // LANES * weights.strip_bytes


@kernel
def scale_and_bias(weights: Weights, output: int, count: int) -> tuple[Tile, Tile]:
    scale = load_panel(weights.steps + 4 * output, count) if weights.steps else zeros(1, 4) + 1
    return scale, load_panel(weights.bias + 4 * output, count) if weights.bias else zeros(1, 4)


@kernel
def prefetch_outputs(job: Product, sums: Sums, first: int) -> None:
    """Have these sums prefetch the output and its addend, from a pixel of the batch on."""
    whole, at = job.addend if job.addend.pixel_bytes else job.addend2, 4 * sums.first_output
    sums.addend = sums.y = job.y.address + 4 * first * job.y.channels + at
    if whole.pixel_bytes:
        sums.addend = operand_at(whole, first // job.y.pixels, first % job.y.pixels) + at


@kernel
def _load_for(operand: Operand, image: int, pixel: int, output: int, count: int) -> Tile:
    return load_operand(operand, operand_at(operand, image, pixel), output, count)


@kernel
def finish(
    mode: Mode, job: Product, sums: Address, image: int, slot: int, pixels: range, output: int
) -> None:
    """Write a panel for some pixels of one image, and their slot of the moments."""
    outputs, kind = job.y.channels, job.activation
    count, gates = outputs - output, sums + job.gate_offset if job.gate.address else 0
    y = job.y.address + 4 * ((image * job.y.pixels + pixels.start) * outputs + output)
    scale, bias = scale_and_bias(job.weights, output, count)
    gate_scale, gate_bias = scale_and_bias(job.gate, output, count)
    terms = _GELU if kind == Activation.GELU else _SILU if kind == Activation.SILU else _TANH_GELU
    for row, pixel in enumerate(pixels):
        values = x = load_panel(sums + row * PANEL_BYTES, count) * scale + bias
        if gates:
            x = load_panel(gates + row * PANEL_BYTES, count) * gate_scale + gate_bias
            values *= x
        if kind:
            square = minimum(x * x, _MOST_SQUARE)
            power = x * (terms[0] + square * (terms[1] + square * terms[2]))
            values = values / (1 + exp2(mode, power, 4))
        if job.multiplier.address:
            values *= _load_for(job.multiplier, image, pixel, output, count)
        if job.addend.address:
            values += _load_for(job.addend, image, pixel, output, count)
        if job.addend2.address:
            values += _load_for(job.addend2, image, pixel, output, count)
        if job.slopes.address:
            slopes = _load_for(job.slopes, image, pixel, output, count)
            values = maximum(0, values) + minimum(0, values) * slopes
        store(y + 4 * row * outputs, count, values)
    if job.y.slots:
        measure(job.y, image, slot, pixels, range(output, min(output + PANEL, outputs)))


@kernel
def fill_tables(
    job: Product, tables: Address, rows: Address, row_bytes: int, first: int, count: int
) -> None:
    """Write, for each tap, the address of the row that each of these places reads."""
    source, window, padding = job.source, job.window, padding_row(job.source)
    size, stride = window.size, window.stride
    width, done = job.source_width, 0
    while done < count:  # a run of places in one row
        image, pixel = divmod(first + done, window.height * window.width)
        row, column = divmod(pixel, window.width)
        run = min(window.width - column, count - done)
        origin = rows + (image if source.images > 1 else 0) * source.pixels * row_bytes
        for tap in range(size * size):
            y, left = row * stride + tap // size - window.padding, tap % size - window.padding
            line, table = origin + y * width * row_bytes, tables + tap * TABLE_BYTES + 8 * done
            limit = width if 0 <= y < job.source_height else 0
            for place in range(run):
                x = (column + place) * stride + left
                write_int(table + 8 * place, line + x * row_bytes if 0 <= x < limit else padding)
        done += run
    for tap in range(size * size):
        for place in range(count, count + SPARE_ROWS):
            write_int(tables + tap * TABLE_BYTES + 8 * place, padding)


@kernel
def product_task(mode: Mode, job: Product, task: int, scratch: Address) -> None:
    # Consecutive tasks share their weights, which are then read from memory only once.
    group, block = divmod(task, job.blocks)
    first, pixels, outputs = block * job.block_pixels, job.y.pixels, job.y.channels
    stop = min(first + job.block_pixels, job.images * pixels)
    sums: Sums = new(Sums)
    sums.pixels, sums.tables = stop - first, scratch + 2 * SUMS_BYTES
    sums.taps = job.window.size**2
    source, rows = job.source, job.source.rows
    if job.rounds_own:
        rows = sums.tables + TABLE_BYTES + HEADER_BYTES - first * source.row_bytes
        floats = round_up(rows + stop * source.row_bytes, VECTOR_BYTES)
        round_pixels(mode, source, range(first, stop), rows, floats)
        channels = source.first.channels
        sums.x = source.first.address + 4 * (first + job.threads * job.block_pixels) * channels
        sums.x_lines = pieces(channels, outputs)
    fill_tables(job, sums.tables, rows, source.row_bytes, first, sums.pixels)
    first_panel = group * job.task_panels
    for panel in range(first_panel, min(first_panel + job.task_panels, pieces(outputs, PANEL))):
        output = sums.first_output = panel * PANEL
        if job.gate.address:
            sums.address, sums.y = scratch + job.gate_offset, 0
            sums.next_weights = panel_address(job.weights, output)
            add_panel(mode, job, job.gate, sums)
        sums.address = scratch
        prefetch_outputs(job, sums, first)
        following = job.gate if job.gate.address else job.weights
        sums.next_weights = panel_address(following, output + PANEL)
        add_panel(mode, job, job.weights, sums)
        for image in range(first // pixels, pieces(stop, pixels)):
            start = max(first, image * pixels)
            own = range(start - image * pixels, min(stop - image * pixels, pixels))
            slot = block - image * pixels // job.block_pixels
            own_sums = scratch + (start - first) * PANEL_BYTES
            finish(mode.fp32, job, own_sums, image, slot, own, output)


@kernel
def scratch_bytes(job: Product) -> int:
    own = 2 * VECTOR_BYTES + job.block_pixels * job.source.row_bytes + floats_bytes(job.source)
    return 2 * SUMS_BYTES + job.window.size**2 * TABLE_BYTES + own * job.rounds_own
