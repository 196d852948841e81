"""Exponentials, rounding and products: the only code that knows each set's instructions.

A lane of a tile may hold a *word*: four int8, two int16 or bf16, or a sum of their products.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from ortdiffusion.runtime.kernels.language import (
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
from ortdiffusion.runtime.kernels.modes import BFLOAT16, FLOAT, LANES, RUN_STEPS, VECTOR_BYTES, Mode
from ortdiffusion.runtime.kernels.tiles import (
    FLOATS,
    INTS,
    VECTOR,
    TileType,
    Value,
    join,
    larger,
    pointers,
    recast,
    row_starts,
    shuffle,
    smaller,
    splat,
    split,
)

# Numba compiles for the features that LLVM detects, and those leave out ARM's dot product. So
# kernels call a stand-in, which `compiling` renames.
SDOT, SDOT_STAND_IN = "llvm.aarch64.neon.sdot.v4i32.v16i8", "ortdiffusion_sdot"
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_HIGH_HALF = -(1 << 16)
_TO_BF16 = "llvm.x86.avx512bf16.cvtne{}ps2bf16.512"  # of one vector, or of 2
_EXPONENTS = (-60.0, 126.0)  # of `exp2`. Lower ones could lead to subnormal numbers, which are slow
_BELOW_LEVELS = -10.0  # an exponent whose level rounds to 0


def _polynomial(b: Any, fitted: Any, x: Value) -> Value:
    *others, last = fitted.convert(kind=np.polynomial.Polynomial).coef.astype(np.float32).tolist()
    y = FLOATS(last)
    for coefficient in reversed(others):
        y = b.fadd(b.fmul(y, x, flags=["contract"]), FLOATS(coefficient), flags=["contract"])
    return y


def _by_scalef(b: Any, fitted: Any, x: Value) -> Value:
    """Return a polynomial of each number's fraction, times two to the power of its floor."""
    name, unmasked = "llvm.x86.avx512.mask.{}.ps.512", (x, I16(-1), I32(4))
    fraction = call_named(b, name.format("reduce"), FLOATS, x, I32(9), *unmasked)
    y = _polynomial(b, fitted, fraction)
    return call_named(b, name.format("scalef"), FLOATS, y, x, *unmasked)


@builtin
def exp2(mode: ModeType, tile: TileType, degree: Any) -> Typed:
    """Return 2 ** x, by a polynomial: within 0.01% at degree 3, and 0.00003% at degree 5."""
    if not isinstance(degree, types.Literal):
        return None
    fitted = np.polynomial.Chebyshev.interpolate(np.exp2, degree.literal_value, [0, 1])

    def power(b: Any, x: Value) -> Value:
        x = larger(b, FLOATS(_EXPONENTS[0]), x)
        if mode.mode.instructions.register_lanes == LANES:
            return _by_scalef(b, fitted, x)
        x = smaller(b, FLOATS(_EXPONENTS[1]), x)
        whole = b.fadd(b.fsub(x, FLOATS(0.5)), FLOATS(_ROUNDER))
        scale = b.shl(b.add(b.bitcast(whole, INTS), INTS(127)), INTS(23))
        y = _polynomial(b, fitted, b.fsub(x, b.fsub(whole, FLOATS(_ROUNDER))))
        return b.fmul(y, b.bitcast(scale, FLOATS), flags=["contract"])

    return _mapped(power, tile)


@builtin
def exp2_levels(mode: ModeType, tile: TileType) -> Typed:
    """Return `top * 2 ** x` for x up to 0, to within 1. So it can be rounded to a level."""
    top = mode.mode.lowest_level + 254

    def power(b: Any, x: Value) -> Value:
        if mode.mode.instructions.register_lanes == LANES:
            return _by_scalef(b, top * np.polynomial.Chebyshev.interpolate(np.exp2, 2, [0, 1]), x)
        # Squaring a 16th root takes fewer instructions than splitting off the exponent.
        xs = np.linspace(_BELOW_LEVELS, 0)
        root = np.polynomial.Chebyshev.fit(xs, (top * 2**xs) ** (1 / 16), 2, w=2 ** (0.7 * xs))
        y = _polynomial(b, root, larger(b, FLOATS(_BELOW_LEVELS), x))
        for _ in range(4):
            y = b.fmul(y, y, flags=["contract"])
        return y

    return _mapped(power, tile)


def _mapped(operation: Callable[..., Value], tile: TileType) -> Typed:
    """Apply an operation to each vector of the tile that follows a builtin's mode."""
    return tile, lambda b, mode, values, *_: join(b, [operation(b, x) for x in split(b, values)])


def _rounded(b: Any, vector: Value) -> Value:
    """Return lanes whose low bytes are the nearest integers, signed or not."""
    return b.bitcast(b.fadd(vector, FLOATS(_ROUNDER), flags=["contract"]), INTS)


def _nearest_bf16(b: Any, vector: Value) -> Value:
    """Return lanes whose high halves are the nearest bf16, with ties to even."""
    bits = b.bitcast(vector, INTS)
    bias = b.add(b.and_(b.lshr(bits, INTS(16)), INTS(1)), INTS(0x7FFF))
    return b.select(b.fcmp_unordered("uno", vector, vector), INTS(-1), b.add(bits, bias))


@builtin
def store_activations(mode: ModeType, address: Any, stride: Any, tile: TileType) -> Typed:
    """Round a tile to the mode's format, and store it for `dot` to repeat along its rows."""

    def narrowed(b: Any, x: Value) -> Value:
        if mode.mode.is_integer:
            return b.trunc(_rounded(b, x), ir.VectorType(I8 if mode.mode.is_int8 else I16, LANES))
        if mode.mode.widens_bf16:
            return b.and_(_nearest_bf16(b, x), INTS(_HIGH_HALF))
        if mode.mode.format == BFLOAT16:
            return call_named(b, _TO_BF16.format(""), ir.VectorType(I16, LANES), x)
        return x

    def write(b: Any, _: Value, address: Value, stride: Value, values: Value) -> None:
        size = LANES * mode.mode.activation_bytes
        for n, vector in enumerate(split(b, values)):
            (row, column), x = divmod(n, tile.columns), narrowed(b, vector)
            start = b.add(address, b.mul(stride, I64(row)))
            b.store(x, pointer(b, start, x.type, column * size), align=1)

    return types.void, write


@builtin
def to_words(mode: ModeType, tile: TileType) -> Typed:
    """Round a tile of finite numbers to the mode's format. Each `depth` rows become one."""
    if tile.is_int16:
        return tile, lambda b, _, words: words
    depth = mode.mode.depth

    def zipped(b: Any, pair: list[Value], element: Any, part: int) -> Value:
        """Return the first or second of each two elements of two vectors, by turns."""
        low, high = (recast(b, vector, element) for vector in pair)
        count = low.type.count
        return shuffle(b, low, high, [n - n % 2 + part + n % 2 * count for n in range(count)])

    def word(b: Any, rows: list[Value]) -> Value:
        if depth == 4:
            levels = [_rounded(b, row) for row in rows]
            return zipped(b, [zipped(b, levels[at : at + 2], I8, 0) for at in (0, 2)], I16, 0)
        if mode.mode.is_integer:
            return zipped(b, [_rounded(b, row) for row in rows], I16, 0)
        if mode.mode.widens_bf16:
            return zipped(b, [_nearest_bf16(b, row) for row in rows], I16, 1)
        if depth == 2:
            both = call_named(b, _TO_BF16.format(2), ir.VectorType(I16, 2 * LANES), *rows[::-1])
            return shuffle(b, both, both, [n // 2 + n % 2 * LANES for n in range(2 * LANES)])
        return rows[0]

    def write(b: Any, _: Value, values: Value) -> Value:
        columns = [split(b, values)[n :: tile.columns] for n in range(tile.columns)]
        starts = range(0, tile.rows, depth)
        return join(b, [word(b, column[at : at + depth]) for at in starts for column in columns])

    return TileType(tile.rows // depth, tile.columns), write


def _widened(b: Any, words: Value, half: int) -> Value:
    """Return the first or second bf16 of each word as a float."""
    bits = b.bitcast(words, INTS)
    return b.and_(bits, INTS(_HIGH_HALF)) if half else b.shl(bits, INTS(16))


def _words(mode: ModeType, address: Any) -> Typed:
    """Load a vector of words, as the rows that `to_words` would make it from.

    Signed int8 gives two vectors of int16 words: the first half of each word, and the second.
    """

    def int16(b: Any, words: Value, half: int) -> Value:
        levels, order = recast(b, words, I8), np.arange(VECTOR_BYTES)
        twice = shuffle(b, levels, levels, (order & -4 | 2 * half | order // 2 % 2).tolist())
        shorts = recast(b, twice, I16)
        return b.ashr(shorts, shorts.type(8))

    def write(b: Any, _: Value, address: Value) -> Value:
        words = b.load(pointer(b, address, FLOATS), align=1)
        if mode.mode.format == FLOAT:
            return join(b, [words])
        widen = int16 if mode.mode.is_int8 else _widened
        return join(b, [widen(b, words, half) for half in (0, 1)])

    return TileType(1, 2, True) if mode.mode.is_int8 else TileType(mode.mode.depth, 1), write


load_words = builtin(_words)


@builtin
def load_activations(mode: ModeType, address: Any) -> Typed:
    """Load 16 unsigned int8 as floats, or else do as `load_words` does."""

    def write(b: Any, _: Value, address: Value) -> Value:
        levels = b.load(pointer(b, address, ir.VectorType(I8, LANES)), align=1)
        return join(b, [b.uitofp(levels, FLOATS)])

    return (VECTOR, write) if mode.mode.is_int8 else _words(mode, address)


@builtin
def load_as_words(mode: ModeType, address: Any, stride: Any, rows: Any, count: Any) -> Typed:
    """Make words of `depth` rows of 16 int8 or bf16. Beyond `rows` and `count` they are zeros."""
    depth = mode.mode.depth
    kind = ir.VectorType(ir.IntType(32 // depth), LANES)

    def write(b: Any, _: Value, address: Value, stride: Value, rows: Value, count: Value) -> Value:
        places = [pointer(b, b.add(address, b.mul(stride, I64(n))), kind) for n in range(depth)]
        result = cgutils.alloca_once(b, INTS)

        def keep(lines: list[Value]) -> None:
            parts = (b.shl(b.zext(x, INTS), INTS(32 // depth * n)) for n, x in enumerate(lines))
            b.store(functools.reduce(b.or_, parts), result)

        def masked(row: int) -> Value:
            limit = b.select(b.icmp_signed(">", rows, I64(row)), b.trunc(count, I32), I32(0))
            mask = b.icmp_signed("<", INTS(list(range(LANES))), splat(b, limit))
            name = f"llvm.masked.load.v16{kind.element}.p0"
            return call_named(b, name, kind, places[row], I32(1), mask, kind(None))

        limits = (b.icmp_signed(">=", x, I64(n)) for x, n in ((rows, depth), (count, LANES)))
        with b.if_else(b.and_(*limits), likely=True) as (then, otherwise):
            with then:
                keep([b.load(place, align=1) for place in places])
            with otherwise:
                keep(list(map(masked, range(depth))))
        return join(b, [b.load(result)])

    return VECTOR, write


@builtin
def block_levels(mode: ModeType, words: TileType) -> Typed:
    """Return the two steps of levels in a vector of MatMulNBits' words, less their middle."""
    bits = 16 // mode.mode.depth

    def write(b: Any, _: Value, tile: Value) -> Value:
        middles = sum(1 << at for at in range(bits - 1, 32, bits)) - (1 << 32)
        signed = b.xor(b.bitcast(*split(b, tile), INTS), INTS(middles))
        highest = (b.shl(signed, INTS(32 - bits - at)) for at in range(0, 32, bits))
        return join(b, [b.sitofp(b.ashr(x, INTS(32 - bits)), FLOATS) for x in highest])

    return TileType(32 // bits, 1), write


@builtin
def to_floats(mode: ModeType, sums: TileType) -> Typed:
    """Return the sums that `dot` made, as floats."""

    def write(b: Any, _: Value, tile: Value) -> Value:
        if not mode.mode.is_integer:
            return tile
        return join(b, [b.sitofp(b.bitcast(x, INTS), FLOATS) for x in split(b, tile)])

    return sums, write


@builtin
def load_addresses(like: TileType, table: Any) -> Typed:
    """Return one address from a table for each of a tile's rows."""

    def write(b: Any, _: Value, table: Value) -> Value:
        return cgutils.pack_array(
            b, [b.load(pointer(b, table, I64, 8 * n)) for n in range(like.rows)]
        )

    return types.UniTuple(types.int64, like.rows), write


@builtin
def dot(mode: ModeType, sums: TileType, rows: Any, offset: Any, columns: Any, stride: Any) -> Typed:
    """Add to the sums the products of a word for each row and a vector of words for each column.

    `rows` is an address for each row, or one for consecutive words, and `offset` is added to it.
    The columns' vectors lie `stride` apart. In int8 the rows are unsigned, or in attention the
    columns, and no two neighbours of the signed side may add up to more than 127. On ARM both
    sides are signed.

    Sums in int16 take a whole run of consecutive words, and wrap around.
    """
    widens = mode.mode.widens_bf16
    multiply_add = _add_pairs if sums.is_int16 else _multiply_add

    def write(b: Any, _: Value, tile: Value, *arguments: Value) -> Value:
        addresses, offset, first, stride = arguments
        starts = row_starts(b, sums, addresses, _opaque(b, mode.mode, offset))
        first, totals = _opaque(b, mode.mode, first), split(b, tile)
        for word in range(RUN_STEPS if sums.is_int16 else 2 if widens else 1):
            own = first if widens else b.add(first, I64(word * VECTOR_BYTES))
            places = pointers(b, TileType(sums.columns, 1), own, stride)
            right = [b.bitcast(b.load(place, align=1), INTS) for place in places]
            if widens:
                right = [_widened(b, words, word) for words in right]
            for row, start in enumerate(starts):
                left = splat(b, b.load(pointer(b, start, I32, 4 * word), align=1))
                for n, vector in enumerate(right, row * sums.columns):
                    totals[n] = multiply_add(b, mode.mode, totals[n], left, vector)
                _finish_first(b, mode.mode, totals[row * sums.columns :][: sums.columns])
        return join(b, totals)

    return sums, write


@builtin
def add_run(mode: ModeType, address: Any, stride: Any, run: TileType) -> Typed:
    """Add a run's int16 sums to a tile of int32 in memory."""

    def write(b: Any, _: Value, address: Value, stride: Value, tile: Value) -> None:
        for place, shorts in zip(pointers(b, run, address, stride), split(b, tile), strict=True):
            total = b.load(place, align=1)
            total = _by_register(b, mode.mode, _int16_dot, total, shorts, INTS(0x10001))
            b.store(b.bitcast(total, FLOATS), place, align=1)

    return types.void, write


def _opaque(b: Any, mode: Mode, integer: Value) -> Value:
    """Hide how an integer grows in a loop, or LLVM would update each address that it is in."""
    if mode.is_attention or not mode.instructions.register_lanes:
        return integer
    return b.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [integer], side_effect=False)


def _registers(b: Any, mode: Mode, vector: Value) -> list[Value]:
    lanes = mode.instructions.register_lanes or LANES
    return [shuffle(b, vector, vector, range(at, at + lanes)) for at in range(0, LANES, lanes)]


def _finish_first(b: Any, mode: Mode, vectors: list[Value]) -> None:
    """Make LLVM compute `vectors` before any later load, or it would load first and spill."""
    if mode.instructions.register_lanes and not mode.instructions.is_arm:
        values = [register for vector in vectors for register in _registers(b, mode, vector)]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        b.asm(kind, "", ",".join("v" * len(values)), values, side_effect=True)


def _multiply_add(b: Any, mode: Mode, total: Value, left: Value, right: Value) -> Value:
    if mode.multiplies_floats:
        product = b.fmul(b.bitcast(left, FLOATS), b.bitcast(right, FLOATS), flags=["contract"])
        return b.fadd(total, product, flags=["contract"])
    if mode.format == BFLOAT16:
        return call_named(b, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, left, right)
    operands = (right, left) if mode.is_attention else (left, right)
    return _by_register(b, mode, _int8_dot if mode.is_int8 else _int16_dot, total, *operands)


def _add_pairs(b: Any, mode: Mode, *operands: Value) -> Value:
    def add(b: Any, mode: Mode, total: Value, unsigned: Value, signed: Value) -> Value:
        return b.bitcast(b.add(recast(b, total, I16), _pairs(b, unsigned, signed)), total.type)

    # Numba compiles both branches of `if mode.sums_runs`, and ARM's LLVM refuses x86's products.
    return _by_register(b, mode, add, *operands) if mode.instructions.sums_pairs else operands[0]


def _by_register(b: Any, mode: Mode, operation: Callable[..., Value], *vectors: Value) -> Value:
    registers = zip(*(_registers(b, mode, b.bitcast(x, INTS)) for x in vectors), strict=True)
    results = [operation(b, mode, *operands) for operands in registers]
    while len(results) > 1:
        pairs = zip(results[::2], results[1::2], strict=True)
        results = [shuffle(b, low, high, range(2 * low.type.count)) for low, high in pairs]
    return results[0]


def _pairs(b: Any, unsigned: Value, signed: Value) -> Value:
    """Return the sum of each two neighbouring products, in int16."""
    lanes = unsigned.type.count
    name = "llvm.x86." + ("avx512.pmaddubs.w.512" if lanes == LANES else "avx2.pmadd.ub.sw")
    operands = (recast(b, x, I8) for x in (unsigned, signed))
    return call_named(b, name, ir.VectorType(I16, 2 * lanes), *operands)


def _int8_dot(b: Any, mode: Mode, total: Value, unsigned: Value, signed: Value) -> Value:
    kind = total.type
    if not mode.instructions.register_lanes:
        for shift in range(0, 32, 8):
            first = b.and_(b.lshr(unsigned, kind(shift)), kind(255))
            total = b.add(total, b.mul(first, b.ashr(b.shl(signed, kind(24 - shift)), kind(24))))
        return total
    if mode.instructions.is_arm:
        return call_named(
            b, SDOT_STAND_IN, kind, total, recast(b, signed, I8), recast(b, unsigned, I8)
        )
    if mode.instructions.has_int8_dot:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * kind.count}"
        return call_named(b, name, kind, total, unsigned, signed)
    return _int16_dot(b, mode, total, _pairs(b, unsigned, signed), kind(0x10001))


def _int16_dot(b: Any, mode: Mode, total: Value, *words: Value) -> Value:
    kind = total.type
    if mode.instructions.is_arm or not mode.instructions.register_lanes:
        for shift in (0, 16):
            total = b.add(total, b.mul(*(b.ashr(b.shl(x, kind(shift)), kind(16)) for x in words)))
        return total
    name = "llvm.x86." + ("avx512.pmaddw.d.512" if kind.count == LANES else "avx2.pmadd.wd")
    return b.add(total, call_named(b, name, kind, *(recast(b, x, I16) for x in words)))
