"""What every `Layer` has: its input and ending, their checks, and its memory."""

from ortdiffusion.runtime.kernels import norms
from ortdiffusion.runtime.kernels.calls import (
    Call,
    Tensor,
    floats,
    in_parallel,
    integer,
    number,
    output,
    plain,
    require,
    tensor,
    vector,
    worker,
    workspace,
)
from ortdiffusion.runtime.kernels.language import (
    Address,
    kernel,
    pieces,
    round_up,
    text,
    write_float,
    write_int,
)
from ortdiffusion.runtime.kernels.modes import (
    INT8,
    PANEL,
    ROTATED,
    Mode,
)
from ortdiffusion.runtime.kernels.norms import Map, Operand, Source
from ortdiffusion.runtime.kernels.products import Product
from ortdiffusion.runtime.kernels.signatures import (
    MOST_MAPS,
    MOST_RESERVED,
    Activation,
    LayerInput,
    Output,
)

_TASK_VALUES = 1 << 15  # that are rounded in one task


@kernel
def _add_map(call: Call, source: Source, first: Tensor, x: Tensor) -> None:
    fits = x.rank == first.rank > 2 and x.shape[:2] == first.shape[:2]
    fits = fits and (x.rank == 3 or x.shape[2] == first.shape[2])
    require(call, source.maps == 0 or fits, text("The maps to join differ in shape."))
    map = norms.map_at(source, source.maps)
    map.address, map.channels = x.address, x.channels
    map.pixels = x.size // (x.shape[0] * x.channels)
    source.maps += 1
    source.channels += x.channels


@kernel
def _read_moments(call: Call, map: Map, images: int, index: int) -> None:
    moments = floats(call, index)
    map.moments, map.slots = moments.address, moments.shape[1]
    fits = moments.rank == 3 and moments.shape[0] == images
    fits = fits and moments.channels == 1 + 2 * map.channels
    require(call, moments.size == 0 or fits, text("The moments don't fit their map."))


@kernel
def read_source(call: Call, source: Source) -> Tensor:
    """Read all that comes before the product, and return the first input."""
    x, gains = floats(call, plain(LayerInput.X)), floats(call, plain(LayerInput.GAIN))
    require(call, 2 <= x.rank <= 4, text("The input must have two to four axes."))
    for index in range(MOST_MAPS):
        own = floats(call, index)
        if own.size or index == 0:
            _add_map(call, source, x, own)
    _read_moments(call, source.first, x.shape[0], plain(LayerInput.MOMENTS))
    _read_moments(call, source.second, x.shape[0], plain(LayerInput.MOMENTS2))
    channels = source.channels
    source.images, source.pixels = x.shape[0], source.first.pixels
    source.task_pixels = pieces(_TASK_VALUES, channels)
    source.gains = vector(call, plain(LayerInput.GAIN), channels if gains.size else 0)
    source.groups, source.epsilon = integer(call, text("groups")), number(call, text("epsilon"))
    has_shifts = source.groups != 0 or tensor(call, plain(LayerInput.SHIFT)).size != 0
    source.shifts = vector(call, plain(LayerInput.SHIFT), gains.size * has_shifts)
    source.is_layer_norm = gains.size != 0 and source.groups == 0
    source.has_silu, source.is_rms = integer(call, text("silu")), integer(call, text("rms"))
    shape = (source.images, source.pixels, channels)
    _read_operand(call, source.factor, plain(LayerInput.FACTOR), shape, x.rank)
    _read_operand(call, source.term, plain(LayerInput.TERM), shape, x.rank)
    fits = source.groups > 0 and channels % source.groups == 0 and gains.size != 0
    require(call, source.groups == 0 or fits, text("The groups don't divide a norm's channels."))
    require(call, not source.is_layer_norm or source.maps == 1, text("A layer norm takes one map."))
    return x


@kernel
def read_outputs(call: Call, job: Product) -> None:
    job.y.channels, job.threads = integer(call, text("channels")), call.threads
    require(call, job.y.channels > 0, text("The number of outputs is impossible."))


@kernel
def _images_of(addend: Tensor) -> int:
    return addend.shape[0] if addend.rank > 1 else 1


@kernel
def _read_operand(
    call: Call, operand: Operand, index: int, shape: tuple[int, int, int], rank: int
) -> None:
    """Read an input that must broadcast to so many images, pixels and channels."""
    values = floats(call, index)
    if values.size:
        images, channels = _images_of(values), values.channels
        pixels = values.size // (images * channels)
        fits = images in (1, shape[0]) and pixels in (1, shape[1]) and channels in (1, shape[2])
        fits = fits and (values.rank != 2 or rank == 2 or images == 1)
        require(call, fits, text("A factor or an addend doesn't fit its layer."))
        operand.address, operand.has_channels = values.address, channels > 1
        operand.image_bytes = 4 * pixels * channels * (images > 1)
        operand.pixel_bytes = 4 * channels * (pixels > 1)


@kernel
def read_ending(call: Call, job: Product, x: Tensor) -> bool:
    """Read the balance and all that follows the sums. Return whether anything does."""
    is_balanced = job.format == INT8 or job.weights.scales != 0
    job.source.balance = vector(call, plain(LayerInput.BALANCE), job.source.channels * is_balanced)
    job.images, job.activation = x.shape[0], integer(call, text("activation"))
    require(call, 0 <= job.activation <= Activation.SILU, text("The activation is unknown."))
    given = 0
    for index in range(plain(LayerInput.MULTIPLIER), plain(LayerInput.SLOPES) + 1):
        values = floats(call, index)
        given += values.size
        if job.images == 1:  # one row of latents may meet two of prompts
            job.images = _images_of(values)
    shape = (job.images, job.y.pixels, job.y.channels)
    _read_operand(call, job.multiplier, plain(LayerInput.MULTIPLIER), shape, x.rank)
    _read_operand(call, job.addend, plain(LayerInput.ADDEND), shape, x.rank)
    _read_operand(call, job.addend2, plain(LayerInput.ADDEND2), shape, x.rank)
    _read_operand(call, job.slopes, plain(LayerInput.SLOPES), shape, x.rank)
    return given != 0 or job.activation != 0 or job.gate.address != 0


@kernel
def size_rows(mode: Mode, source: Source) -> None:
    padded = round_up(source.channels, ROTATED if mode.is_matrix and mode.is_int8 else PANEL)
    source.row_bytes = norms.HEADER_BYTES + mode.activation_bytes * padded


@kernel
def _shares_rows(job: Product) -> bool:
    """Return whether the whole input is rounded before any of it is multiplied."""
    return not (job.rounds_own or job.reads_input)


@kernel
def _prepare(mode: Mode, call: Call, job: Product, x: Tensor, scratch: int) -> None:
    """Allocate the outputs and the workspace, and work out a group norm's affine."""
    source, y = job.source, job.y
    sides = (job.height, job.width) if x.rank == 4 else (y.pixels, y.channels)
    shape = (job.images, y.channels if x.rank == 2 else sides[0], sides[1], y.channels)
    y.address = output(call, plain(Output.Y), x.rank, shape)
    shape = (job.images, y.slots, 1 + 2 * y.channels, y.slots)
    y.moments = output(call, plain(Output.MOMENTS), plain(3), shape)

    rows = 1 + _shares_rows(job) * source.images * source.pixels  # the first is padding
    slots = pieces(source.pixels, norms.MOMENT_PIXELS) if source.groups else 0
    affine = rows * source.row_bytes
    moments = affine + 8 * source.images * source.channels
    size = moments + 4 * source.images * slots * (source.maps + 2 * source.channels)
    reserve = integer(call, text("reserve"))
    require(call, 0 <= reserve <= MOST_RESERVED, text("The reserve is impossible."))
    size += reserve * source.images * source.pixels
    shared = workspace(call, size, max(scratch, norms.floats_bytes(source)))
    if call.status:
        return
    source.rows = shared + source.row_bytes + norms.HEADER_BYTES if job.format else y.address
    source.affine = shared + affine
    for at in range(0, source.row_bytes, 8):
        write_int(shared + at, 0)
    for slot in range(job.images * y.slots):  # blocks may leave an image's last slots empty
        write_float(y.moments + 4 * slot * (1 + 2 * y.channels), 0)
    _prepare_norm(mode, call, source, shared + moments, slots)


@kernel
def _prepare_norm(mode: Mode, call: Call, source: Source, moments: Address, slots: int) -> None:
    """Work out a group norm's affine, after measuring each map that came without its moments."""
    if not source.groups:
        return
    for index in range(source.maps):
        map = norms.map_at(source, index)
        if not map.moments:
            map.moments, map.slots = moments, slots
            moments += 4 * source.images * slots * (1 + 2 * map.channels)
            in_parallel(call, worker(mode, norms.measure_task, map), map, source.images * slots)
    tasks = source.images * source.groups
    in_parallel(call, worker(mode, norms.affine_task, source), source, tasks)


@kernel
def run(
    mode: Mode, call: Call, job: Product, x: Tensor, plan: tuple[int, Address, Address]
) -> Address:
    """Return the status of a layer that has been read. `plan` has its scratch and two workers."""
    source, (scratch, rounding, multiplying) = job.source, plan
    if call.status == 0:
        _prepare(mode, call, job, x, scratch)
    if _shares_rows(job):
        tasks = pieces(source.images * source.pixels, source.task_pixels)
        in_parallel(call, rounding, source, tasks)
    if job.format:
        groups = pieces(pieces(job.y.channels, PANEL), job.task_panels)
        in_parallel(call, multiplying, job, job.blocks * groups)
    return call.status


@kernel
def run_norm(mode: Mode, call: Call, job: Product, x: Tensor) -> Address:
    """Return the status of a layer that has no weight."""
    source = job.source
    require(call, source.gains != 0, text("A layer needs a weight or a norm."))
    job.images, job.height, job.width = x.shape[0], x.shape[1], x.shape[2]
    job.y.channels, job.y.pixels = source.channels, source.pixels
    return run(mode, call, job, x, (plain(0), worker(mode, norms.round_task, source), plain(0)))
