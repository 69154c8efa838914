"""Rejection samplers as a loop for each sample, with stock's random bits, and what they compute.

Each function has its primitive's operands and parameters. Stock runs every sample for as many
rounds as the slowest one needs. Here a sample waits only for those in its vector.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cliffless.compat import samplers
from cliffless.compat.jaxprs import Eqn, aval_of
from cliffless.decompositions.threefry import counters, for_each
from cliffless.jaxpr.atoms import is_threefry_key, size_of

# Lanczos's approximation with g = 7.
_G, _BASE = 7, 0.99999999999980993
_TERMS = (
    *(676.5203681218851, -1259.1392167224028, 771.32342877765313, -176.61502916214059),
    *(12.507343278686905, -0.13857109526572012, 9.9843695780195716e-6, 1.5056327351493116e-7),
)


def _gamma(keys: jax.Array, shapes: jax.Array, *, log_space: bool, **_: Any) -> list[jax.Array]:
    def from_one_key(key: jax.Array, own: jax.Array) -> jax.Array:
        sample = for_each(partial(samplers.one_gamma, log_space=log_space), own.ndim)
        return sample(jax.random.split(key, own.shape), own)

    return [for_each(from_one_key, keys.ndim)(keys, shapes)]


def _gamma_gradient(*operands: jax.Array) -> list[jax.Array]:
    shapes, samples = jnp.broadcast_arrays(*operands)
    return [for_each(samplers.one_gamma_gradient, shapes.ndim)(shapes, samples)]


def _poisson(keys: jax.Array, rates: jax.Array, *, dtype: Any, **_: Any) -> list[jax.Array]:
    def from_one_key(key: jax.Array, own: jax.Array) -> jax.Array:
        sample = for_each(partial(samplers.one_poisson, key, dtype=dtype), own.ndim)
        return sample(own, tuple(counters(shape=own.shape)))

    return [for_each(from_one_key, keys.ndim)(keys, rates)]


def _digamma(narrow: jax.Array) -> list[jax.Array]:
    """Of float32, which gamma's gradient needs. In float64 it is accurate near the root too."""
    with jax.enable_x64(True):
        x = narrow.astype(np.float64)
        z = jnp.where(x < 0.5, -x, x - 1)
        inverses = [1 / (z + i) for i in range(1, len(_TERMS) + 1)]
        terms = [term * inverse for term, inverse in zip(_TERMS, inverses, strict=True)]
        slope = sum(term * inverse for term, inverse in zip(terms, inverses, strict=True))
        plain = jnp.log(z + (_G + 0.5)) - slope / sum(terms, _BASE) - _G / (z + (_G + 0.5))
        angle = math.pi * (x - jnp.round(x))
        value = jnp.where(x < 0.5, plain - math.pi * jnp.cos(angle) / jnp.sin(angle), plain)
        return [jnp.where((x <= 0) & (x == jnp.floor(x)), math.nan, value).astype(narrow.dtype)]


FUNCTIONS: dict[str, Callable[..., list[jax.Array]]] = {
    "digamma": _digamma,
    "random_gamma": _gamma,
    "random_gamma_grad": _gamma_gradient,
    "random_poisson": _poisson,
}
SAMPLERS = frozenset(name for name in FUNCTIONS if name.startswith("random"))


def applies_to(eqn: Eqn) -> bool:
    """Whether it has a function here, for its types and its generator."""
    name = eqn.primitive.name
    if name not in FUNCTIONS or aval_of(eqn.invars[-1]).dtype not in (np.float32, np.float64):
        return False
    if not 0 < size_of(eqn.outvars[0]) < 2**31:
        return False
    if name not in ("random_gamma", "random_poisson"):
        return aval_of(eqn.invars[-1]).dtype == np.float32
    with eqn.ctx.manager:  # otherwise a sample's bits depend on more than its own position
        return (
            is_threefry_key(aval_of(eqn.invars[0]).dtype) and jax.config.jax_threefry_partitionable
        )
