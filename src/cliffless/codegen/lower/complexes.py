"""Complex arithmetic on pairs of real scalars, with the infinities and NaNs of XLA's own."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from cliffless.codegen.ir import Constant, Operand, Pair
from cliffless.compat.jaxprs import SIZE_PREFERS_INFINITY

Do: TypeAlias = Callable[..., Any]


def _number(like: Operand, number: float) -> Constant:
    return Constant(like.dtype, number)


def _by_parts(op: str) -> Callable[..., Pair]:
    return lambda do, *zs: Pair(do(op, *(z.first for z in zs)), do(op, *(z.second for z in zs)))


def _multiply(do: Do, z: Pair, w: Pair) -> Pair:
    return Pair(
        do("sub", do("mul", z.first, w.first), do("mul", z.second, w.second)),
        do("add", do("mul", z.first, w.second), do("mul", z.second, w.first)),
    )


def _is_infinite(do: Do, x: Operand) -> Operand:
    return do("eq", do("abs", x), _number(x, math.inf))


def _direction(do: Do, z: Pair) -> Pair:
    """±1 for each infinite part, and ±0 for another."""
    one, zero = _number(z.first, 1), _number(z.first, 0)
    return Pair(*(do("copysign", do("select", _is_infinite(do, x), one, zero), x) for x in z))


def _scaled(do: Do, z: Pair, factor: Operand) -> Pair:
    return Pair(*(do("mul", part, factor) for part in z))


def _divide(do: Do, z: Pair, w: Pair) -> Pair:
    """Smith's method. Where it gives two NaNs, C99's rules recover an infinity or a zero."""
    (a, b), (c, d) = z, w
    is_steep = do("lt", do("abs", c), do("abs", d))
    large, small = do("select", is_steep, d, c), do("select", is_steep, c, d)
    ratio = do("div", small, large)
    scale = do("add", large, do("mul", small, ratio))
    ar, br = _scaled(do, z, ratio)
    steep, flat = Pair(do("add", ar, b), do("sub", br, a)), Pair(do("add", br, a), do("sub", b, ar))
    usual = Pair(*(do("div", part, scale) for part in do("select", is_steep, steep, flat)))

    zero, infinity = _number(a, 0), _number(a, math.inf)

    def is_finite(v: Pair) -> Operand:
        return do("and", *(do("is_finite", part) for part in v))

    def is_infinite(v: Pair) -> Operand:
        return do("or", *(_is_infinite(do, part) for part in v))

    by_zero = do("and", do("eq", w, Pair(zero, zero)), do("or", do("eq", a, a), do("eq", b, b)))
    overflowing = _scaled(do, _multiply(do, _direction(do, z), _conjugate(do, w)), infinity)
    vanishing = _scaled(do, _multiply(do, z, _conjugate(do, _direction(do, w))), zero)
    special = do("select", do("and", is_finite(z), is_infinite(w)), vanishing, usual)
    special = do("select", do("and", is_infinite(z), is_finite(w)), overflowing, special)
    special = do("select", by_zero, _scaled(do, z, do("copysign", infinity, c)), special)
    return do("select", do("and", *(do("ne", part, part) for part in usual)), special, usual)


def _conjugate(do: Do, z: Pair) -> Pair:
    return Pair(z.first, do("neg", z.second))


def _size(do: Do, z: Pair) -> Operand:
    x, y = (do("abs", part) for part in z)
    large, small = do("max", x, y), do("min", x, y)
    ratio = do("div", small, large)
    size = do("mul", large, do("sqrt", do("add", _number(x, 1), do("mul", ratio, ratio))))
    size = do("select", do("ne", size, size), small, size)
    if not SIZE_PREFERS_INFINITY:
        return size
    return do(
        "select", do("or", *(_is_infinite(do, part) for part in z)), _number(x, math.inf), size
    )


def _exp(do: Do, z: Pair) -> Pair:
    whole, half = do("exp", z.first), do("exp", do("mul", z.first, _number(z.first, 0.5)))
    turn, zero = Pair(do("cos", z.second), do("sin", z.second)), _number(z.first, 0)
    late = _scaled(do, _scaled(do, turn, half), half)  # the size may overflow and its parts not
    real, imaginary = do("select", _is_infinite(do, whole), late, _scaled(do, turn, whole))
    return Pair(real, do("select", do("eq", z.second, zero), zero, imaginary))


OPERATIONS: dict[str, Callable[..., Operand | Pair]] = {
    **{op: _by_parts(op) for op in ("add", "sub", "neg", "cliffless_fence")},
    "mul": _multiply,
    "div": _divide,
    "abs": _size,
    "exp": _exp,
    "conj": _conjugate,
    "real": lambda do, z: z.first,
    "imag": lambda do, z: z.second,
    "eq": lambda do, z, w: do("and", *_by_parts("eq")(do, z, w)),
    "ne": lambda do, z, w: do("or", *_by_parts("ne")(do, z, w)),
}
