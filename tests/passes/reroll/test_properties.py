"""Random Python loops against stock JAX. They use integers, so any slip changes the bits."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, check
from hypothesis import event, given, settings
from hypothesis import strategies as st
from jax import lax

import cliffless

REGISTERS = 4
X = np.random.default_rng(0).integers(-999, 999, (64, 5), dtype=np.int32)

OPERATIONS = {
    "add": lambda a, b, t, x, rows: a * 3 + b,
    "xor": lambda a, b, t, x, rows: a ^ (b >> 3),
    "move": lambda a, b, t, x, rows: b,
    "constant": lambda a, b, t, x, rows: a * (2 * t + 1) - 7,
    "array": lambda a, b, t, x, rows: a + np.arange(5, dtype=np.int32) * t,
    "read": lambda a, b, t, x, rows: a - x[t],
    "read backwards": lambda a, b, t, x, rows: a + x[-1 - t],
    "read a cell": lambda a, b, t, x, rows: a + x[(5 * t) % 64, t % 5],
    "row": lambda a, b, t, x, rows: a ^ rows[t],
    "cycle": lambda a, b, t, x, rows: a + rows[t % 3] // 2,
    "where": lambda a, b, t, x, rows: jnp.where(a > b, a - b, t),
    "reduce": lambda a, b, t, x, rows: a + b.sum(),
    "branch": lambda a, b, t, x, rows: lax.cond(a[0] > b[1], lambda: a - t, lambda: b ^ x[t]),
    "call": lambda a, b, t, x, rows: jax.jit(lambda a: a * (t // 20) + x[t])(a),
    "one odd constant": lambda a, b, t, x, rows: lax.cond(
        a[0] > 0, lambda: b + (t == 17), lambda: a
    ),
    "inner loop": lambda a, b, t, x, rows: functools.reduce(
        lambda a, j: a * 3 + (b ^ j), range(t // 2), a
    ),
    "set": lambda a, b, t, x, rows: a.at[t % 5].set(b[(t + 1) % 5]),
    "element": lambda a, b, t, x, rows: a - b[t % 5],
}
GATHERS = {
    "list": list,
    "stack": jnp.stack,
    "stack across": lambda values: jnp.stack(values, axis=1),
    "array": jnp.array,
    "concatenate": jnp.concatenate,
    "reversed": lambda values: jnp.stack(values[::-1]),
    "sum": sum,
}

register = st.integers(0, REGISTERS - 1)
instruction = st.tuples(st.sampled_from(list(OPERATIONS)), register, register, register)


@dataclass
class Loop:
    steps: int
    body: list
    odd_steps: dict  # step -> the instruction that replaces the first
    recorded: list  # (position in the body, which steps)
    gather: str


which_steps = st.one_of(
    st.just(range(64)),
    st.builds(range, st.integers(0, 9), st.integers(10, 64), st.integers(1, 4)),
    st.sets(st.integers(0, 40), max_size=6),
)
loops = st.builds(
    Loop,
    steps=st.integers(24, 64),
    body=st.lists(instruction, min_size=2, max_size=6),
    odd_steps=st.dictionaries(st.integers(0, 40), instruction, max_size=2),
    recorded=st.lists(st.tuples(st.integers(0, 5), which_steps), max_size=2),
    gather=st.sampled_from(list(GATHERS)),
)


def run(program, results, x):
    rows = list(x)
    registers, outputs = rows[:REGISTERS], []
    for loop in program:
        recorded = []
        for t in range(loop.steps):
            body = [loop.odd_steps.get(t, loop.body[0]), *loop.body[1:]]
            for position, (name, target, a, b) in enumerate(body):
                registers[target] = OPERATIONS[name](registers[a], registers[b], t, x, rows)
                for where, steps in loop.recorded:
                    if where % len(body) == position and t in steps:
                        recorded.append(registers[target])
        if recorded:
            outputs.append(GATHERS[loop.gather](recorded))
            rows = (recorded + rows)[:64]  # the next loop reads this one's values
    return [registers[i] for i in sorted(results)], outputs


def evaluated(program, results, x):
    """Eagerly, each closure would be compiled by itself."""
    with jax.disable_jit(not isinstance(x, jax.core.Tracer)):
        return run(program, results, x)


@pytest.mark.applies("reroll")
@given(st.lists(loops, min_size=1, max_size=2), st.sets(register, min_size=1), st.booleans())
def test_random_loops(program, results, kernels):
    disable = () if kernels else ("kernel",)
    outcome = check(functools.partial(evaluated, program, results), X, eager=True, disable=disable)
    event(f"rolled: {bool(outcome.applied('reroll'))}, kernel: {bool(outcome.applied('kernel'))}")


READS = [
    lambda x, t: x[t],
    lambda x, t: x[-1 - t],
    lambda x, t: x[2 * t % 64],
    lambda x, t: x[t : t + 2].sum(0),
    lambda x, t: x[t // 3, t % 5],
]
CELLS = [
    lambda h, row: row - h,
    lambda h, row: jax.nn.relu(h - row) - 1,
    lambda h, row: jnp.where(h > row, row, h + 1),
    lambda h, row: jnp.maximum(h[::-1] - 0.5, 2 * row),
    jax.checkpoint(lambda h, row: jnp.abs(h - row) - 2),
]


@pytest.mark.applies("reroll")
@given(
    st.lists(st.tuples(st.sampled_from(READS), st.sampled_from(CELLS)), min_size=1, max_size=3),
    st.integers(20, 60),
    which_steps,
    st.booleans(),
)
@settings(max_examples=settings().max_examples // 2)
def test_random_gradients(body, steps, recorded, is_outside):
    """Small whole numbers and halves add exactly, in any order."""

    def loss(x):
        h, kept = x[0], []
        for t in range(steps):
            for read, cell in body:
                h = cell(h, read(x, t))
            kept += [h] * (t in recorded)
        return jnp.stack([*kept, h]).sum()

    x = (X % 7).astype(np.float32)
    if is_outside:
        assert_same(jax.grad(cliffless.jit(loss))(jnp.asarray(x)), jax.grad(loss)(x))
    else:
        event(f"rolled: {len(check(jax.grad(loss), x, eager=True).applied('reroll'))}")
