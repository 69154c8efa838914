"""Steps with control flow, effects and hidden constants; nests; and maps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, check, indrnn, indrnn_args, indrnn_scan, normal, rewrite
from jax import lax
from jax.experimental import io_callback

import cliffless
from benchmarks.programs.rolling import legendre

X, W = indrnn_args(40)


def looped(step):
    def fn(x, w):
        h = x[0]
        return jnp.stack([h := step(h, x, w, t) for t in range(len(x))])

    return fn


def count_up(h, limit, row):
    return lax.while_loop(
        lambda s: s[0] < limit, lambda s: (s[0] + 1, jnp.sin(s[1] + row)), (0, h)
    )[1]


STEPS = {
    "cond": lambda h, x, w, t: lax.cond(h.sum() > 0, lambda: jnp.tanh(h * w - t), lambda: h + x[t]),
    "switch in cond": lambda h, x, w, t: lax.cond(
        h[0, 0] > 0, lambda: lax.switch(t % 2, [lambda: -h / (t + 1), lambda: x[t]]), lambda: h + 1
    ),
    "jit": lambda h, x, w, t: jax.jit(lambda h: jnp.tanh(h * w + x[t] / (t + 1)))(h),
    "remat": lambda h, x, w, t: jax.checkpoint(lambda h: jnp.tanh(h * w + x[t] * t))(h),
    "scan": lambda h, x, w, t: lax.fori_loop(0, 3, lambda _, h: jnp.sin(h + x[t] / (t + 1)), h),
    "while": lambda h, x, w, t: count_up(h, t % 3 + 2, x[t]),
    "array in a branch": lambda h, x, w, t: lax.cond(
        h.sum() > 0, lambda: h * np.cos(np.arange(8, dtype="f") * t), lambda: 1 - h
    ),
    "key": lambda h, x, w, t: jnp.tanh(
        h + jax.random.normal(jax.random.fold_in(jax.random.key(0), t))
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps_that_hide_their_constants(name):
    fn = looped(STEPS[name])
    assert "40 steps" in check(fn, X, W, eager=True).applied("reroll")[0].detail
    check(jax.vmap(fn, (None, 0)), X, normal(2, 8), eager=True)
    if name != "while":
        check(jax.grad(lambda x, w: fn(x, w).mean()), X[:16], W, eager=True)


def test_every_seventh_step_differs():
    fn = looped(lambda h, x, w, t: jnp.tanh(x[t] + w * h) if t % 7 else jnp.sin(h))
    assert check(fn, *indrnn_args(140), eager=True).operations < 200


@pytest.mark.parametrize(
    "record",
    [
        lambda log, *values: jax.debug.callback(log, *values, ordered=True),
        lambda log, *values: io_callback(log, None, *values, ordered=True),
    ],
)
def test_ordered_effects_roll_and_keep_their_order(record):
    seen = []

    def step(h, x, w, t):
        record(log, np.int32(t), h[0, 0])
        return jnp.tanh(x[t] + w * h)

    def log(t, value):
        seen.append((int(t), float(value)))

    states = jax.block_until_ready(cliffless.jit(looped(step))(X, W))
    jax.effects_barrier()
    assert seen == list(enumerate([X[0, 0, 0], *states[:-1, 0, 0].tolist()]))
    assert cliffless.explain(looped(step))(X, W).findings[0].applied


@pytest.mark.parametrize("by", ["default", "closure", "keyword"])
def test_callbacks_that_differ_are_not_merged(by):
    seen = []

    def logger(t):
        return lambda _: seen.append(t)

    def log(_, t):
        seen.append(str(t))

    def step(h, x, w, t):
        if by == "keyword":
            jax.debug.callback(log, h, t=str(t), ordered=True)
        else:
            jax.debug.callback(
                logger(t) if by == "closure" else lambda _, t=t: seen.append(t), h, ordered=True
            )
        return jnp.tanh(x[t] + w * h)

    cliffless.jit(looped(step))(X, W)
    jax.effects_barrier()
    assert list(map(int, seen)) == list(range(40))


def test_reads_and_writes_of_a_ref():
    def fn(x, w):
        out = jax.new_ref(jnp.zeros_like(x))
        for t in range(1, len(x) - 1):
            out[t : t + 2] = jnp.tanh(x[t] + w * out[t - 1 : t + 1])
        return out[...]

    assert check(fn, X, W, eager=True).applied("reroll")


def test_steps_on_different_refs_stay_unrolled():
    def fn(x, w):
        refs, h = [jax.new_ref(row) for row in x], x[0]
        for ref in refs:
            h = jnp.tanh(jnp.sin(ref[...]) + w * h)
        return h

    assert "effect" in check(fn, X, W, eager=True).causes("reroll")


def test_a_triangular_nest_does_not_grow():
    x = np.linspace(-0.9, 0.9, 8, dtype=np.float32)
    small, large = (
        check(lambda x, n=n: legendre(x, n), x, eager=True).operations for n in (24, 36)
    )
    assert large <= 1.1 * small


def test_a_map_becomes_one_batched_operation():
    def fn(x, w):
        return jnp.stack([jnp.tanh(row @ w).sum(-1) * t for t, row in enumerate(x)])

    outcome = check(fn, X, normal(8, 8))
    assert "batched" in outcome.applied("reroll")[0].detail
    assert "while" not in outcome.lowered.as_text()
    check(jax.grad(lambda x, w: fn(x, w).mean(), (0, 1)), X, normal(8, 8), eager=True)


@pytest.mark.parametrize(
    "step",
    [
        lambda row: (row[:, None] @ row[None, :]).max(0),
        lambda row: lax.cond(row[0] > 0, jnp.sin, jnp.cumsum, row),
    ],
)
def test_a_map_with_large_values_or_branches_stays_a_loop(step):
    outcome = check(lambda x: jnp.stack([step(row) for row in x]), normal(40, 128), eager=True)
    assert "scan" in outcome.applied("reroll")[0].detail


@pytest.mark.parametrize(("unroll", "expected"), [(8, 8), (64, 64), (500, 1)])
def test_only_an_unroll_that_is_a_cliff_is_lowered(unroll, expected):
    jaxpr = jax.make_jaxpr(lambda x, w: indrnn_scan(x, w, unroll=unroll))(*indrnn_args(1000))
    (scan,) = (e for e in rewrite(jaxpr, disable=["kernel"]).eqns if e.primitive.name == "scan")
    assert scan.params["unroll"] == expected


def test_inside_pmap():
    fn, args = jax.pmap(indrnn, in_axes=(0, None)), (normal(4, 40, 3, 8), W)
    assert_same(np.asarray(cliffless.jit(fn)(*args)), np.stack([indrnn(x, W) for x in args[0]]))
    assert cliffless.explain(cliffless.jit(fn))(*args).findings[0].applied


def test_a_stack_of_layers_is_told_what_rolling_would_save_and_cost():
    def fn(layers, x):
        for up, down in layers:
            x = x + jax.nn.softmax(x @ up) @ down
        return x

    layers = [(normal(256, 256),) * 2] * 48
    (finding,) = cliffless.explain(fn)(layers, normal(64, 256)).findings
    assert "s of compiling, and would copy 25.2 MB" in finding.detail
