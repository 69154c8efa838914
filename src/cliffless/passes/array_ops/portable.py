"""Forms in plain operations, which XLA fuses and vectorises. They need no kernel."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from cliffless.compat.jaxprs import Eqn, aval_of
from cliffless.jaxpr.arrays import take_along
from cliffless.jaxpr.atoms import shape_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.indexing import indexing_of
from cliffless.passes.array_ops.site import Rewrite, Site
from cliffless.passes.kernel.availability import cpu_kernels_can_run

_MOST_SLOTS, _MOST_UPDATES = 16, 16
_SLICES, _SHORTEST_SEARCH = 32, 2**10


def counted_by_comparing(scatter: Eqn, site: Site) -> Rewrite | None:
    """Where each of many short rows gets a few integers added, every slot looks at every update."""
    access, (operand, indices, updates) = indexing_of(scatter), scatter.invars
    last = len(shape_of(operand)) - 1
    is_whole = all(getattr(aval_of(x).dtype, "kind", "f") in "iu" for x in (indices, updates))
    if not (is_whole and access.is_by_rows and access.drops and site.is_a_cliff([scatter])):
        return None
    slots, count = shape_of(operand)[last], shape_of(updates)[last]
    if slots > _MOST_SLOTS or count > _MOST_UPDATES or not last:
        return None
    site.check_one_device()

    def compared(counts: Any, places: Any, amounts: Any) -> Any:
        numbers = lax.broadcasted_iota(places.dtype, counts.shape, last)
        for i in range(count):
            counts += jnp.where(places[..., i, :] == numbers, amounts[..., i : i + 1], 0)
        return counts

    out = Builder(scatter)
    out.define(scatter.outvars[0], out.apply(compared, *scatter.invars))
    return Rewrite(out.eqns, f"each row's {count} indices are compared with its {slots} slots")


def searched_by_slices(search: Eqn, site: Site) -> Rewrite | None:
    """Without a kernel, slices of a long axis meet entry by entry, and XLA searches the rest."""
    (operand,), (axis,), dtype = search.invars, search.params["axes"], search.params["index_dtype"]
    length, is_max = shape_of(operand)[axis], search.primitive.name == "argmax"
    is_plain = aval_of(operand).dtype in (np.float32, np.float64)
    is_long = _SHORTEST_SEARCH <= length <= np.iinfo(dtype).max and site.is_a_cliff([search])
    if cpu_kernels_can_run(site.context) or not (is_plain and is_long):
        return None
    site.check_one_device()
    width = math.ceil(length / _SLICES)

    def later_if_better(old: Any, new: Any) -> Any:
        wins = ~(new[0] <= old[0] if is_max else new[0] >= old[0]) & (old[0] == old[0])
        return [jnp.where(wins, *pair) for pair in zip(new, old, strict=True)]

    def searched(x: Any) -> Any:
        starts = (min(i * width, length - width) for i in range(_SLICES))
        slices = ((lax.slice_in_dim(x, at, at + width, axis=axis), dtype.type(at)) for at in starts)
        values, firsts = functools.reduce(later_if_better, slices)
        winner = search.primitive.bind(values, **search.params)
        best = take_along(values, jnp.expand_dims(winner, axis), axis)
        places = firsts + lax.broadcasted_iota(dtype, values.shape, axis)
        return jnp.where((values == best) | (values != values), places, length).min(axis)

    out = Builder(search)
    out.define(search.outvars[0], out.apply(searched, operand))
    return Rewrite(out.eqns, f"`{search.primitive.name}` first compares {_SLICES} slices at once")
