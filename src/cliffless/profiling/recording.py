"""Running one call under JAX's profiler, at a bounded cost.

The profiler keeps two events for each launch on a CPU, and takes about 10 µs to hand them over. A
loop may launch millions. So such a call is recorded in short sessions, back to back, with a pause
whenever launches come thick. Each pause is a fixed part of the time so far, so the number of
events grows only with the logarithm of the call's length.
"""

import threading
import time
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

from cliffless.compat.profiler import Event, InUse, Session

_SHORTEST_SESSION, _LONGEST_SESSION, _SESSION_SHARE = 100e-6, 5e-3, 1 / 100
_PAUSE_SHARE = 1 / 16
_MOST_IN_A_SESSION, _MOST_IN_A_STRETCH = 100, 600  # events, before a pause


@dataclass
class Stretch:
    """The time between two pauses, by `perf_counter`, and the events of each thread in it."""

    start: float
    stop: float
    threads: list[list[Event]] = field(default_factory=list)


@dataclass
class Recording:
    """One call. It has no stretches if the profiler was in use."""

    start: float
    stop: float
    stretches: list[Stretch]
    is_whole: bool

    @property
    def seconds(self) -> float:
        return self.stop - self.start


def record(
    call: Callable[[], Any], names: Container[str], *, on_cpu: bool, is_whole: bool
) -> tuple[Any, Recording]:
    """The result of a call that waits for its work, and when these instructions ran."""
    sessions = _Sessions(names, on_cpu)
    cutter = None if is_whole else threading.Thread(target=sessions.cut, name="cliffless-profile")
    sessions.open()
    if cutter:
        cutter.start()
    start = time.perf_counter()
    try:
        result = call()
    finally:
        stop = time.perf_counter()
        sessions.done.set()
        if cutter:
            cutter.join()
        sessions.close()
    stretches = [each for each in sessions.stretches if each.start < stop and not sessions.in_use]
    for each in stretches:
        each.start, each.stop = max(each.start, start), min(each.stop, stop)
    return result, Recording(start, stop, stretches, is_whole)


class _Sessions:
    def __init__(self, names: Container[str], on_cpu: bool) -> None:
        self.stretches: list[Stretch] = []
        self.done, self.in_use = threading.Event(), False
        self._names, self._on_cpu = names, on_cpu
        self._session: Session | None = None
        self._opened, self._events = 0.0, 0

    def open(self, after_a_pause: bool = True) -> None:
        self._opened, self._session = time.perf_counter(), Session()
        if after_a_pause:
            self.stretches.append(Stretch(self._opened, self._opened))
            self._events = 0

    def close(self) -> int:
        """Returns the number of events."""
        session, self._session = self._session, None
        if session is None:
            return 0
        stretch, shift = self.stretches[-1], self._opened
        stretch.stop = time.perf_counter()
        try:
            threads = [*filter(None, session.events(self._names, self._on_cpu))]
        except InUse:
            self.in_use = True
            return 0
        stretch.threads += [
            [Event(name, start + shift, stop + shift, is_end) for name, start, stop, is_end in each]
            for each in threads
        ]
        self._events += (count := sum(map(len, threads)))
        return count

    def cut(self) -> None:
        start, length = self._opened, _SHORTEST_SESSION
        while not self.done.wait(length):
            pauses = self.close() > _MOST_IN_A_SESSION or self._events > _MOST_IN_A_STRETCH
            elapsed = time.perf_counter() - start
            if self.in_use or self.done.wait(elapsed * _PAUSE_SHARE * pauses):
                return
            longest = min(2 * length, elapsed * _SESSION_SHARE, _LONGEST_SESSION)
            length = _SHORTEST_SESSION if pauses else max(_SHORTEST_SESSION, longest)
            self.open(after_a_pause=pauses)
