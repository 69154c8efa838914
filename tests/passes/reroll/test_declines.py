"""Each precondition of `reroll`, and look-alikes that must not be taken for loops."""

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check, explained, indrnn, indrnn_args, indrnn_scan, normal, rewrite
from jax.experimental.xla_metadata import set_xla_metadata

import cliffless

X, W = indrnn_args()


def test_a_short_loop_is_no_cliff():
    assert check(indrnn, *indrnn_args(5)).findings == ()
    assert check(lambda x, w: indrnn_scan(x, w, unroll=True), *indrnn_args(5)).findings == ()


def test_a_stack_of_plain_layers_is_no_cliff():
    weights = [normal(8, 8, seed=i) for i in range(24)]
    assert check(lambda ws, h: [h := jnp.tanh(h @ w) for w in ws][-1], weights, X).findings == ()


def test_a_partial_unroll_is_kept():
    jaxpr = jax.make_jaxpr(lambda x, w: indrnn_scan(x, w, unroll=4))(X, W)
    assert rewrite(jaxpr, disable=["kernel"]) is jaxpr


def test_steps_that_switch_configuration():
    def fn(h):
        for _ in range(40):
            with set_xla_metadata(mark="inner"):
                h = jnp.tanh(h)
            h = h + 1
        return h

    assert "configuration" in check(fn, W).causes("reroll")


def test_values_that_are_not_arrays():
    def fn(h):
        token = jax.lax.create_token()
        for _ in range(40):
            h, token = jnp.tanh(h), jax.lax.after_all(token)
        return h, token

    assert cliffless.explain(fn)(W).findings[0].cause == "dtype"


def test_large_separate_weights_are_not_stacked():
    def layers(weights, h):
        for weight in weights:
            h = jnp.tanh(h @ weight) * 2 + 1
        return h

    weights = [normal(256, 256, seed=i) / 16 for i in range(48)]
    outcome = check(layers, weights, normal(4, 256), disable="kernel")
    assert not outcome.applied("reroll")
    assert "separate_inputs" in outcome.causes("reroll")


def test_separate_results_are_not_copied_out_one_by_one():
    def fn(x, w):
        h = x[0]
        return [h := jnp.tanh(h @ jnp.outer(w, w) + row) for row in x]

    assert "separate_results" in check(fn, X, W, disable="kernel").causes("reroll")
    assert check(fn, X, W).applied("kernel")


def test_an_optimiser_step_is_no_cliff():
    def update(parameters, gradients):
        scales = jax.tree.map(lambda g: 1 / jnp.sqrt(g * g + 1), gradients)
        return jax.tree.map(lambda p, g, s: p - jnp.tanh(g * s), parameters, gradients, scales)

    assert check(update, list(X), list(-X)).findings == ()


def test_a_long_fused_chain_is_not_made_slower():
    def fn(h):
        for i in range(100):
            h = h * 0.5 + i
        return h

    assert "slower" in check(fn, normal(1_000_000), disable=["kernel"]).causes("reroll")
    assert check(fn, normal(1_000_000)).applied("kernel")


def test_large_steps_are_not_confined_to_one_core():
    def fn(x):
        return sum(jnp.arctan2(x, t + 1.0) for t in range(30))

    assert "large_step" in explained(fn, normal(200_000), disable="kernel").causes("reroll")


def test_stacking_inputs_must_not_outweigh_the_loop():
    def fn(rows):
        return sum((row * i).max() for i, row in enumerate(rows))

    assert "separate_inputs" in check(fn, list(normal(20, 10_000)), disable="kernel").causes(
        "reroll"
    )
    assert check(fn, list(normal(20, 10_000))).applied("kernel")
    norm = check(
        lambda rows: sum((row * row).sum() for row in rows), list(normal(50, 8)), disable="kernel"
    )
    assert "separate_inputs" in norm.causes("reroll")


def test_a_large_step_is_rolled_if_its_scan_gets_a_kernel():
    def fn(x):
        h = x[0]
        for row in x:
            h = jnp.tanh(h - h.mean(-1, keepdims=True) + row)
        return h

    x = jax.ShapeDtypeStruct((40, 8192, 32), np.float32)
    found = explained(fn, x)
    assert found.applied("reroll")
    assert found.applied("kernel")


def test_values_handed_to_a_loop_that_does_not_keep_them():
    def fn(h):
        return sum([h := jnp.tanh(h + t) for t in range(40)])

    assert "memory" in check(fn, normal(20_000)).causes("reroll")


def test_symbolic_shapes():
    (batch,) = jax.export.symbolic_shape("batch")
    specs = jax.ShapeDtypeStruct((12, batch, 8), np.float32), jax.ShapeDtypeStruct((8,), np.float32)
    exported = jax.export.export(cliffless.jit(indrnn))(*specs)
    np.testing.assert_allclose(exported.call(X[:12], W), indrnn(X[:12], W), atol=1e-6)


def closes_over(constant):
    return jax.jit(lambda h: jnp.tanh(1 / (h * constant)))


@pytest.mark.parametrize(
    ("usual", "odd"),
    [(0.0, -0.0), (0.5, 0.25), (np.ones(8, np.float32), np.arange(8, dtype=np.float32))],
    ids=["sign of zero", "literal", "array"],
)
def test_calls_that_differ_in_one_hidden_constant(usual, odd):
    def fn(h):
        states = [h := closes_over(odd if t == 20 else usual)(h) + 2 for t in range(40)]
        return jnp.stack(states)

    assert "40 steps" in check(fn, W, eager=True).applied("reroll")[0].detail


def test_equal_forward_rules_with_different_derivatives():
    def scaled_gradient(factor):
        function = jax.custom_vjp(jnp.sin)
        function.defvjp(lambda x: (jnp.sin(x), None), lambda _, cotangent: (cotangent * factor,))
        return function

    def fn(x):
        for t in range(40):
            x = scaled_gradient(1.0 + (t < 5) * t)(x)
        return x

    assert check(fn, np.float32(1)).applied("reroll")
    assert jax.grad(cliffless.jit(fn))(1.0) == 120


def test_equal_operations_that_are_wired_irregularly():
    def fn(x):
        values, rng = list(x), np.random.default_rng(0)
        for _ in range(60):
            first, second = rng.integers(0, len(values), 2)
            values.append(jnp.tanh(values[first] - values[second]))
        return values[len(x) :]

    check(fn, X[:4], eager=True)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("fn", [indrnn, lambda x, w: indrnn_scan(x, w, unroll=True)])
def test_accelerators_get_a_partly_unrolled_scan(fn, platform):
    x, w = indrnn_args(203)
    jaxpr = rewrite(jax.make_jaxpr(fn)(x, w), platform)
    (scan,) = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "scan"]
    assert 4 <= scan.params["unroll"] <= 64
    rolled = jax.jit(jax.extend.core.jaxpr_as_fun(jaxpr))(x, w)[0]
    np.testing.assert_allclose(rolled, jax.jit(indrnn_scan)(x, w), atol=1e-6)

    text = (
        cliffless.jit(fn, disable="kernel")
        .trace(x, w)
        .lower(lowering_platforms=(platform,))
        .as_text()
    )
    assert "stablehlo.while" in text
    assert "cliffless_" not in text


def test_small_products_stay_unrolled_on_a_tpu():
    def fn(x, w):
        h = x[0]
        return jnp.stack([h := jnp.tanh(row + h @ w) for row in x])

    for width, rolls in ((32, False), (1024, True)):
        shapes = (
            jax.ShapeDtypeStruct(shape, "float32") for shape in ((64, 128, width), (width, width))
        )
        jaxpr = jax.make_jaxpr(fn)(*shapes)
        assert (rewrite(jaxpr, "tpu") is not jaxpr) == rolls
