"""From the profiler's events to the time for which each launch ran."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cliffless.perf.machine import Usage
from cliffless.profiling.launches import Launch
from cliffless.profiling.recording import Recording, Stretch

_LONGEST_GAP = 10e-6  # before a launch, which is then the cost of launching it
_SHORTEST_MISSED = 100e-6
_MOST_SECONDS_PER_EFFORT = 100e-9
_MOST_OVERHEAD, _FEWEST_LAUNCHES = 2e-6, 8
_LEAST_LEFT = 0.03  # of a recorded time, when the profiler's overhead is taken off


class _Span(NamedTuple):
    stop: float
    start: float
    name: str


@dataclass
class Samples:
    """Sums over recorded calls, by the names of launches.

    Attributes:
        recorded_seconds, recorded_runs: As the profiler saw them, its own overhead included.
        overlapped_seconds: The part of them that is owed to other launches. Those that run at once
            have equal shares of that time.
        paused_seconds, paused_runs: Inferred for its pauses, from what it saw on either side.
        seconds, idle_seconds: Of the calls, and of the time in which no launch ran.
    """

    recorded_seconds: Usage = field(default_factory=Usage)
    recorded_runs: Usage = field(default_factory=Usage)
    overlapped_seconds: Usage = field(default_factory=Usage)
    paused_seconds: Usage = field(default_factory=Usage)
    paused_runs: Usage = field(default_factory=Usage)
    calls: int = 0
    seconds: float = 0
    idle_seconds: float = 0

    def add(self, other: "Samples") -> None:
        for name, more in vars(other).items():
            setattr(self, name, getattr(self, name) + more)

    @property
    def total_recorded(self) -> float:
        return sum(self.recorded_runs.values())

    @property
    def runs(self) -> float:
        return self.total_recorded + sum(self.paused_runs.values())

    @property
    def overhead(self) -> float:
        """What recording a launch costs at least. Every loop has one that does next to nothing."""
        runs = self.recorded_runs.items()
        fewest = _FEWEST_LAUNCHES * max(self.calls, 1)
        means = (self.recorded_seconds[name] / n for name, n in runs if n >= fewest)
        return 0.9 * least if (least := min(means, default=0)) < _MOST_OVERHEAD else 0


def without_overhead(seconds: float, runs: float, overhead: float) -> float:
    return max(seconds - runs * overhead, _LEAST_LEFT * seconds)


def samples_of(recording: Recording, launches: Mapping[str, Launch]) -> Samples:
    total, stretches = Samples(calls=1, seconds=recording.seconds), recording.stretches
    spans = [_spans(each) for each in stretches]
    if not recording.is_whole:
        _fill_silences(stretches, spans, launches)
    # Each stretch stands for the time up to the middle of the pauses around it.
    middles = [(a.stop + b.start) / 2 for a, b in itertools.pairwise(stretches)]
    edges = [recording.start, *middles, recording.stop]
    for i, stretch in enumerate(stretches):
        paused = edges[i + 1] - edges[i] - (stretch.stop - stretch.start)
        own = _summed(stretch, spans[i])
        if paused > 0 and not recording.is_whole:
            _extend(own, paused, launches)
        total.add(own)
    return total


def _spans(stretch: Stretch) -> list[_Span]:
    """In the order of their ends. On a CPU the end is an event of its own, on any thread."""
    starts, ends = defaultdict[str, list[_Span]](list), list[tuple[float, str]]()
    for thread in stretch.threads:
        before = 0.0
        for name, start, stop, is_end in thread:
            if is_end:
                ends.append((stop, name))
            else:
                first = before if 0 < start - before < _LONGEST_GAP else start
                starts[name].append(_Span(stop, first, name))
            before = max(before, stop)
    waiting = {name: deque(sorted(each, key=lambda x: x.start)) for name, each in starts.items()}
    spans: list[_Span] = []
    for stop, name in sorted(ends):
        if (begun := waiting.get(name)) and begun[0].start <= stop:
            span = begun.popleft()
            spans.append(_Span(max(stop, span.stop), span.start, name))
        else:  # it began in an earlier session
            spans.append(_Span(stop, spans[-1].stop if spans else stretch.start, name))
    return sorted([*spans, *(span for each in waiting.values() for span in each)])


def _silences(stretch: Stretch, spans: list[_Span]) -> Iterator[tuple[_Span, _Span]]:
    """The spans before and after each time in which none runs. The stretch's ends have no name."""
    before = _Span(stretch.start, stretch.start, "")
    for span in [*sorted(spans, key=lambda x: x.start), _Span(stretch.stop, stretch.stop, "")]:
        if span.start > before.stop:
            yield before, span
        before = max(before, span)


def _fill_silences(
    stretches: list[Stretch], spans: list[list[_Span]], launches: Mapping[str, Launch]
) -> None:
    """A launch that starts between two sessions leaves no event. The schedule tells which."""
    longest: dict[str, float] = {}
    for stop, start, name in (span for each in spans for span in each):
        longest[name] = max(longest.get(name, 0), stop - start)
    order = list(launches.values())
    position = {name: i for i, name in enumerate(launches)}
    firsts = [each[0].name if each else "" for each in spans]
    lasts = [each[-1].name if each else "" for each in spans]

    def could_last(launch: Launch, seconds: float) -> bool:
        is_large = launch.is_lower_bound or launch.effort * _MOST_SECONDS_PER_EFFORT > seconds
        return is_large and longest.get(launch.name, seconds) > seconds / 10

    for i, stretch in enumerate(stretches):
        for before, after in list(_silences(stretch, spans[i])):
            if (seconds := after.start - before.stop) < _SHORTEST_MISSED:
                continue
            earlier = before.name or next(filter(None, lasts[:i][::-1]), "")
            later = after.name or next(filter(None, firsts[i + 1 :]), "")
            between = order[position.get(earlier, -1) + 1 : position.get(later, len(order))]
            able = [each for each in between if could_last(each, seconds)]
            # XLA may depart from its schedule, and a loop starts it again.
            if able := able or [each for each in order if could_last(each, seconds)]:
                likeliest = max(able, key=lambda each: (each.is_lower_bound, each.effort))
                spans[i].append(_Span(after.start, before.stop, likeliest.name))


def _summed(stretch: Stretch, spans: list[_Span]) -> Samples:
    own = Samples(idle_seconds=sum(b.start - a.stop for a, b in _silences(stretch, spans)))
    share_until = _shares_until(spans)
    for stop, start, name in spans:
        own.recorded_seconds[name] += stop - start
        own.recorded_runs[name] += 1
        own.overlapped_seconds[name] += stop - start - (share_until[stop] - share_until[start])
    return own


def _shares_until(spans: list[_Span]) -> dict[float, float]:
    """For each start and end, the share of the time until then of a launch that never stopped."""
    changes = sorted([*((x.start, 1) for x in spans), *((x.stop, -1) for x in spans)])
    shares, share, running, before = {}, 0.0, 0, 0.0
    for time, change in changes:
        share += (time - before) / running if running > 0 else 0
        shares[time], running, before = share, running + change, time
    return shares


def _extend(stretch: Samples, paused: float, launches: Mapping[str, Launch]) -> None:
    """Only a loop makes a pause, so the pause is its launches', as far as any were seen."""
    runs, overhead = stretch.recorded_runs, stretch.overhead
    names = [name for name in runs if launches[name].loop] or list(runs)
    native = {n: without_overhead(stretch.recorded_seconds[n], runs[n], overhead) for n in names}
    if busy := sum(native.values()):
        stretch.paused_seconds = Usage(native) * (paused / busy)
        stretch.paused_runs = Usage({name: runs[name] for name in names}) * (paused / busy)
    else:
        stretch.idle_seconds += paused
