"""Tiny library calls in the loops that stay with XLA. `kernel/test_linalg.py` has the values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, check, normal, rewrite
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

import cliffless
from benchmarks.programs import general
from cliffless.counting.model.control import holds


def mapped(step, *rows, **options):
    return check(lambda *xs: lax.map(lambda x: step(*x), xs), *rows, disable=["kernel"], **options)


def test_a_kalman_filter_makes_no_calls():
    outcome = check(general.kalman, *general.kalman_args(30), disable=["kernel"])
    assert outcome.applied("small_ops")
    assert not any(call in outcome.lowered.as_text() for call in ("dot_general", "custom_call"))


def test_under_grad_and_vmap():
    observations, *matrices = general.kalman_args(12)
    gradient = jax.grad(lambda *args: general.kalman(*args).mean(), 1)
    outcome = check(
        jax.vmap(gradient, (0, None, None)),
        np.stack([observations] * 2),
        *matrices,
        disable=["kernel"],
    )
    assert outcome.applied("small_ops")


@pytest.mark.parametrize("partitionable", [True, False])
@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_random_bits_are_the_same(make, partitionable, x64):
    def step(key):
        other = jax.random.fold_in(jax.random.split(key, 3)[2], 7)
        return other, [jax.random.bits(other, (3,), t) for t in (np.uint8, np.uint64)]

    with jax.threefry_partitionable(partitionable):
        outcome = mapped(step, jax.random.split(make(1), 4), exact=True)
    assert outcome.lowered.as_text().count("stablehlo.while") == 1


def test_exported_code_gets_it():
    args = general.kalman_args(30)
    exported = jax.export.export(cliffless.jit(general.kalman))(*args)
    assert "custom_call" not in exported.mlir_module()
    assert_same(exported.call(*args), general.kalman(*args))


def test_leaves_large_calls_and_those_outside_loops():
    assert not mapped(lambda a: jnp.linalg.inv(a @ a.T + jnp.eye(12)), normal(3, 12, 12)).findings
    assert not mapped(lambda key: jax.random.bits(key, (999,)), jax.random.key(0)[None]).findings
    assert not check(lambda a: a @ a, normal(2, 2)).findings


def test_leaves_a_tpu_alone_and_a_gpus_products():
    traced = jax.make_jaxpr(general.kalman)(*general.kalman_args(30))
    assert rewrite(traced, "tpu") is traced
    on_gpu = rewrite(traced, "gpu")
    assert holds(on_gpu, {"dot_general"})
    assert not holds(on_gpu, {"lu", "triangular_solve"})


def test_declines_with_a_reason():
    small = normal(3, 2, 2)
    assert "dtype" in mapped(lambda a: a @ a, small.astype(jnp.bfloat16)).causes("small_ops")
    named = mapped(lambda a: jnp.dot(a, a, precision=lax.DotAlgorithmPreset.F32_F32_F32), small)
    assert "parameter" in named.causes("small_ops")
    assert "parameter" in mapped(jax.random.bits, jax.random.key(0, impl="rbg")[None]).causes(
        "small_ops"
    )
    split = NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("x",)), PartitionSpec(None, "x"))
    assert "sharding" in mapped(lambda a: a @ a, jax.device_put(small, split)).causes("small_ops")


@given(st.data())
def test_random_products(data):
    sizes = {letter: data.draw(st.integers(1, 2)) for letter in "bcikmn"}
    left, right = (
        "".join(data.draw(st.permutations("bc"[:batch] + "ik"[:summed] + own)))
        for batch, summed in [(data.draw(st.integers(0, 2)), data.draw(st.integers(0, 2)))]
        for own in ("m", "n"[: data.draw(st.integers(0, 1))])
    )
    numbers = [
        [[side.index(x) for x in group if x in side] for side in (left, right)]
        for group in ("ik", "bc")
    ]
    rows = [(9 * normal(3, *map(sizes.get, side))).astype(np.int32) for side in (left, right)]
    assert mapped(lambda x, y: lax.dot_general(x, y, numbers), *rows).applied("small_ops")


@pytest.mark.parametrize(("repeats", "is_expanded"), [(1, True), (300, False)])
def test_random_numbers_in_a_long_body_are_left_to_xla(repeats, is_expanded):
    def step(key, h):
        for _ in range(repeats):
            h = h * 3 + 1
        return jax.random.fold_in(key, h), None

    jitted = cliffless.jit(
        lambda xs: jax.lax.scan(step, jax.random.key(0), xs)[0], disable=("kernel", "reroll")
    )
    assert bool(cliffless.explain(jitted)(jnp.arange(9)).findings) == is_expanded
