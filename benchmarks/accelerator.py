"""Time selection on JAX's default device: python -m benchmarks.accelerator

PyTorch is timed too, if it sees a GPU. The exit status is 1 if a result differs from stock's.
"""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import typer

import cliffless
from benchmarks.programs import selection
from cliffless.api.differences import largest_difference
from cliffless.api.measure import run_times
from cliffless.counting.units import duration


def programs(length: int) -> dict[Callable[..., Any], Callable[[], tuple[jax.Array, ...]]]:
    """Each function, with what makes its arguments on the device."""

    def draw(*shape: int, dtype: Any = jnp.float32) -> jax.Array:
        return jax.random.normal(jax.random.key(0), shape, dtype)

    return {
        selection.smallest_by_top_k: lambda: (draw(length),),
        selection.smallest_by_argsort: lambda: (draw(length),),
        selection.nearest: lambda: (draw(128, 16), draw(20_000, 16) / 2),
        selection.likeliest: lambda: (draw(64, 32_000, dtype=jnp.bfloat16),),
    }


def torch_seconds(length: int, seconds: float) -> float | None:
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    if torch is None or not torch.cuda.is_available():
        return None
    scores = torch.randn(length, device="cuda")

    def call() -> None:
        torch.topk(scores, selection.K, largest=False)
        torch.cuda.synchronize()

    call()
    return run_times([call], seconds)[0]


def main(
    length: Annotated[int, typer.Option(min=selection.K, help="Of the long vector.")] = 10**9,
    seconds: Annotated[float, typer.Option(min=0, help="Time spent on each timing.")] = 3.0,
) -> None:
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    failed = False
    for fn, make_args in programs(length).items():
        args = make_args()
        calls = [partial(jit, *args) for jit in (cliffless.jit(fn, strict=True), jax.jit(fn))]
        differs = largest_difference(*(call() for call in calls)) > 0
        ours, stock = map(duration, run_times(calls, seconds))
        verdict = "DIFFERS from stock" if differs else "same as stock"
        print(f"{fn.__name__}: cliffless {ours}, stock {stock}, {verdict}")
        failed |= differs
    if (peer := torch_seconds(length, seconds)) is not None:
        print(f"torch.topk: {duration(peer)}")
    raise typer.Exit(int(failed))


if __name__ == "__main__":
    typer.run(main)
