"""Queries and keys: each head's RMS norm, and its rotation to its token's position.

`Attention` does this as it packs them. `RotaryNorm` does it alone, where they are joined or kept.
"""

from ortdiffusion.runtime.kernels.calls import (
    Call,
    Tensor,
    begin,
    floats,
    in_parallel,
    integer,
    number,
    output,
    plain,
    require,
    vector,
    worker,
    workspace,
)
from ortdiffusion.runtime.kernels.language import Address, kernel, new, pieces, record, text
from ortdiffusion.runtime.kernels.modes import LANES, Mode
from ortdiffusion.runtime.kernels.norms import standardise
from ortdiffusion.runtime.kernels.signatures import Output
from ortdiffusion.runtime.kernels.tiles import Tile, load, neighbours, store

_TASK_TOKENS = 16


@record
class Tokens:
    """[images, count, heads, depth], and the tables that rotate them, if they have any."""

    address: Address
    count: int
    heads: int
    depth: int
    gain: Address  # [depth], if they are normed first
    epsilon: float
    cos: Address  # [images or 1, count, depth]
    sin: Address  # likewise, and negated for the first of each pair
    table_rows: int  # from one image's to the next's
    is_interleaved: int  # whether a pair is two neighbours, or one channel of each half


@record
class Job:
    tokens: Tokens
    rows: int
    y: Address


@kernel
def read_tokens(call: Call, tokens: Tokens, x: Tensor, depth: int) -> None:
    fits = x.rank == 3 and depth > 0 and x.channels % depth == 0
    require(call, fits, text("The tokens aren't [batch, tokens, heads * depth]."))
    tokens.address, tokens.count = x.address, x.shape[1]
    tokens.heads, tokens.depth = x.channels // depth, depth


@kernel
def read_rotation(call: Call, tokens: Tokens, index: int, images: int) -> None:
    """Read a gain, and the cosines and sines that follow it among the inputs."""
    cos, has_gain = floats(call, index + 1), floats(call, index).size != 0
    fits = cos.shape[0] in (1, images) and cos.size == cos.shape[0] * tokens.count * tokens.depth
    fits = fits and tokens.depth % 2 == 0
    require(call, fits if cos.size else not has_gain, text("The angles don't fit the tokens."))
    tokens.gain = vector(call, index, tokens.depth * has_gain)
    tokens.cos, tokens.sin = cos.address, vector(call, index + 2, cos.size)
    tokens.table_rows = tokens.count * (cos.shape[0] > 1)
    tokens.epsilon = number(call, text("epsilon"))
    tokens.is_interleaved = integer(call, text("interleaved"))


@kernel
def _with_gain(tokens: Tokens, x: Address, channel: int, count: int) -> Tile:
    values = load(x + 4 * channel, count)
    return values * load(tokens.gain + 4 * channel, count) if tokens.gain else values


@kernel
def place(tokens: Tokens, image: int, token: int, head: int, to: Address) -> None:
    """Write one head of a token, normed and rotated."""
    depth, is_halved = tokens.depth, tokens.cos != 0 and not tokens.is_interleaved
    x = tokens.address + 4 * ((image * tokens.count + token) * tokens.heads + head) * depth
    row, span = 4 * (image * tokens.table_rows + token) * depth, depth // (1 + is_halved)
    scale = standardise(x, depth, tokens.epsilon, plain(1))[1] if tokens.gain else 1.0
    for half in range(1 + is_halved):
        for at in range(0, span, LANES):
            channel, left = half * span + at, span - at
            y = _with_gain(tokens, x, channel, left)
            if tokens.cos:
                other = neighbours(y)
                if is_halved:
                    other = _with_gain(tokens, x, (1 - half) * span + at, left)
                y *= load(tokens.cos + row + 4 * channel, left)
                y += other * load(tokens.sin + row + 4 * channel, left)
            store(to + 4 * channel, left, y * scale)


@kernel
def _place_task(mode: Mode, job: Job, task: int, scratch: Address) -> None:
    tokens = job.tokens
    for row in range(task * _TASK_TOKENS, min((task + 1) * _TASK_TOKENS, job.rows)):
        image, token = divmod(row, tokens.count)
        for head in range(tokens.heads):
            place(
                tokens, image, token, head, job.y + 4 * (row * tokens.heads + head) * tokens.depth
            )


@kernel
def rotary_norm(mode: Mode, info: Address, context: Address) -> Address:
    """Run the operator, and return its status. The cosines' last axis is a head's depth."""
    call: Call = new(Call)
    job: Job = new(Job)
    begin(call, info, context)
    x = floats(call, plain(0))
    read_tokens(call, job.tokens, x, floats(call, plain(2)).channels)
    read_rotation(call, job.tokens, plain(1), x.shape[0])
    job.rows, job.y = x.shape[0] * x.shape[1], output(call, plain(Output.Y), x.rank, x.shape[:4])
    workspace(call, plain(0), plain(0))
    in_parallel(call, worker(mode, _place_task, job), job, pieces(job.rows, _TASK_TOKENS))
    return call.status
