"""First calls, the warm cache and unloading: python -m benchmarks.compiling --help"""

import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any
from unittest import mock

import jax
import numpy as np
import typer

import cliffless
from benchmarks.programs import PROGRAMS
from benchmarks.programs.repetitive import REPETITIVE
from cliffless.api import measure
from cliffless.api.differences import largest_difference
from cliffless.codegen.cpu import compiler
from cliffless.counting.units import duration, ratio, size
from cliffless.passes.pipeline import Pipeline

app = typer.Typer(add_completion=False)
Names = Annotated[list[str] | None, typer.Argument()]


def _in_a_new_process(work: Callable[..., Any], *args: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(work, args)


@app.command()
def repetitive(names: Names = None, processes: int = 3) -> None:
    """Each program against stock. Every figure is the median of new processes."""
    print("| Program | First call | Of which tracing | Run | Temporaries |")
    for name in names or REPETITIVE:
        samples = [_in_a_new_process(_side_by_side, name) for _ in range(processes)]
        first, stock, trace, run, stock_run, *held = map(
            statistics.median, zip(*samples, strict=True)
        )
        missed = " MISSED" * (stock < REPETITIVE[name].sooner * first or stock_run < 0.95 * run)
        print(
            f"| `{name}` | {duration(first)} / {duration(stock)} ({ratio(stock, first)}) "
            f"| {trace / first:.0%} "
            f"| {duration(run)} / {duration(stock_run)} ({ratio(stock_run, run)}) "
            f"| {' / '.join(map(size, held))} |{missed}"
        )


def _side_by_side(name: str) -> list[float]:
    measure.warm_up()
    fn, make_args, _, extra_memory = REPETITIVE[name]
    args = jax.device_put(make_args())
    jits = cliffless.jit(fn, strict=True, extra_memory=extra_memory), jax.jit(fn)
    ours, stock = calls = [measure.first_call(each, args) for each in jits]
    if not largest_difference(ours.result, stock.result) < 1e-3:
        raise ValueError(f"{name} does not give stock's values")
    runs = measure.run_times([partial(call.compiled, *args) for call in calls], 1)
    return [ours.total, stock.total, ours.trace, *runs, *(call.temporary_bytes for call in calls)]


@app.command()
def warm(names: Names = None) -> None:
    """What a second process spends in cliffless, beyond tracing, lowering and loading."""
    for name in names or [name for name, each in PROGRAMS.items() if not each.is_large]:
        with tempfile.TemporaryDirectory() as folder:
            (cold, _), (ours, modules) = (_in_a_new_process(_own_share, name, folder) for _ in "12")
        print(f"{name}: {duration(cold)} cold, {duration(ours)} warm, {modules} runs of LLVM")


def _own_share(name: str, folder: str) -> tuple[float, int]:
    program, rewrite, seconds = PROGRAMS[name], Pipeline.rewrite, []
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_enable_x64", program.needs_x64)

    def timed(*args: Any) -> Any:
        started = time.perf_counter()
        result = rewrite(*args)
        seconds.append(time.perf_counter() - started)
        return result

    with (
        mock.patch.object(Pipeline, "rewrite", timed),
        mock.patch.object(compiler, "compile_object", wraps=compiler.compile_object) as llvm,
    ):
        cliffless.jit(program.fn, strict=True).lower(*program.make_args())
    return sum(seconds), llvm.call_count


@app.command()
def unloading(kernels: int = 10_000) -> None:
    """The process's peak memory, while different kernels are made, run and dropped."""
    x = np.ones((50, 8), np.float32)
    for number in range(kernels):

        def step(h: jax.Array, row: jax.Array, number: int = number) -> Any:
            return h * row + number, None

        fn = cliffless.jit(lambda x, step=step: jax.lax.scan(step, x[0], x)[0], strict=True)
        fn(x).block_until_ready()
        if (number + 1) % (kernels // 10 or 1) == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            print(f"{number + 1} kernels: {size(peak)}", flush=True)


if __name__ == "__main__":
    app()
