"""Ways to roll a transformer that has a list of layers: python -m benchmarks.layer_forms

Each form is written by hand. `reroll` declines such a stack because none keeps run time and memory.
"""

import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import typer
from jax import lax

from benchmarks.programs.rolling import draw
from cliffless.api.differences import largest_difference
from cliffless.api.measure import run_times
from cliffless.compat.lowered import peak_bytes
from cliffless.counting.units import duration, size


def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    x = x - x.mean(-1, keepdims=True)
    return scale * x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def layer(p: Any, x: jax.Array) -> jax.Array:
    q, k, v = jnp.split(norm(x, p["g1"]) @ p["qkv"], 3, axis=-1)
    x = x + jax.nn.softmax(q @ k.T / x.shape[-1] ** 0.5) @ v @ p["out"]
    return x + jax.nn.gelu(norm(x, p["g2"]) @ p["up"]) @ p["down"]


def loss_of(x: jax.Array) -> jax.Array:
    return jnp.mean(x**2)


@jax.value_and_grad
def unrolled(layers: Any, x: jax.Array) -> jax.Array:
    for p in layers:
        x = layer(p, x)
    return loss_of(x)


@jax.value_and_grad
def stacked(layers: Any, x: jax.Array) -> jax.Array:
    """The weights are stacked on each call."""
    weights = jax.tree.map(lambda *each: jnp.stack(each), *layers)
    return loss_of(lax.scan(lambda x, p: (layer(p, x), None), x, weights)[0])


def chosen(layers: Any, x: jax.Array, recompute: bool = False) -> Any:
    """Each trip takes its layer's weights from a `switch`. Only their gradients are stacked."""
    choose = partial(lax.switch, branches=[partial(lambda p: p, p) for p in layers])
    layout: dict[str, Any] = {}

    def forward(x: jax.Array, t: jax.Array) -> Any:
        weights = choose(t)
        y, pull_back = jax.vjp(jax.checkpoint(layer) if recompute else layer, weights, x)
        saved, layout["tree"] = jax.tree.flatten(pull_back)
        layout["names"] = [next((k for k in weights if weights[k] is s), None) for s in saved]
        return y, [None if name else s for name, s in zip(layout["names"], saved, strict=True)]

    def backward(slope: jax.Array, step: Any) -> Any:
        weights = choose(step[0])
        saved = [
            weights[name] if name else s for name, s in zip(layout["names"], step[1], strict=True)
        ]
        return layout["tree"].unflatten(saved)(slope)[::-1]

    steps = jnp.arange(len(layers))
    x, saved = lax.scan(forward, x, steps)
    value, slope = jax.value_and_grad(loss_of)(x)
    slopes = lax.scan(backward, slope, (steps, saved), reverse=True)[1]
    return value, [{name: rows[t] for name, rows in slopes.items()} for t in range(len(layers))]


def main(layers: int = 48, tokens: int = 32, width: int = 64) -> None:
    shapes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    weights = {
        name: draw(rows * width, columns * width) / 20 for name, (rows, columns) in shapes.items()
    }
    weights |= dict.fromkeys(["g1", "g2"], 1 + draw(width) / 20)
    args = (
        [jax.tree.map(lambda w, t=t: jnp.asarray(w + t / 1e4), weights) for t in range(layers)],
        draw(tokens, width),
    )
    forms = {"unrolled": unrolled, "stacked": stacked, "chosen": chosen}
    forms["chosen, recomputed"] = partial(chosen, recompute=True)
    compiled, first_calls = [], []
    for form in forms.values():
        started = time.perf_counter()
        compiled.append(jax.jit(form).lower(*args).compile())
        first_calls.append(time.perf_counter() - started)
    runs = run_times([partial(each, *args) for each in compiled], 5)
    print("| Form | Trace and compile | Run | Peak memory | Difference |")
    for name, each, first, run in zip(forms, compiled, first_calls, runs, strict=True):
        peak, difference = (
            peak_bytes(each.memory_analysis()),
            largest_difference(each(*args), compiled[0](*args)),
        )
        print(f"| {name} | {duration(first)} | {duration(run)} | {size(peak)} | {difference:.0e} |")


if __name__ == "__main__":
    typer.run(main)
