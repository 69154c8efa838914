"""Adding up a program: loops multiply, branches give a range, and marks replace what they cover."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from cliffless.counting.marks import Mark, covering_names
from cliffless.counting.outline import inside_of
from cliffless.counting.tree import Body, Entry, bodies_in, inside_out, named_scope
from cliffless.jaxpr.work import NOTHING, Work


class Place(NamedTuple):
    operation: str
    scope: str
    source: str


@dataclass(frozen=True)
class Unknown:
    """A part of the program whose cost the total lacks.

    Attributes:
        kind: "loop" if its trip count is not known, or "call" if no rule covers it.
        name: The call's target, or the loop's name.
        per_iteration: For a loop. The total includes one iteration each time that it starts.
        count: How often it is called or started.
    """

    kind: str
    name: str
    scope: str
    source: str
    per_iteration: Work | None = None
    count: int = 1

    def __str__(self) -> str:
        where = "".join(f" {w} {x}" for w, x in (("in", self.scope), ("at", self.source)) if x)
        times = f", {self.count:,} times" * (self.count != 1)
        if self.per_iteration is None:
            return f"call {self.name}{where}{times}: its cost is not known"
        return (
            f"loop {self.name}{where}{times}: its trip count is not known in advance, "
            f"and one iteration is {self.per_iteration.flops:,} FLOPs"
        )

    def answers_to(self, key: str) -> bool:
        """A key is a name, a run of scopes, or the end of a source's path."""
        return (
            key == self.name
            or f"/{key}/" in f"/{self.scope}/"
            or f"/{self.source}".replace("\\", "/").endswith("/" + key.replace("\\", "/"))
        )


@dataclass
class TripCounts:
    """The user's counts: one for every loop that lacks its own, or one for each key."""

    given: int | Mapping[str, int] | None = None
    used: set[str] = field(default_factory=set)
    _by_source: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        given = {} if self.given is None else self.given
        for count in given.values() if isinstance(given, Mapping) else [given]:
            if isinstance(count, bool) or not hasattr(count, "__index__") or count < 0:
                raise ValueError(f"A trip count is a whole number, 0 or more, not {count!r}.")

    def of(self, loop: Unknown) -> int | None:
        if not isinstance(self.given, Mapping):
            return None if self.given is None else int(self.given)
        keys = [key for key in self.given if loop.answers_to(str(key))]
        self.used.update(keys)
        if not keys:  # as it was written, a loop lacks the name that the compiler gave it
            return self._by_source.get(loop.source) if loop.name == "while" else None
        # Nested loops share the outer one's scope, so the most exact key decides.
        exact = max(keys, key=lambda key: loop.scope.rfind(str(key)) % (len(loop.scope) + 1))
        if exact == loop.name and loop.source:
            self._by_source[loop.source] = int(self.given[exact])
        return int(self.given[exact])

    @property
    def unused(self) -> list[str]:
        return (
            [k for k in self.given if k not in self.used] if isinstance(self.given, Mapping) else []
        )


@dataclass(eq=False)
class Tally:
    """With the costliest branch of each `cond`. `fewest_flops` has the cheapest.

    Attributes:
        places, details: Of a body's own operations. `tally` adds those of its `parts` at the end.
        parts: The bodies that it runs, with how often.
    """

    work: Work = NOTHING
    fewest_flops: float = 0
    unknown: dict[Unknown, float] = field(default_factory=dict)
    places: dict[Place, Work] = field(default_factory=dict)
    details: dict[str, float] = field(default_factory=dict)
    parts: list[tuple["Tally", float]] = field(default_factory=list)

    def add(self, other: "Tally", times: float = 1) -> None:
        if times:
            self.work += other.work * times
            self.fewest_flops += other.fewest_flops * times
            _accumulate(self.unknown, other.unknown, times)
            self.parts.append((other, times))

    def flattened(self) -> "Tally":
        whole = Tally(self.work, self.fewest_flops, self.unknown)
        runs: defaultdict[Tally, float] = defaultdict(int, {self: 1})
        for each in reversed([*inside_out(self, lambda one: (part for part, _ in one.parts))]):
            for place, work in each.places.items():
                whole.places[place] = whole.places.get(place, NOTHING) + work * runs[each]
            _accumulate(whole.details, each.details, runs[each])
            for part, times in each.parts:
                runs[part] += runs[each] * times
        return whole


def _accumulate(totals: dict[Any, float], more: Mapping[Any, float], times: float = 1) -> None:
    for key, figure in more.items():
        totals[key] = totals.get(key, 0) + figure * times


def tally(
    root: Body, trip_counts: TripCounts | None = None, *, devices: int = 1, by_place: bool = False
) -> Tally:
    """`devices` share the marked operations' results. `by_place` fills in `Tally.places`."""
    bodies = bodies_in(root)
    counter = _Counter(bodies, trip_counts or TripCounts(), devices, by_place)
    return [*map(counter.body, bodies)][-1].flattened()


def counter_for(root: Body, devices: int) -> Callable[[list[Entry]], Tally]:
    """A function that adds up any of a program's operations, with the marks of the whole."""
    counter = _Counter(bodies_in(root), TripCounts(), devices, by_place=False)
    return lambda ops: counter.body(Body(ops))


class _Counter:
    def __init__(
        self, bodies: list[Body], trip_counts: TripCounts, devices: int, by_place: bool
    ) -> None:
        self._trip_counts, self._devices, self._by_place = trip_counts, devices, by_place
        self._bearers = _bearers(bodies, devices)
        self._marks = {mark.name: mark for mark in self._bearers}
        self._named_scope = functools.cache(named_scope)
        self._done: dict[Body, Tally] = {}

    def body(self, body: Body) -> Tally:
        if body not in self._done:
            total = self._done[body] = Tally()
            for op in body.ops:
                cover = self._cover(op) if self._marks else None
                self._add_own(op, cover, total)
                if len(op.bodies) > 1:
                    total.add(self._either(op.bodies))
                elif op.bodies:
                    self._add_repeated(op, cover, total)
        return self._done[body]

    def _cover(self, op: Entry) -> Mark | None:
        """If the compiler has dropped a marked operation, those around it count as usual."""
        return next((self._marks[n] for n in covering_names(op.scope) if n in self._marks), None)

    def _add_own(self, op: Entry, cover: Mark | None, total: Tally) -> None:
        name, work, mark = op.name, op.work or NOTHING, op.mark
        if mark and self._bearers.get(mark) == name and (not cover or cover.name == mark.name):
            share, is_unknown = mark.share(op.elements, self._devices), bool(mark.partial)
            if (inside := inside_of(op, mark)) is not None:
                total.add(self.body(inside), share)
                share, is_unknown = 0, False
            name, work = mark.name, mark.replacing(work, share)
        elif cover:
            work, is_unknown = cover.replacing(work, 0), False
        else:
            is_unknown = op.work is None
        if is_unknown:
            _accumulate(total.unknown, {Unknown("call", name, *self._where(op)): 1})
        if op.details:
            _accumulate(total.details, op.details)
        if work.computes or work.bytes_accessed:
            total.work += work
            total.fewest_flops += work.flops
            if self._by_place:
                place = Place(name, *self._where(op))
                total.places[place] = total.places.get(place, NOTHING) + work

    def _add_repeated(self, op: Entry, cover: Mark | None, total: Tally) -> None:
        each, trips = self.body(op.bodies[0]), op.trips
        if cover and op.is_loop and (trips is None or not cover.runs):
            trips = 1
        if trips is None:
            loop = Unknown("loop", op.name, *self._where(op), each.work.rounded())
            if (trips := self._trip_counts.of(loop)) is None:  # it is listed, and counts once
                _accumulate(total.unknown, {loop: 1})
                trips = 1
        total.add(each, trips)

    def _either(self, branches: tuple[Body, ...]) -> Tally:
        each = [self.body(branch) for branch in branches]
        costliest = max(each, key=lambda one: (one.work.flops, one.work.bytes_accessed))
        listed = dict.fromkeys(unknown for one in each for unknown in one.unknown)
        return replace(
            costliest,
            fewest_flops=min(one.fewest_flops for one in each),
            unknown={key: max(one.unknown.get(key, 0) for one in each) for key in listed},
        )

    def _where(self, op: Entry) -> tuple[str, str]:
        return self._named_scope(op.scope), str(op.source)


def _bearers(bodies: list[Body], devices: int) -> dict[Mark, str]:
    """For each mark, the name of the operations that are charged with it.

    Batching and compiling can make several from the marked one, and copy the mark to them all.
    Only the last has the result's size, and the steps towards it are larger.
    """
    sizes: dict[Mark, Counter[tuple[bool, bool, str]]] = defaultdict(Counter)
    for op in (op for body in bodies for op in body.ops):
        if op.mark and op.mark.share(op.elements, devices):
            only_moves = op.work is not None and not op.work.computes
            sizes[op.mark][not op.is_call, only_moves, op.name] += op.elements
    return {
        mark: min(kinds, key=lambda kind: (kind[:2], kinds[kind]))[2]
        for mark, kinds in sizes.items()
    }
