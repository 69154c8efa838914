import re

import jax
import jax.numpy as jnp
import pytest
from costed import BLOCKED, assert_counts, blocked_product, matrices, shaped
from jax import lax
from jax.experimental import pallas as pl

import cliffless

PRODUCT = 2 * 64**3


def converge(a):
    with jax.named_scope("solver"):
        return lax.while_loop(lambda a: a[0, 0] > 1, lambda a: a @ a, a)


def counter(start, goes_on, step):
    return lambda a: lax.while_loop(
        lambda s: goes_on(s[0]), lambda s: (step(s[0]), s[1] @ a), (start, a)
    )


@pytest.mark.parametrize(
    ("fn", "trips"),
    [
        (lambda a: lax.scan(lambda x, _: (x @ a, None), a, length=23, unroll=4)[0], 23),
        (
            lambda a: lax.fori_loop(
                0, 5, lambda _, x: lax.fori_loop(2, 9, lambda _, y: y @ a, x), a
            ),
            35,
        ),
        (counter(3, lambda i: i <= 20, lambda i: i + 4), 5),
        (counter(9, lambda i: i > -2, lambda i: i - 2), 6),
        (counter(0, lambda i: lax.gt(7, i), lambda i: 1 + i), 7),
        (counter(2, lambda i: i != 14, lambda i: i + 3), 4),
    ],
)
def test_loops_multiply_with_or_without_the_compilers_note(fn, trips):
    assert_counts(cliffless.cost(fn)(*matrices(64)), trips * PRODUCT, 1e-3)
    lowered = jax.jit(fn).lower(*matrices(64))
    assert_counts(cliffless.cost_of(lowered.as_text()), trips * PRODUCT, 1e-3)
    unnoted = re.sub("known_trip_count", "gone", lowered.compile().as_text())
    assert_counts(cliffless.cost_of(unnoted), trips * PRODUCT, 1e-3)


@pytest.mark.parametrize(
    "fn",
    [
        counter(1, lambda i: i > 0, lambda i: i % 5 + 1),
        counter(0, lambda i: i != 7, lambda i: i + 2),
        lambda a: lax.fori_loop(0, a[0, 0].astype(int), lambda _, x: x @ a, a),
    ],
)
def test_a_loop_without_an_end_or_a_fixed_bound_is_not_guessed(fn):
    (loop,) = cliffless.cost_of(jax.jit(fn).lower(*matrices(64)).as_text()).unknown
    assert loop.per_iteration.flops == pytest.approx(PRODUCT, abs=20)


def test_one_function_called_with_two_bounds():
    repeat = jax.jit(lambda a, n: lax.fori_loop(0, n, lambda _, x: x @ a, a))
    module = jax.jit(lambda a: repeat(repeat(a, 3), 8)).lower(*matrices(64)).as_text()
    assert_counts(cliffless.cost_of(module), 11 * PRODUCT, 1e-3)


def test_a_loop_that_depends_on_data_is_listed_with_one_iteration():
    cost = cliffless.cost(lambda a: lax.fori_loop(0, 3, lambda _, a: converge(a), a))(*matrices(64))
    (loop,) = cost.unknown
    assert (loop.kind, loop.scope, loop.count) == ("loop", "solver", 3)
    assert loop.source == f"{__file__}:{converge.__code__.co_firstlineno + 2}"
    assert loop.per_iteration.flops == PRODUCT + 1
    assert cost.is_lower_bound
    assert re.search(r"FLOPs +at least 1.57 M", str(cost))


def test_the_user_supplies_the_count():
    (loop,) = cliffless.cost(converge)(*matrices(64)).unknown
    line = "test_control_flow.py:" + loop.source.rpartition(":")[2]
    for counts in (50, {"solver": 50}, {line: 50}, {loop.source: 50}, {loop.name: 50}):
        assert_counts(
            cliffless.cost(converge, trip_counts=counts)(*matrices(64)), 50 * PRODUCT, 1e-3
        )
    with pytest.raises(ValueError, match=r"answers to 'solve'.*in solver at"):
        cliffless.cost(converge, trip_counts={"solve": 50})(*matrices(64))


def test_the_innermost_scope_decides_among_nested_loops():
    def fn(a):
        with jax.named_scope("outer"):
            return lax.while_loop(lambda a: a[1, 1] > 0, converge, a)

    cost = cliffless.cost(fn, trip_counts={"solver": 5, "outer": 3})(*matrices(64))
    assert_counts(cost, 15 * PRODUCT, 1e-3)


@pytest.mark.parametrize("counts", [-1, 2.5, "3", True, {"solver": None}])
def test_a_bad_count(counts):
    with pytest.raises(ValueError, match="whole number"):
        cliffless.cost(converge, trip_counts=counts)


def test_branches_give_a_range():
    def step(a, index):
        return lax.switch(
            index, [lambda a: a @ a, lambda a: a @ a @ a @ a, lambda a: a.T @ a @ a], a
        ), None

    cost = cliffless.cost(lambda a, at: lax.scan(step, a, at)[0])(
        *matrices(64), shaped(10, dtype="int32")
    )
    assert cost.flops_range == pytest.approx((10 * PRODUCT, 30 * PRODUCT), rel=1e-3)
    assert_counts(cost, 30 * PRODUCT, 1e-3)
    assert "range from 5.24 M to 15.7 M" in str(cost)


def test_a_cheap_branchs_unknown_call_is_listed():
    def fn(a):
        return lax.cond(a[0, 0] > 0, lambda a: a @ a, lambda a: jax.pure_callback(abs, a, a), a)

    assert [each.kind for each in cliffless.cost(fn)(*matrices(64)).unknown] == ["call"]


def test_only_this_platforms_branch_counts():
    def fn(a):
        return lax.platform_dependent(a, tpu=lambda a: a @ a @ a, default=lambda a: a @ a)

    assert_counts(cliffless.cost(fn)(*matrices(64)), PRODUCT, 0)


def test_a_pallas_kernel_is_its_body_times_its_grid():
    def fn(x, y):
        return blocked_product(x, y, interpret=True)

    assert_counts(cliffless.cost(fn)(*BLOCKED.shapes), BLOCKED.flops, 1e-3)
    batch = shaped(3, 512, 128), BLOCKED.shapes[1]
    assert_counts(cliffless.cost(jax.vmap(fn, (0, None)))(*batch), 3 * BLOCKED.flops, 1e-3)


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit, cliffless.jit])
def test_a_pallas_kernels_own_estimate_is_used(jit):
    estimate = pl.CostEstimate(flops=4000, transcendentals=40, bytes_accessed=8)

    def twice(x, y):
        step = jax.jit(lambda _, x: blocked_product(x, y, interpret=True, cost_estimate=estimate))
        return lax.fori_loop(0, 2, step, x)

    cost = cliffless.cost(jit(twice))(*BLOCKED.shapes)
    assert cost.by_operation["multiply"].flops == 8000
    assert (cost.model_flops, cost.transcendentals) == (pytest.approx(8000, abs=4), 80)
    assert cost.flops == pytest.approx(8000, abs=20)


def test_a_stock_jit_with_a_pallas_kernel_still_reaches_an_inner_cliffless_jit():
    smallest = cliffless.jit(lambda x: jnp.argsort(x.ravel())[:4])
    cost = cliffless.cost(lambda x, y: smallest(blocked_product(x, y, interpret=True)))(
        *BLOCKED.shapes
    )
    assert "cliffless_select" in cost.by_operation


def test_an_executable_costs_what_its_text_does():
    def fn(x, w):
        h = lax.scan(lambda h, row: (jnp.tanh(h @ w + row), None), x[0], x)[0]
        return lax.cond(h[0] > 0, jnp.linalg.cholesky, jnp.sort, h[:, None] * h)

    compiled = jax.jit(fn).lower(jnp.ones((30, 80)), jnp.eye(80)).compile()
    direct, parsed = (cliffless.cost_of(x).to_dict() for x in (compiled, compiled.as_text()))
    for cost in (direct, parsed):  # only the first has the compiler's total to fit its rows to
        for row in (*cost["by_operation"].values(), *cost["by_source"].values()):
            assert row.pop("peak_memory") <= cost["peak_memory"]
    for key in ("flops", "flops_range", "bytes_accessed", "by_operation", "by_source"):
        assert direct[key] == parsed[key]


def test_a_reduction_counts_the_calls_in_its_function():
    def total(x):
        return lax.reduce(x, -jnp.inf, jax.jit(lambda a, b: lax.max(a, b) + lax.exp(b)), (0,))

    assert cliffless.cost(total)(shaped(101)).model_flops == 200


def test_a_program_with_an_ordered_effect():
    cost = cliffless.cost(lambda a: (jax.debug.print("{}", a, ordered=True), a @ a))(*matrices(64))
    assert cost.flops == PRODUCT
