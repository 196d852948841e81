"""A 3 x 3 convolution of a map that is first doubled by nearest neighbour.

Each tap multiplies the small map, which is a quarter of the work, and each output then sums nine
products. A task takes a patch of the small map, with the neighbours that its rim reads.
"""

from ortdiffusion.runtime.kernels.language import Address, kernel, new, pieces, prefetch, write_int
from ortdiffusion.runtime.kernels.modes import PANEL, PANEL_BYTES, VECTOR_BYTES, Mode
from ortdiffusion.runtime.kernels.products import (
    SPARE_ROWS,
    TABLE_BYTES,
    Product,
    Sums,
    add_panel,
    padding_row,
    panel_address,
    scale_and_bias,
)
from ortdiffusion.runtime.kernels.tiles import load_panel, store, zeros

_HEIGHT, _WIDTH = 11, 16  # of a patch, at most. Its products fit in the second cache.
_TAP_BYTES = ((_HEIGHT + 1) * (_WIDTH + 1) + SPARE_ROWS) * PANEL_BYTES
SCRATCH_BYTES = 9 * _TAP_BYTES + TABLE_BYTES


@kernel
def patches(job: Product) -> int:
    count: int = pieces(job.source_height, _HEIGHT) * pieces(job.source_width, _WIDTH)
    return job.images * count


@kernel
def _span(side: int, count: int, number: int) -> range:
    return range(side * number // count, side * (number + 1) // count)


@kernel
def _read_by(tap: int, span: range, side: int) -> range:
    """Return the rows or columns of the small map that one tap reads for a patch's outputs."""
    return range(max(span.start - (tap == 0), 0), min(span.stop + (tap == 2), side))


@kernel
def _sum_taps(
    job: Product, products: Address, image: int, rows: range, columns: range, output: int
) -> None:
    outputs, height, width = job.y.channels, job.height, job.width
    scale, bias = scale_and_bias(job.weights, output, outputs - output)
    for y in range(2 * rows.start, min(2 * rows.stop, height)):
        for x in range(2 * columns.start, min(2 * columns.stop, width)):
            total = zeros(1, 4)
            to = job.y.address + 4 * ((image * job.y.pixels + y * width + x) * outputs + output)
            for line in range(0, PANEL_BYTES, VECTOR_BYTES):
                prefetch(to + 4 * width * outputs + line)
            for tap_row in range(int(y == 0), 3 - (y == height - 1)):
                row = ((y + tap_row - 1) >> 1) - _read_by(tap_row, rows, job.source_height).start
                for tap_column in range(int(x == 0), 3 - (x == width - 1)):
                    read = _read_by(tap_column, columns, job.source_width)
                    pixel = (
                        row * (read.stop - read.start) + ((x + tap_column - 1) >> 1) - read.start
                    )
                    tap = products + (3 * tap_row + tap_column) * _TAP_BYTES
                    total += load_panel(tap + pixel * PANEL_BYTES, outputs - output)
            store(to, outputs - output, total * scale + bias)


@kernel
def upsampled_task(mode: Mode, job: Product, task: int, scratch: Address) -> None:
    height, width = job.source_height, job.source_width
    down, across = pieces(height, _HEIGHT), pieces(width, _WIDTH)
    group, block = divmod(task, job.blocks)
    image, patch = divmod(block, down * across)
    rows, columns = _span(height, down, patch // across), _span(width, across, patch % across)
    sums: Sums = new(Sums)
    sums.taps, sums.tables = 1, scratch + 9 * _TAP_BYTES
    first = group * job.task_panels
    for panel in range(first, min(first + job.task_panels, pieces(job.y.channels, PANEL))):
        sums.first_output = panel * PANEL
        for tap in range(9):
            place = 0
            for row in _read_by(tap // 3, rows, height):
                for column in _read_by(tap % 3, columns, width):
                    pixel = (image * height + row) * width + column
                    write_int(
                        sums.tables + 8 * place, job.source.rows + pixel * job.source.row_bytes
                    )
                    place += 1
            for spare in range(place, place + SPARE_ROWS):
                write_int(sums.tables + 8 * spare, padding_row(job.source))
            sums.address, sums.pixels, sums.first_tap = scratch + tap * _TAP_BYTES, place, tap
            following = panel_address(job.weights, (panel + (tap == 8)) * PANEL)
            sums.next_weights = following + (tap + 1) % 9 * job.steps * VECTOR_BYTES
            add_panel(mode, job, job.weights, sums)
        _sum_taps(job, scratch, image, rows, columns, sums.first_output)
