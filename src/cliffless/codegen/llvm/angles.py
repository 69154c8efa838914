"""Reducing an angle of any size to within π/4 of a multiple of π/2, in vectors.

Small angles take a few fused multiply-adds, by Cody and Waite's method. Larger float32 ones take
the same in float64. The rest take Payne and Hanek's.
"""

import functools
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from cliffless.codegen.ir import FLOAT64
from cliffless.codegen.llvm.exact import rounded_product, split, two_product, two_sum
from cliffless.codegen.llvm.vectors import Vector, unsigned

# Past these, by the bits of the type, the short reduction loses accuracy.
_LARGEST_SMALL = {32: 2.0**16, 64: 2.0**30}
_LARGEST_WIDENED = 2.0**44

# A row of the table serves 16 exponents, and has four digits of 50 bits.
_ROW_BITS, _DIGITS, _DIGIT_BITS = 4, 4, 50
_FIRST_ROW, _LAST_ROW, _ROW_OF_INTEGERS = 64, 127, 67
_PI_BITS = 1300


class Reduced(NamedTuple):
    """The angle is `high + low + quadrant × π/2`. Only the quadrant's last two bits are right."""

    high: Vector
    low: Vector
    quadrant: Vector


@functools.cache
def _half_pi() -> Fraction:
    """By Machin's formula."""

    def arctan_of_inverse(n: int) -> int:
        terms = range(1, 2 * math.ceil(_PI_BITS / math.log2(n * n)), 2)
        return sum((-1) ** (k // 2) * (2**_PI_BITS // (k * n**k)) for k in terms)

    return Fraction(8 * arctan_of_inverse(5) - 2 * arctan_of_inverse(239), 2**_PI_BITS)


def reduced(x: Vector) -> Reduced:
    n, quadrant = rounded_product(x, float(1 / _half_pi()))
    first, second, third = split(_half_pi(), x, 3)
    exact, product = n.fma(-first, x), n * second
    high = exact - product
    # What those two roundings lost, and the third part.
    low = n.fma(-third, ((exact - high) - product) - n.fma(second, -product))
    return _beyond(_LARGEST_SMALL[x.bit_count], x, Reduced(high, low, quadrant))


def _beyond(limit: float, x: Vector, usual: Reduced) -> Reduced:
    """`usual`, and the long reduction on a cold path for the finite lanes that exceed the limit."""
    is_large = (abs(x) > limit) & (abs(x) < math.inf)

    def merged() -> list[Vector]:
        return [*map(is_large.select, _of_any_size(x), usual)]

    return Reduced(*x.code.update_all(is_large.any(), merged, usual))


def _widened(x: Vector) -> Reduced:
    wide = x.cast("fpext", FLOAT64)
    n, quadrant = rounded_product(wide, float(1 / _half_pi()))
    first, second = split(_half_pi(), wide, 2)
    angle = n.fma(-second, n.fma(-first, wide))
    angle, _, quadrant = _beyond(_LARGEST_WIDENED, wide, Reduced(angle, wide.lift(0), quadrant))
    high = angle.cast("fptrunc", x.dtype)
    low = (angle - high.cast("fpext", FLOAT64)).cast("fptrunc", x.dtype)
    return Reduced(high, low, quadrant.resized(unsigned(32)))


def _of_any_size(x: Vector) -> Reduced:
    if x.bit_count == 32:
        return _widened(x)
    return Reduced(
        *x.code.out_of_line("reduce_angle", _by_table, x, (FLOAT64, FLOAT64, unsigned(64)))
    )


@functools.cache
def _table() -> np.ndarray:
    """Each row has 2/π, times the power of two that makes its angles integers, modulo 4."""
    rows = []
    for row in range(_FIRST_ROW, _LAST_ROW + 1):
        rest = Fraction(2) ** ((row - _ROW_OF_INTEGERS) << _ROW_BITS) / _half_pi()
        rest -= 4 * round(rest / 4)
        for place in (2 ** (_DIGIT_BITS * digit) for digit in range(1, _DIGITS + 1)):
            rows.append(Fraction(round(rest * place), place))
            rest -= rows[-1]
    return np.array(rows, np.float64)


def _by_table(x: Vector) -> Reduced:
    """The products with the digits are exact, and so is each sum that may cancel."""
    # A float64 whose biased exponent is at least 1075 = 16 × 67 + 3 is an integer.
    row = (((abs(x).bits() >> 52).at_least(3) - 3) >> _ROW_BITS).at_least(_FIRST_ROW)
    scale = (1023 + (_ROW_OF_INTEGERS << _ROW_BITS)) - (row << _ROW_BITS)
    whole = x * (scale << 52).viewed(FLOAT64)
    start = (row - _FIRST_ROW) * _DIGITS
    digits = [x.code.look_up("turns_per_radian", _table(), start + i) for i in range(_DIGITS)]
    (a, b), (c, d), (e, f) = (two_product(whole, digit) for digit in digits[:3])

    turns, first_error = two_sum(_modulo_four(a) + _modulo_four(b), _modulo_four(c))
    n, quadrant = rounded_product(turns, 1.0)
    turns, second_error = two_sum(turns - n, d)
    turns, third_error = two_sum(turns, e)
    turns, last_error = two_sum(turns, first_error + second_error)
    rest = whole.fma(digits[3], f) + third_error + last_error

    first, second = split(_half_pi(), x, 2)
    high, low = two_product(turns, x.lift(first))
    return Reduced(*two_sum(high, rest.fma(first, turns.fma(second, low))), quadrant)


def _modulo_four(x: Vector) -> Vector:
    return (x * 0.25).intrinsic("roundeven").fma(-4, x)
