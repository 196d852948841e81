"""The `Layer` operator: checking its inputs, and dividing its work into tasks."""

from ortdiffusion.runtime.kernels import matmuls, matrices, norms, products, upsampling, winograd
from ortdiffusion.runtime.kernels.calls import (
    MOST_AXES,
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
    tensor,
    vector,
    worker,
    workspace,
)
from ortdiffusion.runtime.kernels.language import (
    Address,
    kernel,
    new,
    pieces,
    read_int,
    round_up,
    text,
    write_float,
    write_int,
)
from ortdiffusion.runtime.kernels.modes import (
    BFLOAT16,
    FLOAT,
    INT8,
    INT64,
    LANES,
    PANEL,
    PANEL_BYTES,
    ROTATED,
    VECTOR_BYTES,
    Mode,
)
from ortdiffusion.runtime.kernels.norms import Map, Operand, Source
from ortdiffusion.runtime.kernels.products import Product, Weights
from ortdiffusion.runtime.kernels.signatures import MOST_RESERVED, Activation, LayerInput, Output

_LARGEST_KERNEL = 31
_LEAST_TASKS = 96  # of a product, if it has enough panels, so that threads finish together
_TASK_VALUES = 1 << 15  # that are rounded in one task
_CACHED_WEIGHT_BYTES = 1 << 22  # which stay in the last cache while each block reads them
_CACHED_VALUES = 40_000  # of a block's input, which stay in the second cache
_TILE_HEIGHTS = 30  # a multiple of each


@kernel
def _read_map(call: Call, map: Map, x: Tensor, moments: Tensor) -> None:
    map.address, map.channels = x.address, x.channels
    map.pixels = x.size // (x.shape[0] * x.channels)
    map.moments, map.slots = moments.address, moments.shape[1]
    fits = moments.rank == 3 and moments.shape[0] == x.shape[0]
    fits = fits and moments.channels == 1 + 2 * x.channels
    require(call, moments.size == 0 or fits, text("The moments don't fit their map."))


@kernel
def _read_source(call: Call, source: Source, x: Tensor) -> None:
    x2, gains = floats(call, plain(LayerInput.X2)), floats(call, plain(LayerInput.GAIN))
    require(call, 2 <= x.rank <= 4, text("The input must have two to four axes."))
    fits = x2.rank == x.rank > 2 and x2.shape[:2] == x.shape[:2]
    fits = fits and (x.rank == 3 or x2.shape[2] == x.shape[2])
    require(call, x2.size == 0 or fits, text("The maps to join differ in shape."))
    _read_map(call, source.first, x, floats(call, plain(LayerInput.MOMENTS)))
    _read_map(call, source.second, x2, floats(call, plain(LayerInput.MOMENTS2)))
    channels = source.channels = x.channels + x2.channels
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
    require(call, not (source.is_layer_norm and x2.size), text("A layer norm takes one map."))


@kernel
def _depth(job: Product) -> int:
    return 4 if job.format == INT8 else 2 if job.format == BFLOAT16 else 1


@kernel
def _read_weights(call: Call, job: Product, weights: Weights, index: int) -> None:
    """Read a weight, and the bias, steps and sums that follow it among the inputs."""
    weight, outputs, taps = tensor(call, index), job.y.channels, job.window.size**2
    depth = _depth(job)
    job.steps, strips = pieces(job.source.channels, depth), pieces(outputs, LANES)
    fits = weight.dtype == job.format and weight.shape == (strips, taps, job.steps, LANES, depth)
    require(call, weight.size == 0 or fits, text("The weight doesn't fit the input and outputs."))
    weights.address, weights.strip_bytes = weight.address, taps * job.steps * VECTOR_BYTES
    has_bias = weight.size != 0 and tensor(call, index + 1).size != 0
    has_levels = weight.dtype == INT8
    weights.bias = vector(call, index + 1, outputs * has_bias)
    weights.steps = vector(call, index + 2, outputs * has_levels)
    weights.sums = vector(call, index + 3, taps * strips * LANES * has_levels)


@kernel
def _read_geometry(call: Call, job: Product, x: Tensor, sides: Tensor) -> None:
    size, stride = integer(call, text("kernel")), integer(call, text("stride"))
    before, after = integer(call, text("pad_before")), integer(call, text("pad_after"))
    fits = 1 <= size <= _LARGEST_KERNEL and 1 <= stride <= _LARGEST_KERNEL
    fits = fits and 0 <= before < size and 0 <= after < size
    require(call, fits, text("The kernel's size, stride or padding is impossible."))
    require(call, x.rank == 4 or size * stride == 1, text("A convolution needs four axes."))
    height, width = (x.shape[1], x.shape[2]) if x.rank == 4 else (1, job.source.pixels)
    window = job.window
    window.size, window.stride, window.padding = size, stride, before
    job.source_height, job.source_width = height, width
    job.height = window.height = (height + before + after - size) // stride + 1
    job.width = window.width = (width + before + after - size) // stride + 1
    if sides.size:
        fits = sides.dtype == INT64 and sides.size == 2 and job.format != FLOAT
        fits = fits and size == 3 and stride == before == after == 1
        require(call, fits, text("Only a padded 3 x 3 convolution in bf16 or int8 upsamples."))
        if call.status == 0:
            job.height, job.width = read_int(sides.address), read_int(sides.address + 8)
        fits = 0 <= 2 * height - job.height <= 1 and 0 <= 2 * width - job.width <= 1
        require(call, fits, text("An upsampled side must be twice the input's, or one less."))
    require(call, job.height > 0 and job.width > 0, text("The map is smaller than the kernel."))
    job.y.pixels = job.height * job.width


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
def _read_ending(call: Call, job: Product, x: Tensor) -> bool:
    """Read all that follows the sums, and return whether there is anything."""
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
def _read_product(mode: Mode, call: Call, job: Product, x: Tensor, sides: Tensor) -> None:
    job.y.channels = integer(call, text("channels"))
    fits = job.format in (INT8, BFLOAT16, FLOAT)
    require(call, fits and job.y.channels > 0, text("The weight's type or outputs are impossible."))
    _read_geometry(call, job, x, sides)
    if job.is_matrix:
        require(call, x.rank < 4, text("A matrix takes tokens, and not a map."))
        matrices.read(call, job, job.weights, plain(LayerInput.WEIGHT), text("first"))
        matrices.read(call, job, job.gate, plain(LayerInput.GATE_WEIGHT), text("gate_first"))
    else:
        _read_weights(call, job, job.weights, plain(LayerInput.WEIGHT))
        _read_weights(call, job, job.gate, plain(LayerInput.GATE_WEIGHT))
    is_balanced = job.format == INT8 or job.weights.scales != 0
    job.source.balance = vector(call, plain(LayerInput.BALANCE), job.source.channels * is_balanced)
    keeps_moments = integer(call, text("keeps_moments")) != 0
    is_fused = _read_ending(call, job, x) or keeps_moments
    require(call, not (sides.size and is_fused), text("Nothing fuses with an upsampler's output."))
    job.threads = call.threads
    if job.is_matrix:
        require(call, not keeps_moments, text("A matrix keeps no moments."))
        matmuls.divide(job)
    elif not sides.size and winograd.suits(mode, job):
        job.y.slots = winograd.divide(job) * keeps_moments
    else:
        _divide(call, job, sides.size != 0)
        job.y.slots = (job.y.pixels // job.block_pixels + 2) * keeps_moments


@kernel
def _divide(call: Call, job: Product, upsamples: bool) -> None:
    """Choose the tasks. Only the blocks affect the result, so only they ignore the threads."""
    source, total, most = job.source, job.images * job.y.pixels, products.BLOCK_PIXELS
    panels = pieces(job.y.channels, PANEL)
    is_matmul = job.window.size == job.window.stride == 1 and job.images == source.images
    weight_bytes = panels * job.steps * PANEL_BYTES * (2 if job.gate.address else 1)
    is_light = is_matmul and weight_bytes <= _CACHED_WEIGHT_BYTES
    if is_light:  # so memory is its limit, and the block's input and output should stay cached
        most = min(max(_CACHED_VALUES // source.channels, 2 * _TILE_HEIGHTS), most)
    even = pieces(total, pieces(total, most - most % _TILE_HEIGHTS))
    job.block_pixels = pieces(even, _TILE_HEIGHTS) * _TILE_HEIGHTS
    job.blocks = upsampling.patches(job) if upsamples else pieces(total, job.block_pixels)
    job.rounds_own = is_light and job.blocks >= 8 * call.threads
    groups = 1 if job.rounds_own else pieces(_LEAST_TASKS, job.blocks)
    job.task_panels, job.gate_offset = max(panels // groups, 1), products.SUMS_BYTES


@kernel
def _prepare(mode: Mode, call: Call, job: Product, x: Tensor, upsamples: bool) -> None:
    """Allocate the outputs and the workspace, and work out a group norm's affine."""
    source, y = job.source, job.y
    sides = (job.height, job.width) if x.rank == 4 else (y.pixels, y.channels)
    shape = (job.images, y.channels if x.rank == 2 else sides[0], sides[1], y.channels)
    y.address = output(call, plain(Output.Y), x.rank, shape)
    shape = (job.images, y.slots, 1 + 2 * y.channels, y.slots)
    y.moments = output(call, plain(Output.MOMENTS), plain(3), shape)

    if job.format:
        padded = round_up(source.channels, ROTATED if job.is_matrix else PANEL)
        size = mode.bf16.activation_bytes if job.format == BFLOAT16 else 4 // _depth(job)
        source.row_bytes = norms.HEADER_BYTES + size * padded
    rows = 1 + (0 if job.rounds_own else source.images * source.pixels)  # the first is padding
    slots = pieces(source.pixels, norms.MOMENT_PIXELS) if source.groups else 0
    affine = rows * source.row_bytes
    moments = affine + 8 * source.images * source.channels
    size = moments + 8 * source.images * slots * (1 + source.channels)
    scratch = upsampling.SCRATCH_BYTES if upsamples else products.scratch_bytes(job)
    if job.is_matrix:
        scratch = matmuls.scratch_bytes(job)
    elif job.is_winograd and job.format == INT8:
        scratch = winograd.scratch_bytes(mode.int8, job)
    elif job.is_winograd:
        scratch = winograd.scratch_bytes(mode.bf16, job)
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
    for map in (source.first, source.second):
        if map.channels and not map.moments:
            map.moments, map.slots = moments, slots
            moments += 4 * source.images * slots * (1 + 2 * map.channels)
            in_parallel(call, worker(mode, norms.measure_task, map), map, source.images * slots)
    tasks = source.images * source.groups
    in_parallel(call, worker(mode, norms.affine_task, source), source, tasks)


@kernel
def _workers(mode: Mode, job: Product, upsamples: bool) -> tuple[Address, Address]:
    """Return those that round the input and that multiply it."""
    rounding = worker(mode, norms.round_task, job.source)
    if job.is_matrix:
        if mode.is_int8:
            rounding = worker(mode.for_matrices, norms.round_task, job.source)
        return rounding, worker(mode.for_matrices, matmuls.matmul_task, job)
    if upsamples:
        return rounding, worker(mode, upsampling.upsampled_task, job)
    if job.is_winograd:
        return rounding, worker(mode, winograd.winograd_task, job)
    return rounding, worker(mode, products.product_task, job)


@kernel
def layer(mode: Mode, info: Address, context: Address) -> Address:
    """Run the operator, and return its status."""
    call: Call = new(Call)
    job: Product = new(Product)
    begin(call, info, context)
    x, sides = floats(call, plain(LayerInput.X)), tensor(call, plain(LayerInput.SIDES))
    source = job.source
    _read_source(call, source, x)
    weight = tensor(call, plain(LayerInput.WEIGHT))
    job.format, job.is_matrix = weight.dtype, weight.size != 0 and weight.rank < MOST_AXES
    if job.is_matrix:
        job.format = INT8 if tensor(call, plain(LayerInput.WEIGHT_STEPS)).size else BFLOAT16
    if job.format:
        _read_product(mode, call, job, x, sides)
    else:
        require(call, source.gains != 0, text("A layer needs a weight or a norm."))
        job.images, job.height, job.width = x.shape[0], x.shape[1], x.shape[2]
        job.y.channels, job.y.pixels = source.channels, source.pixels
    if call.status == 0:
        _prepare(mode, call, job, x, sides.size != 0)

    if job.format == INT8:
        rounding, multiplying = _workers(mode.int8, job, sides.size != 0)
    elif job.format == BFLOAT16:
        rounding, multiplying = _workers(mode.bf16, job, sides.size != 0)
    else:
        rounding = worker(mode, norms.round_task, source)
        multiplying = worker(mode, products.product_task, job)
    if not job.rounds_own:
        tasks = pieces(source.images * source.pixels, source.task_pixels)
        in_parallel(call, rounding, source, tasks)
    if job.format:
        groups = pieces(pieces(job.y.channels, PANEL), job.task_panels)
        in_parallel(call, multiplying, job, job.blocks * groups)
    return call.status
