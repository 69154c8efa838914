"""JAX's elementwise primitives as scalar operations of the kernel IR.

Composite primitives are expanded as JAX's own lowering expands them, so they round alike.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from cliffless.codegen.ir import (
    BFLOAT16,
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INTEGERS,
    Constant,
    Item,
    Operand,
    Pair,
    parts_of,
)
from cliffless.codegen.llvm.scalar import EMITTERS, LIBRARY_FUNCTIONS
from cliffless.codegen.lower import complexes
from cliffless.compat.jaxprs import Eqn, aval_of
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.ops import ELEMENTWISE, IDENTITIES

EXPANDED_POWERS = -1, 0, 1, 2, 3  # XLA expands them too

_PREDICATES = {"eq", "ne", "lt", "le", "gt", "ge", "is_finite", "is_index"}

# Any other parameter that is set may change the meaning, as `accuracy` and `out_dtype` do.
_UNDERSTOOD_PARAMETERS = {
    "new_dtype",
    "weak_type",
    "sharding",
    "y",
    "rounding_method",
    "input_dtype",
    "unroll",
}


class Scalars:
    """Scalar arithmetic that appends to a stage through `compute(op, dtype, operands)`."""

    def __init__(self, compute: Callable[[str, np.dtype, Sequence[Operand]], Operand]) -> None:
        self._compute = compute
        self._unrounded: dict[Operand, Operand] = {}

    def __call__(self, op: str, *operands: Any) -> Any:
        """Pairs are taken as complex numbers."""
        if isinstance(operands[-1], Pair):
            return self._on_pairs(op, *operands)
        if op in LIBRARY_FUNCTIONS and operands[0].dtype not in FLOATS:
            raise Declined("dtype", f"kernels do not support `{op}` of integers")
        if op == "nextafter" and operands[0].dtype == BFLOAT16:
            raise Declined("dtype", "kernels do not support `nextafter` of bfloat16")
        dtype = BOOL if op in _PREDICATES else operands[-1].dtype
        if op == "select" or operands[0].dtype != BFLOAT16:
            return self._compute(op, dtype, operands)
        wide = self(op, *(self.convert(operand, FLOAT32) for operand in operands))
        result = self.convert(wide, dtype)
        self._unrounded[result] = wide
        return result

    def _on_pairs(self, op: str, first: Any, *rest: Pair) -> Item:
        if op == "select":
            return Pair(*(self(op, first, *parts) for parts in zip(*rest, strict=True)))
        if op not in complexes.OPERATIONS:
            raise Declined("dtype", f"kernels do not support `{op}` of complex numbers")
        return complexes.OPERATIONS[op](self, first, *rest)

    def term(self, x: Any, y: Any) -> Any:
        """x × y, which every target may fuse with the add that follows, as XLA's products do."""
        is_real = not isinstance(x, Pair) and x.dtype in FLOATS
        return self("fusable_mul" if is_real else "mul", x, y)

    def convert(self, x: Any, dtype: np.dtype) -> Any:
        if isinstance(x, Constant) and x.dtype in INTEGERS and dtype in INTEGERS:
            return Constant(dtype, np.array(x.number, x.dtype).astype(dtype).item())
        if dtype.kind == "c":
            parts = x if isinstance(x, Pair) else (x, Constant(x.dtype, 0))
            return Pair(*(self.convert(part, np.finfo(dtype).dtype) for part in parts))
        if isinstance(x, Pair):
            is_truth = dtype == BOOL
            return self("ne", x, constant_like(x, 0)) if is_truth else self.convert(x.first, dtype)
        return x if x.dtype == dtype else self._compute("convert", dtype, [x])

    def convert_as_written(self, x: Any, dtype: np.dtype) -> Item:
        """Converts. Widening a bfloat16 result to float32 skips its rounding, as in XLA."""
        return self.convert(self._unrounded.get(x, x) if dtype == FLOAT32 else x, dtype)

    def bitcast(self, x: Item, dtype: np.dtype) -> Operand:
        if isinstance(x, Pair) or x.dtype.itemsize != dtype.itemsize:
            raise Declined("dtype", "a bitcast changes the element size")
        return self._compute("bitcast", dtype, [x])


def constant(dtype: np.dtype, number: Any) -> Item:
    if dtype.kind != "c":
        return Constant(dtype, number)
    real = np.finfo(dtype).dtype
    return Pair(Constant(real, complex(number).real), Constant(real, complex(number).imag))


def constant_like(like: Item, number: float) -> Any:
    first = Constant(parts_of(like)[0].dtype, number)
    return Pair(first, Constant(first.dtype, 0)) if isinstance(like, Pair) else first


def _one(like: Item) -> Item:
    return constant_like(like, 1)


def _add(do: Scalars, x: Operand, y: Operand) -> Operand:
    # XLA drops a constant zero, which keeps the sign of -0.0.
    kept = [term for term in (x, y) if not (isinstance(term, Constant) and term.number == 0)]
    return kept[0] if len(kept) == 1 else do("add", x, y)


def _divide(do: Scalars, x: Operand, y: Operand) -> Operand:
    # XLA multiplies by the reciprocal of a constant too.
    if isinstance(y, Constant) and y.dtype in (FLOAT32, FLOAT64) and 1e-30 < abs(y.number) < 1e30:
        return do("mul", x, Constant(y.dtype, 1 / y.number))
    return do("div", x, y)


def _extremum(op: str) -> Callable[..., Item]:
    def choose(do: Scalars, x: Operand, y: Operand) -> Item:
        """A constant that is no NaN or -0.0 needs one comparison."""
        x, y = (y, x) if isinstance(x, Constant) else (x, y)
        if (
            not isinstance(y, Constant)
            or y.dtype not in FLOATS
            or str(float(y.number)) in ("nan", "-0.0")
        ):
            return do(op, x, y)
        return do("select", do("gt" if op == "min" else "lt" if y.number else "le", x, y), y, x)

    return choose


_max, _min = _extremum("max"), _extremum("min")


def _pow(do: Scalars, x: Item, y: Item) -> Item:
    if isinstance(x, Pair):
        raise Declined("dtype", "kernels do not support `pow` of complex numbers")
    if isinstance(y, Constant) and x.dtype in FLOATS and y.number in EXPANDED_POWERS:
        return _integer_pow(do, x, y=int(y.number))
    return do("pow", x, do.convert(y, x.dtype))


def _polynomial(do: Scalars, x: Item, *terms: Item, **_: Any) -> Item:
    return functools.reduce(lambda total, term: do("add", do.term(total, x), term), terms[::-1])


def _conjugate(do: Scalars, x: Item, **_: Any) -> Item:
    return do("conj", x if isinstance(x, Pair) else Pair(x, constant_like(x, 0)))


def _integer_pow(do: Scalars, x: Item, *, y: int) -> Item:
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


def _in_total_order(relation: str) -> Callable[..., Item]:
    def ordered(do: Scalars, x: Operand) -> Operand:
        if x.dtype not in FLOATS:
            return x
        bits = do.bitcast(x, np.dtype(f"i{x.dtype.itemsize}"))
        flipped = do("xor", bits, Constant(bits.dtype, np.iinfo(bits.dtype).max))
        return do("select", do("lt", bits, Constant(bits.dtype, 0)), flipped, bits)

    return lambda do, x, y: do(relation, ordered(do, x), ordered(do, y))


def _round(do: Scalars, x: Operand, *, rounding_method: Any) -> Operand:
    away = rounding_method == jax.lax.RoundingMethod.AWAY_FROM_ZERO
    return do("round_away" if away else "round_even", x)


_COMPOSITES: dict[str, Callable[..., Item]] = {
    **{f"{relation}_to": _in_total_order(relation) for relation in ("eq", "lt", "le")},
    "pow": _pow,
    "max": _max,
    "min": _min,
    "polynomial": _polynomial,
    "fmuladd": lambda do, x, y, z: do("add", do.term(x, y), z),
    "complex": lambda do, x, y: Pair(x, y),
    "conj": _conjugate,
    "add": _add,
    "add_any": _add,
    "div": _divide,
    "square": lambda do, x: do("mul", x, x),
    "one_minus_square": lambda do, x: do("mul", do("add", _one(x), x), do("sub", _one(x), x)),
    "integer_pow": _integer_pow,
    "logistic": lambda do, x: do("div", _one(x), do("add", _one(x), do("exp", do("neg", x)))),
    "clamp": lambda do, low, x, high: _min(do, _max(do, low, x), high),
    "select_n": _select_n,
    "round": _round,
    "convert_element_type": lambda do, x, new_dtype, **_: do.convert_as_written(x, new_dtype),
    "bitcast_convert_type": lambda do, x, new_dtype: do.bitcast(x, new_dtype),
}

SUPPORTED = ELEMENTWISE & {*IDENTITIES, *_COMPOSITES, *EMITTERS, *complexes.OPERATIONS}


def apply(do: Scalars, eqn: Eqn, operands: Sequence[Item]) -> Item:
    """The value of one element of the equation's result."""
    name = eqn.primitive.name
    if name in IDENTITIES:
        return operands[0]
    params = {key: value for key, value in eqn.params.items() if value is not None}
    if unknown := params.keys() - _UNDERSTOOD_PARAMETERS:
        raise Declined("parameter", f"`{name}` sets `{min(unknown)}`, which kernels do not support")
    result = (
        _COMPOSITES[name](do, *operands, **params) if name in _COMPOSITES else do(name, *operands)
    )
    assert isinstance(result, Pair) or result.dtype == aval_of(eqn.outvars[0]).dtype, eqn
    return result
