"""Programs that repeat themselves, though not as a plain loop over one array."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve

from benchmarks.programs.rolling import draw


class Repetitive(NamedTuple):
    """`sooner` is the target for the first call, against stock's."""

    fn: Callable[..., Any]
    make_args: Callable[[], tuple[Any, ...]]
    sooner: float
    extra_memory: int = 0


def _sizes(count: int, low: int, high: int) -> list[int]:
    return [int(size) for size in np.random.default_rng(count).integers(low, high, count)]


def federated(weights: Any, clients: dict[str, jax.Array]) -> Any:
    @jax.jit
    @jax.value_and_grad
    def update(weights: Any, data: jax.Array) -> jax.Array:
        code = jnp.tanh(data @ weights[0] + weights[1])
        return jnp.mean((code @ weights[2] - data[:, 0]) ** 2)

    updates = (update(weights, data) for data in clients.values())
    return jax.tree.map(lambda *parts: sum(parts) / len(parts), *updates)


def molecules(mixing: jax.Array, graphs: list[tuple[jax.Array, jax.Array]]) -> jax.Array:
    return jnp.stack([jnp.tanh(bonds @ atoms @ mixing + 1).mean(0) for bonds, atoms in graphs])


def orbit(position: jax.Array, velocity: jax.Array) -> Any:
    def pull(x: jax.Array, v: jax.Array) -> jax.Array:
        return -x / jnp.linalg.norm(x) ** 3 + 0.01 * jnp.cross(v, x)

    for step in range(150):
        halfway = velocity + 0.01 * pull(position, velocity)
        position = position + 0.02 * halfway
        velocity = halfway + 0.01 * pull(position, halfway)
        if step % 6 == 5:
            position = position / jnp.linalg.norm(position)
        if step in (3, 20, 21):
            velocity = 1.05 * velocity
    return position, velocity


def sessions(factors: jax.Array, covariances: list[jax.Array]) -> Any:
    def explained(factor: jax.Array, cross: jax.Array) -> jax.Array:
        weights = cho_solve((factor, True), cross.T)
        return (weights * cho_solve((factor, True), weights + cross.T)).sum(0)

    return [
        jnp.stack([explained(factors[k], each[k]) for k in range(len(each))], 1)
        for each in covariances
    ]


def oscillators(rates: jax.Array, drive: jax.Array) -> Any:
    def loss(rates: jax.Array) -> jax.Array:
        poles = jnp.broadcast_to(jnp.exp(-(rates[0] ** 2) - 0.05 + 1j * rates[1]), drive.shape)
        _, states = jax.lax.associative_scan(
            lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (poles, drive + 0j)
        )
        return jnp.mean(states.imag**2)

    return jax.value_and_grad(loss)(rates)


def transformer(layers: list[list[jax.Array]], x: jax.Array) -> Any:
    def normalised(x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x, algorithm="stable")

    def loss(layers: list[list[jax.Array]], x: jax.Array) -> jax.Array:
        for gains, heads, merge, widen, narrow in layers:
            queries, keys, values = jnp.split(normalised(x) * (1 + gains[0]) @ heads, 3, 1)
            x = x + jax.nn.softmax(queries @ keys.T / 8) @ values @ merge
            x = x + jax.nn.gelu(normalised(x) * (1 + gains[1]) @ widen) @ narrow
        return jnp.mean(x**2)

    return jax.value_and_grad(loss)(layers, x)


_LAYER = (2, 64), (64, 192), (64, 64), (64, 256), (256, 64)

REPETITIVE = {
    "dictionary": Repetitive(
        federated,
        lambda: (
            [draw(8, 16), draw(16), draw(16)],
            {f"{i}": draw(32, 8) + i / 99 for i in range(150)},
        ),
        5,
    ),
    "mixed_shapes": Repetitive(
        molecules,
        lambda: (draw(16, 16) / 4, [(draw(n, n) / 4, draw(n, 16)) for n in _sizes(400, 8, 20)]),
        2,
    ),
    "optional_parts": Repetitive(
        orbit, lambda: (np.float32([1, 0, 0]), np.float32([0, 1, 0.1])), 5
    ),
    "ragged": Repetitive(
        sessions,
        lambda: (
            np.tril(draw(10, 9, 9) / 9) + np.eye(9, dtype="f"),
            [draw(10, n, 9) for n in _sizes(6, 200, 600)],
        ),
        3,
    ),
    "tree_gradient": Repetitive(oscillators, lambda: (draw(2, 32), draw(20_000, 32)), 4),
    "layers": Repetitive(
        transformer,
        lambda: ([[draw(*shape, scale=0.05) for shape in _LAYER] for _ in range(48)], draw(32, 64)),
        1.7,
        extra_memory=20_000_000,
    ),
}
