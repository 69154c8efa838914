"""Timing jitted functions side by side."""

import functools
import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

_CALLS_PER_TURN, _SECONDS_PER_TURN = 5, 0.5


@dataclass(frozen=True, eq=False)
class FirstCall:
    """The stages of a first call, in seconds, and what it produced."""

    trace: float
    lower: float
    compile: float
    run: float
    compiled: jax.stages.Compiled
    result: Any

    @property
    def total(self) -> float:
        return self.trace + self.lower + self.compile + self.run

    @property
    def temporary_bytes(self) -> int:
        analysis: Any = self.compiled.memory_analysis()
        return analysis.temp_size_in_bytes


def check_request(command: str, fn: Any, **amounts: float | None) -> None:
    """Refuses what a command cannot measure, or an option that is no amount."""
    if not callable(fn):
        raise TypeError(f"{command} takes a function, not {type(fn).__name__}.")
    for name, value in amounts.items():
        if value is not None and not 0 <= value < math.inf:
            raise ValueError(f"{name} must be a finite number that is not negative, not {value!r}.")


def first_call(
    jitted: Any,
    args: Sequence[Any],
    during: Callable[[str], AbstractContextManager[Any]] = nullcontext,
) -> FirstCall:
    """Clear JAX's caches, then trace, lower, compile and run. Each is inside `during(stage)`."""
    jax.clear_caches()
    gc.collect()  # or freeing the last program would be charged to this one
    seconds = []

    def timed(stage: str, work: Callable[[], Any]) -> Any:
        with during(stage):
            started = time.perf_counter()
            outcome = work()
            seconds.append(time.perf_counter() - started)
        return outcome

    traced = timed("tracing", lambda: jitted.trace(*args))
    lowered = timed("lowering", traced.lower)
    compiled = timed("compiling", lowered.compile)
    result = timed("running", lambda: jax.block_until_ready(compiled(*args)))
    trace, lower, compile_, run = seconds
    return FirstCall(trace, lower, compile_, run, compiled, result)


def run_times(
    calls: Sequence[Callable[[], Any]],
    seconds: float | None,
    before_each: Callable[[], None] = lambda: None,
) -> list[float]:
    """The median time of each call. They take turns, so a change in load affects all alike.

    Without `seconds` there is one whole turn, so the number of calls does not depend on the clock.
    """
    samples: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + (seconds or 0)
    while not samples[0] or time.perf_counter() < deadline:
        for call, times in zip(calls, samples, strict=True):
            for _ in range(_CALLS_PER_TURN):
                before_each()
                started = time.perf_counter()
                jax.block_until_ready(call())
                times.append(time.perf_counter() - started)
                if seconds is not None and times[-1] > _SECONDS_PER_TURN:
                    break
    return [statistics.median(times) for times in samples]


@functools.cache
def start_jax() -> None:
    """Pay JAX's start-up, which would go to the first timing."""
    jax.jit(lambda x: jax.lax.scan(lambda h, row: (h + row, h), x[0], x))(
        np.ones((2, 2), np.float32)
    )


def warm_up() -> None:
    """Also turn the persistent cache off, for the rest of the process."""
    jax.config.update("jax_enable_compilation_cache", False)
    start_jax()
