"""JAX's profiler, without the files and the set-up that `jax.profiler.trace` adds to each use."""

import functools
import math
import warnings
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import jax
from jax._src import config
from jax._src.lib import _profiler

# JAX's persistent cache ignores source lines, so it may give a program with those of an older file.
own_lines_from_the_cache = config.compilation_cache_include_metadata_in_key

_END, _NEW_TASK = "end: ", "ThreadpoolListener::StartRegion"


class Event(NamedTuple):
    """An instruction's start, or on a CPU its end, in seconds from the start of the session."""

    name: str
    start: float
    stop: float
    is_end: bool


class InUse(Exception):
    """Another session was running, so this one recorded nothing."""


class Session:
    """It records from when it is made."""

    def __init__(self) -> None:
        self._session = _profiler.ProfilerSession(_options())

    def events(self, names: Container[str], on_cpu: bool) -> list[list[Event]]:
        """Stops it. For each thread or stream, the events of the instructions with these names."""
        try:
            planes = self._session.stop_and_get_profile_data().planes
        except jax.errors.JaxRuntimeError as error:
            if "ALREADY_EXISTS" in str(error):
                raise InUse from error
            raise
        prefix, read = ("/host:", _of_a_thread) if on_cpu else ("/device:", _of_a_stream)
        lines = (line for each in planes if each.name.startswith(prefix) for line in each.lines)
        return [list(read(line, names)) for line in lines]


def _of_a_thread(line: Any, names: Container[str]) -> Iterator[Event]:
    """Its events, with true ends.

    The task that completes a threaded instruction runs the next ones, and only then notes that
    end. So the end is moved back to the first of them.
    """
    returned: dict[str, float] = {}
    first_in_task = math.inf
    for event in line.events:
        if (written := event.name) == _NEW_TASK:
            first_in_task = math.inf
        elif (name := written.removeprefix(_END)) in names:
            start, stop = event.start_ns / 1e9, event.end_ns / 1e9
            if name == written:
                returned[name], first_in_task = stop, min(first_in_task, start)
            elif start > returned.get(name, 0):
                start = stop = min(stop, first_in_task)
            yield Event(name, start, stop, name != written)


def _of_a_stream(line: Any, names: Container[str]) -> Iterator[Event]:
    """An event has its kernel's name, and the instruction's among its statistics."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # jaxlib's own
        labelled = [(dict(event.stats).get("hlo_op", event.name), event) for event in line.events]
    for name, event in labelled:
        if name in names:
            yield Event(name, event.start_ns / 1e9, event.end_ns / 1e9, False)


@functools.cache
def _options() -> Any:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level = 0, 1
    options.enable_hlo_proto = False
    return options
