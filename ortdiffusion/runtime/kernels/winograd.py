"""A 3 x 3 convolution in bf16 by Winograd's F(2 x 2, 3 x 3) (Lavin and Gray 2016).

A *square* of 2 x 2 outputs takes 16 products of transformed pixels and weights, in place of 36.
A task transforms both for itself, so an export stores only the usual weights. It takes a block of
*runs*, each of which is some squares side by side.
"""

from ortdiffusion.runtime.kernels.language import (
    Address,
    kernel,
    new,
    pieces,
    read_int,
    round_up,
    write_int,
)
from ortdiffusion.runtime.kernels.modes import (
    BFLOAT16,
    LANES,
    PANEL,
    PANEL_BYTES,
    VECTOR_BYTES,
    Mode,
)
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
from ortdiffusion.runtime.kernels.vectors import (
    Tile,
    load_tile,
    load_words,
    stacked,
    store_tile,
    to_words,
    zeros,
)

_TERMS = 16  # of a square, each of which is a product
_RUN_SQUARES, _BLOCK_SQUARES = 32, 132  # at most
_TERM_BYTES = (_BLOCK_SQUARES + SPARE_ROWS) * PANEL_BYTES  # of sums
_LINE_BYTES = 2 * _RUN_SQUARES * PANEL_BYTES  # of sums, for one row of a run's pixels
_FIXED_BYTES = _TERMS * (TABLE_BYTES + _TERM_BYTES) + 2 * _LINE_BYTES
_TASKS_A_THREAD = 4


@kernel
def suits(job: Product) -> bool:
    is_3x3 = job.window.size == 3 and job.window.stride == 1
    return is_3x3 and job.format == BFLOAT16 and not job.gate.address


@kernel
def _runs_across(job: Product) -> int:
    count: int = pieces(job.window.width, _RUN_SQUARES)
    return count


@kernel
def divide(job: Product) -> int:
    """Make the window's places squares, and choose the tasks. Return the slots of moments."""
    window, job.is_winograd = job.window, 1
    window.size, window.stride = 4, 2
    window.height, window.width = pieces(job.height, 2), pieces(job.width, 2)
    across = _runs_across(job)
    most_runs = _BLOCK_SQUARES // pieces(window.width, across)
    job.blocks = pieces(job.images * window.height * across, most_runs)
    groups = pieces(_TASKS_A_THREAD * job.threads, job.blocks)
    job.task_panels = max(pieces(job.y.channels, PANEL) // groups, 1)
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
def _row_bytes(mode: Mode, job: Product) -> int:
    size: int = round_up(job.steps * mode.step_bytes, VECTOR_BYTES)
    return size


@kernel
def scratch_bytes(mode: Mode, job: Product) -> int:
    rows, weights = _BLOCK_SQUARES * _row_bytes(mode, job), job.steps * PANEL_BYTES
    return _FIXED_BYTES + _TERMS * (_apart(rows) + _apart(weights))


@kernel
def _pixels_along(mode: Mode, table: Address, offset: int) -> Tile:
    a = load_words(mode, read_int(table) + offset)
    b = load_words(mode, read_int(table + TABLE_BYTES) + offset)
    c = load_words(mode, read_int(table + 2 * TABLE_BYTES) + offset)
    d = load_words(mode, read_int(table + 3 * TABLE_BYTES) + offset)
    return stacked(a - c, b + c, c - b, b - d)


@kernel
def _transform_pixels(mode: Mode, table: Address, size: int, to: Address, stride: int) -> None:
    """Write a square's row for each term, and put those in its pixels' place in the tables."""
    for at in range(0, size, VECTOR_BYTES):
        b = _pixels_along(mode, table + 4 * TABLE_BYTES, at)
        c = _pixels_along(mode, table + 8 * TABLE_BYTES, at)
        store_tile(to + at + 4 * stride, stride, to_words(mode, b + c))
        store_tile(to + at + 8 * stride, stride, to_words(mode, c - b))
        store_tile(to + at, stride, to_words(mode, _pixels_along(mode, table, at) - c))
        d = _pixels_along(mode, table + 12 * TABLE_BYTES, at)
        store_tile(to + at + 12 * stride, stride, to_words(mode, b - d))
    for term in range(_TERMS):
        write_int(table + term * TABLE_BYTES, to + term * stride)


@kernel
def _weights_along(mode: Mode, taps: Address, tap_bytes: int) -> Tile:
    a, c = load_words(mode, taps), load_words(mode, taps + 2 * tap_bytes)
    middle, ends = load_words(mode, taps + tap_bytes) * 0.5, (a + c) * 0.5
    return stacked(a, ends + middle, ends - middle, c)


@kernel
def _transform_weights(mode: Mode, job: Product, output: int, to: Address, stride: int) -> None:
    """Write a panel's weights for each term, as [strips, steps]."""
    tap_bytes = job.steps * VECTOR_BYTES
    for strip in range(pieces(min(job.y.channels - output, PANEL), LANES)):
        own = panel_address(job.weights, output + strip * LANES)
        for at in range(0, tap_bytes, VECTOR_BYTES):
            place = to + strip * tap_bytes + at
            a = _weights_along(mode, own + at, tap_bytes)
            c = _weights_along(mode, own + at + 6 * tap_bytes, tap_bytes)
            store_tile(place, stride, to_words(mode, a))
            store_tile(place + 12 * stride, stride, to_words(mode, c))
            ends = (a + c) * 0.5
            middle = _weights_along(mode, own + at + 3 * tap_bytes, tap_bytes) * 0.5
            store_tile(place + 4 * stride, stride, to_words(mode, ends + middle))
            store_tile(place + 8 * stride, stride, to_words(mode, ends - middle))


@kernel
def _sums_along(terms: Address) -> Tile:
    like = zeros(1, 1)
    b, c = load_tile(like, terms + _TERM_BYTES, 0), load_tile(like, terms + 2 * _TERM_BYTES, 0)
    a, d = load_tile(like, terms, 0), load_tile(like, terms + 3 * _TERM_BYTES, 0)
    return stacked(a + b + c, b - c - d)


@kernel
def _finish_run(
    mode: Mode, job: Product, run: int, terms: Address, lines: Address, output: int
) -> None:
    """Turn a run's terms into the sums of its two rows of pixels, and finish those."""
    first, across = _first_square(job, run), _runs_across(job)
    squares = _first_square(job, run + 1) - first
    for square in range(squares):
        for at in range(0, PANEL_BYTES, VECTOR_BYTES):
            own, to = terms + square * PANEL_BYTES + at, lines + 2 * square * PANEL_BYTES + at
            b, c = _sums_along(own + 4 * _TERM_BYTES), _sums_along(own + 8 * _TERM_BYTES)
            store_tile(to, PANEL_BYTES, _sums_along(own) + b + c)
            store_tile(to + _LINE_BYTES, PANEL_BYTES, b - c - _sums_along(own + 12 * _TERM_BYTES))
    image, top, left = _corner(job, first)
    for row in range(top, min(top + 2, job.height)):
        start, slot = row * job.width, row * across + run % across
        pixels = range(start + left, start + min(left + 2 * squares, job.width))
        finish(mode, job, lines + (row - top) * _LINE_BYTES, image, slot, pixels, output)


@kernel
def _corner(job: Product, square: int) -> tuple[int, int, int]:
    """Return the image, row and column of a square's first pixel."""
    image, own = divmod(square, job.window.height * job.window.width)
    return image, own // job.window.width * 2, own % job.window.width * 2


@kernel
def winograd_task(mode: Mode, job: Product, task: int, scratch: Address) -> None:
    group, block = divmod(task, job.blocks)
    all_runs = job.images * job.window.height * _runs_across(job)
    runs = range(all_runs * block // job.blocks, all_runs * (block + 1) // job.blocks)
    first, row_bytes = _first_square(job, runs.start), _row_bytes(mode, job)
    squares = _first_square(job, runs.stop) - first
    lines, terms = scratch, scratch + 2 * _LINE_BYTES
    tables, rows = terms + _TERMS * _TERM_BYTES, scratch + _FIXED_BYTES
    rows_apart, weights_apart = _apart(squares * row_bytes), _apart(job.steps * PANEL_BYTES)
    transformed = rows + _TERMS * rows_apart

    fill_tables(job, tables, job.source.rows, first, squares)
    for square in range(squares):
        to = rows + square * row_bytes
        _transform_pixels(mode.of_activations, tables + 8 * square, row_bytes, to, rows_apart)
    sums: Sums = new(Sums)
    weights: Weights = new(Weights)
    sums.pixels, sums.taps, sums.x_lines = squares, 1, pieces(row_bytes, PANEL_BYTES)
    weights.strip_bytes, first_panel = job.steps * VECTOR_BYTES, group * job.task_panels
    last_panel = min(first_panel + job.task_panels, pieces(job.y.channels, PANEL))
    for panel in range(first_panel, last_panel):
        output = sums.first_output = panel * PANEL
        _transform_weights(mode, job, output, transformed, weights_apart)
        for term in range(_TERMS):
            own, sums.y = transformed + term * weights_apart, 0
            weights.address = own - output // LANES * weights.strip_bytes
            sums.address, sums.tables = terms + term * _TERM_BYTES, tables + term * TABLE_BYTES
            sums.next_weights = own + weights_apart
            sums.x = rows + (term + 1) % _TERMS * rows_apart
            if term >= _TERMS // 2:  # the last terms prefetch the outputs, a quarter in each two
                image, top, left = _corner(job, first + squares * (term // 2 - 4) // 4)
                pixel = image * job.y.pixels + (top + term % 2) * job.width + left
                prefetch_outputs(job, sums, pixel)
            add_panel(mode, job, weights, sums)
        for run in runs:
            own = terms + (_first_square(job, run) - first) * PANEL_BYTES
            _finish_run(mode.fp32, job, run, own, lines, output)
