"""JAX's elementwise primitives as scalar operations of the kernel IR.

Composite primitives are expanded as JAX's own lowering expands them, so they round alike.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from cliffless.compat.jaxprs import Eqn, aval_of
from cliffless.ir.findings import Declined
from cliffless.ir.primitives import IDENTITIES
from cliffless.kernels.ir import BFLOAT16, BOOL, FLOAT32, FLOAT64, Constant, Operand
from cliffless.kernels.scalar import EMITTERS

_PREDICATES = {"eq", "ne", "lt", "le", "gt", "ge", "is_finite"}

# Any other parameter that is set may change the meaning, as `accuracy` and `out_dtype` do.
_UNDERSTOOD_PARAMETERS = {"new_dtype", "weak_type", "sharding", "y", "rounding_method"}


class Scalars:
    """Scalar arithmetic that appends to a nest through `compute(op, dtype, operands)`."""

    def __init__(self, compute: Callable[[str, np.dtype, Sequence[Operand]], Operand]) -> None:
        self._compute = compute
        self._unrounded: dict[Operand, Operand] = {}

    def __call__(self, op: str, *operands: Operand) -> Operand:
        dtype = BOOL if op in _PREDICATES else operands[-1].dtype
        if op == "select" or operands[0].dtype != BFLOAT16:
            return self._compute(op, dtype, operands)
        wide = self(op, *(self.convert(operand, FLOAT32) for operand in operands))
        result = self.convert(wide, dtype)
        self._unrounded[result] = wide
        return result

    def convert(self, x: Operand, dtype: np.dtype) -> Operand:
        return x if x.dtype == dtype else self._compute("convert", dtype, [x])

    def convert_as_written(self, x: Operand, dtype: np.dtype) -> Operand:
        """Widening a bfloat16 result to float32 skips its rounding, as it does in XLA."""
        return self.convert(self._unrounded.get(x, x) if dtype == FLOAT32 else x, dtype)

    def bitcast(self, x: Operand, dtype: np.dtype) -> Operand:
        if x.dtype.itemsize != dtype.itemsize:
            raise Declined("a bitcast changes the element size")
        return self._compute("bitcast", dtype, [x])


def _one(like: Operand) -> Constant:
    return Constant(like.dtype, 1)


def _add(do: Scalars, x: Operand, y: Operand) -> Operand:
    # XLA drops a constant zero, which keeps the sign of -0.0.
    kept = [term for term in (x, y) if not (isinstance(term, Constant) and term.number == 0)]
    return kept[0] if len(kept) == 1 else do("add", x, y)


def _divide(do: Scalars, x: Operand, y: Operand) -> Operand:
    # XLA multiplies by the reciprocal of a constant too.
    if isinstance(y, Constant) and y.dtype in (FLOAT32, FLOAT64) and 1e-30 < abs(y.number) < 1e30:
        return do("mul", x, Constant(y.dtype, 1 / y.number))
    return do("div", x, y)


def _integer_pow(do: Scalars, x: Operand, *, y: int) -> Operand:
    if y < 0:
        return do("div", _one(x), _integer_pow(do, x, y=-y))
    result = None
    while y:
        if y & 1:
            result = x if result is None else do("mul", result, x)
        y >>= 1
        x = do("mul", x, x) if y else x
    return _one(x) if result is None else result


def _select_n(do: Scalars, which: Operand, *cases: Operand) -> Operand:
    if which.dtype == BOOL:
        return do("select", which, cases[-1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:], start=1):
        result = do("select", do("ge", which, Constant(which.dtype, number)), case, result)
    return result


def _round(do: Scalars, x: Operand, *, rounding_method: Any) -> Operand:
    away = rounding_method == jax.lax.RoundingMethod.AWAY_FROM_ZERO
    return do("round_away" if away else "round_even", x)


_COMPOSITES: dict[str, Callable[..., Operand]] = {
    "add": _add,
    "add_any": _add,
    "div": _divide,
    "square": lambda do, x: do("mul", x, x),
    "one_minus_square": lambda do, x: do("mul", do("add", _one(x), x), do("sub", _one(x), x)),
    "integer_pow": _integer_pow,
    "logistic": lambda do, x: do("div", _one(x), do("add", _one(x), do("exp", do("neg", x)))),
    "clamp": lambda do, low, x, high: do("min", do("max", low, x), high),
    "select_n": _select_n,
    "round": _round,
    "convert_element_type": lambda do, x, new_dtype, **_: do.convert_as_written(x, new_dtype),
    "bitcast_convert_type": lambda do, x, new_dtype: do.bitcast(x, new_dtype),
}

SUPPORTED = frozenset({*IDENTITIES, *_COMPOSITES, *EMITTERS})


def apply(do: Scalars, eqn: Eqn, operands: Sequence[Operand]) -> Operand:
    """The value of one element of the equation's result."""
    name = eqn.primitive.name
    if name in IDENTITIES:
        return operands[0]
    params = {key: value for key, value in eqn.params.items() if value is not None}
    if unknown := params.keys() - _UNDERSTOOD_PARAMETERS:
        raise Declined(f"`{name}` sets `{min(unknown)}`, which kernels do not support")
    result = (
        _COMPOSITES[name](do, *operands, **params) if name in _COMPOSITES else do(name, *operands)
    )
    assert result.dtype == aval_of(eqn.outvars[0]).dtype, eqn
    return result
