"""A sort with any comparator, as JAX's sort of integer keys.

A comparator is understood if it is `key(a) < key(b)` or `>` for an elementwise key, or a chain of
those where a tie goes to the next. JAX's own is one: its key makes all zeros and all NaNs alike.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax

from cliffless.compat import jaxprs
from cliffless.compat.foreign import opaque_p
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Var, aval_of
from cliffless.jaxpr.compare import Structure
from cliffless.jaxpr.dataflow import live_eqns, producers, variables
from cliffless.jaxpr.findings import Declined
from cliffless.stablehlo.rules import Function

_NOT_UNDERSTOOD = "the comparator is not a chain of `<` or `>` on elementwise keys"


@dataclass(frozen=True)
class _Key:
    function: Jaxpr
    descending: bool


def sort(comparator: Jaxpr, attributes: Mapping[str, Any]) -> Function:
    """The sort as a JAX function. Raises `Declined` if its order is not understood."""
    if any(eqn.primitive is opaque_p or eqn.effects for eqn in comparator.eqns):
        raise Declined("order", _NOT_UNDERSTOOD)
    keys = _Reader(comparator).keys(comparator.outvars[0])
    axis = attributes["dimension"].value if "dimension" in attributes else -1

    def apply(*operands: Any) -> Any:
        columns = [_as_integers(key, operands) for key in keys]
        return lax.sort([*columns, *operands], axis, num_keys=len(keys))[len(keys) :]

    return apply


def top_k(op: Any, attributes: Mapping[str, Any], result: Any) -> Function | None:
    """An artifact has it as a composite, or as a custom call."""
    names = (attributes[key].value for key in ("name", "call_target_name") if key in attributes)
    if op.name != "chlo.top_k" and {"chlo.top_k", "mhlo.topk"}.isdisjoint(names):
        return None
    return (
        None
        if "largest = false" in str([*map(str, attributes.values())])
        else lambda x: lax.top_k(x, result.shape[-1])
    )


def _as_integers(key: _Key, operands: tuple[Any, ...]) -> Any:
    def one(*elements: Any) -> Any:
        return jaxprs.evaluate(key.function, elements)[0]

    column = jnp.vectorize(one)(*operands)
    if jnp.issubdtype(column.dtype, jnp.floating):
        bits = lax.bitcast_convert_type(column, f"int{8 * column.dtype.itemsize}")
        column = jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)
    return ~column if key.descending else column


class _Reader:
    def __init__(self, comparator: Jaxpr) -> None:
        self._eqns, self._producers = comparator.eqns, producers(comparator.eqns)
        self._left, self._right = comparator.invars[::2], comparator.invars[1::2]
        self._structure = Structure()

    def keys(self, result: Atom) -> list[_Key]:
        """Of `less`, or of `less or (equal and rest)`."""
        if (either := self._made_by(result, "or")) is None:
            return [self._key(result)]
        for less, tie in (either.invars, either.invars[::-1]):
            both = self._made_by(tie, "and")
            for equal, rest in (both.invars, both.invars[::-1]) if both else ():
                test = self._made_by(equal, "eq", "eq_to")
                if test is not None and (sides := self._sides(test)) is not None:
                    first = self._key(less)
                    if self._structure.jaxpr(sides[0]) == self._structure.jaxpr(first.function):
                        return [first, *self.keys(rest)]
        raise Declined("order", _NOT_UNDERSTOOD)

    def _key(self, result: Atom) -> _Key:
        less = self._made_by(result, "lt", "gt", "lt_to")
        if less is None or (sides := self._sides(less)) is None:
            raise Declined("order", _NOT_UNDERSTOOD)
        function, is_swapped = sides
        return _Key(function, is_swapped != (less.primitive.name == "gt"))

    def _sides(self, comparison: Eqn) -> tuple[Jaxpr, bool] | None:
        """The key that both sides are, and whether the right element comes first."""
        is_float = jnp.issubdtype(aval_of(comparison.invars[0]).dtype, jnp.floating)
        if is_float and not comparison.primitive.name.endswith("_to"):
            raise Declined("order", "the comparator gives a NaN no place; compare with TOTALORDER")
        for is_swapped in (False, True):
            left, right = comparison.invars[:: -1 if is_swapped else 1]
            pair = self._function(left, self._left), self._function(right, self._right)
            if None not in pair and len({self._structure.jaxpr(each) for each in pair}) == 1:
                return pair[0], is_swapped
        return None

    def _function(self, result: Atom, arguments: list[Var]) -> Jaxpr | None:
        eqns = live_eqns(self._eqns, [result])
        read = variables([result, *(atom for eqn in eqns for atom in eqn.invars)])
        is_own = all(var in self._producers or var in arguments for var in read)
        return jaxprs.new_jaxpr(arguments, [result], eqns) if is_own else None

    def _made_by(self, atom: Atom, *names: str) -> Eqn | None:
        eqn = self._producers.get(atom) if isinstance(atom, Var) else None
        return eqn if eqn is not None and eqn.primitive.name in names else None
