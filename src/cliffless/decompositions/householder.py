"""The QR factorisation of real matrices with few columns, by LAPACK's reflections.

Columns are held as rows, so that the long axis is the last.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _positions(vector: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(np.int32, vector.shape, vector.ndim - 1)


def _reflected(rows: jax.Array, column: jax.Array, k: Any, tau: jax.Array, moves: Any) -> Any:
    """The rows that `moves`, after the reflection that a factorised column holds below entry k."""
    vector = jnp.where(_positions(column) > k, column, _positions(column) == k)[..., None, :]
    along = (rows * vector).sum(-1, keepdims=True) * tau[..., None, None]
    # LAPACK skips a reflection that does nothing, so that 0 × inf gives no NaN.
    moves &= (tau[..., None, None] != 0) & (_positions(rows) >= k)
    return jnp.where(moves, rows - along * vector, rows)


def _entry(x: jax.Array, k: Any, axis: int) -> jax.Array:
    return lax.dynamic_index_in_dim(x, k, x.ndim + axis, keepdims=False)


def _eliminated(column: jax.Array, k: Any) -> tuple[jax.Array, jax.Array]:
    """The column with its reflector below the diagonal, and that one's factor."""
    positions, top = _positions(column), _entry(column, k, -1)
    below = jnp.where(positions > k, column, 0)
    largest = abs(below).max(-1)
    # A power of two that keeps the squares in range.
    size, exponent = jnp.maximum(largest, abs(top)), jnp.finfo(column.dtype).maxexp
    limit, step = (column.dtype.type(2.0**power) for power in (exponent // 4, 5 * exponent // 8))
    scale = jnp.where(size > limit, 1 / step, jnp.where(size < 1 / limit, step, 1))
    first = top * scale
    norm = jnp.sqrt(jnp.square(below * scale[..., None]).sum(-1) + first * first)
    pivot, is_done = jnp.where(jnp.signbit(top), norm, -norm), largest == 0
    factor = jnp.where(is_done, 1, 1 / (first - pivot))
    new = jnp.where(positions > k, column * scale[..., None] * factor[..., None], column)
    new = jnp.where(positions == k, jnp.where(is_done, top, pivot / scale)[..., None], new)
    return new, jnp.where(is_done, 0, (pivot - first) / pivot)


def _for_each(
    count: int, step: Callable[[Any, Any], Any], state: Any, reverse: bool = False
) -> Any:
    """A loop, so that the code does not grow with the matrix. It stacks what a step also gives."""

    def counted(carry: tuple[Any, Any], _: None) -> tuple[tuple[Any, Any], Any]:
        new, given = step(*carry)
        return (carry[0] + np.int32(-1 if reverse else 1), new), given

    (_, state), given = lax.scan(counted, (np.int32((count - 1) * reverse), state), length=count)
    return state, given


def factorise(a: jax.Array) -> list[jax.Array]:
    def step(k: Any, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        column, tau = _eliminated(_entry(rows, k, -2), k)
        numbers = lax.broadcasted_iota(np.int32, rows.shape, rows.ndim - 2)
        moved = _reflected(rows, column, k, tau, numbers > k)
        return jnp.where(numbers == k, column[..., None, :], moved), tau

    rows, taus = _for_each(min(a.shape[-2:]), step, a.mT)
    return [rows.mT, jnp.moveaxis(taus, 0, -1)]


def multiply(a: Any, taus: Any, c: Any, *, left: bool, transpose: bool) -> list[jax.Array]:
    """The product of `c` with the orthogonal factor."""

    def step(k: Any, rows: jax.Array) -> tuple[jax.Array, None]:
        return _reflected(rows, _entry(a, k, -1), k, _entry(taus, k, -1), True), None

    rows, _ = _for_each(taus.shape[-1], step, c.mT if left else c, reverse=left != transpose)
    return [rows.mT if left else rows]


def orthogonal_factor(a: jax.Array, taus: jax.Array) -> list[jax.Array]:
    identity = jnp.broadcast_to(jnp.eye(a.shape[-2], a.shape[-1], dtype=a.dtype), a.shape)
    return multiply(a, taus, identity, left=True, transpose=False)
