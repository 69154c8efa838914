"""Watching the choice of layouts while a program is lowered, and overruling it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.gpu_check.results import Record
from cliffless.codegen.call import Plan
from cliffless.codegen.gpu import launching, toolkit
from cliffless.codegen.gpu.estimate import seconds_of, team_estimate
from cliffless.codegen.gpu.layout import Layout
from cliffless.jaxpr.sources import source_of
from cliffless.passes.kernel import gpu
from cliffless.perf import xla
from cliffless.perf.choice import Candidate, Estimate
from cliffless.perf.machine import Machine, Usage


class Place(NamedTuple):
    """Of a layout. It is the same at each lowering of a program."""

    loop: int
    rank: int


class Considered(NamedTuple):
    """A loop, or a part of one whose sums were taken out. `stock_seconds` is for the whole."""

    source: str
    steps: int | None
    stock_seconds: float
    layouts: list[Layout]


@dataclass
class Choices:
    loops: list[Considered] = field(default_factory=list)
    launched: list[Layout] = field(default_factory=list)

    @property
    def chosen(self) -> list[Place]:
        return [place for place in self.places() if self.at(place) in self.launched]

    def places(self) -> list[Place]:
        return [Place(i, j) for i, loop in enumerate(self.loops) for j in range(len(loop.layouts))]

    def at(self, place: Place) -> Layout:
        return self.loops[place.loop].layouts[place.rank]

    def as_records(self) -> list[Record]:
        return [
            {
                "source": loop.source,
                "steps": loop.steps,
                "stock_estimate": loop.stock_seconds,
                "layouts": [_describe(each, each in self.launched) for each in loop.layouts],
            }
            for loop in self.loops
        ]


@contextlib.contextmanager
def watched(forced: Place | None = None) -> Iterator[Choices]:
    """The `forced` layout is its loop's only one, and is taken whatever its estimate."""
    choices, stock_seconds = Choices(), []
    as_written, offered, within_limits = xla.usage_as_written, gpu.offered, gpu.within_limits
    launch = launching.launch

    def noting_stock(loop: Any, step: xla.Step, machine: Machine) -> Usage:
        stock_seconds.append(machine.seconds(usage := as_written(loop, step, machine)))
        return usage

    def noting_layouts(loop: Any, *rest: Any) -> list[Candidate[Plan]]:
        layouts: list[Layout] = []

        def fastest_first(every: list[Layout]) -> list[Layout]:
            layouts.extend(sorted(within_limits(every), key=seconds_of))
            return layouts

        with mock.patch.object(gpu, "within_limits", fastest_first):
            candidates = offered(loop, *rest)
        steps = loop.params.get("length")
        choices.loops.append(Considered(source_of([loop]), steps, stock_seconds[-1], layouts))
        if forced is None or forced.loop != len(choices.loops) - 1:
            return candidates
        return [replace(candidates[forced.rank], estimate=Estimate(0))]

    def noting_launch(layout: Layout, target: Any) -> Any:
        made = launch(layout, target)
        choices.launched.append(layout)
        return made

    with (
        mock.patch.object(xla, "usage_as_written", noting_stock),
        mock.patch.object(gpu, "offered", noting_layouts),
        mock.patch.object(launching, "launch", noting_launch),
    ):
        yield choices


def usage_of(layout: Layout, capability: int) -> Record:
    """What the assembler says of it, if there is one."""
    usage = launching.assembled(layout, capability)[1] if toolkit.ptxas() else None
    return {} if usage is None else usage._asdict()


def _describe(layout: Layout, is_chosen: bool) -> Record:
    sizes = "lanes", "team", "threads", "blocks", "shared_bytes", "workspace_bytes"
    return {
        "chosen": is_chosen,
        **{name: getattr(layout, name) for name in sizes},
        **team_estimate(layout)._asdict(),
        "estimate": seconds_of(layout),
    }
