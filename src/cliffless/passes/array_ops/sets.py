"""Comparing every value with every entry of a list, as `isin` does, becomes a look-up.

(x[:, None] == listed).any(1)   ->   a hash table of `listed`, or a search in a sorted copy
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from cliffless.codegen.algorithms import membership
from cliffless.compat.jaxprs import Atom, Eqn, Var, aval_of
from cliffless.decompositions import sort_keys
from cliffless.jaxpr.arrays import take_along
from cliffless.jaxpr.atoms import shape_of, size_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.values import Values
from cliffless.passes.array_ops.site import Rewrite, Site
from cliffless.passes.kernel.availability import cpu_kernels_can_run

_COMPARISONS = {"reduce_or": "eq", "reduce_and": "ne"}
_SHORTEST_HASHED, _SHORTEST_SEARCHED, _FEWEST_QUERIES = 64, 512, 64


def looked_up(eqn: Eqn, site: Site) -> Rewrite | None:
    compared, axes = site.values.producer(eqn.invars[0]), set(eqn.params["axes"])
    if compared is None or compared.primitive.name != _COMPARISONS[eqn.primitive.name]:
        return None
    shape, dtype = shape_of(eqn.invars[0]), aval_of(compared.invars[0]).dtype
    sides = sorted(
        (_spread(x, site.values) for x in compared.invars), key=lambda s: bool(s[1] & axes)
    )
    (queries, along), (listed, across) = sides
    long, batch = {a for a, size in enumerate(shape) if size > 1}, along & across
    if (
        along != long - axes
        or across != (long & axes) | batch
        or batch != set(sorted(long)[: len(batch)])
    ):
        return None
    rows = math.prod(shape[axis] for axis in batch)
    count, length = size_of(queries) // rows, size_of(listed) // rows
    has_kernel = cpu_kernels_can_run(site.context)
    has_keys = getattr(dtype, "kind", "") in ("i", "u") or dtype in (np.float32, np.float64)
    is_long = length >= (_SHORTEST_HASHED if has_kernel else _SHORTEST_SEARCHED)
    if not (has_keys and is_long and count >= _FEWEST_QUERIES and site.is_a_cliff([eqn])):
        return None
    site.check_one_device()
    out = Builder(eqn)
    keys = [
        out.apply(lambda x: sort_keys.keys_of("sort", [x], "cpu")[0].reshape(rows, -1), each)
        for each in (queries, listed)
    ]
    if has_kernel:
        found: Atom = Var(aval_of(keys[0]).update(dtype=np.dtype(bool), weak_type=False))
        plan = membership.Membership(rows, count, length, aval_of(keys[0]).dtype)
        routine = membership.routine(plan, site.machine)
        out.eqns.append(site.call(routine, keys, [found], [compared, eqn]))  # type: ignore[list-item]
    else:
        found = out.apply(_searched, *keys)

    def answer(found: Any, x: Any) -> Any:
        is_in = (found & (x == x).reshape(found.shape)).reshape(shape_of(eqn.outvars[0]))
        return is_in if compared.primitive.name == "eq" else ~is_in

    out.define(eqn.outvars[0], out.apply(answer, found, queries))
    means = "a CPU kernel's hash table" if has_kernel else "a sorted copy"
    return Rewrite(out.eqns, f"{size_of(queries):,} values are looked up in {means} of {length:,}")


def _searched(queries: Any, listed: Any) -> Any:
    """Finds the last entry of each sorted row that does not exceed the query, a bit at a time."""
    ordered, last = lax.sort(listed), listed.shape[-1] - 1
    places = jnp.zeros(queries.shape, np.int32)
    for bit in reversed(range(last.bit_length())):
        further = jnp.minimum(places + 2**bit, last)
        places = jnp.where(take_along(ordered, further, -1) <= queries, further, places)
    return take_along(ordered, places, -1) == queries


def _spread(atom: Atom, values: Values) -> tuple[Atom, set[int]]:
    """The array that it is a broadcast of, and the axes along which it varies."""
    eqn = values.producer(atom)
    targets = (
        eqn.params["broadcast_dimensions"]
        if eqn and eqn.primitive.name == "broadcast_in_dim"
        else None
    )
    if eqn is None or targets is None or list(targets) != sorted(targets):
        return atom, {axis for axis, size in enumerate(shape_of(atom)) if size > 1}
    source, axes = _spread(eqn.invars[0], values)
    return source, {int(targets[axis]) for axis in axes}
