"""Writing one stage: a loop nest over the elements of one array."""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from cliffless.codegen import ir
from cliffless.codegen.ir import Affine, Constant, Item, Value
from cliffless.codegen.lower import elementwise
from cliffless.codegen.lower.elements import Elements, Evaluation, Inputs
from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.places import Place, scalars_in
from cliffless.codegen.lower.views import Index, Shape
from cliffless.compat.jaxprs import Atom, Eqn, Literal, Var, aval_of
from cliffless.jaxpr.atoms import literal_value, shape_of, size_of
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.indexing import Indexing, indexing_of
from cliffless.jaxpr.ops import axis_map

MOST_UNROLLED_TERMS = 8


class Arrays(Protocol):
    lanes: Lanes
    lazy: dict[Var, Eqn]
    counters: dict[Var, Affine]
    ranges: dict[Var, range]

    def place_of(self, atom: Atom) -> Place | None: ...


class StageWriter(Elements):
    """Each statement goes in the outermost of the stage's inner loops that it can."""

    def __init__(self, arrays: Arrays) -> None:
        super().__init__(arrays.lazy, Inputs())
        self.do, self._arrays = self._scalars, arrays
        self._axes: list[ir.Axis] = []
        self._scopes = [self.statements]
        self._counted: dict[ir.Operand, Affine] = {}
        self._ranges: dict[Item, range] = {}
        self._depths: dict[Hashable, int] = {}

    def axis(self, extent: int) -> Affine:
        """A new axis of the stage."""
        if extent == 1:
            return Affine()
        self._axes.append(ir.Axis(extent))
        return Affine.of(self._axes[-1])

    def over(self, atom: Atom, given: Mapping[int, Affine] | None = None) -> Index:
        """An index that runs over this lane's part of the array, apart from the axes given."""
        given, lanes = given or {}, self._arrays.lanes.of(atom)
        return tuple(
            given[a] if a in given else Affine.of(lane) if lane else self.axis(size)
            for a, (lane, size) in enumerate(zip(lanes, shape_of(atom), strict=True))
        )

    def load(self, place: Place, index: Index) -> Item:
        return ir.item_of([self._load(place.buffer, at) for at in place.addresses(index)])

    def store(
        self, place: Place, index: Index, item: Item, guard: ir.Operand | None = None
    ) -> None:
        for part, address in zip(ir.parts_of(item), place.addresses(index), strict=True):
            assert part.dtype == place.buffer.dtype
            self._scopes[-1].append(ir.Store(part, place.buffer, address, guard=guard))

    def position(self, index: Affine) -> ir.Operand:
        if not index.terms:
            return Constant(ir.INT64, index.offset)
        return self._append(ir.Position(Value(ir.INT64), index))

    def fold(
        self, extents: Shape, step: Callable[..., Sequence[Item]], state: Sequence[Item]
    ) -> Sequence[Any]:
        """`state = step(index, *state)` for each index in turn. Returns the last state."""
        if math.prod(extents) <= MOST_UNROLLED_TERMS:
            for index in itertools.product(*map(range, extents)):
                state = step(tuple(map(Affine, index)), *state)
            return state
        counter = ir.Axis(extents[0])
        currents = [ir.item_of([Value(part.dtype) for part in ir.parts_of(x)]) for x in state]
        own: list[Any] = _flat(currents)
        self._depths.update(dict.fromkeys([counter, *own], len(self._scopes)))
        self._scopes.append([])
        following = self.fold(
            extents[1:], lambda rest, *now: step((Affine.of(counter), *rest), *now), currents
        )
        body = tuple(self._scopes.pop())
        carries = tuple(map(ir.Carry, own, _flat(state), _flat(following)))
        self._scopes[-1].append(ir.Loop(counter, carries, body))
        # The same values now hold the last state, so what was computed from them is stale.
        self._depths.update(dict.fromkeys(own, len(self._scopes) - 1))
        self._computed.clear()
        return currents

    def finish(self) -> ir.Stage:
        return ir.Stage(tuple(self._axes), tuple(self.statements))

    def clamped(self, start: ir.Operand, last: int, is_read: bool = False) -> Affine:
        counted = self._counted.get(start)
        if counted is not None and min(counted.bounds()) >= 0 and max(counted.bounds()) <= last:
            return counted
        plain = self._before_wrapping(start)
        if (known := self._ranges.get(plain)) and known[0] >= 0 and known[-1] <= last:
            return Affine.of(self.do.convert(plain, ir.INT64))
        return super().clamped(start, last, is_read)

    def windowed(self, access: Indexing, index: Index, is_read: bool = False) -> Evaluation:
        """For an index into the data: the operand's index, and the tests that it is in range."""
        along = [index[axis] for axis in access.index_axes]
        moved = [Affine()] * len(access.window)
        for axis, shown in access.window_axes.items():
            moved[axis] = index[shown]
        for axis, partner in access.batching.items():
            moved[axis] = along[partner]
        tests = []
        for component, axis in enumerate(access.indexed):
            start = yield access.indices, (*along, Affine(component))
            last = shape_of(access.operand)[axis] - access.window[axis]
            moved[axis] += self.clamped(start, last, is_read and not access.drops)
            if access.drops:
                limit = Constant(start.dtype, min(last, np.iinfo(start.dtype).max))
                tests.append(self.do("is_index", start, self._before_wrapping(start), limit))
        return tuple(moved), tests

    def _element(self, atom: Atom, index: Index) -> Evaluation:
        if isinstance(atom, Literal) and size_of(atom) == 1 and is_number(atom):
            return elementwise.constant(aval_of(atom).dtype, literal_value(atom).item())
        if isinstance(atom, Var) and (counted := self._arrays.counters.get(atom)) is not None:
            value = self.do.convert(self.position(counted), aval_of(atom).dtype)
            self._counted[value] = counted
            return value
        if (place := self._arrays.place_of(atom)) is not None:
            item = self.load(place, index)
            if isinstance(atom, Var) and atom in self._arrays.ranges:
                self._ranges[item] = self._arrays.ranges[atom]
            return item
        assert isinstance(atom, Var)
        eqn = self._arrays.lazy[atom]
        name, operand = eqn.primitive.name, next(iter(eqn.invars), atom)
        if name == "gather":
            return (yield from self._gathered(eqn, index))
        if name == "random_wrap":
            return ir.Pair(
                (yield operand, (*index, Affine(0))), (yield operand, (*index, Affine(1)))
            )
        if name == "random_unwrap":
            words = yield operand, index[:-1]
            return self.do("select", self.do("eq", self.position(index[-1]), _ZERO), *words)
        return (yield from self._computed_element(eqn, atom, index))

    def _gathered(self, eqn: Eqn, index: Index) -> Evaluation:
        moved, tests = yield from self.windowed(indexing_of(eqn), index, is_read=True)
        item, fill = (yield eqn.invars[0], moved), eqn.params["fill_value"]
        for test in tests:
            if fill is None or not is_number(eqn.outvars[0]):
                raise Declined("parameter", "a gather has no number to fill with")
            dtype = aval_of(eqn.outvars[0]).dtype
            item = self.do(
                "select", test, item, elementwise.constant(dtype, dtype.type(fill).item())
            )
        return item

    def _append(self, statement: ir.Compute | ir.Position | ir.Load) -> Value:
        depths = [self._depths.get(symbol, 0) for symbol in ir.symbols_read(statement)]
        self._depths[statement.result] = depth = max(depths, default=0)
        self._scopes[depth].append(statement)
        return statement.result


_ZERO = Constant(ir.INT64, 0)


def is_number(atom: Atom) -> bool:
    return scalars_in(atom)[1] == 1 or getattr(aval_of(atom).dtype, "kind", "") == "c"


def is_relabelling(eqn: Eqn) -> bool:
    """A reshape that merges or splits axes has no affine index: it relabels stored elements."""
    return eqn.primitive.name == "reshape" and axis_map(eqn, eqn.outvars[0]) is None


def _flat(items: Sequence[Item]) -> list[ir.Operand]:
    return [part for item in items for part in ir.parts_of(item)]
