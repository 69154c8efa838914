"""Putting the two counts and the memory together."""

import functools
from collections import Counter
from dataclasses import dataclass, replace

from cliffless.counting.hlo import memory
from cliffless.counting.hlo.module import Module
from cliffless.counting.hlo.reader import operation_name, read_tree
from cliffless.counting.result import Cost, Figures
from cliffless.counting.tally import Place, Tally, TripCounts, Unknown, tally
from cliffless.counting.tree import Body, named_scope
from cliffless.jaxpr.work import NOTHING


@dataclass(frozen=True)
class Program:
    """An HLO module, and what else is known of it.

    Attributes:
        is_partitioned: Whether the module is one device's part, and not all devices' whole.
        peak_memory: The compiler's own figure for one device.
    """

    module: Module
    devices: int = 1
    is_partitioned: bool = True
    peak_memory: int | None = None
    notes: tuple[str, ...] = ()

    @property
    def copies(self) -> int:
        """How many devices run the module."""
        return self.devices if self.is_partitioned else 1

    @functools.cached_property
    def executed(self) -> Body:
        return self.tree()

    def tree(self, *, textbook: bool = False, detailed: bool = False) -> Body:
        shards = 1 if self.is_partitioned else self.devices
        return read_tree(self.module, textbook=textbook, shards=shards, detailed=detailed)


def summarise(
    program: Program, written: Body | None, trips: TripCounts, target: str | None
) -> Cost:
    """The cost of a program. `written` is the tree for `model_flops`."""
    copies = program.copies
    executed = tally(program.executed, trips, devices=copies, by_place=True)
    model = None if written is None else tally(written, trips)
    unknown = _unknown(executed, model)
    if trips.unused:
        loops = "; ".join(str(each) for each in unknown if each.kind == "loop") or "none"
        raise ValueError(
            f"No loop with an unknown trip count answers to {trips.unused[0]!r}. Left: {loops}."
        )
    alive, notes = _alive_at_peak(program), program.notes
    if program.peak_memory is None:
        notes += ("Peak memory is estimated from the order of the operations.",)
    peak = alive.total() if program.peak_memory is None else program.peak_memory
    return Cost(
        **vars(Figures(*_figures(executed, None, copies), peak * copies)),
        model_flops=None if model is None else round(model.work.flops),
        flops_range=(round(executed.fewest_flops * copies), round(executed.work.flops * copies)),
        unknown=unknown,
        devices=program.devices,
        notes=notes,
        target=target,
        _places={
            place: Figures(*_figures(executed, place, copies), alive[place] * copies)
            for place in {**executed.places, **alive}
        },
    )


def _figures(total: Tally, place: Place | None, copies: int) -> tuple[int, int, int]:
    work = (total.work if place is None else total.places.get(place, NOTHING)) * copies
    return round(work.flops), round(work.transcendentals), round(work.bytes_accessed)


def _unknown(executed: Tally, model: Tally | None) -> tuple[Unknown, ...]:
    """The program as written adds those that compiling removed."""
    listed = {(each.kind, each.source) for each in executed.unknown}
    removed = model.unknown.items() if model else ()
    entries = [
        *executed.unknown.items(),
        *(e for e in removed if (e[0].kind, e[0].source) not in listed),
    ]
    return tuple(replace(each, count=round(count)) for each, count in entries)


def _alive_at_peak(program: Program) -> Counter[Place]:
    """An estimate. If it exceeds the compiler's own total, all but the arguments shrink to fit."""
    alive: Counter[Place] = Counter()
    for buffer in memory.alive_at_peak(program.module):
        maker = buffer.maker
        scope = "" if maker.opcode == "parameter" else named_scope(maker.scope.rpartition("/")[0])
        alive[Place(operation_name(maker), scope, maker.source)] += buffer.nbytes
    if program.peak_memory is None or alive.total() <= program.peak_memory:
        return alive
    fixed = {place: size for place, size in alive.items() if place.operation == "parameter"}
    fixed = fixed if sum(fixed.values()) <= program.peak_memory else {}
    room, wanted = (total - sum(fixed.values()) for total in (program.peak_memory, alive.total()))
    return Counter({place: size * room // wanted for place, size in alive.items()} | fixed)
