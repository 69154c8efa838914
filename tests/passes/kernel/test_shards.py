"""Loops of sharded programs run as a kernel on each shard."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check, collectives, indrnn_args, indrnn_scan, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

KINDS = [AxisType.Auto, AxisType.Explicit]
X, W = indrnn_args(24, (8, 16))
BATCH = P(None, "data")


def mesh_of(kind, shape=(4,)):
    return jax.make_mesh(shape, ("data", "model")[: len(shape)], axis_types=(kind,) * len(shape))


def checked(mesh, fn, *pairs):
    """`pairs` are of an argument and its spec. It has no collective that stock lacks."""
    with jax.set_mesh(mesh):
        args = [jax.device_put(*pair) for pair in pairs]
        outcome = check(fn, *args)
        stock = jax.jit(fn).lower(*args).compile()
    assert len(collectives(outcome.compiled)) <= len(collectives(stock))
    return outcome


def loop_over(step):
    def fn(x, w):
        return lax.scan(lambda h, row: (step(h, row, w),) * 2, jnp.zeros_like(x[0]), x)

    return fn


def inner_loop(h, row, w):
    return lax.fori_loop(0, 3, lambda i, h: jnp.sin(h + i * w), h + row)


def solve(h, row, w):
    matrices = (h + row).reshape(8, 4, 4) * 0.1 + jnp.eye(4)
    return jax.vmap(jnp.linalg.solve)(matrices, row.reshape(8, 4, 4)).reshape(8, 16) * 0.1


STEPS = {
    "product": lambda h, row, w: jnp.tanh(h @ jnp.outer(w, w) + row),
    "normalised": lambda h, row, w: jax.nn.softmax(h + row),
    "own position": lambda h, row, w: h * 0.5 + row + jnp.arange(8.0)[:, None],
    "constant": lambda h, row, w: h * 0.5 + row * normal(8, 16),
    "shifted": lambda h, row, w: jnp.concatenate([h[:, 1:], row[:, :1]], 1) + h * w,
    "updated": lambda h, row, w: lax.dynamic_update_slice(h * w, row[:, :4], (0, 3)),
    "looked up": lambda h, row, w: row + jnp.take_along_axis(h, row.argmax(1)[:, None], 1) / 2,
    "branch": lambda h, row, w: lax.cond(w[0] > 0, jnp.add, jnp.subtract, h * w, row),
    "inner loop": inner_loop,
    "solve": solve,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", STEPS)
def test_a_sharded_batch(name, kind):
    outcome = checked(mesh_of(kind), loop_over(STEPS[name]), (X, BATCH), (W, P()))
    assert "on each of 4 shards" in outcome.applied("kernel")[0].detail
    assert "cliffless_" in outcome.compiled.as_text()
    assert collectives(outcome.compiled) == []


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spec", [P(None, "data", "model"), P(None, ("data", "model")), BATCH])
def test_two_mesh_axes(spec, kind):
    outcome = checked(mesh_of(kind, (2, 2)), indrnn_scan, (X, spec), (W, P()))
    assert outcome.applied("kernel")
    assert collectives(outcome.compiled) == []


def test_without_a_mesh_in_context():
    outcome = check(indrnn_scan, jax.device_put(X, NamedSharding(mesh_of(KINDS[0]), BATCH)), W)
    assert outcome.applied("kernel")
    assert outcome.compiled.output_shardings.spec[1] == "data"


@pytest.mark.parametrize("kind", KINDS)
def test_random_bits_are_those_of_the_whole_array(kind):
    def walk(start):
        def step(position, key):
            return position ^ jax.random.bits(key, position.shape), None

        return lax.scan(step, start, jax.random.split(jax.random.key(0), 20))[0]

    outcome = checked(mesh_of(kind), walk, (np.zeros((8, 6), np.uint32), P("data")))
    assert outcome.applied("kernel")
    assert outcome.applied("small_ops")


@pytest.mark.parametrize("kind", KINDS)
def test_a_key_for_each_lane(kind):
    def chain(key):
        def step(key, _):
            key, use = jax.random.split(key)
            return key, jax.random.bits(use)

        return lax.scan(step, key, length=20)

    keys = jax.random.split(jax.random.key(1), 8)
    assert checked(mesh_of(kind), jax.vmap(chain), (keys, P("data"))).applied("kernel")


def test_lanes_of_a_while_loop_finish_apart():
    def halvings(n):
        return lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] // 2, s[1] + 1), (n, 0))

    numbers = 3 ** np.arange(16, dtype=np.int32)
    outcome = checked(mesh_of(KINDS[0]), jax.vmap(halvings), (numbers, P("data")))
    assert outcome.applied("kernel")
    assert collectives(outcome.compiled) == []


@pytest.mark.parametrize("kind", KINDS)
def test_both_loops_of_a_gradient(kind):
    gradient = jax.grad(lambda x, w: (indrnn_scan(x, w) ** 2).sum())
    outcome = checked(mesh_of(kind), gradient, (X, BATCH), (W, P()))
    assert outcome.lowered.as_text().count("custom_call @cliffless_") == 2


@pytest.mark.parametrize("kind", KINDS)
def test_under_vmap(kind):
    batched = jax.vmap(indrnn_scan, (0, None))
    assert checked(mesh_of(kind), batched, (normal(8, 24, 16), P("data")), (W, P())).applied(
        "kernel"
    )


def test_after_an_embedding():
    def embedded(tokens, table):
        return indrnn_scan(table[tokens], table[0])

    tokens = np.arange(24 * 8, dtype=np.int32).reshape(24, 8) % 5
    outcome = checked(mesh_of(KINDS[0]), embedded, (tokens, BATCH), (normal(5, 16), P()))
    assert outcome.applied("kernel")


@pytest.mark.parametrize(
    ("fn", "x_spec", "w_spec", "cause"),
    [
        (loop_over(lambda h, row, w: row + h.mean(0)), BATCH, P(), "sharding"),
        (loop_over(lambda h, row, w: row + h[::-1] / 2), BATCH, P(), "sharding"),
        (loop_over(STEPS["product"]), P(None, None, "data"), P(), "sharding"),
        (indrnn_scan, P("data"), P(), "sharding"),
        (indrnn_scan, BATCH, P("data"), "sharding"),
        (indrnn_scan, P(), P(), "sharding"),
        (lambda x, w: indrnn_scan(jnp.sort(x), w), BATCH, P(), "sharding"),
        (loop_over(lambda h, row, w: jnp.fft.fft(h + row).real / 16), BATCH, P(), "primitive"),
    ],
)
def test_declines(fn, x_spec, w_spec, cause):
    outcome = checked(mesh_of(KINDS[0]), fn, (X, x_spec), (W, w_spec))
    assert not outcome.applied("kernel")
    assert cause in outcome.causes("kernel")
    assert "cliffless_" not in outcome.lowered.as_text()


def test_a_mix_of_kinds_of_axes_is_declined():
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=tuple(KINDS))
    assert "sharding" in checked(mesh, indrnn_scan, (X, BATCH), (W, P())).causes("kernel")


@given(
    st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=3),
    st.sampled_from(
        [BATCH, P(None, ("data", "model")), P(None, "model"), P(None, "data", "model")]
    ),
)
@settings(max_examples=settings().max_examples // 2)
def test_random_steps(names, spec):
    def step(h, row, w):
        for name in names:
            h = jnp.tanh(STEPS[name](h, row, w))
        return h / 2

    outcome = checked(mesh_of(KINDS[0], (2, 2)), loop_over(step), (X, spec), (W, P()))
    assert outcome.applied("kernel") or len(spec) == 3
