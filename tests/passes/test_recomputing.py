"""`grad` outside the jit gets the rewrites that it gets inside."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, normal

import cliffless


def energy(points):
    return jax.lax.rsqrt(((points[:, None] - points[None]) ** 2).sum(-1) + 1).mean()


def recomputes(fn, x, **options):
    _, backward = jax.vjp(cliffless.jit(fn, **options), x)
    text = str(jax.make_jaxpr(backward)(1.0))
    return "remat" in text or "checkpoint" in text


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (jnp.sort(x.ravel() ** 2)[-10:] ** 2).sum(),
        lambda x: jnp.median(jnp.abs(x), axis=0).sum(),
        lambda x: jax.jit(lambda y: jnp.quantile(y, jnp.array([0.1, 0.9])))(jnp.sin(x)).sum(),
        lambda x: jax.vmap(lambda row: jax.nn.relu(jnp.sort(row))[-3:].sum(), 1)(x).sum(),
    ],
)
def test_no_sort_stays_whole(fn, found):
    x = normal(2000, 3)
    assert_same(jax.value_and_grad(cliffless.jit(fn))(x), jax.value_and_grad(jax.jit(fn))(x))
    assert [each.applied for each in found if each.kind == "select"] == [True, True]


def test_nothing_is_kept_for_all_pairs():
    x = normal(600, 3)
    _, backward = jax.vjp(cliffless.jit(energy), x)
    assert max(np.size(leaf) for leaf in jax.tree.leaves(backward)) <= x.size
    assert_same(backward(1.0), jax.vjp(jax.jit(energy), x)[1](1.0))


def test_nans_second_derivatives_and_batches_are_stocks():
    def fn(x):
        return (jnp.sqrt(jnp.sort(x))[-4:] ** 3).sum()

    x = np.abs(np.round(normal(3000), 1))
    for transform in (jax.grad, lambda f: jax.grad(lambda x: jax.grad(f)(x + 1).std())):
        assert_same(transform(cliffless.jit(fn))(x), transform(jax.jit(fn))(x))
    ours, stock = (jax.vmap(jax.grad(jit(fn))) for jit in (cliffless.jit, jax.jit))
    assert_same(ours(np.stack([x, x + 1])), stock(np.stack([x, x + 1])))


def test_a_custom_derivative_of_a_sort_is_kept():
    @jax.custom_vjp
    def least(x):
        return jnp.sort(x)[0]

    least.defvjp(lambda x: (least(x), x), lambda x, g: (g * x,))
    x = normal(3000)
    assert_same(jax.grad(cliffless.jit(least))(x), jnp.asarray(x))


def test_nothing_is_computed_twice_without_a_cure():
    x, least = normal(3000), lambda x: jnp.sort(x)[0]
    assert recomputes(least, x)
    assert not recomputes(least, x, disable="select")
    assert not recomputes(least, x[:20])
    assert not recomputes(lambda x: (jnp.sort(x) * x).sum(), x)
    assert not recomputes(
        lambda x: jnp.linalg.slogdet(jnp.exp(-abs(x[:400, None] - x[:400])))[1], x
    )
