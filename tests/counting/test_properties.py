"""Random programs, against XLA's own count."""

import itertools

import jax
import jax.numpy as jnp
from costed import matrices
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import cliffless
from cliffless.counting.iterations import trips_of
from cliffless.counting.model.trips import Loop
from cliffless.jaxpr.formulas import Sweep, real_taps


def unpadded_convolution(a, b):
    swept = lax.conv_general_dilated(a[None, None], b[None, None, :2, :3], (1, 2), "VALID")[0, 0]
    return a.at[: swept.shape[0], : swept.shape[1]].set(swept)


STEPS = [
    jnp.matmul,
    jnp.add,
    jnp.divide,
    jnp.maximum,
    unpadded_convolution,
    lambda a, b: jnp.tanh(a) * jnp.exp(b),
    lambda a, b: jnp.where(a > b, a, jnp.sqrt(b)),
    lambda a, b: a - b.sum(0),
    lambda a, b: a * b.max(),
    lambda a, b: jax.nn.softmax(a) + b.var(1),
    lambda a, b: jax.nn.gelu(a, approximate=False) + jax.nn.sigmoid(b) ** 3,
    lambda a, b: a.T + b.argmax(1),
    lambda a, b: jnp.einsum("ij,ij->i", a, b) * a.astype(jnp.bfloat16),
]


@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9)), min_size=1, max_size=6),
    st.sampled_from([3, 8, 33, 130]),
    st.booleans(),
)
def test_random_loop_free_programs_have_xlas_count(steps, side, differentiate):
    def fn(*values):
        for step, other in steps:
            values += (step(values[-1], values[other % len(values)]),)
        return values[-1].sum()

    jitted = jax.jit(jax.grad(fn, 1) if differentiate else fn)
    cost, xla = (
        cliffless.cost(jitted)(*matrices(side, side)),
        jitted.lower(*matrices(side, side)).compile().cost_analysis(),
    )
    for ours, name in ((cost.flops, "flops"), (cost.transcendentals, "transcendentals")):
        assert abs(ours - xla.get(name, 0)) <= 1e-6 * ours  # XLA adds in float32
    assert cost.unknown == ()


@given(st.builds(Sweep, *[st.integers(1, 9)] * 4, st.integers(-4, 9), *[st.integers(1, 6)] * 2))
def test_random_windows_meet_as_many_inputs_as_enumerating_finds(sweep):
    inputs = {i * sweep.input_dilation for i in range(sweep.inputs)}
    pairs = itertools.product(range(sweep.outputs), range(sweep.window))
    met = (o * sweep.stride - sweep.padding + w * sweep.window_dilation in inputs for o, w in pairs)
    assert real_taps(sweep) == sum(met)


@given(*[st.integers(-9, 9)] * 3, st.sampled_from(["lt", "le", "gt", "ge", "ne"]))
def test_random_counters_stop_where_running_them_does(start, step, limit, comparison):
    goes_on = (getattr(start + i * step, f"__{comparison}__")(limit) for i in range(99))
    expected = next((i for i, yes in enumerate(goes_on) if not yes), None)
    test = getattr(lax, comparison)
    program = jax.make_jaxpr(
        lambda: lax.while_loop(lambda i: test(i, limit), lambda i: i + step, start)
    )
    assert trips_of(Loop(program().eqns[-1], None)) == expected
