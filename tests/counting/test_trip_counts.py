"""Loops whose bounds follow other loops' counters, and those that a kernel holds."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from costed import shaped
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import cliffless
from cliffless.counting.model.reader import read_tree
from cliffless.counting.tally import tally

WIDTH = 8
X = shaped(WIDTH)


def repeated(low, high, x):
    """Each trip has `WIDTH` transcendentals, and no counter has any."""
    return lax.fori_loop(low, high, lambda _, x: jnp.tanh(x), x)


def over(values, inner, **options):
    return lambda x: lax.scan(lambda x, i: (inner(i, x), None), x, values(), **options)[0]


def counting(start, goes_on, step, inner):
    return lambda x: lax.while_loop(
        lambda s: goes_on(s[0]), lambda s: (step(s[0]), inner(s[0], s[1])), (start, x)
    )[1]


def nest(count, inner):
    return lambda x: lax.fori_loop(0, count, inner, x)


def once(_, x):
    return jnp.tanh(x)


NESTS = {
    "triangle": (nest(20, lambda i, x: repeated(0, i, x)), 190),
    "upper triangle": (nest(20, lambda i, x: repeated(i + 1, 20, x)), 190),
    "tetrahedron": (nest(12, lambda i, x: nest(i, lambda j, y: repeated(j, i, y))(x)), 286),
    "band": (nest(30, lambda i, x: repeated(jnp.maximum(i - 4, 0), i // 2 * 2, x)), 95),
    "square law": (nest(9, lambda i, x: repeated(0, i**2 % 7, x)), 15),
    "through a jit": (nest(20, lambda i, x: jax.jit(repeated)(0, i, x)), 190),
    "inside a long loop": (
        nest(10**7, lambda _, x: nest(20, lambda i, y: repeated(0, i, y))(x)),
        190 * 10**7,
    ),
    "around a loop": (nest(9, lambda i, x: nest(7, lambda _, y: repeated(0, i, y))(x)), 36 * 7),
    "rows of a range": (over(lambda: jnp.arange(2, 12), lambda i, x: repeated(0, i, x)), 65),
    "rows of a table": (
        over(
            lambda: np.int32([5, 0, 9, 2, 2, 1, 7, 4]), lambda i, x: repeated(1, i, x), reverse=True
        ),
        23,
    ),
    "doubling": (counting(1, lambda i: i < 100, lambda i: i * 2, once), 7),
    "halving in doubling": (
        counting(
            2,
            lambda k: k <= 64,
            lambda k: k * 2,
            lambda k, x: counting(k // 2, lambda j: j > 0, lambda j: j >> 1, once)(x),
        ),
        21,
    ),
    "time steps": (counting(0.0, lambda t: t < 1, lambda t: t + 1 / 16, once), 16),
}


@pytest.mark.parametrize("name", NESTS)
def test_a_count_that_data_has_no_say_in(name):
    fn, trips = NESTS[name]
    traced = jax.jit(fn).trace(X)
    costs = [
        cliffless.cost(fn)(X),
        cliffless.cost(cliffless.jit(fn))(X),
        cliffless.cost_of(traced.lower().as_text()),
        cliffless.cost_of(traced.lower().compile().as_text()),
    ]
    assert [(cost.transcendentals, cost.unknown) for cost in costs] == [(WIDTH * trips, ())] * 4
    assert tally(read_tree(traced.jaxpr.eqns, "cpu", traced.jaxpr)).work.transcendentals == (
        pytest.approx(WIDTH * trips)
    )


LINES = st.tuples(st.integers(-2, 2), st.integers(-6, 9))


@given(st.integers(-3, 3), st.integers(0, 9), LINES, LINES, st.sampled_from([-3, -1, 1, 2]))
def test_random_bounds_give_pythons_count(first, count, low, high, step):
    def bounds(i):
        return low[0] * i + low[1], high[0] * i + high[1]

    def inner(i, x):
        start, stop = bounds(i)
        goes_on = (lambda j: j < stop) if step > 0 else (lambda j: j > stop)
        return counting(start, goes_on, lambda j: j + step, once)(x)

    traced = jax.jit(counting(first, lambda i: i < first + count, lambda i: i + 1, inner)).trace(X)
    trips = sum(len(range(*bounds(i), step)) for i in range(first, first + count))
    model = tally(read_tree(traced.jaxpr.eqns, "cpu", traced.jaxpr))
    assert round(model.work.transcendentals) == WIDTH * trips
    assert cliffless.cost_of(traced.lower().as_text()).transcendentals == WIDTH * trips


def test_a_bound_that_mixes_a_counter_with_data_is_not_guessed():
    cost = cliffless.cost(nest(20, lambda i, x: repeated(0, i + x[0].astype(int), x)))(X)
    assert [(loop.kind, loop.count) for loop in cost.unknown] == [("loop", 20)]


def test_a_table_that_a_dump_leaves_out_is_not_guessed():
    fn = over(lambda: np.arange(40, dtype=np.int32) % 7, lambda i, x: repeated(0, i, x))
    compiled = jax.jit(fn).lower(X).compile()
    assert cliffless.cost_of(compiled).transcendentals == WIDTH * 115
    assert [loop.count for loop in cliffless.cost_of(compiled.as_text()).unknown] == [40]


def settling(x):
    def refine(y):
        return lax.while_loop(lambda y: y[1] > 1, jnp.tanh, y)

    def search(_, y):
        return lax.while_loop(lambda y: y[0] > 1, lambda y: refine(jnp.exp(y)), y)

    return lax.fori_loop(0, 10, search, x)


def test_each_loop_in_a_kernel_is_listed_once_and_takes_its_own_count():
    inner, outer = (f"{__file__}:{settling.__code__.co_firstlineno + line}" for line in (2, 5))
    cost = cliffless.cost(cliffless.jit(settling))(X)
    assert "cliffless_loop" in cost.by_operation
    assert sorted((loop.source, loop.count) for loop in cost.unknown) == [(inner, 10), (outer, 10)]
    cost = cliffless.cost(cliffless.jit(settling), trip_counts={outer: 3, inner: 5})(X)
    assert (cost.transcendentals, cost.unknown) == (WIDTH * 10 * 3 * (1 + 5), ())


def test_a_kernels_source_lines_stay_out_of_the_module_that_is_cached():
    text = cliffless.jit(settling).lower(X).as_text()
    assert "test_trip_counts" not in text
    assert [each.name for each in cliffless.cost_of(text).unknown] == ["cliffless_loop"]


@pytest.mark.parametrize("jit", [jax.jit, cliffless.jit])
def test_the_cost_of_a_diffrax_solve(jit):
    def solve(start, times):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, _: -y * y[::-1]),
            *(diffrax.Heun(), 0.0, times[-1], 0.01, start),
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-4),
        ).ys

    cost = cliffless.cost(jit(solve))(shaped(2), shaped(500))
    loops = [each.scope for each in cost.unknown if each.kind == "loop"]
    assert len(set(loops)) == len(loops) == len(cost.unknown) - 1 >= 2
    assert all(each.source.startswith(__file__) for each in cost.unknown)
    assert cost.flops_range[0] < cost.flops_range[1]
    assert "range from" not in str(cost)
    for rows in (cost.by_source, cost.by_scope, cost.by_operation):
        assert sum(row.peak_memory for row in rows.values()) <= cost.peak_memory
