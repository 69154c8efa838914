"""Gradients of unrolled loops, with `grad` inside and outside the jit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, check, normal, rewrite, run_python

import cliffless
from benchmarks.programs.rolling import indexed_gradient, recurrence_args

W = 0.3 * normal(8, 8)


def recurrence(read, cell=jnp.tanh, wrap=lambda f: f):
    def loss(x, w):
        h, states = jnp.zeros((4, 8)), []
        for t in range(x.shape[0] // 2 - 2):
            h = wrap(lambda h, t=t: cell(read(x, t) + h @ w))(h)
            states.append(h)
        return (jnp.stack(states) ** 2).mean()

    return loss


def filled(x, w):
    y = jnp.zeros_like(x)
    for t in range(2, len(x) // 2):
        y = y.at[t].set(jnp.tanh(y[t - 1] @ w + y[t - 2] / 2 + x[t]))
    return (y**2).mean()


LOSSES = {
    "rows": recurrence(lambda x, t: x[t + 1]),
    "backwards": recurrence(lambda x, t: x[-1 - t]),
    "strided": recurrence(lambda x, t: x[2 * t]),
    "overlapping": recurrence(lambda x, t: x[t] * x[t + 1]),
    "windows": recurrence(lambda x, t: x[t : t + 3].sum(0)),
    "cells": recurrence(lambda x, t: x[t, t % 4]),
    "relu": recurrence(lambda x, t: x[t], jax.nn.relu),
    "remat": recurrence(lambda x, t: x[t] / (t + 1), wrap=jax.checkpoint),
    "inner jit": recurrence(lambda x, t: x[t] * t, wrap=jax.jit),
    "filled": filled,
}


def size_of(jaxpr):
    return str(jaxpr).count(" = ")


@pytest.mark.parametrize("name", LOSSES)
def test_the_program_does_not_grow_with_the_steps(name):
    gradient = jax.value_and_grad(LOSSES[name], (0, 1))
    assert len(check(gradient, normal(64, 4, 8), W, eager=True).applied("reroll")) >= 2
    short, long = (rewrite(jax.make_jaxpr(gradient)(normal(n, 4, 8), W)) for n in (64, 128))
    assert size_of(long) <= 1.2 * size_of(short)


def test_a_sequence_along_another_axis_and_under_vmap():
    def loss(x, w):
        h = x[:, 0]
        for t in range(1, 40):
            h = jnp.tanh(x[:, t] + h @ w)
        return h.sum() + (x**2).sum()

    gradient = jax.vmap(jax.grad(loss), (0, None))
    assert check(gradient, normal(3, 4, 40, 8), W, eager=True).operations < 200


def test_work_and_memory_are_linear_in_the_steps():
    short, long = (
        cliffless.cost(cliffless.jit(indexed_gradient))(*recurrence_args(n, 8, 64))
        for n in (30, 150)
    )
    assert long.bytes_accessed < 5.5 * short.bytes_accessed
    assert long.peak_memory < 5.5 * short.peak_memory


def test_only_the_state_is_stacked_for_the_backward_pass():
    def loss(x, w):
        h = x[0]
        for t in range(1, 40):
            h = jax.nn.sigmoid(x[t] + h @ w)
        return h.sum()

    x = normal(40, 256, 64)
    outcome = check(jax.grad(loss, 1), x, normal(64, 64) / 8, eager=True)
    assert len(outcome.applied("reroll")) == 2
    assert outcome.temporary_bytes < 1.3 * x.nbytes


def residuals_of(fn, *args):
    return len(jax.tree.leaves(jax.vjp(cliffless.jit(fn), *map(jnp.asarray, args))[1]))


@pytest.mark.parametrize("name", ["rows", "backwards", "relu"])
def test_outside_the_jit_the_residuals_come_stacked(name):
    args = normal(84, 4, 8), W
    assert residuals_of(LOSSES[name], *args) < 16
    for transform in (
        lambda f: jax.grad(f, (0, 1)),
        lambda f: jax.grad(lambda x, w: jax.grad(f, 1)(x, w).sum()),
    ):
        assert_same(transform(cliffless.jit(LOSSES[name]))(*args), transform(LOSSES[name])(*args))


def test_outside_the_jit_reads_with_a_quadratic_gradient_stay_unrolled():
    assert residuals_of(LOSSES["strided"], normal(44, 4, 8), W) >= 20


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_outside_the_jit_each_step_keeps_its_own_derivative(kind):
    def scaled(factor):
        if kind == "jvp":
            same = jax.custom_jvp(lambda x: x)
            same.defjvps(lambda t, *_: factor * t)
        else:
            same = jax.custom_vjp(lambda x: x)
            same.defvjp(lambda x: (x, None), lambda _, t: (factor * t,))
        return same

    def fn(x):
        return jnp.stack([x := scaled(1 + (t == 7))(x + 1) for t in range(30)])[-1]

    assert jax.grad(cliffless.jit(fn))(np.float32(0)) == 2


def test_inside_a_stock_jit_on_one_device():
    script = """
import cliffless, jax
from helpers import assert_same, indrnn, indrnn_args
gradient = lambda f: jax.grad(lambda *args: f(*args).sum(), (0, 1))
args = indrnn_args(60)
ours = jax.jit(gradient(cliffless.jit(indrnn, strict=True)))
assert_same(ours(*args), gradient(indrnn)(*args))
print(ours.lower(*args).as_text().count("stablehlo."))
"""
    assert int(run_python("-c", script).stdout) < 150
