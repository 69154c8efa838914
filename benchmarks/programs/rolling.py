"""Unrolled loops of the shapes that real programs have. Each peer is the loop written as a scan."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from benchmarks.program import Program
from benchmarks.programs.loops import indrnn_numpy

BOTH = ("reroll", "kernel")


def draw(*shape: int, scale: float = 1.0) -> np.ndarray:
    return scale * np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def python_scan(step: Any, carry: Any, xs: jax.Array) -> Any:
    """`lax.scan` as people write it."""
    outputs = []
    for t in range(len(xs)):
        carry, output = step(carry, xs[t])
        outputs.append(output)
    return carry, None if output is None else jnp.stack(outputs)


def lstm_gradient(params: Any, xs: jax.Array, targets: jax.Array, scan: Any = python_scan) -> Any:
    def loss(params: Any) -> jax.Array:
        def step(state: Any, x: jax.Array) -> Any:
            gates = x @ params["wx"] + state[0] @ params["wh"] + params["b"]
            write, forget, show, new = jnp.split(gates, 4, axis=-1)
            c = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(write) * jnp.tanh(new)
            h = jax.nn.sigmoid(show) * jnp.tanh(c)
            return (h, c), h

        return jnp.mean((scan(step, (jnp.zeros(targets.shape[1:]),) * 2, xs)[1] - targets) ** 2)

    return jax.value_and_grad(loss)(params)


def lstm_args() -> tuple[Any, ...]:
    params = {"wx": draw(16, 128, scale=0.2), "wh": draw(32, 128, scale=0.2), "b": draw(128) / 10}
    return params, draw(50, 8, 16), draw(50, 8, 32)


def indexed_gradient(x: jax.Array, weight: jax.Array, scan: Any = python_scan) -> Any:
    def loss(x: jax.Array, weight: jax.Array) -> jax.Array:
        def step(state: Any, row: jax.Array) -> Any:
            h = jax.nn.relu(row + weight * state[0])
            return (h, state[1] + (h**2).mean()), None

        return scan(step, (jnp.zeros_like(x[0]), 0.0), x)[0][1]

    return jax.value_and_grad(loss, (0, 1))(x, weight)


def recurrence_args(*shape: int) -> tuple[np.ndarray, ...]:
    return draw(*shape), np.linspace(-0.9, 0.9, shape[-1], dtype=np.float32)


def tridiagonal(*rows: jax.Array, unroll: bool = True) -> jax.Array:
    def eliminate(previous: Any, row: Any) -> Any:
        below, middle, above, rhs = row
        pivot = middle - below * previous[0]
        return ((above / pivot, (rhs - below * previous[1]) / pivot),) * 2

    zero = jnp.zeros_like(rows[0][0])
    _, reduced = lax.scan(eliminate, (zero, zero), rows, unroll=unroll)
    return lax.scan(
        lambda x, row: (row[1] - row[0] * x,) * 2, zero, reduced, reverse=True, unroll=unroll
    )[1]


def tridiagonal_args() -> tuple[np.ndarray, ...]:
    below, middle, above, rhs = np.random.default_rng(8).random((4, 250, 16), dtype=np.float32)
    return below, middle + 3, above, rhs


def reservoir(inflow: jax.Array, keep: jax.Array) -> jax.Array:
    level = jnp.zeros_like(inflow)
    for i in range(1, len(inflow)):
        level = level.at[i].set(keep * level[i - 1] + inflow[i])
    return level


@jax.jit
def reservoir_scan(inflow: jax.Array, keep: jax.Array) -> jax.Array:
    return lax.scan(lambda level, x: (keep * level + x,) * 2, 0.0, inflow.at[0].set(0))[1]


def legendre(x: Any, degree: int = 32, numpy: Any = jnp) -> Any:
    """Normalised associated Legendre functions. With NumPy it is its own peer."""

    def put(table: Any, n: int, m: int, row: Any) -> Any:
        if numpy is jnp:
            return table.at[n, m].set(row)
        table[n, m] = row
        return table

    sine, diagonal = numpy.sqrt(1 - x * x), numpy.ones_like(x)
    table = numpy.zeros((degree + 1, degree + 1, len(x)), x.dtype)
    for m in range(degree + 1):
        diagonal = -((1 + 0.5 / m) ** 0.5) * sine * diagonal if m else diagonal
        table, older, newer = put(table, m, m, diagonal), numpy.zeros_like(x), diagonal
        for n in range(m + 1, degree + 1):
            grow = ((4 * n * n - 1) / (n * n - m * m)) ** 0.5
            damp = abs(((n - 1) ** 2 - m * m) / (4 * (n - 1) ** 2 - 1)) ** 0.5
            older, newer = newer, grow * (x * newer - damp * older)
            table = put(table, n, m, newer)
    return table


def legendre_numpy(x: np.ndarray) -> np.ndarray:
    return legendre(x, numpy=np)


def indrnn_kernel(x_ref: Any, weight_ref: Any, out_ref: Any, rolled: bool = False) -> None:
    weight = weight_ref[...]

    def step(t: Any, h: jax.Array) -> jax.Array:
        out_ref[t] = h = jnp.tanh(x_ref[t] + weight * h)
        return h

    h = jnp.zeros_like(weight)
    if rolled:
        lax.fori_loop(0, x_ref.shape[0], step, h)
    else:
        for t in range(x_ref.shape[0]):
            h = step(t, h)


def pallas_indrnn(
    x: jax.Array, weight: jax.Array, rolled: bool = False, **options: Any
) -> jax.Array:
    shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(partial(indrnn_kernel, rolled=rolled), shape, **options)(x, weight)


def as_scan(fn: Any) -> Any:
    return jax.jit(partial(fn, scan=lax.scan))


def sooner(times: float) -> dict[str, float]:
    return {"first call": times, "run": 0.95}


PROGRAMS = [
    Program(
        "unrolled_lstm_grad", lstm_gradient, lstm_args, BOTH, as_scan(lstm_gradient), sooner(10)
    ),
    Program(
        "unrolled_indexed_grad",
        indexed_gradient,
        lambda: recurrence_args(120, 8, 64),
        BOTH,
        as_scan(indexed_gradient),
        sooner(5),
        tolerance=1e-3,
    ),
    Program(
        "unrolled_indexed_grad_1200",
        indexed_gradient,
        lambda: recurrence_args(1200, 8, 64),
        BOTH,
        as_scan(indexed_gradient),
        tolerance=1e-2,
        with_stock=False,
        scales="unrolled_indexed_grad",
    ),
    Program(
        "unrolled_scan_tridiagonal",
        tridiagonal,
        tridiagonal_args,
        BOTH,
        jax.jit(partial(tridiagonal, unroll=False)),
        sooner(10),
    ),
    Program(
        "unrolled_at_set_recurrence",
        reservoir,
        lambda: (draw(150), np.float32(0.9)),
        BOTH,
        reservoir_scan,
        sooner(5),
    ),
    Program(
        "unrolled_nested_legendre",
        legendre,
        lambda: (np.linspace(-0.99, 0.99, 128, dtype=np.float32),),
        BOTH,
        legendre_numpy,
        sooner(5),
        tolerance=1e-4,
    ),
    Program(
        "unrolled_pallas_indrnn",
        partial(pallas_indrnn, interpret=True),
        lambda: recurrence_args(200, 128),
        BOTH,
        indrnn_numpy,
        sooner(5),
    ),
]
