"""The `select` pass: a sort of which few positions are used becomes a selection of those ranks.

    argsort(x)[:100]   ->   the positions of the 100 first items, from one read of x

Preconditions:
1. The array is large enough to gain, and the axis is shorter than 2³¹.
2. The keys have a type whose order is known.
3. At most half of the positions are used, and which ones does not depend on the result.
4. Some form is expected to be faster on the platform, without more memory or a gather.
"""

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Eqn, Jaxpr
from cliffless.jaxpr import calls
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.findings import Declined, Finding
from cliffless.jaxpr.ops import ORDERING
from cliffless.jaxpr.sources import source_of
from cliffless.jaxpr.subjects import Subject
from cliffless.passes.select import complements, forms, narrow
from cliffless.passes.select.links import SortedAxes
from cliffless.passes.select.orders import Order, holds_a_sort, is_internal

_SMALL_CALL = 100  # equations: JAX's own helpers, which compute indices and gradients


def run(jaxpr: Jaxpr, context: Context) -> tuple[Jaxpr, list[Finding]]:
    # The sorts of an inlinable body were seen from its caller, where more of their uses show.
    if context.inlinable or not holds_a_sort(jaxpr):
        return jaxpr, []
    flat = jaxprs.with_eqns(jaxpr, list(complements.from_one_order(_flatten(jaxpr))))
    orders: dict[Eqn, Order] = {}
    declined: dict[Eqn, Declined] = {}
    for order in (Order(eqn) for eqn in flat.eqns if eqn.primitive.name in ORDERING):
        try:
            forms.check_order(order, context)
            orders[order.eqn] = order
        except Declined as reason:
            declined[order.eqn] = reason
    applied: dict[Eqn, str] = {}
    result = jaxpr
    while orders:
        attempt = narrow.sweep(flat, orders, context)
        if not attempt.declined:
            applied = attempt.applied
            result = jaxprs.with_eqns(jaxpr, attempt.write()) if applied else jaxpr
            break
        declined |= attempt.declined
        orders = {eqn: order for eqn, order in orders.items() if eqn not in declined}
    return result, [
        Finding("select", True, source_of([eqn]), applied[eqn])
        if eqn in applied
        else Subject.of(eqn).declined("select", declined[eqn])
        for eqn in flat.eqns
        if (eqn in applied or eqn in declined) and not is_internal(eqn)
    ]


def narrows_every_sort(jaxpr: Jaxpr, context: Context) -> bool:
    """Whether `run` would, without writing anything."""
    flat = jaxprs.with_eqns(jaxpr, _flatten(jaxpr))
    orders = {eqn: Order(eqn) for eqn in flat.eqns if eqn.primitive.name in ORDERING}
    try:
        for order in orders.values():
            forms.check_order(order, context)
    except Declined:
        return False
    return not narrow.sweep(flat, orders, context).declined


def _flatten(jaxpr: Jaxpr) -> list[Eqn]:
    """Open the calls that hold a sort, that take a sorted axis, or that cost nothing to open."""
    axes, eqns = SortedAxes(), []

    def opens(call: Eqn, body: Jaxpr) -> bool:
        return axes.reach(call) or len(body.eqns) <= _SMALL_CALL or holds_a_sort(body)

    for eqn in calls.flatten(jaxpr.eqns, opens):
        eqns.append(eqn)
        if eqn.primitive.name in ORDERING:
            axes.start(eqn.outvars, Order(eqn).axis)
        else:
            axes.follow(eqn)
    return eqns
