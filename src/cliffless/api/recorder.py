"""Keeping a report of each program that JAX compiles."""

import functools
import os
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import jax

from cliffless.api import counting
from cliffless.api.report import Report
from cliffless.compat import scopes
from cliffless.compat.jaxprs import Jaxpr
from cliffless.compat.lowered import local_devices, peak_bytes
from cliffless.compat.sources import calling_line, definition_of
from cliffless.counting.result import Cost
from cliffless.counting.summary import Program
from cliffless.jaxpr.findings import CliffWarning, Finding
from cliffless.jaxpr.sources import UNKNOWN_SOURCE, nearer_the_user
from cliffless.jaxpr.walk import has_a_users_line

EAGER = "eager operations"
Count: TypeAlias = Callable[[], tuple[Program, Cost]]
# It is told of each executable that can run, and may have it counted.
OnCompiled: TypeAlias = Callable[[Report, Any, Count], None]

_TRACE_EVENT = "/jax/core/compile/jaxpr_trace_duration"


class _Pending(threading.local):
    """What has happened in this thread since a program was last lowered."""

    def __init__(self) -> None:
        self.trace: tuple[str, float] = ("", 0.0)
        self.findings: list[Finding] = []
        self.passes = 0.0

    def take(self) -> tuple[list[Finding], float]:
        taken, self.findings, self.passes = (self.findings, self.passes), [], 0.0
        return taken


class Recorder:
    """Keeps one report for each function, so that a long run does not grow without bound.

    Attributes:
        peak_bytes: Of the program that needs the most.
        own_seconds: The time that recording took.
        process: This one's number under `jax.distributed`, which is gone when Python exits.
    """

    def __init__(self, *, counts: bool, on_compiled: OnCompiled | None = None) -> None:
        self.peak_bytes, self.own_seconds, self.process = 0, 0.0, 0
        self._counts, self._lock, self._pending = counts, threading.Lock(), _Pending()
        self._on_compiled = on_compiled
        self._reports: dict[tuple[str, str], Report] = {}

    def __enter__(self) -> "Recorder":
        """JAX tells how long tracing took only to those who listen."""
        jax.monitoring.register_event_duration_secs_listener(self._hear)
        return self

    def __exit__(self, *_: object) -> None:
        jax.monitoring.unregister_event_duration_listener(self._hear)

    @property
    def reports(self) -> list[Report]:
        with self._lock:
            return list(self._reports.values())

    def note(self, findings: list[Finding], seconds: float) -> None:
        self._pending.findings += findings
        self._pending.passes += seconds

    def watch(self, name: str, jaxpr: Jaxpr, inner: scopes.Watch) -> scopes.Watch:
        return _Build(self, self._pending, name, jaxpr, inner)

    def add(self, report: Report, jaxpr: Jaxpr, executable: Any) -> None:
        started, peak = time.perf_counter(), 0
        try:
            memory = executable.memory_analysis()
            peak = 0 if memory is None else peak_bytes(memory)
            count = functools.cache(lambda: counting.count_executable(executable, jaxpr))
            if devices := local_devices(executable):
                report = replace(report, device=devices[0].device_kind)
                self.process = devices[0].process_index
                if self._on_compiled is not None:
                    self._on_compiled(report, executable, count)
            if self._counts and report.name != EAGER:
                report = replace(report, cost=count()[1])
        except Exception as error:  # a report that lacks a figure must not end the user's run
            message = f"cliffless: the report has no cost for {report.name} ({error!r})."
            warnings.warn(message, CliffWarning, stacklevel=2)
        with self._lock:
            key = report.name, report.source
            earlier = self._reports.get(key)
            self._reports[key] = merged([earlier, report] if earlier else [report])
            self.peak_bytes = max(self.peak_bytes, peak)
            self.own_seconds += time.perf_counter() - started

    def _hear(self, event: str, duration_secs: float, **details: Any) -> None:
        if event == _TRACE_EVENT:
            self._pending.trace = str(details.get("fun_name")), duration_secs


def merged(reports: list[Report]) -> Report:
    """One report with the name of the first, the time of all, and the cost of the costliest."""
    stages: Counter[str] = Counter()
    for report in reports:
        stages.update(report.stages)
    costs = [report.cost for report in reports if report.cost is not None]
    return replace(
        reports[0],
        findings=tuple(dict.fromkeys(each for report in reports for each in report.findings)),
        seconds=sum(report.seconds for report in reports),
        stages=dict(stages),
        cost=max(costs, key=lambda cost: cost.flops, default=None),
        compilations=sum(report.compilations for report in reports),
    )


class _Build:
    """One program's way through JAX. It is reported once it has been compiled."""

    def __init__(
        self, recorder: Recorder, pending: _Pending, name: str, jaxpr: Jaxpr, inner: scopes.Watch
    ) -> None:
        self._recorder, self._pending, self._inner = recorder, pending, inner
        self._jaxpr, self._report = jaxpr, Report(name=str(name))

    def lowering(self, lower: Callable[[], Any]) -> Any:
        pending, name, source = self._pending, self._report.name, definition_of(self._jaxpr)
        # A loop that was rolled while tracing belongs to the user's next program.
        waiting = pending.take() if source is None else ([], 0.0)
        (traced, tracing), early = pending.trace, pending.passes
        started = time.perf_counter()
        try:
            computation = self._inner.lowering(lower)
        finally:
            findings, passes = pending.take()
            pending.trace, (pending.findings, pending.passes) = ("", 0.0), waiting
        stages = {
            "tracing": max(0.0, tracing - early) if traced == name else 0.0,
            "passes": passes,
            "lowering": max(0.0, time.perf_counter() - started - (passes - early)),
        }
        caller = calling_line() or UNKNOWN_SOURCE
        if source is None:
            is_the_users = findings or has_a_users_line(self._jaxpr)
            name, source = (name, caller) if is_the_users else (EAGER, "")
        elif name == "<lambda>":
            name = f"lambda at {os.path.basename(source)}"
        findings = nearer_the_user(findings, caller)
        self._report = Report(tuple(findings), passes, name=name, source=source, stages=stages)
        return computation

    def compiling(self, compile_: Callable[[], Any]) -> Any:
        started = time.perf_counter()
        executable = self._inner.compiling(compile_)
        stages = {**self._report.stages, "compiling": time.perf_counter() - started}
        self._recorder.add(replace(self._report, stages=stages), self._jaxpr, executable)
        return executable
