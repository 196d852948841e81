"""One run of an operator, in compiled code: its tensors, attributes, errors and threads.

The first failure is kept as the call's status. An operator reads and checks all of its inputs, and
touches their data only if there is none.
"""

import functools
import mmap
import sys
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from ortdiffusion.runtime.kernels.language import (
    I32,
    I64,
    Address,
    ModeType,
    Typed,
    address_of,
    builtin,
    call_named,
    callback,
    increment,
    kernel,
    new,
    read_float,
    read_int,
    record,
    record_at,
    round_up,
    text,
    write_int,
)
from ortdiffusion.runtime.kernels.modes import FLOAT, VECTOR_BYTES, Mode
from ortdiffusion.runtime.kernels.signatures import API_SYMBOL, Output

MOST_AXES = 5
_INVALID_ARGUMENT = 2
_MOST_THREADS = 4096
_HUGE_PAGE, _LARGE_BYTES = 1 << 21, 1 << 23
_WORKSPACE = int(Output.WORKSPACE)


@record
class Call:
    next_task: int  # first, so that the record's address is this counter's
    tasks: int
    job: Address
    info: Address  # ONNX Runtime's, with the node's attributes
    context: Address  # ONNX Runtime's, with its inputs and outputs
    status: Address
    threads: int
    scratch: Address
    scratch_bytes: int  # for each thread


@record
class _Results:
    """Where the C API writes a result, or a shape."""

    first: int
    second: int
    third: int
    fourth: int
    fifth: int


class Tensor(NamedTuple):
    """An input. An absent one has zeros throughout."""

    address: Address
    dtype: int
    rank: int
    size: int
    shape: tuple[int, int, int, int, int]  # with zeros after the last axis
    channels: int  # the last axis, or 1 for a scalar


@builtin
def api(name: Any, *arguments: Any) -> Typed:
    """Call a function of ONNX Runtime's C API. Most return a status, which is 0 on success."""
    if not isinstance(name, types.StringLiteral):
        return None
    symbol = API_SYMBOL.format(name.literal_value)
    return types.int64, lambda builder, _, *values: call_named(builder, symbol, I64, *values)


@kernel
def begin(call: Call, info: Address, context: Address) -> None:
    call.info, call.context = info, context
    call.threads = integer(call, text("threads"))
    require(call, 1 <= call.threads <= _MOST_THREADS, text("The number of threads is impossible."))


@kernel
def succeeds(call: Call, status: Address) -> bool:
    """Keep this status if it is the first failure. Return whether there has been none."""
    if call.status == 0:
        call.status = status
    elif status:
        api("ReleaseStatus", status)
    return call.status == 0


@kernel
def require(call: Call, holds: bool, message: Address) -> None:
    if not holds and call.status == 0:
        call.status = api("CreateStatus", _INVALID_ARGUMENT, message)


@kernel
def integer(call: Call, name: Address) -> int:
    results: _Results = new(_Results)
    succeeds(call, api("KernelInfoGetAttribute_int64", call.info, name, address_of(results)))
    return results.first


@kernel
def number(call: Call, name: Address) -> float:
    result = address_of(new(_Results))
    succeeds(call, api("KernelInfoGetAttribute_float", call.info, name, result))
    value: float = read_float(result)
    return value


@builtin
def plain(number: Any) -> Typed:
    """Return a constant or an enum's member as an integer, so that no kernel is copied for it."""
    return types.int64, lambda builder, value: value


@kernel
def tensor(call: Call, index: int) -> Tensor:
    found: _Results = new(_Results)
    sides: _Results = new(_Results)
    result, address, dtype, rank, size, last = address_of(found), 0, 0, 0, 0, 0
    succeeds(call, api("KernelContext_GetInputCount", call.context, result))
    count, found.first = found.first, 0
    if index < count:
        succeeds(call, api("KernelContext_GetInput", call.context, index, result))
    value = found.first
    if value and succeeds(call, api("GetTensorTypeAndShape", value, result)):
        described, found.first = found.first, 0
        succeeds(call, api("GetTensorElementType", described, result))
        dtype = found.first
        succeeds(call, api("GetDimensionsCount", described, result))
        rank, size, last = found.first, 1, 1
        require(call, rank <= MOST_AXES, text("An input has too many axes."))
        if call.status == 0:
            succeeds(call, api("GetDimensions", described, address_of(sides), rank))
            for axis in range(rank):
                last = read_int(address_of(sides) + 8 * axis)
                size *= last
        api("ReleaseTensorTypeAndShapeInfo", described)
        require(call, size > 0, text("An input is empty."))
        if call.status == 0 and succeeds(call, api("GetTensorMutableData", value, result)):
            address = found.first
    shape = (sides.first, sides.second, sides.third, sides.fourth, sides.fifth)
    return Tensor(address, dtype, rank, size, shape, last)


@kernel
def floats(call: Call, index: int) -> Tensor:
    found = tensor(call, index)
    require(call, found.size == 0 or found.dtype == FLOAT, text("An input isn't float32."))
    return found


@kernel
def vector(call: Call, index: int, size: int) -> Address:
    """Return the address of an input that must have this many floats, or be absent if none."""
    found = floats(call, index)
    require(call, found.size == size, text("A gain, bias or scale doesn't fit its layer."))
    return found.address


@kernel
def output(call: Call, index: int, rank: int, shape: tuple[int, int, int, int]) -> Address:
    """Allocate an output, whose sides are the first `rank` of these."""
    found: _Results = new(_Results)
    sides, result = address_of(new(_Results)), address_of(found)
    for axis, side in enumerate(shape):
        write_int(sides + 8 * axis, side)
    if call.status == 0:
        succeeds(call, api("KernelContext_GetOutput", call.context, index, sides, rank, result))
        require(call, found.first != 0, text("An output is missing."))
    if call.status == 0:
        succeeds(call, api("GetTensorMutableData", found.first, result))
    size = 1 if index == _WORKSPACE else 4
    for axis in range(rank):
        size *= read_int(sides + 8 * axis)
    if call.status == 0 and size >= _LARGE_BYTES:
        start = round_up(found.first, _HUGE_PAGE)
        _use_huge_pages(start, (found.first + size - start) & -_HUGE_PAGE)
    return found.first


@builtin
def _use_huge_pages(address: Any, size: Any) -> Typed:
    """Ask Linux for huge pages, as numpy does. A decoder's maps would take many faults."""

    def write(builder: Any, address: Any, size: Any) -> None:
        if sys.platform == "linux":
            call_named(builder, "madvise", I32, address, size, I32(mmap.MADV_HUGEPAGE))

    return types.void, write


@kernel
def workspace(call: Call, shared_bytes: int, scratch_bytes: int) -> Address:
    """Allocate memory that all threads share, and each one's scratch. Return the former."""
    shared_bytes = round_up(shared_bytes, VECTOR_BYTES)
    call.scratch_bytes = round_up(scratch_bytes, VECTOR_BYTES)
    size = VECTOR_BYTES + shared_bytes + call.threads * call.scratch_bytes
    shape = (size, size, size, size)
    shared: Address = round_up(output(call, plain(_WORKSPACE), plain(1), shape), VECTOR_BYTES)
    call.scratch = shared + shared_bytes
    return shared


@functools.cache
def _worker(task: Any, mode: Mode, job_type: Any) -> str:
    def work(address: Address, thread: int) -> int:
        call: Call = record_at(Call, address)
        scratch = call.scratch + thread * call.scratch_bytes
        number = increment(address)
        while number < call.tasks:
            task(mode, record_at(job_type, call.job), number, scratch)
            number = increment(address)
        return 0

    return callback(work)


@builtin
def worker(mode: ModeType, task: Any, job: Any) -> Typed:
    """Return a C function that calls `task(mode, job, number, scratch)` until none is left."""
    symbol = _worker(task.dispatcher, mode.mode, job)

    def write(builder: Any, *_: Any) -> Any:
        kind = ir.FunctionType(I64, [I64, I64])
        return builder.ptrtoint(cgutils.get_or_insert_function(builder.module, kind, symbol), I64)

    return types.int64, write


@kernel
def in_parallel(call: Call, work: Address, job: Any, tasks: int) -> None:
    """Have ONNX Runtime's threads run a `worker`, and wait for all of its tasks."""
    call.next_task, call.tasks, call.job = 0, tasks, address_of(job)
    if call.status == 0:
        threads, address = min(call.threads, tasks), address_of(call)
        succeeds(call, api("KernelContext_ParallelFor", call.context, work, threads, 0, address))
