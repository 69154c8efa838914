"""Fit the CPU's rates to this machine: python -m benchmarks.fit

It times every loop of the benchmark and the sweep, as XLA runs it and under each schedule, and
with --write replaces `perf/rates/cpu.toml`.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import typer
from scipy.optimize import least_squares

from benchmarks import estimates, sweep
from benchmarks.bodies import Case
from benchmarks.estimates import Timing
from benchmarks.programs import PROGRAMS
from benchmarks.programs.rolling import draw
from cliffless.api.measure import warm_up
from cliffless.codegen.cpu import host
from cliffless.perf.machine import RATES, Machine

_HEADING = "# Seconds for each unit, from `python -m benchmarks.fit`.\n"
_PULL = 4  # towards today's rates, which holds those that few loops tell apart
_OPTIMISM = 2  # overrating a kernel may slow a program, and underrating one only forgoes a gain

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda x: x,
    **{name: getattr(jnp, name) for name in ("tanh", "exp", "sin", "cosh", "arctan", "tan")},
    "polynomial": lambda x: ((x + 1) * x - 2) * x - (x * x - 3) * 0.1 * x,
    "pow": lambda x: abs(x) ** 0.3,
    "rem": lambda x: x % 0.7,
}


def recurrence(function: Callable[..., Any], lanes: int, dtype: type) -> Case:
    def step(h: jax.Array, x: jax.Array) -> Any:
        return (function(x - 0.1 * h),) * 2

    rows = draw(min(20_000, 2**22 // lanes), lanes).astype(dtype) / 9
    return lambda xs: jax.lax.scan(step, xs[0], xs), (rows,)


def turning(square: jax.Array, xs: jax.Array) -> jax.Array:
    return jax.lax.scan(lambda h, x: (h.T * 0.5 + x, None), square, xs)[0]


def cases() -> Iterator[tuple[str, Case]]:
    """Each is yielded with 64-bit types on if it needs them."""
    for name, program in PROGRAMS.items():
        if program.with_stock and "kernel" in program.passes:
            with jax.enable_x64(program.needs_x64):
                yield name, (program.fn, program.make_args())
    yield from sweep.each_case(sweep.CASES)
    for side in (40, 300, 1000):
        yield f"turning[{side}]", (turning, (draw(side, side), draw(20)))
    for name, function in _FUNCTIONS.items():
        for lanes, dtype in (
            (1, np.float32),
            (9, np.float32),
            (1, np.float64),
            (64, np.float32),
            (2**17, np.float32),
        ):
            with jax.enable_x64(dtype is np.float64):
                yield f"{name}[{lanes},{dtype.__name__}]", recurrence(function, lanes, dtype)


def instruction_sets() -> list[host.Host]:
    """A CPU with AVX-512 also stands in for one that has only AVX2."""
    own = host.host()
    return [own, *[host.Host(own.triple, "x86-64-v3", "", 32)] * (own.vector_bytes > 32)]


def fitted(loops: Sequence[Sequence[Timing]], machine: Machine) -> Machine:
    """The rates that best give each time, and each kernel's ratio to XLA."""
    names, start = list(machine.rates), np.log(list(machine.rates.values()))
    amounts = [np.array([[t.usage[name] for name in names] for t in loop]) for loop in loops]
    measured = [np.log([timing.seconds for timing in loop]) for loop in loops]

    def errors(logs: np.ndarray) -> np.ndarray:
        each = [np.log(a @ np.exp(logs)) - m for a, m in zip(amounts, measured, strict=True)]
        ratios = [(error[1:] - error[0]) / math.sqrt(len(error) - 1) for error in each]
        ratios = [np.where(error < 0, _OPTIMISM * error, error) for error in ratios]
        times = [e / 2 for e, loop in zip(each, loops, strict=True) if loop[0].has_known_trips]
        return np.concatenate([*times, *ratios, _PULL * (logs - start)])

    rates = np.exp(least_squares(errors, start, loss="soft_l1", f_scale=0.7).x)
    return replace(machine, rates=dict(zip(names, rates, strict=True)))


def main(
    seconds: Annotated[float, typer.Option(min=0, help="Time spent on each loop.")] = 0.5,
    write: Annotated[bool, typer.Option(help="Save the rates in the package.")] = False,
) -> None:
    warm_up()
    loops = []
    for cpu in instruction_sets():
        with mock.patch.object(host, "_own_cpu", return_value=cpu):
            machine = estimates.this_machine()
            for name, (fn, args) in cases():
                for timings in estimates.timed(fn, args, seconds):
                    loops.append(timings)
                    gains = estimates.describe(*estimates.speed_ups(timings, machine))
                    print(f"{name:30}{cpu.vector_bytes}-byte {gains}")
    better = fitted(loops, machine)
    for whose, each in (("today's", machine), ("these", better)):
        print(
            f"With {whose} rates, {estimates.tally([estimates.speed_ups(x, each) for x in loops])}"
        )
    table = "".join(f'"{name}" = {rate:.2g}\n' for name, rate in better.rates.items())
    print(table)
    if write:
        (RATES / "cpu.toml").write_text(_HEADING + table, "utf-8")


if __name__ == "__main__":
    typer.run(main)
