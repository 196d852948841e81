"""What kernels need beyond Numba's Python: modes, records on the stack, and raw addresses.

Kernels use no arrays and raise nothing, so their machine code runs without Python or Numba.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate

from ortdiffusion.runtime.kernels.modes import Mode

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Address: TypeAlias = int
# A result's type, and the function that writes its code from a builder and the arguments' values.
Typed: TypeAlias = tuple[Any, Callable[..., Any]] | None

I8, I16, I32, I64, F32 = (*map(ir.IntType, (8, 16, 32, 64)), ir.FloatType())
_OPTIONS = {"error_model": "numpy", "_nrt": False}

callbacks: list[Any] = []  # which native code calls by name, and so must be linked with it


def kernel(function: F) -> F:
    """Compile a function for other kernels to call."""
    bare = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(F, numba.njit(**_OPTIONS, **bare)(function))


def callback(function: Callable[..., int]) -> str:
    """Compile a function of addresses and integers for C to call, and return its symbol."""
    signature = types.int64(*[types.int64] * function.__code__.co_argcount)
    callbacks.append(numba.cfunc(signature, **_OPTIONS)(function))
    return str(callbacks[-1].native_name)


def builtin(typed: Callable[..., Typed]) -> Callable[..., Any]:
    """Make a function for kernels out of one that takes its arguments' types and writes LLVM."""

    def definition(typing_context: Any, *kinds: Any) -> Any:
        if (found := typed(*kinds)) is None:
            return None
        result, write = found

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            builder.context = context
            value = write(builder, *cgutils.unpack_tuple(builder, values[0]))
            return context.get_dummy_value() if result == types.void else value

        return result(types.StarArgTuple.from_types(kinds)), lower

    definition.__name__ = typed.__name__
    return cast(Callable[..., Any], extending.intrinsic(prefer_literal=True)(definition))


def call_named(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def pointer(builder: Any, address: Any, kind: Any, offset: int = 0) -> Any:
    return builder.inttoptr(builder.add(address, I64(offset)), kind.as_pointer())


class ModeType(types.Dummy):  # type: ignore[misc]
    """A `Mode` as a type, so that Numba compiles a copy of each kernel that it is passed to."""

    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        super().__init__(f"{mode.instructions.name}.{tuple(vars(mode).values())[1:]}")

    def type_of(self, name: str) -> Any:
        value = getattr(self.mode, name)
        return ModeType(value) if isinstance(value, Mode) else types.literal(value)


extending.register_model(ModeType)(extending.models.OpaqueModel)
extending.typeof_impl.register(Mode)(lambda mode, context: ModeType(mode))


@extending.infer_getattr
class _ModeAttributes(AttributeTemplate):  # type: ignore[misc]
    key = ModeType

    def generic_resolve(self, kind: ModeType, name: str) -> Any:
        return kind.type_of(name)


@extending.lower_getattr_generic(ModeType)  # type: ignore[untyped-decorator]
def _mode_attribute(context: Any, builder: Any, kind: ModeType, value: Any, name: str) -> Any:
    if isinstance(result := kind.type_of(name), ModeType):
        return value
    return context.get_constant(result.literal_type, result.literal_value)


def record(fields: type[T]) -> type[T]:
    """Turn a class of annotations into a structure that kernels share by reference."""

    def layout(annotation: Any) -> Any:
        return annotation.dtype if isinstance(annotation, types.Record) else np.dtype(annotation)

    dtype = np.dtype([(name, layout(kind)) for name, kind in fields.__annotations__.items()])
    return cast(type[T], numba.from_dtype(dtype))


@builtin
def new(kind: Any) -> Typed:
    """Return a record of zeros, which lasts until the calling kernel returns."""
    fields = kind.instance_type

    def write(builder: Any, _: Any) -> Any:
        words = cgutils.alloca_once(builder, ir.ArrayType(I64, fields.size // 8), zfill=True)
        return builder.bitcast(words, builder.context.get_value_type(fields))

    return fields, write


@builtin
def record_at(kind: Any, address: Any) -> Typed:
    fields = kind.instance_type
    return fields, lambda b, _, at: b.inttoptr(at, b.context.get_value_type(fields))


@builtin
def address_of(fields: Any) -> Typed:
    return types.int64, lambda builder, value: builder.ptrtoint(value, I64)


@builtin
def text(literal: Any) -> Typed:
    """Return the address of a constant string, as C has them."""
    if not isinstance(literal, types.StringLiteral):
        return None

    def write(builder: Any, _: Any) -> Any:
        constant = builder.context.insert_const_string(builder.module, literal.literal_value)
        return builder.ptrtoint(constant, I64)

    return types.int64, write


@builtin
def read_int(address: Any) -> Typed:
    return types.int64, lambda builder, at: builder.load(pointer(builder, at, I64), align=1)


@builtin
def write_int(address: Any, value: Any) -> Typed:
    return types.void, lambda builder, at, x: builder.store(x, pointer(builder, at, I64))


@builtin
def read_float(address: Any) -> Typed:
    return types.float32, lambda builder, at: builder.load(pointer(builder, at, F32), align=1)


@builtin
def write_float(address: Any, value: Any) -> Typed:
    def write(builder: Any, at: Any, x: Any) -> None:
        x = builder.context.cast(builder, x, value, types.float32)
        builder.store(x, pointer(builder, at, F32))

    return types.void, write


@builtin
def increment(address: Any) -> Typed:
    """Add one to a counter that threads share, and return what it was."""
    return types.int64, lambda b, at: b.atomic_rmw("add", pointer(b, at, I64), I64(1), "monotonic")


@builtin
def prefetch(address: Any) -> Typed:
    """Start to bring a line into the second cache. Any address will do."""

    def write(builder: Any, at: Any) -> None:
        line = pointer(builder, at, I8)
        call_named(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))

    return types.void, write


@builtin
def pieces(total: Any, size: Any) -> Typed:
    """Return how many pieces of this size it takes to cover a total. A size of 0 counts as 1."""

    def write(builder: Any, total: Any, size: Any) -> Any:
        size = builder.select(builder.icmp_signed(">", size, I64(0)), size, I64(1))
        return builder.udiv(builder.add(total, builder.sub(size, I64(1))), size)

    return types.int64, write


@builtin
def round_up(total: Any, multiple: Any) -> Typed:
    """Return the next multiple of a power of two."""
    return types.int64, lambda b, total, n: b.and_(b.add(total, b.sub(n, I64(1))), b.neg(n))


@builtin
def sqrt(number: Any) -> Typed:
    """Return a square root by the CPU's own instruction. `math.sqrt` would call the C library."""

    def write(builder: Any, x: Any) -> Any:
        x = builder.context.cast(builder, x, number, types.float64)
        return call_named(builder, "llvm.sqrt.f64", x.type, x)

    return types.float64, write
