"""A 3 x 3 convolution by Winograd's F(2 x 2, 3 x 3) (Lavin and Gray 2016).

A *square* of 2 x 2 outputs takes 16 products of transformed pixels and weights, in place of 36.
A task transforms both for itself, so an export stores only the usual weights. It takes a block of
*runs*, each of which is some squares side by side.

An int8 layer's terms are int16. Those of its weights are exact, and those of its pixels nearly so.
"""

from ortdiffusion.runtime.kernels.language import (
    Address,
    kernel,
    new,
    pieces,
    round_up,
)
from ortdiffusion.runtime.kernels.modes import (
    BFLOAT16,
    INT8,
    LANES,
    PANEL,
    PANEL_BYTES,
    VECTOR_BYTES,
    WINOGRAD_PIXELS,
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
from ortdiffusion.runtime.kernels.transforms import (
    TERMS,
    transform_pixels,
    transform_sums,
    transform_weights,
)

_RUN_SQUARES, _BLOCK_SQUARES = 32, 132  # at most
_TERM_BYTES = (_BLOCK_SQUARES + SPARE_ROWS) * PANEL_BYTES  # of sums
_LINE_BYTES = 2 * _RUN_SQUARES * PANEL_BYTES  # of sums, for one row of a run's pixels
_FIXED_BYTES = TERMS * (TABLE_BYTES + _TERM_BYTES) + 2 * _LINE_BYTES
_TASKS_A_THREAD = 4


@kernel
def suits(mode: Mode, job: Product) -> bool:
    """Return whether this method is faster. With VNNI, int8 has twice the rate of int16."""
    is_3x3 = job.window.size == 3 and job.window.stride == 1
    is_faster = job.format == BFLOAT16 or (job.format == INT8 and not mode.has_vnni)
    return is_3x3 and is_faster and job.y.pixels >= WINOGRAD_PIXELS and not job.gate.address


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
    rows, weights = _BLOCK_SQUARES * _row_bytes(mode, job), 4 * _strip_bytes(mode, job)
    return _FIXED_BYTES + TERMS * (_apart(rows) + _apart(weights))


@kernel
def _finish_run(
    mode: Mode, job: Product, run: int, terms: Address, lines: Address, output: int
) -> None:
    """Turn a run's terms into the sums of its two rows of pixels, and finish those."""
    first, across = _first_square(job, run), _runs_across(job)
    squares = _first_square(job, run + 1) - first
    for square in range(squares):
        to = lines + 2 * square * PANEL_BYTES
        transform_sums(terms + square * PANEL_BYTES, _TERM_BYTES, to, to + _LINE_BYTES)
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
    tables, rows = terms + TERMS * _TERM_BYTES, scratch + _FIXED_BYTES
    rows_apart, weights_apart = _apart(squares * row_bytes), _apart(4 * _strip_bytes(mode, job))
    transformed = rows + TERMS * rows_apart

    fill_tables(job, tables, job.source.rows, first, squares)
    for square in range(squares):
        table, to = tables + 8 * square, rows + square * row_bytes + mode.is_int8 * VECTOR_BYTES
        transform_pixels(mode.of_activations, table, job.source.channels, to, rows_apart, lines)
    sums: Sums = new(Sums)
    weights: Weights = new(Weights)
    sums.pixels, sums.taps, sums.x_lines = squares, 1, pieces(row_bytes, PANEL_BYTES)
    weights.strip_bytes, first_panel = _strip_bytes(mode, job), group * job.task_panels
    last_panel = min(first_panel + job.task_panels, pieces(job.y.channels, PANEL))
    for panel in range(first_panel, last_panel):
        output = sums.first_output = panel * PANEL
        for strip in range(pieces(min(job.y.channels - output, PANEL), LANES)):
            taps = panel_address(job.weights, output + strip * LANES)
            to = transformed + strip * weights.strip_bytes
            transform_weights(mode, taps, job.steps * VECTOR_BYTES, to, weights_apart)
        for term in range(TERMS):
            own, sums.y = transformed + term * weights_apart, 0
            weights.address = own - output // LANES * weights.strip_bytes
            sums.address, sums.tables = terms + term * _TERM_BYTES, tables + term * TABLE_BYTES
            sums.next_weights = own + weights_apart
            sums.x = rows + (term + 1) % TERMS * rows_apart
            if term >= TERMS // 2:  # the last terms prefetch the outputs, a quarter in each two
                image, top, left = _corner(job, first + squares * (term // 2 - 4) // 4)
                pixel = image * job.y.pixels + (top + term % 2) * job.width + left
                prefetch_outputs(job, sums, pixel)
            add_panel(mode.of_terms, job, weights, sums)
        for run in runs:
            own = terms + (_first_square(job, run) - first) * PANEL_BYTES
            _finish_run(mode.fp32, job, run, own, lines, output)
