"""Measuring one program."""

import multiprocessing
import statistics
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

import jax

import cliffless
from benchmarks import estimates
from benchmarks.program import Program
from benchmarks.programs import PROGRAMS
from cliffless.api import measure
from cliffless.api.differences import largest_difference
from cliffless.api.explain import observed


@dataclass(frozen=True)
class Stages:
    """A first call, in seconds. `rewrite` includes generating kernels; `lower` is JAX's share."""

    trace: float
    rewrite: float
    lower: float
    compile: float
    total: float


@dataclass(frozen=True)
class Figures:
    first_call: Stages
    run: float
    temporary_bytes: int


@dataclass(frozen=True)
class Comparison:
    """`fired` lists the passes applied. `difference` is the largest among all three results.

    `slowdowns` are our times on the program's other data, over that on the usual data.
    `speed_ups` has the estimated and the measured gain of each loop's kernel over XLA's loop.
    """

    ours: Figures
    stock: Figures | None
    peer_run: float
    fired: tuple[str, ...]
    difference: float
    floor_run: float | None
    slowdowns: dict[str, float]
    speed_ups: list[tuple[float, float]]


def compare(program: Program, seconds: float, processes: int = 0) -> Comparison:
    """With `processes`, our first call is timed once in each of that many new ones.

    It is too short to average out the machine's load, as stock's does, and a repeat in this
    process would find its kernel already compiled.
    """
    with jax.enable_x64(program.needs_x64):
        return _compare(program, seconds, processes)


def _compare(program: Program, seconds: float, processes: int) -> Comparison:
    host_args = program.make_args()
    args = jax.block_until_ready(jax.device_put(host_args))
    jitted, reports = _strict(program)
    contenders = [jitted, jax.jit(program.fn)] if program.with_stock else [jitted]
    rounds = [[measure.first_call(f, args) for f in contenders] for _ in range(program.repeats)]
    calls = [min(column, key=lambda call: call.total) for column in zip(*rounds, strict=True)]
    report = reports[[first for first, *_ in rounds].index(calls[0])]

    pairs = [(program.like_peer(calls[0].result), program.like_peer(program.peer(*host_args)))]
    pairs += [(calls[0].result, call.result) for call in calls[1:]]
    runs = measure.run_times([partial(call.compiled, *args) for call in calls], seconds)
    ours = Figures(_stages(calls[0], report.seconds), runs[0], calls[0].temporary_bytes)
    if processes and program.repeats == 1:
        ours = replace(ours, first_call=_median_of_new_processes(program.name, processes))
    stock = None
    if program.with_stock:
        stock = Figures(_stages(calls[1], 0), runs[1], calls[1].temporary_bytes)
    has_loops = seconds and "kernel" in program.passes
    speed_ups = estimates.of_chosen_kernels(program.fn, args, seconds / 2) if has_loops else []
    # Last and apart, because BLAS threads keep spinning after a call.
    (peer_run,) = measure.run_times([partial(program.peer, *host_args)], seconds / 2)
    fired = tuple(dict.fromkeys(finding.kind for finding in report.findings if finding.applied))
    difference = max(largest_difference(*pair) for pair in pairs)
    floor_run = None
    if program.floor is not None:
        (floor_run,) = measure.run_times([partial(program.floor, *host_args)], seconds / 2)
    slowdowns = {}
    for name, change in program.other_data.items():
        both = args, jax.device_put(change(*host_args))
        usual, other = measure.run_times(
            [partial(calls[0].compiled, *x) for x in both], seconds / 8
        )
        slowdowns[name] = other / usual
    return Comparison(ours, stock, peer_run, fired, difference, floor_run, slowdowns, speed_ups)


def _strict(program: Program) -> tuple[Any, list[cliffless.Report]]:
    return observed(cliffless.jit(program.fn, strict=True))


def _stages(call: measure.FirstCall, rewrite: float) -> Stages:
    return Stages(call.trace, rewrite, call.lower - rewrite, call.compile, call.total)


def _median_of_new_processes(name: str, count: int) -> Stages:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        samples = pool.map(_first_call_here, [name] * count, chunksize=1)
    return Stages(*map(statistics.median, zip(*map(astuple, samples), strict=True)))


def _first_call_here(name: str) -> Stages:
    measure.warm_up()
    jax.config.update("jax_enable_x64", PROGRAMS[name].needs_x64)
    jitted, reports = _strict(PROGRAMS[name])
    args = jax.block_until_ready(jax.device_put(PROGRAMS[name].make_args()))
    return _stages(measure.first_call(jitted, args), reports[0].seconds)
