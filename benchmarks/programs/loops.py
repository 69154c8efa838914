"""Unrolled loops, and scans over independent lanes."""

import jax
import jax.numpy as jnp
import numba
import numpy as np

from benchmarks.program import Program
from cliffless.cli import showcase

BOTH = ("reroll", "kernel")


def indrnn_numpy(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """NumPy is the stronger peer here: its tanh is vectorised, and Numba's is not."""
    states, h = np.empty_like(x), np.zeros_like(x[0])
    for row, state in zip(x, states, strict=True):
        np.multiply(weight, h, out=state)
        state += row
        h = np.tanh(state, out=state)
    return states


@numba.njit
def returns_numba(rewards: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    returns = np.empty_like(rewards)
    returns[-1] = rewards[-1]
    for t in range(len(rewards) - 2, -1, -1):
        for i in range(rewards.shape[1]):
            returns[t, i] = rewards[t, i] + discounts[t, i] * returns[t + 1, i]
    return returns


def driven_filters(times: jax.Array, frequencies: jax.Array) -> jax.Array:
    def step(level: jax.Array, t: jax.Array) -> tuple[jax.Array, jax.Array]:
        level = 0.9 * level + 0.1 * jnp.sin(frequencies * t)
        return level, level

    return jax.lax.scan(step, jnp.zeros_like(frequencies), times)[1]


def driven_filters_args() -> tuple[np.ndarray, ...]:
    """Phases of up to 1.5 million radians."""
    frequencies = 2 * np.pi * np.random.default_rng(0).uniform(500, 4000, 64)
    return np.linspace(0, 60, 40_000, dtype=np.float32), frequencies.astype(np.float32)


@numba.njit
def driven_filters_numba(times: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    levels, level = np.empty((len(times), len(frequencies)), np.float32), np.zeros_like(frequencies)
    for t in range(len(times)):
        for i in range(len(frequencies)):
            level[i] = levels[t, i] = 0.9 * level[i] + 0.1 * np.sin(frequencies[i] * times[t])
    return levels


TERMS = 500


def sine_series(angles: jax.Array) -> jax.Array:
    total = jnp.zeros_like(angles)
    for i in range(TERMS):
        odd = 2.0 * i + 1.0
        total = total + jnp.sin(odd * angles) / odd
    return total


def sine_series_numpy(angles: np.ndarray) -> np.ndarray:
    odd = np.arange(1, 2 * TERMS, 2, dtype=np.float32)
    return (1 / odd) @ np.sin(odd[:, None] * angles)


def rnn(x: jax.Array, matrix: jax.Array) -> jax.Array:
    h, states = jnp.zeros_like(x[0]), []
    for row in x:
        h = jnp.tanh(row + h @ matrix)
        states.append(h)
    return jnp.stack(states)


def rnn_numpy(x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    states, h = np.empty_like(x), np.zeros_like(x[0])
    for row, state in zip(x, states, strict=True):
        h = np.tanh(row + h @ matrix, out=state)
    return states


def rnn_args() -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(5)
    x = rng.standard_normal((200, 8, 32), dtype=np.float32)
    return x, 0.1 * rng.standard_normal((32, 32), dtype=np.float32)


PROGRAMS = [
    Program(
        "unrolled_indrnn",
        showcase.indrnn_python_loop,
        lambda: showcase.indrnn_args(1000, 8, 64),
        BOTH,
        indrnn_numpy,
        {"first call": 20 if jax.__version_info__ < (0, 11) else 30, "run": 1},
    ),
    Program(
        "unrolled_indrnn_10000",
        showcase.indrnn_python_loop,
        lambda: showcase.indrnn_args(10_000, 8, 64),
        BOTH,
        indrnn_numpy,
        with_stock=False,
        scales="unrolled_indrnn",
    ),
    Program(
        "unrolled_returns",
        showcase.returns_unrolled_scan,
        lambda: showcase.returns_args(300, 32),
        BOTH,
        returns_numba,
        {"first call": 20, "run": 1},
    ),
    Program(
        "unrolled_sine_series",
        sine_series,
        lambda: (np.linspace(0, np.pi, 512, dtype=np.float32),),
        BOTH,
        sine_series_numpy,
        {"first call": 5, "run": 1},
    ),
    Program("unrolled_rnn", rnn, rnn_args, BOTH, rnn_numpy, {"run": 0.95}),
    Program(
        "loop_indrnn",
        showcase.indrnn_scan,
        lambda: showcase.indrnn_args(1000, 32, 128),
        ("kernel",),
        indrnn_numpy,
        {"run": 2},
    ),
    Program(
        "loop_large_phase",
        driven_filters,
        driven_filters_args,
        ("kernel",),
        driven_filters_numba,
        {"run": 0.95},
    ),
]
