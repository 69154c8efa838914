"""Marks for kernels, whose work a compiled module does not show: Pallas calls, and our own."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Eqn, Jaxpr
from cliffless.compat.sources import in_scope, is_library
from cliffless.counting.marking import marked, with_mark
from cliffless.counting.marks import KERNEL, Mark, safe_name
from cliffless.counting.model.control import holds, runs_of
from cliffless.counting.model.reader import estimate_of, mark_of, read_tree
from cliffless.counting.outline import body_of, scope_for
from cliffless.counting.tally import TripCounts, Unknown, tally
from cliffless.counting.tree import Body, Entry, named_scope
from cliffless.jaxpr.ops import PALLAS_KERNELS
from cliffless.jaxpr.primitives import bodies_of
from cliffless.jaxpr.work import Work


def with_own_cost(call: Eqn, name: str, replaced: Sequence[Eqn], around: Jaxpr | None) -> Eqn:
    """The call of a kernel, marked with the work of the equations that it replaces."""
    tree = read_tree(replaced, "cpu", around)
    total = tally(tree)
    work = total.work.rounded()
    mark = Mark(KERNEL + name, work.flops, work.transcendentals)
    match list(total.unknown.items()):
        case []:
            return with_mark(call, mark)
        case [(Unknown(per_iteration=Work(flops, transcendentals)), count)]:
            mark = replace(
                mark, loops=round(count), loop_flops=flops, loop_transcendentals=transcendentals
            )
        case _:
            mark = replace(mark, partial=1)
    outline = _outline(tree)
    # It would not be faithful if a declared cost covered a loop, or a call had no rule.
    outlined = tally(body_of(outline, "", "", Entry("")))
    is_faithful = math.isclose(outlined.work.flops, total.work.flops, abs_tol=1) and all(
        unknown.kind == "loop" for unknown in total.unknown
    )
    return with_mark(in_scope(call, scope_for(outline)) if is_faithful else call, mark)


def _outline(body: Body) -> list[Any]:
    """In the form that `outline` describes."""
    parts, rest = [], []
    for op in body.ops:
        if op.bodies and tally(Body([op])).unknown:
            source = "" if is_library(line := str(op.source)) else line
            parts.append([op.trips, named_scope(op.scope), source, *map(_outline, op.bodies)])
        else:
            rest.append(op)
    work = tally(Body(rest)).work
    return [work.flops, work.transcendentals, *parts]


def has_pallas_call(jaxpr: Jaxpr) -> bool:
    return holds(jaxpr, PALLAS_KERNELS)


def with_pallas_marks(jaxpr: Jaxpr, trip_counts: TripCounts | None = None) -> Jaxpr:
    """The same jaxpr if it has no Pallas call that needs a mark."""
    done: dict[Jaxpr, Jaxpr] = {}

    def visit(body: Jaxpr) -> Jaxpr:
        if body not in done:
            eqns = [*map(visit_eqn, body.eqns)]
            is_same = all(new is old for new, old in zip(eqns, body.eqns, strict=True))
            done[body] = body if is_same else jaxprs.with_eqns(body, eqns)
        return done[body]

    def visit_eqn(eqn: Eqn) -> Eqn:
        if eqn.primitive.name in PALLAS_KERNELS:
            return _marked_pallas_call(eqn, trip_counts)
        runs = runs_of(eqn) if eqn.params else None
        for inner in runs.jaxprs if runs else ():
            if visit(inner) is not inner:
                eqn = jaxprs.with_jaxpr_swapped(eqn, inner, done[inner])
        return eqn

    return visit(jaxpr) if has_pallas_call(jaxpr) else jaxpr


def _marked_pallas_call(call: Eqn, trip_counts: TripCounts | None) -> Eqn:
    estimate, is_interpreted = estimate_of(call), bool(call.params["interpret"])
    if mark_of(call) or (is_interpreted and estimate is None):
        return call  # an interpreted kernel is a loop of ordinary operations
    name = safe_name(call.params["name"] or bodies_of(call)[0].debug_info.func_name)
    if estimate is None:
        total = tally(read_tree([call], None), trip_counts)
        work = total.work.rounded()
        moved = _block_traffic(call)
        mark = Mark(name, work.flops, work.transcendentals, moved, partial=int(bool(total.unknown)))
    else:
        mark = Mark(name, estimate.flops, estimate.transcendentals, estimate.bytes_accessed)
    if is_interpreted:
        return marked([call], call.outvars, mark)[0]
    return with_mark(call, mark)


def _block_traffic(call: Eqn) -> int | None:
    """Each step moves each block, except one that is a whole array. None without blocks."""
    runs, moved = runs_of(call), 0
    if runs is None or runs.trips is None or "grid_mapping" not in call.params:
        return None
    for mapping in call.params["grid_mapping"].block_mappings:
        block, whole = mapping.block_aval, mapping.array_aval
        steps = 1 if math.prod(block.shape) >= whole.size else runs.trips
        moved += steps * math.prod(block.shape) * whole.dtype.itemsize
    return moved
