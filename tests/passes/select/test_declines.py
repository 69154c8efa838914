"""Each precondition, and the cases with nothing to select."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bitwise import awkward
from helpers import check, normal, rewrite
from jax import lax

import cliffless

X = awkward((4, 2000))


def depends_on_itself(x):
    order = jnp.argsort(x)
    return order[:, order[0, 0]]


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (jnp.sort, "mostly_used"),
        (lambda x: (lambda s: (s[:, :3], s))(jnp.argsort(x)), "mostly_used"),
        (lambda x: jnp.argsort(x)[0], "mostly_used"),
        (lambda x: jnp.cumsum(jnp.argsort(x), 1)[:, -3:], "mostly_used"),
        (lambda x: (lambda k, v: (k[:, :3], v))(*lax.sort_key_val(x, -x)), "mostly_used"),
        (lambda x: lax.top_k(x, 2000), "mostly_used"),
        (lambda x: jnp.argsort(x)[:, 100:], "mostly_used"),
        (lambda x: jnp.argsort(x)[:, jnp.argsort(x[0])], "mostly_used"),
        (lambda x: jnp.argsort(x[0, :100])[:3], "too_small"),
        (lambda x: jnp.argsort(x.reshape(-1, 1))[:, :1], "too_small"),
        (lambda x: jnp.argsort(x[:0])[:, :3], "too_small"),
        (lambda x: lax.top_k(x, 0), "empty"),
        (lambda x: jnp.argsort(x.astype(jnp.float8_e4m3fnuz))[:, :3], "dtype"),
        (lambda x: lax.top_k(x.astype(jnp.float8_e5m2), 3)[1], "dtype"),
        (depends_on_itself, "dependency"),
    ],
)
def test_declines(fn, cause):
    outcome = check(fn, X, exact=True)
    assert not outcome.applied("select")
    assert cause in outcome.causes("select")
    jaxpr = jax.make_jaxpr(fn)(X)
    assert rewrite(jaxpr, disable=["array_ops"]) is jaxpr


def test_an_empty_slice():
    check(lambda x: (jnp.sort(x)[:, :0], jnp.argsort(x)[:, np.zeros(0, int)]), X, exact=True)


def test_one_sort_is_selected_beside_one_that_is_declined():
    outcome = check(lambda x: jnp.argsort(x)[:, :3] + jnp.argsort(-x).sum(), X)
    assert [finding.applied for finding in outcome.findings] == [True, False]


def test_a_gradient_that_multiplies_zeros_by_sorted_values_needs_them_all():
    """Zero times an infinity that the loss never looks at is a NaN in stock's gradient."""
    x = normal(4, 2000)
    x[1, 5] = np.inf
    outcome = check(jax.grad(lambda x: (jnp.sort(x) ** 2)[:, :3].sum()), x)
    assert np.isnan(outcome.compiled(x)[1, 5])


def test_an_axis_of_two_to_the_31(x64):
    spec = jax.ShapeDtypeStruct((2**31,), np.int8)
    findings = cliffless.explain(lambda x: jnp.argsort(x)[:5])(spec).findings
    assert {finding.cause for finding in findings} == {"array_size"}


def test_the_longest_axis_costs_no_time_or_memory_to_analyse():
    spec = jax.ShapeDtypeStruct((2**31 - 1,), np.float32)
    report = cliffless.explain(lambda x: (jnp.argsort(x) + 1)[::-1][:5])(spec)
    assert report.findings[0].applied


def test_disable():
    assert check(lambda x: jnp.sort(x)[:, :3], X).applied("select")
    assert check(lambda x: jnp.sort(x)[:, :3], X, disable="select").findings == ()
    inner = cliffless.jit(lambda x: jnp.sort(x)[:, :3], disable="select")
    assert check(lambda x: inner(x)[:, :1], X).findings == ()


def test_no_portable_form_for_the_middle_of_short_rows():
    outcome = check(lambda x: jnp.argsort(x.reshape(-1, 10))[:, 5], X, disable="kernel")
    assert "slower" in outcome.causes("select")


@pytest.mark.parametrize(
    "fn", [lambda x: lax.top_k(x, 8), jnp.median], ids=["own kernel", "radix sort"]
)
def test_what_a_gpu_already_does_well(fn):
    jaxpr = jax.make_jaxpr(fn)(jax.ShapeDtypeStruct((2**22,), np.float32))
    assert rewrite(jaxpr, "cuda") is jaxpr
