"""The `Attention` operator, which never holds more than a block of its scores.

The softmax is computed as the keys go by (Dao et al. 2022). Queries lie along a vector's lanes, so
nothing is summed across them. Before they are rounded, queries, keys and values lose their means,
which are often most of their size and can be accounted for exactly (Zhang et al. 2024). In integers
each query and key has its own scale, and each block of keys its own for the values and weights.
"""

import math

from ortdiffusion.runtime.kernels.calls import (
    Call,
    begin,
    floats,
    in_parallel,
    integer,
    output,
    plain,
    require,
    worker,
    workspace,
)
from ortdiffusion.runtime.kernels.language import (
    Address,
    kernel,
    new,
    pieces,
    prefetch,
    read_float,
    record,
    round_up,
    sqrt,
    text,
    write_float,
)
from ortdiffusion.runtime.kernels.modes import ATTENTION_BLOCK as _BLOCK
from ortdiffusion.runtime.kernels.modes import (
    LANES,
    PANEL_BYTES,
    VECTOR_BYTES,
    Mode,
)
from ortdiffusion.runtime.kernels.norms import LOG2_E, TINY
from ortdiffusion.runtime.kernels.rotary import Tokens, place, read_rotation, read_tokens
from ortdiffusion.runtime.kernels.signatures import AttentionInput, Output
from ortdiffusion.runtime.kernels.tiles import (
    Tile,
    column_maxima,
    lane_sum,
    load,
    load_column,
    load_tile,
    maximum,
    minimum,
    store,
    store_tile,
    transposed,
    zeros,
)
from ortdiffusion.runtime.kernels.vectors import dot, exp2, exp2_levels, to_floats, to_words

_SAMPLES = 63  # tokens that stand for all. With 64 they could lie in one column of the image.
_CACHED_BYTES = 1 << 19  # if all heads' keys and values take no more, a task does every head
_WEIGHT_LEVELS, _VALUE_LEVELS = 16000, 2047.0  # in int16, so that a block's sum fits in int32
_HIDDEN = -1e30  # the least bias. A block of infinite ones would have no peak.


@record
class Job:
    queries: Tokens
    keys: Tokens
    values: Tokens
    y: Address
    heads: int  # of the queries, several of which may share their keys and values
    depth: int
    int16_levels: float  # of queries and keys, so that a score fits in int32
    bias: Address  # [images, heads, queries, keys], with these strides. One that is shared has 0.
    bias_image_bytes: int
    bias_head_bytes: int
    bias_query_bytes: int
    task_heads: int
    threads: int
    # Each head has these, at these offsets in its `head_bytes` of `packed`.
    packed: Address
    head_bytes: int
    key_words: int  # [strips of 16 keys, steps of the depth, 16]
    key_terms: int  # [strips, 3, 16]: the steps, and what the queries' zero and mean add
    value_words: int  # [blocks, strips of 16 channels, steps of the keys, 16]
    value_steps: int  # [blocks, channels]
    means: int  # [3, channels]: of the queries, keys and values


@record
class Part:
    """Some queries of one head. All but its packed keys and values are in a thread's scratch."""

    packed: Address
    queries: Address  # [strips, steps of the depth, 16]
    scales: Address  # [queries]
    ones: Address  # a word, to sum the weights with
    scores: Address  # [keys of a block, queries], and then their weights
    sums: Address  # [channels, queries]
    placed: Address  # [16 queries, depth], and at other times a square of the bias


@kernel
def _own_head(job: Job, tokens: Tokens, head: int) -> tuple[int, int]:
    """Return the image and head of the tokens that a head, counted through the batch, reads."""
    image, own = divmod(head, job.heads)
    return image, own * tokens.heads // job.heads


@kernel
def _head_of(job: Job, tokens: Tokens, head: int) -> Address:
    """Return the address of a head's first token."""
    image, own = _own_head(job, tokens, head)
    return tokens.address + 4 * (image * tokens.count * tokens.heads + own) * job.depth


@kernel
def _write_mean(job: Job, tokens: Tokens, head: int, to: Address, scratch: Address) -> None:
    """Write the median of three samples' means, which one huge token can't move."""
    (image, own), stride = _own_head(job, tokens, head), 4 * job.depth
    for sample in range(_SAMPLES):
        place(tokens, image, sample * tokens.count // _SAMPLES, own, scratch + sample * stride)
    for channel in range(0, job.depth, LANES):
        a, b, c = zeros(1, 1), zeros(1, 1), zeros(1, 1)
        for sample in range(_SAMPLES):
            a, b, c = b, c, a + load(scratch + sample * stride + 4 * channel, job.depth - channel)
        median = maximum(minimum(a, b), minimum(maximum(a, b), c))
        store(to + 4 * channel, LANES, median * (3 / _SAMPLES))


@kernel
def _centre(
    job: Job, first: Address, stride: int, count: int, mean: Address, channel: int, to: Address
) -> None:
    """Copy 16 channels of some tokens, less their mean. Zeros fill them up to a multiple of 16."""
    middle = load(mean + 4 * channel, LANES)
    for row in range(round_up(count, LANES)):
        x = zeros(1, 1)
        if row < count:
            x = load(first + row * stride + 4 * channel, job.depth - channel) - middle
        store(to + row * VECTOR_BYTES, LANES, x)


@kernel
def _as_lanes(
    job: Job, tokens: Tokens, head: int, rows: range, mean: Address, to: Address, placed: Address
) -> None:
    """Copy up to 16 tokens, normed, rotated and less their mean, as a vector for each channel."""
    stride = 4 * tokens.heads * job.depth
    first = _head_of(job, tokens, head) + rows.start * stride
    if tokens.cos:
        (image, own), first, stride = _own_head(job, tokens, head), placed, 4 * job.depth
        for row, token in enumerate(rows):
            place(tokens, image, token, own, placed + row * stride)
    for channel in range(0, job.depth, LANES):
        square = to + channel * VECTOR_BYTES
        _centre(job, first, stride, len(rows), mean, channel, square)
        store_tile(square, VECTOR_BYTES, transposed(load_tile(zeros(16, 1), square, VECTOR_BYTES)))


@kernel
def _round(mode: Mode, x: Address, rows: int, most: float, zero: int, to: Address) -> Tile:
    """Pack vectors as words, and return each lane's step, or NaN if some of it isn't finite.

    `most` is the largest level in int16. With a `zero`, int8 levels are unsigned.
    """
    peaks, poison = zeros(1, 1) + TINY, zeros(1, 1)
    for row in range(rows):
        values = load(x + row * VECTOR_BYTES, LANES)
        peaks, poison = maximum(maximum(values, 0 - values), peaks), poison + values * 0
    if mode.is_int8:
        most = 127 if zero else mode.signed_levels
    steps = peaks / most if mode.is_integer else zeros(1, 1) + 1
    per_step = 1 / steps
    for row in range(0, rows, 4):
        levels = load_tile(zeros(4, 1), x + row * VECTOR_BYTES, VECTOR_BYTES)
        words = to + row // mode.depth * VECTOR_BYTES
        store_tile(words, VECTOR_BYTES, to_words(mode, levels * per_step + zero * mode.is_int8))
    return steps + poison


@kernel
def _pack_keys(mode: Mode, job: Job, head: int, own: Address, scratch: Address) -> float:
    """Pack one head's keys. Return 0, or NaN if one of them isn't finite."""
    count, rows, channels = job.keys.count, round_up(job.depth, 4), round_up(job.depth, LANES)
    query_mean, key_mean, poison = own + job.means, own + job.means + 4 * channels, zeros(1, 1)
    zero_words = scratch + channels * VECTOR_BYTES
    store_tile(zero_words, VECTOR_BYTES, to_words(mode, zeros(4, 1) + mode.middle))
    for key in range(0, count, LANES):
        keys = range(key, min(key + LANES, count))
        _as_lanes(job, job.keys, head, keys, key_mean, scratch, zero_words + PANEL_BYTES)
        words = own + job.key_words + key // LANES * (rows // mode.depth) * VECTOR_BYTES
        steps = _round(mode, scratch, rows, job.int16_levels, plain(0), words)
        from_mean, from_zero = zeros(1, 1), zeros(1, 1)
        for channel in range(job.depth):
            mean = read_float(query_mean + 4 * channel)
            from_mean += load(scratch + channel * VECTOR_BYTES, LANES) * mean
        for step in range(rows // 4 if mode.is_int8 else 0):
            levels = words + step * VECTOR_BYTES
            from_zero = dot(mode.for_layers, from_zero, zero_words, 0, levels, 0)
        terms = own + job.key_terms + 12 * key
        store(terms, LANES, steps)
        store(terms + VECTOR_BYTES, LANES, 0 - to_floats(mode, from_zero) * steps)
        store(terms + 2 * VECTOR_BYTES, LANES, from_mean * (LOG2_E / sqrt(job.depth)))
        for lane in range(count - key, LANES):
            write_float(terms + 2 * VECTOR_BYTES + 4 * lane, -math.inf)
        poison += steps * 0
    total: float = lane_sum(poison)
    return total


@kernel
def _pack_task(mode: Mode, job: Job, head: int, scratch: Address) -> None:
    """Pack one head's keys and values."""
    own, count = job.packed + head * job.head_bytes, job.keys.count
    values, stride = _head_of(job, job.values, head), 4 * job.values.heads * job.depth
    channels, means = round_up(job.depth, LANES), own + job.means
    value_mean = means + 8 * channels
    _write_mean(job, job.queries, head, means, scratch)
    _write_mean(job, job.keys, head, means + 4 * channels, scratch)
    _write_mean(job, job.values, head, value_mean, scratch)
    poison = _pack_keys(mode, job, head, own, scratch)
    for first in range(0, count, _BLOCK):
        block = range(first, min(first + _BLOCK, count))
        for channel in range(0, channels, LANES):
            _centre(job, values + first * stride, stride, len(block), value_mean, channel, scratch)
            place = first // _BLOCK * channels + channel
            words = own + job.value_words + 4 * place * (_BLOCK // mode.depth)
            steps = _round(mode, scratch, round_up(len(block), 4), _VALUE_LEVELS, plain(0), words)
            store(own + job.value_steps + 4 * place, LANES, steps)
    for at in range(value_mean, value_mean + 4 * channels, VECTOR_BYTES):
        store(at, LANES, load(at, LANES) + poison)  # a key that isn't finite spoils every output


@kernel
def _score(mode: Mode, job: Job, part: Part, keys: range) -> Tile:
    """Write a block's scores, in base 2, and return each query's largest."""
    steps, line_bytes = round_up(job.depth, 4) // mode.depth, mode.strips * VECTOR_BYTES
    like, line = zeros(4, mode.strips), zeros(1, mode.strips)
    all_words, all_terms = part.packed + job.key_words, part.packed + job.key_terms
    queries, scales, scores, peaks = part.queries, part.scales, part.scores, line - math.inf
    for key in range(keys.start, keys.stop, 4):
        strip, lane, tile = key >> 4, 4 * (key & 15), like
        words = all_words + strip * steps * VECTOR_BYTES + lane
        terms = all_terms + 3 * strip * VECTOR_BYTES + lane
        for step in range(steps):
            at = step * VECTOR_BYTES
            tile = dot(mode, tile, words, at, queries + at, steps * VECTOR_BYTES)
        tile = to_floats(mode, tile)
        if mode.is_integer:
            tile = tile * load_column(like, terms, 0) + load_column(like, terms, VECTOR_BYTES)
        tile = tile * load_tile(line, scales, 0) + load_column(like, terms, 2 * VECTOR_BYTES)
        store_tile(scores + (key - keys.start) * line_bytes, line_bytes, tile)
        peaks = maximum(column_maxima(tile), peaks)
    return peaks


@kernel
def _add_bias(mode: Mode, job: Job, part: Part, head: int, queries: range, keys: range) -> Tile:
    """Add the bias to a block's scores, and return each query's largest."""
    image, own = divmod(head, job.heads)
    bias = job.bias + image * job.bias_image_bytes + own * job.bias_head_bytes
    square, line_bytes, line = part.placed, mode.strips * VECTOR_BYTES, zeros(1, mode.strips)
    for strip in range(mode.strips):
        for key in range(keys.start, keys.stop, LANES):
            for lane in range(LANES):
                query = min(queries.start + strip * LANES + lane, queries.stop - 1)
                terms = load(bias + query * job.bias_query_bytes + 4 * key, keys.stop - key)
                store(square + lane * VECTOR_BYTES, LANES, maximum(_HIDDEN, terms) * LOG2_E)
            scores = part.scores + (key - keys.start) * line_bytes + strip * VECTOR_BYTES
            terms = transposed(load_tile(zeros(16, 1), square, VECTOR_BYTES))
            store_tile(scores, line_bytes, load_tile(terms, scores, line_bytes) + terms)
    peaks = line - math.inf
    for key in range(len(keys)):
        peaks = maximum(load_tile(line, part.scores + key * line_bytes, 0), peaks)
    return peaks


@kernel
def _weigh(mode: Mode, part: Part, count: int, peaks: Tile) -> Tile:
    """Replace a block's scores by weights relative to these peaks, and return their sums."""
    scores, line_bytes = part.scores, mode.strips * VECTOR_BYTES
    for key in range(0, count, 4):
        tile = load_tile(zeros(4, mode.strips), scores + key * line_bytes, line_bytes) - peaks
        weights = exp2_levels(mode, tile) if mode.is_int8 else exp2(mode, tile, 3)
        if mode.is_integer and not mode.is_int8:
            weights *= _WEIGHT_LEVELS
        store_tile(scores + key // mode.depth * line_bytes, line_bytes, to_words(mode, weights))
    totals = zeros(1, mode.strips)
    for step in range(round_up(count, 4) // mode.depth):
        totals = dot(mode, totals, part.ones, 0, scores + step * line_bytes, VECTOR_BYTES)
    return to_floats(mode, totals)


@kernel
def _add_values(mode: Mode, job: Job, part: Part, keys: range, kept: Tile, added: Tile) -> None:
    """Set the sums to `sums * kept + weights @ values * added`."""
    like, line_bytes = zeros(4, mode.strips), mode.strips * VECTOR_BYTES
    place = keys.start // _BLOCK * round_up(job.depth, LANES)
    all_words = part.packed + job.value_words
    value_steps = part.packed + job.value_steps + 4 * place
    weights, sums, steps = part.scores, part.sums, round_up(len(keys), 4) // mode.depth
    for channel in range(0, job.depth, 4):
        strip = all_words + 4 * (place + (channel & -LANES)) * (_BLOCK // mode.depth)
        words, tile, at = strip + 4 * (channel & 15), like, sums + channel * line_bytes
        for step in range(steps):
            line = weights + step * line_bytes
            tile = dot(mode, tile, words, step * VECTOR_BYTES, line, VECTOR_BYTES)
        tile = to_floats(mode, tile) * load_column(like, value_steps, 4 * channel)
        store_tile(at, line_bytes, tile * added + load_tile(like, at, line_bytes) * kept)


@kernel
def _pack_queries(mode: Mode, job: Job, part: Part, head: int, own: range) -> None:
    rows = round_up(job.depth, 4)
    for strip in range(mode.strips):
        start = min(own.start + strip * LANES, own.stop - 1)
        queries = range(start, min(start + LANES, own.stop))
        _as_lanes(job, job.queries, head, queries, part.packed + job.means, part.sums, part.placed)
        words = part.queries + strip * (rows // mode.depth) * VECTOR_BYTES
        steps = _round(mode, part.sums, rows, job.int16_levels, plain(mode.middle), words)
        store(part.scales + strip * VECTOR_BYTES, LANES, steps * (LOG2_E / sqrt(job.depth)))


@kernel
def _write_outputs(mode: Mode, job: Job, part: Part, y: Address, own: range) -> None:
    """Write the sums times the scales, with a row for each query again."""
    depth, stride, line_bytes = job.depth, 4 * job.heads * job.depth, mode.strips * VECTOR_BYTES
    means, square = part.packed + job.means + 8 * round_up(depth, LANES), part.scores
    for start in range(own.start, own.stop, LANES):
        at = 4 * (start - own.start)
        for channel in range(0, depth, LANES):
            sums = load_tile(zeros(16, 1), part.sums + channel * line_bytes + at, line_bytes)
            store_tile(square, VECTOR_BYTES, transposed(sums * load(part.scales + at, LANES)))
            mean = load(means + 4 * channel, LANES)
            for row in range(min(LANES, own.stop - start)):
                values = load(square + row * VECTOR_BYTES, LANES) + mean
                store(y + (start + row) * stride + 4 * channel, depth - channel, values)


@kernel
def _attend(mode: Mode, job: Job, head: int, first: int, scratch: Address) -> None:
    """Write one head's outputs for as many queries as a tile is wide."""
    width, line_bytes, line = mode.strips * LANES, mode.strips * VECTOR_BYTES, zeros(1, mode.strips)
    channels, own = round_up(job.depth, LANES), range(first, min(first + width, job.queries.count))
    part: Part = new(Part)
    part.packed, part.scales = job.packed + head * job.head_bytes, scratch
    part.ones, part.scores = scratch + PANEL_BYTES, scratch + 2 * PANEL_BYTES
    part.sums = part.scores + _BLOCK * line_bytes
    part.queries = part.sums + channels * line_bytes
    part.placed = part.queries + channels * line_bytes
    _pack_queries(mode, job, part, head, own)
    store_tile(part.ones, VECTOR_BYTES, to_words(mode, zeros(4, 1) + 1))
    for channel in range(channels):
        store_tile(part.sums + channel * line_bytes, 0, line)

    tokens, stride = _head_of(job, job.queries, head), 4 * job.heads * job.depth
    y = job.y + (tokens - job.queries.address)
    blocks, peaks, totals = pieces(job.keys.count, _BLOCK), line - math.inf, line
    share = pieces(width, blocks)
    for block in range(blocks):
        # One head's tokens lie too far apart for the CPU to foresee them.
        for row in range(first + block * share, first + min((block + 1) * share, width)):
            for offset in range(0, 4 * job.depth + VECTOR_BYTES - 4, VECTOR_BYTES):
                prefetch(tokens + (row + job.threads * width) * stride + offset)
                prefetch(y + row * stride + offset)
        keys = range(block * _BLOCK, min((block + 1) * _BLOCK, job.keys.count))
        block_peaks = _score(mode, job, part, keys)
        if job.bias:
            block_peaks = _add_bias(mode, job, part, head, own, keys)
        block_totals = _weigh(mode, part, len(keys), block_peaks)
        new_peaks = maximum(block_peaks, peaks)
        kept, added = exp2(mode, peaks - new_peaks, 5), exp2(mode, block_peaks - new_peaks, 5)
        peaks, totals = new_peaks, totals * kept + block_totals * added
        _add_values(mode, job, part, keys, kept, added)
    poison = load_tile(line, part.scales, 0) * 0  # NaN for a query that isn't finite
    store_tile(part.scales, 0, 1 / totals + poison)
    _write_outputs(mode, job, part, y, own)


@kernel
def _attend_task(mode: Mode, job: Job, task: int, scratch: Address) -> None:
    group, part = divmod(task, pieces(job.queries.count, mode.strips * LANES))
    for head in range(group * job.task_heads, (group + 1) * job.task_heads):
        _attend(mode, job, head, part * mode.strips * LANES, scratch)


@kernel
def _run(mode: Mode, call: Call, job: Job, images: int) -> None:
    channels, keys = round_up(job.depth, LANES), round_up(job.keys.count, _BLOCK)
    words = 4 * keys * channels // mode.depth
    job.key_terms, job.value_words = words, words + 12 * keys
    job.value_steps = job.value_words + words
    job.means = job.value_steps + 4 * keys // _BLOCK * channels
    job.head_bytes, heads = job.means + 12 * channels, images * job.heads
    job.packed = workspace(call, heads * job.head_bytes, (2 + _BLOCK + 3 * channels) * PANEL_BYTES)
    in_parallel(call, worker(mode, _pack_task, job), job, heads)
    job.task_heads = job.heads if job.heads * job.head_bytes <= _CACHED_BYTES else 1
    job.threads = call.threads
    tasks = heads // job.task_heads * pieces(job.queries.count, mode.strips * LANES)
    in_parallel(call, worker(mode, _attend_task, job), job, tasks)


@kernel
def _read_bias(call: Call, job: Job, images: int) -> None:
    bias = floats(call, plain(AttentionInput.BIAS))
    own_images, heads, queries, keys, _ = bias.shape
    fits = bias.rank == 4 and own_images in (1, images) and heads in (1, job.heads)
    fits = fits and queries in (1, job.queries.count) and keys == job.keys.count
    require(call, bias.size == 0 or fits, text("The bias doesn't fit the scores."))
    job.bias, job.bias_query_bytes = bias.address, 4 * keys * (queries > 1)
    job.bias_head_bytes = 4 * keys * queries * (heads > 1)
    job.bias_image_bytes = 4 * keys * queries * heads * (own_images > 1)


@kernel
def attention(
    formats: tuple[int, int], first: Mode, second: Mode, info: Address, context: Address
) -> Address:
    """Run the operator in the mode for one of two formats, and return its status."""
    call: Call = new(Call)
    job: Job = new(Job)
    begin(call, info, context)
    queries = floats(call, plain(AttentionInput.QUERIES))
    keys = floats(call, plain(AttentionInput.KEYS))
    values = floats(call, plain(AttentionInput.VALUES))
    images, width = queries.shape[0], queries.channels
    job.heads, format = integer(call, text("num_heads")), integer(call, text("format"))
    fits = job.heads > 0 and width % job.heads == 0
    require(call, fits, text("The heads don't divide the channels."))
    require(call, format in formats, text("The format is unknown."))
    job.depth = width // job.heads
    job.int16_levels = sqrt(2**30 / (job.depth + 1))
    read_tokens(call, job.queries, queries, job.depth)
    read_tokens(call, job.keys, keys, job.depth)
    read_tokens(call, job.values, values, job.depth)
    fits = keys.shape == values.shape and keys.shape[0] == images
    fits = fits and job.keys.heads > 0 and job.heads % job.keys.heads == 0
    require(call, fits, text("The queries, keys and values don't fit each other."))
    read_rotation(call, job.queries, plain(AttentionInput.QUERY_GAIN), images)
    read_rotation(call, job.keys, plain(AttentionInput.KEY_GAIN), images)
    _read_bias(call, job, images)
    job.y = output(call, plain(Output.Y), queries.rank, (images, job.queries.count, width, width))
    if call.status == 0 and format == formats[0]:
        _run(first, call, job, images)
    elif call.status == 0:
        _run(second, call, job, images)
    return call.status
