"""The counts of NaNs that quantiles take, without the sort and without storing a flag per entry.

isnan(sort(x))                   ->   iota >= sum(~isnan(x))
sum(~isnan(sort(x)))             ->   sum(~isnan(x))
sort(where(any(isnan(x)), ...))  ->   sort(where(sum(isnan(x)) > 0, ...))
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from cliffless.compat.jaxprs import Atom, Eqn, aval_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.values import Values
from cliffless.passes.select import bisection
from cliffless.passes.select.orders import Order


def counted_before_sorting(
    eqns: Sequence[Eqn], orders: Collection[Eqn], values: Values, context: Context
) -> Iterator[Eqn]:
    is_plain_cpu = context.platform == "cpu" and not context.partitioned
    checks = dict(filter(None, (_nan_check(order, values) for order in orders if is_plain_cpu)))
    for eqn in eqns:
        if eqn in checks:
            yield from _check_by_counting(eqn, checks[eqn])
        elif (order := _tested_sort(eqn, values)) and order.eqn in orders:
            yield from _flags_from_count(eqn, order, context)
        elif (counted := _counted_sort(eqn, values)) and counted[0].eqn in orders:
            yield from _count(eqn, *counted, context)
        else:
            yield eqn


def _tested_for_nan(eqn: Eqn | None) -> Atom | None:
    if eqn is None or eqn.primitive.name != "ne" or eqn.invars[0] is not eqn.invars[1]:
        return None
    return eqn.invars[0] if jnp.issubdtype(aval_of(eqn.invars[0]).dtype, jnp.floating) else None


def _nan_check(order: Eqn, values: Values) -> tuple[Eqn, Atom] | None:
    """The `any` that decides whether the sort gets NaNs for an operand, and the array it tests."""
    choice = values.producer(order.invars[0])
    if choice is None or choice.primitive.name != "select_n":
        return None
    eqn = values.producer(choice.invars[0])
    while eqn is not None and eqn.primitive.name == "broadcast_in_dim":
        eqn = values.producer(eqn.invars[0])
    if eqn is None or eqn.primitive.name != "reduce_or" or len(eqn.params["axes"]) != 1:
        return None
    tested = _tested_for_nan(values.producer(eqn.invars[0]))
    return None if tested is None else (eqn, tested)


def _check_by_counting(check: Eqn, tested: Atom) -> list[Eqn]:
    axis = int(check.params["axes"][0])
    return _defined(check, lambda x: bisection.count(jnp.isnan, [x], axis, "cpu") > 0, tested)


def _tested_sort(eqn: Eqn | None, values: Values) -> Order | None:
    """The sort whose first key the equation tests for NaN."""
    tested = _tested_for_nan(eqn)
    sort = None if tested is None else values.producer(tested)
    if tested is None or sort is None or sort.primitive.name != "sort":
        return None
    return Order(sort) if values.original(tested) is sort.outvars[0] else None


def _counted_sort(total: Eqn, values: Values) -> tuple[Order, bool] | None:
    """The sort whose NaNs, or (if True) whose numbers, this sum counts without rounding."""
    if total.primitive.name != "reduce_sum":
        return None
    eqn, dtype = values.producer(total.invars[0]), aval_of(total.outvars[0]).dtype
    while eqn is not None and eqn.primitive.name == "convert_element_type":
        eqn = values.producer(eqn.invars[0])
    counts_numbers = eqn is not None and eqn.primitive.name == "not"
    order = _tested_sort(values.producer(eqn.invars[0]) if eqn and counts_numbers else eqn, values)
    if order is None or tuple(total.params["axes"]) != (order.axis,):
        return None
    rounds = jnp.issubdtype(dtype, jnp.inexact) and order.length > 2 ** (jnp.finfo(dtype).nmant + 1)
    return None if rounds else (order, counts_numbers)


def _numbers(x: Any, axis: int, context: Context) -> Any:
    if context.partitioned:  # blocks could straddle the shards
        return (x == x).sum(axis, np.int32)
    return bisection.count(lambda y: y == y, [x], axis, context.platform)


def _flags_from_count(test: Eqn, order: Order, context: Context) -> list[Eqn]:
    def flags(x: Any) -> Any:
        others = [axis for axis in range(x.ndim) if axis != order.axis]
        positions = jnp.expand_dims(lax.iota(np.int32, order.length), others)
        return positions >= jnp.expand_dims(_numbers(x, order.axis, context), order.axis)

    return _defined(test, flags, order.eqn.invars[0])


def _count(total: Eqn, order: Order, counts_numbers: bool, context: Context) -> list[Eqn]:
    def count(x: Any) -> Any:
        numbers, dtype = _numbers(x, order.axis, context), aval_of(total.outvars[0]).dtype
        return (numbers if counts_numbers else order.length - numbers).astype(dtype)

    return _defined(total, count, order.eqn.invars[0])


def _defined(eqn: Eqn, function: Callable[[Any], Any], operand: Atom) -> list[Eqn]:
    out = Builder(eqn)
    out.define(eqn.outvars[0], out.apply(function, operand))
    return out.eqns
