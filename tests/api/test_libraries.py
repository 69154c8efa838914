"""`explain`, `cost` and `verify` take the same calls, whoever jitted the function."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import cliffless

X = jnp.ones(4)
PRODUCTS = 2 * (4 * 8 + 8 * 8 + 8 * 4)


def mlp():
    return eqx.nn.MLP(4, 4, 8, 2, key=jax.random.key(0))


def roll_out(model, x, activation="tanh", steps=20):
    return jax.lax.scan(lambda h, _: (getattr(jnp, activation)(model(h)), None), x, length=steps)[0]


class Dynamics(eqx.Module):
    field: eqx.nn.MLP

    @eqx.filter_jit
    def __call__(self, x):
        return roll_out(self.field, x)


def training_step():
    @nnx.jit
    def step(model, optimiser, x):
        loss, slopes = nnx.value_and_grad(lambda model: roll_out(model, x).sum())(model)
        optimiser.update(model, slopes)
        return loss

    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    return step, (model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), X), {}


# The function, its arguments, and the FLOPs of its products.
CALLS = {
    "filter_jit": lambda: (
        eqx.filter_jit(roll_out),
        (mlp(), X, "sin"),
        {"steps": 30},
        30 * PRODUCTS,
    ),
    "module": lambda: (Dynamics(mlp()), (X,), {}, 20 * PRODUCTS),
    "nnx": lambda: (*training_step(), 3 * 20 * 2 * 16),
    "pmap": lambda: (jax.pmap(partial(roll_out, mlp())), (jnp.ones((2, 4)),), {}, 40 * PRODUCTS),
}


@pytest.mark.parametrize("name", CALLS)
def test_all_three_take_it(name):
    fn, args, kwargs, flops = CALLS[name]()
    verified = cliffless.verify(fn, seconds=0)(*args, **kwargs)
    assert verified.ok
    explained = cliffless.explain(fn)(*args, **kwargs)
    assert any(finding.kind == "kernel" and finding.applied for finding in explained.findings)
    assert {f.detail for f in explained.findings} == {f.detail for f in verified.report.findings}
    assert flops <= cliffless.cost(fn)(*args, **kwargs).flops < 1.6 * flops


def test_shapes_stand_for_arrays():
    fn, shapes = eqx.filter_jit(roll_out), eqx.filter_eval_shape(lambda: (mlp(), X))
    assert cliffless.cost(fn)(*shapes).flops == cliffless.cost(fn)(mlp(), X).flops
    assert cliffless.explain(fn)(*shapes).name == "roll_out"


def test_a_librarys_donation_counts():
    x = jnp.ones(10_000)
    kept, donated = (eqx.filter_jit(lambda x: x + 1, donate=how) for how in ("none", "all"))
    peaks = [cliffless.cost(fn)(x).peak_memory for fn in (kept, donated)]
    assert peaks[0] - peaks[1] == x.nbytes


def test_a_mistake_is_raised_and_leaves_jax_as_it_was():
    with pytest.raises(AttributeError, match="nothing"):
        cliffless.cost(eqx.filter_jit(roll_out))(mlp(), X, "nothing")
    assert jax.jit(jnp.sin).lower(X).as_text()


def test_a_trace_that_a_library_makes_only_for_shapes_is_passed_over():
    mapped = eqx.filter_pmap(roll_out, in_axes=(None, 0))
    assert cliffless.cost(mapped)(mlp(), jnp.ones((2, 4))).devices == 2
