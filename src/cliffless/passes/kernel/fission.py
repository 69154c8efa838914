"""Taking a scan's running sums out of it, each into a scan of its own.

    for t: g = f(g, x[t]); dw += h[t].T @ g
        ->   for t: g = gs[t] = f(g, x[t])   and then   for t: dw += h[t].T @ gs[t]

The gradient of a shared weight sums over the batch, which ties all lanes of a backward loop
together. Without it they are independent, and so are the entries of the sum. Each sum still takes
its steps one by one and in order.

Preconditions:
1. Nothing else reads a carry, or a product or reduction that it gains (`sums`).
2. What it needs of each step fits over sequences that die in the loop, or in little more memory.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.opening import opened
from cliffless.codegen.lower.translator import MOST_COPIED
from cliffless.codegen.region import Neighbourhood
from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Var, aval_of
from cliffless.jaxpr.atoms import bytes_of, shape_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import live_eqns, variables
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.scans import Scan
from cliffless.passes.forms import allowed_growth_of
from cliffless.passes.kernel.sums import Step, Sum

_MOST_SUMS = 16  # each is a kernel to compile


class _Slot(NamedTuple):
    """A row that a saved value overwrites, once its lane axes have moved to the row's."""

    row: Var
    own_lanes: list[int]
    row_lanes: list[int]


def with_sums_apart(scan: Scan, around: Neighbourhood, context: Context) -> list[Eqn] | None:
    """Equations that define the scan's results, the main scan first. None if it has no such sum."""
    step = Step(scan)
    if not (0 < len(step.summed) <= _MOST_SUMS and step.main):
        return None
    reusable = around.reusable(scan.eqn)
    dying = [row for row in step.rows if reusable.intersection(variables([step.operands[row]]))]
    sums = [step.sum_of(carry, dying) for carry in step.summed]
    needs = dict.fromkeys(var for each in sums for var in each.needs)
    free = [row for row in dying if row not in needs]
    stacks = zip(step.stacked, scan.stacked, strict=True)
    whole: dict[Var, Atom] = {value: stack for value, stack in stacks if isinstance(value, Var)}
    whole |= {var: step.operands[var] for var in (*step.invariants, *step.rows)}
    saved = [var for var in needs if var not in whole]
    slots = _slots(scan, step, saved, free, around, context)

    def size(values: Iterable[Var]) -> int:
        return scan.length * sum(map(bytes_of, values))

    terms = max(size(set(each.terms) - set(each.needs)) for each in sums)
    growth = max(size(saved) - size(slots), size(saved) + terms - size(free))
    if growth > allowed_growth_of(scan.eqn):
        raise Declined(
            "memory",
            "a sum over the batch ties the lanes together, and taking it out needs more memory",
        )
    out = Builder(scan.eqn)
    whole |= _write_main(out, scan, step, saved, slots)
    for each in sums:
        total = _write_sum(out, scan, step, each, whole)
        if each is not sums[-1]:  # so that XLA makes the next sum's terms only after this one
            stored = (whole[var] for var in saved)
            total, *later = out.apply_many(lambda *xs: lax.optimization_barrier(xs), total, *stored)
            whole |= zip(saved, later, strict=True)
        out.define(step.finals[each.carry], total)
    return out.eqns


def _slots(
    scan: Scan,
    step: Step,
    saved: Sequence[Var],
    free: Sequence[Var],
    around: Neighbourhood,
    context: Context,
) -> dict[Var, _Slot]:
    """A lane may overwrite only its own part of a row, so the plain loop is asked for its lanes."""
    plain = Builder(scan.eqn)
    _write_main(plain, scan, step, saved, {})
    body, _ = opened(around.alone(plain.eqns[-1]), context)
    lanes = Lanes(body, sharded=True)

    def lane_axes(sequence: Atom) -> list[int]:
        own = lanes.of(sequence)[1:]
        return [own.index(lane) for lane in lanes.axes if lane in own]

    sequences = {row: step.operands[row] for row in free}
    rows = {  # a kernel would copy a small one, and not overwrite it
        row: lane_axes(sequence)
        for row, sequence in sequences.items()
        if math.prod(lanes.own_shape(sequence)) > MOST_COPIED
    }
    slots = {}
    for var, stack in zip(saved[::-1], body.results[::-1], strict=False):
        choices = (_Slot(row, lane_axes(stack), axes) for row, axes in rows.items())
        if slot := next((each for each in choices if _fits(var, each, len(lanes.axes))), None):
            slots[var] = slot
            del rows[slot.row]
    return slots


def _fits(value: Var, slot: _Slot, lanes: int) -> bool:
    def rest(var: Var, axes: list[int]) -> object:
        shape = [size for axis, size in enumerate(shape_of(var)) if axis not in axes]
        return aval_of(var).dtype, shape, len(axes)

    return (
        rest(value, slot.own_lanes) == rest(slot.row, slot.row_lanes)
        and len(slot.own_lanes) == lanes
        and aval_of(value).manual_axis_type == aval_of(slot.row).manual_axis_type
    )


def _write_main(
    out: Builder, scan: Scan, step: Step, saved: Sequence[Var], slots: Mapping[Var, _Slot]
) -> dict[Var, Atom]:
    """Returns each saved value for all steps. A sequence that is overwritten becomes a carry."""
    first = jaxprs.index_literal(scan.length - 1 if scan.reverse else 0)
    body, position = Builder(scan.eqn), Var(first.aval)
    arrays = {slot.row: Var(step.operands[slot.row].aval) for slot in slots.values()}
    for row, array in arrays.items():
        body.define(
            row, body.apply(partial(lax.dynamic_index_in_dim, keepdims=False), array, position)
        )
    body.eqns += step.eqns
    updated = [
        body.apply(partial(_put, slot), arrays[slot.row], var, position)
        for var, slot in slots.items()
    ]
    advanced = body.apply(lambda t: t + (-1 if scan.reverse else 1), position)

    rows = [row for row in step.rows if row not in arrays]
    apart = [var for var in saved if var not in slots]
    results = [
        *map(step.following.__getitem__, step.carries),
        *updated,
        advanced,
        *step.stacked,
        *apart,
    ]
    inputs = [*step.invariants, *step.carries, *arrays.values(), position, *rows]
    overwritten = [Var(array.aval) for array in arrays.values()]
    stacks = [Var(jaxprs.stacked_aval(scan.length, var.aval)) for var in apart]
    invariants, carries, sequences = (
        [step.operands[var] for var in group]
        for group in (step.invariants, [*step.carries, *arrays], rows)
    )
    out.eqns.append(
        jaxprs.scan_eqn(
            jaxprs.new_jaxpr(inputs, results, live_eqns(body.eqns, results)),
            (invariants, [*carries, first], sequences),
            [
                *map(step.finals.__getitem__, step.carries),
                *overwritten,
                Var(first.aval),
                *scan.stacked,
                *stacks,
            ],
            length=scan.length,
            reverse=scan.reverse,
            like=scan.eqn,
        )
    )
    whole: dict[Var, Atom] = dict(zip(apart, stacks, strict=True))
    for (var, slot), array in zip(slots.items(), overwritten, strict=True):
        back = partial(jnp.moveaxis, source=slot.row_lanes, destination=slot.own_lanes)
        whole[var] = out.apply(jax.vmap(back), array)
    return whole


def _put(slot: _Slot, array: jax.Array, value: jax.Array, position: jax.Array) -> jax.Array:
    row = jnp.moveaxis(value, slot.own_lanes, slot.row_lanes)
    return lax.dynamic_update_index_in_dim(array, row, position, 0)


def _write_sum(out: Builder, scan: Scan, step: Step, total: Sum, whole: Mapping[Var, Atom]) -> Atom:
    inputs = [*step.invariants, *total.needs]
    making = jaxprs.new_jaxpr(inputs, total.terms, total.at_once)
    axes = (*[None] * len(step.invariants), *[0] * len(total.needs))
    for_all_steps = jax.vmap(lambda *values: jaxprs.evaluate(making, values), axes)
    terms = out.apply_many(for_all_steps, *(whole[var] for var in inputs))
    inputs, result = (
        [*step.invariants, total.carry, *total.terms],
        Var(step.finals[total.carry].aval),
    )
    out.eqns.append(
        jaxprs.scan_eqn(
            jaxprs.new_jaxpr(inputs, [step.following[total.carry]], total.in_turn),
            ([step.operands[var] for var in step.invariants], [step.operands[total.carry]], terms),
            [result],
            length=scan.length,
            reverse=scan.reverse,
            like=scan.eqn,
        )
    )
    return result
