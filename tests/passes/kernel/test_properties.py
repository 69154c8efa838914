"""Random loop bodies over integers, where every result is exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import CPU, GPU, RUNS, fires, forced, on_each_backend
from helpers import assert_same
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import cliffless
from cliffless.api.explain import observed

pytestmark = pytest.mark.on_device
_TOO_COSTLY = "code_size", "memory", "large_step"


def fitted(x, like):
    return jnp.resize(x, like.shape)


def first(x):
    return x.ravel()[0]


def window(x, y):
    starts = [first(y) % 7 - 1] * x.ndim
    return starts, [max(1, size - 1) for size in x.shape]


def counted_loop(x, y):
    return lax.fori_loop(0, 3, lambda i, c: c.at[i].add(first(y) * i + c[-1]), jnp.atleast_1d(x))


def open_loop(x, y):
    return lax.while_loop(
        lambda s: s[0] % 4 != 0,
        lambda s: (s[0] + 1, s[1].T.reshape(x.shape) * 3 + s[0]),
        (first(y), x),
    )[1]


def inner_scan(x, y):
    return lax.scan(
        lambda c, row: (c + row.sum(), c * row), first(y), jnp.atleast_1d(x), reverse=True
    )[1]


OPERATIONS = [
    lambda x, y: x + fitted(y, x),
    lambda x, y: x * first(y),
    lambda x, y: jnp.where(first(y) % 2 == 0, x, x ^ 5),
    lambda x, y: jnp.maximum(x, fitted(y, x)) // 3,
    lambda x, _: x.T,
    lambda x, _: jnp.flip(x),
    lambda x, _: x.ravel()[::2],
    lambda x, _: jnp.atleast_1d(x).sum(0),
    lambda x, _: jnp.atleast_1d(x).max(-1, keepdims=True) - x,
    lambda x, _: jnp.atleast_1d(x).argmin(-1),
    lambda x, _: jnp.atleast_1d(x).cumsum(-1),
    lambda x, y: jnp.concatenate([x.ravel()[:9], y.ravel()[:30]]),
    lambda x, _: jnp.pad(jnp.atleast_1d(x), 1)[:20],
    lambda x, y: jnp.atleast_2d(x) @ jnp.resize(y, (jnp.atleast_2d(x).shape[-1], 3)),
    lambda x, y: x.ravel()[:18, None] * y.ravel()[:4],
    lambda x, y: lax.dynamic_slice(x, *window(x, y)),
    lambda x, y: lax.dynamic_update_slice(
        x, jnp.resize(y, tuple(window(x, y)[1])), window(x, y)[0]
    ),
    lambda x, y: jnp.atleast_1d(x).at[y.ravel()[:3] % 9 - 2].get(mode="fill", fill_value=1),
    lambda x, y: jnp.atleast_1d(x).at[y.ravel()[:3] % 9 - 2].add(first(x)),
    lambda x, y: jnp.atleast_1d(x).at[first(y) % 5].set(first(x) + 1),
    lambda x, y: jnp.where(
        first(x) > 0, jnp.atleast_1d(x).at[first(y) % 3].set(2), jnp.atleast_1d(x)
    ),
    lambda x, y: lax.cond(first(y) % 3 == 0, lambda: x, lambda: jnp.flip(x) + 1),
    lambda x, y: lax.cond(
        first(y) > 0, lambda: jnp.atleast_1d(x).at[0].add(1), lambda: jnp.atleast_1d(x)
    ),
    counted_loop,
    open_loop,
    inner_scan,
]
SHAPES = st.sampled_from([(), (2,), (3,), (17,), (3, 4), (5, 18), (300,), (20, 16)])
PICK = st.integers(0, 99)


@given(
    backend=st.sampled_from(CPU + GPU),
    shapes=st.lists(SHAPES, min_size=4, max_size=4),
    operations=st.lists(
        st.tuples(st.integers(0, len(OPERATIONS) - 1), PICK, PICK), min_size=1, max_size=6
    ),
    results=st.tuples(PICK, PICK, PICK),
    length=st.integers(8, 21),
    reverse=st.booleans(),
    lanes=st.sampled_from([0, 0, 2, 19]),
    batched=st.tuples(*[st.sampled_from([0, None])] * 3),
)
def test_random_bodies(backend, shapes, operations, results, length, reverse, lanes, batched):
    def fn(a, b, fixed, rows):
        def step(carries, row):
            values = [fixed, row, *carries]
            for number, x, y in operations:
                values.append(
                    OPERATIONS[number](values[-1 - x % len(values)], values[y % len(values)])
                )
            *chosen, output = (values[-1 - pick % len(values)] for pick in results)
            following = [
                v if v.shape == c.shape else c + fitted(v, c)
                for v, c in zip(chosen, carries, strict=True)
            ]
            return following, (output, values[-1])

        return lax.scan(step, [a, b], rows, reverse=reverse)

    rng, axes = np.random.default_rng(0), (*batched, 0)
    shapes[3] = (length, *shapes[3])
    args = [
        rng.integers(-9, 9, (lanes,) * bool(lanes and axis == 0) + shape, np.int32)
        for shape, axis in zip(shapes, axes, strict=True)
    ]
    program = jax.vmap(fn, axes) if lanes else fn
    jitted, reports = observed(cliffless.jit(program, disable=["reroll", "batched_slice"]))
    with forced(backend):
        lowered = jitted.lower(*args)
    first_finding = reports[0].findings[0]
    assert first_finding.applied or first_finding.cause in _TOO_COSTLY
    if not RUNS:
        return
    result = lowered.compile()(*args)
    try:
        assert_same(result, jax.jit(program)(*args))
    except AssertionError:  # XLA can overwrite an array that it still has to read
        with jax.disable_jit():
            assert_same(result, program(*map(jnp.asarray, args)))


@on_each_backend
def test_an_update_from_an_overlapping_part_of_the_same_array(backend):
    def fn(rows):
        def step(total, row):
            new = lax.dynamic_update_slice(row, jnp.resize(row, (2,)), [first(row) % 7 - 1])
            return total + first(new), new

        return lax.scan(step, 0, rows)[1]

    rows = np.array([[-5, -4, 7]] * 8, np.int32)
    outcome = fires(backend, fn, rows, eager=True)
    if RUNS:
        assert outcome.compiled(rows).tolist() == [[-5, -5, -4]] * 8
