"""`cliffless demo`: stock JAX and cliffless on the same programs, measured live."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax
from rich import box
from rich.console import Console
from rich.table import Table

from cliffless.api import measure
from cliffless.api.differences import largest_difference
from cliffless.api.explain import observed
from cliffless.cli import showcase
from cliffless.counting.units import duration, ratio
from cliffless.report import progress


@dataclass(frozen=True)
class Example:
    title: str
    fn: Callable[..., Any]
    args: tuple[Any, ...]


def examples(steps: int) -> list[Example]:
    # Stock's compile time for the second grows faster than its steps, so it gets fewer.
    fewer = max(steps * 3 // 20, 20)
    return [
        Example(
            f"The 100 smallest of {1000 * steps:,} values by argsort",
            showcase.smallest_by_argsort,
            showcase.errors_args(1000 * steps),
        ),
        Example(
            f"IndRNN as a scan: {steps} steps, 32×128 lanes",
            showcase.indrnn_scan,
            showcase.indrnn_args(steps, 32, 128),
        ),
        Example(
            f"Discounted returns by scan(unroll=True): {fewer} steps, 32 lanes",
            showcase.returns_unrolled_scan,
            showcase.returns_args(fewer, 32),
        ),
        Example(
            f"IndRNN as a Python loop: {steps} steps, 8×64 lanes",
            showcase.indrnn_python_loop,
            showcase.indrnn_args(steps, 8, 64),
        ),
    ]


def run(steps: int, console: Console) -> None:
    measure.warm_up()
    console.print(
        f"JAX {jax.__version__} on {jax.devices()[0].device_kind}. Every figure is measured now."
    )
    console.print("Most of the wait is stock JAX compiling.")
    chosen = examples(steps)
    for number, example in enumerate(chosen, start=1):
        console.print(f"\n[{number}/{len(chosen)}] {example.title}", style="bold", markup=False)
        _compare(example, console)


def _compare(example: Example, console: Console) -> None:
    args = jax.device_put(example.args)
    jitted, reports = observed(example.fn)

    def doing(activity: str) -> AbstractContextManager[None]:
        if not console.is_terminal and "compiling" in activity:
            console.print(f"  {activity} ...")
        return progress.showing(activity, after=0.2)

    ours = measure.first_call(jitted, args, lambda stage: doing(f"cliffless.jit: {stage}"))
    stock = measure.first_call(jax.jit(example.fn), args, lambda stage: doing(f"jax.jit: {stage}"))
    with doing("timing both"):
        runs = measure.run_times([lambda: stock.compiled(*args), lambda: ours.compiled(*args)], 1.0)

    table = Table("", "jax.jit", "cliffless.jit", "speed-up", box=box.SIMPLE_HEAD, show_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
    for label, (before, after) in {
        "first call": (stock.total, ours.total),
        "run time": runs,
    }.items():
        table.add_row(label, duration(before), duration(after), f"[bold]{ratio(before, after)}")
    console.print(table)
    console.print(f" largest difference: {largest_difference(stock.result, ours.result):.2g}")
    for finding in (finding for report in reports for finding in report.findings):
        verdict = "" if finding.applied else " declined"
        console.print(f" {finding.kind}{verdict}: {finding.detail}", style="dim", markup=False)
