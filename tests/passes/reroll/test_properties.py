"""Random Python loops against stock JAX. They use integers, so any slip changes the bits."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from helpers import check
from hypothesis import event, given
from hypothesis import strategies as st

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


@given(st.lists(loops, min_size=1, max_size=2), st.sets(register, min_size=1), st.booleans())
def test_random_loops(program, results, kernels):
    disable = () if kernels else ("kernel",)
    outcome = check(lambda x: run(program, results, x), X, eager=True, disable=disable)
    event(f"rolled: {bool(outcome.applied('reroll'))}, kernel: {bool(outcome.applied('kernel'))}")
