"""Which arrays are stored and which are computed when asked for, and overwriting them safely.

An array that is computed on demand reads buffers late. So before a buffer is overwritten, whatever
is still needed and reads it gets a copy of its own.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from cliffless.codegen import ir
from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.places import Place, is_number
from cliffless.codegen.lower.stages import StageWriter
from cliffless.codegen.region import Region
from cliffless.codegen.unrolling import without_short_axis
from cliffless.compat.jaxprs import Atom, Eqn, Literal, Var
from cliffless.jaxpr.atoms import identity_of, size_of
from cliffless.jaxpr.ops import op_of

_COSTLY_CYCLES = 8


class Memory:
    """The state of a translation, and the statements of the body that is being written."""

    def __init__(self, lanes: Lanes, region: Region) -> None:
        self.lanes = lanes
        self.lazy: dict[Var, Eqn] = {}
        self.rows: dict[Var, tuple[Atom, ir.Affine]] = {}  # of sequences that have no place
        self.counters: dict[Var, ir.Affine] = {}
        self.ranges: dict[Var, range] = {}
        self.statements: list[ir.Statement] = []
        self._separate = region.separate
        self._inputs: dict[Hashable, tuple[Sequence[Atom], Place]] = {}
        for var, turned in region.transposed.items():
            self._inputs[var] = [turned], Place.argument([turned], (1, 0))
        self._places: dict[Hashable, Place] = {}
        self._owned: dict[ir.Buffer, Place] = {}

    @property
    def operands(self) -> list[Atom]:
        """What the region reads and does not define, as the kernel takes it."""
        return [atom for parts, _ in self._inputs.values() for atom in parts]

    @property
    def buffers(self) -> tuple[ir.Buffer, ...]:
        """The operands' buffers."""
        return tuple(place.buffer for _, place in self._inputs.values())

    def place_of(self, atom: Atom) -> Place | None:
        """Where it is, or None if it is computed on demand. An unknown array is an operand."""
        key = identity_of(atom)
        if key in self._places:
            return self._places[key]
        is_constant = isinstance(atom, Literal) and size_of(atom) == 1 and is_number(atom)
        if is_constant or key in self.lazy or key in self.rows:
            return None
        if key not in self._inputs:
            parts = self._separate.get(atom, [atom]) if isinstance(atom, Var) else [atom]
            self._inputs[key] = parts, Place.argument(parts)
        return self._inputs[key][1]

    def size(self, atom: Atom) -> int:
        """The elements in one lane."""
        return math.prod(self.lanes.own_shape(atom))

    def bind(self, atom: Atom, place: Place) -> None:
        self._places[identity_of(atom)] = place

    def own(self, place: Place) -> Place:
        """Let the current body overwrite it."""
        self._owned[place.buffer] = place
        return place

    def allocate(self, atom: Atom) -> Place:
        return self.own(Place.scratch(atom, self.lanes))

    @contextlib.contextmanager
    def inner_body(self, owned: Iterable[Place]) -> Iterator[list[ir.Statement]]:
        """Collects a body's statements. What it stores is forgotten, as it may not run."""
        outer = self.statements, self._places, self._owned, self.ranges
        self.statements, self._places, self.ranges = [], dict(self._places), dict(self.ranges)
        self._owned = {place.buffer: place for place in owned}
        yield self.statements
        self.statements, self._places, self._owned, self.ranges = outer

    @contextlib.contextmanager
    def stage(self) -> Iterator[StageWriter]:
        writer = StageWriter(self)
        yield writer
        stage = writer.finish()
        if all(axis.extent for axis in stage.axes):
            self.statements.append(without_short_axis(stage))

    def copy(self, atom: Atom) -> Place:
        place = self.allocate(atom)
        self.write(place, atom)
        return place

    def save(self, atom: Atom) -> Place:
        """Copies the array, which is read from the copy from here on."""
        assert identity_of(atom) not in self.lanes.recomputed, atom
        self.bind(atom, place := self.copy(atom))
        return place

    def save_over(self, place: Place, atom: Atom, needed: Sequence[Atom]) -> None:
        """Saves the array in that place, unless some of what is `needed` still reads it."""
        if any(place.buffer in self.buffers_read(other) for other in needed):
            self.save(atom)
        else:
            self.write(place, atom)
            self.bind(atom, place)

    def stored(self, atom: Atom) -> Place:
        return self.place_of(atom) or self.save(atom)

    def write(self, place: Place, atom: Atom) -> None:
        if not size_of(atom) or self.place_of(atom) == place:
            return
        writer = StageWriter(self)
        index = writer.over(atom)
        writer.store(place, index, writer.evaluate(atom, index))
        stage = without_short_axis(writer.finish())
        own = [
            s for s in stage.body if isinstance(s, ir.Load | ir.Store) and s.buffer is place.buffer
        ]
        written = {each.address for each in own if isinstance(each, ir.Store)}
        if written.issuperset(each.address for each in own):
            self.statements.append(stage)
        else:  # one position would read what another has written
            self.save(atom)
            self.write(place, atom)

    def write_all(self, assignments: Iterable[tuple[Place, Atom]]) -> None:
        """Writes the arrays as if every one were read before any is written."""
        pending = [
            (place, atom)
            for place, atom in assignments
            if size_of(atom) and self.place_of(atom) != place
        ]
        if len(pending) > 1 and all(self.size(atom) == 1 for _, atom in pending):
            self._write_scalars(pending)
            return
        readers: defaultdict[ir.Buffer, set[int]] = defaultdict(set)
        for number, (place, atom) in enumerate(pending):
            for buffer in self.buffers_read(atom) - {place.buffer}:
                readers[buffer].add(number)
        order = sorted(range(len(pending)), key=lambda n: len(readers[pending[n][0].buffer]))
        unwritten = set(order)
        for number in order:
            place, atom = pending[number]
            unwritten.remove(number)
            for other in sorted(readers[place.buffer] & unwritten):
                if place.buffer in self.buffers_read(pending[other][1]):
                    self.save(pending[other][1])
            self.write(place, atom)

    def _write_scalars(self, assignments: Sequence[tuple[Place, Atom]]) -> None:
        """One stage computes them all, so that what they share needs no buffer.

        Entries of arrays get a second stage, since on a GPU only one thread may store those.
        """
        entries = []
        with self.stage() as writer:
            items = [writer.evaluate(atom, writer.over(atom)) for _, atom in assignments]
            for (place, atom), item in zip(assignments, items, strict=True):
                if place.buffer.lanes is None or place.buffer.size > len(place.scalars):
                    entries.append((place, atom, place := self.allocate(atom)))
                writer.store(place, writer.over(atom), item)
        if entries:
            with self.stage() as writer:
                for place, atom, held in entries:
                    writer.store(place, index := writer.over(atom), writer.load(held, index))

    def claim(self, atom: Atom, needed: Sequence[Atom]) -> Place:
        """A place that holds the array and may be overwritten, with `needed` still intact."""
        place = self.place_of(atom)
        if place is not None and self._owned.get(place.buffer) == place:
            readers = {identity_of(x): x for x in needed if place.buffer in self.buffers_read(x)}
            if sum(map(self.size, readers.values())) < self.size(atom):
                for reader in readers.values():
                    self.save(reader)
                return place
        return self.copy(atom)

    def buffers_read(self, atom: Atom) -> set[ir.Buffer]:
        return {each.buffer for each in self._sources(atom) if isinstance(each, Place)}

    def is_costly(self, atom: Atom) -> bool:
        """Whether an element takes much code to compute."""
        cycles = (op_of(each).cycles for each in self._sources(atom) if isinstance(each, Eqn))
        return sum(cycles) >= _COSTLY_CYCLES

    def _sources(self, atom: Atom) -> Iterator[Place | Eqn]:
        """The equations that compute an element on demand, and the places that they read."""
        pending, seen = [atom], set()
        while pending:
            each = pending.pop()
            if (key := identity_of(each)) in self._places:
                yield self._places[key]
            elif key in self.lazy and key not in seen:
                assert isinstance(each, Var)
                seen.add(key)
                yield self.lazy[each]
                pending += self.lazy[each].invars
