"""Run the benchmarks: python -m benchmarks [NAME ...]

A wrong value, or a pass that did not fire as declared, makes the exit status 1. A missed speed
target is only reported, because timings depend on the machine and its load.
"""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Annotated

import jax
import typer
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks import estimates
from benchmarks.compare import Comparison, Figures, compare
from benchmarks.program import Program
from benchmarks.programs import PROGRAMS
from cliffless.api.measure import warm_up
from cliffless.counting.units import duration, ratio, size

_COLUMNS = ("", "trace", "rewrite", "lower", "compile", "first call", "run", "temporaries")


def faults(program: Program, result: Comparison) -> Iterator[str]:
    if set(result.fired) != set(program.passes):
        yield f"expected the passes {list(program.passes)}, but {list(result.fired)} fired"
    if result.difference > program.tolerance:
        yield f"the values differ by {result.difference:.2g}, more than {program.tolerance:.2g}"


def targets(program: Program, results: Mapping[str, Comparison]) -> Iterator[tuple[str, bool]]:
    result = results[program.name]
    ours, stock = result.ours, result.stock
    comparisons = {
        "first call": (
            "first call",
            "stock's",
            stock and stock.first_call.total,
            ours.first_call.total,
        ),
        "run": ("run", "stock's", stock and stock.run, ours.run),
        "peer": ("run", "the peer's", result.peer_run, ours.run),
        "floor": ("run", "the floor's", result.floor_run, ours.run),
    }
    for name, least in program.targets.items():
        what, whose, before, after = comparisons[name]
        text = f"{what} {ratio(before, after)} {whose} speed, target {least:.3g}×"
        yield text, before >= least * after
    if result.slowdowns:
        times = ", ".join(f"{name} {slowdown:.2f}×" for name, slowdown in result.slowdowns.items())
        yield f"time on other data, target 3×: {times}", max(result.slowdowns.values()) <= 3
    if program.scales is not None:
        yield (
            f"passes take {ours.first_call.rewrite / ours.first_call.trace:.0%} of tracing's time",
            ours.first_call.rewrite < ours.first_call.trace,
        )
    if program.scales in results:
        growth = ours.first_call.compile / results[program.scales].ours.first_call.compile
        yield f"XLA compiles in {growth:.2f}× the time of {program.scales}", growth < 1.5


def table(result: Comparison) -> Table:
    def cells(figures: Figures) -> list[str]:
        times = [*astuple(figures.first_call), figures.run]
        return [*(duration(each) if each else "" for each in times), size(figures.temporary_bytes)]

    view = Table(*_COLUMNS, box=box.MARKDOWN)
    if result.stock is not None:
        view.add_row("stock", *cells(result.stock))
    view.add_row("cliffless", *cells(result.ours))
    view.add_row("peer", *[""] * 5, duration(result.peer_run))
    return view


def main(
    names: Annotated[
        list[str] | None, typer.Argument(help="Programs to run. Default: all but the large.")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Time spent on each run timing.")] = 3.0,
    processes: Annotated[
        int, typer.Option(min=0, help="New processes that time our first call.")
    ] = 5,
    json_file: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Also write the figures here.")
    ] = None,
) -> None:
    if unknown := [name for name in names or () if name not in PROGRAMS]:
        raise typer.BadParameter(f"no program {unknown[0]!r}. They are: {', '.join(PROGRAMS)}.")
    if json_file is not None and not json_file.parent.is_dir():
        raise typer.BadParameter(f"the folder {json_file.parent} does not exist.")
    os.environ["CLIFFLESS"] = "strict"
    warm_up()
    console = Console(highlight=False, markup=False, width=110)
    console.print(
        f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores"
    )
    results: dict[str, Comparison] = {}
    failed, usual = False, [name for name, program in PROGRAMS.items() if not program.is_large]
    for program in (PROGRAMS[name] for name in names or usual):
        console.print(f"\n{program.name} (peer: {program.peer.__name__})", style="bold")
        result = results[program.name] = compare(program, seconds, processes)
        console.print(table(result))
        console.print(
            f"passes: {', '.join(result.fired) or 'none'}; difference: {result.difference:.2g}"
        )
        for each in result.speed_ups:
            console.print(estimates.describe(*each))
        for text, is_met in targets(program, results):
            console.print(
                f"{'met' if is_met else 'MISSED'}: {text}", style=None if is_met else "yellow"
            )
        for fault in faults(program, result):
            console.print(f"FAILED: {fault}", style="red")
            failed = True
    console.print(estimates.tally([each for r in results.values() for each in r.speed_ups]))
    if json_file is not None:
        json_file.write_text(json.dumps({name: asdict(r) for name, r in results.items()}, indent=2))
    raise typer.Exit(int(failed))


if __name__ == "__main__":
    typer.run(main)
