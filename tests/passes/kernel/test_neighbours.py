"""Random scans with the equations around them that a CPU kernel takes over, on integers."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from backends import CPU, forced, on_the_host
from helpers import assert_same
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import cliffless
from cliffless.api.explain import observed
from cliffless.codegen import region

pytestmark = on_the_host

# Each takes an array that has twice the wanted last axis.
MAKERS = [
    lambda x, n: x[..., :n],
    lambda x, n: x[..., n:] * 3,
    lambda x, n: x[..., ::2] + x[..., 1::2],
    lambda x, n: x[::-1, ..., 1 : n + 1] - 1,
    lambda x, n: jnp.broadcast_to(x[..., :1], (*x.shape[:-1], n)),
    lambda x, n: (x[..., :n] + 2).reshape(-1).reshape(*x.shape[:-1], n),
    lambda x, n: jnp.cumsum(x[..., :n], -1),
    lambda x, n: jnp.full((*x.shape[:-1], n), x.ravel()[0]),
]
STEPS = [
    lambda h, s, x, w, t: h * 3 + x,
    lambda h, s, x, w, t: h + x[::-1] * w,
    lambda h, s, x, w, t: h - (x * s)[:, ::-1] + x,
    lambda h, s, x, w, t: h ^ x[:1] ^ w[::-1] ^ s,
    lambda h, s, x, w, t: h + (w * s)[0] * t,
    lambda h, s, x, w, t: h + lax.dynamic_index_in_dim(w, t % len(w), 0),
    lambda h, s, x, w, t: h + lax.dynamic_index_in_dim(x + s, 0, 1),
    lambda h, s, x, w, t: h + x.sum(0) + h.max(1, keepdims=True),
    lambda h, s, x, w, t: h[::-1] + w,
    lambda h, s, x, w, t: h.at[t % len(h)].add(x[0]),
    lambda h, s, x, w, t: x * x + w,
]
USES = [
    lambda y: y,
    lambda y: None,
    lambda y: y.swapaxes(0, -2) if y.ndim > 1 else y,
    lambda y: (y, y + 1),
    lambda y: list(y) if y.ndim else y,
]


@given(
    st.sampled_from([(2, 3), (5, 40), (3, 130), (70, 5), (1, 300)]),
    st.lists(st.sampled_from(MAKERS), min_size=3, max_size=3),
    st.lists(st.sampled_from(STEPS), min_size=1, max_size=3),
    st.lists(st.sampled_from(USES), min_size=5, max_size=5),
    st.sets(st.sampled_from(["reverse", "list", "old", "row", "same"])),
    st.sampled_from(CPU or [None]),
)
def test_random_neighbours(shape, makers, steps, uses, options, backend):
    def fn(start, weight, rows):
        start, weight, rows = (
            make(x, shape[1]) for make, x in zip(makers, (start, weight, rows), strict=True)
        )
        weight = start if "same" in options else weight

        def step(state, row):
            old, count, other = state
            new, (x, t) = old, row
            for each in steps:
                new = each(new, count, x, weight, t)
            kept = x if "row" in options else old if "old" in options else new
            return (new, count * 3 + t, other * 5 + count), (kept, count)

        rows = jnp.stack([row * 2 for row in rows]) if "list" in options else rows
        first, sequences = (start, 1, jnp.arange(7)), (rows, jnp.arange(len(rows)))
        results = jax.tree.leaves(lax.scan(step, first, sequences, reverse="reverse" in options))
        return results[0], [use(result) for use, result in zip(uses, results, strict=True)]

    rng, wide = np.random.default_rng(0), (shape[0], 2 * shape[1])
    args = [rng.integers(-99, 99, each, np.int32) for each in (wide, wide, (11, *wide))]
    jitted, reports = observed(cliffless.jit(fn, strict=True))
    with forced(backend), mock.patch.object(region, "_SMALLEST_REUSED_BYTES", 0):
        assert_same(jitted(*args), jax.jit(fn)(*args))
    assert any(finding.applied and finding.kind == "kernel" for finding in reports[0].findings)
