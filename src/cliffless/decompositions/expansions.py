"""Which library calls have a form in plain operations, and that form as a jaxpr."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Eqn, Jaxpr, aval_of
from cliffless.decompositions import linalg, threefry
from cliffless.jaxpr.arrays import rearranged
from cliffless.jaxpr.atoms import is_threefry_key, shape_of, size_of
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.primitives import has_plain_precision

LARGEST_SIDE = 12  # the number of operations grows with its square


def product(x: Any, y: Any, *, dimension_numbers: Any, **params: Any) -> list[jax.Array]:
    """One term for each step along the summed axes."""
    dtype = params["preferred_element_type"] or x.dtype
    factors, position = [], len(dimension_numbers[1][0])
    summed = [x.shape[axis] for axis in dimension_numbers[0][0]]
    shape = (*summed, *jax.eval_shape(lambda: lax.dot_general(x, y, dimension_numbers)).shape)
    for factor, contracted, batch in zip((x, y), *dimension_numbers, strict=True):
        free = [axis for axis in range(factor.ndim) if axis not in (*contracted, *batch)]
        targets = {axis: i for i, axis in enumerate((*contracted, *batch))}
        targets |= {axis: len(summed) + position + i for i, axis in enumerate(free)}
        position += len(free)
        factors.append(
            rearranged(factor.astype(dtype), [t for _, t in sorted(targets.items())], shape)
        )
    terms = lax.mul(*factors).reshape(-1, *shape[len(summed) :])
    return [functools.reduce(lax.add, terms)]


LINEAR_ALGEBRA: dict[str, Callable[..., list[jax.Array]]] = {
    "lu": linalg.lu,
    "lu_pivots_to_permutation": linalg.permutation,
    "cholesky": linalg.cholesky,
    "triangular_solve": linalg.triangular_solve,
}
RANDOM: dict[str, Callable[..., list[jax.Array]]] = {
    "random_seed": threefry.seed,
    "random_split": threefry.split,
    "random_fold_in": threefry.fold_in,
    "random_bits": threefry.bits,
    "threefry2x32": threefry.hashed,
    "iota_2x32_shape": threefry.counters,
}
_FUNCTIONS = {**LINEAR_ALGEBRA, **RANDOM, "dot_general": product}


def side_of(eqn: Eqn) -> int:
    """The side of the matrix in an operation of `LINEAR_ALGEBRA`."""
    return eqn.params.get("permutation_size") or max(shape_of(eqn.invars[0])[-2:])


def check_expands(eqn: Eqn) -> None:
    name, atoms = eqn.primitive.name, (*eqn.invars, *eqn.outvars)
    dtypes = [aval_of(atom).dtype for atom in atoms]
    if not all(0 < size_of(atom) < 2**31 for atom in atoms):
        raise Declined("array_size", f"`{name}` has an array that is empty or huge")
    if name in RANDOM:
        keys = [dtype for dtype in dtypes if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)]
        if not all(map(is_threefry_key, keys)) or eqn.params.get("num_streams", 1) != 1:
            raise Declined("parameter", f"`{name}` is not one stream of the threefry generator")
    elif any(dtype.itemsize < 4 for dtype in dtypes):
        raise Declined("dtype", f"`{name}` has a narrow type, which rounds otherwise")
    elif name in LINEAR_ALGEBRA and side_of(eqn) > LARGEST_SIDE:
        raise Declined("array_size", f"`{name}` has a matrix with a side over {LARGEST_SIDE}")
    elif name == "dot_general" and not has_plain_precision(eqn):
        raise Declined("parameter", "a product names its algorithm")


def expansion(eqn: Eqn) -> Jaxpr:
    """The equation in simpler ones, which may need expanding too. Raises `Declined`."""
    check_expands(eqn)
    return jaxprs.restate(eqn, _FUNCTIONS[eqn.primitive.name])
