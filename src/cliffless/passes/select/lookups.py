"""Reads at computed places along a sorted axis: gathers and dynamic slices.

sort(x)[i]   ->   (the entries of sort(x) that i can reach)[where i is among them]
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from cliffless.compat.jaxprs import Atom, Eqn, Var, aval_of
from cliffless.jaxpr.arrays import clamped, rearranged
from cliffless.jaxpr.atoms import shape_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.indexing import Indexing, indexing_of
from cliffless.jaxpr.values import Values
from cliffless.passes.select import needs
from cliffless.passes.select.demand import Demand
from cliffless.passes.select.follow import NO_PROMISES
from cliffless.passes.select.needs import Need, Picks


@dataclass(frozen=True)
class Reach:
    """The part of the operand that some windows can touch.

    `relocate` maps their clamped starts to starts in that part.
    """

    need: Need
    relocate: Callable[[Any], Any]


def _reach(
    out: Builder,
    values: Values,
    operand: Atom,
    axis: int,
    width: int,
    starts: Atom,
    extract: Callable[[Any], Any],
    paired: dict[int, int],
    limits: Atom | None = None,
) -> Reach:
    """`extract(starts)` gives the starts along `axis`, and `limits` is an array that has them all.

    `paired` gives their axis for those of the operand that they run in step with.
    """
    shape, last = shape_of(operand), shape_of(operand)[axis] - width
    sizes = np.shape(extract(np.broadcast_to(0, shape_of(starts))))
    free = [a for a in range(len(sizes)) if a not in paired.values()]
    windows = math.prod(sizes[a] for a in free)
    bounds = values.bounds(starts if limits is None else limits) or (0, last)
    low, high = (min(max(int(end), 0), last) for end in bounds)
    if (constant := values.constant(starts)) is not None:
        known = np.clip(extract(constant).astype(np.float64), 0, last).astype(np.int64)
        distinct = np.unique(known)
        low, high = int(distinct[0]), int(distinct[-1])
        if len(distinct) <= windows and len(distinct) * width <= needs.MOST_LISTED:
            positions = np.unique(distinct[:, None] + np.arange(width))
            places = np.searchsorted(positions, known).astype(np.int32)
            return Reach(needs.along(shape, axis, needs.compact(positions)), lambda _: places)
    # Fixed ranks allow more forms than picks do, so a few more of them are worth it.
    if high - low + width <= (windows + 1) * width:
        return Reach(needs.along(shape, axis, range(low, high + width)), lambda at: at - low)

    def positions_of(x: Any) -> Any:
        at = clamped(extract(x), last).transpose(*paired.values(), *free)
        at = at[..., None] + lax.iota(np.int32, width)
        at = at.reshape(*at.shape[: len(paired)], windows * width)
        result = [size if a in paired else 1 for a, size in enumerate(shape)]
        result[axis] = windows * width
        return rearranged(at, [*paired, axis], tuple(result))

    def slots(at: Any) -> Any:
        numbers = (lax.iota(np.int32, windows) * width).reshape([sizes[a] for a in free])
        return lax.broadcast_in_dim(numbers, sizes, free) + 0 * at

    return Reach(Picks(axis, out.apply(positions_of, starts), low, high + width - 1), slots)


def reach_of_windows(out: Builder, values: Values, windows: Indexing, axis: int) -> Reach:
    component = windows.indexed.index(axis)
    paired = {a: b for a, b in values.paired_axes(windows).items() if a != axis}
    return _reach(
        out,
        values,
        windows.operand,
        axis,
        windows.window[axis],
        windows.indices,
        lambda indices: indices[..., component],
        paired,
        values.starts_along(windows, axis),
    )


def reach_of_slice(
    out: Builder, values: Values, operand: Atom, axis: int, width: int, start: Atom
) -> Reach:
    return _reach(out, values, operand, axis, width, start, lambda at: at, {})


def read_less(demand: Demand, out: Builder, eqn: Eqn) -> bool:
    """Rewrite an equation for which `is_indexed_by` holds. False if it may read everything."""
    operand, (result,) = eqn.invars[0], eqn.outvars
    is_gather = eqn.primitive.name == "gather"
    indexed = indexing_of(eqn).indexed if is_gather else range(len(shape_of(operand)))
    axis = min(demand.axes[operand].intersection(indexed))
    size, width = shape_of(operand)[axis], eqn.params["slice_sizes"][axis]
    if 0 in shape_of(result) or width == size or size >= 2**31:
        return False
    if is_gather and eqn.params["mode"] == lax.GatherScatterMode.ONE_HOT:
        return False
    (_gather_less if is_gather else _slice_less)(demand, out, eqn, axis, result)
    demand.need_whole(eqn.invars[1:])
    return True


def _gather_less(demand: Demand, out: Builder, eqn: Eqn, axis: int, result: Var) -> None:
    gather = indexing_of(eqn)
    reach = reach_of_windows(out, demand.values, gather, axis)
    part = demand.pull(out, gather.operand, reach.need)
    component = gather.indexed.index(axis)
    last = shape_of(gather.operand)[axis] - gather.window[axis]

    def new_indices(indices: Any) -> Any:
        indices = indices if indices.dtype.itemsize >= 4 else indices.astype(np.int32)
        starts = indices[..., component]
        inside = clamped(starts, last)
        places = jnp.broadcast_to(reach.relocate(inside), starts.shape)
        if gather.drops:
            places = jnp.where(inside.astype(starts.dtype) == starts, places, shape_of(part)[axis])
        moved = places.astype(indices.dtype)[..., None]
        return jnp.concatenate([indices[..., :component], moved, indices[..., component + 1 :]], -1)

    out.variant(eqn, [part, out.apply(new_indices, gather.indices)], result, **NO_PROMISES)


def _slice_less(demand: Demand, out: Builder, eqn: Eqn, axis: int, result: Var) -> None:
    operand, *starts = eqn.invars
    width, dtype = shape_of(result)[axis], aval_of(starts[axis]).dtype
    reach = reach_of_slice(out, demand.values, operand, axis, width, starts[axis])
    last = shape_of(operand)[axis] - width
    starts[axis] = out.apply(
        lambda at: jnp.asarray(reach.relocate(clamped(at, last)), dtype), starts[axis]
    )
    out.variant(eqn, [demand.pull(out, operand, reach.need), *starts], result)
