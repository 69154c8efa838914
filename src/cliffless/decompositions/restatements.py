"""Primitives that the generator has no rule for, in terms of those that it has."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Eqn, Jaxpr, Var, aval_of
from cliffless.compat.kernel_call import fence_p
from cliffless.decompositions import expansions, householder
from cliffless.jaxpr.arrays import take_along
from cliffless.jaxpr.atoms import is_array, shape_of, size_of
from cliffless.jaxpr.build import Builder, inline
from cliffless.jaxpr.ops import OPS
from cliffless.jaxpr.primitives import has_plain_precision, sides_of

_LONGEST_SORT, _LONGEST_RUNNING_TOTAL, _BLOCK = 16, 256, 16
_MOST_REFLECTIONS, _LONGEST_REFLECTOR = 12, 512


def changes_nothing(eqn: Eqn) -> bool:
    name = eqn.primitive.name
    if name == "reduce_precision":  # `checkpoint` adds these to the values that it saves
        info, params = jnp.finfo(aval_of(eqn.invars[0]).dtype), eqn.params
        is_kept = params["exponent_bits"] >= info.nexp and params["mantissa_bits"] >= info.nmant
        return is_kept and info.bits >= 32
    if name == "convert_element_type":
        return aval_of(eqn.invars[0]).dtype == aval_of(eqn.outvars[0]).dtype
    return name in ("random_clone", "reshard", "mesh_cast")  # a kernel sees one shard


def _erf_inv(x: jax.Array) -> list[jax.Array]:
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    return [jaxprs.erf_inv_in_plain_operations(wide).astype(x.dtype)]


def _tile(x: jax.Array, *, reps: tuple[int, ...]) -> list[jax.Array]:
    spread = [size for pair in zip(reps, x.shape, strict=True) for size in pair]
    copies = lax.broadcast_in_dim(x, spread, range(1, len(spread), 2))
    return [copies.reshape([count * size for count, size in zip(reps, x.shape, strict=True)])]


def _sort(*arrays: jax.Array, dimension: int, num_keys: int, **_: Any) -> list[jax.Array]:
    """Each entry's rank is the number of entries that go before it."""
    moved = [jnp.moveaxis(x, dimension, -1) for x in arrays]
    places = jnp.arange(moved[0].shape[-1], dtype=jnp.int32)
    before = places[:, None] < places
    for key in reversed(moved[:num_keys]):
        x, y = key[..., :, None], key[..., None, :]
        less, greater = (x < y) | ((x == x) & (y != y)), (y < x) | ((y == y) & (x != x))
        before = less | (before & ~greater)
    ranks = before.sum(-2, dtype=jnp.int32)
    order = jnp.where(ranks[..., :, None] == places, places[:, None], 0).sum(-2, dtype=jnp.int32)
    return [jnp.moveaxis(take_along(x, order, -1), -1, dimension) for x in moved]


@functools.cache
def by_slices(reduction: str) -> Callable[..., list[jax.Array]]:
    """A reduction along one axis, as elementwise operations on the slices."""
    name = str(OPS[reduction].combine)
    combine = getattr(lax, f"bitwise_{name}" if name in ("and", "or", "xor") else name)

    def reduced(x: jax.Array, *, axes: tuple[int], **_: Any) -> list[jax.Array]:
        slices = (lax.index_in_dim(x, i, axes[0], keepdims=False) for i in range(x.shape[axes[0]]))
        return [functools.reduce(combine, slices)]

    return reduced


def _in_blocks(
    running: Callable[..., jax.Array], combine: Callable[..., jax.Array], neutral: int
) -> Callable[..., list[jax.Array]]:
    """A long running total as XLA computes it: within blocks, and then over the blocks' totals."""

    def blocked(x: jax.Array, *, axis: int, reverse: bool) -> list[jax.Array]:
        if reverse:
            return [jnp.flip(blocked(jnp.flip(x, axis), axis=axis, reverse=False)[0], axis)]
        x, length = jnp.moveaxis(x, axis, -1), x.shape[axis]

        def padded(y: jax.Array, before: int, after: int) -> jax.Array:
            widths = [(0, 0, 0)] * (y.ndim - 1) + [(before, after, 0)]
            return lax.pad(y, y.dtype.type(neutral), widths)

        blocks = padded(x, 0, -length % _BLOCK).reshape(*x.shape[:-1], -1, _BLOCK)
        within = running(blocks, x.ndim)
        earlier = padded(running(within[..., -1], x.ndim - 1), 1, -1)
        whole = combine(within, earlier[..., None]).reshape(*x.shape[:-1], -1)
        return [jnp.moveaxis(whole[..., :length], -1, axis)]

    return blocked


def _is_long_and_rounded(running: Eqn) -> bool:
    """One by one, its terms would have a larger error than XLA's blocks have."""
    dtype, length = (
        aval_of(running.invars[0]).dtype,
        shape_of(running.invars[0])[running.params["axis"]],
    )
    return bool(jnp.issubdtype(dtype, jnp.inexact)) and length > _LONGEST_RUNNING_TOTAL


def _is_an_outer_product(product: Eqn) -> bool:
    """As a multiplication, it can fuse into its user."""
    dtype, *others = {aval_of(x).dtype for x in (*product.invars, *product.outvars)}
    is_plain = not others and dtype.itemsize >= 4 and has_plain_precision(product)
    return is_plain and sides_of(product).terms == 1 and all(map(size_of, product.invars))


def _has_few_reflections(eqn: Eqn) -> bool:
    is_real = aval_of(eqn.invars[0]).dtype in (jnp.float32, jnp.float64)
    sides = [sorted(shape_of(matrix)[-2:]) for matrix in (eqn.invars[0], eqn.outvars[0])]
    return is_real and all(0 < m <= _MOST_REFLECTIONS and n <= _LONGEST_REFLECTOR for m, n in sides)


def _is_a_short_sort(sort: Eqn) -> bool:
    is_real = all(getattr(aval_of(x).dtype, "kind", "c") != "c" for x in sort.invars)
    return is_real and shape_of(sort.invars[0])[sort.params["dimension"]] <= _LONGEST_SORT


# Each function takes the primitive's operands and parameters, and gives a list of its results.
FUNCTIONS: dict[str, Callable[..., list[jax.Array]]] = {
    "cumprod": _in_blocks(lax.cumprod, lax.mul, 1),
    "cumsum": _in_blocks(lax.cumsum, lax.add, 0),
    "dot_general": expansions.product,
    "empty": lambda shape, dtype, **_: [jnp.zeros(shape, dtype)],
    "empty2": lambda dtype, **_: [jnp.zeros((), dtype)],
    "erf_inv": _erf_inv,
    "geqrf": householder.factorise,
    "householder_product": householder.orthogonal_factor,
    "optimization_barrier": lambda *xs: [
        fence_p.bind(x) if jnp.issubdtype(x.dtype, jnp.inexact) else x for x in xs
    ],
    "ormqr": householder.multiply,
    "reshape": lambda x, dimensions, new_sizes, **_: [x.transpose(dimensions).reshape(new_sizes)],
    "sort": _sort,
    "tile": _tile,
}
_ONLY_IF: dict[str, Callable[[Eqn], bool]] = {
    **dict.fromkeys(("cumprod", "cumsum"), _is_long_and_rounded),
    "dot_general": _is_an_outer_product,
    **dict.fromkeys(("geqrf", "householder_product", "ormqr"), _has_few_reflections),
    "optimization_barrier": lambda eqn: all(map(is_array, eqn.invars)),
    "reshape": lambda eqn: eqn.params["dimensions"] is not None,
    "sort": _is_a_short_sort,
}


def applies_to(eqn: Eqn) -> bool:
    name = eqn.primitive.name
    return name in FUNCTIONS and (name not in _ONLY_IF or _ONLY_IF[name](eqn))


def restated(eqn: Eqn) -> Jaxpr | None:
    return jaxprs.restate(eqn, FUNCTIONS[eqn.primitive.name]) if applies_to(eqn) else None


def holding_finished_lanes(loop: Eqn) -> Jaxpr:
    """The step of a while loop with a test for each lane, on all of the loop's operands."""
    tests, steps = loop.params["cond_nconsts"], loop.params["body_nconsts"]
    builder, inputs = Builder(loop), [Var(atom.aval) for atom in loop.invars]
    carries = inputs[tests + steps :]
    (goes_on,) = inline(loop.params["cond_jaxpr"], [*inputs[:tests], *carries], builder.eqns)
    stepped = inline(loop.params["body_jaxpr"], inputs[tests:], builder.eqns)

    def choose(flags: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
        return lax.select(lax.broadcast_in_dim(flags, old.shape, range(flags.ndim)), new, old)

    results = [builder.apply(choose, goes_on, *pair) for pair in zip(stepped, carries, strict=True)]
    return jaxprs.new_jaxpr(inputs, results, builder.eqns)
