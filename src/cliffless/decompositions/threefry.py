"""JAX's default random generator without its loop over rounds. The bits are the same."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry_prng_impl as generator

# From Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROTATIONS, _PARITY = (13, 15, 26, 6, 17, 29, 16, 24), 0x1BD11BDA
_ROUNDS = 20


@jax.jit
def _rounds(first: Any, second: Any, x: Any, y: Any) -> list[jax.Array]:
    keys = first, second, first ^ second ^ np.uint32(_PARITY)
    x, y = lax.add(x, first), lax.add(y, second)
    for number in range(_ROUNDS):
        turn = np.uint32(_ROTATIONS[number % 8])
        x = lax.add(x, y)
        turned = lax.bitwise_or(lax.shift_left(y, turn), lax.shift_right_logical(y, 32 - turn))
        y = lax.bitwise_xor(turned, x)
        if number % 4 == 3:
            group = number // 4 + 1
            x = lax.add(x, keys[group % 3])
            y = lax.add(y, lax.add(keys[(group + 1) % 3], np.uint32(group)))
    return [x, y]


def hashed(*words: jax.Array) -> list[jax.Array]:
    return _rounds(*jnp.broadcast_arrays(*words))


def counters(*, shape: tuple[int, ...], **_: Any) -> list[jax.Array]:
    """The high and low words of each entry's position."""
    steps = (np.uint32(math.prod(shape[axis + 1 :])) for axis in range(len(shape)))
    terms = (lax.broadcasted_iota(np.uint32, shape, i) * step for i, step in enumerate(steps))
    zeros = lax.full(shape, 0, np.uint32)
    return [zeros, functools.reduce(lax.add, terms, zeros)]


def for_each(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """The function, mapped over so many leading axes."""
    return functools.reduce(lambda inner, _: jax.vmap(inner), range(rank), function)


def _as_keys(words: jax.Array) -> list[jax.Array]:
    return [jax.random.wrap_key_data(words, impl=generator.name)]


def seed(seeds: jax.Array, **_: Any) -> list[jax.Array]:
    return _as_keys(for_each(generator.seed, seeds.ndim)(seeds))


def split(keys: jax.Array, *, shape: tuple[int, ...], **_: Any) -> list[jax.Array]:
    each = for_each(lambda key: generator.split(key, shape), keys.ndim)
    return _as_keys(each(jax.random.key_data(keys)))


def fold_in(keys: jax.Array, data: jax.Array) -> list[jax.Array]:
    shape = jnp.broadcast_shapes(keys.shape, data.shape)
    words = jnp.broadcast_to(jax.random.key_data(keys), (*shape, 2))
    return _as_keys(for_each(generator.fold_in, len(shape))(words, jnp.broadcast_to(data, shape)))


def bits(keys: jax.Array, *, bit_width: int, shape: tuple[int, ...], **_: Any) -> list[jax.Array]:
    each = for_each(lambda key: generator.random_bits(key, bit_width, shape), keys.ndim)
    return [each(jax.random.key_data(keys))]
