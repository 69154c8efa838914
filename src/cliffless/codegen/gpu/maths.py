"""Float arithmetic in the forms that XLA compiles it to on a GPU, so that it rounds alike.

The instructions and constants are those in XLA's PTX, and `make test-h100` compares the two.
"""

from collections.abc import Callable, Sequence

import numpy as np

from cliffless.codegen.ir import FLOAT32
from cliffless.codegen.llvm.maths import horner
from cliffless.codegen.llvm.scalar import EMITTERS, library_call
from cliffless.codegen.llvm.vectors import Vector

INSTRUCTION_PREFIX = "llvm.nvvm."


def _floats(*bits: int) -> list[float]:
    return np.array(bits, np.uint32).view(FLOAT32).tolist()


# Each function is x P(x²) / Q(x²), with the highest power first.
_TANH_P = _floats(
    0xA59F25C0, 0x2A61337E, 0xAEBD37FF, 0x335C0041, 0x3779434A, 0x3A270DED, 0x3BA059DC
)
_TANH_Q = _floats(0x35A0D3D8, 0x38F895D6, 0x3B14AA05, 0x3BA059DD)
_ERF_P = _floats(0x39702D51, 0x3B5F5DA2, 0x3D50B6EB, 0x3E3DA740, 0x3F906EBA)
_ERF_Q = _floats(0xB3FD3906, 0x37C588DF, 0x3A856D28, 0x3C6687D4, 0x3DE34C21, 0x3EFEB44A, 0x3F800000)
_TANH_IS_X_BELOW, _TANH_IS_ONE_FROM, _ERF_IS_ONE_FROM = _floats(0x39D1B717, 0x40FFF644, 0x406F9C68)


def _instruction(name: str, x: Vector, *others: Vector) -> Vector:
    args = (each.value for each in (x, *others))
    return x.like(x.code.call(INSTRUCTION_PREFIX + name, x.value.type, *args))


def _multiply(x: Vector, y: Vector) -> Vector:
    """It is never fused with an add. If it were, `sqrt(a * a - b * b)` could be NaN at a == b."""
    return x * y if x.is_float else EMITTERS["mul"](x, y)


def _divide(x: Vector, y: Vector) -> Vector:
    return _instruction("div.full", x, y) if x.dtype == FLOAT32 else EMITTERS["div"](x, y)


def _sqrt(x: Vector) -> Vector:
    return _instruction("sqrt.approx.f", x) if x.dtype == FLOAT32 else x.intrinsic("sqrt")


def _rsqrt(x: Vector) -> Vector:
    return _instruction("rsqrt.approx.f" if x.dtype == FLOAT32 else "rsqrt.approx.d", x)


def _odd_rational(x: Vector, above: Sequence[float], below: Sequence[float]) -> Vector:
    square = x * x
    return _divide(x * horner(square, above[::-1]), horner(square, below[::-1]))


def _tanh(x: Vector) -> Vector:
    if x.dtype != FLOAT32:
        return x.libm("tanh")
    clamped = x.at_most(_TANH_IS_ONE_FROM).at_least(-_TANH_IS_ONE_FROM)
    return (abs(x) < _TANH_IS_X_BELOW).select(x, _odd_rational(clamped, _TANH_P, _TANH_Q))


def _erf(x: Vector) -> Vector:
    if x.dtype != FLOAT32:
        return x.libm("erf")
    sign = x.lift(1).intrinsic("copysign", x)
    return (abs(x) >= _ERF_IS_ONE_FROM).select(sign, _odd_rational(x, _ERF_P, _ERF_Q))


# In place of those in `scalar.EMITTERS`.
FORMS: dict[str, Callable[..., Vector]] = {
    "mul": _multiply,
    "div": _divide,
    "sqrt": _sqrt,
    "rsqrt": _rsqrt,
    "tanh": _tanh,
    "erf": _erf,
    **{name: library_call(name) for name in ("exp", "expm1", "log", "log1p", "sin", "cos")},
}
