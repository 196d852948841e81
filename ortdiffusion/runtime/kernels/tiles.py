"""Tiles: loading, storing and arithmetic, which are the same for every instruction set.

A `Tile` is some rows of vectors, each of 16 floats, that stay in registers. Tiles and numbers mix
in arithmetic, and broadcast as numpy's arrays do. LLVM splits a vector that is wider than the CPU's
registers.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from ortdiffusion.runtime.kernels.language import (
    F32,
    I16,
    I32,
    I64,
    Typed,
    builtin,
    call_named,
    pointer,
)
from ortdiffusion.runtime.kernels.modes import LANES, PANEL, RUN_STEPS, VECTOR_BYTES

Tile: TypeAlias = Any  # as kernels annotate it
Value: TypeAlias = Any  # LLVM's

FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)


class TileType(types.Type):  # type: ignore[misc]
    """Tiles of int16 words can only be added to and subtracted from each other."""

    def __init__(self, rows: int, columns: int, is_int16: bool = False) -> None:
        self.rows, self.columns, self.is_int16 = rows, columns, is_int16
        super().__init__(f"Tile({rows}, {columns}, {is_int16})")


@extending.register_model(TileType)
class _TileModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, tile: TileType) -> None:
        super().__init__(manager, tile, ir.ArrayType(FLOATS, tile.rows * tile.columns))


VECTOR = TileType(1, 1)


def join(b: Any, vectors: Sequence[Value]) -> Value:
    return cgutils.pack_array(b, [b.bitcast(vector, FLOATS) for vector in vectors])


def split(b: Any, tile: Value) -> list[Value]:
    return [b.extract_value(tile, n) for n in range(tile.type.count)]


def shuffle(b: Any, first: Value, second: Value, order: Sequence[int]) -> Value:
    return b.shuffle_vector(first, second, ir.VectorType(I32, len(order))(list(order)))


def splat(b: Any, x: Value) -> Value:
    one = b.insert_element(ir.VectorType(x.type, 1)(ir.Undefined), x, I32(0))
    return shuffle(b, one, one, [0] * LANES)


def recast(b: Any, vector: Value, element: Any) -> Value:
    """Read a vector's bytes as integers of another width."""
    bits = vector.type.count * getattr(vector.type.element, "width", 32)
    return b.bitcast(vector, ir.VectorType(element, bits // element.width))


def pointers(b: Any, tile: TileType, address: Value, stride: Value) -> list[Value]:
    rows = [b.add(address, b.mul(stride, I64(row))) for row in range(tile.rows)]
    return [pointer(b, row, FLOATS, VECTOR_BYTES * n) for row in rows for n in range(tile.columns)]


def row_starts(b: Any, tile: TileType, rows: Value, offset: Value) -> list[Value]:
    if rows.type == I64:
        return [b.add(b.add(rows, offset), I64(4 * row)) for row in range(tile.rows)]
    return [b.add(address, offset) for address in cgutils.unpack_tuple(b, rows)]


@builtin
def zeros(rows: Any, columns: Any) -> Typed:
    if not isinstance(rows, types.Literal) or not isinstance(columns, types.Literal):
        return None
    tile = TileType(rows.literal_value, columns.literal_value)
    return tile, lambda b, *_: b.context.get_value_type(tile)(None)


@builtin
def load_tile(like: TileType, address: Any, stride: Any) -> Typed:
    def write(b: Any, _: Value, address: Value, stride: Value) -> Value:
        return join(b, [b.load(place, align=1) for place in pointers(b, like, address, stride)])

    return like, write


@builtin
def store_tile(address: Any, stride: Any, tile: TileType) -> Typed:
    def write(b: Any, address: Value, stride: Value, values: Value) -> None:
        for place, vector in zip(pointers(b, tile, address, stride), split(b, values), strict=True):
            b.store(vector, place, align=1)

    return types.void, write


@builtin
def load_row(like: TileType, address: Any, stride: Any) -> Typed:
    """Return a tile whose rows all have the vectors that lie `stride` apart."""

    def write(b: Any, _: Value, address: Value, stride: Value) -> Value:
        places = pointers(b, TileType(like.columns, 1), address, stride)
        return join(b, [b.load(place, align=1) for place in places] * like.rows)

    return like, write


@builtin
def load_column(like: TileType, rows: Any, offset: Any) -> Typed:
    """Return a column as high as `like`, each of whose rows repeats one float, as in `dot`."""

    def write(b: Any, _: Value, addresses: Value, offset: Value) -> Value:
        places = (pointer(b, start, F32) for start in row_starts(b, like, addresses, offset))
        return join(b, [splat(b, b.load(place, align=1)) for place in places])

    return TileType(like.rows, 1), write


def _whole_or_masked(
    b: Any, tile: TileType, count: Value, access: Callable[[int, Value | None], object]
) -> None:
    """Access each vector of a row, with a mask only if need be, which is slow on some CPUs."""
    is_whole = b.icmp_signed(">=", count, I64(tile.columns * LANES))
    with b.if_else(is_whole, likely=True) as (then, otherwise):
        with then:
            for column in range(tile.columns):
                access(column, None)
        with otherwise:
            limit = splat(b, b.trunc(count, I32))
            for column in range(tile.columns):
                lanes = INTS([column * LANES + lane for lane in range(LANES)])
                access(column, b.icmp_signed("<", lanes, limit))


def _loader(tile: TileType) -> Callable[..., Any]:
    def write(b: Any, address: Value, count: Value) -> Value:
        places = pointers(b, tile, address, I64(0))
        results = [cgutils.alloca_once(b, FLOATS) for _ in places]

        def access(n: int, mask: Value | None) -> None:
            if mask is None:
                x = b.load(places[n], align=1)
            else:
                operands = (places[n], I32(1), mask, FLOATS(None))
                x = call_named(b, "llvm.masked.load.v16f32.p0", FLOATS, *operands)
            b.store(x, results[n])

        _whole_or_masked(b, tile, count, access)
        return join(b, list(map(b.load, results)))

    return builtin(lambda address, count: (tile, write))


# Each takes an address and a count, and returns up to that many floats, with zeros after them.
load, load_panel = _loader(VECTOR), _loader(TileType(1, PANEL // LANES))


@builtin
def store(address: Any, count: Any, row: TileType) -> Typed:
    """Store up to `count` floats of a vector or a panel."""

    def write(b: Any, address: Value, count: Value, tile: Value) -> None:
        places, vectors = pointers(b, row, address, I64(0)), split(b, tile)

        def access(n: int, mask: Value | None) -> None:
            if mask is None:
                b.store(vectors[n], places[n], align=1)
            else:
                operands = (vectors[n], places[n], I32(1), mask)
                call_named(b, "llvm.masked.store.v16f32.p0", ir.VoidType(), *operands)

        _whole_or_masked(b, row, count, access)

    return types.void, write


def _elementwise(operation: Callable[..., Value], *kinds: Any) -> Typed:
    tiles = [kind for kind in kinds if isinstance(kind, TileType)]
    rows, columns = max(t.rows for t in tiles), max(t.columns for t in tiles)
    result = TileType(rows, columns, tiles[0].is_int16)

    def broadcast(b: Any, kind: Any, value: Value) -> list[Value]:
        if not isinstance(kind, TileType):
            number = b.context.cast(b, value, kind, types.float32)
            kind, value = VECTOR, join(b, [splat(b, number)])
        own = np.arange(kind.rows * kind.columns).reshape(kind.rows, kind.columns)
        vectors = split(b, value)
        return [vectors[n] for n in np.broadcast_to(own, (result.rows, result.columns)).flat]

    def write(b: Any, *values: Value) -> Value:
        operands = (broadcast(b, *pair) for pair in zip(kinds, values, strict=True))
        return join(b, [operation(b, *vectors) for vectors in zip(*operands, strict=True)])

    return result, write


def _overload(operators: Sequence[Callable[..., Any]], instruction: str) -> None:
    # A product may fuse with the sum that reads it.
    operation = functools.partial(getattr(ir.IRBuilder, f"f{instruction}"), flags=["contract"])

    def on_int16(b: Any, *vectors: Value) -> Value:
        return getattr(b, instruction)(*(recast(b, vector, I16) for vector in vectors))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Value:
        builder.context = context
        own = on_int16 if signature.return_type.is_int16 else operation
        typed = _elementwise(own, *signature.args)
        return typed and typed[1](builder, *values)

    def result(first: Any, second: Any) -> Any:
        has_tile = isinstance(first, TileType) or isinstance(second, TileType)
        typed = _elementwise(operation, first, second) if has_tile else None
        return typed and typed[0]

    for function in operators:
        extending.type_callable(function)(lambda context: result)
        for kinds in (TileType, TileType), (TileType, types.Number), (types.Number, TileType):
            extending.lower_builtin(function, *kinds)(lower)


_overload((operator.add, operator.iadd), "add")
_overload((operator.sub, operator.isub), "sub")
_overload((operator.mul, operator.imul), "mul")
_overload((operator.truediv,), "div")


def larger(b: Any, first: Value, second: Value) -> Value:
    return b.select(b.fcmp_ordered(">", first, second), first, second)


def smaller(b: Any, first: Value, second: Value) -> Value:
    return b.select(b.fcmp_ordered("<", first, second), first, second)


@builtin
def maximum(first: Any, second: Any) -> Typed:
    """Return the larger in each lane, or the second if either is NaN."""
    return _elementwise(larger, first, second)


@builtin
def minimum(first: Any, second: Any) -> Typed:
    return _elementwise(smaller, first, second)


@builtin
def stacked(*tiles: TileType) -> Typed:
    """Return the rows of these tiles as one."""

    def write(b: Any, *values: Value) -> Value:
        return join(b, [vector for tile in values for vector in split(b, tile)])

    return TileType(sum(tile.rows for tile in tiles), tiles[0].columns, tiles[0].is_int16), write


@builtin
def column_maxima(tile: TileType) -> Typed:
    def write(b: Any, values: Value) -> Value:
        columns = (split(b, values)[n :: tile.columns] for n in range(tile.columns))
        return join(b, [functools.reduce(functools.partial(larger, b), c) for c in columns])

    return TileType(1, tile.columns), write


def _across_lanes(operation: Callable[..., Value]) -> Callable[..., Any]:
    def write(b: Any, tile: Value) -> Value:
        vector = functools.reduce(functools.partial(operation, b), split(b, tile))
        while half := vector.type.count // 2:
            halves = (shuffle(b, vector, vector, range(at, at + half)) for at in (0, half))
            vector = operation(b, *halves)
        return b.extract_element(vector, I32(0))

    return builtin(lambda vector: (types.float32, write))


lane_sum, lane_maximum, lane_minimum = map(_across_lanes, (ir.IRBuilder.fadd, larger, smaller))


@builtin
def transposed(square: TileType) -> Typed:
    """Return the transpose of a tile of 16 rows of one vector."""

    def write(b: Any, tile: Value) -> Value:
        rows, half = split(b, tile), LANES // 2
        zips = [[at + n // 2 + LANES * (n % 2) for n in range(LANES)] for at in (0, half)]
        for _ in range(4):
            rows = [shuffle(b, rows[n], rows[n + half], z) for n in range(half) for z in zips]
        return join(b, rows)

    return square, write


@builtin
def as_int16(tile: TileType) -> Typed:
    return TileType(tile.rows, tile.columns, True), lambda b, values: values


def _exchanged(b: Any, vector: Value, distance: int) -> Value:
    return shuffle(b, vector, vector, [lane ^ distance for lane in range(LANES)])


@builtin
def neighbours(vector: TileType) -> Typed:
    """Return a vector with the two lanes of each pair exchanged."""
    return vector, lambda b, tile: join(b, [_exchanged(b, split(b, tile)[0], 1)])


@builtin
def hadamard(tile: TileType) -> Typed:
    """Multiply all of a tile's numbers, in order, by Sylvester's matrix of ones and minus ones."""

    def write(b: Any, values: Value) -> Value:
        xs = split(b, values)
        for apart in (1, 2, 4, 8):
            signs = FLOATS([-1.0 if lane & apart else 1.0 for lane in range(LANES)])
            signed = (b.fmul(x, signs, flags=["contract"]) for x in xs)
            others = (_exchanged(b, x, apart) for x in xs)
            xs = [b.fadd(*pair, flags=["contract"]) for pair in zip(signed, others, strict=True)]
        for apart in (1 << n for n in range(len(xs).bit_length() - 1)):
            xs = [(b.fsub if n & apart else b.fadd)(xs[n ^ apart], x) for n, x in enumerate(xs)]
        return join(b, xs)

    return tile, write


@builtin
def run_sums(tile: TileType) -> Typed:
    """Sum each set of a row's channels that a run adds in half a lane. Lanes repeat the sums."""

    def write(b: Any, values: Value) -> Value:
        vectors, size = split(b, values), 4 * RUN_STEPS // LANES
        runs = (vectors[at : at + size] for at in range(0, len(vectors), size))
        sums = [functools.reduce(b.fadd, run) for run in runs]
        for apart in (1, 4, 8):
            sums = [b.fadd(x, _exchanged(b, x, apart)) for x in sums]
        return join(b, sums)

    return TileType(tile.rows * tile.columns * LANES // (4 * RUN_STEPS), 1), write
