"""A transformer's weights: checking a matrix, and packing a chunk of it for one task.

They are stored as ONNX Runtime's own operators read them, so that no other graph has to unpack
them. There are three layouts:

- int8 is [pieces of the outputs, inputs, outputs of a piece].
- bf16 is [inputs, outputs].
- MatMulNBits' uint8 is [outputs, blocks, bytes of a block]. Levels of four bits are scaled to int8,
  by each output's step, and those of eight bits to bf16. Either way, a word holds two steps.
"""

from ortdiffusion.runtime.kernels.calls import Call, floats, integer, plain, require, tensor, vector
from ortdiffusion.runtime.kernels.language import Address, kernel, pieces, prefetch, round_up, text
from ortdiffusion.runtime.kernels.modes import (
    BFLOAT16,
    INT8,
    LANES,
    UINT8,
    VECTOR_BYTES,
    Mode,
)
from ortdiffusion.runtime.kernels.products import Product, Weights
from ortdiffusion.runtime.kernels.tiles import (
    load,
    load_tile,
    store,
    store_tile,
    transposed,
    zeros,
)
from ortdiffusion.runtime.kernels.vectors import block_levels, load_as_words, to_words

CHUNK_STEPS = 192  # at most. With 256 outputs, they fill under half of a second cache.
STRIP_BYTES = (CHUNK_STEPS + 1) * VECTOR_BYTES  # so that strips fall in different sets of a cache
_SQUARE_BYTES, SQUARE_STEPS = LANES * VECTOR_BYTES, 2 * LANES  # of a strip's words in blocks
SCRATCH_BYTES = _SQUARE_BYTES * (1 + CHUNK_STEPS // SQUARE_STEPS)  # a square, and the scales
_MOST_INT8_CHANNELS = 1 << 16  # whose products can be summed in int32
_ROWS_AHEAD = 32


@kernel
def _tail(call: Call, index: int, first: int, count: int) -> Address:
    """Return where a vector with a float for each output has the layer's own."""
    values = floats(call, index)
    fits = values.size == 0 or values.size - first >= count
    require(call, fits, text("A gain, bias or scale doesn't fit its layer."))
    return values.address + 4 * first if values.size else 0


@kernel
def read(call: Call, job: Product, weights: Weights, index: int, attribute: Address) -> None:
    """Read a matrix and the inputs that follow it. The attribute has its first output."""
    weight, channels, is_int8 = tensor(call, index), job.source.channels, job.format == INT8
    job.steps = round_up(pieces(channels, 4 if is_int8 else 2), SQUARE_STEPS)
    if not weight.size:
        return
    first, count, width = integer(call, attribute), job.y.channels, weight.channels
    weights.address, weights.first, weights.width = weight.address, first, width
    outer, middle, scales = weight.shape[0], weight.shape[1], 0
    if weight.dtype == UINT8:
        outputs, scales = outer, outer * middle
        fits = weight.rank == 3 and width in (8, 16, 32, 64) and middle * width == 2 * job.steps
    elif is_int8:
        outputs = outer * width
        fits = weight.dtype == INT8 and weight.rank == 3 and middle == 4 * job.steps
        fits = fits and width % LANES == first % LANES == 0
    else:
        outputs = width
        fits = weight.dtype == BFLOAT16 and weight.rank == 2 and outer == channels
    fits = fits and first >= 0 and count <= outputs - first
    fits = fits and (channels <= _MOST_INT8_CHANNELS or not is_int8)
    require(call, fits, text("The weight doesn't fit the input and outputs."))
    weights.bias = _tail(call, index + 1, first, count)
    weights.steps = vector(call, index + 2, outputs * is_int8) + 4 * first * is_int8
    weights.scales = vector(call, index + 4, scales)


@kernel
def _pack_rows(
    mode: Mode, job: Product, weights: Weights, outputs: range, steps: range, to: Address
) -> None:
    """Pack a matrix that has a row for each input."""
    size, width = 4 // mode.depth, weights.width
    inputs, stride = 4 * job.steps if mode.is_int8 else job.source.channels, size * width
    first_piece, first_column = divmod(weights.first + outputs.start, width)
    for step in steps:
        row, own = step * mode.depth, to + (step - steps.start) * VECTOR_BYTES
        line, column = weights.address + (first_piece * inputs + row) * stride, first_column
        for strip, output in enumerate(range(outputs.start, outputs.stop, LANES)):
            if column == width:
                line, column = line + inputs * stride, 0
            at = line + size * column
            prefetch(at + (_ROWS_AHEAD + strip % mode.depth) * stride)
            words = load_as_words(mode, at, stride, inputs - row, outputs.stop - output)
            store(own + strip * STRIP_BYTES, LANES, words)
            column += LANES


@kernel
def _transpose(first: Address, stride: int, rows: int, count: int, to: Address) -> None:
    """Copy up to 16 words from each of up to 16 rows, as a vector for each word."""
    for row in range(LANES):
        at = first + min(row, rows - 1) * stride
        prefetch(at + LANES * stride)
        store(to + row * VECTOR_BYTES, LANES, load(at, count))
    store_tile(to, VECTOR_BYTES, transposed(load_tile(zeros(16, 1), to, VECTOR_BYTES)))


@kernel
def _pack_blocks(
    mode: Mode,
    job: Product,
    weights: Weights,
    outputs: range,
    steps: range,
    to: Address,
    scratch: Address,
) -> None:
    """Pack a matrix that has a row of blocks for each output."""
    row_bytes, block_steps = 2 * job.steps, weights.width // 2
    blocks, scales = job.steps // block_steps, scratch + _SQUARE_BYTES
    own_blocks, first_block = len(steps) // block_steps, steps.start // block_steps
    for strip, output in enumerate(range(outputs.start, outputs.stop, LANES)):
        row, rows = weights.first + output, outputs.stop - output
        for block in range(0, own_blocks, LANES):
            at = weights.scales + 4 * (row * blocks + first_block + block)
            _transpose(at, 4 * blocks, rows, own_blocks - block, scales + block * VECTOR_BYTES)
        per_step = 1 / load(weights.steps + 4 * output, rows) if mode.is_int8 else zeros(1, 1) + 1
        scale, factor, left = scales, per_step, 0
        for step in range(steps.start, steps.stop, SQUARE_STEPS):
            at = weights.address + row * row_bytes + 2 * step
            _transpose(at, row_bytes, rows, plain(LANES), scratch)
            own = to + strip * STRIP_BYTES + (step - steps.start) * VECTOR_BYTES
            for word in range(LANES):
                if left == 0:
                    factor, left = load(scale, LANES) * per_step, block_steps
                    scale += VECTOR_BYTES
                levels = block_levels(mode, load(scratch + word * VECTOR_BYTES, LANES))
                store_tile(
                    own + 2 * word * VECTOR_BYTES, VECTOR_BYTES, to_words(mode, levels * factor)
                )
                left -= 2


@kernel
def pack(
    mode: Mode,
    job: Product,
    weights: Weights,
    outputs: range,
    steps: range,
    to: Address,
    scratch: Address,
) -> None:
    """Write [strips, steps] of words. Zeros fill the last tile's strips."""
    if weights.scales:
        _pack_blocks(mode, job, weights, outputs, steps, to, scratch)
    else:
        _pack_rows(mode, job, weights, outputs, steps, to)
    strips = pieces(len(outputs), LANES)
    for strip in range(strips, round_up(strips, mode.strips)):
        for step in range(len(steps)):
            store(to + strip * STRIP_BYTES + step * VECTOR_BYTES, LANES, zeros(1, 1))
