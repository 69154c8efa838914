"""`with_cost` and `register_cost`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from costed import BLOCKED, blocked_product, check_declared_costs, layers, matrices, shaped
from helpers import assert_same, check, indrnn, indrnn_args, normal
from jax import lax

import cliffless
from cliffless import with_cost


def opaque(x, method="broadcast_all"):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x, vmap_method=method)


def declared_flops(fn, *shapes, name):
    """The same from the function, from its dump and from its StableHLO."""
    cost, lowered = cliffless.cost(fn)(*shapes), jax.jit(fn).lower(*shapes)
    others = [
        cliffless.cost_of(x)
        for x in (lowered.compile().as_text(), lowered.as_text(debug_info=True))
    ]
    assert {each.by_operation[name].flops for each in (cost, *others)} == {
        cost.by_operation[name].flops
    }
    assert cost.unknown == ()
    assert cost.model_flops == pytest.approx(cost.flops, abs=100)
    return cost.by_operation[name].flops


def test_an_undeclared_call_is_listed_and_the_total_is_a_lower_bound():
    cost = cliffless.cost(lambda a: opaque(a @ a))(*matrices(8))
    (call,) = cost.unknown
    assert (call.kind, cost.flops) == ("call", 1024)
    assert "callback" in call.name
    assert call.source.startswith(__file__)
    assert "lower bound" in str(cost)


@pytest.mark.parametrize("method", ["broadcast_all", "sequential"])
def test_it_holds_under_jit_vmap_and_scan(method):
    def flash(x):
        return opaque(x * 2, method) + 1

    f = with_cost(flash, flops=lambda x: 1000 * x.size)
    inner = jax.jit(f)
    for fn, shape, calls in [
        (f, (8,), 1),
        (lambda x: inner(inner(f(x))), (8,), 3),
        (jax.vmap(jax.vmap(inner)), (2, 3, 8), 6),
        (lambda x: lax.scan(lambda x, _: (f(x), None), x, length=7, unroll=2)[0], (8,), 7),
        (lambda xs: lax.map(jax.vmap(f), xs), (5, 2, 8), 10),
    ]:
        assert declared_flops(fn, shaped(*shape), name="flash") == 8000 * calls


def test_it_replaces_the_count_of_ordinary_operations():
    check_declared_costs(lambda case: jax.jit(case.fn).lower(*case.shapes).compile())
    cost = cliffless.cost(with_cost(layers, flops=7, bytes_accessed=11))(
        shaped(8, 8), shaped(7, 8, 8)
    )
    assert (cost.flops, cost.model_flops, cost.by_operation["layers"].bytes_accessed) == (7, 7, 11)


def test_it_covers_a_loop_that_depends_on_data():
    def solve(a):
        return lax.while_loop(lambda a: a[0, 0] > 1, lambda a: a @ a, a)

    f = with_cost(solve, flops=5000)
    assert declared_flops(f, *matrices(8), name="solve") == 5000
    assert declared_flops(lambda xs: lax.map(f, xs), shaped(3, 8, 8), name="solve") == 15000


def test_it_covers_a_pallas_kernel():
    f = with_cost(lambda x, y: blocked_product(x, y, interpret=True), flops=4000)
    cost = cliffless.cost(jax.vmap(f, (0, None)))(shaped(3, 512, 128), BLOCKED.shapes[1])
    assert cost.by_operation["lambda"].flops == cost.model_flops == 12000


def test_the_outer_of_two_decides():
    inner = with_cost(opaque, flops=10)

    def outer(x):
        return inner(inner(x))

    assert cliffless.cost(with_cost(outer, flops=500))(shaped(4)).flops == 500


@pytest.mark.parametrize("remat", [False, True])
def test_the_backward_pass_declares_its_own(remat):
    def backward(x, slope):
        return (opaque(x * slope),)

    attend = jax.custom_vjp(lambda x: opaque(x))
    attend.defvjp(lambda x: (opaque(x), opaque(x + 1)), with_cost(backward, flops=25_000))
    f = with_cost(attend, flops=10_000)
    loss = jax.value_and_grad(lambda x: jax.vmap(jax.checkpoint(f) if remat else f)(x).sum())
    cost = cliffless.cost(loss)(shaped(2, 4))
    assert cost.by_operation["backward"].flops == 50_000
    assert cost.model_flops == pytest.approx(70_000, abs=20)
    assert cost.unknown == ()
    assert_same(
        jax.jit(loss)(normal(2, 4)),
        jax.value_and_grad(lambda x: jax.vmap(attend)(x).sum())(normal(2, 4)),
    )


def test_an_undeclared_backward_pass_is_counted_from_its_operations():
    f = with_cost(jnp.matmul, flops=10)
    cost = cliffless.cost(jax.value_and_grad(lambda a, b: f(a, b)[0, 0], (0, 1)))(*matrices(64, 64))
    assert cost.flops == cost.model_flops == 10 + 4 * 64**3


def program_text(fn, *args):
    """The compiled operations, without names, metadata or marks."""
    text = jax.jit(fn).lower(*args).compile().as_text()
    return sorted(re.findall(r"= (\S+ [\w-]+)\(", text))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: jax.vmap(f, (0, None)),
        lambda f: jax.grad(lambda x, w: f(x, w).sum(), (0, 1)),
        lambda f: jax.grad(
            lambda x, w: lax.scan(lambda x, _: (f(x, w), None), x, length=3)[0].sum(), 1
        ),
        lambda f: jax.grad(
            lambda x, w: jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable)(x, w).sum()
        ),
        lambda f: lambda x, w: jax.jvp(f, (x, w), (w, x)),
        lambda f: jax.hessian(lambda x, w: f(x, w).sum()),
    ],
)
def test_neither_the_results_nor_the_compiled_program_change(transform):
    def layer(x, w):
        return jnp.tanh(x @ w) * x

    args, plain, declared = (
        (normal(4, 4), normal(4, 4, seed=1)),
        transform(layer),
        transform(with_cost(layer, flops=1)),
    )
    assert_same(jax.jit(declared)(*args), jax.jit(plain)(*args), exact=True)
    assert_same(declared(*args), plain(*args), exact=True)
    assert program_text(declared, *args) == program_text(plain, *args)


def test_the_passes_still_reach_inside():
    outcome = check(with_cost(indrnn, flops=1), *indrnn_args(steps=40))
    assert outcome.applied("reroll")
    assert outcome.applied("kernel")


def test_static_values_trees_keys_and_references_pass_through():
    def fn(state, key, *, times, label):
        noise = jax.random.normal(key, state["x"].shape)
        return {"x": [state["x"] * noise for _ in range(times)], "label": label, "n": times}

    f = with_cost(fn, flops=lambda state, key, times, label: times * state["x"][0] * 1000)

    def caller(x):
        result = f({"x": x}, jax.random.key(0), times=2, label="text")
        assert (result["label"], result["n"]) == ("text", 2)
        total = jax.new_ref(x)
        with_cost(lambda: total.__setitem__(..., total[...] + result["x"][1]), flops=1)()
        return total[...]

    assert cliffless.cost(caller)(shaped(3)).model_flops == 6001


def test_a_result_that_does_not_move_is_not_differentiated():
    f = with_cost(lambda x, y: (x * 2, y + 1, jnp.argmax(x)), flops=1)

    def loss(x, y):
        doubled, fixed, at = f(x, y)
        return (doubled * opaque(fixed))[at]

    np.testing.assert_allclose(
        jax.jit(jax.grad(loss))(jnp.ones(2), jnp.zeros(2)), [2 * np.sin(1), 0], 1e-6
    )


@pytest.mark.parametrize("flops", [-1, float("nan"), "many", None, lambda x: -5, lambda x: x])
def test_a_bad_figure(flops):
    with pytest.raises((TypeError, ValueError), match="flops must be"):
        jax.jit(with_cost(jnp.sin, flops=flops))(1.0)


@pytest.fixture
def foreign_call():
    """It has no handler here, as when the program is meant for another machine."""
    yield lambda x: jax.ffi.ffi_call("foreign", x)(x, rounds=np.int32(7))
    cliffless.register_cost("foreign", None)


def test_a_program_that_does_not_compile_is_counted_as_written(foreign_call):
    cost = cliffless.cost(lambda a: foreign_call(a @ a))(*matrices(8))
    assert (cost.flops, [call.name for call in cost.unknown]) == (1024, ["foreign"])
    assert "did not compile" in cost.notes[0]
    assert cliffless.cost(with_cost(foreign_call, flops=9))(*matrices(8)).flops == 9


def test_a_registered_rule_serves_both_counts(foreign_call):
    cliffless.register_cost("foreign", lambda call: call.config["rounds"] * call.results[0].size)
    cost = cliffless.cost(foreign_call)(shaped(10))
    assert (cost.flops, cost.model_flops, cost.bytes_accessed, cost.unknown) == (70, 70, 80, ())
    cliffless.register_cost("foreign", lambda call: {"transcendentals": 3, "bytes_accessed": 5})
    cost = cliffless.cost(foreign_call)(shaped(10))
    assert (cost.flops, cost.transcendentals, cost.bytes_accessed) == (0, 3, 5)
    cliffless.register_cost("foreign", lambda call: None)
    assert cliffless.cost(foreign_call)(shaped(10)).is_lower_bound


@pytest.mark.parametrize("answer", [-1, "3", {"flop": 3}])
def test_a_bad_rule_is_named(foreign_call, answer):
    cliffless.register_cost("foreign", lambda call: answer)
    with pytest.raises((TypeError, ValueError), match="The rule for foreign"):
        cliffless.cost(foreign_call)(shaped(10))
    with pytest.raises(TypeError, match="A rule is a function"):
        cliffless.register_cost("foreign", answer)
