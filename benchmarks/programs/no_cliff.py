"""A program with nothing to cure, which must not pay for the search."""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.program import Program


def attention_layers(layers: list[dict[str, Any]], x: Any, xp: ModuleType = jnp) -> jax.Array:
    for layer in layers:
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        q, k, v = xp.split(x @ layer["qkv"], 3, axis=-1)
        scores = q @ k.T / 8
        weights = xp.exp(scores - scores.max(-1, keepdims=True))
        x = x + weights / weights.sum(-1, keepdims=True) @ v
        x = x + xp.tanh(x @ layer["up"]) @ layer["down"]
    return x


def attention_numpy(layers: list[dict[str, Any]], x: np.ndarray) -> Any:
    return attention_layers(layers, x, np)


def make_args() -> tuple[Any, ...]:
    rng = np.random.default_rng(3)

    def draw(*shape: int) -> np.ndarray:
        return 0.05 * rng.standard_normal(shape, dtype=np.float32)

    layers = [{"qkv": draw(64, 192), "up": draw(64, 256), "down": draw(256, 64)} for _ in range(4)]
    return layers, 20 * draw(32, 64)


PROGRAMS = [
    Program(
        "no_cliff",
        attention_layers,
        make_args,
        (),
        attention_numpy,
        {"first call": 1 / 1.05, "run": 1 / 1.05},
        repeats=31,
    )
]
