"""Profiling one function, or every program of a process."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax

from cliffless.api.recorder import EAGER, Count
from cliffless.api.report import Report
from cliffless.api.trials import Trial
from cliffless.compat import hook
from cliffless.compat.lowered import local_devices
from cliffless.compat.profiler import own_lines_from_the_cache
from cliffless.counting.result import Cost
from cliffless.counting.units import size
from cliffless.profiling import meters
from cliffless.profiling.measured import Measured

_TIMED_SHARE, _MOST_CALLS, _CALLS_ACROSS_PROCESSES = 1 / 3, 200, 3
_MANY_HOST_BYTES = 10**6
_LONG_CALL = 0.5  # seconds. The profiler adds too little to need a call without it.


def profiled(trial: Trial, seconds: float) -> Report:
    """The report of a first call, with the timing of later ones."""
    compiled: list[tuple[Report, Any, Count]] = []
    hook.attach()  # also where the passes are off
    with own_lines_from_the_cache(True):
        run = trial.with_passes(counts=True, on_compiled=lambda *new: compiled.append(new))
    if not compiled or jax.config.jax_disable_jit:
        raise ValueError("profile needs one compiled program, and got none. Is jit disabled?")
    # A library may run eager operations before it, and a callback anything after it.
    named = [each for each in compiled if each[0].name != EAGER]
    _, executable, count = named[0] if named else max(compiled, key=lambda x: _work_in(x[2]()[1]))
    program, cost = count()
    measured = Measured(program, cost, local_devices(executable), is_repeated=True)
    is_shared = trial.spans_processes(run)

    def turns(budget: float) -> Iterator[Callable[[], Any]]:
        deadline = time.perf_counter() + budget
        for _ in range(_CALLS_ACROSS_PROCESSES if is_shared else _MOST_CALLS):
            trial.prepare()
            yield lambda: jax.block_until_ready(trial.call(run))
            if not is_shared and time.perf_counter() > deadline:
                return

    is_long = not is_shared and run.report.stages["running"] > _LONG_CALL
    times = [] if is_long else [*map(_seconds, turns(seconds * _TIMED_SHARE))]
    recorded = [measured.record(call)[1] for call in turns(seconds * (1 - _TIMED_SHARE))]
    ledger = measured.ledger(statistics.median_low(times or recorded))
    if trial.host_bytes >= _MANY_HOST_BYTES:
        ledger.notes += (
            f"Copying {size(trial.host_bytes)} of NumPy arguments at each call is unattributed. "
            "`jax.device_put` would copy them once.",
        )
    return replace(run.report, cost=cost, timing=ledger.timing(run.report.findings))


def _work_in(cost: Cost) -> int:
    return cost.flops + cost.bytes_accessed


def _seconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


class ProcessProfiler:
    """Its `watch` is a recorder's `on_compiled`."""

    def __init__(self) -> None:
        self._meters = meters.Meters()
        jax.config.update(own_lines_from_the_cache.name, True)

    def watch(self, report: Report, executable: Any, count: Count) -> None:
        """An eager operation's executable serves many lines, so it is only timed."""
        devices, measured = local_devices(executable), None
        try:
            if report.name != EAGER:
                measured = Measured(*count(), devices, is_repeated=False)
        finally:
            self._meters.watch((report.name, report.source), executable, measured)

    def with_times(self, reports: list[Report]) -> list[Report]:
        totals = self._meters.finish()
        return [_with(totals.get((x.name, x.source), meters.Total()), x) for x in reports]


def _with(total: meters.Total, report: Report) -> Report:
    return replace(
        report,
        stages={**report.stages, "running": total.seconds},
        calls=total.calls,
        timing=total.ledger.timing(report.findings) if total.ledger.calls else None,
    )
