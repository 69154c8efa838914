"""Primitives in terms of routines that a CPU kernel calls: LAPACK's, and a sort of integers.

Each function has its primitive's operands and parameters. It calls the LAPACK handler that stock's
lowering calls, and so gets stock's bits, and marks a failure with NaN as JAX does.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cliffless.compat.jaxprs import Eqn, aval_of
from cliffless.compat.kernel_call import routine_p
from cliffless.compat.lowerings import lapack_target
from cliffless.decompositions.sort_keys import as_words, has_keys, keys_of
from cliffless.jaxpr.arrays import take_along
from cliffless.jaxpr.atoms import size_of
from cliffless.jaxpr.ops import ORDERING

SORT = "sort"  # of each row of signed integers. It is generated with the kernel.

_DTYPES = tuple(map(np.dtype, ("float32", "float64", "complex64", "complex128")))
_INT32 = np.dtype(np.int32)
_INFO = (), _INT32


def call(
    target: str,
    operands: Sequence[Any],
    results: Sequence[tuple[tuple[int, ...], Any]],
    batch: int,
    in_place: Mapping[int, int] | None = None,
    **attributes: np.generic,
) -> list[jax.Array]:
    """Calls a handler for each position along the first `batch` axes, on column-major arrays."""
    return routine_p.bind(
        *operands,
        target=target,
        batch=batch,
        results=tuple((tuple(shape), np.dtype(dtype)) for shape, dtype in results),
        in_place=tuple((in_place or {}).items()),
        attributes=tuple(attributes.items()),
    )


def _lapack(
    routine: str, operands: Sequence[Any], *more: Any, overwrites: int = 0, **flags: str | bool
) -> list[jax.Array]:
    """The first result takes the place of the operand that the routine `overwrites`."""
    matrix = operands[overwrites]
    if jnp.iscomplexobj(matrix):
        routine = {"sy": "he", "or": "un"}.get(routine[:2], routine[:2]) + routine[2:]
    attributes = {
        name: np.uint8(ord(flag)) if isinstance(flag, str) else np.bool_(flag)
        for name, flag in flags.items()
    }
    results = [(matrix.shape[-2:], matrix.dtype), *more]
    target = lapack_target(routine, matrix.dtype)
    return call(target, operands, results, matrix.ndim - 2, {overwrites: 0}, **attributes)


def _nan_unless(succeeded: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
    def marked(x: jax.Array) -> jax.Array:
        nan = complex(np.nan, np.nan) if jnp.iscomplexobj(x) else np.nan
        spread = lax.broadcast_in_dim(succeeded, x.shape, range(succeeded.ndim))
        return lax.select(spread, x, lax.full_like(x, nan))

    return list(map(marked, arrays))


def _diagonal(a: jax.Array, dtype: Any) -> tuple[tuple[int], Any]:
    return (min(a.shape[-2:]),), dtype


def _cholesky(a: jax.Array) -> list[jax.Array]:
    factor, info = _lapack("potrf", [a], _INFO, uplo="L")
    return _nan_unless(info == 0, factor)


def _lu(a: jax.Array) -> list[jax.Array]:
    factors, rows, info = _lapack("getrf", [a], _diagonal(a, _INT32), _INFO)
    order = lax.linalg.lu_pivots_to_permutation(rows - 1, a.shape[-2])
    return [*_nan_unless(info >= 0, factors), rows - 1, order]


def _triangular_solve(
    a: jax.Array, b: jax.Array, *, transpose_a: bool, conjugate_a: bool, **flags: bool
) -> list[jax.Array]:
    return _lapack(
        "trsm",
        [a.conj() if conjugate_a and not transpose_a else a, b],
        overwrites=1,
        side="L" if flags["left_side"] else "R",
        uplo="L" if flags["lower"] else "U",
        trans_x=("C" if conjugate_a else "T") if transpose_a else "N",
        diag="U" if flags["unit_diagonal"] else "N",
    )


def _eigh(a: jax.Array, *, lower: bool, **_: Any) -> list[jax.Array]:
    values, uplo = _diagonal(a, jnp.finfo(a.dtype).dtype), "L" if lower else "U"
    *results, info = _lapack("syevd", [a], values, _INFO, mode="V", uplo=uplo)
    return _nan_unless(info == 0, *results)


def _svd(a: jax.Array, *, full_matrices: bool, compute_uv: bool, **_: Any) -> list[jax.Array]:
    (m, n), values = a.shape[-2:], _diagonal(a, jnp.finfo(a.dtype).dtype)
    shapes = ((m, m), (n, n)) if full_matrices else ((m, min(m, n)), (min(m, n), n))
    vectors = [(shape, a.dtype) for shape in shapes]
    mode = ("A" if full_matrices else "S") if compute_uv else "N"
    *results, info = _lapack("gesdd", [a], values, *vectors, _INFO, mode=mode)[1:]
    return _nan_unless(info == 0, *results[: 3 if compute_uv else 1])


def _ascending(rows: jax.Array) -> jax.Array:
    return call(SORT, [rows], [(rows.shape[-1:], rows.dtype)], rows.ndim - 1, {0: 0})[0]


def _order(keys: Sequence[jax.Array]) -> jax.Array:
    """The stable order along the last axis: by each word in turn, with its position below it."""
    order = None
    for word in reversed(as_words(keys)):
        word = word if order is None else take_along(word, order, -1)
        with jax.enable_x64(True):
            positions = lax.broadcasted_iota(np.int64, word.shape, word.ndim - 1)
            found = _ascending(word.astype(np.int64) << 32 | positions).astype(np.int32)
        order = found if order is None else take_along(order, found, -1)
    assert order is not None
    return order


def _sort(*arrays: jax.Array, dimension: int, num_keys: int, **_: Any) -> list[jax.Array]:
    moved = [jnp.moveaxis(x, dimension, -1) for x in arrays]
    if len(moved) == 1 and moved[0].dtype in (np.int32, np.int64):
        return [jnp.moveaxis(_ascending(moved[0]), -1, dimension)]
    order = _order(keys_of("sort", moved[:num_keys], "cpu"))
    return [jnp.moveaxis(take_along(x, order, -1), -1, dimension) for x in moved]


def _top_k(x: jax.Array, *, k: int, axis: int, **_: Any) -> list[jax.Array]:
    positions = lax.broadcasted_iota(np.int32, x.shape, axis)
    order = lax.sort((*keys_of("top_k", [x], "cpu"), positions), axis)[1]
    first = lax.slice_in_dim(order, 0, k, axis=axis)
    return [take_along(x, first, axis), first]


FUNCTIONS: dict[str, Callable[..., list[jax.Array]]] = {
    "cholesky": _cholesky,
    "eigh": _eigh,
    "geqrf": lambda a: _lapack("geqrf", [a], _diagonal(a, a.dtype)),
    "householder_product": lambda a, taus: _lapack("orgqr", [a, taus]),
    "lu": _lu,
    "ormqr": lambda *operands, **flags: _lapack("ormqr", operands, overwrites=2, **flags),
    "sort": _sort,
    "svd": _svd,
    "top_k": _top_k,
    "triangular_solve": _triangular_solve,
}


def applies_to(eqn: Eqn) -> bool:
    """Whether it has a function here, and asks for nothing but the default algorithm."""
    if not all(map(size_of, eqn.invars)):
        return False
    if (name := eqn.primitive.name) in ORDERING:
        compared = eqn.invars[: eqn.params.get("num_keys", 1)]
        return all(has_keys(name, aval_of(x).dtype) and size_of(x) < 2**31 for x in compared)
    if name not in FUNCTIONS or aval_of(eqn.invars[0]).dtype not in _DTYPES:
        return False
    algorithm = getattr(eqn.params.get("algorithm"), "name", "DEFAULT")
    return algorithm == "DEFAULT" and eqn.params.get("subset_by_index") is None
