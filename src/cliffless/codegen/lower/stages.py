"""Writing one stage: a loop nest over the elements of one array."""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from cliffless.codegen import ir
from cliffless.codegen.ir import Affine, Item, Value
from cliffless.codegen.lower.elements import Arrays, Elements
from cliffless.codegen.lower.places import Place
from cliffless.codegen.lower.views import Index, Shape
from cliffless.compat.jaxprs import Atom
from cliffless.jaxpr.atoms import shape_of

MOST_UNROLLED_TERMS = 8


class StageWriter(Elements):
    """Writes a stage, with each statement in the outermost inner loop that it can be."""

    def __init__(self, arrays: Arrays) -> None:
        super().__init__(arrays)
        self.lanes, self.statements = arrays.lanes, list[ir.Statement]()
        self._axes: list[ir.Axis] = []
        self._scopes = [self.statements]
        self._depths: dict[Hashable, int] = {}

    def axis(self, extent: int) -> Affine:
        """A new axis of the stage."""
        if extent == 1:
            return Affine()
        self._axes.append(ir.Axis(extent))
        return Affine.of(self._axes[-1])

    def over(self, atom: Atom, given: Mapping[int, Affine] | None = None) -> Index:
        """An index that runs over this lane's part of the array, apart from the axes given."""
        given, lanes = given or {}, self.lanes.of(atom)
        return tuple(
            given[a] if a in given else Affine.of(lane) if lane else self.axis(size)
            for a, (lane, size) in enumerate(zip(lanes, shape_of(atom), strict=True))
        )

    def store(
        self, place: Place, index: Index, item: Item, guard: ir.Operand | None = None
    ) -> None:
        assert place.part is not None
        for scalar, address in zip(ir.parts_of(item), place.addresses(index), strict=True):
            self._scopes[-1].append(ir.Store(scalar, place.buffer, address, place.part, guard))

    def fold(
        self,
        extents: Shape,
        step: Callable[..., Sequence[Item]],
        state: Sequence[Item],
        most_unrolled: int = MOST_UNROLLED_TERMS,
    ) -> Sequence[Any]:
        """`state = step(index, *state)` for each index in turn. Returns the last state."""
        if math.prod(extents) <= most_unrolled:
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

    def _append(self, statement: ir.Compute | ir.Position | ir.Load) -> Value:
        depths = [self._depths.get(symbol, 0) for symbol in ir.symbols_read(statement)]
        self._depths[statement.result] = depth = max(depths, default=0)
        self._scopes[depth].append(statement)
        return statement.result


def _flat(items: Sequence[Item]) -> list[ir.Operand]:
    return [part for item in items for part in ir.parts_of(item)]
