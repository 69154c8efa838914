"""Computing only part of an equation's result, from parts of its operands.

(top_k(x, n)[1] + 1)[::-1][:100]   ->   top_k(x, n)[1][n - 100:][::-1] + 1
"""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from cliffless.compat.jaxprs import Atom, Eqn, Var
from cliffless.jaxpr.arrays import rearranged
from cliffless.jaxpr.atoms import resized, shape_of
from cliffless.jaxpr.axes import Source, reshape_groups
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.ops import VIEWS
from cliffless.passes.select import needs
from cliffless.passes.select.demand import Demand
from cliffless.passes.select.links import Link, links
from cliffless.passes.select.needs import Box, Need, Picks


def can_follow(eqn: Eqn, output: Var, need: Need) -> bool:
    found = links(eqn, output)
    if found is None:
        if eqn.primitive.name != "reshape" or reshape_groups(eqn) is None:
            return False
        if isinstance(need, Picks):
            return {need.axis, *need.varies_along} <= _kept_by_reshape(eqn).keys()
        return all(
            math.prod(len(need[axis]) for axis in after) <= needs.MOST_LISTED
            for _, after in _regrouped(eqn, need)
        )
    if not isinstance(need, Picks):
        return True
    if _joined_axis(eqn) in (need.axis, *need.varies_along):
        return False
    return all(
        _targets(operand, link, output, need) is not None
        for operand, link in zip(eqn.invars, found, strict=True)
    )


def follow(demand: Demand, out: Builder, eqn: Eqn, output: Var, need: Need) -> Atom:
    """That part of `output`, for which `can_follow` holds. A box is ascending."""
    found, name = links(eqn, output), eqn.primitive.name
    shape = needs.shape_taken(shape_of(output), need)
    if found is None:
        return out.reshape(_before_reshape(demand, out, eqn, need), shape)
    if name in ("concatenate", "stack"):
        return _join(demand, out, eqn, found[0], need)
    pairs = zip(eqn.invars, found, strict=True)
    operands = [_pull(demand, out, operand, link, output, need) for operand, link in pairs]
    if name in VIEWS:
        targets = [source and source.axis for source in found[0]]
        return out.apply(lambda x: rearranged(x, targets, shape), operands[0])
    changes: dict[str, Any] = {}
    if name == "gather":
        numbers, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
        narrowed = {a for a, s in enumerate(found[0]) if s and s.axis in numbers.offset_dims}
        sizes = [shape_of(operands[0])[a] if a in narrowed else n for a, n in enumerate(sizes)]
        changes = {"slice_sizes": tuple(sizes), **NO_PROMISES}
    return out.variant(eqn, operands, resized(output, shape), **changes)


NO_PROMISES = {"indices_are_sorted": False, "unique_indices": False}


def _joined_axis(eqn: Eqn) -> int | None:
    parameter = {"concatenate": "dimension", "stack": "axis"}.get(eqn.primitive.name)
    return None if parameter is None else int(eqn.params[parameter])


def _targets(operand: Atom, link: Link, output: Var, picks: Picks) -> dict[int, int] | None:
    """The operand's axes for those of the picks: empty if it lacks theirs, None if they differ."""
    axes = {s.axis: axis for axis, s in enumerate(link) if s is not None and s.axis is not None}
    if picks.axis not in axes:
        return {}
    for axis in picks.varies_along:
        if axis not in axes or link[axes[axis]] != Source(axis):
            return None
        if shape_of(operand)[axes[axis]] != shape_of(output)[axis]:
            return None
    return {axis: axes[axis] for axis in (picks.axis, *picks.varies_along)}


def _box_before(operand: Atom, link: Link, box: Box) -> Box:
    def positions(source: Source | None, size: int) -> needs.Positions:
        if source is None:
            return range(size)
        return needs.mapped(range(1) if source.axis is None else box[source.axis], source)

    return tuple(map(positions, link, shape_of(operand)))


def _pull(demand: Demand, out: Builder, operand: Atom, link: Link, output: Var, need: Need) -> Atom:
    """The part of one operand, with its axes still in their own order."""
    if not isinstance(need, Picks):
        return demand.pull(out, operand, _box_before(operand, link, need))
    box = _box_before(operand, link, needs.everything(shape_of(output)))
    targets = _targets(operand, link, output, need)
    if not targets:
        return demand.pull(out, operand, box)
    axis, source = targets[need.axis], link[targets[need.axis]]
    assert source is not None
    picks = needs.moved(out, need, targets, len(link), source.start, source.step)
    others = (*box[:axis], range(picks.count), *box[axis + 1 :])
    return needs.take(out, demand.pull(out, operand, picks), others)


def _join(demand: Demand, out: Builder, eqn: Eqn, link: Link, need: Need) -> Atom:
    axis, is_stack = _joined_axis(eqn), eqn.primitive.name == "stack"
    assert axis is not None
    (output,) = eqn.outvars
    own = [None if source == Source(axis) else source for source in link]
    sizes = [1 if is_stack else shape_of(operand)[axis] for operand in eqn.invars]
    parts = []
    for operand, size, end in zip(eqn.invars, sizes, itertools.accumulate(sizes), strict=True):
        if isinstance(need, Picks):
            parts.append(_pull(demand, out, operand, own, output, need))
        elif len(inside := needs.within(need[axis], end - size, end)):
            box = (*need[:axis], inside, *need[axis + 1 :])
            parts.append(demand.pull(out, operand, _box_before(operand, link, box)))
    return out.apply(lambda *xs: (jnp.stack if is_stack else jnp.concatenate)(xs, axis), *parts)


def _kept_by_reshape(eqn: Eqn) -> dict[int, int]:
    groups = reshape_groups(eqn) or ()
    return {after[0]: before[0] for before, after in groups if len(before) == len(after) == 1}


def _regrouped(eqn: Eqn, box: Box) -> list[tuple[list[int], list[int]]]:
    """The groups that merge or split axes, and that the box does not hold whole."""
    shape, kept = shape_of(eqn.outvars[0]), _kept_by_reshape(eqn)
    return [
        (before, after)
        for before, after in reshape_groups(eqn) or ()
        if after[0] not in kept and not all(needs.is_all(box[a], shape[a]) for a in after)
    ]


def _before_reshape(demand: Demand, out: Builder, eqn: Eqn, need: Need) -> Atom:
    """The wanted entries in their order, for a reshape that merges or splits axes."""
    (operand,), kept = eqn.invars, _kept_by_reshape(eqn)
    old, new = shape_of(operand), shape_of(eqn.outvars[0])
    if isinstance(need, Picks):
        return demand.pull(out, operand, needs.moved(out, need, kept, len(old)))
    box = list(needs.everything(old))
    for after_axis, before_axis in kept.items():
        box[before_axis] = need[after_axis]
    # Ask for the smallest box around each group's entries, then pick them out of it.
    places = {}
    for before, after in _regrouped(eqn, need):
        grid = np.ix_(*(needs.listed(need[axis]) for axis in after))
        flat = np.ravel_multi_index(grid, [new[axis] for axis in after]).ravel()
        coordinates = np.unravel_index(flat, [old[axis] for axis in before])
        uniques = [np.unique(each, return_inverse=True) for each in coordinates]
        for axis, (positions, _) in zip(before, uniques, strict=True):
            box[axis] = needs.compact(positions)
        sizes = [len(positions) for positions, _ in uniques]
        places[before[0], before[-1]] = np.ravel_multi_index([i for _, i in uniques], sizes)

    def pick_out(x: Any) -> Any:
        for (first, last), entries in reversed(places.items()):
            merged = x.reshape(*x.shape[:first], -1, *x.shape[last + 1 :])
            x = needs.take_positions(merged, needs.compact(entries), first)
        return x

    return out.apply(pick_out, demand.pull(out, operand, tuple(box)))
