"""Counting and timing the calls of a whole process, without slowing it down.

Every call is counted. To time one, the process has to wait for it, and loses whatever it would have
done meanwhile. So a call is timed only while that loss stays within an allowance, and the others
are taken to last as long as the latest timed ones. Of the timed calls, ever fewer are recorded.
"""

import contextlib
import statistics
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from cliffless.compat import calls
from cliffless.profiling.ledger import Ledger
from cliffless.profiling.measured import Measured

_ALLOWANCE = 0.02  # of the time since the start
_ALWAYS_TIMED, _TIMED_WHEN_SHORT, _RECORDING_GROWTH = 3, 16, 4
# What JAX's dispatch costs in Python. A call that lasts `_LONG` times as long may stay there.
_DISPATCH_SECONDS, _SECONDS_PER_ARRAY, _LONG = 150e-6, 15e-6, 50
_CLOCKED_EVERY, _BRIEF = 64, 500e-6


@dataclass
class Total:
    """Of all the executables of a function. The ledger has those whose lines are known."""

    calls: int = 0
    seconds: float = 0
    ledger: Ledger = field(default_factory=Ledger)


@dataclass(eq=False)
class _Reading:
    """What is known of one executable's calls. It outlives the executable until it is added up."""

    key: Hashable
    measured: Measured | None
    calls: int = 0
    seconds: float = 0
    latest: deque[float] = field(default_factory=lambda: deque(maxlen=5))
    fast_calls: int = 0
    clocked: list[float] = field(default_factory=list)  # the first and the last of the fast ones

    @property
    def typical(self) -> float:
        return statistics.median_low(self.latest) if self.latest else 0

    def add_to(self, total: Total) -> None:
        each = self.typical
        if rounds := (self.fast_calls - 1) // _CLOCKED_EVERY * bool(self.clocked):
            # Short calls overlap with their dispatch, which the timed ones could not.
            each = min(each, (self.clocked[-1] - self.clocked[0]) / (rounds * _CLOCKED_EVERY))
        seconds = self.seconds + self.fast_calls * each
        count = self.calls + self.fast_calls
        total.calls, total.seconds = total.calls + count, total.seconds + seconds
        if self.measured and seconds:
            total.ledger.add(self.measured.ledger(seconds / count), count)


class _Thread(threading.local):
    """`running` has, for each executable, a result of a call that may not have ended."""

    def __init__(self) -> None:
        self.running: dict[int, weakref.ref[Any]] = {}


class Meters:
    """Watches executables, and adds up their calls by function."""

    def __init__(self) -> None:
        self.timing, self.thread = threading.Lock(), _Thread()
        self._started, self._spent = time.perf_counter(), 0.0
        self._live: set[_Reading] = set()
        self._dropped: deque[_Reading] = deque()
        self._totals: dict[Hashable, Total] = {}
        self._lock = threading.Lock()

    def watch(self, key: Hashable, executable: Any, measured: Measured | None) -> None:
        meter = _Meter(self, reading := _Reading(key, measured))
        weakref.finalize(meter, self._dropped.append, reading)
        calls.observe(executable, meter)
        with self._lock:
            self._live.add(reading)
            while self._dropped:
                self._close(self._dropped.popleft())

    def finish(self) -> dict[Hashable, Total]:
        with self._lock:
            for reading in list(self._live):
                self._close(reading)
            return dict(self._totals)

    def can_afford(self, seconds: float) -> bool:
        return self._spent + seconds < _ALLOWANCE * (time.perf_counter() - self._started)

    def spend(self, seconds: float) -> None:
        self._spent += seconds

    def _close(self, reading: _Reading) -> None:
        if reading in self._live:
            self._live.remove(reading)
            reading.add_to(self._totals.setdefault(reading.key, Total()))


class _Meter:
    """A `calls.Observer`."""

    def __init__(self, meters: Meters, reading: _Reading) -> None:
        self._meters, self._thread, self._reading = meters, meters.thread, reading
        self._timed, self._next_recorded, self._dispatch = 0, 0, _DISPATCH_SECONDS
        self._returned, self._is_brief = 0.0, False

    def through_python(self, call: Callable[[], Any], arguments: Sequence[Any]) -> Any:
        meters, reading = self._meters, self._reading
        self._dispatch = _DISPATCH_SECONDS + _SECONDS_PER_ARRAY * len(arguments)
        # The time since the last call is what waiting for that one would have cost.
        loss = min(time.perf_counter() - self._returned, reading.typical)
        is_wanted = self._timed < _ALWAYS_TIMED or meters.can_afford(loss)
        if is_wanted and meters.timing.acquire(blocking=False):
            try:
                results, seconds = self._time(call, arguments)
                meters.spend(loss)
            finally:
                meters.timing.release()
        else:
            results, seconds = call(), reading.typical
            self._leave_running(results)
        reading.calls, reading.seconds = reading.calls + 1, reading.seconds + seconds
        self._returned = time.perf_counter()
        return results

    def holds_back(self, is_final: bool) -> bool:
        is_timed = is_final or self._reading.calls >= _TIMED_WHEN_SHORT
        return not is_timed or self._reading.typical > _LONG * self._dispatch

    def on_fast_path(self, results: Sequence[Any]) -> None:
        """It does next to nothing, since the call itself may take only microseconds."""
        reading = self._reading
        if not reading.fast_calls % _CLOCKED_EVERY:
            reading.clocked[1:] = [time.perf_counter()]
            self._is_brief = reading.typical < _BRIEF
        reading.fast_calls += 1
        if not self._is_brief:
            self._leave_running(results)

    def _leave_running(self, results: Sequence[Any]) -> None:
        if results and isinstance(results[0], jax.Array):
            self._thread.running[id(self)] = weakref.ref(results[0])

    def _time(self, call: Callable[[], Any], arguments: Sequence[Any]) -> tuple[Any, float]:
        running, reading = self._thread.running, self._reading
        _wait_for([*(each() for each in running.values()), *arguments])
        running.clear()
        started, is_first = time.perf_counter(), not self._timed
        # Recording may need a thread, and none can start once Python is exiting.
        is_due = self._timed >= self._next_recorded and threading.main_thread().is_alive()
        if reading.measured and is_due:
            results, seconds = reading.measured.record(
                lambda: _wait_for(call()), is_typical=not is_first
            )
            self._meters.spend(time.perf_counter() - started - seconds)
            self._next_recorded = max(2, _RECORDING_GROWTH * self._timed)
        else:
            results = _wait_for(call())
            seconds = time.perf_counter() - started
        if self._timed == 1:  # the first call paid for memory that later ones use again
            reading.latest.clear()
        reading.latest.append(seconds)
        self._timed += 1
        return results, seconds


def _wait_for(values: Sequence[Any]) -> Sequence[Any]:
    """An error stays with its array, to be raised where the program would have met it."""
    for value in values:
        if isinstance(value, jax.Array) and hasattr(value, "block_until_ready"):
            with contextlib.suppress(RuntimeError):
                value.block_until_ready()
    return values
