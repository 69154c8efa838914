"""Scans over independent lanes as CPU kernels."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import whatever_xla_takes
from helpers import assert_same, check, indrnn_args, indrnn_scan, normal
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import cliffless
from cliffless.codegen.ir import BFLOAT16

X, W = indrnn_args()


@pytest.fixture(autouse=True, scope="module")
def _always_a_kernel():
    with whatever_xla_takes():
        yield


def fires(fn, *args, **options):
    outcome = check(fn, *args, **options)
    assert outcome.applied("kernel"), outcome.reasons("kernel")
    assert "stablehlo.while" not in outcome.lowered.as_text()
    return outcome


@pytest.mark.parametrize(
    "lanes", [(1,), (3,), (8,), (33,), (1000,), (7, 3), (5, 37), (2, 1, 130), (3, 5, 2, 4)], ids=str
)
def test_lane_shapes(lanes):
    fires(indrnn_scan, *indrnn_args(19, lanes))


@pytest.mark.parametrize("dtype", [np.float64, BFLOAT16], ids=str)
def test_float_types(dtype, x64):
    fires(indrnn_scan, *(array.astype(dtype) for array in indrnn_args(19, (5, 37))))


@pytest.mark.parametrize("options", [{"reverse": True}, {"unroll": 4}, {"unroll": True}], ids=str)
def test_scan_options(options):
    fires(lambda x, w: indrnn_scan(x, w, **options), X, W, disable=["reroll"])


@pytest.mark.applies("kernel")
@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16], ids=str)
def test_rounding_error_is_within_twice_stock(dtype, x64):
    x, w = (array.astype(dtype) for array in indrnn_args(500, (4, 64)))
    exact = np.asarray(jax.jit(indrnn_scan)(x.astype(np.float64), w.astype(np.float64)))
    ours, stock = (
        np.abs(np.asarray(jit(indrnn_scan)(x, w), np.float64) - exact)
        for jit in (cliffless.jit, jax.jit)
    )
    assert ours.max() <= 2 * stock.max()
    assert ours.mean() <= 2 * stock.mean()


def test_steps_are_not_reassociated():
    def compensated_sum(xs):
        def step(state, x):
            total, lost = state
            new = total + (x - lost)
            return (new, (new - total) - (x - lost)), None

        return lax.scan(step, (xs[0], 0 * xs[0]), xs)[0]

    fires(compensated_sum, normal(3000, 9) * 1e4, exact=True)


def test_results_of_several_shapes_and_types():
    def fn(x, w):
        def step(state, row):
            count, level, peak, alive = state
            level = level * 0.5 + w * count
            peak = jnp.maximum(peak, row + level)
            alive &= peak < 30
            return (count + 1, level, peak, alive), (count, level > 0, peak.astype(jnp.int8), w)

        return lax.scan(step, (0, w, x[0], x[0] < 9), x)

    fires(fn, X, W)


def test_broadcasts_transposes_and_slices_of_inputs():
    def fn(x, w):
        def step(h, row):
            gate, value = jnp.split(row, 2, axis=1)
            h = h * jax.nn.sigmoid(gate) + value[::-1, ::-1] + row[:, :1] + row[1, ::2] + w[2]
            return h + jnp.arange(3)[:, None] * jnp.arange(4.0), h.T

        return lax.scan(step, x[0, :, :4], x)

    fires(fn, X, W)


def test_a_carry_read_through_a_transpose_or_an_outer_product():
    def fn(x):
        def step(state, row):
            square, vector = state
            return (jnp.sin(square.T + vector[:, None] * vector), jnp.cos(vector + row)), None

        return lax.scan(step, (x[:8], x[0]), x)[0]

    fires(fn, X[:, 0])


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32, np.int64, np.uint64])
def test_dynamic_reads_are_clamped(dtype, x64):
    limits = np.iinfo(dtype)
    starts = np.array([0, 5, 23, 24, 100, limits.max, limits.min, limits.min // 2 + 1] * 2, dtype)

    def fn(x, starts):
        def step(total, start):
            window = lax.dynamic_slice(x, (start, dtype(9), start), (2, 1, 5))
            return total * 0.5 + window, window

        return lax.scan(step, jnp.zeros((2, 1, 5), x.dtype), starts)

    fires(fn, X, starts, exact=True)


def test_fori_loop_with_fixed_bounds():
    fires(lambda x, w: lax.fori_loop(0, 24, lambda i, h: h * w + x[i] * i - x[i - 3], x[0]), X, W)


def test_a_body_deeper_than_the_recursion_limit():
    def step(h, x):
        for i in range(1200):
            h = h ^ x if bin(i).count("1") % 2 else h + i
        return h, None

    x = (X * 99).astype(np.int32)
    fires(lambda x: lax.scan(step, x[0], x)[0], x, disable=["reroll"])


def test_under_grad():
    gradient = jax.grad(lambda x, w: (indrnn_scan(x, w) ** 2).sum())
    assert len(fires(gradient, X, W).applied("kernel")) >= 1
    outside = jax.grad(lambda x, w: (cliffless.jit(indrnn_scan)(x, w) ** 2).sum(), (0, 1))
    stock = jax.grad(lambda x, w: (indrnn_scan(x, w) ** 2).sum(), (0, 1))
    assert_same(outside(X, W), stock(X, W))


@pytest.mark.parametrize("axis", [0, 1, 3])
def test_under_vmap(axis):
    fires(jax.vmap(indrnn_scan, (axis, 0)), np.stack([X, -X], axis), np.stack([W, -W]))


def test_takes_over_cheap_neighbours_instead_of_storing_them():
    def batch_major(x, w):
        return indrnn_scan(x.swapaxes(0, 1)[1:] * 2, w).swapaxes(0, 1)

    assert fires(batch_major, normal(16, 100, 64), 0.4 * normal(64)).temporary_bytes == 0


def test_reads_what_an_earlier_kernel_transposed():
    def layers(x, w):
        return indrnn_scan(indrnn_scan(x, w).swapaxes(0, 1), w)

    assert len(fires(layers, normal(12, 9, 8), W).applied("kernel")) == 2


def decay(state, xs):
    return lax.scan(lambda h, x: (h * 0.5 + x, None), state, xs)[0]


def test_a_donated_carry_is_updated_in_place():
    state, xs = normal(100_003), normal(20)
    assert fires(decay, state, xs, donate_argnums=0).temporary_bytes == 0
    donated = jnp.array(state)
    cliffless.jit(decay, donate_argnums=0)(donated, xs)
    assert donated.is_deleted()


@pytest.mark.parametrize(
    "fn",
    [
        lambda h, xs: (decay(h, xs), h * 2),
        lambda h, xs: lax.scan(lambda c, x: (c * 0.5 + x * h[::-1], None), h, xs)[0],
        lambda h, xs: lax.scan(lambda c, x: (c.T * 0.5 + x, None), h, xs)[0],
    ],
    ids=["used later", "also an invariant", "read transposed"],
)
def test_a_donated_carry_is_not_overwritten_early(fn):
    fires(fn, normal(300, 300), normal(21), donate_argnums=0)


@pytest.mark.parametrize(
    "step",
    [
        lambda h, row: (h / 2 + row, h / 2 + row),
        lambda h, row: (h / 2 + row, h),
        lambda h, row: (h / 2 + row[::-1], h),
        lambda h, row: (h / 2 + row, (h, row * 2, row.T)),
    ],
    ids=["read first", "written first", "other lane", "several outputs"],
)
def test_a_sequence_is_overwritten_only_after_it_is_read(step):
    fires(lambda x: lax.scan(step, jnp.ones_like(x[0]), jnp.sin(x)), normal(21, 40, 40))


@pytest.mark.parametrize("lanes", [24, 48, 100])
def test_padding_lanes_are_never_stored(lanes):
    def fn(x):
        return lax.scan(lambda h, row: (jnp.log(h + row) + jnp.arange(lanes), h), x[0], x)

    fires(fn, abs(normal(19, 3, lanes)) + 1)


def test_a_running_extreme_of_a_sequence_that_is_overwritten():
    def fn(x):
        return lax.scan(lambda peak, y: (jnp.maximum(peak, y), jnp.ones_like(y)), np.float32(-1), x)

    x = np.full(20_000, -2, np.float32)
    for special in (np.nan, -0.0):
        x[[5, 9]] = special, 0
        fires(fn, x, exact=True, donate_argnums=0)


def test_large_outputs():
    fires(indrnn_scan, *indrnn_args(70, (301, 101)))


def test_large_loops_use_the_thread_pool_from_many_threads():
    x, w = indrnn_args(200, (33, 130))
    outcome = fires(indrnn_scan, x, w)
    assert "thread pool" in outcome.applied("kernel")[0].detail
    expected = np.asarray(outcome.compiled(x, w))
    with ThreadPoolExecutor(8) as pool:
        for result in pool.map(lambda _: np.asarray(outcome.compiled(x, w)), range(64)):
            np.testing.assert_array_equal(result, expected)


def test_every_thread_flushes_denormals_as_stock_does():
    def halve(h):
        return lax.scan(lambda h, _: (h * 0.5, None), h, length=140)[0]

    assert (
        "thread pool" in fires(halve, np.ones(400_000, np.float32), exact=True).findings[0].detail
    )


_BINARY = [
    jnp.add,
    jnp.subtract,
    jnp.multiply,
    jnp.maximum,
    jnp.bitwise_xor,
    lambda a, b: a // (b - 1),
]
_BINARY += [lambda a, b: jnp.where(a > b, a, 3), lambda a, b: a + (b % 2 == 0)]


@st.composite
def scans(draw):
    """Values broadcast along random axes, so that every way of reaching memory occurs."""
    full = draw(st.lists(st.sampled_from([1, 2, 3, 8, 9, 37, 70]), max_size=3))
    shapes = st.tuples(*(st.sampled_from([size, size, 1]) for size in full))
    operations = st.tuples(st.sampled_from(_BINARY), st.integers(0, 99), st.integers(0, 99))
    return (
        [draw(st.lists(shapes, min_size=1, max_size=2)) for _ in range(3)],
        draw(st.lists(operations, min_size=1, max_size=6)),
        draw(st.permutations(range(len(full)))),
        draw(st.integers(8, 40)),
        draw(st.booleans()),
        draw(st.sampled_from([np.int8, np.uint16, np.int32])),
    )


@given(scans())
def test_random_scans(case):
    (invariant_shapes, carry_shapes, row_shapes), operations, order, length, reverse, dtype = case
    rng = np.random.default_rng(0)

    def fn(invariants, carries, sequences):
        def step(carries, rows):
            values = [*invariants, *carries, *rows]
            for operation, first, second in operations:
                values.append(operation(values[first % len(values)], values[second % len(values)]))
            fitting = [
                next(v for v in values[::-1] if np.broadcast_shapes(v.shape, c.shape) == c.shape)
                for c in carries
            ]
            following = [c * 3 + v for c, v in zip(carries, fitting, strict=True)]
            return following, (values[-1].transpose(order), values[-2])

        return lax.scan(step, carries, sequences, reverse=reverse)

    def draw(shapes, *leading):
        return [rng.integers(-99, 99, (*leading, *shape)).astype(dtype) for shape in shapes]

    outcome = check(fn, draw(invariant_shapes), draw(carry_shapes), draw(row_shapes, length))
    assert outcome.applied("kernel"), outcome.reasons("kernel")
