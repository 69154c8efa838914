"""Sums over the batch, taken out of a loop so that its lanes can have a block each."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import as_gpu, check, needs_gpu_backend
from helpers import assert_same, explained, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import cliffless
from benchmarks import bodies
from cliffless.codegen import region
from cliffless.codegen.lower import translator
from cliffless.compat import jaxprs
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.scans import Scan
from cliffless.passes.kernel import fission, gpu
from cliffless.passes.kernel.sums import Step
from cliffless.perf.machine import machine_for

pytestmark = [pytest.mark.on_device, needs_gpu_backend]
APART = "for the sums over its lanes"


def details(fn, *args):
    with as_gpu():
        return str(cliffless.explain(fn)(*args))


def causes(fn, *args):
    with as_gpu():
        return explained(fn, *args).causes("kernel")


def lstm_loss(weights, xs):
    def step(state, x):
        gates = x @ weights["x"] + state[0] @ jnp.concatenate(weights["h"], 1) + weights["b"]
        width = state[0].shape[1]
        i, f, g, o = (gates[:, k * width : (k + 1) * width] for k in range(4))
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

    zeros = jnp.zeros((xs.shape[1], len(weights["h"][0])))
    return (lax.scan(step, (zeros, zeros), xs)[0][0] ** 2).mean()


def lstm(hidden, batch, steps=9):
    weights = {"x": normal(5, 4 * hidden) / 2, "h": list(normal(2, hidden, 2 * hidden) / 3)}
    return jax.grad(lstm_loss, (0, 1)), (
        weights | {"b": normal(4 * hidden)},
        normal(steps, batch, 5),
    )


@pytest.fixture
def as_if_large(monkeypatch):
    """The emulator is slow at the sizes from which one block is too few."""
    real = gpu.offered

    def only_without_sums(loop, *rest):
        if (step := Step(Scan(loop))).summed and step.main:
            raise Declined("large_step", "too slow")
        return real(loop, *rest)

    monkeypatch.setattr(gpu, "offered", only_without_sums)
    monkeypatch.setattr(gpu, "machine_for", lambda name: replace(machine_for(name), margin=0.01))


@pytest.fixture
def overwrites_at_any_size(monkeypatch):
    monkeypatch.setattr(region, "_SMALLEST_REUSED_BYTES", 0)
    for module in (translator, fission):
        monkeypatch.setattr(module, "MOST_COPIED", 0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bodies.gru(8, 8, grad=True, steps=9),
        lambda: bodies.equinox_step(6, 4, steps=9),
        lambda: lstm(10, 6),
    ],
    ids=["gru", "equinox", "lstm"],
)
def test_gradients_equal_stocks(make, as_if_large, overwrites_at_any_size):
    fn, args = make()
    with as_gpu():
        outcome = check(fn, *args)
    assert not outcome.causes("kernel")
    assert APART in outcome.applied("kernel")[-1].detail
    assert "stablehlo.while" not in outcome.lowered.as_text()
    assert "output_operand_alias" in outcome.lowered.as_text()


def test_under_vmap(as_if_large, overwrites_at_any_size):
    fn, (weights, xs) = bodies.gru(5, 3, grad=True, steps=8)
    with as_gpu():
        outcome = check(jax.vmap(fn, (None, 0)), weights, np.stack([xs, -xs]))
    assert APART in outcome.applied("kernel")[-1].detail


def test_a_small_batch_stays_in_one_kernel():
    fn, args = bodies.gru(16, 4, grad=True)
    found = details(fn, *args)
    assert found.count("kernel applied") == 2
    assert APART not in found


def gram(weight, xs, *, then=lambda h, total: (h, None)):
    def step(state, x):
        h = jnp.tanh(state[0] @ weight + x)
        total = state[1] + jnp.einsum("bi,bj->ij", h, h)
        h, y = then(h, total)
        return (h, total), y

    return lax.scan(step, (xs[0], weight), xs)


def test_declines_if_the_saved_steps_need_more_memory(as_if_large):
    assert APART in details(gram, normal(64, 64), normal(8, 128, 64))
    assert "memory" in causes(gram, normal(64, 64), normal(500, 128, 64))


def test_stacked_results_serve_as_the_saved_steps(as_if_large):
    def fn(*args):
        return gram(*args, then=lambda h, _: (h, h))

    assert APART in details(fn, normal(64, 64), normal(500, 128, 64))


@pytest.mark.parametrize(
    "then", [lambda h, total: (h + total[0], None), lambda h, total: (h, total[0])]
)
def test_declines_if_the_step_reads_the_sum(then):
    found = causes(lambda *args: gram(*args, then=then), normal(64, 64), normal(16, 128, 64))
    assert found == {"large_step"}


def taken_apart(fn, *args):
    """The results with each scan's sums taken out, still as scans, and how many there then are."""
    closed = jaxprs.without_dead_code(jax.make_jaxpr(fn)(*args))
    context = Context("gpu", donated=frozenset(range(len(args))))
    around, eqns = region.Neighbourhood(closed, context), []
    for eqn in closed.eqns:
        is_scan = eqn.primitive.name == "scan"
        eqns += (is_scan and fission.with_sums_apart(Scan(eqn), around, context)) or [eqn]
    new = jaxprs.with_eqns(closed, eqns)
    jaxprs.check_jaxpr(new.jaxpr)
    results = jax.jit(lambda *values: jaxprs.evaluate(new, [*closed.consts, *values]))(*args)
    return results, sum(eqn.primitive.name == "scan" for eqn in eqns)


def test_a_sum_keeps_the_order_of_its_steps():
    def fn(xs):
        def step(state, x):
            return (state[0] * x, state[1] + (state[0] * x).sum()), None

        return lax.scan(step, (jnp.ones(2), 1.0), xs, reverse=True)[0]

    xs = np.float32([[2**-20, 1], [-1, 1], [2**30, 1]])[::-1]
    results, scans = taken_apart(fn, xs)
    assert scans == 2
    assert_same(results, list(jax.jit(fn)(xs)), exact=True)


TERMS = [
    lambda old, new, x, w: old.T @ new,
    lambda old, new, x, w: (x.T @ jnp.concatenate([new, old], 1))[:, 1:-2].T,
    lambda old, new, x, w: jnp.split(old.T @ jnp.concatenate([new, x], 1), [3], 1)[1],
    lambda old, new, x, w: jnp.split(jnp.einsum("bi,bj->ij", new, x).T, 2, 1)[0],
    lambda old, new, x, w: jnp.split(jnp.einsum("bi,bi->i", new, x), 2)[1],
    lambda old, new, x, w: (new @ w).T @ (x * 2),
    lambda old, new, x, w: new.sum(0) * (w + 1)[0],
    lambda old, new, x, w: (new.T * old.T).sum(1),
    lambda old, new, x, w: x.T @ x + old.T @ x,
    lambda old, new, x, w: jnp.where(x > 0, new, 0).sum(),
    lambda old, new, x, w: w @ w + new.max(),
]


@settings(max_examples=settings().max_examples // 3)
@given(
    terms=st.lists(st.sampled_from(TERMS), min_size=1, max_size=3),
    batch=st.sampled_from([3, 4]),
    reverse=st.booleans(),
    stacked=st.sampled_from([None, "old", "new", "x", "w"]),
    decay=st.sampled_from([1, 3]),
)
def test_random_sums(overwrites_at_any_size, terms, batch, reverse, stacked, decay):
    def fn(w, xs, scales, shifts):
        def step(state, rows):
            (old, totals), (x, scale, shift) = state, rows
            new = old @ w * scale + shift.T + x
            totals = [
                t * decay + term(old, new, x, w) for t, term in zip(totals, terms, strict=True)
            ]
            return (new, totals), {"old": old, "new": new, "x": x, "w": w}.get(stacked)

        totals = [term(xs[0], xs[1], xs[2], w) for term in terms]
        return jax.tree.leaves(
            lax.scan(step, (xs[0], totals), (xs, scales, shifts), reverse=reverse)
        )

    shapes = (4, 4), (5, batch, 4), (5, batch, 4), (5, 4, batch)
    args = [(9 * normal(*shape, seed=i)).astype(np.int32) for i, shape in enumerate(shapes)]
    assert_same(taken_apart(fn, *args)[0], jax.jit(fn)(*args))
