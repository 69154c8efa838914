"""Stages as calls. Those that differ only in their lengths call the same kernel."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from cliffless.codegen.call import Launch, cpu_launch
from cliffless.codegen.cpu.ragged import Walk, ragged_routine, table_of
from cliffless.codegen.cpu.schedule import Schedule, schedules
from cliffless.codegen.llvm.vectors import power_of_two
from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.opening import opened
from cliffless.codegen.lower.tidying import tidied
from cliffless.codegen.lower.translator import translate
from cliffless.codegen.region import Region, Result
from cliffless.compat.jaxprs import Atom, Eqn, Literal, ShapedArray, Var
from cliffless.counting.kernels import with_own_cost
from cliffless.jaxpr.atoms import identity_of, shape_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.compare import Structure
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import producers
from cliffless.passes.reroll.levels.rows import Piece, Rows, aligned
from cliffless.passes.reroll.levels.stages import Cutter, Stage
from cliffless.perf.machine import Machine

_SECONDS_PER_UNIT, _UNITS_PER_CORE = 40e-6, 2
_FEWEST_OPERANDS = 16  # calls are given spare ones, because the code holds their number


class Call(NamedTuple):
    """A stage's kernel, the arrays that its table refers to, and its estimated seconds."""

    row: Schedule
    operands: list[Atom]
    results: list[Var]
    units: int
    seconds: float
    replaced: Sequence[Eqn]


class _Row(NamedTuple):
    """A stage for one row. `operands` gives each of its own the array and whether that has rows."""

    eqns: list[Eqn]
    operands: dict[Var, tuple[Atom, bool]]
    results: list[Var]


class Kernels:
    def __init__(self, cutter: Cutter, context: Context, machine: Machine) -> None:
        self._cutter, self._context, self._machine = cutter, context, machine
        self._structure = Structure()
        self._kinds: dict[Hashable, tuple[Schedule, list[int | Literal]]] = {}
        self._launches: dict[tuple[Schedule, int], Launch] = {}

    @property
    def schedules(self) -> list[Schedule]:
        return [schedule for schedule, _ in self._kinds.values()]

    def planned(self, stage: Stage, eqns: Sequence[Eqn], results: list[Var]) -> Call:
        """For those of the stage's equations that these results need."""
        row, axis = self._row(stage, eqns, results), self._cutter.axis
        if (kind := self._kind(row)) not in self._kinds:
            self._kinds[kind] = self._scheduled(row)
        schedule, wanted = self._kinds[kind]
        given = list(row.operands.values())
        read = [given[each] if isinstance(each, int) else (each, False) for each in wanted]
        runs = list(aligned([self._rows(*each, stage.length) for each in read], stage.length))
        sources = {identity_of(p.source): p.source for _, pieces in runs for p in pieces}
        numbers = {identity: 1 + i for i, identity in enumerate(sources)}
        count = max(_FEWEST_OPERANDS, power_of_two(1 + len(sources)))

        def walks(places: range, pieces: list[Piece]) -> list[Walk]:
            found = []
            for (_, source, first, step), (_, has_rows) in zip(pieces, read, strict=True):
                length = shape_of(source)[axis] if has_rows else 0
                found.append(Walk(numbers[identity_of(source)], first, step, length))
            written = places.start, places.step, stage.length
            return found + [Walk(count + i, *written) for i in range(len(results))]

        batch, machine = math.prod(self._cutter.batch), self._machine
        seconds = batch * stage.length * machine.seconds(schedule.load.usage)
        units = max(1, min(int(seconds / _SECONDS_PER_UNIT), _UNITS_PER_CORE * machine.cores))
        table = table_of(units, batch, [(len(each[0]), walks(*each)) for each in runs])
        first = Builder(eqns[-1]).constant(table)
        operands = [first, *sources.values(), *[first] * (count - 1 - len(sources))]
        return Call(schedule, operands, results, units, seconds / machine.speed_up(units), eqns)

    def written(self, call: Call) -> Eqn:
        key = call.row, len(call.operands)
        if key not in self._launches:
            self._launches[key] = cpu_launch(ragged_routine(*key))
        size = call.units * call.row.workspace[1]
        spare = [Var(ShapedArray((size,), np.dtype(np.uint8)))] * bool(size)
        eqn = self._launches[key].call(call.operands, call.results + spare, {}, call.replaced[-1])
        return with_own_cost(eqn, "array", call.replaced, None)

    def _rows(self, atom: Atom, has_rows: bool, length: int) -> Rows:
        if not has_rows:
            return [Piece(range(length), atom)]
        rows = self._cutter.rows_of(atom)
        is_spread = shape_of(atom)[self._cutter.axis] < length
        return [Piece(range(length), rows[0].source, rows[0].first)] if is_spread else rows

    def _row(self, stage: Stage, eqns: Sequence[Eqn], results: Sequence[Var]) -> _Row:
        cutter, row = self._cutter, _Row([], {}, [])
        names: dict[Hashable, Var] = {}

        def named(atom: Atom, has_rows: bool) -> Atom:
            if isinstance(atom, Literal) and not shape_of(atom):
                return atom
            if (key := (identity_of(atom), has_rows)) not in names:
                names[key] = cutter.one_row(atom) if has_rows else Var(atom.aval)
                row.operands[names[key]] = atom, has_rows
            return names[key]

        for eqn in eqns:
            operands = list(map(named, eqn.invars, stage.by_rows[eqn]))
            names[eqn.outvars[0], True] = result = cutter.one_row(eqn.outvars[0])
            row.eqns.append(
                eqn.replace(invars=operands, outvars=[result], params=cutter.for_one_row(eqn))
            )
        row.results.extend(names[var, True] for var in results)
        return row

    def _kind(self, row: _Row) -> Hashable:
        numbers: dict[Hashable, int] = {
            v: i for i, v in enumerate((*row.operands, *producers(row.eqns)))
        }

        def wiring(atoms: Sequence[Atom]) -> Hashable:
            return tuple(numbers.get(each, each) for each in map(identity_of, atoms))

        steps = ((self._structure.operation(eqn), wiring(eqn.invars)) for eqn in row.eqns)
        return *steps, wiring(row.results)

    def _scheduled(self, row: _Row) -> tuple[Schedule, list[int | Literal]]:
        """The kernel, and which of the row's operands each of its own is."""
        region = Region(producers(row.eqns), [Result(var, (var,)) for var in row.results])
        body = tidied(opened(region, self._context)[0], "cpu")
        kernel, operands = translate(region, body, Lanes(), self._context.strict)
        order = list(row.operands)
        wanted = [order.index(x) if isinstance(x, Var) else x for x in operands]
        return next(schedules(kernel, self._machine)), wanted
