"""While loops that run until no member of a batch wants to go on, as lanes."""

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import ALONG_LANES, CPU, fires
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import cliffless

X = np.random.default_rng(0).integers(1, 300, 37, np.int32)


def collatz(n):
    return jnp.where(n % 2, 3 * n + 1, n // 2)


def lanes_of(fn, *args, backend=ALONG_LANES):
    (detail,) = {finding.detail for finding in fires(backend, fn, *args).applied("kernel")}
    return int(detail.split(" over ")[1].split()[0]) if " over " in detail else 1


def equinox_loop(n, step=lambda n, _: collatz(n), limit=60, kind="lax"):
    """It counts the steps, and saves the first few values."""

    def body(state):
        n, count, is_young, saved = state
        return step(n, is_young), count + 1, is_young & (n % 3 > 0), saved.at[count].set(n)

    start = n, jnp.int32(0), jnp.array(True), jnp.zeros(20, int)
    return eqxi.while_loop(
        lambda state: state[0] > 1, body, start, max_steps=limit, buffers=lambda s: s[3], kind=kind
    )


@pytest.mark.parametrize("backend", CPU)
@pytest.mark.parametrize("kind", ["lax", "checkpointed"])
def test_equinoxs_loop(kind, backend):
    assert lanes_of(jax.vmap(lambda n: equinox_loop(n, kind=kind)), X, backend=backend) == 37


def test_two_batch_axes():
    assert lanes_of(jax.vmap(jax.vmap(equinox_loop)), X[:36].reshape(4, 9)) == 36


def test_loops_inside_loops():
    def outer(n):
        return equinox_loop(n, lambda n, _: n - 1 - equinox_loop(n, limit=9)[1], limit=25)

    assert lanes_of(jax.vmap(outer), X) == 37
    assert lanes_of(jax.vmap(lambda n: lax.map(equinox_loop, n + jnp.arange(8))), X) == 37


@given(
    starts=st.lists(st.integers(0, 400), min_size=37, max_size=37), limit=st.sampled_from([1, 60])
)
def test_random_members_with_a_step_that_asks_about_all(starts, limit):
    """The answer depends on `any`, so each round has to be exact. Some members never start."""

    def step(n, is_young):
        return jnp.where(eqxi.unvmap_any(is_young), n - 1, collatz(n))

    fn = jax.vmap(lambda n: equinox_loop(n, step, limit))
    assert lanes_of(fn, np.array(starts, np.int32)) == 37


@pytest.mark.parametrize(
    "test", [lambda n: (n > 1).any(), lambda n: ~(~(n > 1)).all()], ids=["any", "not all"]
)
def test_a_loop_written_by_hand(test):
    def fn(n):
        def step(state):
            return [
                jnp.where(state[0] > 1, new, old)
                for new, old in zip((collatz(state[0]), state[1] + 1), state, strict=True)
            ]

        return lax.while_loop(lambda state: test(state[0]), step, [n, 0 * n])

    assert lanes_of(fn, X) == 37


def by_hand(step, results=slice(0, 1)):
    """`step(n, active, count)` gives the next `n` and flags."""

    def fn(n, first, low, other_low):
        def body(state):
            new, active = step(*state, other_low)
            return new, active, state[2] + 1

        def test(state):
            return (state[0] > low).any() & (state[2] < 50)

        return lax.while_loop(test, body, (n, first, 0))[results]

    return fn


def held(n, active, _, low):
    new = collatz(n)
    return jnp.where(active, new, n), active & (new > low)


@pytest.mark.parametrize("low", [1, 20, 1000])
@pytest.mark.parametrize("first", [X > 1, X > 0, X > 150], ids=["alike", "more", "fewer"])
def test_flags_and_limits_that_differ_from_the_tests(first, low):
    assert lanes_of(by_hand(held), X, first, np.int32(low), np.int32(1)) == 37


TIED = {
    "a member goes on changing": lambda n, on, _, low: (collatz(n), on & (collatz(n) > low)),
    "a flag comes back": lambda n, on, i, low: (held(n, on, i, low)[0], (i % 3 == 0) | (n > low)),
    "a flag outlasts the test": lambda n, on, i, low: (held(n, on, i, low)[0], on),
    "members meet": lambda n, on, i, low: held(jnp.where(on, n + n.min() % 2, n), on, i, low),
    "any of what comes back": lambda n, on, i, low: held(
        jnp.where(on & (n % 7 == 0).any(), n + 1, n), on, i, low
    ),
}


@pytest.mark.parametrize("name", TIED)
def test_members_that_depend_on_each_other_stay_one_lane(name):
    assert lanes_of(by_hand(TIED[name]), X, X > 1, np.int32(1), np.int32(1)) == 1


def test_a_shared_count_that_is_used_ties_them():
    assert lanes_of(by_hand(held, slice(None)), X, X > 1, np.int32(1), np.int32(1)) == 1


def test_a_window_that_is_written_elsewhere_ties_them():
    def fn(n, table):
        def step(state):
            n, table = state
            kept = jnp.where(n > 1, n, jax.vmap(lambda row, i: row[i % 5])(table, n))
            return jnp.where(n > 1, collatz(n), n), jax.vmap(
                lambda row, i, x: row.at[i % 4].set(x)
            )(table, n + 1, kept)

        return lax.while_loop(lambda state: (state[0] > 1).any(), step, (n, table))

    assert lanes_of(fn, X, X[:, None] + np.arange(5, dtype=np.int32)) == 1


def test_the_gradient():
    def loss(x):
        return eqxi.while_loop(
            lambda x: x > 1, lambda x: x * 0.7, x, max_steps=16, kind="checkpointed"
        )

    fires(ALONG_LANES, jax.vmap(jax.grad(loss)), X.astype(np.float32))


def test_rounds_are_no_loop_of_their_own_in_the_cost():
    fn = jax.vmap(equinox_loop)
    ours, stock = (cliffless.cost(jit(fn))(X) for jit in (cliffless.jit, jax.jit))
    assert len(ours.unknown) == len(stock.unknown) == 1
