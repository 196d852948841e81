"""A 3 x 3 convolution by Winograd's method (Lavin and Gray 2016).

A *square* of 2 x 2 outputs takes 16 products of transformed pixels and weights, in place of 36.
A task transforms both for itself, so an export stores only the usual weights. It takes a block of
*runs*, each of which is some squares side by side.

An int8 layer's terms are int16. Those of its weights are exact, and those of its pixels nearly so.
In fp32, and where bf16 is multiplied as that, a square is 4 x 4: 36 products in place of 144.
"""

from ortdiffusion.runtime.kernels import transforms_2x2, transforms_4x4
from ortdiffusion.runtime.kernels.language import (
    Address,
    kernel,
    new,
    pieces,
    record,
    round_up,
    write_int,
)
from ortdiffusion.runtime.kernels.modes import (
    FLOAT,
    INT8,
    LANES,
    PANEL,
    PANEL_BYTES,
    VECTOR_BYTES,
    WINOGRAD_PIXELS,
    Mode,
)
from ortdiffusion.runtime.kernels.norms import is_changed, map_at
from ortdiffusion.runtime.kernels.products import (
    SPARE_ROWS,
    TABLE_BYTES,
    Product,
    Sums,
    Weights,
    add_panel,
    fill_tables,
    finish,
    panel_address,
    prefetch_outputs,
)

_RUN_PIXELS = 64  # across, at most
_LINE_BYTES = _RUN_PIXELS * PANEL_BYTES  # of sums, for one row of a run's pixels
_LINES_BYTES = 4 * _LINE_BYTES + transforms_4x4.SCRATCH_BYTES
_TASKS_A_THREAD = 4
_PREFETCHES = 4  # of each row of a block's outputs, each during one of the last terms


@record
class Terms:
    """A block's transformed pixels, as [terms, squares, channels]."""

    rows: Address
    squares: int
    row_bytes: int
    apart: int  # from one term to the next


@kernel
def suits(mode: Mode, job: Product) -> bool:
    """Return whether this method is faster. With its own products, int8 has twice int16's rate."""
    is_3x3 = job.window.size == 3 and job.window.stride == 1
    is_slower = job.format == INT8 and mode.has_int8_dot
    is_slower = is_slower or (job.format == FLOAT and job.source.channels < LANES)
    return is_3x3 and not is_slower and job.y.pixels >= WINOGRAD_PIXELS and not job.gate.address


@kernel
def _runs_across(job: Product) -> int:
    count: int = pieces(job.window.width * job.window.stride, _RUN_PIXELS)
    return count


@kernel
def divide(mode: Mode, job: Product) -> int:
    """Make the window's places squares, and choose the tasks. Return the slots of moments."""
    window, job.is_winograd, side = job.window, 1, mode.square_side
    window.size, window.stride = side + 2, side
    window.height, window.width = pieces(job.height, side), pieces(job.width, side)
    across = _runs_across(job)
    most_runs = mode.block_squares // pieces(window.width, across)
    job.blocks = pieces(job.images * window.height * across, most_runs)
    groups = pieces(_TASKS_A_THREAD * job.threads, job.blocks)
    job.task_panels = max(pieces(job.y.channels, PANEL) // groups, 1)
    job.reads_input = not (mode.is_int8 or is_changed(job.source))
    for number in range(job.source.maps):
        job.reads_input &= map_at(job.source, number).channels % LANES == 0
    return job.height * across


@kernel
def _first_square(job: Product, run: int) -> int:
    return run * job.window.width // _runs_across(job)


@kernel
def _apart(size: int) -> int:
    """Return a stride for arrays of this size, at which they fall in different sets of a cache."""
    stride: int = round_up(size, 2 * PANEL_BYTES) + PANEL_BYTES
    return stride


@kernel
def _sums_apart(mode: Mode) -> int:
    """Return the stride of the terms' sums, each of which has a panel for each square."""
    return (mode.block_squares + SPARE_ROWS) * PANEL_BYTES


@kernel
def _strip_bytes(mode: Mode, job: Product) -> int:
    """Return the size of one term's weights for 16 outputs."""
    return job.steps * (mode.depth // mode.of_terms.depth) * VECTOR_BYTES


@kernel
def _row_bytes(mode: Mode, job: Product) -> int:
    """Return the size of one term of a square, with its header."""
    size: int = round_up(job.source.channels * mode.of_terms.activation_bytes, VECTOR_BYTES)
    return size + mode.is_int8 * VECTOR_BYTES


@kernel
def scratch_bytes(mode: Mode, job: Product) -> int:
    rows, weights = mode.block_squares * _row_bytes(mode, job), 4 * _strip_bytes(mode, job)
    each = TABLE_BYTES + _sums_apart(mode) + _apart(rows) + _apart(weights)
    return _LINES_BYTES + job.window.size**2 * each


@kernel
def _finish_run(
    mode: Mode, job: Product, run: int, terms: Address, lines: Address, output: int
) -> None:
    """Turn a run's terms into the sums of its rows of pixels, and finish those."""
    first, across, side = _first_square(job, run), _runs_across(job), mode.square_side
    squares, apart = _first_square(job, run + 1) - first, _sums_apart(mode)
    for square in range(squares):
        own, to = terms + square * PANEL_BYTES, lines + side * square * PANEL_BYTES
        if mode.multiplies_floats:
            outputs, scratch = job.y.channels - output, lines + 4 * _LINE_BYTES
            transforms_4x4.transform_sums(own, apart, outputs, to, _LINE_BYTES, scratch)
        else:
            transforms_2x2.transform_sums(own, apart, to, to + _LINE_BYTES)
    image, top, left = _corner(job, first)
    for row in range(top, min(top + side, job.height)):
        start, slot = row * job.width, row * across + run % across
        pixels = range(start + left, start + min(left + side * squares, job.width))
        finish(mode.fp32, job, lines + (row - top) * _LINE_BYTES, image, slot, pixels, output)


@kernel
def _corner(job: Product, square: int) -> tuple[int, int, int]:
    """Return the image, row and column of a square's first pixel."""
    window = job.window
    image, own = divmod(square, window.height * window.width)
    return image, own // window.width * window.stride, own % window.width * window.stride


@kernel
def _transform_pixels(
    mode: Mode, given: Mode, terms: Terms, tables: Address, channels: range, scratch: Address
) -> None:
    """Write some channels of the terms' rows, from the pixels that the tables have."""
    for square in range(terms.squares):
        table, to = tables + 8 * square, terms.rows + square * terms.row_bytes
        to += channels.start * mode.of_terms.activation_bytes
        if mode.multiplies_floats:
            transforms_4x4.transform_pixels(table, len(channels), to, terms.apart, scratch)
        else:
            transforms_2x2.transform_pixels(
                mode, given, table, len(channels), to, terms.apart, scratch
            )


@kernel
def _write_terms(
    mode: Mode, job: Product, terms: Terms, tables: Address, first: int, scratch: Address
) -> None:
    """Write the terms' rows from a square on, and then a table of them for each term."""
    source, start = job.source, 0
    if not job.reads_input:
        fill_tables(job, tables, source.rows, source.row_bytes, first, terms.squares)
        _transform_pixels(mode, mode, terms, tables, range(source.channels), scratch)
    for number in range(source.maps * job.reads_input):
        map = map_at(source, number)
        fill_tables(job, tables, map.address, 4 * map.channels, first, terms.squares)
        _transform_pixels(
            mode, mode.fp32, terms, tables, range(start, start + map.channels), scratch
        )
        start += map.channels
    for term in range(job.window.size**2):
        table, rows = tables + term * TABLE_BYTES, terms.rows + term * terms.apart
        for square in range(terms.squares):
            write_int(table + 8 * square, rows + square * terms.row_bytes)


@kernel
def winograd_task(mode: Mode, job: Product, task: int, scratch: Address) -> None:
    group, block = divmod(task, job.blocks)
    side, count = mode.square_side, (mode.square_side + 2) ** 2
    all_runs = job.images * job.window.height * _runs_across(job)
    runs = range(all_runs * block // job.blocks, all_runs * (block + 1) // job.blocks)
    first, row_bytes = _first_square(job, runs.start), _row_bytes(mode, job)
    squares = _first_square(job, runs.stop) - first
    lines, terms = scratch, scratch + _LINES_BYTES
    tables = terms + count * _sums_apart(mode)
    rows = tables + count * TABLE_BYTES
    rows_apart, weights_apart = _apart(squares * row_bytes), _apart(4 * _strip_bytes(mode, job))
    transformed = rows + count * rows_apart

    pixels: Terms = new(Terms)
    pixels.rows, pixels.squares = rows + mode.is_int8 * VECTOR_BYTES, squares
    pixels.row_bytes, pixels.apart = row_bytes, rows_apart
    _write_terms(mode, job, pixels, tables, first, lines)
    sums: Sums = new(Sums)
    weights: Weights = new(Weights)
    sums.pixels, sums.taps, sums.x_lines = squares, 1, pieces(row_bytes, PANEL_BYTES)
    weights.strip_bytes, first_panel = _strip_bytes(mode, job), group * job.task_panels
    last_panel = min(first_panel + job.task_panels, pieces(job.y.channels, PANEL))
    for panel in range(first_panel, last_panel):
        output = sums.first_output = panel * PANEL
        for strip in range(pieces(min(job.y.channels - output, PANEL), LANES)):
            taps = panel_address(job.weights, output + strip * LANES)
            to, size = transformed + strip * weights.strip_bytes, job.steps * VECTOR_BYTES
            if mode.multiplies_floats:
                transforms_4x4.transform_weights(mode, taps, size, to, weights_apart, lines)
            else:
                transforms_2x2.transform_weights(mode, taps, size, to, weights_apart)
        for term in range(count):
            own, sums.y = transformed + term * weights_apart, 0
            weights.address = own - output // LANES * weights.strip_bytes
            sums.address = terms + term * _sums_apart(mode)
            sums.tables, sums.next_weights = tables + term * TABLE_BYTES, own + weights_apart
            sums.x = rows + (term + 1) % count * rows_apart
            part, line = divmod(term - count + _PREFETCHES * side, side)
            if part >= 0:
                image, top, left = _corner(job, first + squares * part // _PREFETCHES)
                prefetch_outputs(job, sums, image * job.y.pixels + (top + line) * job.width + left)
            add_panel(mode.of_terms, job, weights, sums)
        for run in runs:
            own = terms + (_first_square(job, run) - first) * PANEL_BYTES
            _finish_run(mode, job, run, own, lines, output)
