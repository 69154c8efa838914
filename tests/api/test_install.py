import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_same, indrnn, indrnn_args, indrnn_scan, normal
from jax import jit as imported_early

import cliffless
from cliffless.jaxpr.walk import Pass
from cliffless.passes import pipeline

X, W = indrnn_args()


@pytest.fixture(autouse=True)
def _uninstalled():
    yield
    cliffless.uninstall()


def applied(findings):
    return {finding.kind for finding in findings if finding.applied}


def fresh(fn):
    return lambda *args: fn(*args)


def test_it_reaches_a_function_that_was_compiled_before(found):
    early = imported_early(fresh(indrnn))
    expected = early(X, W)
    assert not found
    cliffless.install()
    assert_same(early(X, W), expected)
    assert applied(found) == {"reroll", "kernel"}
    cliffless.uninstall()
    assert "cliffless_" not in early.lower(X, W).as_text()
    assert_same(early(X, W), expected, exact=True)


def test_going_back_and_forth_compiles_nothing_again():
    traces = []
    jitted = jax.jit(lambda x, w: (traces.append(1), indrnn_scan(x, w))[1])
    for switch in [cliffless.install, cliffless.install, cliffless.uninstall] * 3:
        switch()
        jitted(X, W)
    assert len(traces) == 2


class Cell(nnx.Module):
    def __init__(self):
        self.weight, self.calls = nnx.Param(jnp.asarray(W)), nnx.Variable(jnp.int32(0))

    def __call__(self, x):
        self.calls[...] += 1
        return indrnn(x, self.weight[...])


@pytest.mark.parametrize(
    "call",
    [
        lambda: eqx.filter_jit(lambda x, w, text: indrnn(x, w))(X, W, "not an array"),
        lambda: nnx.jit(lambda cell, x: cell(x))(Cell(), X),
        lambda: np.asarray(jax.pmap(fresh(indrnn), in_axes=(0, None))(np.stack([X] * 4), W))[3],
        lambda: jax.jit(fresh(indrnn), inline=True)(X, W),
        lambda: jax.jit(fresh(indrnn)).lower(X, W).compile()(X, W),
        lambda: jax.vmap(jax.jit(fresh(indrnn)), (0, None))(X[None], W)[0],
        lambda: indrnn_scan(X, W),
    ],
    ids=["equinox", "nnx", "pmap", "inline", "ahead of time", "vmap", "eager scan"],
)
def test_it_reaches_every_kind_of_jit(call, found):
    expected = call()
    cliffless.install()
    assert_same(call(), expected)
    assert "kernel" in applied(found)


@pytest.mark.parametrize("outer", [jax.jit, fresh])
def test_the_gradient_of_a_jitted_function_is_rolled(outer, found):
    gradient = outer(jax.grad(jax.jit(lambda w: indrnn(jnp.asarray(X), w).sum())))
    expected = jax.grad(lambda w: indrnn_scan(X, w).sum())(W)
    cliffless.install()
    assert_same(gradient(W), expected)
    assert applied(found) == {"reroll", "kernel"}


def test_it_reaches_other_threads(found):
    cliffless.install()
    thread = threading.Thread(target=jax.jit(fresh(indrnn_scan)), args=(X, W))
    thread.start()
    thread.join()
    assert applied(found) == {"kernel"}


def test_small_eager_operations_do_not_meet_the_passes(monkeypatch):
    seen = []
    monkeypatch.setitem(
        pipeline.PASSES, "reroll", Pass(lambda jaxpr, _: (seen.append(1), (jaxpr, []))[1])
    )
    cliffless.install()
    x = jnp.asarray(normal(3, 7))
    assert_same(jnp.where(x > 0, jnp.sin(x) * 2, x).T @ x, jnp.where(x > 0, 2 * np.sin(x), x).T @ x)
    assert_same(jnp.median(x), np.median(x))
    assert not seen
    assert jnp.median(jnp.arange(200_001)) == 100_000
    assert seen


def test_a_program_without_a_cliff_is_stocks():
    jitted = jax.jit(lambda x, w: jax.nn.softmax(x * w).std())
    stock = jitted.lower(X, W).as_text()
    cliffless.install()
    assert jitted.lower(X, W).as_text() == stock


def test_options(found):
    cliffless.install(disable="kernel")
    jax.jit(fresh(indrnn))(X, W)
    assert applied(found) == {"reroll"}
    cliffless.jit(fresh(indrnn))(X, W)
    assert "kernel" in applied(found)
    with pytest.raises(ValueError, match="Unknown pass 'unroll'"):
        cliffless.install(disable="unroll")


def test_the_variable_turns_it_off(monkeypatch):
    monkeypatch.setenv("CLIFFLESS", "off")
    cliffless.install()
    assert "cliffless_" not in jax.jit(fresh(indrnn)).lower(X, W).as_text()
    assert cliffless.opt_out(indrnn) is indrnn


def test_export_stays_portable():
    cliffless.install()
    module = jax.export.export(jax.jit(fresh(indrnn)))(X, W).mlir_module()
    assert "stablehlo.while" in module
    assert "custom_call" not in module


@pytest.mark.parametrize("fn", [lambda x, y: indrnn_scan(x, y[0]), jax.vmap(jnp.searchsorted)])
def test_symbolic_shapes_are_left_alone(fn):
    shapes = jax.export.symbolic_args_specs((X[0], X[0]), "batch, _")
    stock = jax.export.export(jax.jit(fn))(*shapes)
    cliffless.install()
    assert_same(jax.export.export(jax.jit(fn))(*shapes).call(X[0], X[1]), stock.call(X[0], X[1]))


def test_a_mistake_raises_stocks_error():
    cliffless.install()
    with pytest.raises(ValueError, match="Incompatible shapes"):
        jax.jit(fresh(indrnn))(X, W[:3])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: jax.jit(cliffless.opt_out(f)),
        lambda f: cliffless.opt_out(jax.jit(f)),
        lambda f: cliffless.opt_out(cliffless.jit(f)),
        lambda f: cliffless.opt_out(eqx.filter_jit(f)),
        lambda f: eqx.filter_jit(cliffless.opt_out(f)),
        lambda f: cliffless.jit(fresh(cliffless.opt_out(jax.jit(f)))),
        lambda f: jax.jit(jax.checkpoint(cliffless.opt_out(f))),
        cliffless.opt_out,
    ],
)
@pytest.mark.parametrize("fn", [indrnn, indrnn_scan])
def test_a_function_opts_out(wrap, fn, found):
    cliffless.install()
    assert_same(wrap(fresh(fn))(X[:20], W), indrnn(X[:20], W))
    assert not applied(found)


@pytest.mark.parametrize(
    "transform", [lambda f: jax.jit(jax.grad(f, 1)), lambda f: jax.grad(jax.jit(f), 1)]
)
def test_its_gradient_opts_out_too(transform, found):
    cliffless.install()
    transform(lambda x, w: cliffless.opt_out(indrnn_scan)(x, w).sum())(X, W)
    assert {finding.kind for finding in found} == {"opt_out"}


def test_the_rest_of_the_program_is_still_rewritten():
    heard = []

    @cliffless.opt_out
    def reference(x, w, label):
        jax.debug.callback(lambda: heard.append(label), ordered=True)
        return {"states": indrnn_scan(x, w), "label": label}

    def both(x, w):
        jax.debug.callback(lambda: heard.append("before"), ordered=True)
        return indrnn_scan(reference(x, w, "inside")["states"], w)

    findings = cliffless.explain(both)(X, W).findings
    assert [(f.kind, f.applied) for f in findings] == [("opt_out", False), ("kernel", True)]
    assert findings[0].source.startswith(__file__)
    assert_same(cliffless.jit(both)(X, W), indrnn_scan(indrnn_scan(X, W), W))
    jax.effects_barrier()
    assert heard == ["before", "inside"]


def test_a_function_that_opts_out_may_use_refs():
    def program(make):
        def fn(x, w):
            total = make(w)
            cliffless.opt_out(lambda: jax.ref.addupdate(total, ..., x[0, 0]))()
            return indrnn_scan(x, total[...] / 9)

        return fn

    for make, has_kernel in ((jax.new_ref, True), (cliffless.opt_out(jax.new_ref), False)):
        fn = program(make)
        assert_same(cliffless.jit(fn)(X, W), jax.jit(fn)(X, W))
        assert ("kernel" in applied(cliffless.explain(fn)(X, W).findings)) == has_kernel


def test_an_opted_out_jit_keeps_its_name_and_options():
    def first(x, count):
        return x[:count]

    jitted = cliffless.opt_out(jax.jit(first, static_argnums=1))
    assert jitted.__name__ == "first"
    assert jitted.lower(X, 2).out_info.shape[0] == 2
    with pytest.raises(TypeError, match="takes a function"):
        cliffless.opt_out(3)
