"""One element of an array, as statements of the kernel IR.

"Element i of this value" asks for elements of its equation's operands, until it reaches memory.
"""

import abc
import functools
from collections.abc import Generator, Hashable, Sequence
from typing import Any, Protocol

import numpy as np

from cliffless.codegen import ir
from cliffless.codegen.ir import Affine, Constant, Operand, Value
from cliffless.codegen.lower import elementwise, views
from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.places import Place, is_number
from cliffless.codegen.lower.views import Index
from cliffless.compat.jaxprs import Atom, Eqn, Literal, Var, aval_of
from cliffless.jaxpr.atoms import identity_of, literal_value, shape_of, size_of
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.indexing import Indexing, indexing_of
from cliffless.jaxpr.ops import VIEWS

Element = tuple[Atom, Index]
Evaluation = Generator[Element, Any, Any]

_UINT32, _DIVMOD = np.dtype(np.uint32), ("div", "rem")


class Arrays(Protocol):
    """What is known of a region's arrays. See `Memory`."""

    lanes: Lanes
    lazy: dict[Var, Eqn]
    rows: dict[Var, tuple[Atom, Affine]]
    counters: dict[Var, Affine]
    ranges: dict[Var, range]

    def place_of(self, atom: Atom) -> Place | None: ...


class Elements(abc.ABC):
    """Loads the arrays that have a place, and computes the others."""

    def __init__(self, arrays: Arrays) -> None:
        self.do, self._arrays = elementwise.Scalars(self._compute), arrays
        self._known: dict[Hashable, ir.Item] = {}
        self._computed: dict[Hashable, Operand] = {}
        self._definitions: dict[Value, ir.Compute] = {}
        self._streamed: set[Value] = set()  # made from operands alone, so no step waits for them
        self._counted: dict[Operand, Affine] = {}
        self._ranges: dict[ir.Item, range] = {}
        self._guard: Operand | None = None  # where false, the element that is asked for is padding

    @abc.abstractmethod
    def _append(self, statement: ir.Compute | ir.Position | ir.Load) -> Value: ...

    def evaluate(self, atom: Atom, index: Index) -> Any:
        def request() -> Evaluation:
            return (yield atom, index)

        return self.drive(request())

    def drive(self, first: Evaluation) -> Any:
        """Answer its requests with an explicit stack: a body can be deeper than Python's limit."""
        stack: list[tuple[Hashable, Evaluation]] = [(None, first)]
        answer = None
        while stack:
            key, evaluation = stack[-1]
            try:
                atom, index = evaluation.send(answer)
            except StopIteration as finished:
                answer = self._known[key] = finished.value
                stack.pop()
            else:
                key = identity_of(atom), index, self._guard
                if (answer := self._known.get(key)) is None:
                    stack.append((key, self._element(atom, index)))
        return answer

    def load(self, place: Place, index: Index) -> ir.Item:
        assert place.part is not None
        buffer, values = place.buffer, []
        for address in place.addresses(index):
            guard = None if address.is_within(buffer.size) else self._guard
            load = ir.Load(Value(buffer.dtype), buffer, address, place.part, guard)
            values.append(self._append(load))
            if buffer.lanes is None and not any(isinstance(x, Value) for x, _ in address.terms):
                self._streamed.add(values[-1])
        return ir.item_of(values)

    def position(self, index: Affine) -> ir.Operand:
        if not index.terms:
            return Constant(ir.INT64, index.offset)
        return self._append(ir.Position(Value(ir.INT64), index))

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
        if atom in self._arrays.rows:
            sequence, position = self._arrays.rows[atom]
            return (yield sequence, (position, *index))
        return (yield from self._computed_element(self._arrays.lazy[atom], atom, index))

    def _computed_element(self, eqn: Eqn, output: Var, index: Index) -> Evaluation:
        name, operand = eqn.primitive.name, next(iter(eqn.invars), output)
        if name in VIEWS:
            return (yield operand, views.operand_index(eqn, output, index))
        if name == "dynamic_slice":
            moved = yield from self.moved(index, eqn.invars[1:], operand, output, is_read=True)
            return (yield operand, moved)
        if name == "concatenate":  # of an index's components, which are asked for one by one
            return (yield eqn.invars[index[-1].offset], (*index[:-1], Affine()))
        if name == "gather":
            return (yield from self._gathered(eqn, index))
        if name == "cliffless_strided":
            return (yield from self._strided(eqn, index))
        if name == "iota":
            position = self._append(ir.Position(Value(ir.INT64), index[eqn.params["dimension"]]))
            return self.do.convert(position, aval_of(output).dtype)
        if name == "random_wrap":
            first = yield operand, (*index, Affine(0))
            return ir.Pair(first, (yield operand, (*index, Affine(1))))
        if name == "random_unwrap":
            is_first = self.do("eq", self.position(index[-1]), Constant(ir.INT64, 0))
            return self.do("select", is_first, *(yield operand, index[:-1]))
        operands = []
        for operand in eqn.invars:
            if len(shape_of(operand)) not in (0, len(index)):
                raise Declined("dtype", f"`{name}` changes the rank")
            operands.append((yield operand, views.broadcast_index(index, shape_of(operand))))
        return elementwise.apply(self.do, eqn, operands)

    def _strided(self, eqn: Eqn, index: Index) -> Evaluation:
        (operand, fill), do, moved, tests = eqn.invars, self.do, [], []
        for source, size in zip(eqn.params["sources"], shape_of(operand), strict=True):
            position = sum((index[a] * step for a, step in source.steps), Affine(source.start))
            span = (size - 1) * source.divisor + 1
            if source.divisor > 1 or not position.is_within(span):
                narrow = do.convert(self.position(position), _UINT32)  # if negative, it is large
                tests.append(do("lt", narrow, Constant(_UINT32, span)))
            if source.divisor > 1:
                whole, rest = (do(op, narrow, Constant(_UINT32, source.divisor)) for op in _DIVMOD)
                tests.append(do("eq", rest, Constant(_UINT32, 0)))
                whole = do("min", whole, Constant(_UINT32, size))  # a stray masked load is slow
                position = Affine.of(do.convert(whole, ir.INT64))
            moved.append(position)
        if not tests:
            return (yield operand, tuple(moved))
        outer, both = self._guard, functools.partial(do, "and")
        is_inside = functools.reduce(both, tests)
        self._guard = is_inside if outer is None else both(outer, is_inside)
        item = yield operand, tuple(moved)
        self._guard = outer
        return do("select", is_inside, item, (yield fill, ()))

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
            if access.drops and not self._is_within(start, last):
                limit = Constant(start.dtype, min(last, np.iinfo(start.dtype).max))
                tests.append(self.do("is_index", start, self._before_wrapping(start), limit))
        return tuple(moved), tests

    def moved(
        self, index: Index, starts: Sequence[Atom], whole: Atom, window: Atom, is_read: bool = False
    ) -> Evaluation:
        """The index into `whole` for an index into the window that is at `starts`."""
        moved = []
        for position, start, *sizes in zip(
            index, starts, shape_of(whole), shape_of(window), strict=True
        ):
            if last := sizes[0] - sizes[1]:
                position += self.clamped((yield start, ()), last, is_read)
            moved.append(position)
        return tuple(moved)

    def clamped(self, start: Operand, last: int, is_read: bool = False) -> Affine:
        """A start within 0 to `last`. All computed addresses come from here, to stay in bounds."""
        if self._is_within(start, last):
            return (
                Affine(int(start.number)) if isinstance(start, Constant) else self._counted[start]
            )
        plain = self._before_wrapping(start)
        if (known := self._ranges.get(plain)) and known[0] >= 0 and known[-1] <= last:
            return Affine.of(self.do.convert(plain, ir.INT64))
        do, last = self.do, min(last, np.iinfo(start.dtype).max)
        if isinstance(start, Constant) or not last:
            return Affine(
                min(max(int(start.number), 0), last) if isinstance(start, Constant) else 0
            )
        limit = Constant(start.dtype, last)
        if is_read and start in self._streamed:  # a branch saves only latency, and may mispredict
            position = do("min", do("max", start, Constant(start.dtype, 0)), limit)
        else:
            position = do("clamp_index", start, plain, limit)
        return Affine.of(do.convert(position, ir.INT64))

    def _is_within(self, start: Operand, last: int) -> bool:
        """Whether it is a constant or follows from counters, and is never out of range."""
        known = (
            Affine(int(start.number)) if isinstance(start, Constant) else self._counted.get(start)
        )
        return known is not None and min(known.bounds()) >= 0 and max(known.bounds()) <= last

    def _before_wrapping(self, start: Operand) -> Operand:
        """The `i` of `where(i < 0, i + n, i)`, which JAX makes of every index."""
        match self._definitions.get(start) if isinstance(start, Value) else None:
            case ir.Compute(_, "select", (Value() as test, _, plain)):
                match self._definitions.get(test):
                    case ir.Compute(_, "lt", (tested, Constant(_, 0))) if tested is plain:
                        return plain
        return start

    def _compute(self, op: str, dtype: np.dtype, operands: Sequence[Operand]) -> Operand:
        test = self._definitions.get(operands[0]) if isinstance(operands[0], Value) else None
        if op == "select" and test is not None and test.op == "is_finite":
            op = "select_likely"  # as in `logsumexp`, where a branch keeps it off the critical path
        key = op, dtype, *map(ir.identity_of, operands)
        if key not in self._computed:
            statement = ir.Compute(Value(dtype), op, tuple(operands))
            self._definitions[statement.result] = statement
            if self._streamed.issuperset(ir.symbols_read(statement)):
                self._streamed.add(statement.result)
            self._computed[key] = self._append(statement)
        return self._computed[key]
