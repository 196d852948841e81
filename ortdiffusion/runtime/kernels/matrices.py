"""A transformer's weights: checking a matrix, and packing a chunk of it for one task.

They are stored as ONNX Runtime's own operators read them, so that no other graph has to unpack
them. There are three layouts:

- int8 is [pieces of the outputs, inputs, outputs of a piece].
- bf16 is [inputs, outputs].
- MatMulNBits' uint8 is [outputs, blocks, bytes of a block]. It is rounded again: to int8 if each
  output has a step, and otherwise to bf16.

In int8 the inputs are rotated. Blocks of eight bits aren't stored so, and are rotated here.
"""

from ortdiffusion.runtime.kernels.calls import Call, floats, integer, require, tensor, vector
from ortdiffusion.runtime.kernels.language import Address, kernel, pieces, prefetch, round_up, text
from ortdiffusion.runtime.kernels.modes import (
    BFLOAT16,
    INT8,
    LANES,
    ROTATED,
    UINT8,
    VECTOR_BYTES,
    Mode,
)
from ortdiffusion.runtime.kernels.products import Product, Weights
from ortdiffusion.runtime.kernels.tiles import (
    Tile,
    butterflies,
    load,
    load_tile,
    stacked,
    store,
    store_tile,
    transposed,
    zeros,
)
from ortdiffusion.runtime.kernels.vectors import block_levels, load_as_words, to_words

CHUNK_STEPS = 192  # at most. With 256 outputs, they fill under half of a second cache.
STRIP_BYTES = (CHUNK_STEPS + 1) * VECTOR_BYTES  # so that strips fall in different sets of a cache
_WORDS_BYTES, _FLOATS_BYTES = 2 * LANES * VECTOR_BYTES, ROTATED * VECTOR_BYTES  # of one rotation
_LEAST_BLOCK = 16
SCRATCH_BYTES = _WORDS_BYTES + _FLOATS_BYTES + 4 * CHUNK_STEPS // _LEAST_BLOCK * VECTOR_BYTES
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
def _blocks(job: Product, bits: int, block: int) -> int:
    channels = job.source.channels
    count: int = pieces(round_up(channels, ROTATED) if bits == 4 else channels, block)
    return count


@kernel
def read(call: Call, job: Product, weights: Weights, index: int, attribute: Address) -> None:
    """Read a matrix and the inputs that follow it. The attribute has its first output."""
    weight, channels, is_int8 = tensor(call, index), job.source.channels, job.format == INT8
    job.steps = round_up(channels, ROTATED) // (4 if is_int8 else 2)
    if not weight.size:
        return
    first, count, width = integer(call, attribute), job.y.channels, weight.channels
    weights.address, weights.first, weights.width = weight.address, first, width
    outer, middle, scales = weight.shape[0], weight.shape[1], 0
    if weight.dtype == UINT8:
        outputs, scales = outer, outer * middle
        bits = weights.bits = integer(call, text("bits"))
        block = width * (2 if bits == 4 else 1)
        fits = weight.rank == 3 and bits in (4, 8) and block >= _LEAST_BLOCK
        fits = fits and ROTATED % block == 0 and middle == _blocks(job, bits, block)
        fits = fits and (is_int8 or bits == 8)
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
def _from_four_bits(
    mode: Mode, block: int, words: Address, scales: Address, factor: Tile, to: Address
) -> None:
    """Make the words of one rotation's weights."""
    for number in range(ROTATED // block):
        scale = load(scales + number * VECTOR_BYTES, LANES) * factor
        for word in range(number * block // 8, (number + 1) * block // 8):
            levels = block_levels(load(words + word * VECTOR_BYTES, LANES), 4)
            store_tile(to + 2 * word * VECTOR_BYTES, VECTOR_BYTES, to_words(mode, levels * scale))


@kernel
def _from_eight_bits(
    mode: Mode, block: int, words: Address, scales: Address, factor: Tile, to: Address
) -> None:
    """Make the words of one rotation's weights, by way of floats that follow `words`."""
    four, floats = zeros(4, 1), words + _WORDS_BYTES
    for number in range(ROTATED // block):
        scale = load(scales + number * VECTOR_BYTES, LANES) * factor
        for channel in range(number * block, (number + 1) * block, 8):
            own = words + channel // 4 * VECTOR_BYTES
            first, second = load(own, LANES), load(own + VECTOR_BYTES, LANES)
            tile = stacked(block_levels(first, 8), block_levels(second, 8)) * scale
            tile = butterflies(tile) if mode.is_int8 else tile
            store_tile(floats + channel * VECTOR_BYTES, VECTOR_BYTES, tile)
    for apart in (8, 32):
        for group in range(ROTATED // 4 if mode.is_int8 else 0):
            at, stride = (
                floats + (group + 3 * (group & -apart)) * VECTOR_BYTES,
                apart * VECTOR_BYTES,
            )
            store_tile(at, stride, butterflies(load_tile(four, at, stride)))
    for channel in range(0, ROTATED, 4):
        tile = load_tile(four, floats + channel * VECTOR_BYTES, VECTOR_BYTES)
        store_tile(to + channel // mode.depth * VECTOR_BYTES, VECTOR_BYTES, to_words(mode, tile))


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
    bits, scales = weights.bits, scratch + _WORDS_BYTES + _FLOATS_BYTES
    start, stop, block = (
        steps.start * mode.depth,
        steps.stop * mode.depth,
        8 * weights.width // bits,
    )
    blocks = _blocks(job, bits, block)
    row_words = blocks * weights.width // 4
    for strip, output in enumerate(range(outputs.start, outputs.stop, LANES)):
        row, rows = weights.first + output, outputs.stop - output
        for own, first in enumerate(range(start // block, stop // block, LANES)):
            at = weights.scales + 4 * (row * blocks + first)
            _transpose(at, 4 * blocks, rows, blocks - first, scales + own * LANES * VECTOR_BYTES)
        factor = zeros(1, 1) + 1
        if mode.is_int8:
            factor = (1 if bits == 4 else ROTATED**-0.5) / load(weights.steps + 4 * output, rows)
        for channel in range(start, stop, ROTATED):
            for square in range(bits // 4):
                word = channel * bits // 32 + square * LANES
                at, own = weights.address + 4 * (row * row_words + word), square * LANES
                _transpose(at, 4 * row_words, rows, row_words - word, scratch + own * VECTOR_BYTES)
            own_scales = scales + (channel - start) // block * VECTOR_BYTES
            words = to + strip * STRIP_BYTES + (channel - start) // mode.depth * VECTOR_BYTES
            if bits == 4:
                _from_four_bits(mode.int8, block, scratch, own_scales, factor, words)
            else:
                _from_eight_bits(mode, block, scratch, own_scales, factor, words)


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
