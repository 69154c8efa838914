"""Floating-point steps that lose nothing, for the functions in `maths` and `angles`."""

from fractions import Fraction

import numpy as np

from cliffless.codegen.llvm.vectors import Vector


def split(constant: Fraction, like: Vector, count: int) -> list[float]:
    """Floats whose sum is the constant, each taking up what the ones before it left."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(float(like.dtype.type(float(constant - sum(map(Fraction, parts))))))
    return parts


def rounded_product(x: Vector, factor: float, bias: int = 0) -> tuple[Vector, Vector]:
    """n = round(x × factor), as a float, and an integer whose low bits are those of n + bias.

    Adding 1.5 × 2^mantissa pushes the fraction out of the float.
    """
    magic = 1.5 * 2.0 ** np.finfo(x.dtype).nmant + bias
    shifted = x.fma(factor, magic)
    return shifted - magic, shifted.bits()


def two_sum(x: Vector, y: Vector) -> tuple[Vector, Vector]:
    """The rounded sum, and what rounding lost."""
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)


def two_product(x: Vector, y: Vector) -> tuple[Vector, Vector]:
    """The rounded product, and what rounding lost."""
    product = x * y
    return product, x.fma(y, -product)
