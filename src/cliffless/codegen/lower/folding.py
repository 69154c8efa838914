"""Operations whose result is known without running them: a constant, or one of their operands."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cliffless.compat.jaxprs import Atom, Eqn, Literal, Var, aval_of
from cliffless.jaxpr.atoms import identity_of, literal_value, shape_of, size_of
from cliffless.jaxpr.ops import VIEWS, Kind, op_of
from cliffless.jaxpr.primitives import only_reshapes

# Each rounds at most once, so NumPy's result is XLA's.
_EXACT: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
}


class Folder:
    """Remembers which variables hold one number at every position."""

    def __init__(self) -> None:
        self._fills: dict[Var, np.generic] = {}

    def number_in(self, atom: Atom) -> np.generic | None:
        if isinstance(atom, Var):
            return self._fills.get(atom)
        is_plain = size_of(atom) == 1 and getattr(aval_of(atom).dtype, "kind", "c") in "biuf"
        return literal_value(atom).ravel()[0] if is_plain else None

    def fill(self, var: Var, number: np.generic) -> None:
        self._fills[var] = number

    def constant(self, eqn: Eqn, operands: Sequence[Atom]) -> np.generic | None:
        """The number at every position of the one result."""
        name, numbers = eqn.primitive.name, list(map(self.number_in, operands))
        if len(eqn.outvars) > 1 or not numbers or any(number is None for number in numbers):
            return None
        if name in VIEWS:
            return numbers[0]
        dtype = aval_of(eqn.outvars[0]).dtype
        if getattr(dtype, "kind", "c") not in "biuf" or not all(map(_is_usual, numbers)):
            return None
        with np.errstate(all="ignore"):
            if name in _EXACT and not eqn.params.get("out_dtype"):
                result = _EXACT[name](*numbers)
            elif name == "convert_element_type" and (dtype.kind == "f" or _is_whole(numbers[0])):
                result = np.asarray(numbers[0]).astype(dtype)[()]
            else:
                return None
        return result if _is_usual(result) else None

    def operand(self, eqn: Eqn, operands: Sequence[Atom]) -> Atom | None:
        """The operand that equals the one result."""
        name, found = eqn.primitive.name, None
        if name == "select_n":
            which, cases = self.number_in(operands[0]), operands[1:]
            if which is not None and 0 <= int(which.item()) < len(cases):
                found = cases[int(which.item())]
            elif len(set(map(identity_of, cases))) == 1:
                found = cases[0]
        elif name in ("and", "or") and aval_of(operands[0]).dtype == bool:
            for one, other in (operands, operands[::-1]):
                if (truth := self.number_in(one)) is not None or one is other:
                    found = other if truth == (name == "and") else one
        elif (
            name == "dynamic_slice"
            or only_reshapes(eqn)
            or (op_of(eqn).kind is Kind.REDUCTION and not eqn.params["axes"])
        ):
            found = operands[0]
        return found if found is not None and shape_of(found) == shape_of(eqn.outvars[0]) else None


def _is_whole(number: Any) -> bool:
    return bool(number.dtype.kind in "biu")


def _is_usual(number: Any) -> bool:
    """XLA flushes a denormal at run time, but not when it folds one, and its NaNs have signs."""
    return bool(_is_whole(number) or not number or abs(number) >= np.finfo(number.dtype).tiny)


def scalar(number: np.generic, like: Atom) -> Literal:
    """The number as an operand, of the type of one element of `like`."""
    aval = aval_of(like)
    whole = aval.sharding.update(spec=type(aval.sharding.spec)())
    return Literal(np.asarray(number), aval.update(shape=(), sharding=whole))
