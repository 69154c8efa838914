"""The second half of an `argpartition`, which JAX finds by crossing out the first.

    top_k(ones.at[top_k(y, k)[1]].set(0), n - k)[1]   ->   sort(top_k(y, n)[1][k:])

As written, `argpartition(x, -10)[-10:]` needs nearly all of a `top_k`.
"""

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import lax

from cliffless.compat.jaxprs import Atom, Eqn, Literal, aval_of
from cliffless.jaxpr.atoms import literal_value, resized, shape_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.dataflow import producers
from cliffless.jaxpr.indexing import indexing_of
from cliffless.jaxpr.primitives import only_reshapes
from cliffless.jaxpr.values import Values
from cliffless.passes.select.orders import Order, as_internal


def from_one_order(eqns: Sequence[Eqn]) -> Iterator[Eqn]:
    values = Values(producers(eqns), {})
    seconds = (eqn for eqn in eqns if eqn.primitive.name == "top_k")
    pairs = {first: second for second in seconds if (first := _crossed_out(second, values))}
    for eqn in eqns:
        if eqn in pairs:
            yield from _both_halves(eqn, pairs[eqn])
        elif eqn not in pairs.values():
            yield eqn


def _is_filled_with(atom: Atom, number: int, values: Values) -> bool:
    value = values.single_value(atom)
    return isinstance(value, Literal) and bool(literal_value(value) == number)


def _crossed_out(second: Eqn, values: Values) -> Eqn | None:
    """The larger `top_k` whose positions are exactly those that this one does not find."""
    order, crossing = Order(second), values.producer(second.invars[0])
    if crossing is None or crossing.primitive.name != "scatter" or crossing.params["update_jaxpr"]:
        return None
    scatter, last = indexing_of(crossing), len(order.shape) - 1
    is_by_row = scatter.batching == {axis: axis for axis in range(last)} and not scatter.window_axes
    if not (is_by_row and order.axis == last and scatter.indexed == (last,)):
        return None
    if not (
        _is_filled_with(scatter.operand, 1, values)
        and _is_filled_with(crossing.invars[2], 0, values)
    ):
        return None
    positions = _unwrapped(scatter.indices, values)
    first = values.producer(positions)
    if first is None or first.primitive.name != "top_k" or positions is not first.outvars[1]:
        return None
    k = first.params["k"]
    is_alike = Order(first).shape == order.shape and Order(first).axis == last
    is_larger_half = k + second.params["k"] == order.length and k > second.params["k"] > 0
    is_aligned = shape_of(scatter.indices) == (*shape_of(positions), 1)
    return first if is_alike and is_larger_half and is_aligned else None


def _unwrapped(indices: Atom, values: Values) -> Atom:
    """Past reshapes, and past the `where(i < 0, i + n, i)` that positions never need."""
    while (eqn := values.producer(indices)) is not None:
        if only_reshapes(eqn):
            indices = eqn.invars[0]
            continue
        test = values.producer(eqn.invars[0]) if eqn.primitive.name == "select_n" else None
        if test is None or test.primitive.name != "lt" or test.invars[0] is not eqn.invars[1]:
            break
        if not _is_filled_with(test.invars[1], 0, values):
            break
        indices = eqn.invars[1]
    return values.original(indices)


def _both_halves(first: Eqn, second: Eqn) -> list[Eqn]:
    order, k, out = Order(first), first.params["k"], Builder(first)
    whole = [resized(var, order.shape) for var in first.outvars]
    out.eqns.append(first.replace(outvars=whole, params={**first.params, "k": order.length}))
    for var, source in zip(first.outvars, whole, strict=True):
        out.define(var, out.apply(lambda x: x[..., :k], source))
    rest, (ones, positions) = Builder(as_internal(second)), second.outvars
    rest.define(positions, rest.apply(lambda at: lax.sort(at[..., k:]), whole[1]))
    rest.define(ones, rest.apply(lambda at: jnp.ones_like(at, aval_of(ones).dtype), positions))
    return [*out.eqns, *rest.eqns]
