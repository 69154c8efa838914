"""Factorisations and triangular solves of small matrices, as operations that fuse.

Each takes LAPACK's steps, one column at a time, on the last two axes. Entries are masked by
selection and never by multiplying with zero, so infinities and NaNs reach only what LAPACK's do.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _row(a: jax.Array, k: int) -> jax.Array:
    return lax.slice_in_dim(a, k, k + 1, axis=-2)


def _column(a: jax.Array, k: int) -> jax.Array:
    return lax.slice_in_dim(a, k, k + 1, axis=-1)


def _positions(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    rows, columns = (lax.broadcasted_iota(np.int32, a.shape, a.ndim - back) for back in (2, 1))
    return rows, columns


def _size(x: jax.Array) -> jax.Array:
    """What BLAS compares to find a pivot."""
    return abs(x.real) + abs(x.imag) if jnp.iscomplexobj(x) else abs(x)


def _swapped(a: jax.Array, k: int, other: jax.Array, other_row: jax.Array) -> jax.Array:
    rows = _positions(a)[0]
    return jnp.where(rows == k, other_row, jnp.where(rows == other, _row(a, k), a))


def lu(a: jax.Array) -> list[jax.Array]:
    """With partial pivoting. A column without a pivot is left as it is."""
    rows, columns = _positions(a)
    pivots = []
    for k in range(min(a.shape[-2:])):
        top, chosen = _row(a, k), jnp.full((*a.shape[:-2], 1, 1), k, np.int32)
        if k + 1 < a.shape[-2]:
            sizes = _size(_column(a, k))
            largest = _row(sizes, k)
            for i in range(k + 1, a.shape[-2]):
                wins = _row(sizes, i) > largest
                top, chosen = jnp.where(wins, _row(a, i), top), jnp.where(wins, i, chosen)
                largest = lax.select(wins, _row(sizes, i), largest)
            a, pivot = _swapped(a, k, chosen, top), _column(top, k)
            factors = _column(a, k) * jnp.where(pivot == 0, 1, 1 / pivot)
            a = jnp.where((rows > k) & (columns > k), a - factors * top, a)
            a = jnp.where((rows > k) & (columns == k), factors, a)
        pivots.append(chosen)
    swaps = lax.concatenate(pivots, a.ndim - 1).squeeze(-2)
    return [a, swaps, *permutation(swaps, permutation_size=a.shape[-2])]


def permutation(swaps: jax.Array, *, permutation_size: int) -> list[jax.Array]:
    """Where each row comes from, traced back through the swaps."""
    source = lax.broadcasted_iota(np.int32, (*swaps.shape[:-1], permutation_size), swaps.ndim - 1)
    for k in reversed(range(swaps.shape[-1])):
        other = _column(swaps, k)
        source = jnp.where(source == k, other, jnp.where(source == other, k, source))
    return [source]


def cholesky(a: jax.Array) -> list[jax.Array]:
    """Of the lower triangle. All of it is NaN if the matrix is not positive definite."""
    rows, columns = _positions(a)
    failed = jnp.zeros((*a.shape[:-2], 1, 1), bool)
    for k in range(a.shape[-1]):
        square = _row(_column(a, k), k).real
        failed |= square <= 0
        root = jnp.sqrt(square)
        scaled = _column(a, k) * (1 / root).astype(a.dtype)
        if k + 1 < a.shape[-1]:
            a = jnp.where((rows >= columns) & (columns > k), a - scaled * scaled.conj().mT, a)
        a = jnp.where((rows > k) & (columns == k), scaled, a)
        a = jnp.where((rows == k) & (columns == k), root.astype(a.dtype), a)
    nan = complex(np.nan, np.nan) if jnp.iscomplexobj(a) else np.nan
    return [jnp.where(failed, nan, a)]


def triangular_solve(
    a: jax.Array, b: jax.Array, *, left_side: bool, lower: bool, unit_diagonal: bool, **flags: Any
) -> list[jax.Array]:
    a = a.conj() if flags["conjugate_a"] else a
    if flags["transpose_a"] == left_side:
        a, lower = a.mT, not lower
    x = b if left_side else b.mT
    rows, order = _positions(x)[0], range(a.shape[-1])[:: 1 if lower else -1]
    for k in order:
        solved = _row(x, k)
        if not unit_diagonal:
            solved *= 1 / _row(_column(a, k), k)
            x = jnp.where(rows == k, solved, x)
        if k != order[-1]:
            x = jnp.where(rows > k if lower else rows < k, x - _column(a, k) * solved, x)
    return [x if left_side else x.mT]
