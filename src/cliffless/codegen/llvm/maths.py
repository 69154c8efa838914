"""Transcendental functions for float32 and float64, inlined so that they vectorise.

LLVM would leave these as one library call per lane. They need a fused multiply-add, and treat
denormals as zero, as XLA's CPU runtime does. docs/numerics.md lists the tested error bounds.
"""

import math
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

import numpy as np

from cliffless.codegen.llvm import angles, coefficients
from cliffless.codegen.llvm.exact import rounded_product, split
from cliffless.codegen.llvm.vectors import Vector, power_of_two

_LN2 = Fraction(Decimal("0.69314718055994530941723212145817656807550013436025525412"))


def horner(x: Vector, terms: Sequence[float]) -> Vector:
    """A polynomial, lowest power first, as one chain of fused multiply-adds."""
    total = x.lift(terms[-1])
    for term in reversed(terms[:-1]):
        total = total.fma(x, term)
    return total


def _polynomial(x: Vector, terms: Sequence[float]) -> Vector:
    """Horner's rule. A long one is split in two, which halves its chain of dependent steps."""
    if len(terms) > 5:
        square = x * x
        return _polynomial(square, terms[1::2]).fma(x, _polynomial(square, terms[::2]))
    return horner(x, terms)


def _shallow_polynomial(x: Vector, terms: Sequence[float]) -> Vector:
    """Estrin's scheme: an operation more than Horner's rule, and the shortest chain."""
    if len(terms) <= 2:
        return _polynomial(x, terms)
    half, power = power_of_two(len(terms)) // 2, x
    for _ in range(half.bit_length() - 1):
        power *= power
    return _shallow_polynomial(x, terms[half:]).fma(power, _shallow_polynomial(x, terms[:half]))


def _two_to_the(biased_exponent: Vector, like: Vector) -> Vector:
    return (biased_exponent << np.finfo(like.dtype).nmant).viewed(like.dtype)


def _reduced_expm1(x: Vector, bias: int) -> tuple[Vector, Vector, Vector]:
    """With x = n ln 2 + r: exp(r) - 1 as an exact head and a tail, and the integer n + bias."""
    n, exponent = rounded_product(x, float(1 / _LN2), bias)
    high, low = split(_LN2, x, 2)
    head = n.fma(-high, x)
    r = n.fma(-low, head)
    return (
        head,
        (r * r).fma(_shallow_polynomial(r, coefficients.EXP[x.bit_count]), n * -low),
        exponent,
    )


def exp(x: Vector) -> Vector:
    largest = np.finfo(x.dtype).maxexp
    limit = (largest + 2) * math.log(2)
    head, tail, exponent = _reduced_expm1(
        x.at_most(limit).at_least(-1.25 * limit), 2 * (largest - 1)
    )
    # Two factors, because 2^n itself overflows just before exp(x) does.
    half = exponent >> 1
    scale = _two_to_the(half, x)
    return (head + tail).fma(scale, scale) * _two_to_the(exponent - half, x)


def expm1(x: Vector) -> Vector:
    info = np.finfo(x.dtype)
    clamped = x.at_most((info.maxexp + 0.25) * math.log(2)).at_least(-40)
    head, tail, exponent = _reduced_expm1(clamped, info.maxexp - 2)
    half_scale = _two_to_the(exponent, x)  # halved for the same reason as in `exp`
    result = tail.fma(half_scale, head.fma(half_scale, half_scale - 0.5)) * 2
    return (abs(x) < float(info.eps) / 4).select(x, result)


def _log(x: Vector, correction: Vector | float) -> Vector:
    """log(x) + correction, where the correction is below the last place of the result."""
    info, integers = np.finfo(x.dtype), x.bits()
    one, root_half = (int(x.dtype.type(v).view(integers.dtype)) for v in (1, math.sqrt(0.5)))
    # x = 2^n (1 + f), with 1 + f between √½ and √2.
    moved = integers + (one - root_half)
    f = ((moved & ((1 << info.nmant) - 1)) + root_half).viewed(x.dtype) - 1
    whole = 2.0**info.nmant  # its last place is 1, so OR-ing in an integer adds it
    n = ((moved >> info.nmant) | x.lift(whole).bits()).viewed(x.dtype) - (whole + info.maxexp - 1)

    high, low = split(_LN2, x, 2)
    square, small = f * f, n.fma(low, correction)
    if x.bit_count == 32:
        series = _shallow_polynomial(f, coefficients.LOG1P[32])
        tail = (square * f).fma(series, square.fma(-0.5, small))
    else:  # a division keeps the polynomial short
        s, half_square = f / (f + 2), square * 0.5
        series = (s * s).fma(_polynomial(s * s, coefficients.LOG[64]), half_square)
        tail = s.fma(series, small) - half_square
    result = n.fma(high, f + tail)

    is_special = ~((x >= float(info.tiny)) & (x < math.inf))
    return result.unless(is_special, lambda: (x < 0).select(math.nan, (x < 1).select(-math.inf, x)))


def log(x: Vector) -> Vector:
    return _log(x, 0.0)


def log1p(x: Vector) -> Vector:
    rounded = x + 1
    return x.eq(0).select(x, _log(rounded, (x - (rounded - 1)) / rounded))


def power(x: Vector, y: Vector) -> Vector:
    """For float32. It works in float64, which has the bits that y log x needs."""
    size, wide = abs(x), np.dtype(np.float64)
    exponent = y.cast("fpext", wide) * log(size.cast("fpext", wide))
    is_one = y.eq(0) | x.eq(1) | (size.eq(1) & abs(y).eq(math.inf))
    result = is_one.select(1, exp(exponent).cast("fptrunc", x.dtype))
    is_whole, half = y.intrinsic("floor").eq(y), y * 0.5
    is_odd = is_whole & half.intrinsic("floor").ne(half)
    is_complex = (x < 0) & (size < math.inf) & ~is_whole
    return is_complex.select(math.nan, is_odd.select(result.intrinsic("copysign", x), result))


def _sine(x: Vector, quarter_turns: int) -> Vector:
    """sin(x + quarter_turns × π/2)."""
    r, r_low, quadrant = angles.reduced(x)
    quadrant += quarter_turns
    z = r * r
    sine = r + (r * z).fma(_polynomial(z, coefficients.SIN[x.bit_count]), r_low)
    cosine_tail = (z * z).fma(_polynomial(z, coefficients.COS[x.bit_count]), -(r * r_low))
    cosine = z.fma(-0.5, cosine_tail) + 1
    chosen = (quadrant & 1).eq(0).select(sine, cosine)
    return (chosen.bits() ^ ((quadrant & 2) << (x.bit_count - 2))).viewed(x.dtype)


def sin(x: Vector) -> Vector:
    return x.eq(0).select(x, _sine(x, 0))  # keeps the sign of zero


def cos(x: Vector) -> Vector:
    return _sine(x, 1)


def _odd_rational(
    x: Vector, limit: float, above: Sequence[float], below: Sequence[float]
) -> Vector:
    """x P(x²) / Q(x²), for a function that rises to ±1. The ratio must reach 1 at `limit`."""
    x = x.at_most(limit).at_least(-limit)
    z = x * x
    return (x * _polynomial(z, above) / _polynomial(z, below)).at_most(1).at_least(-1)


def tanh(x: Vector) -> Vector:
    if x.bit_count == 32:
        return _odd_rational(x, 9.0, coefficients.TANH_P[32], coefficients.TANH_Q[32])
    grown = expm1(abs(x).at_most(20) * 2)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def erf(x: Vector) -> Vector:
    if x.bit_count == 32:
        return _odd_rational(x, 3.92, coefficients.ERF_P[32], coefficients.ERF_Q[32])
    size = abs(x).at_most(6)
    square = size * size
    near = size.fma(_polynomial(square, coefficients.ERF_NEAR[64]), size)
    above, below = (
        _polynomial(size, c[64]) for c in (coefficients.ERF_FAR_P, coefficients.ERF_FAR_Q)
    )
    far = exp(-square).fma(-(above / below), 1)
    return (size < 1).select(near, far).intrinsic("copysign", x)
