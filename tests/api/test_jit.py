import functools
import gc
import inspect
import pickle
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, indrnn, indrnn_args, indrnn_scan, run_python

import cliffless
from cliffless.compat import jaxprs
from cliffless.jaxpr.walk import Pass
from cliffless.passes import pipeline

X, W = indrnn_args()
EXPECTED = indrnn_scan(X, W)


def has_kernel(jitted, *args):
    return "cliffless_" in jitted.lower(*args or (X, W)).as_text()


def fresh(fn):
    """A function that JAX has no cache entry for."""
    return lambda *args: fn(*args)


def test_is_a_real_jit_object_that_looks_like_the_function():
    def documented(x, weight=2):
        """Its text."""

    documented.extra = 3
    jitted = cliffless.jit(documented)
    assert type(jitted) is type(jax.jit(documented))
    assert (jitted.__name__, jitted.__doc__, jitted.extra) == ("documented", "Its text.", 3)
    assert jitted.__wrapped__ is documented
    assert inspect.signature(jitted) == inspect.signature(documented)


def test_decorator_forms_and_jit_options():
    @cliffless.jit(static_argnames="steps", donate_argnames="x")
    def first_steps(x, *, weight, steps):
        return x.at[:steps].set(indrnn(x[:steps], weight))

    x = jnp.array(X)
    assert_same(first_steps(x, weight=W, steps=20)[:20], EXPECTED[:20])
    assert x.is_deleted()

    class Model:
        @functools.partial(cliffless.jit, static_argnums=0)
        def __call__(self, x):
            return indrnn(x, W)

    assert_same(Model()(X), EXPECTED)
    for callable_ in (Model(), Model().__call__, functools.partial(indrnn, weight=W)):
        assert_same(cliffless.jit(callable_)(X), EXPECTED)


def test_a_program_without_a_cliff_lowers_exactly_as_stock():
    def fn(x, w, unused):
        return jax.nn.softmax(x @ w).sum(0)

    ours, stock = (
        jit(fn).lower(X, W, 1).as_text(debug_info=True) for jit in (cliffless.jit, jax.jit)
    )
    assert ours == stock


def test_later_calls_take_the_fast_path_even_when_wrapped_again():
    traces = []

    def fn(x, w):
        traces.append(1)
        return indrnn(x, w)

    for _ in range(3):
        cliffless.jit(fn)(X, W)
    assert len(traces) == 1
    assert cliffless.jit(fn)._cache_size() == 1


def test_does_not_touch_a_stock_jit_of_the_same_function():
    assert has_kernel(cliffless.jit(indrnn_scan))
    assert not has_kernel(jax.jit(indrnn_scan))
    wrapper = functools.wraps(cliffless.jit(indrnn_scan))(fresh(indrnn_scan))
    assert not has_kernel(jax.jit(wrapper))


def test_holds_the_function_exactly_as_long_as_the_jit_object():
    fn = fresh(indrnn_scan)
    reference, jitted = weakref.ref(fn), cliffless.jit(fn)
    del fn
    gc.collect()
    assert_same(jitted(X, W), EXPECTED)
    del jitted
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    "transform",
    [
        fresh,
        jax.checkpoint,
        lambda f: jax.grad(lambda x, w: f(x, w).sum()),
        lambda f: jax.grad(lambda x, w: jax.checkpoint(f)(x, w).sum(), 1),
        lambda f: lambda x, w: jax.jvp(f, (x, w), (x, w)),
        lambda f: lambda x, w: jax.vmap(f, (0, None))(jnp.stack([x, x]), w),
    ],
    ids=["call", "remat", "grad", "grad of remat", "jvp", "vmap"],
)
@pytest.mark.parametrize("inline", [False, True])
def test_survives_transformations_and_a_stock_jit_around_it(transform, inline):
    transformed = transform(cliffless.jit(indrnn_scan, inline=inline))
    expected = transform(indrnn_scan)(X, W)
    assert has_kernel(jax.jit(transformed))
    assert_same(jax.jit(transformed)(X, W), expected)
    assert_same(transformed(X, W), expected)


def test_reaches_jits_inside():
    assert has_kernel(cliffless.jit(jax.jit(indrnn)))
    assert has_kernel(cliffless.jit(cliffless.jit(indrnn)))


def test_references_beside_a_loop():
    def fn(x, w):
        total = jax.new_ref(jnp.zeros_like(x))
        total[...] += indrnn(x, w)
        return total[...]

    assert has_kernel(cliffless.jit(fn))
    assert_same(cliffless.jit(fn)(X, W), EXPECTED)


def test_disable():
    assert not has_kernel(cliffless.jit(indrnn, disable=["kernel"]))
    assert not has_kernel(cliffless.jit(fresh(cliffless.jit(indrnn, disable="kernel"))))
    stock = jax.jit(indrnn).lower(X, W).as_text()
    assert cliffless.jit(indrnn, disable=("reroll",)).lower(X, W).as_text() == stock


def test_an_unknown_pass_lists_the_names():
    with pytest.raises(
        ValueError, match=r"Unknown pass 'rerol'.*reroll, select, batched_slice, kernel"
    ):
        cliffless.jit(indrnn, disable=["kernel", "rerol"])
    with pytest.raises(TypeError, match="reroll, select, batched_slice, kernel"):
        cliffless.jit(indrnn, disable=True)


def generator(x):
    yield x


@pytest.mark.parametrize(
    ("fn", "args", "options"),
    [
        (lambda x: x if x.sum() > 0 else -x, (W,), {}),
        (lambda x: x @ x, (X,), {}),
        (lambda x: x.missing, (W,), {}),
        (lambda x: "text", (W,), {}),
        (indrnn, (X,), {}),
        (indrnn, (X, "text"), {}),
        (indrnn, (X, W), {"static_argnums": 1}),
        (indrnn, (X, W), {"static_argnums": 5}),
        (indrnn, (X, W), {"static_argnames": "nothing"}),
        (indrnn, (X, W), {"no_such_option": 1}),
        (generator, (W,), {}),
        (3, (), {}),
        (None, (), {}),
    ],
)
def test_mistakes_raise_what_stock_raises(fn, args, options):
    def failure(jit):
        with pytest.raises(Exception) as caught:  # noqa: PT011
            jit(fn, **options)(*args)
        return caught.type, str(caught.value).partition("Traceback")[0]

    assert failure(cliffless.jit) == failure(jax.jit)


def test_a_mistake_found_while_lowering_raises_what_stock_raises():
    first, second = (
        jax.device_put(a, device) for a, device in zip((X, W), jax.devices(), strict=False)
    )
    messages = []
    for jit in (jax.jit, cliffless.jit):
        with pytest.raises(ValueError, match="incompatible devices") as caught:
            jit(indrnn)(first, second)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def broken(jaxpr, context):
    raise ZeroDivisionError("a fault")


def loses_an_equation(jaxpr, context):
    return jaxprs.with_eqns(jaxpr, jaxpr.eqns[1:]), []


@pytest.mark.parametrize(
    ("fault", "named"), [(broken, "'kernel'.*a fault"), (loses_an_equation, "lowering")]
)
def test_a_fault_falls_back_with_one_warning(fault, named, monkeypatch):
    monkeypatch.delenv("CLIFFLESS")
    monkeypatch.setitem(pipeline.PASSES, "kernel", Pass(fault))
    jitted = cliffless.jit(fresh(indrnn))
    with pytest.warns(cliffless.CliffWarning, match=named) as caught:
        assert_same([jitted(X, W), jitted(X, W)], [EXPECTED, EXPECTED])
    assert len(caught) == 1


def test_the_other_passes_still_run_after_a_fault(monkeypatch):
    monkeypatch.delenv("CLIFFLESS")
    monkeypatch.setitem(pipeline.PASSES, "reroll", Pass(broken))
    with warnings.catch_warnings(action="ignore"):
        findings = cliffless.explain(indrnn_scan)(X, W).findings
    assert [(f.kind, f.applied) for f in findings] == [("reroll", False), ("kernel", True)]


@pytest.mark.parametrize(
    ("variable", "strict"), [("", True), ("strict", False), (" STRICT", False)]
)
def test_a_fault_raises_in_strict_mode(variable, strict, monkeypatch):
    monkeypatch.setenv("CLIFFLESS", variable)
    monkeypatch.setitem(pipeline.PASSES, "reroll", Pass(broken))
    with pytest.raises(ZeroDivisionError, match="a fault"):
        cliffless.jit(fresh(indrnn), strict=strict)(X, W)


def test_the_variable_turns_it_off(monkeypatch):
    monkeypatch.setenv("CLIFFLESS", "off")
    assert not has_kernel(cliffless.jit(indrnn_scan, strict=True))
    assert cliffless.explain(indrnn_scan)(X, W).findings == ()
    monkeypatch.setenv("CLIFFLESS", "of")
    with pytest.raises(ValueError, match=r"CLIFFLESS='of'.*on, off, strict"):
        cliffless.jit(indrnn)


def test_the_tagged_function_can_be_pickled():
    copy = pickle.loads(pickle.dumps(cliffless.jit(indrnn_scan)._fun))
    assert has_kernel(jax.jit(copy))


@pytest.mark.parametrize(
    "damage",
    [
        "del jax._src.core.unmapped_leading_aval",
        "old = pxla.lower_sharding_computation; "
        "pxla.lower_sharding_computation = lambda *a, **k: old(*a, **k)",
    ],
    ids=["missing name", "other signature"],
)
def test_other_jax_internals_run_as_stock_after_one_warning(damage):
    script = f"""
import warnings, jax
from jax._src.interpreters import pxla
{damage}
import cliffless
warnings.simplefilter("always")
print(cliffless.jit(lambda x: x + 1)(1), cliffless.jit(lambda x: x + 2)(1))
print(cliffless.explain(lambda x: x)(1).findings)
cliffless.install()
print(cliffless.opt_out(jax.jit(lambda x: x + 3))(1))
cliffless.uninstall()
"""
    done = run_python("-c", script, CLIFFLESS="")
    assert done.stdout.split() == ["2", "3", "()", "4"]
    assert done.stderr.count("everything runs as stock JAX") == 1


def test_numpy_arguments_are_not_changed():
    x = X.copy()
    cliffless.jit(indrnn)(x, W)
    np.testing.assert_array_equal(x, X)
