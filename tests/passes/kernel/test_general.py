"""General loops on the CPU as the cost model lays them out: threads, memory and real libraries."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import whatever_xla_takes
from helpers import assert_same, check, normal, run_python
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

import cliffless
from benchmarks import bodies
from benchmarks.programs import general
from cliffless.api.explain import observed
from cliffless.codegen.llvm import scalar


def fires(fn, *args, **options):
    outcome = check(fn, *args, **options)
    assert outcome.applied("kernel"), outcome.reasons("kernel")
    return outcome


def test_a_batch_of_loops_uses_the_thread_pool_from_many_threads():
    fn, args = bodies.gru(12, 67, steps=150)
    outcome = fires(fn, *args)
    assert "thread pool" in outcome.applied("kernel")[0].detail
    expected = np.asarray(outcome.compiled(*args))
    with ThreadPoolExecutor(8) as pool:
        for result in pool.map(lambda _: np.asarray(outcome.compiled(*args)), range(48)):
            np.testing.assert_array_equal(result, expected)


def test_many_small_lanes_with_a_remainder():
    fires(jnp.searchsorted, np.sort(normal(999)), normal(2003))


def test_large_scratch_arrays_are_not_on_the_stack():
    script = """
import threading, jax, numpy as np, cliffless
cliffless.perf.machine.cores = lambda: 1  # then the kernel wins at any width
def fn(x):
    step = lambda _, x: x / 2 + (pairs := jax.numpy.cos(x[:, None] * x)).mean(0) * pairs.max(1)
    return jax.lax.fori_loop(0, 9, step, x)
args = (np.ones(400, np.float32),)
compiled = cliffless.jit(fn).lower(*args).compile()
assert "cliffless" in compiled.as_text() and compiled.memory_analysis().temp_size_in_bytes > 2**19
threading.stack_size(2**18)
thread = threading.Thread(target=lambda: print(np.isfinite(compiled(*args)[0]).all()))
thread.start()
"""
    assert run_python("-c", script, JAX_CPU_ENABLE_ASYNC_DISPATCH="0").stdout.strip() == "True"


def test_the_gradient_of_a_slice_needs_no_second_buffer():
    def loss(x, table, rows):
        def step(total, row):
            return jnp.tanh(total[::-1] + x * table[row]), None

        return lax.scan(step, x, rows)[0].sum()

    table = normal(50_000, 8)
    outcome = fires(jax.grad(loss, 1), normal(8), table, np.arange(0, 50_000, 999, dtype=np.int32))
    assert "stablehlo.while" not in outcome.lowered.as_text()
    assert outcome.temporary_bytes < table.nbytes / 10


@pytest.mark.applies("kernel")
def test_grad_and_vmap_outside_the_jit():
    args = general.kalman_args(20)

    def gradient(jit):
        return jax.grad(lambda *args: jit(general.kalman)(*args).mean(), 1)

    ours, stock = map(gradient, (cliffless.jit, jax.jit))
    batch = np.stack([args[0], -args[0]])
    assert_same(*(jax.vmap(f, (0, None, None))(batch, *args[1:]) for f in (ours, stock)))


def test_arguments_that_are_placed_on_a_mesh_of_one_device():
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("x",))
    fires(general.hmm, *jax.device_put(general.hmm_args(30), NamedSharding(mesh, PartitionSpec())))


@pytest.mark.applies("kernel")
@pytest.mark.parametrize("differentiated", [False, True])
def test_rounding_error_is_within_twice_stock(differentiated, x64):
    fn, args = bodies.gru(48, 0, differentiated)
    args = jax.tree.map(lambda x: x.astype(np.float32), args)
    exact = jax.jit(fn)(*jax.tree.map(lambda x: x.astype(np.float64), args))
    with jax.enable_x64(False), whatever_xla_takes():
        results = [jit(fn)(*args) for jit in (cliffless.jit, jax.jit)]
    ours, stock = (
        np.mean(
            [
                np.abs(np.asarray(a) - b).mean()
                for a, b in zip(jax.tree.leaves(r), jax.tree.leaves(exact), strict=True)
            ]
        )
        for r in results
    )
    assert ours <= 2 * stock


def test_a_while_loop_in_a_kernel_is_counted_as_unknown():
    def fn(x):
        return lax.while_loop(lambda v: v[0, 0] < 9, lambda v: v @ v, x)

    jitted, x = cliffless.jit(fn), normal(8, 8)
    assert cliffless.explain(jitted)(x).findings[0].applied
    (loop,) = cliffless.cost(jitted)(x).unknown
    assert loop.per_iteration.flops == pytest.approx(2 * 8**3, abs=2)
    counted = cliffless.cost(jitted, trip_counts=10)(x)
    assert not counted.unknown
    assert counted.flops == pytest.approx(10 * 2 * 8**3, abs=20)


@pytest.mark.applies("kernel")
@pytest.mark.parametrize("batch", [0, 5])
def test_a_diffrax_solve(batch, x64):
    fn, (start, rates) = bodies.diffrax_solve(2.0, batch)
    jitted, reports = observed(fn)
    np.testing.assert_allclose(jitted(start, rates), jax.jit(fn)(start, rates), rtol=1e-9)
    assert [finding.applied for finding in reports[0].findings if finding.kind == "kernel"].count(
        False
    ) == 0


def test_an_equinox_training_step():
    fn, args = bodies.equinox_step(8, 4, steps=12)
    assert "stablehlo.while" not in fires(fn, *args).lowered.as_text()


@pytest.mark.parametrize(("limit", "is_clamped"), [(50, False), (51, True)])
def test_an_index_that_a_while_loop_keeps_in_range_is_not_clamped(limit, is_clamped, monkeypatch):
    def fn(xs):
        return lax.while_loop(
            lambda s: s[0] < limit, lambda s: (s[0] + 1, s[1] + xs[s[0]]), (0, 0.0)
        )

    used, real = [], scalar.emit
    monkeypatch.setattr(scalar, "emit", lambda op, *rest: used.append(op) or real(op, *rest))
    assert check(fn, normal(50)).applied("kernel")
    assert ("clamp_index" in used) == is_clamped


@pytest.mark.parametrize("index_shape", [(), (1,)])
def test_a_lookup_by_streamed_indices_wraps_and_clamps(index_shape):
    def total(table, indices):
        return lax.scan(lambda h, i: (h / 2 + table[i].sum(),) * 2, 0.0, indices)[1]

    indices = np.int32([0, -1, 6, -7, 7, -8, 2**31 - 1, -(2**31), 3]).reshape(-1, *index_shape)
    assert check(total, normal(7), indices).applied("kernel")
