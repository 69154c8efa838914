"""Loops in loops, branches, `while`, and carries that are updated in place, in each layout."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import RUNS, fires, on_each_backend
from helpers import normal
from jax import lax

from benchmarks import bodies
from benchmarks.programs import general

pytestmark = [on_each_backend, pytest.mark.on_device]


def numbers(*shape):
    return np.random.default_rng(shape).integers(-9, 9, shape, np.int32)


def collatz(n):
    def step(state):
        return lax.cond(state[0] % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, state[0]), state[
            1
        ] + 1

    return lax.while_loop(lambda state: state[0] > 1, step, (n, 0))


@pytest.mark.parametrize("start", [27, 1])
def test_while_with_a_branch(backend, start):
    fires(backend, collatz, np.int32(start))


def walk(first, limit, gain=1):
    def fn(xs):
        def goes_on(state):
            return (state[0] < limit) & (xs[state[0]] < 99)

        def step(state):
            return state[0] + gain, 3 * state[1] + xs[state[0]] + lax.dynamic_slice(
                xs, state[:1], (4,)
            )

        return lax.while_loop(goes_on, step, (first, xs[:4]))

    return fn


@pytest.mark.parametrize("counter", [(0, 17), (0, 20), (2, 25), (-30, 20), (0, 20, 3)], ids=str)
def test_a_tested_counter_is_clamped_wherever_it_can_leave_the_array(backend, counter):
    fires(backend, walk(*counter), numbers(20))


@pytest.mark.parametrize("shape", [(37,), (3, 5)], ids=str)
def test_lanes_of_a_while_stop_at_their_own_times(backend, shape):
    fn = jax.vmap(collatz) if len(shape) == 1 else jax.vmap(jax.vmap(collatz))
    fires(backend, fn, np.arange(np.prod(shape), dtype=np.int32).reshape(shape))


def test_a_switch_updates_a_carry_in_place(backend):
    def step(table, i):
        branches = [
            lambda t: t.at[i].add(t[i + 1]),
            lambda t: t,
            lambda t: t[::-1],
            lambda t: t.at[:3].set(t[1:4]),
        ]
        return lax.switch(i, branches, table), table[0]

    fires(backend, lambda t, i: lax.scan(step, t, i), numbers(300), numbers(30) // 2)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [8, 37, 64])
def test_nested_loops(backend, reverse, steps):
    def fn(x):
        def outer(state, row):
            total, sums = lax.scan(lambda c, y: (c * 3 + y, c), state[0], row, reverse=not reverse)
            count = lax.while_loop(lambda n: n * n < abs(total) % 50, lambda n: n + 1, 0)
            return state[::-1] + sums[:2] + count, sums

        return lax.scan(outer, x[0, :2], x, reverse=reverse)

    fires(backend, jax.vmap(fn), numbers(2, steps, 5))


@pytest.mark.parametrize("size", [3, 40, 300])
@pytest.mark.parametrize(
    "step",
    [
        lambda a, b, i: (b, a),
        lambda a, b, i: (a[::-1] + b, a),
        lambda a, b, i: (a.at[i].set(b[i]), b.at[i].set(a[i] + 1)),
        lambda a, b, i: (a.at[i].add(1), a - b[::-1]),
        lambda a, b, i: (a.at[1:].set(a[:-1]), b.at[i].add(a.sum())),
        lambda a, b, i: (
            jnp.where(i > 0, a.at[i].set(0), a),
            b + jnp.zeros_like(b).at[i].set(a[i]),
        ),
        lambda a, b, i: (new := a.at[i].add(b[0]), new),
    ],
    ids=["swap", "reversed", "exchange", "old is used", "shift", "masked", "one array twice"],
)
def test_carries_are_read_before_they_are_overwritten(backend, step, size):
    def fn(a, b, positions):
        return lax.scan(lambda state, i: (step(*state, i), state[0][i]), (a, b), positions)

    fires(backend, fn, *numbers(2, size), numbers(12))


def test_a_donated_carry_is_not_copied(backend):
    def fn(table, positions):
        return lax.scan(lambda t, i: (t.at[i].add(t[i - 1]), None), table, positions)[0]

    outcome = fires(backend, fn, numbers(40_000), numbers(12), donate_argnums=0)
    assert "output_operand_alias" in outcome.lowered.as_text()
    if RUNS:
        assert outcome.temporary_bytes < 9999


@pytest.mark.parametrize(
    "position",
    [
        lambda i: i,
        lambda i: 19 - i,
        lambda i: 2 * i - 3,
        lambda i: i - 25,
        lambda i: i.astype(np.int8) * 14,
    ],
    ids=["forward", "backward", "out of range", "negative", "overflowing"],
)
def test_addresses_that_follow_the_counter(backend, position):
    def step(i, state):
        return state[0][::-1] + state[1][position(i)], state[1].at[position(i), 0].add(1)

    def fn(x):
        counted = lax.fori_loop(0, 20, step, (x[0], x))
        ramp = lax.scan(
            lambda h, i: (h[::-1] + x[position(i)], i), x[0], jnp.arange(18, -1, -2), reverse=True
        )
        return counted, ramp

    fires(backend, fn, numbers(20, 3))


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (general.kalman, general.kalman_args(21)),
        (general.hmm, general.hmm_args(50)),
        (lambda *args: general.metropolis(*args, steps=20), general.metropolis_args()),
        (jax.grad(general.row_shift_loss), (normal(10), numbers(10) % 2, numbers(10))),
        (jnp.searchsorted, (np.sort(normal(999)), normal(50))),
        bodies.gru(20, 3, steps=11),
        bodies.gru(8, 0, grad=True, steps=11),
        bodies.gru(12, 5, grad=True, steps=11),
        bodies.escape_times(20),
    ],
    ids=[
        "kalman",
        "hmm",
        "metropolis",
        "row shift",
        "search",
        "gru",
        "gru grad",
        "batched gru grad",
        "escape",
    ],
)
def test_whole_programs(backend, fn, args):
    fires(backend, fn, *args)


def test_an_adaptive_solver(backend, x64):
    fires(backend, lambda *args: general.adaptive_ode(*args)[:2], *general.ode_args(0.05))


def test_interpolating_in_an_image(backend):
    def advect(image, points):
        def step(points, _):
            speed = jax.scipy.ndimage.map_coordinates(image, list(points), order=1, mode="nearest")
            return points + 0.1 * speed, speed

        return lax.scan(step, points, length=10)

    fires(backend, advect, normal(9, 9), 4 + normal(2, 20))
