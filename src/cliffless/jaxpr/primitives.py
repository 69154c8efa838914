"""Questions about one equation that its `Op` and its parameters answer together."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from jax.lax import Precision
from jax.sharding import Sharding

from cliffless.compat.jaxprs import Eqn, Jaxpr, aval_of, restate
from cliffless.compat.lowerings import traced_function
from cliffless.jaxpr.atoms import bytes_of, is_array, shape_of, size_of
from cliffless.jaxpr.axes import contracted
from cliffless.jaxpr.ops import OPS, Kind, op_of


def bodies_of(eqn: Eqn) -> tuple[Jaxpr, ...]:
    """The jaxprs that its `Op` says that it runs."""
    held = (eqn.params.get(parameter, ()) for parameter in op_of(eqn).bodies)
    return tuple(body for each in held for body in (each if isinstance(each, tuple) else (each,)))


def implementation(eqn: Eqn, platform: str | None = None) -> Jaxpr | None:
    """The plain JAX that it is lowered as, if that is how it is lowered.

    Without a platform, only for a library's own primitive, and only if that holds on all of them.
    """
    if eqn.effects or (platform is None and eqn.primitive.name in OPS):
        return None
    function = traced_function(eqn.primitive, platform)
    if function is None or not all(map(is_array, (*eqn.invars, *eqn.outvars))):
        return None
    traced = restate(eqn, function)
    # A rule may give other types than its primitive declares, and may keep a Ref to itself.
    types = [[aval_of(x).dtype, *shape_of(x)] for x in (*eqn.outvars, *traced.outvars)]
    count = len(eqn.outvars)
    return traced if types[:count] == types[count:] and not traced.effects else None


def called_jaxpr(eqn: Eqn) -> Jaxpr | None:
    """The body of a call that could be inlined: one that does not also place its data."""
    if (op := op_of(eqn)).kind is not Kind.CALL:
        return None
    shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    if any(isinstance(sharding, Sharding) for sharding in shardings):
        return None
    return eqn.params[op.bodies[0]]


class Sides(NamedTuple):
    """Each of `short` × `long` results sums `terms`. `matrix_bytes` is the larger factor's."""

    terms: int
    short: int
    long: int
    matrix_bytes: int


def sides_of(product: Eqn) -> Sides:
    shape = shape_of(product.invars[0])
    terms, count = (
        max(1, math.prod(shape[axis] for axis in axes[0]))
        for axes in product.params["dimension_numbers"]
    )
    short, long = sorted(size_of(factor) // (terms * count) for factor in product.invars)
    return Sides(terms, short, long, max(map(bytes_of, product.invars)) // count)


def factor_axes(product: Eqn) -> list[Mapping[int, int]]:
    """For each operand, the result's axis for each of its own that is not summed over."""
    return [link.kept for link in contracted(product, product.outvars[0])]


def has_plain_precision(product: Eqn) -> bool:
    """Otherwise it names an algorithm, which may round the operands."""
    given = product.params["precision"]
    each = given if type(given) is tuple else (given,)
    return all(one is None or isinstance(one, Precision) for one in each)


def only_reshapes(eqn: Eqn) -> bool:
    """Whether the one output holds the one operand's elements, in the same order."""
    if len(eqn.invars) != 1 or len(eqn.outvars) != 1 or eqn.effects:
        return False
    (operand,), (result,), name = eqn.invars, eqn.outvars, eqn.primitive.name
    if not (is_array(operand) and is_array(result)):
        return False
    if (called := called_jaxpr(eqn)) is not None:
        chain = [called.invars[0], *(inner.outvars[0] for inner in called.eqns if inner.outvars)]
        return (
            all(map(only_reshapes, called.eqns))
            and [inner.invars[0] for inner in called.eqns] == chain[:-1]
            and called.outvars[0] is chain[-1]
        )
    if name == "broadcast_in_dim":
        order = list(eqn.params["broadcast_dimensions"])
        return aval_of(operand).size == aval_of(result).size and order == sorted(order)
    if name == "convert_element_type":
        return aval_of(operand).dtype == aval_of(result).dtype
    return name == "squeeze" or (name == "reshape" and eqn.params["dimensions"] is None)
