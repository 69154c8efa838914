"""The QR factorisation of real matrices with few columns, by LAPACK's reflections.

Columns are held as rows, so that the long axis is the last.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _positions(vector: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(np.int32, vector.shape, vector.ndim - 1)


def _reflector(column: jax.Array, k: int) -> jax.Array:
    """The vector that a factorised column holds below its diagonal."""
    return jnp.where(_positions(column) > k, column, _positions(column) == k)


def _reflected(rows: jax.Array, vector: jax.Array, tau: jax.Array) -> jax.Array:
    along = (rows * vector[..., None, :]).sum(-1) * tau[..., None]
    # LAPACK skips a reflection that does nothing, so that 0 × inf gives no NaN.
    return jnp.where(tau[..., None, None] == 0, rows, rows - along[..., None] * vector[..., None, :])


def _eliminated(column: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """The column with its reflector below the diagonal, and that one's factor."""
    positions, top = _positions(column), lax.index_in_dim(column, k, -1, keepdims=False)
    below = jnp.where(positions > k, column, 0)
    largest = abs(below).max(-1)
    # A power of two that keeps the squares in range.
    size, exponent = jnp.maximum(largest, abs(top)), jnp.finfo(column.dtype).maxexp
    limit, step = (column.dtype.type(2.0**power) for power in (exponent // 4, 5 * exponent // 8))
    scale = jnp.where(size > limit, 1 / step, jnp.where(size < 1 / limit, step, 1))
    scaled, first = below * scale[..., None], top * scale
    pivot = -jnp.copysign(jnp.sqrt((scaled * scaled).sum(-1) + first * first), top)
    new = jnp.where(positions > k, scaled * (1 / (first - pivot))[..., None], column)
    new = jnp.where(positions == k, (pivot / scale)[..., None], new)
    is_done = largest == 0
    return jnp.where(is_done[..., None], column, new), jnp.where(is_done, 0, (pivot - first) / pivot)


def factorise(a: jax.Array) -> list[jax.Array]:
    rest, columns, taus = a.mT, [], []
    for k in range(min(a.shape[-2:])):
        column, tau = _eliminated(rest[..., 0, :], k)
        rest = _reflected(rest[..., 1:, :], _reflector(column, k), tau)
        columns.append(column[..., None, :])
        taus.append(tau)
    return [jnp.concatenate([*columns, rest], -2).mT, jnp.stack(taus, -1)]


def multiply(a: Any, taus: Any, c: Any, *, left: bool, transpose: bool) -> list[jax.Array]:
    """The product of `c` with the orthogonal factor."""
    rows = c.mT if left else c
    for k in range(taus.shape[-1])[:: 1 if left == transpose else -1]:
        rows = _reflected(rows, _reflector(a[..., k], k), taus[..., k])
    return [rows.mT if left else rows]


def orthogonal_factor(a: jax.Array, taus: jax.Array) -> list[jax.Array]:
    identity = jnp.broadcast_to(jnp.eye(*a.shape[-2:], dtype=a.dtype), a.shape)
    return multiply(a, taus, identity, left=True, transpose=False)
