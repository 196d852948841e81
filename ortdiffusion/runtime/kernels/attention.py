"""The `Attention` operator, in int8 or bf16, which never holds more than a block of its scores.

The softmax is computed as the keys go by (Dao et al. 2022). Queries lie along a vector's lanes, so
nothing is summed across them. Before they are rounded, queries, keys and values lose their means,
which are often most of their size and can be accounted for exactly (Zhang et al. 2024). In int8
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
from ortdiffusion.runtime.kernels.modes import BFLOAT16, INT8, LANES, VECTOR_BYTES, Mode
from ortdiffusion.runtime.kernels.norms import LOG2_E, TINY
from ortdiffusion.runtime.kernels.signatures import Output
from ortdiffusion.runtime.kernels.vectors import (
    Tile,
    column_maxima,
    dot,
    exp2,
    lane_sum,
    load,
    load_column,
    load_tile,
    maximum,
    store,
    store_tile,
    to_floats,
    to_words,
    transposed,
    zeros,
)

_SAMPLES = 64  # tokens, whose mean stands for that of all
_WEIGHT_LEVELS = 254  # in int8, which leaves room for `exp2`'s error
_CACHED_BYTES = 1 << 19  # if all heads' keys and values take no more, a task does every head
_ZERO = 128  # the level of a query's zero
_LINE_BYTES = 4 * VECTOR_BYTES  # of a row of the widest tile


@record
class Job:
    queries: Address
    keys: Address
    values: Address
    y: Address
    query_count: int
    key_count: int
    heads: int
    depth: int
    task_heads: int
    threads: int
    # Each head has these, at these offsets in its `head_bytes` of `packed`.
    packed: Address
    head_bytes: int
    key_words: int  # [strips of 16 keys, steps of the depth, 16]
    key_terms: (
        int  # [strips, 3, 16]: the steps, what the queries' zero adds, and what their mean does
    )
    value_words: int  # [blocks, strips of 16 channels, steps of the keys, 16]
    value_steps: int  # [blocks, channels]
    means: int  # [3, channels]: of the queries, keys and values


@kernel
def _head_of(job: Job, tokens: Address, count: int, head: int) -> Address:
    """Return the address of a head's first token. Heads are numbered through the batch."""
    image, own = divmod(head, job.heads)
    return tokens + 4 * (image * count * job.heads + own) * job.depth


@kernel
def _write_mean(job: Job, tokens: Address, count: int, to: Address) -> None:
    spacing = count // _SAMPLES | 1  # odd, or all might lie in one column of the image
    samples, stride = pieces(count, spacing), 4 * job.heads * job.depth
    for channel in range(0, job.depth, LANES):
        total = zeros(1, 1)
        for sample in range(samples):
            total += load(tokens + sample * spacing * stride + 4 * channel, job.depth - channel)
        store(to + 4 * channel, LANES, total / samples)


@kernel
def _centre(
    job: Job, tokens: Address, rows: range, mean: Address, channel: int, to: Address
) -> None:
    """Copy 16 channels of some tokens, less their mean. Zeros fill them up to a multiple of 16."""
    stride, middle = 4 * job.heads * job.depth, load(mean + 4 * channel, LANES)
    for row in range(round_up(len(rows), LANES)):
        x = zeros(1, 1)
        if row < len(rows):
            x = (
                load(tokens + (rows.start + row) * stride + 4 * channel, job.depth - channel)
                - middle
            )
        store(to + row * VECTOR_BYTES, LANES, x)


@kernel
def _as_lanes(job: Job, tokens: Address, rows: range, mean: Address, to: Address) -> None:
    """Copy up to 16 tokens, less their mean, as a vector for each channel."""
    for channel in range(0, job.depth, LANES):
        square = to + channel * VECTOR_BYTES
        _centre(job, tokens, rows, mean, channel, square)
        store_tile(square, VECTOR_BYTES, transposed(load_tile(zeros(16, 1), square, VECTOR_BYTES)))


@kernel
def _round(mode: Mode, x: Address, rows: int, zero: int, to: Address) -> Tile:
    """Pack vectors as words, and return each lane's step, or NaN if some of it isn't finite.

    With a `zero`, int8 levels are unsigned.
    """
    peaks, poison = zeros(1, 1) + TINY, zeros(1, 1)
    for row in range(rows):
        values = load(x + row * VECTOR_BYTES, LANES)
        peaks, poison = maximum(maximum(values, 0 - values), peaks), poison + values * 0
    steps = peaks / (127 if zero else mode.signed_levels) if mode.is_int8 else zeros(1, 1) + 1
    per_step = 1 / steps
    for row in range(0, rows, 4):
        levels = load_tile(zeros(4, 1), x + row * VECTOR_BYTES, VECTOR_BYTES)
        words = to + row // mode.depth * VECTOR_BYTES
        store_tile(words, VECTOR_BYTES, to_words(mode, levels * per_step + zero * mode.is_int8))
    return steps + poison


@kernel
def _pack_task(mode: Mode, job: Job, head: int, scratch: Address) -> None:
    """Pack one head's keys and values."""
    own, count, channels = (
        job.packed + head * job.head_bytes,
        job.key_count,
        round_up(job.depth, LANES),
    )
    keys, values = _head_of(job, job.keys, count, head), _head_of(job, job.values, count, head)
    query_mean, rows = own + job.means, round_up(job.depth, 4)
    key_mean, value_mean = query_mean + 4 * channels, query_mean + 8 * channels
    _write_mean(job, _head_of(job, job.queries, job.query_count, head), job.query_count, query_mean)
    _write_mean(job, keys, count, key_mean)
    _write_mean(job, values, count, value_mean)
    poison, signed = zeros(1, 1), plain(0)
    zero_words = scratch + max(channels, _BLOCK) * VECTOR_BYTES
    store_tile(zero_words, VECTOR_BYTES, to_words(mode, zeros(4, 1) + _ZERO))
    for key in range(0, count, LANES):
        _as_lanes(job, keys, range(key, min(key + LANES, count)), key_mean, scratch)
        words = own + job.key_words + key // LANES * (rows // mode.depth) * VECTOR_BYTES
        steps = _round(mode, scratch, rows, signed, words)
        from_mean, from_zero = zeros(1, 1), zeros(1, 1)
        for channel in range(job.depth):
            from_mean += load(scratch + channel * VECTOR_BYTES, LANES) * read_float(
                query_mean + 4 * channel
            )
        for step in range(rows // 4 if mode.is_int8 else 0):
            from_zero = dot(
                mode.for_layers, from_zero, zero_words, 0, words + step * VECTOR_BYTES, 0
            )
        terms = own + job.key_terms + 12 * key
        store(terms, LANES, steps)
        store(terms + VECTOR_BYTES, LANES, 0 - to_floats(mode, from_zero) * steps)
        store(terms + 2 * VECTOR_BYTES, LANES, from_mean * (LOG2_E / sqrt(job.depth)))
        for lane in range(count - key, LANES):
            write_float(terms + 2 * VECTOR_BYTES + 4 * lane, -math.inf)
        poison += steps * 0
    for first in range(0, count, _BLOCK):
        block = range(first, min(first + _BLOCK, count))
        for channel in range(0, channels, LANES):
            _centre(job, values, block, value_mean, channel, scratch)
            place = first // _BLOCK * channels + channel
            words = own + job.value_words + 4 * place * (_BLOCK // mode.depth)
            steps = _round(mode, scratch, round_up(len(block), 4), signed, words)
            store(own + job.value_steps + 4 * place, LANES, steps)
    for channel in range(0, channels, LANES):  # a key that isn't finite spoils every output
        store(
            value_mean + 4 * channel,
            LANES,
            load(value_mean + 4 * channel, LANES) + lane_sum(poison),
        )


@kernel
def _score(
    mode: Mode, job: Job, own: Address, keys: range, queries: Address, scales: Address, to: Address
) -> Tile:
    """Write a block's scores, in base 2, and return each query's largest."""
    steps, line = round_up(job.depth, 4) // mode.depth, zeros(1, mode.strips)
    like, peaks, all_words, all_terms = (
        zeros(4, mode.strips),
        line - math.inf,
        own + job.key_words,
        own + job.key_terms,
    )
    for key in range(keys.start, keys.stop, 4):
        strip, lane, tile = key >> 4, 4 * (key & 15), like
        words, terms = (
            all_words + strip * steps * VECTOR_BYTES + lane,
            all_terms + 3 * strip * VECTOR_BYTES + lane,
        )
        for step in range(steps):
            at = step * VECTOR_BYTES
            tile = dot(mode, tile, words, at, queries + at, steps * VECTOR_BYTES)
        tile = to_floats(mode, tile)
        if mode.is_int8:
            tile = tile * load_column(like, terms, 0) + load_column(like, terms, VECTOR_BYTES)
        tile = tile * load_tile(line, scales, 0) + load_column(like, terms, 2 * VECTOR_BYTES)
        store_tile(
            to + (key - keys.start) * mode.strips * VECTOR_BYTES, mode.strips * VECTOR_BYTES, tile
        )
        peaks = maximum(column_maxima(tile), peaks)
    return peaks


@kernel
def _attend(mode: Mode, job: Job, head: int, first: int, scratch: Address) -> None:
    """Write one head's outputs for as many queries as a tile is wide."""
    width, line_bytes = mode.strips * LANES, mode.strips * VECTOR_BYTES
    own, depth = job.packed + head * job.head_bytes, job.depth
    channels, rows, last = (
        round_up(depth, LANES),
        round_up(depth, 4),
        min(first + width, job.query_count),
    )
    scales, ones, scores = scratch, scratch + _LINE_BYTES, scratch + 2 * _LINE_BYTES
    sums = scores + _BLOCK * line_bytes
    queries = sums + channels * line_bytes
    tokens = _head_of(job, job.queries, job.query_count, head)
    for strip in range(mode.strips):
        start = min(first + strip * LANES, last - 1)
        _as_lanes(job, tokens, range(start, min(start + LANES, last)), own + job.means, sums)
        words = queries + strip * (rows // mode.depth) * VECTOR_BYTES
        steps = _round(mode, sums, rows, plain(_ZERO), words)
        store(scales + strip * VECTOR_BYTES, LANES, steps * (LOG2_E / sqrt(depth)))
    line, like = zeros(1, mode.strips), zeros(4, mode.strips)
    store_tile(ones, VECTOR_BYTES, to_words(mode, zeros(4, 1) + 1))
    for channel in range(channels):
        store_tile(sums + channel * line_bytes, 0, line)

    y, stride = _head_of(job, job.y, job.query_count, head), 4 * job.heads * depth
    share = pieces(width, pieces(job.key_count, _BLOCK))
    peaks, totals = line - math.inf, line
    for start in range(0, job.key_count, _BLOCK):
        # One head's tokens lie too far apart for the CPU to foresee them.
        for row in range(start // _BLOCK * share, min((start // _BLOCK + 1) * share, width)):
            for offset in range(0, 4 * depth + VECTOR_BYTES - 4, VECTOR_BYTES):
                prefetch(tokens + (first + job.threads * width + row) * stride + offset)
                prefetch(y + (first + row) * stride + offset)
        keys = range(start, min(start + _BLOCK, job.key_count))
        block_peaks, block_totals = _score(mode, job, own, keys, queries, scales, scores), line
        count = round_up(len(keys), 4) // mode.depth
        # The weights take the scores' place. They are relative to the block's own largest score.
        for key in range(0, len(keys), 4):
            tile = load_tile(like, scores + key * line_bytes, line_bytes) - block_peaks
            weights = exp2(mode, tile, 2, _WEIGHT_LEVELS) if mode.is_int8 else exp2(mode, tile, 3)
            store_tile(scores + key // mode.depth * line_bytes, line_bytes, to_words(mode, weights))
        for step in range(count):
            block_totals = dot(
                mode, block_totals, ones, 0, scores + step * line_bytes, VECTOR_BYTES
            )
        new_peaks = maximum(block_peaks, peaks)
        kept, added = exp2(mode, peaks - new_peaks, 5), exp2(mode, block_peaks - new_peaks, 5)
        peaks, totals = new_peaks, totals * kept + to_floats(mode, block_totals) * added
        place = start // _BLOCK * channels
        all_words, value_steps = own + job.value_words, own + job.value_steps + 4 * place
        for channel in range(0, rows, 4):
            words = all_words + 4 * (
                (place + (channel & -LANES)) * (_BLOCK // mode.depth) + (channel & 15)
            )
            tile = like
            for step in range(count):
                tile = dot(
                    mode, tile, words, step * VECTOR_BYTES, scores + step * line_bytes, VECTOR_BYTES
                )
            tile = to_floats(mode, tile) * load_column(like, value_steps, 4 * channel)
            at = sums + channel * line_bytes
            store_tile(at, line_bytes, tile * added + load_tile(like, at, line_bytes) * kept)

    store_tile(scales, 0, 1 / totals + load_tile(line, scales, 0) * 0)
    for start in range(first, last, LANES):
        for channel in range(0, depth, LANES):
            square = load_tile(
                zeros(16, 1), sums + channel * line_bytes + 4 * (start - first), line_bytes
            )
            store_tile(
                scores, VECTOR_BYTES, transposed(square * load(scales + 4 * (start - first), LANES))
            )
            mean = load(own + job.means + 8 * channels + 4 * channel, LANES)
            for row in range(min(LANES, last - start)):
                values = load(scores + row * VECTOR_BYTES, LANES) + mean
                store(y + (start + row) * stride + 4 * channel, depth - channel, values)


@kernel
def _attend_task(mode: Mode, job: Job, task: int, scratch: Address) -> None:
    group, part = divmod(task, pieces(job.query_count, mode.strips * LANES))
    for head in range(group * job.task_heads, (group + 1) * job.task_heads):
        _attend(mode, job, head, part * mode.strips * LANES, scratch)


@kernel
def _run(mode: Mode, call: Call, job: Job, images: int) -> None:
    channels, keys = round_up(job.depth, LANES), round_up(job.key_count, _BLOCK)
    words = 4 * keys * channels // mode.depth
    job.key_terms, job.value_words = words, words + 12 * keys
    job.value_steps = job.value_words + words
    job.means = job.value_steps + 4 * keys // _BLOCK * channels
    job.head_bytes, heads = job.means + 12 * channels, images * job.heads
    job.packed = workspace(call, heads * job.head_bytes, (2 + _BLOCK + 2 * channels) * _LINE_BYTES)
    in_parallel(call, worker(mode, _pack_task, job), job, heads)
    job.task_heads = job.heads if job.heads * job.head_bytes <= _CACHED_BYTES else 1
    job.threads, tasks = (
        call.threads,
        heads // job.task_heads * pieces(job.query_count, mode.strips * LANES),
    )
    in_parallel(call, worker(mode, _attend_task, job), job, tasks)


@kernel
def attention(mode: Mode, info: Address, context: Address) -> Address:
    """Run the operator on [batch, tokens, heads * depth], and return its status."""
    call: Call = new(Call)
    job: Job = new(Job)
    begin(call, info, context)
    queries, keys, values = floats(call, plain(0)), floats(call, plain(1)), floats(call, plain(2))
    images, width = queries.shape[0], queries.channels
    fits = queries.rank == keys.rank == 3 and keys.shape == values.shape
    fits = fits and keys.shape[0] == images and keys.channels == width
    require(call, fits, text("The queries, keys and values don't fit each other."))
    job.heads, format = integer(call, text("num_heads")), integer(call, text("format"))
    fits = job.heads > 0 and width % job.heads == 0
    require(call, fits, text("The heads don't divide the channels."))
    require(call, format in (INT8, BFLOAT16), text("The format isn't int8 or bf16."))
    job.queries, job.keys, job.values = queries.address, keys.address, values.address
    job.query_count, job.key_count, job.depth = queries.shape[1], keys.shape[1], width // job.heads
    job.y = output(call, plain(Output.Y), queries.rank, (images, job.query_count, width, width))
    if call.status == 0 and format == INT8:
        _run(mode.int8, call, job, images)
    elif call.status == 0:
        _run(mode.bf16, call, job, images)
    return call.status
