"""One executable under the profiler: recording its calls, and charging their time to lines."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from cliffless.counting.result import Cost
from cliffless.counting.summary import Program
from cliffless.profiling.causes import Cause
from cliffless.profiling.launches import Launch, Loop, launches_of
from cliffless.profiling.ledger import Ledger
from cliffless.profiling.recording import record
from cliffless.profiling.result import UNATTRIBUTED
from cliffless.profiling.timeline import Samples, samples_of, without_overhead

# A shorter launch takes about as long to launch and record as to run.
_SHORTEST_ON_A_CPU, _SHORTEST_ELSEWHERE = 2e-6, 10e-6
_BOUND_BY_LAUNCHES = 10e-6
_MOST_WHEN_REPEATED, _MOST_IN_A_SCRIPT = 60_000, 10_000  # launches of a call that is not sampled

_IN_USE = "JAX's profiler was already in use, so there are no times by line. Stop the other trace."
_NO_EVENTS = "JAX's profiler gave no events for this program, so there are no times by line."
_SAMPLED = "There were too many launches to record them all, so the lines' times are sampled."


class Measured:
    """An executable's launches, and what the profiler has seen of them.

    Args:
        devices: This process's own, of those that it runs on.
        is_repeated: Whether every call has the same arguments, and is made only to be measured.
    """

    def __init__(
        self, program: Program, cost: Cost, devices: Sequence[Any], *, is_repeated: bool
    ) -> None:
        self._launches, self._is_repeated = launches_of(program), is_repeated
        self._most_launches = _MOST_WHEN_REPEATED if is_repeated else _MOST_IN_A_SCRIPT
        self._devices, self._on_cpu = len(devices), devices[0].platform == "cpu"
        machines = cost.devices // len(devices) if self._on_cpu else cost.devices
        self._blank = Ledger({}, 1, cost.model_flops or 0, devices[0].device_kind, machines)
        self._counted_flops = cost.flops
        launches = self._launches.values()
        self._is_open_ended = any(each.runs_vary and each.loop for each in launches)
        is_few = sum(each.runs for each in launches) * len(devices) <= self._most_launches
        # An accelerator's profiler is slow to start, and bounds its events by itself.
        self._is_whole = not self._on_cpu or (is_few and not self._is_open_ended)
        self._samples, self._is_provisional, self._was_in_use = Samples(), False, False

    def record(self, call: Callable[[], Any], *, is_typical: bool = True) -> tuple[Any, float]:
        """The result of a call that waits for its work, and its time without the profiler's.

        A recording that is not typical, or that was sampled in vain, gives way to the next.
        """
        is_whole = self._is_whole
        result, recording = record(call, self._launches, on_cpu=self._on_cpu, is_whole=is_whole)
        if not recording.stretches:
            self._was_in_use = True
            return result, recording.seconds
        new = samples_of(recording, self._launches)
        if self._is_open_ended and self._on_cpu and self._is_repeated:
            self._is_whole = new.runs <= self._most_launches
        if self._is_provisional:
            self._samples = Samples()
        self._samples.add(new)
        self._is_provisional = not is_typical or (self._is_whole and not is_whole)
        return result, self._native_seconds(new)

    def ledger(self, seconds: float) -> Ledger:
        """Of one call that takes this long."""
        ledger, is_seen = replace(self._blank, accounts={}), bool(self._samples.recorded_runs)
        # With other arguments, a call that takes longer than those recorded has more trips.
        varies = is_seen and self._is_open_ended and not self._is_repeated
        flops, longer = 0.0, seconds / self._native_seconds(self._samples) if varies else 1
        for launch in self._launches.values():
            runs, owner = self._runs(launch, longer), self._owner(launch)
            account = ledger.account(owner.source if is_seen else UNATTRIBUTED)
            account.add_work(launch, runs, is_tiny=owner is not launch)
            flops += launch.work.flops * runs
        times = self._times(seconds) if is_seen else {}
        for owner, time in times.items():
            ledger.account(owner.source).add_time(time, self._cause(owner, time))
        rest = ledger.account(UNATTRIBUTED)
        rest.add_time(max(0, seconds - sum(times.values())))
        if self._counted_flops:  # as written, it would take the same branches and trips
            ledger.model_flops *= flops / self._counted_flops
        if self._launches and not is_seen:
            ledger.notes = (_IN_USE if self._was_in_use else _NO_EVENTS,)
            rest.figures["unknown"] += self._is_open_ended
        elif self._samples.paused_seconds:
            ledger.notes = (_SAMPLED,)
        return ledger

    def _native_seconds(self, samples: Samples) -> float:
        """Of their mean call, without the profiler."""
        runs = samples.total_recorded * self._on_cpu
        return without_overhead(samples.seconds, runs, samples.overhead) / samples.calls

    def _times(self, seconds: float) -> dict[Launch | Loop, float]:
        """The profiler gives the shares, and the clock the total."""
        samples, overhead = self._samples, self._overhead(seconds)
        owned: dict[Launch | Loop, list[str]] = defaultdict(list)
        for name in samples.recorded_runs:
            owned[self._owner(self._launches[name])].append(name)
        times = {}
        for owner, names in owned.items():
            recorded = sum(samples.recorded_seconds[name] for name in names)
            runs = sum(samples.recorded_runs[name] for name in names)
            overlapped = sum(samples.overlapped_seconds[name] for name in names)
            own = without_overhead(recorded, runs, overhead) * (1 - overlapped / (recorded or 1))
            times[owner] = own + sum(samples.paused_seconds[name] for name in names)
        busy, idle = sum(times.values()), samples.idle_seconds
        attributed = max(seconds - idle / samples.calls, seconds * busy / (busy + idle))
        return {owner: attributed * time / busy for owner, time in times.items()}

    def _overhead(self, seconds: float) -> float:
        """Of recording a launch: what made the recorded calls slower, as far as is credible."""
        samples = self._samples
        least = samples.overhead * self._on_cpu
        slower = samples.seconds - seconds * samples.calls
        return min(max(least, slower / samples.total_recorded), 2 * least)

    def _owner(self, launch: Launch) -> Launch | Loop:
        """One that is too short to time by itself is charged to its loop."""
        runs = self._samples.recorded_runs[launch.name]
        shortest = _SHORTEST_ON_A_CPU if self._on_cpu else _SHORTEST_ELSEWHERE
        is_short = self._samples.recorded_seconds[launch.name] <= runs * shortest
        return launch.loop if is_short and launch.loop else launch

    def _cause(self, owner: Launch | Loop, seconds: float) -> Cause | None:
        if owner.cause is None and isinstance(owner, Launch) and owner.loop:
            return owner.loop.cause if seconds < _BOUND_BY_LAUNCHES * self._runs(owner) else None
        return owner.cause

    def _runs(self, launch: Launch, longer: float = 1) -> float:
        samples = self._samples
        if not launch.runs_vary or launch.is_declared or not samples.recorded_runs:
            return launch.runs
        seen = samples.recorded_runs[launch.name] + samples.paused_runs[launch.name]
        return seen / samples.calls / self._devices * (longer if launch.loop else 1)
