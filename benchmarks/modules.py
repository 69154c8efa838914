"""`optimize_stablehlo` on modules as front ends write them: python -m benchmarks.modules"""

import resource
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import typer
from jax.extend import backend

import cliffless
from benchmarks.programs import PROGRAMS
from cliffless.api.differences import largest_difference
from cliffless.api.measure import run_times, warm_up
from cliffless.counting.units import duration, ratio, size


def descending_order(length: int) -> str:
    """As a Julia front end writes `sortperm`: all the indices, counted from one, ascending."""
    floats, ints, wide = (f"tensor<{length}x{name}>" for name in ("f32", "i32", "i64"))
    return f"""func.func @main(%x: {floats}) -> {wide} {{
  %one = stablehlo.constant dense<1> : {ints}
  %values, %indices = chlo.top_k(%x, k = {length}) : {floats} -> ({floats}, {ints})
  %from_one = stablehlo.add %indices, %one : {ints}
  %wide = stablehlo.convert %from_one : ({ints}) -> {wide}
  %ascending = stablehlo.reverse %wide, dims = [0] : {wide}
  return %ascending : {wide}
}}"""


def recurrence(steps: int) -> str:
    """Five operations for each step."""
    row, rows = "tensor<8xf32>", f"tensor<{steps}x8xf32>"
    lines = [f"func.func @main(%x: {rows}, %h0: {row}, %w: {row}) -> {row} {{"]
    for t in range(steps):
        lines += [
            f"%s{t} = stablehlo.slice %x [{t}:{t + 1}, 0:8] : ({rows}) -> tensor<1x8xf32>",
            f"%r{t} = stablehlo.reshape %s{t} : (tensor<1x8xf32>) -> {row}",
            f"%m{t} = stablehlo.multiply %h{t}, %w : {row}",
            f"%a{t} = stablehlo.add %m{t}, %r{t} : {row}",
            f"%h{t + 1} = stablehlo.tanh %a{t} : {row}",
        ]
    return "\n".join([*lines, f"return %h{steps} : {row}", "}"])


def compiled(module: str | bytes) -> Callable[..., Sequence[Any]]:
    """By XLA alone, as another front end would."""
    client, devices = backend.get_backend(), jax.devices()[:1]
    executable = client.compile_and_load(module, devices, backend.get_compile_options(1, 1))

    def run(*args: Any) -> Sequence[Any]:
        with jax.enable_x64(True):
            return executable.execute([jax.device_put(arg, devices[0]) for arg in args])

    return run


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def compare(name: str, module: str, args: Sequence[Any], keep: Sequence[str] = ()) -> bool:
    """Whether the results differ."""
    text, rewriting = timed(
        lambda: cliffless.optimize_stablehlo(module, platform="cpu", keep=keep, strict=True)
    )
    (ours, compiling), (stock, before) = (timed(partial(compiled, each)) for each in (text, module))
    results = [run(*args) for run in (ours, stock)]
    cut = [whole[: len(part)] if keep else whole for part, whole in zip(*results, strict=True)]
    runs = run_times([partial(run, *jax.device_put(args)) for run in (ours, stock)], 2)
    print(
        f"| `{name}` | {duration(rewriting)} + {duration(compiling)} | {duration(before)} "
        f"({ratio(before, rewriting + compiling)}) | {duration(runs[0])} | "
        f"{duration(runs[1])} ({ratio(runs[1], runs[0])}) |"
    )
    return largest_difference(results[0], cut) > 1e-4


def main() -> None:
    warm_up()
    print(f"JAX {jax.__version__}")
    for steps in (2_000, 20_000):  # first, because the peak never falls
        module, start = recurrence(steps), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        _, seconds = timed(
            partial(cliffless.optimize_stablehlo, module, platform="cpu", strict=True)
        )
        grown = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - start)
        print(f"{5 * steps:,} operations: {duration(seconds)}, and the peak grew by {size(grown)}")
    print("| Module | Rewrite + compile | Stock's compile | Run | Stock's run |")
    scores = np.random.default_rng(0).standard_normal(4_000_000, np.float32).round(3)
    differs = compare("partial_sort", descending_order(len(scores)), [scores], ["0[:100]"])
    for name in ("unrolled_returns", "unrolled_indrnn", "unrolled_lstm_grad"):
        args = PROGRAMS[name].make_args()
        differs |= compare(
            name, jax.jit(PROGRAMS[name].fn).lower(*args).as_text(), jax.tree.leaves(args)
        )
    raise typer.Exit(int(differs))


if __name__ == "__main__":
    typer.run(main)
