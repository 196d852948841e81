"""The `Layer` operator of convolutional networks, whose weights are packed."""

from ortdiffusion.runtime.kernels import layer, norms, products, upsampling, winograd
from ortdiffusion.runtime.kernels.calls import (
    Call,
    Tensor,
    begin,
    integer,
    plain,
    require,
    tensor,
    vector,
    worker,
)
from ortdiffusion.runtime.kernels.language import (
    Address,
    kernel,
    new,
    pieces,
    read_int,
    text,
)
from ortdiffusion.runtime.kernels.modes import (
    BFLOAT16,
    FLOAT,
    INT8,
    INT64,
    LANES,
    PANEL,
    PANEL_BYTES,
    VECTOR_BYTES,
    Mode,
)
from ortdiffusion.runtime.kernels.products import Product, Weights
from ortdiffusion.runtime.kernels.signatures import LayerInput

_LARGEST_KERNEL = 31
_LEAST_TASKS = 96  # of a product, if it has enough panels, so that threads finish together
_CACHED_WEIGHT_BYTES = 1 << 22  # which stay in the last cache while each block reads them
_CACHED_VALUES = 40_000  # of a block's input, which stay in the second cache
_TILE_HEIGHTS = 30  # a multiple of each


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
def _read_product(mode: Mode, call: Call, job: Product, x: Tensor, sides: Tensor) -> None:
    require(call, job.format in (INT8, BFLOAT16, FLOAT), text("The weight's type is impossible."))
    layer.read_outputs(call, job)
    _read_geometry(call, job, x, sides)
    _read_weights(call, job, job.weights, plain(LayerInput.WEIGHT))
    _read_weights(call, job, job.gate, plain(LayerInput.GATE_WEIGHT))
    keeps_moments = integer(call, text("keeps_moments")) != 0
    is_fused = layer.read_ending(call, job, x) or keeps_moments
    require(call, not (sides.size and is_fused), text("Nothing fuses with an upsampler's output."))
    if not sides.size and winograd.suits(mode, job):
        if job.format == INT8:
            slots = winograd.divide(mode.int8, job)
        elif job.format == BFLOAT16:
            slots = winograd.divide(mode.bf16, job)
        else:
            slots = winograd.divide(mode, job)
        job.y.slots = slots * keeps_moments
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
def _plan(mode: Mode, job: Product) -> tuple[int, Address, Address]:
    """Return each thread's scratch, and the workers that round the input and that multiply it."""
    layer.size_rows(mode, job.source)
    if job.reads_input:  # for the row of padding
        layer.size_rows(mode.fp32, job.source)
    if job.is_winograd:
        rounding = worker(mode.before_terms, norms.round_task, job.source)
        scratch = winograd.scratch_bytes(mode, job)
        return scratch, rounding, worker(mode, winograd.winograd_task, job)
    rounding = worker(mode, norms.round_task, job.source)
    return products.scratch_bytes(job), rounding, worker(mode, products.product_task, job)


@kernel
def _plan_rounded(mode: Mode, job: Product, upsamples: bool) -> tuple[int, Address, Address]:
    """Return likewise for int8 or bf16, the only formats that upsample."""
    scratch, rounding, multiplying = _plan(mode, job)
    if upsamples:
        return upsampling.SCRATCH_BYTES, rounding, worker(mode, upsampling.upsampled_task, job)
    return scratch, rounding, multiplying


@kernel
def convolution(mode: Mode, info: Address, context: Address) -> Address:
    """Run the operator, and return its status."""
    call: Call = new(Call)
    job: Product = new(Product)
    begin(call, info, context)
    x, sides = layer.read_source(call, job.source), tensor(call, plain(LayerInput.SIDES))
    job.format = tensor(call, plain(LayerInput.WEIGHT)).dtype
    if not job.format:
        return layer.run_norm(mode, call, job, x)
    _read_product(mode, call, job, x, sides)
    if job.format == INT8:
        plan = _plan_rounded(mode.int8, job, sides.size != 0)
    elif job.format == BFLOAT16:
        plan = _plan_rounded(mode.bf16, job, sides.size != 0)
    else:
        plan = _plan(mode, job)
    return layer.run(mode, call, job, x, plan)
