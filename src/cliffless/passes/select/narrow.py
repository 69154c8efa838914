"""One backward sweep that finds which ranks of each sort are used, and computes only those."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from jax import lax

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Var
from cliffless.jaxpr.atoms import shape_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import fold_copies, in_dependency_order, live_eqns, producers
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.values import Values
from cliffless.passes.select import follow, forms, gradients, lookups, needs
from cliffless.passes.select.demand import Demand
from cliffless.passes.select.links import SortedAxes
from cliffless.passes.select.nan_counts import counted_before_sorting
from cliffless.passes.select.needs import Need, Picks
from cliffless.passes.select.orders import Order
from cliffless.passes.select.selection import Selection


@dataclass
class Sweep:
    """A sweep's outcome. `write` gives the new equations, if nothing was declined."""

    applied: dict[Eqn, str] = field(default_factory=dict)
    declined: dict[Eqn, Declined] = field(default_factory=dict)
    write: Callable[[], list[Eqn]] = list


def sweep(flat: Jaxpr, orders: Mapping[Eqn, Order], context: Context) -> Sweep:
    constants = jaxprs.constants_of(flat)
    values = Values(producers(flat.eqns), constants)
    eqns = list(counted_before_sorting(flat.eqns, orders, values, context))
    axes = SortedAxes()
    for eqn in eqns:
        if eqn in orders:
            axes.start(eqn.outvars, orders[eqn].axis)
        else:
            axes.follow(eqn)
    demand = Demand(axes, Values(producers(eqns), constants))
    demand.need_whole(flat.outvars)
    splits = context.splits_in(flat)

    result, written, chosen = Sweep(), [], {}
    for eqn in reversed(eqns):
        if not (eqn.effects or any(map(demand.is_wanted, eqn.outvars))):
            continue
        out = Builder(eqn)
        if eqn in orders:
            selection = _selection(demand, out, orders[eqn])
            try:
                chosen[selection] = form = forms.choose(selection, context, splits)
                result.applied[eqn] = f"{selection.summary} {form.description}"
            except Declined as reason:
                result.declined[eqn] = reason
            out.eqns.append(selection.placeholder)
            demand.need_whole(eqn.invars)
        elif not (axes.reach(eqn) and _narrow(demand, out, eqn)):
            out.eqns.append(eqn)
            demand.need_whole(eqn.invars)
            for var in eqn.outvars:
                demand.serve_from_whole(out, var)
        written.append(out.eqns)

    ordered = in_dependency_order([eqn for group in reversed(written) for eqn in group])
    reached = set(ordered)
    stuck = [s for s in reversed(chosen) if s.picks and s.placeholder not in reached]
    if stuck:
        result.declined[stuck[0].order.eqn] = Declined(
            "dependency", "the positions that are read depend on its own result"
        )
    result.write = partial(_write, ordered, chosen, flat.outvars)
    return result


def _write(
    eqns: Sequence[Eqn], chosen: Mapping[Selection, forms.Form], results: Sequence[Atom]
) -> list[Eqn]:
    """Put each form in its placeholder's stead. Only now are kernels compiled."""
    replacements, values = {}, Values(producers(eqns), {})
    for selection, form in chosen.items():
        out = Builder(selection.order.eqn)
        for var, value in zip(selection.placeholder.outvars, form.write(out, values), strict=True):
            out.define(var, value)
        replacements[selection.placeholder] = out.eqns
    complete = [new for eqn in eqns for new in replacements.get(eqn, [eqn])]
    return fold_copies(live_eqns(complete, results), results)


def _selection(demand: Demand, out: Builder, order: Order) -> Selection:
    """Serve all that is asked of the sort from the results of one selection."""
    used = {i: var for i, var in enumerate(order.eqn.outvars) if demand.is_wanted(var)}
    parts = [part for var in used.values() for part in demand.parts_of(var)]
    fixed = needs.union([part[order.axis] for part in parts if not isinstance(part, Picks)])
    picks = tuple(dict.fromkeys(part for part in parts if isinstance(part, Picks)))
    selection = Selection(order, tuple(used), fixed, picks)

    def part_of(selected: Var, need: Need) -> Atom:
        if isinstance(need, Picks):
            first = len(fixed) + sum(earlier.count for earlier in picks[: picks.index(need)])
            places: needs.Positions = range(first, first + need.count)
        else:
            places = needs.places_in(fixed, need[order.axis])
        return needs.take(out, selected, needs.along(shape_of(selected), order.axis, places))

    for var, selected in zip(used.values(), selection.placeholder.outvars, strict=True):
        demand.serve(out, var, partial(part_of, selected))
    return selection


def _narrow(demand: Demand, out: Builder, eqn: Eqn) -> bool:
    """Write an equation that has a sorted operand so that it asks for less. False if it cannot."""
    if demand.axes.is_indexed_by(eqn):
        return lookups.read_less(demand, out, eqn)
    if eqn.primitive.name == "scatter-add":
        return gradients.scatter_less(demand, out, eqn)
    if eqn.primitive.name == "slice" and 0 in (shape := shape_of(eqn.outvars[0])):
        nothing = out.apply(lambda x: lax.full_like(x, 0, shape=shape), eqn.invars[0])
        demand.serve(out, eqn.outvars[0], lambda _: nothing)
        return True
    parts = {var: demand.parts_of(var) for var in eqn.outvars if demand.is_wanted(var)}
    if not _cuts_a_sorted_axis(demand, eqn) and any(map(demand.is_all, parts, parts.values())):
        return False
    if not all(follow.can_follow(eqn, var, part) for var in parts for part in parts[var]):
        return False
    for var in parts:
        demand.serve(out, var, partial(follow.follow, demand, out, eqn, var))
    return True


def _cuts_a_sorted_axis(demand: Demand, eqn: Eqn) -> bool:
    if eqn.primitive.name not in ("slice", "split", "unstack"):
        return False
    (operand,), output = eqn.invars, eqn.outvars[0]
    if eqn.primitive.name != "slice":
        return eqn.params["axis"] in demand.axes[operand]
    return any(shape_of(output)[a] < shape_of(operand)[a] for a in demand.axes[operand])
