"""One emitter per scalar operation, shared by every target and vector width.

Where LLVM leaves a result undefined, these give the one that XLA defines.
"""

import math
import platform
from collections.abc import Callable

import numpy as np

from cliffless.codegen.ir import BFLOAT16, BOOL, FLOAT32, FLOAT64, FLOATS
from cliffless.codegen.llvm import maths
from cliffless.codegen.llvm.vectors import Spelled, Vector

_IS_X86 = platform.machine() == "x86_64"


def _arithmetic(instruction: str, on_booleans: str) -> Callable[[Vector, Vector], Vector]:
    def emit(x: Vector, y: Vector) -> Vector:
        if x.is_float:
            return x.binary(f"f{instruction}", y, "contract")  # XLA fuses them too, on a CPU
        return x.binary(on_booleans if x.dtype == BOOL else instruction, y)

    return emit


def _extremum(name: str) -> Callable[[Vector, Vector], Vector]:
    def emit(x: Vector, y: Vector) -> Vector:
        if not (x.is_float and _IS_X86):
            return x.extremum(name, y)
        # That is slow here. The plain instruction is wrong only for a NaN or two zeros.
        if x.width > 1 and name == "min":
            return (x.at_most(y).bits() | y.at_most(x).bits()).viewed(x.dtype)
        if x.width > 1:
            both = (x.at_least(y).bits() & y.at_least(x).bits()).viewed(x.dtype)
            return x.is_unordered(y).select(math.nan, both)
        # Only the rare cases branch. Ties and +0.0 are common, and would be mispredicted.
        x, y = (y, x) if x.is_loaded else (x, y)
        bits = y.reloaded_bits() if y.is_loaded else y.bits()  # tested beside the float units
        below_zero = y.lift(-float(np.finfo(y.dtype).tiny)).bits()  # a denormal counts as zero
        signed = np.dtype(f"i{y.bit_count // 8}")
        is_special = x.is_unordered(y) | (bits.viewed(signed) < below_zero.viewed(signed))
        plain = y.at_least(x) if name == "max" else x.at_most(y)
        return plain.unless(is_special, lambda: x.extremum(name, y))

    return emit


def _clamp_index(x: Vector, usual: Vector, last: Vector) -> Vector:
    """`usual` is cheaper to compute than `x`, and equal to it if it is in range."""

    def clamped() -> Vector:
        return x.at_least(0).at_most(last)

    return clamped() if x.width > 1 else x.code.update(usual.bits() > last.bits(), clamped, usual)


def _is_index(x: Vector, usual: Vector, last: Vector) -> Vector:
    """Whether clamping leaves it alone. It branches as that does, so that LLVM merges the two."""

    def in_range() -> Vector:
        return x.bits() <= last.bits()

    if x.width > 1:
        return in_range()
    return x.code.update(usual.bits() > last.bits(), in_range, x.code.constant(True, BOOL))


def _divide_integers(instruction: str, x: Vector, y: Vector, by_zero: Vector | int) -> Vector:
    undefined = y.eq(0)
    if x.is_signed:  # dividing the least integer by 1 instead of -1 gives XLA's wrapped result
        undefined = undefined | (x.eq(np.iinfo(x.dtype).min) & y.eq(-1))
    divisor = undefined.select(1, y)
    if x.width > 1 and x.bit_count <= 32 and not isinstance(y.value, Spelled):
        # Only floats have a vector division. In twice the bits, its whole part is exact.
        real = FLOAT32 if x.bit_count <= 16 else FLOAT64
        ratio = convert(x, real) / convert(divisor, real)
        quotient = ratio.cast("fptosi" if x.is_signed else "fptoui", x.dtype)
        result = quotient if instruction == "div" else x - quotient * divisor
    else:
        result = x.binary(("s" if x.is_signed else "u") + instruction, divisor)
    return y.eq(0).select(by_zero, result)


def _remainder(x: Vector, y: Vector) -> Vector:
    """C's `fmod`, which is exact. That is called only for extreme values.

    The quotient is taken a little too large. Its floor is then the true one or the next, and either
    leaves a remainder that a fused multiply-add gives exactly.
    """
    info, size, divisor = np.finfo(x.dtype), abs(x), abs(y)
    if x.width == 1:  # a branch spares a step the wait, where little has wrapped
        return x.code.update(~(size < divisor), lambda: x.libm("fmod", y), x)
    quotient = (size * (x.lift(1 + 4 * float(info.eps)) / divisor)).intrinsic("floor")
    left = (-quotient).fma(divisor, size)
    left = (size < divisor).select(
        x, (left < 0).select(left + divisor, left).intrinsic("copysign", x)
    )
    margin = 2.0 ** (info.nmant + 2)
    is_usual = (divisor > float(info.tiny) * margin) & (divisor < float(info.max) / margin)
    return left.unless(~(is_usual & (quotient < margin / 64)), lambda: x.libm("fmod", y))


def _shift(instruction: str) -> Callable[[Vector, Vector], Vector]:
    def emit(x: Vector, y: Vector) -> Vector:
        fits = y.bits() < x.bit_count
        if instruction == "ashr":
            return x.binary(instruction, fits.select(y, x.bit_count - 1))
        return fits.select(x.binary(instruction, y), 0)

    return emit


def _sign(x: Vector) -> Vector:
    if x.is_float:
        return x.ne(x).select(x, x.eq(0).select(0, x.lift(1)).intrinsic("copysign", x))
    return x.at_most(1).at_least(-1) if x.is_signed else x.at_most(1)


def _round_to_bfloat16(x: Vector) -> Vector:
    bits = x.bits()
    nearest_even = bits + ((bits >> 16) & 1) + 0x7FFF
    return (x.ne(x).select(bits | 0x400000, nearest_even) & 0xFFFF0000).viewed(BFLOAT16)


def _saturate(x: Vector, dtype: np.dtype) -> Vector:
    limits = np.iinfo(dtype)
    result = x.cast("fptosi" if limits.min else "fptoui", dtype)
    result = (x >= float(limits.max + 1)).select(limits.max, result)
    return x.ne(x).select(0, (x < float(limits.min)).select(limits.min, result))


def convert(x: Vector, dtype: np.dtype) -> Vector:
    if x.dtype == dtype:
        return x
    if x.dtype == BFLOAT16:
        return convert(x.viewed(FLOAT32), dtype)
    if dtype == BFLOAT16:
        return _round_to_bfloat16(convert(x, FLOAT32))
    if dtype == BOOL:
        return x.ne(0)
    if dtype not in FLOATS:
        return _saturate(x, dtype) if x.is_float else x.resized(dtype)
    if x.is_float:
        return x.cast("fpext" if dtype == FLOAT64 else "fptrunc", dtype)
    return x.cast("sitofp" if x.is_signed else "uitofp", dtype)


def _bitcast(x: Vector, dtype: np.dtype) -> Vector:
    if x.dtype == BFLOAT16:
        x = (x.bits() >> 16).resized(np.dtype(np.uint16))
    return (x.resized(np.dtype(np.uint32)) << 16 if dtype == BFLOAT16 else x).viewed(dtype)


def _relation(symbol: str) -> Callable[[Vector, Vector], Vector]:
    return lambda x, y: x.compare(symbol, y)


def _intrinsic(name: str) -> Callable[..., Vector]:
    return lambda x, *others: x.intrinsic(name, *others)


def library_call(name: str) -> Callable[..., Vector]:
    return lambda x, *others: x.libm(name, *others)


def _leading_zeros(x: Vector) -> Vector:
    for power in range(x.bit_count.bit_length() - 1):
        x |= x >> (1 << power)
    return (~x).intrinsic("ctpop")


# The C library computes these one lane at a time.
LIBRARY_FUNCTIONS = frozenset(
    {"pow", "cbrt", "tan", "asin", "acos", "atan", "atan2", "erfc", "lgamma", "nextafter"}
    | {"sinh", "cosh", "asinh", "acosh", "atanh", "exp2", "log2"}
)

_FEWEST_IN_A_POWER = 8


def calls_library(op: str, dtype: np.dtype, width: int) -> bool:
    """Whether the operation is a call for each lane of a vector so wide."""
    is_inlined = op == "pow" and dtype == FLOAT32 and width >= _FEWEST_IN_A_POWER
    return op in LIBRARY_FUNCTIONS and not is_inlined


def _power(x: Vector, y: Vector) -> Vector:
    return x.libm("pow", y) if calls_library("pow", x.dtype, x.width) else maths.power(x, y)


# These are also given the result's dtype.
CASTS: dict[str, Callable[[Vector, np.dtype], Vector]] = {"convert": convert, "bitcast": _bitcast}

# Names are those of JAX's primitives where the meaning is the same. Only selects and casts
# take bfloat16: everything else computes in float32.
EMITTERS: dict[str, Callable[..., Vector]] = {
    "add": _arithmetic("add", "or_"),
    "sub": _arithmetic("sub", "xor"),
    "mul": _arithmetic("mul", "and_"),
    "fusable_mul": _arithmetic("mul", "and_"),
    "div": lambda x, y: x / y if x.is_float else _divide_integers("div", x, y, -1),
    "rem": lambda x, y: _remainder(x, y) if x.is_float else _divide_integers("rem", x, y, x),
    "fma": Vector.fma,
    "neg": Vector.__neg__,
    "abs": Vector.__abs__,
    "sign": _sign,
    "max": _extremum("max"),
    "min": _extremum("min"),
    "clamp_index": _clamp_index,
    "is_index": _is_index,
    "floor": _intrinsic("floor"),
    "ceil": _intrinsic("ceil"),
    "round_away": _intrinsic("round"),
    "round_even": _intrinsic("roundeven"),
    "is_finite": lambda x: (x - x).eq(0),
    "eq": _relation("=="),
    "ne": _relation("!="),
    "lt": _relation("<"),
    "le": _relation("<="),
    "gt": _relation(">"),
    "ge": _relation(">="),
    "select": Vector.select,
    "select_likely": lambda test, usual, rare: usual.unless(~test, lambda: rare),
    "and": Vector.__and__,
    "or": Vector.__or__,
    "xor": Vector.__xor__,
    "not": Vector.__invert__,
    "shift_left": _shift("shl"),
    "shift_right_logical": _shift("lshr"),
    "shift_right_arithmetic": _shift("ashr"),
    "population_count": _intrinsic("ctpop"),
    "sqrt": _intrinsic("sqrt"),
    "rsqrt": lambda x: x.lift(1) / x.intrinsic("sqrt"),
    "exp": maths.exp,
    "expm1": maths.expm1,
    "log": maths.log,
    "log1p": maths.log1p,
    "tanh": maths.tanh,
    "sin": maths.sin,
    "cos": maths.cos,
    "erf": maths.erf,
    "clz": _leading_zeros,
    "cliffless_fence": _intrinsic("arithmetic.fence"),
    "copysign": _intrinsic("copysign"),
    **{name: library_call(name) for name in LIBRARY_FUNCTIONS},
    "pow": _power,
}


def emit(op: str, operands: list[Vector], dtype: np.dtype) -> Vector:
    if op in CASTS:
        return CASTS[op](operands[0], dtype)
    return operands[0].code.own_emitters.get(op, EMITTERS[op])(*operands)
