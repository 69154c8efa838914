"""The loops that `reroll` must roll. Each runs as a kernel where it can, and as a plain scan."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check, indrnn, indrnn_args, indrnn_scan, normal, rewrite

from cliffless.perf.effort import effort_of

STEPS = 32
X, W = indrnn_args(STEPS)
LOOPS = []


def loop(fn):
    LOOPS.append(fn)
    return fn


def states_of(x, w):
    h, states = x[0], []
    for t in range(len(x)):
        h = jnp.tanh(x[t] + w * h)
        states.append(h)
    return states


loop(indrnn)


@loop
def only_the_last_state(x, w):
    return states_of(x, w)[-1]


@loop
def iterates_over_rows(x, w):
    h = x[0]
    for row in x:
        h = jnp.sin(h * w) + row
    return h


@loop
def zips_precomputed_rows(x, w):
    h = x[0]
    for a, b in zip([x[t] for t in range(len(x))], jnp.split(2 * x, len(x)), strict=True):
        h = jnp.sin(h * w + a) * b[0]
    return h


@loop
def reads_a_middle_axis(x, w):
    x, h, states = x.swapaxes(0, 1), x[0], []
    for t in range(x.shape[1]):
        h = jnp.tanh(x[:, t] + w * h)
        states.append(h)
    return jnp.stack(states, axis=1), h


@loop
def reads_two_moving_axes_and_windows(x, w):
    h = w
    for t in range(1, len(x) - 2):
        h = jnp.tanh(h * x[t, t % 3] + x[t - 1, 1] + x[t : t + 2].sum((0, 1)) * w)
    return h


@loop
def reads_irregular_rows(x, w):
    h = w
    for t in np.random.default_rng(0).integers(0, len(x), 40).tolist():
        h = jnp.tanh(h * w + x[t])
    return h


@loop
def reads_a_moving_part_of_a_carry(x, w):
    h = x[:, 0]
    for t in range(len(x)):
        h = jnp.tanh(h + h[t] * w)
    return h


@loop
def runs_backwards(x, w):
    total, returns = x[0], []
    for t in reversed(range(len(x))):
        total = x[t] + 0.9 * total
        returns.insert(0, total)
    return jnp.stack(returns)


@loop
def starts_from_a_python_scalar(x, w):
    h, total, states = 0.0, 0.0, []
    for row in x:
        h = jnp.tanh(row + 0.5 * h)
        total += (h * w).mean()
        states.append(h)
    return total, jnp.array(states)


@loop
def keeps_a_weak_type(x, w):
    h = jnp.sin(1.0)
    for t in range(len(x)):
        h = jnp.sin(h + t)
    return h


@loop
def has_constants_that_vary(x, w):
    total = jnp.zeros_like(w)
    for i in range(len(x)):
        total = total + jnp.where(w > i / 50, jnp.sin((2.0 * i + 1) * w) / (i + 1), -float(i))
    return total


@loop
def has_numpy_constants(x, w):
    h = w
    for t in range(len(x)):
        h = jnp.tanh(h * np.full(8, 0.5, np.float32) + np.cos(np.arange(8, dtype=np.float32) * t))
    return h


@loop
def tells_the_zeros_apart(x, w):
    return jnp.stack([jnp.tanh(w) / (-0.0 if t == 7 else 0.0) + x[t, 0] for t in range(len(x))])


@loop
def carries_from_three_steps_back(x, w):
    a, b, c = x[0], x[1], x[2]
    for t in range(len(x)):
        a, b, c = b, c, jnp.tanh(a * w - b + x[t])
    return a, b, c


@loop
def swaps_its_carries(x, w):
    a, b = x[0], x[1]
    for t in range(len(x)):
        a, b = jnp.cos(b + x[t]), jnp.sin(a * w)
    return a, b


@loop
def lets_values_escape_from_the_middle(x, w):
    states = states_of(x, w)
    return states[0], states[11] * 2, states[-2], states[-1]


@loop
def lets_an_intermediate_escape(x, w):
    h = x[0]
    for t in range(len(x)):
        before = x[t] + w * h
        h = jnp.tanh(before)
        if t == 9:
            kept = before
    return h, kept, before


@loop
def uses_an_early_state_in_every_later_step(x, w):
    h = first = jnp.tanh(x[0] + w * x[0])
    for t in range(1, len(x)):
        h = jnp.tanh(x[t] + first * h)
    return h


@loop
def gathers_in_every_way(x, w):
    states = states_of(x, w)
    return (
        jnp.array(states),
        jnp.stack(states, axis=-1),
        jnp.stack([x[0], *states, x[1]], axis=1),
        jnp.stack(states[::-1]),
        jnp.stack(states[3::4]),
        jnp.concatenate(states),
        jnp.concatenate(states, axis=1),
        jnp.concatenate([h[:, None] for h in states], axis=1),
        jnp.vstack(states),
    )


@loop
def gathers_rows_of_vectors_and_scalars(x, w):
    vectors, scalars = states_of(x[:, 0], w), states_of(x[:, 0, 0], w[0])
    return jnp.vstack(vectors), jnp.column_stack(vectors), jnp.hstack(scalars), jnp.array(scalars)


@loop
def gathers_two_values_per_step(x, w):
    h, both = x[0], []
    for t in range(len(x)):
        both.append(x[t] + w * h)
        both.append(h := jnp.tanh(both[-1]))
    return jnp.stack(both)


@loop
def gathers_pairs(x, w):
    a, b, path = w[0], w[1], []
    for t in range(len(x)):
        a, b = jnp.sin(b + x[t, 0, 0]), a * 0.5
        path.append([a, b])
    return jnp.array(path)


@loop
def feeds_a_second_loop(x, w):
    h, outputs = x[0], []
    for state in states_of(x, w):
        h = jnp.sin(state - h * 0.5)
        outputs.append(h)
    return jnp.stack(outputs)


@loop
def feeds_a_python_sum(x, w):
    h, losses = x[0], []
    for row in x:
        h = jnp.tanh(h * w + row)
        losses.append((h * h).mean())
    return sum(losses)


@loop
def shares_a_cell_between_layers(x, w):
    weights, hidden = [w, w * 0.5, -w], [x[0]] * 3
    for h in x:
        for layer, weight in enumerate(weights):
            h = hidden[layer] = jnp.tanh(h + weight * hidden[layer])
    return hidden


@loop
def alternates_between_two_steps(x, w):
    h, states = x[0], []
    for t in range(len(x)):
        h = jnp.tanh(h + x[t]) if t % 2 else jnp.sin(h * w)
        states.append(h)
    return jnp.stack(states)


@loop
def multiplies_matrices(x, w):
    matrix, h, states = jnp.outer(w, w[::-1]), x[0], []
    for row in x:
        h = jax.nn.relu(h @ matrix + row) / 2
        states.append(jax.nn.softmax(h))
    return jnp.stack(states)


@loop
def splits_a_key(x, w):
    key, draws = jax.random.key(0), []
    for _ in range(len(x)):
        key, subkey = jax.random.split(key)
        draws.append(jax.random.randint(subkey, (3,), 0, 100))
    return key, subkey, jnp.stack(draws)


@loop
def updates_an_array(x, w):
    level = jnp.zeros_like(x)
    for t in range(1, len(x)):
        level = level.at[t].set(w * level[t - 1] + x[t])
    return level


@loop
def computes_with_integers_and_booleans(x, w):
    state, flags = (w * 100).astype(jnp.uint32), []
    for t in range(len(x)):
        state = (state * 1664525 + t) ^ (state >> (t % 5 + 1))
        flags.append(state % 3 == 0)
    return state, jnp.stack(flags)


@loop
def computes_with_complex_numbers(x, w):
    z = w + 1j
    for t in range(len(x)):
        z = jnp.exp(1j * t) * z * 0.5 + x[t, 0]
    return z


@loop
def is_a_scan_with_unroll_true(x, w):
    return indrnn_scan(x, w, unroll=True, reverse=True)


@loop
def sits_inside_other_constructs(x, w):
    def body(h):
        return jax.checkpoint(jax.jit(lambda h: states_of(x + h, w)[-1]))(h)

    return jax.lax.cond(
        w[0] < 9, lambda: jax.lax.fori_loop(0, 2, lambda _, h: body(h), x[0]), lambda: x[1]
    )


@pytest.mark.parametrize("disable", [(), ("kernel",)], ids=["kernel", "scan"])
@pytest.mark.parametrize("fn", LOOPS)
def test_rolls_and_gives_stock_results(fn, disable):
    assert check(fn, X, W, eager=True, disable=disable).applied("reroll")


@pytest.mark.parametrize("fn", [fn for fn in LOOPS if fn is not reads_irregular_rows])
def test_program_size_does_not_depend_on_the_steps(fn):
    def size(steps):
        return effort_of(rewrite(jax.make_jaxpr(fn)(*indrnn_args(steps))).eqns).equations

    assert size(192) <= size(64)  # a longer loop inside another may become a kernel


@pytest.mark.applies("reroll")
@pytest.mark.parametrize("fn", [indrnn, runs_backwards, lets_values_escape_from_the_middle])
def test_rewriting_twice_changes_nothing_more(fn):
    for disable in ((), ("kernel",)):
        once = rewrite(jax.make_jaxpr(fn)(X, W), disable=disable)
        assert rewrite(once, disable=disable) is once


def test_equals_the_compiled_stock_program():
    assert check(indrnn, X, W).applied("kernel")


@pytest.mark.parametrize("fn", [indrnn, multiplies_matrices, is_a_scan_with_unroll_true])
def test_under_grad(fn):
    def loss(x, w):
        return (fn(x, w) ** 2).sum()

    assert check(jax.grad(loss, 1), X, W, eager=True).applied("reroll")
    check(jax.grad(loss, (0, 1)), X[:16], W, eager=True)


@pytest.mark.parametrize("fn", [indrnn, runs_backwards, iterates_over_rows, gathers_in_every_way])
@pytest.mark.parametrize("axis", [0, 3])
def test_under_vmap(fn, axis):
    batch = np.stack([X, X + 1, -X], axis)
    assert check(jax.vmap(fn, (axis, None)), batch, W, eager=True).applied("reroll")


def test_with_64_bit_types(x64):
    x, w = X.astype(np.float64), W.astype(np.float64)
    for fn in (reads_two_moving_axes_and_windows, has_constants_that_vary, runs_backwards):
        assert check(fn, x, w, eager=True).applied("reroll")


@pytest.mark.parametrize("fn", [states_of, runs_backwards, starts_from_a_python_scalar])
def test_inputs_that_are_separate_arguments(fn):
    assert check(fn, list(X), W, eager=True).applied("reroll")


@pytest.mark.parametrize("order", [1, -1])
def test_a_kernel_reads_and_writes_lists_without_stacking_them(order):
    x, w = indrnn_args(40, (100, 130))
    outcome = check(lambda x, w: states_of(x[::order], w), list(x), w, eager=True)
    assert outcome.applied("kernel")
    assert outcome.temporary_bytes < x[0].nbytes


def test_lists_that_are_donated_or_only_partly_used():
    x, w = indrnn_args(40, (10, 13))
    assert check(states_of, list(x), w, eager=True, donate_argnums=0).applied("kernel")
    assert check(lambda x, w: states_of(x, w)[::-2], x, w, eager=True).applied("kernel")


def test_rolls_a_nest_whose_outer_step_is_long():
    def nest(x, w):
        h = x[0]
        for outer in range(10):
            for inner in range(80):
                h = jnp.tanh(x[(outer + inner) % len(x)] + w * h)
            h = h / (1 + jnp.abs(h).max())
        return h

    outcome = check(nest, X, W, eager=True)
    assert len(outcome.applied("reroll")) == 2
    assert outcome.operations < 80


@pytest.mark.parametrize("outer", ["scan", "python"])
def test_a_short_inner_loop_stays_inside_the_outer_loops_kernel(outer):
    def step(h, row):
        for _ in range(30):
            h = h + 0.01 * jnp.sin(row - h)
        return h, h

    def fn(x):
        if outer == "scan":
            return jax.lax.scan(step, x[0], x)[1]
        h = x[0]
        return jnp.stack([h := step(h, x[t])[0] for t in range(len(x))])

    outcome = check(fn, X, eager=True)
    assert len(outcome.applied("kernel")) == 1
    assert "stablehlo.while" not in outcome.lowered.as_text()
    assert check(fn, X, eager=True, disable=["kernel"]).applied("reroll")


def test_one_step_that_differs_splits_the_loop():
    def fn(x, w):
        h = x[0]
        for t in range(len(x)):
            h = jnp.tanh(x[t] + w * h) if t != 30 else jnp.tanh(x[t] + h * h)
        return h

    assert len(check(fn, *indrnn_args(64), eager=True).applied("reroll")) == 2


@pytest.mark.parametrize("kept", [slice(9, None, 10), [3, 20, 21, 70, 71, 150, 199]])
def test_sparse_snapshots_do_not_store_every_step(kept):
    def fn(h, w):
        states = [h := jnp.tanh(h * w + 0.1) for _ in range(200)]
        return jnp.stack([states[i] for i in np.arange(200)[kept]])

    outcome = check(fn, normal(4096), normal(4096, seed=1) * 0.3, eager=True)
    assert outcome.applied("reroll")
    assert outcome.temporary_bytes < 30 * 4096 * 4


def four_layers(x, w):
    for _ in range(4):
        h = jnp.zeros_like(x[0])
        x = [h := jnp.tanh(row + w * h) for row in x]
    return jnp.stack(x)


@pytest.mark.parametrize("fn", [indrnn, runs_backwards, reads_a_middle_axis, four_layers])
def test_reads_and_stacks_without_a_copy(fn):
    x, w = indrnn_args(100, (64, 64))
    assert check(fn, x, w, eager=True).temporary_bytes < x.nbytes / 10
