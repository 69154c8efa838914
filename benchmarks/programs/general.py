"""Loops with products, linear algebra, updates in place, random numbers and `while`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.program import Program
from benchmarks.programs import general_peers as peers
from benchmarks.programs.rolling import draw

Array = jax.Array


def kalman(observations: Array, move: Array, sensor: Array) -> Array:
    def step(state: Any, y: Array) -> Any:
        mean = move @ state[0]
        covariance = move @ state[1] @ move.T + 0.01 * jnp.eye(4)
        seen = sensor @ covariance
        gain = jnp.linalg.solve(seen @ sensor.T + 0.5 * jnp.eye(2), seen).T
        mean = mean + gain @ (y - sensor @ mean)
        return (mean, covariance - gain @ seen), mean

    return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), observations)[1]


def kalman_args(steps: int = 50_000) -> tuple[np.ndarray, ...]:
    return draw(steps, 2), 0.8 * np.eye(4, dtype=np.float32) + 0.04 * draw(4, 4), draw(2, 4)


def table_history(first: Array, second: Array, rows: int = peers.TABLE_ROWS) -> Any:
    def step(history: Array, i: Array) -> Any:
        mixed = history[i - 1] @ history[i - 2]
        return history.at[i].set(mixed / mixed.sum(-1, keepdims=True)), history[i - 2].trace()

    history = jnp.zeros((rows, 8, 8)).at[0].set(first).at[1].set(second)
    return lax.scan(step, history, jnp.arange(2, rows))


def row_shift_loss(values: Array, rows: Array, columns: Array) -> Array:
    def step(book: Array, event: Any) -> Any:
        value, row, column = event
        tail = lax.dynamic_slice(book, (row, column), (1, peers.BOOK_WIDTH))
        book = lax.dynamic_update_slice(book, tail, (row, column + 1))
        return book.at[row, column].set(value), None

    empty = jnp.zeros((peers.BOOK_ROWS, 2 * peers.BOOK_WIDTH))
    book, _ = lax.scan(step, empty, (values, rows, columns))
    return (book[:, : peers.BOOK_WIDTH] ** 2).mean()


def _indices(limit: int, count: int) -> np.ndarray:
    return np.random.default_rng(limit).integers(0, limit, count, dtype=np.int32)


def hmm(log_move: Array, log_emit: Array, symbols: Array) -> Array:
    def step(belief: Array, symbol: Array) -> Any:
        joint = jax.nn.logsumexp(belief[:, None] + log_move, axis=0) + log_emit[:, symbol]
        evidence = jax.nn.logsumexp(joint)
        return joint - evidence, evidence

    return lax.scan(step, jnp.full(3, -jnp.log(3)), symbols)[1].mean()


def hmm_args(steps: int = 200_000) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(12)
    tables = (np.log(rng.dirichlet(np.ones(n), 3)).astype(np.float32) for n in (3, 10))
    return *tables, _indices(10, steps)


def belief_chain_loss(rate: Array, signal: Array) -> Array:
    def step(beliefs: dict[str, Array], value: Array) -> Any:
        updated, surprise = {}, 0.0
        for name in sorted(beliefs):
            error = value - beliefs[name]
            value = updated[name] = beliefs[name] + rate * jnp.tanh(error)
            surprise += error**2
        return updated, surprise

    start = {f"node{i:02d}": jnp.float32(0) for i in range(peers.BELIEFS)}
    return lax.scan(step, start, signal)[1].mean()


def first_peak(readings: Array, threshold: Array) -> Any:
    return lax.while_loop(
        lambda state: (state[1] < threshold) & (state[0] < len(readings)),
        lambda state: (state[0] + 1, jnp.maximum(state[1], readings[state[0]])),
        (0, jnp.float32(0)),
    )


def first_peak_args() -> tuple[Any, ...]:
    readings = np.random.default_rng(19).random(4_000_000, dtype=np.float32)
    readings[-5] = 3
    return readings, np.float32(2)


def metropolis(key: Array, x: Array, centre: Array, steps: int = peers.CHAIN_STEPS) -> Any:
    def step(i: Array, state: Any) -> Any:
        key, x, accepted = state
        key, move_key, test_key = jax.random.split(key, 3)
        trial = x + 0.4 * jax.random.normal(move_key, x.shape)
        gain = 0.5 * (((x - centre) ** 2).sum() - ((trial - centre) ** 2).sum())
        is_accepted = jnp.log(jax.random.uniform(test_key)) < gain * (i + 1) / steps
        return key, jnp.where(is_accepted, trial, x), accepted + is_accepted

    _, x, accepted = lax.fori_loop(0, steps, step, (key, x, 0))
    return x, accepted / steps


def metropolis_args() -> tuple[np.ndarray, ...]:
    return np.array([0, 15], np.uint32), *draw(2, 10)


def adaptive_ode(start: Array, mu: Array, end: Array) -> Any:
    """Van der Pol's oscillator, by the Bogacki-Shampine method."""

    def slope(y: Array) -> Array:
        return jnp.stack([y[1], mu * (1 - y[0] ** 2) * y[1] - y[0]])

    def attempt(state: Any) -> Any:
        n, t, h, y, path = state
        h = jnp.minimum(h, end - t)
        k1 = slope(y)
        k2 = slope(y + h / 2 * k1)
        k3 = slope(y + 3 * h / 4 * k2)
        trial = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
        error = jnp.linalg.norm(h * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * slope(trial)) / 72) / 1e-8
        is_accepted = error <= 1
        y = jnp.where(is_accepted, trial, y)
        next_h = h * jnp.clip(0.9 * error ** (-1 / 3), 0.2, 5.0)
        return n + is_accepted, jnp.where(is_accepted, t + h, t), next_h, y, path.at[n].set(y)

    first = 0, 0.0, 1e-3, start, jnp.zeros((peers.MOST_ODE_STEPS, 2))
    n, _, _, y, path = lax.while_loop(
        lambda s: (s[1] < end) & (s[0] < peers.MOST_ODE_STEPS), attempt, first
    )
    return n, y, path


def ode_args(end: float = 200) -> tuple[Any, ...]:
    return np.array([1.9, 1.8]), np.float64(1.5), np.float64(end)


KERNEL, WITH_EXPANSIONS = ("kernel",), ("kernel", "small_ops")

PROGRAMS = [
    Program(
        "loop_kalman_solve",
        kalman,
        kalman_args,
        WITH_EXPANSIONS,
        peers.kalman,
        {"run": 50, "peer": 0.9},
    ),
    Program(
        "loop_table_history",
        table_history,
        lambda: tuple(abs(draw(2, 8, 8))),
        KERNEL,
        peers.table_history,
        {"run": 50, "peer": 0.9},
    ),
    Program(
        "loop_row_shift_grad",
        jax.value_and_grad(row_shift_loss),
        lambda: (draw(5000), _indices(peers.BOOK_ROWS, 5000), _indices(peers.BOOK_WIDTH, 5000)),
        KERNEL,
        peers.row_shift,
        {"run": 50},
    ),
    Program("loop_hmm_forward", hmm, hmm_args, KERNEL, peers.hmm, {"run": 0.95, "peer": 0.9}),
    Program(
        "loop_scalar_dict_grad",
        jax.value_and_grad(belief_chain_loss),
        lambda: (np.float32(0.4), draw(2000)),
        KERNEL,
        peers.belief_chain,
        {"run": 0.95, "peer": 0.9},
        tolerance=1e-4,
    ),
    Program(
        "loop_while_search",
        first_peak,
        first_peak_args,
        KERNEL,
        peers.first_peak,
        {"run": 0.95, "peer": 0.9},
    ),
    Program(
        "loop_metropolis",
        metropolis,
        metropolis_args,
        WITH_EXPANSIONS,
        peers.metropolis,
        {"run": 1.5},
        tolerance=1e-4,
        like_peer=lambda result: np.round(result[1], 1),
    ),
    Program(
        "loop_adaptive_ode",
        adaptive_ode,
        ode_args,
        KERNEL,
        peers.adaptive_ode,
        {"run": 1},
        needs_x64=True,
    ),
    Program(
        "loop_searchsorted",
        jnp.searchsorted,
        lambda: (np.sort(draw(1_000_000)), draw(50_000)),
        KERNEL,
        peers.searchsorted,
        {"run": 0.95},
    ),
]
