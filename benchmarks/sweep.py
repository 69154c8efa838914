"""Time the loops of the sweep on JAX's default device: python -m benchmarks.sweep [PREFIX ...]

This checks the cost model: no loop should be slower than stock. The exit status is 1 if a result
differs from stock's.
"""

import statistics
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
import typer

import cliffless
from benchmarks import bodies, estimates, routines
from cliffless.api.differences import largest_difference
from cliffless.api.explain import observed
from cliffless.api.measure import first_call, run_times, warm_up
from cliffless.counting.units import duration, ratio, size

CASES = bodies.CASES | routines.CASES
TOLERANCE = 5e-3  # of the largest result; on a GPU, stock multiplies matrices with 10 bits


class Outcome(NamedTuple):
    speedup: float
    differs: bool


def side_by_side(name: str, fn: Callable[..., Any], args: Any, seconds: float) -> Outcome:
    """Prints the figures and the findings."""
    args = jax.device_put(args)
    jitted, reports = observed(cliffless.jit(fn, strict=True))
    ours, stock = calls = [first_call(each, args) for each in (jitted, jax.jit(fn))]
    after, before = run_times([partial(call.compiled, *args) for call in calls], seconds)
    scale = max(np.abs(leaf).max() for leaf in jax.tree.leaves(stock.result))
    differs = bool(largest_difference(ours.result, stock.result) > TOLERANCE * scale)
    is_slower = after > max(1.05 * before, before + 10e-6)
    print(
        f"{name:24}{ratio(before, after):>7}  run {duration(after)} / {duration(before)}, "
        f"first call {duration(ours.total)} / {duration(stock.total)}, "
        f"temporaries {size(ours.temporary_bytes)} / {size(stock.temporary_bytes)}"
        + "  SLOWER" * is_slower
        + "  DIFFERS" * differs
    )
    for finding in reports[0].findings:
        print(f"    {finding.kind}: {finding.detail}", flush=True)
    return Outcome(before / after, differs)


def each_case(names: Iterable[str]) -> Iterator[tuple[str, bodies.Case]]:
    """Each is yielded with 64-bit types on if it needs them."""
    for name in names:
        with jax.enable_x64("float64" in name or "int64" in name):
            yield name, CASES[name]()


def main(
    prefixes: Annotated[list[str] | None, typer.Argument(help="Default: every loop.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Time spent on each timing.")] = 0.5,
) -> None:
    names = [name for name in CASES if name.startswith(tuple(prefixes or [""]))]
    if not names:
        raise typer.BadParameter(f"no loop has such a name. They are: {', '.join(CASES)}.")
    warm_up()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; cliffless / stock")
    outcomes, loops = [], []
    for name, (fn, args) in each_case(names):
        outcomes.append(side_by_side(name, fn, args, seconds))
        for each in estimates.of_chosen_kernels(fn, jax.device_put(args), seconds):
            print(f"    {estimates.describe(*each)}")
            loops.append(each)
    speedups, differences = zip(*outcomes, strict=True)
    print(f"geometric mean {statistics.geometric_mean(speedups):.2f}×, least {min(speedups):.2f}×")
    print(estimates.tally(loops))
    raise typer.Exit(int(any(differences)))


if __name__ == "__main__":
    typer.run(main)
