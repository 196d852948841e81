"""Vectors for kernels. This is the only module that writes an instruction set's own instructions.

A `Tile` is some rows of vectors, each of 16 floats, that stay in registers. Tiles and numbers mix
in arithmetic, and broadcast as numpy's arrays do. LLVM splits a vector that is wider than the CPU's
registers. A lane may also hold a *word*: four int8, two int16 or bf16, or a sum of their products.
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
    I8,
    I16,
    I32,
    I64,
    ModeType,
    Typed,
    builtin,
    call_named,
    pointer,
)
from ortdiffusion.runtime.kernels.modes import BFLOAT16, FLOAT, LANES, PANEL, VECTOR_BYTES, Mode

Tile: TypeAlias = Any  # as kernels annotate it
_Value: TypeAlias = Any  # LLVM's

_FLOATS, _INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_HIGH_HALF = -(1 << 16)
_TO_BF16 = "llvm.x86.avx512bf16.cvtne{}ps2bf16.512"  # of one vector, or of 2
_EXPONENTS = (-60.0, 126.0)  # of `exp2`. Lower ones could lead to subnormal numbers, which are slow
_BELOW_LEVELS = -10.0  # an exponent whose level rounds to 0


class _TileType(types.Type):  # type: ignore[misc]
    """Tiles of int16 words can only be added to and subtracted from each other."""

    def __init__(self, rows: int, columns: int, is_int16: bool = False) -> None:
        self.rows, self.columns, self.is_int16 = rows, columns, is_int16
        super().__init__(f"Tile({rows}, {columns}, {is_int16})")


@extending.register_model(_TileType)
class _TileModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, tile: _TileType) -> None:
        super().__init__(manager, tile, ir.ArrayType(_FLOATS, tile.rows * tile.columns))


_VECTOR = _TileType(1, 1)


def _join(b: Any, vectors: Sequence[_Value]) -> _Value:
    return cgutils.pack_array(b, [b.bitcast(vector, _FLOATS) for vector in vectors])


def _split(b: Any, tile: _Value) -> list[_Value]:
    return [b.extract_value(tile, n) for n in range(tile.type.count)]


def _shuffle(b: Any, first: _Value, second: _Value, order: Sequence[int]) -> _Value:
    return b.shuffle_vector(first, second, ir.VectorType(I32, len(order))(list(order)))


def _splat(b: Any, x: _Value) -> _Value:
    one = b.insert_element(ir.VectorType(x.type, 1)(ir.Undefined), x, I32(0))
    return _shuffle(b, one, one, [0] * LANES)


def _recast(b: Any, vector: _Value, element: Any) -> _Value:
    """Read a vector's bytes as integers of another width."""
    bits = vector.type.count * getattr(vector.type.element, "width", 32)
    return b.bitcast(vector, ir.VectorType(element, bits // element.width))


def _places(b: Any, tile: _TileType, address: _Value, stride: _Value) -> list[_Value]:
    rows = [b.add(address, b.mul(stride, I64(row))) for row in range(tile.rows)]
    return [pointer(b, row, _FLOATS, VECTOR_BYTES * n) for row in rows for n in range(tile.columns)]


def _row_starts(b: Any, tile: _TileType, rows: _Value, offset: _Value) -> list[_Value]:
    if rows.type == I64:
        return [b.add(b.add(rows, offset), I64(4 * row)) for row in range(tile.rows)]
    return [b.add(address, offset) for address in cgutils.unpack_tuple(b, rows)]


@builtin
def zeros(rows: Any, columns: Any) -> Typed:
    if not isinstance(rows, types.Literal) or not isinstance(columns, types.Literal):
        return None
    tile = _TileType(rows.literal_value, columns.literal_value)
    return tile, lambda b, *_: b.context.get_value_type(tile)(None)


@builtin
def load_tile(like: _TileType, address: Any, stride: Any) -> Typed:
    def write(b: Any, _: _Value, address: _Value, stride: _Value) -> _Value:
        return _join(b, [b.load(place, align=1) for place in _places(b, like, address, stride)])

    return like, write


@builtin
def store_tile(address: Any, stride: Any, tile: _TileType) -> Typed:
    def write(b: Any, address: _Value, stride: _Value, values: _Value) -> None:
        for place, vector in zip(_places(b, tile, address, stride), _split(b, values), strict=True):
            b.store(vector, place, align=1)

    return types.void, write


@builtin
def load_column(like: _TileType, rows: Any, offset: Any) -> Typed:
    """Return a column as high as `like`, each of whose rows repeats one float. See `dot`."""

    def write(b: Any, _: _Value, addresses: _Value, offset: _Value) -> _Value:
        places = (pointer(b, start, F32) for start in _row_starts(b, like, addresses, offset))
        return _join(b, [_splat(b, b.load(place, align=1)) for place in places])

    return _TileType(like.rows, 1), write


def _whole_or_masked(
    b: Any, tile: _TileType, count: _Value, access: Callable[[int, _Value | None], object]
) -> None:
    """Access each vector of a row, with a mask only if need be, which is slow on some CPUs."""
    is_whole = b.icmp_signed(">=", count, I64(tile.columns * LANES))
    with b.if_else(is_whole, likely=True) as (then, otherwise):
        with then:
            for column in range(tile.columns):
                access(column, None)
        with otherwise:
            limit = _splat(b, b.trunc(count, I32))
            for column in range(tile.columns):
                lanes = _INTS([column * LANES + lane for lane in range(LANES)])
                access(column, b.icmp_signed("<", lanes, limit))


def _loader(tile: _TileType) -> Callable[..., Any]:
    def write(b: Any, address: _Value, count: _Value) -> _Value:
        places = _places(b, tile, address, I64(0))
        results = [cgutils.alloca_once(b, _FLOATS) for _ in places]

        def access(n: int, mask: _Value | None) -> None:
            if mask is None:
                x = b.load(places[n], align=1)
            else:
                operands = (places[n], I32(1), mask, _FLOATS(None))
                x = call_named(b, "llvm.masked.load.v16f32.p0", _FLOATS, *operands)
            b.store(x, results[n])

        _whole_or_masked(b, tile, count, access)
        return _join(b, list(map(b.load, results)))

    return builtin(lambda address, count: (tile, write))


# Each takes an address and a count, and returns up to that many floats, with zeros after them.
load, load_panel = _loader(_VECTOR), _loader(_TileType(1, PANEL // LANES))


@builtin
def store(address: Any, count: Any, row: _TileType) -> Typed:
    """Store up to `count` floats of a vector or a panel."""

    def write(b: Any, address: _Value, count: _Value, tile: _Value) -> None:
        places, vectors = _places(b, row, address, I64(0)), _split(b, tile)

        def access(n: int, mask: _Value | None) -> None:
            if mask is None:
                b.store(vectors[n], places[n], align=1)
            else:
                operands = (vectors[n], places[n], I32(1), mask)
                call_named(b, "llvm.masked.store.v16f32.p0", ir.VoidType(), *operands)

        _whole_or_masked(b, row, count, access)

    return types.void, write


def _elementwise(operation: Callable[..., _Value], *kinds: Any) -> Typed:
    tiles = [kind for kind in kinds if isinstance(kind, _TileType)]
    rows, columns = max(t.rows for t in tiles), max(t.columns for t in tiles)
    result = _TileType(rows, columns, tiles[0].is_int16)

    def broadcast(b: Any, kind: Any, value: _Value) -> list[_Value]:
        if not isinstance(kind, _TileType):
            number = b.context.cast(b, value, kind, types.float32)
            kind, value = _VECTOR, _join(b, [_splat(b, number)])
        own = np.arange(kind.rows * kind.columns).reshape(kind.rows, kind.columns)
        vectors = _split(b, value)
        return [vectors[n] for n in np.broadcast_to(own, (result.rows, result.columns)).flat]

    def write(b: Any, *values: _Value) -> _Value:
        operands = (broadcast(b, *pair) for pair in zip(kinds, values, strict=True))
        return _join(b, [operation(b, *vectors) for vectors in zip(*operands, strict=True)])

    return result, write


def _overload(operators: Sequence[Callable[..., Any]], instruction: str) -> None:
    # A product may fuse with the sum that reads it.
    operation = functools.partial(getattr(ir.IRBuilder, f"f{instruction}"), flags=["contract"])

    def on_int16(b: Any, *vectors: _Value) -> _Value:
        return getattr(b, instruction)(*(_recast(b, vector, I16) for vector in vectors))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> _Value:
        builder.context = context
        own = on_int16 if signature.return_type.is_int16 else operation
        typed = _elementwise(own, *signature.args)
        return typed and typed[1](builder, *values)

    def result(first: Any, second: Any) -> Any:
        has_tile = isinstance(first, _TileType) or isinstance(second, _TileType)
        typed = _elementwise(operation, first, second) if has_tile else None
        return typed and typed[0]

    for function in operators:
        extending.type_callable(function)(lambda context: result)
        for kinds in (_TileType, _TileType), (_TileType, types.Number), (types.Number, _TileType):
            extending.lower_builtin(function, *kinds)(lower)


_overload((operator.add, operator.iadd), "add")
_overload((operator.sub, operator.isub), "sub")
_overload((operator.mul, operator.imul), "mul")
_overload((operator.truediv,), "div")


def _larger(b: Any, first: _Value, second: _Value) -> _Value:
    return b.select(b.fcmp_ordered(">", first, second), first, second)


def _smaller(b: Any, first: _Value, second: _Value) -> _Value:
    return b.select(b.fcmp_ordered("<", first, second), first, second)


@builtin
def maximum(first: Any, second: Any) -> Typed:
    """Return the larger in each lane, or the second if either is NaN."""
    return _elementwise(_larger, first, second)


@builtin
def minimum(first: Any, second: Any) -> Typed:
    return _elementwise(_smaller, first, second)


@builtin
def stacked(*tiles: _TileType) -> Typed:
    """Return the rows of these tiles as one."""

    def write(b: Any, *values: _Value) -> _Value:
        return _join(b, [vector for tile in values for vector in _split(b, tile)])

    return _TileType(sum(tile.rows for tile in tiles), tiles[0].columns, tiles[0].is_int16), write


@builtin
def column_maxima(tile: _TileType) -> Typed:
    def write(b: Any, values: _Value) -> _Value:
        columns = (_split(b, values)[n :: tile.columns] for n in range(tile.columns))
        return _join(b, [functools.reduce(functools.partial(_larger, b), c) for c in columns])

    return _TileType(1, tile.columns), write


def _across_lanes(operation: Callable[..., _Value]) -> Callable[..., Any]:
    def write(b: Any, tile: _Value) -> _Value:
        vector = functools.reduce(functools.partial(operation, b), _split(b, tile))
        while half := vector.type.count // 2:
            halves = (_shuffle(b, vector, vector, range(at, at + half)) for at in (0, half))
            vector = operation(b, *halves)
        return b.extract_element(vector, I32(0))

    return builtin(lambda vector: (types.float32, write))


lane_sum, lane_maximum, lane_minimum = map(_across_lanes, (ir.IRBuilder.fadd, _larger, _smaller))


@builtin
def transposed(square: _TileType) -> Typed:
    """Return the transpose of a tile of 16 rows of one vector."""

    def write(b: Any, tile: _Value) -> _Value:
        rows, half = _split(b, tile), LANES // 2
        zips = [[at + n // 2 + LANES * (n % 2) for n in range(LANES)] for at in (0, half)]
        for _ in range(4):
            rows = [_shuffle(b, rows[n], rows[n + half], z) for n in range(half) for z in zips]
        return _join(b, rows)

    return square, write


def _polynomial(b: Any, fitted: Any, x: _Value) -> _Value:
    *others, last = fitted.convert(kind=np.polynomial.Polynomial).coef.astype(np.float32).tolist()
    y = _FLOATS(last)
    for coefficient in reversed(others):
        y = b.fadd(b.fmul(y, x, flags=["contract"]), _FLOATS(coefficient), flags=["contract"])
    return y


def _by_scalef(b: Any, fitted: Any, x: _Value) -> _Value:
    """Return a polynomial of each number's fraction, times two to the power of its floor."""
    name, unmasked = "llvm.x86.avx512.mask.{}.ps.512", (x, I16(-1), I32(4))
    fraction = call_named(b, name.format("reduce"), _FLOATS, x, I32(9), *unmasked)
    y = _polynomial(b, fitted, fraction)
    return call_named(b, name.format("scalef"), _FLOATS, y, x, *unmasked)


@builtin
def exp2(mode: ModeType, tile: _TileType, degree: Any) -> Typed:
    """Return 2 ** x, by a polynomial: within 0.01% at degree 3, and 0.00003% at degree 5."""
    if not isinstance(degree, types.Literal):
        return None
    fitted = np.polynomial.Chebyshev.interpolate(np.exp2, degree.literal_value, [0, 1])

    def power(b: Any, x: _Value) -> _Value:
        x = _larger(b, _FLOATS(_EXPONENTS[0]), x)
        if mode.mode.instructions.register_lanes == LANES:
            return _by_scalef(b, fitted, x)
        x = _smaller(b, _FLOATS(_EXPONENTS[1]), x)
        whole = b.fadd(b.fsub(x, _FLOATS(0.5)), _FLOATS(_ROUNDER))
        scale = b.shl(b.add(b.bitcast(whole, _INTS), _INTS(127)), _INTS(23))
        y = _polynomial(b, fitted, b.fsub(x, b.fsub(whole, _FLOATS(_ROUNDER))))
        return b.fmul(y, b.bitcast(scale, _FLOATS), flags=["contract"])

    return _mapped(power, tile)


@builtin
def exp2_levels(mode: ModeType, tile: _TileType) -> Typed:
    """Return 254 * 2 ** x for x up to 0, to within 1. So it can be rounded to uint8."""

    def power(b: Any, x: _Value) -> _Value:
        if mode.mode.instructions.register_lanes == LANES:
            return _by_scalef(b, 254 * np.polynomial.Chebyshev.interpolate(np.exp2, 2, [0, 1]), x)
        # Squaring a 16th root takes fewer instructions than splitting off the exponent.
        xs = np.linspace(_BELOW_LEVELS, 0)
        root = np.polynomial.Chebyshev.fit(xs, (254 * 2**xs) ** (1 / 16), 2, w=2 ** (0.7 * xs))
        y = _polynomial(b, root, _larger(b, _FLOATS(_BELOW_LEVELS), x))
        for _ in range(4):
            y = b.fmul(y, y, flags=["contract"])
        return y

    return _mapped(power, tile)


def _mapped(operation: Callable[..., _Value], tile: _TileType) -> Typed:
    """Apply an operation to each vector of the tile that follows a builtin's mode."""
    return tile, lambda b, mode, values, *_: _join(b, [operation(b, x) for x in _split(b, values)])


def _rounded(b: Any, vector: _Value) -> _Value:
    """Return lanes whose low bytes are the nearest integers, signed or not."""
    return b.bitcast(b.fadd(vector, _FLOATS(_ROUNDER), flags=["contract"]), _INTS)


def _nearest_bf16(b: Any, vector: _Value) -> _Value:
    """Return lanes whose high halves are the nearest bf16, with ties to even."""
    bits = b.bitcast(vector, _INTS)
    bias = b.add(b.and_(b.lshr(bits, _INTS(16)), _INTS(1)), _INTS(0x7FFF))
    return b.select(b.fcmp_unordered("uno", vector, vector), _INTS(-1), b.add(bits, bias))


@builtin
def store_activations(mode: ModeType, address: Any, stride: Any, tile: _TileType) -> Typed:
    """Round a tile to the mode's format, and store it for `dot` to repeat along its rows."""

    def narrowed(b: Any, x: _Value) -> _Value:
        if mode.mode.is_integer:
            return b.trunc(_rounded(b, x), ir.VectorType(I8 if mode.mode.is_int8 else I16, LANES))
        if mode.mode.widens_bf16:
            return b.and_(_nearest_bf16(b, x), _INTS(_HIGH_HALF))
        if mode.mode.format == BFLOAT16:
            return call_named(b, _TO_BF16.format(""), ir.VectorType(I16, LANES), x)
        return x

    def write(b: Any, _: _Value, address: _Value, stride: _Value, values: _Value) -> None:
        size = LANES * mode.mode.activation_bytes
        for n, vector in enumerate(_split(b, values)):
            (row, column), x = divmod(n, tile.columns), narrowed(b, vector)
            start = b.add(address, b.mul(stride, I64(row)))
            b.store(x, pointer(b, start, x.type, column * size), align=1)

    return types.void, write


@builtin
def to_words(mode: ModeType, tile: _TileType) -> Typed:
    """Round a tile of finite numbers to the mode's format. Each `depth` rows become one."""
    if tile.is_int16:
        return tile, lambda b, _, words: words
    depth = mode.mode.depth

    def zipped(b: Any, pair: list[_Value], element: Any, part: int) -> _Value:
        """Return the first or second of each two elements of two vectors, by turns."""
        low, high = (_recast(b, vector, element) for vector in pair)
        count = low.type.count
        return _shuffle(b, low, high, [n - n % 2 + part + n % 2 * count for n in range(count)])

    def word(b: Any, rows: list[_Value]) -> _Value:
        if depth == 4:
            levels = [_rounded(b, row) for row in rows]
            return zipped(b, [zipped(b, levels[at : at + 2], I8, 0) for at in (0, 2)], I16, 0)
        if mode.mode.widens_bf16:
            return zipped(b, [_nearest_bf16(b, row) for row in rows], I16, 1)
        if depth == 2:
            both = call_named(b, _TO_BF16.format(2), ir.VectorType(I16, 2 * LANES), *rows[::-1])
            return _shuffle(b, both, both, [n // 2 + n % 2 * LANES for n in range(2 * LANES)])
        return rows[0]

    def write(b: Any, _: _Value, values: _Value) -> _Value:
        columns = [_split(b, values)[n :: tile.columns] for n in range(tile.columns)]
        starts = range(0, tile.rows, depth)
        return _join(b, [word(b, column[at : at + depth]) for at in starts for column in columns])

    return _TileType(tile.rows // depth, tile.columns), write


def _widened(b: Any, words: _Value, half: int) -> _Value:
    """Return the first or second bf16 of each word as a float."""
    bits = b.bitcast(words, _INTS)
    return b.and_(bits, _INTS(_HIGH_HALF)) if half else b.shl(bits, _INTS(16))


def _words(mode: ModeType, address: Any) -> Typed:
    """Load a vector of words, as the rows that `to_words` would make it from.

    Signed int8 gives two vectors of int16 words: the first half of each word, and the second.
    """

    def int16(b: Any, words: _Value, half: int) -> _Value:
        levels, order = _recast(b, words, I8), np.arange(VECTOR_BYTES)
        twice = _shuffle(b, levels, levels, (order & -4 | 2 * half | order // 2 % 2).tolist())
        shorts = _recast(b, twice, I16)
        return b.ashr(shorts, shorts.type(8))

    def write(b: Any, _: _Value, address: _Value) -> _Value:
        words = b.load(pointer(b, address, _FLOATS), align=1)
        if mode.mode.format == FLOAT:
            return _join(b, [words])
        widen = int16 if mode.mode.is_int8 else _widened
        return _join(b, [widen(b, words, half) for half in (0, 1)])

    return _TileType(1, 2, True) if mode.mode.is_int8 else _TileType(mode.mode.depth, 1), write


load_words = builtin(_words)


@builtin
def load_activations(mode: ModeType, address: Any) -> Typed:
    """Load 16 unsigned int8 as floats, or else do as `load_words` does."""

    def write(b: Any, _: _Value, address: _Value) -> _Value:
        levels = b.load(pointer(b, address, ir.VectorType(I8, LANES)), align=1)
        return _join(b, [b.uitofp(levels, _FLOATS)])

    return (_VECTOR, write) if mode.mode.is_int8 else _words(mode, address)


@builtin
def to_floats(mode: ModeType, sums: _TileType) -> Typed:
    """Return the sums that `dot` made, as floats."""

    def write(b: Any, _: _Value, tile: _Value) -> _Value:
        if not mode.mode.is_integer:
            return tile
        return _join(b, [b.sitofp(b.bitcast(x, _INTS), _FLOATS) for x in _split(b, tile)])

    return sums, write


@builtin
def load_addresses(like: _TileType, table: Any) -> Typed:
    """Return one address from a table for each of a tile's rows."""

    def write(b: Any, _: _Value, table: _Value) -> _Value:
        return cgutils.pack_array(
            b, [b.load(pointer(b, table, I64, 8 * n)) for n in range(like.rows)]
        )

    return types.UniTuple(types.int64, like.rows), write


@builtin
def dot(
    mode: ModeType, sums: _TileType, rows: Any, offset: Any, columns: Any, stride: Any
) -> Typed:
    """Add to the sums the products of a word for each row and a vector of words for each column.

    `rows` is an address for each row, or one for consecutive words, and `offset` is added to it.
    The columns' vectors lie `stride` apart. In int8 the rows are unsigned, or in attention the
    columns, and no two neighbours of the signed side may add up to more than 127.
    """

    def write(b: Any, _: _Value, tile: _Value, *arguments: _Value) -> _Value:
        addresses, offset, first, stride = arguments
        starts = _row_starts(b, sums, addresses, _opaque(b, mode.mode, offset))
        places = _places(b, _TileType(sums.columns, 1), _opaque(b, mode.mode, first), stride)
        totals = _split(b, tile)
        for half in range(2 if mode.mode.widens_bf16 else 1):
            right = [b.bitcast(b.load(place, align=1), _INTS) for place in places]
            if mode.mode.widens_bf16:
                right = [_widened(b, words, half) for words in right]
            for row, start in enumerate(starts):
                left = _splat(b, b.load(pointer(b, start, I32, 4 * half), align=1))
                for n, vector in enumerate(right, row * sums.columns):
                    totals[n] = _multiply_add(b, mode.mode, totals[n], left, vector)
                _finish_first(b, mode.mode, totals[row * sums.columns :][: sums.columns])
        return _join(b, totals)

    return sums, write


def _opaque(b: Any, mode: Mode, integer: _Value) -> _Value:
    """Hide how an integer grows in a loop, or LLVM would update each address that it is in."""
    if mode.is_attention or not mode.instructions.register_lanes:
        return integer
    return b.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [integer], side_effect=False)


def _registers(b: Any, mode: Mode, vector: _Value) -> list[_Value]:
    lanes = mode.instructions.register_lanes or LANES
    return [_shuffle(b, vector, vector, range(at, at + lanes)) for at in range(0, LANES, lanes)]


def _finish_first(b: Any, mode: Mode, vectors: list[_Value]) -> None:
    """Make LLVM compute `vectors` before any later load, or it would load first and spill."""
    if mode.instructions.register_lanes:
        values = [register for vector in vectors for register in _registers(b, mode, vector)]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        b.asm(kind, "", ",".join("v" * len(values)), values, side_effect=True)


def _multiply_add(b: Any, mode: Mode, total: _Value, left: _Value, right: _Value) -> _Value:
    if mode.format == FLOAT or mode.widens_bf16:
        product = b.fmul(b.bitcast(left, _FLOATS), b.bitcast(right, _FLOATS), flags=["contract"])
        return b.fadd(total, product, flags=["contract"])
    if mode.format == BFLOAT16:
        return call_named(b, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, total, left, right)
    operands = (b.bitcast(total, _INTS), *((right, left) if mode.is_attention else (left, right)))
    registers = zip(*(_registers(b, mode, operand) for operand in operands), strict=True)
    sums = [(_int8_dot if mode.is_int8 else _int16_dot)(b, mode, *three) for three in registers]
    return _shuffle(b, sums[0], sums[-1], range(LANES))


def _int8_dot(b: Any, mode: Mode, total: _Value, unsigned: _Value, signed: _Value) -> _Value:
    kind = total.type
    if not mode.instructions.register_lanes:
        for shift in range(0, 32, 8):
            first = b.and_(b.lshr(unsigned, kind(shift)), kind(255))
            total = b.add(total, b.mul(first, b.ashr(b.shl(signed, kind(24 - shift)), kind(24))))
        return total
    if mode.instructions.has_vnni:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * kind.count}"
        return call_named(b, name, kind, total, unsigned, signed)
    name = "llvm.x86." + ("avx512.pmaddubs.w.512" if kind.count == LANES else "avx2.pmadd.ub.sw")
    shorts = ir.VectorType(I16, 2 * kind.count)
    pairs = call_named(b, name, shorts, *(_recast(b, x, I8) for x in (unsigned, signed)))
    return _int16_dot(b, mode, total, pairs, shorts(1))


def _int16_dot(b: Any, mode: Mode, total: _Value, *words: _Value) -> _Value:
    kind = total.type
    if not mode.instructions.register_lanes:
        for shift in (0, 16):
            total = b.add(total, b.mul(*(b.ashr(b.shl(x, kind(shift)), kind(16)) for x in words)))
        return total
    name = "llvm.x86." + ("avx512.pmaddw.d.512" if kind.count == LANES else "avx2.pmadd.wd")
    return b.add(total, call_named(b, name, kind, *(_recast(b, x, I16) for x in words)))
