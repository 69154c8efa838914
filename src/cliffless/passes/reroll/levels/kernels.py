"""Stages as calls. Those that differ only in their lengths call the same kernel."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from cliffless.codegen.call import Launch, cpu_launch
from cliffless.codegen.cpu.ragged import Walk, ragged_routine, table_of
from cliffless.codegen.cpu.schedule import Schedule
from cliffless.codegen.llvm.tiles import Group
from cliffless.codegen.llvm.vectors import power_of_two
from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.opening import opened
from cliffless.codegen.lower.tidying import tidied
from cliffless.codegen.lower.translator import translate
from cliffless.codegen.region import Region, Result
from cliffless.compat.jaxprs import Atom, Eqn, Literal, ShapedArray, Var
from cliffless.counting.kernels import with_own_cost
from cliffless.jaxpr.atoms import identity_of, resized, shape_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.compare import Structure
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import producers
from cliffless.passes.reroll.levels.rows import Piece, Rows, aligned
from cliffless.passes.reroll.levels.stages import Cutter, Stage
from cliffless.passes.reroll.trees.instances import narrowed, with_size
from cliffless.perf.machine import Machine

_SECONDS_PER_UNIT, _UNITS_PER_CORE = 40e-6, 2
_CYCLES_PER_BUFFER = 2  # to find its next row
_FEWEST_OPERANDS = 16  # calls are given spare ones, because the code holds their number


class Call(NamedTuple):
    """A stage's kernel, the arrays that its table refers to, and its estimated seconds."""

    row: Schedule
    invars: list[Atom]
    outvars: list[Var]
    units: int
    seconds: float
    replaced: Sequence[Eqn]
    effects: frozenset[object] = frozenset()


class _Row(NamedTuple):
    """A stage for one row. `operands` gives each of its own the array, and its axis of rows."""

    eqns: list[Eqn]
    operands: dict[Var, tuple[Atom, int | None]]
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

    def planned(self, stage: Stage, results: list[Var]) -> Call:
        row, eqns = _for_one_row(stage, results), [*stage.axes]
        if (kind := self._kind(row)) not in self._kinds:
            self._kinds[kind] = self._scheduled(row)
        schedule, wanted = self._kinds[kind]
        given = list(row.operands.values())
        read = (given[each] if isinstance(each, int) else (each, None) for each in wanted)
        runs = list(aligned([self._rows(*each, stage.length) for each in read], stage.length))
        sources = {identity_of(p.source): p.source for _, pieces in runs for p in pieces}
        numbers = {identity: 1 + i for i, identity in enumerate(sources)}
        count = max(_FEWEST_OPERANDS, power_of_two(1 + len(sources)))

        def walks(places: range, pieces: list[Piece]) -> list[Walk]:
            reads = [Walk(numbers[identity_of(p.source)], p.first, p.step) for p in pieces]
            return reads + [Walk(count + i, places.start, places.step) for i in range(len(results))]

        machine, buffers = self._machine, (*schedule.kernel.inputs, *schedule.kernel.outputs)
        usage = schedule.load.usage + {"scalar cycle": _CYCLES_PER_BUFFER * len(buffers)}
        usage += {"streamed byte": sum(buffer.bytes for buffer in schedule.kernel.outputs)}
        seconds = stage.length * machine.seconds(usage)
        most = min(stage.length, _UNITS_PER_CORE * machine.cores)
        units = max(1, min(int(seconds / _SECONDS_PER_UNIT), most))
        table = Builder(eqns[-1]).constant(
            table_of(units, [(len(run[0]), walks(*run)) for run in runs])
        )
        operands = [table, *sources.values(), *[table] * (count - 1 - len(sources))]
        stored = [self._cutter.stored[var] for var in results]
        return Call(schedule, operands, stored, units, seconds / machine.speed_up(units), eqns)

    def written(self, call: Call) -> Eqn:
        key = call.row, len(call.invars)
        if key not in self._launches:
            self._launches[key] = cpu_launch(ragged_routine(*key))
        size = call.units * call.row.workspace[1]
        spare = [Var(ShapedArray((size,), np.dtype(np.uint8)))] * bool(size)
        eqn = self._launches[key].call(call.invars, call.outvars + spare, {}, call.replaced[-1])
        return with_own_cost(eqn, "array", call.replaced, None)

    def _rows(self, atom: Atom, axis: int | None, length: int) -> Rows:
        return [Piece(range(length), atom)] if axis is None else self._cutter.rows_of(atom, axis)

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
        group = Group(self._machine.vector_bytes, is_compact=True)
        return Schedule(kernel, group, self._machine), wanted


def _for_one_row(stage: Stage, results: Sequence[Var]) -> _Row:
    row, names = _Row([], {}, []), dict[Hashable, Var]()

    def named(atom: Atom, axis: int | None) -> Atom:
        if isinstance(atom, Literal) and not shape_of(atom):
            return atom
        if (key := (identity_of(atom), axis)) not in names:
            names[key] = resized(atom, with_size(shape_of(atom), axis, 1))
            row.operands[names[key]] = atom, axis
        return names[key]

    computed = {}
    for eqn in stage.axes:
        (*axes, axis), (old,) = stage.axes[eqn], eqn.outvars
        operands = list(map(named, eqn.invars, axes))
        new = computed[old] = names[old, axis] = resized(old, with_size(shape_of(old), axis, 1))
        row.eqns.append(eqn.replace(invars=operands, outvars=[new], params=narrowed(eqn, axis)))
    row.results.extend(computed[var] for var in results)
    return row
