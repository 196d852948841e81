"""The `Layer` operator of transformers: tokens times a matrix that no cache holds.

A task takes a block of one image's tokens, and 256 outputs. It packs a *chunk* of the matrix's
inputs at a time, which stays in the second cache while each tile of tokens, in the first, meets it.
"""

from ortdiffusion.runtime.kernels import layer, matrices, norms
from ortdiffusion.runtime.kernels.calls import Call, begin, plain, require, tensor, worker
from ortdiffusion.runtime.kernels.language import (
    Address,
    kernel,
    new,
    pieces,
    prefetch,
    read_int,
    record,
    round_up,
    text,
    write_int,
)
from ortdiffusion.runtime.kernels.matrices import CHUNK_STEPS, SQUARE_STEPS, STRIP_BYTES
from ortdiffusion.runtime.kernels.modes import (
    BFLOAT16,
    INT8,
    LANES,
    PANEL,
    PANEL_BYTES,
    RUN_STEPS,
    VECTOR_BYTES,
    Mode,
)
from ortdiffusion.runtime.kernels.norms import STEP_AT, operand_at
from ortdiffusion.runtime.kernels.products import SPARE_ROWS, Product, Weights, finish
from ortdiffusion.runtime.kernels.signatures import LayerInput
from ortdiffusion.runtime.kernels.tiles import (
    as_int16,
    load,
    load_column,
    load_row,
    load_tile,
    store,
    store_tile,
    zeros,
)
from ortdiffusion.runtime.kernels.vectors import add_run, dot, load_addresses, to_floats, to_words

_OUTPUTS = 4 * PANEL  # of a task
_STRIPS = _OUTPUTS // LANES
_MOST_TOKENS, _LEAST_TOKENS = 1200, 96  # of a block, over which packing the weights is spread
_TILE_HEIGHTS = 12  # a multiple of each
_TASKS_A_THREAD = 6
_RUNS_BYTES = CHUNK_STEPS // RUN_STEPS * VECTOR_BYTES
_FIXED_BYTES = VECTOR_BYTES + matrices.SCRATCH_BYTES + _STRIPS * (STRIP_BYTES + _RUNS_BYTES)


@record
class Task:
    image: int
    first: int  # token
    tokens: int
    output: int  # the first
    outputs: int
    # In the thread's scratch.
    middles: Address  # a run of words whose levels all stand for zero
    packing: Address
    packed: Address  # [strips, steps]
    offsets: Address  # what the activations' middle adds: [strips, runs] in int16, or [strips]
    table: Address  # of each token's row
    sums: Address  # [tiles, panels, rows of a tile, 64]


@kernel
def _divide(job: Product) -> None:
    """Choose the tasks. No token's result depends on them."""
    tokens, groups = job.y.pixels, job.images * pieces(job.y.channels, _OUTPUTS)
    wanted = min(pieces(_TASKS_A_THREAD * job.threads, groups), tokens // _LEAST_TOKENS)
    even = pieces(tokens, max(pieces(tokens, _MOST_TOKENS), wanted))
    job.block_pixels = pieces(even, _TILE_HEIGHTS) * _TILE_HEIGHTS
    job.blocks, job.task_panels = job.images * pieces(tokens, job.block_pixels), _OUTPUTS // PANEL
    job.gate_offset = 4 * _OUTPUTS * job.block_pixels


@kernel
def _note_offsets(mode: Mode, task: Task, steps: range) -> None:
    for strip in range(round_up(pieces(task.outputs, LANES), mode.strips)):
        words, offsets = task.packed + strip * STRIP_BYTES, task.offsets + strip * _RUNS_BYTES
        if mode.sums_runs:
            none = as_int16(zeros(1, 1))
            for run in range(len(steps) // RUN_STEPS):
                own = dot(mode, none, task.middles, 0, words + run * RUN_STEPS * VECTOR_BYTES, 0)
                store(offsets + run * VECTOR_BYTES, LANES, none - own)
        else:
            total = load(offsets, LANES) if steps.start else zeros(1, 1)
            for step in range(len(steps)):
                total = dot(mode, total, task.middles, 0, words + step * VECTOR_BYTES, 0)
            store(offsets, LANES, total)


@kernel
def _add_tile(
    mode: Mode, task: Task, table: Address, strip: int, steps: range, sums: Address
) -> None:
    """Add a chunk's products to the sums of one tile."""
    like, words = zeros(mode.rows, mode.strips), task.packed + strip * STRIP_BYTES
    rows, offset = load_addresses(like, table), steps.start * mode.step_bytes
    if steps.start == 0:
        store_tile(sums, PANEL_BYTES, like)
    if mode.sums_runs:
        offsets = task.offsets + strip * _RUNS_BYTES
        for run in range(len(steps) // RUN_STEPS):
            start = load_row(as_int16(like), offsets + run * VECTOR_BYTES, _RUNS_BYTES)
            at, own = offset + 4 * RUN_STEPS * run, words + run * RUN_STEPS * VECTOR_BYTES
            add_run(mode, sums, PANEL_BYTES, dot(mode, start, rows, at, own, STRIP_BYTES))
    else:
        tile = load_tile(like, sums, PANEL_BYTES)
        for step in range(len(steps)):
            at = words + step * VECTOR_BYTES
            tile = dot(mode, tile, rows, offset + step * mode.step_bytes, at, STRIP_BYTES)
        store_tile(sums, PANEL_BYTES, tile)


@kernel
def _scale_tile(mode: Mode, task: Task, table: Address, strip: int, sums: Address) -> None:
    """Turn a tile's finished int32 sums into floats."""
    like = zeros(mode.rows, mode.strips)
    tile = to_floats(mode, load_tile(like, sums, PANEL_BYTES))
    if mode.middle and not mode.sums_runs:
        tile -= to_floats(mode, load_row(like, task.offsets + strip * _RUNS_BYTES, _RUNS_BYTES))
    store_tile(sums, PANEL_BYTES, tile * load_column(like, load_addresses(like, table), STEP_AT))


@kernel
def _add_chunk(mode: Mode, job: Product, task: Task, steps: range, is_gate: bool) -> None:
    """Multiply every tile by the packed chunk. After the last chunk, write their outputs."""
    is_last, row_bytes = steps.stop == job.steps, 4 * job.y.channels
    strips, lines = pieces(task.outputs, LANES), len(steps) * mode.step_bytes // VECTOR_BYTES + 1
    tiles, source_bytes = pieces(strips, mode.strips), job.source.row_bytes
    share, addend = pieces(lines, tiles), job.addend if job.addend.pixel_bytes else job.addend2
    for row in range(0, task.tokens, mode.rows):
        table, first = task.table + 8 * row, task.first + row
        sums = task.sums + is_gate * job.gate_offset + 4 * _OUTPUTS * row
        ahead = read_int(table) + mode.rows * source_bytes + steps.start * mode.step_bytes
        y = job.y.address + (task.image * job.y.pixels + first) * row_bytes + 4 * task.output
        added = operand_at(addend, task.image, first) + 4 * task.output if addend.address else y
        for number in range(tiles):
            strip = number * mode.strips
            for own in range(mode.rows):
                for line in range(number * share, min((number + 1) * share, lines)):
                    prefetch(ahead + own * source_bytes + line * VECTOR_BYTES)
                for line in range(strip, strip + mode.strips * (is_last and not is_gate)):
                    prefetch(y + own * row_bytes + line * VECTOR_BYTES)
                    prefetch(added + own * addend.pixel_bytes + line * VECTOR_BYTES)
            place = sums + strip // 4 * mode.rows * PANEL_BYTES + strip % 4 * VECTOR_BYTES
            _add_tile(mode, task, table, strip, steps, place)
            if mode.is_int8 and is_last:
                _scale_tile(mode, task, table, strip, place)
        tokens = range(first, min(first + mode.rows, task.first + task.tokens))
        for at in range(0, task.outputs * (is_last and not is_gate), PANEL):
            panel = sums + 4 * at * mode.rows
            finish(mode.fp32, job, panel, task.image, plain(0), tokens, task.output + at)


@kernel
def _multiply(mode: Mode, job: Product, task: Task, weights: Weights, is_gate: bool) -> None:
    chunks, outputs = pieces(job.steps, CHUNK_STEPS), range(task.output, task.output + task.outputs)
    size = round_up(pieces(job.steps, chunks), SQUARE_STEPS)
    for chunk in range(pieces(job.steps, size)):
        steps = range(chunk * size, min((chunk + 1) * size, job.steps))
        matrices.pack(mode, job, weights, outputs, steps, task.packed, task.packing)
        if mode.is_int8 and mode.middle:
            _note_offsets(mode, task, steps)
        _add_chunk(mode, job, task, steps, is_gate)


@kernel
def _task(mode: Mode, job: Product, number: int, scratch: Address) -> None:
    task: Task = new(Task)
    source = job.source
    # Consecutive tasks share their tokens, which then stay in the last cache.
    block, group = divmod(number, pieces(job.y.channels, _OUTPUTS))
    task.image, block = divmod(block, job.blocks // job.images)
    task.first, task.output = block * job.block_pixels, group * _OUTPUTS
    task.tokens = min(job.block_pixels, job.y.pixels - task.first)
    task.outputs = min(_OUTPUTS, job.y.channels - task.output)
    task.middles, task.packing = scratch, scratch + VECTOR_BYTES
    task.packed = task.packing + matrices.SCRATCH_BYTES
    task.offsets, task.sums = task.packed + _STRIPS * STRIP_BYTES, scratch + _FIXED_BYTES
    task.table = task.sums + 2 * job.gate_offset
    store_tile(task.middles, 0, to_words(mode.int8, zeros(4, 1) + mode.middle))
    first = (task.image if source.images > 1 else 0) * source.pixels + task.first
    for row in range(task.tokens + SPARE_ROWS):
        own = first + min(row, task.tokens - 1)
        write_int(task.table + 8 * row, source.rows + own * source.row_bytes)
    for is_gate in range(job.gate.address != 0, -1, -1):
        _multiply(mode, job, task, job.gate if is_gate else job.weights, is_gate != 0)


@kernel
def _plan(mode: Mode, job: Product) -> tuple[int, Address, Address]:
    layer.size_rows(mode, job.source)
    scratch = _FIXED_BYTES + 2 * job.gate_offset + 8 * (job.block_pixels + SPARE_ROWS)
    return scratch, worker(mode, norms.round_task, job.source), worker(mode, _task, job)


@kernel
def matmul(mode: Mode, info: Address, context: Address) -> Address:
    """Run the operator, and return its status."""
    call: Call = new(Call)
    job: Product = new(Product)
    begin(call, info, context)
    x = layer.read_source(call, job.source)
    if not tensor(call, plain(LayerInput.WEIGHT)).size:
        return layer.run_norm(mode.fp32, call, job, x)
    require(call, x.rank < 4, text("A matrix takes tokens, and not a map."))
    is_int8 = tensor(call, plain(LayerInput.WEIGHT_STEPS)).size != 0
    job.format, job.y.pixels = INT8 if is_int8 else BFLOAT16, job.source.pixels
    layer.read_outputs(call, job)
    matrices.read(call, job, job.weights, plain(LayerInput.WEIGHT), text("first"))
    matrices.read(call, job, job.gate, plain(LayerInput.GATE_WEIGHT), text("gate_first"))
    layer.read_ending(call, job, x)
    _divide(job)
    plan = _plan(mode.int8, job) if is_int8 else _plan(mode.bf16, job)
    return layer.run(mode.fp32, call, job, x, plan)
