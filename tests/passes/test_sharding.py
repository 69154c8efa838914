"""No rewrite adds communication to a program on several devices."""

import jax
import jax.numpy as jnp
import pytest
from helpers import assert_same, check, collectives, indrnn, indrnn_args, indrnn_scan, normal
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import cliffless

X, W = indrnn_args(24, (8, 16))
BATCH = P(None, "data")


def mesh_of(kind):
    return jax.make_mesh((4,), ("data",), axis_types=(kind,))


def elaborate(x, w):
    """Slices an intermediate at an offset, with varying constants and a value from the middle."""
    x = jnp.tanh(x @ jnp.outer(w, w)).swapaxes(0, 1)
    h, states = jnp.zeros_like(x[:, 0]), []
    for t in range(1, x.shape[1]):
        before = x[:, t] + w * h / t
        states.append(h := jnp.tanh(before))
        if t == 9:
            kept = before
    return jnp.stack([kept, *states])


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("fn", [indrnn, elaborate, indrnn_scan])
def test_a_sharded_batch(fn, kind):
    mesh = mesh_of(kind)
    with jax.set_mesh(mesh):
        outcome = check(fn, jax.device_put(X, BATCH), jax.device_put(W, P()))
    assert fn is indrnn_scan or outcome.applied("reroll")
    assert "on each of 4 shards" in outcome.applied("kernel")[0].detail
    assert collectives(outcome.compiled) == []


def indexes_with(read):
    def fn(x, w):
        h = w * jnp.ones(x.shape[1:])
        return jnp.stack([h := jnp.tanh(h * w + read(x, t)) for t in range(len(x))])

    return fn


@pytest.mark.parametrize(
    "fn",
    [
        indrnn,
        elaborate,
        lambda x, w: indrnn(jnp.cumsum(x * 2, 2), w),
        lambda x, w: indrnn_scan(x, w, unroll=True),
        indexes_with(lambda x, t: jax.lax.dynamic_index_in_dim(x, t, keepdims=False)),
        indexes_with(lambda x, t: jnp.take(x, t, axis=0)),
        indexes_with(lambda x, t: x.at[t].set(0).sum(0)),
    ],
)
def test_a_sharded_time_axis_is_not_rolled(fn):
    x = jax.device_put(X, NamedSharding(mesh_of(AxisType.Auto), P("data")))
    report = cliffless.explain(fn)(x, W)
    assert not any(finding.applied for finding in report.findings)
    assert report.findings[0].cause == "sharding"


@pytest.mark.parametrize("place", ["constraint", "output", "stock jit"])
def test_sharding_that_the_arguments_do_not_show(place):
    sharding = NamedSharding(mesh_of(AxisType.Auto), BATCH)

    def constrained(x, w):
        return indrnn_scan(jax.lax.with_sharding_constraint(x, sharding), w)

    jitted = {
        "constraint": cliffless.jit(constrained),
        "output": cliffless.jit(indrnn_scan, out_shardings=sharding),
        "stock jit": jax.jit(
            lambda *a: cliffless.jit(indrnn_scan)(*a), in_shardings=(sharding, None)
        ),
    }[place]
    compiled = jitted.lower(X, W).compile()
    assert ("cliffless_" in compiled.as_text()) == (place == "constraint")
    assert collectives(compiled) == []


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("fn", [indrnn, elaborate, indrnn_scan])
@pytest.mark.parametrize("jit_is_inside", [False, True])
def test_kernels_run_per_shard_under_shard_map(fn, kind, jit_is_inside):
    mesh = mesh_of(kind)

    def mapped(fn):
        return jax.shard_map(fn, mesh=mesh, in_specs=(BATCH, P()), out_specs=BATCH)

    jitted = jax.jit(mapped(cliffless.jit(fn))) if jit_is_inside else cliffless.jit(mapped(fn))
    args = jax.device_put((X, W), (NamedSharding(mesh, BATCH), NamedSharding(mesh, P())))
    compiled = jitted.lower(*args).compile()
    assert "cliffless_" in compiled.as_text()
    assert collectives(compiled) == []
    assert_same(jax.device_get(compiled(*args)), fn(X, W))


def test_a_partly_manual_shard_map_gets_no_kernel():
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Auto,) * 2)
    mapped = jax.shard_map(
        indrnn, mesh=mesh, in_specs=(BATCH, P()), out_specs=BATCH, axis_names={"data"}
    )
    outcome = check(mapped, jax.device_put(X, NamedSharding(mesh, P(None, "data", "model"))), W)
    assert outcome.applied("reroll")
    assert not outcome.applied("kernel")
    assert collectives(outcome.compiled) == []


def test_results_sharded_along_time():
    sharding = NamedSharding(mesh_of(AxisType.Auto), P("data"))
    compiled = cliffless.jit(indrnn, out_shardings=sharding).lower(X, W).compile()
    assert collectives(compiled) == []
    assert_same(jax.device_get(compiled(X, W)), indrnn(X, W))


def test_inside_pmap():
    batch = normal(4, 24, 3, 16)
    result = jax.pmap(cliffless.jit(indrnn), in_axes=(0, None))(batch, W)
    assert_same(jax.device_get(result), jax.vmap(indrnn_scan, (0, None))(batch, W))
