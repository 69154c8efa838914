import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import indrnn, indrnn_args, indrnn_scan, normal

import cliffless
from cliffless.api.differences import differences
from cliffless.compat import jaxprs
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.walk import Pass
from cliffless.passes import PASS_NAMES, pipeline

X, W = indrnn_args()


def verify(fn, *args, **options):
    return cliffless.verify(fn, seconds=0, **options)(*args)


def test_it_measures_both_sides():
    outcome = cliffless.verify(indrnn, seconds=0)(X, weight=W)
    assert outcome
    assert outcome.at_fault is None
    (difference,) = outcome.differences
    assert (difference.path, difference.size, difference.rtol) == ("result", X.size, 1e-4)
    assert outcome.largest_difference < 1e-5
    for side in (outcome.stock, outcome.cliffless):
        assert side.first_call > side.run_time > 0
        assert side.peak_memory >= 2 * X.nbytes
    assert [f.kind for f in outcome.report.findings] == ["reroll", "kernel"]
    assert list(outcome.report.stages) == ["tracing", "passes", "lowering", "compiling", "running"]
    assert all(seconds > 0 for seconds in outcome.report.stages.values())
    assert outcome.report.cost.flops > 0
    for text in (
        "The results match.",
        "rtol 0.0001",
        "First call",
        "Peak memory",
        "reroll applied",
    ):
        assert text in str(outcome)


@pytest.mark.parametrize("jit", [jax.jit, cliffless.jit])
def test_donated_arguments_survive(jit):
    x, w = jnp.asarray(X), jnp.asarray(W)
    assert cliffless.verify(jit(indrnn_scan, donate_argnums=0), seconds=0.05)(x, w).ok
    np.testing.assert_array_equal(x, X)


def test_a_librarys_jit_with_donation_and_static_arguments():
    step = eqx.filter_jit(lambda x, w, name: (indrnn_scan(x, w), name), donate="all")
    x = jnp.asarray(X)
    outcome = verify(step, x, jnp.asarray(W), "text")
    assert outcome.ok
    assert outcome.report.findings[0].applied
    assert not x.is_deleted()


def test_copies_keep_weak_types_and_keys():
    def fn(key, scale):
        assert scale.weak_type
        return jax.random.fold_in(key, 1), scale * X

    key = jax.random.key(0)
    assert verify(jax.jit(fn, donate_argnums=0), key, jnp.asarray(2.0)).ok
    assert not key.is_deleted()


def test_sharded_arguments_keep_their_sharding():
    mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P(None, None, "data")))
    outcome = verify(jax.jit(indrnn_scan, donate_argnums=0), x, W)
    assert outcome.ok
    assert "4 shards" in outcome.report.findings[0].detail
    np.testing.assert_array_equal(x, X)


def test_state_that_is_changed_in_place_is_compared_and_not_touched():
    def accumulate(total, x):
        total[...] += indrnn_scan(x, W)[-1]

    total = jax.new_ref(jnp.zeros(X.shape[1:]))
    assert [each.path for each in verify(accumulate, total, X).differences] == ["args[0]"]
    assert not total[...].any()

    norm = nnx.BatchNorm(8, rngs=nnx.Rngs(0))
    outcome = verify(nnx.jit(lambda norm, x: norm(x)), norm, X)
    assert outcome.ok
    assert any("mean" in each.path for each in outcome.differences)
    assert not norm.mean[...].any()


def break_pass(monkeypatch, name, error=1e-2):
    """It adds `error` to the first result."""
    real = pipeline.PASSES[name]

    def faulty(jaxpr, context):
        jaxpr, findings = real.rewrite(jaxpr, context)
        if context.shardings is None:
            return jaxpr, findings
        out = Builder(jaxpr.eqns[-1])
        wrong = out.apply(lambda x: x + error, jaxpr.outvars[0])
        return jaxprs.new_jaxpr(jaxpr.invars, [wrong], [*jaxpr.eqns, *out.eqns]), findings

    monkeypatch.setitem(pipeline.PASSES, name, Pass(faulty, real.enters))


@pytest.mark.parametrize("name", PASS_NAMES)
def test_it_names_the_pass_at_fault(name, monkeypatch):
    break_pass(monkeypatch, name)
    outcome = verify(cliffless.jit(lambda x, w: indrnn(x[:20], w)), X, W)
    assert not outcome
    assert outcome.at_fault == name
    assert outcome.largest_difference == pytest.approx(1e-2, rel=0.01)
    assert f"`disable={name!r}`" in str(outcome)


def test_stock_is_stock_when_installed_and_around_an_inner_jit(monkeypatch):
    break_pass(monkeypatch, "kernel")
    inner = cliffless.jit(indrnn_scan)
    cliffless.install()
    try:
        assert verify(lambda x, w: inner(x, w), X, W).at_fault == "kernel"
    finally:
        cliffless.uninstall()


def test_the_tolerance_can_be_set(monkeypatch):
    break_pass(monkeypatch, "kernel")
    assert verify(indrnn_scan, X, W, atol=0.02).ok


def test_a_function_that_stock_does_not_repeat_blames_no_pass():
    counter = itertools.count()
    outcome = verify(lambda x: x + next(counter), X)
    assert not outcome.ok
    assert outcome.at_fault is None
    assert "no pass is at fault" in str(outcome)


def test_what_was_compiled_before_stays_compiled():
    traces = []
    other = jax.jit(lambda x: (traces.append(1), x + 1)[1])
    other(X)
    verify(indrnn_scan, X, W)
    other(X)
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("stock", "ours", "mismatches"),
    [
        (np.float32([1, np.nan, np.inf]), np.float32([1 + 1e-6, np.nan, np.inf]), 0),
        (np.float32([1, np.nan, np.inf, np.inf]), np.float32([np.nan, 1, -np.inf, 1]), 4),
        (np.float32([1, 1, 1e9]), np.float32([1, 1.01, 1e9]), 1),
        (np.float32([1, 1, 1e-9]), np.float32([1, 1, 2e-9]), 0),
        (np.float32([1e-9, 1e-9]), np.float32([1e-9, 2e-9]), 1),
        (np.float64([1]), np.float64([1 + 1e-8]), 1),
        (np.complex64([1j]), np.complex64([1.01j]), 1),
        (np.array([1], jnp.bfloat16), np.array([1.01], jnp.bfloat16), 0),
        (np.int64([2**62]), np.int64([2**62 + 1]), 1),
        (np.array([True, False]), np.array([True, True]), 1),
        (normal(0), normal(0), 0),
        (normal(2), normal(3), 2),
    ],
)
def test_what_counts_as_a_mismatch(stock, ours, mismatches):
    (difference,) = differences(stock, ours)
    assert difference.mismatches == mismatches


def test_keys_and_trees():
    found = differences(*({"key": jax.random.key(seed), "same": 1} for seed in (0, 1)))
    assert [(each.path, each.mismatches) for each in found] == [("['key']", 1), ("['same']", 0)]
    assert differences([X], [X, X])[0].mismatches


def test_bad_input():
    with pytest.raises(TypeError, match="takes a function"):
        cliffless.verify(3)
    with pytest.raises(ValueError, match="rtol must be"):
        cliffless.verify(indrnn, rtol=-1)
    with pytest.raises(TypeError, match="needs arrays"):
        verify(indrnn, jax.ShapeDtypeStruct(X.shape, X.dtype), W)


def chaos(x):
    return jax.lax.fori_loop(0, 300, lambda _, x: 3 * jnp.sin(3 * x) + jnp.tanh(x), x)


def test_it_says_when_a_chain_amplifies_rounding():
    outcome = verify(chaos, normal(64))
    assert (outcome.ok, outcome.at_fault, outcome.amplifies_rounding) == (False, "kernel", True)
    assert outcome.sensitivity[0].largest > 1
    assert "amplifies rounding" in str(outcome)
    assert "one ulp of input moves stock by" in str(outcome)


def test_a_match_needs_no_second_look():
    outcome = verify(indrnn_scan, X, W)
    assert (outcome.sensitivity, outcome.amplifies_rounding) == ((), False)
