"""A scan over independent lanes, translated into the kernel IR.

Translation works backwards from the results: "element i of this value" asks for elements of the
equation's operands, until it reaches memory or a carry. Lanes are independent if every carry is
only ever asked for at the lane's own position.
"""

from collections.abc import Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from cliffless.compat.jaxprs import Atom, Eqn, Literal, Var, aval_of
from cliffless.ir.atoms import identity_of, is_array, literal_value, shape_of, size_of
from cliffless.ir.build import inline
from cliffless.ir.dataflow import producers
from cliffless.ir.findings import Declined
from cliffless.ir.scans import Scan
from cliffless.kernels import elementwise, ir, views
from cliffless.kernels.ir import Affine, Constant, Operand, Value
from cliffless.kernels.views import Index, Shape

Element = tuple[Atom, Index]
Evaluation = Generator[Element, Operand, Operand]


@dataclass(frozen=True)
class Result:
    """Output `position` of the scan, written to one variable or to one per row.

    One variable has its axes in the order of `permutation`, if that is given.
    """

    position: int
    parts: tuple[Var, ...]
    permutation: Shape | None = None


@dataclass(frozen=True)
class Surroundings:
    """What the kernel may take over from the jaxpr around the scan.

    Attributes:
        results: The outputs that are used.
        absorbed: Equations before the scan that the kernel computes itself, by their output.
        separate: Sequences that are read from their rows, so that they need not be stacked.
        reusable: Operands whose memory nothing else needs.
    """

    results: Sequence[Result]
    absorbed: Mapping[Var, Eqn] = field(default_factory=dict)
    separate: Mapping[Var, Sequence[Atom]] = field(default_factory=dict)
    reusable: frozenset[Var] = frozenset()


def translate(scan: Scan, around: Surroundings) -> tuple[ir.Kernel, list[Atom]]:
    """The kernel, and the atoms that it takes as inputs. Raises `Declined` if there is none."""
    body = _Body(scan, around)
    outputs = {result: _buffer_for(result.parts) for result in around.results}
    by_shape: dict[Shape, list[Result]] = {}
    for result in around.results:
        shape = views.without_unit_axes(shape_of(body.outputs[result.position]))
        by_shape.setdefault(shape, []).append(result)
    nests = tuple(
        _NestBuilder(body, shape).build({result: outputs[result] for result in results})
        for shape, results in by_shape.items()
    )
    reusable = [body.inputs[key] for key in body.inputs if key in around.reusable]
    in_place = _share_memory(nests, reusable, outputs)
    inputs = tuple(buffer for _, buffer in body.inputs.values())
    atoms = [atom for parts, _ in body.inputs.values() for atom in parts]
    return ir.Kernel(inputs, tuple(outputs.values()), nests, in_place), atoms


def _share_memory(
    nests: Sequence[ir.Nest],
    reusable: Sequence[tuple[Sequence[Atom], ir.Buffer]],
    outputs: Mapping[Result, ir.Buffer],
) -> dict[ir.Buffer, ir.Buffer]:
    """Pair each reusable input with the first free output that may overwrite it."""
    pairs: dict[ir.Buffer, ir.Buffer] = {}
    for (atom, *_), source in reusable:
        for result, target in outputs.items():
            if (
                source.parts == target.parts == 1
                and source.dtype == target.dtype
                and shape_of(atom) == shape_of(result.parts[0])
                and target not in pairs.values()
                and _overwrites_only_what_it_read(nests, source, target)
            ):
                pairs[source] = target
                break
    return pairs


def _overwrites_only_what_it_read(
    nests: Sequence[ir.Nest], source: ir.Buffer, target: ir.Buffer
) -> bool:
    """Whether `source` is read only at the address where the same lane later writes `target`."""
    accesses = [
        (nest_number, statement)
        for nest_number, nest in enumerate(nests)
        for statement in ir.walk(nest.body)
        if isinstance(statement, ir.Load | ir.Store) and statement.buffer in (source, target)
    ]
    places = {(nest_number, statement.address) for nest_number, statement in accesses}
    return len(places) == 1 and isinstance(accesses[-1][1], ir.Store)


def _dtype_of(atom: Atom) -> np.dtype:
    dtype = aval_of(atom).dtype if is_array(atom) else atom.aval
    if not isinstance(dtype, np.dtype) or dtype not in ir.DTYPES:
        raise Declined(f"kernels do not support the type {dtype}")
    if size_of(atom) == 0:
        raise Declined("an array is empty")
    return dtype


def _buffer_for(parts: Sequence[Atom]) -> ir.Buffer:
    return ir.Buffer(_dtype_of(parts[0]), size_of(parts[0]), len(parts))


class _Body:
    """The scan's body with its calls inlined, and the buffers that its nests have asked for."""

    def __init__(self, scan: Scan, around: Surroundings) -> None:
        self.scan, self.separate = scan, around.separate
        invariants, self.initial, sequences = scan.split_inputs(scan.eqn.invars)
        _, carries, rows = scan.split_inputs([Var(var.aval) for var in scan.body.invars])
        eqns: list[Eqn] = []
        self.outputs = inline(scan.body, [*invariants, *carries, *rows], eqns, through_calls=True)
        self.producers = {**around.absorbed, **producers(eqns)}
        self.carries = {var: position for position, var in enumerate(carries)}
        self.sequences = dict(zip(rows, sequences, strict=True))
        self.inputs: dict[Hashable, tuple[Sequence[Atom], ir.Buffer]] = {}

    def input_buffer(self, atom: Atom) -> ir.Buffer:
        parts = self.separate.get(atom, [atom]) if isinstance(atom, Var) else [atom]
        return self.inputs.setdefault(identity_of(atom), (parts, _buffer_for(parts)))[1]


class _NestBuilder:
    """Builds the nest that computes the results of one shape."""

    def __init__(self, body: _Body, shape: Shape) -> None:
        self._body = body
        self._lanes = tuple(map(ir.Axis, shape))
        self._counter = ir.Axis(body.scan.length)
        self._row = Affine.of(self._counter)
        if body.scan.reverse:
            self._row = self._row * -1 + (body.scan.length - 1)
        self._before: list[ir.Statement] = []
        self._inside: list[ir.Statement] = []
        self._per_step: set[Operand | ir.Axis] = {self._counter}
        self._known: dict[tuple[Hashable, Index], Operand] = {}
        self._computed: dict[Hashable, Operand] = {}
        self._open_carries: list[tuple[Value, int, Index]] = []
        self._scalars = elementwise.Scalars(self._compute)

    def build(self, outputs: Mapping[Result, ir.Buffer]) -> ir.Nest:
        body = self._body
        after: list[ir.Statement] = []
        carries = list(body.carries)
        for result, buffer in outputs.items():
            output = body.outputs[result.position]
            index = views.with_unit_axes(list(map(Affine.of, self._lanes)), shape_of(output))
            is_carry = result.position < len(carries)
            value = self._evaluate(carries[result.position] if is_carry else output, index)
            part = self._row if buffer.parts > 1 else Affine()
            index = index if is_carry or buffer.parts > 1 else (self._row, *index)
            if result.permutation is not None:
                index = tuple(index[axis] for axis in result.permutation)
            store = ir.Store(
                value, buffer, views.address_of(index, shape_of(result.parts[0])), part
            )
            (after if is_carry else self._inside).append(store)
        closed = []
        while self._open_carries:
            current, position, index = self._open_carries.pop()
            initial = self._evaluate(body.initial[position], index)
            closed.append(ir.Carry(current, initial, self._evaluate(body.outputs[position], index)))
        loop = ir.Loop(self._counter, tuple(closed), tuple(self._inside))
        return ir.Nest(self._lanes, (*self._before, loop, *after))

    def _evaluate(self, atom: Atom, index: Index) -> Operand:
        """Drive `_element` with an explicit stack: a body can be deeper than Python's limit."""
        stack: list[tuple[tuple[Hashable, Index], Evaluation]] = []
        request: Element | None = atom, index
        while True:
            if request is not None:
                key = identity_of(request[0]), request[1]
                answer = self._known.get(key)
                if answer is None:
                    stack.append((key, self._element(*request)))
            if not stack:
                assert answer is not None
                return answer
            key, evaluation = stack[-1]
            try:
                request = next(evaluation) if answer is None else evaluation.send(answer)
            except StopIteration as finished:
                answer = self._known[key] = finished.value
                request = None
                stack.pop()

    def _element(self, atom: Atom, index: Index) -> Evaluation:
        body, dtype = self._body, _dtype_of(atom)
        if isinstance(atom, Literal):
            if size_of(atom) == 1:
                return Constant(dtype, literal_value(atom).item())
        elif atom in body.carries:
            return self._carry(atom, index)
        elif atom in body.sequences:
            return (yield body.sequences[atom], (self._row, *index))
        elif atom in body.separate:
            address = views.address_of(index[1:], shape_of(atom)[1:])
            return self._append(ir.Load(Value(dtype), body.input_buffer(atom), address, index[0]))
        elif atom in body.producers:
            return (yield from self._computed_element(body.producers[atom], atom, index))
        address = views.address_of(index, shape_of(atom))
        return self._append(ir.Load(Value(dtype), body.input_buffer(atom), address))

    def _computed_element(self, eqn: Eqn, output: Var, index: Index) -> Evaluation:
        name = eqn.primitive.name
        if name in views.SUPPORTED:
            return (yield eqn.invars[0], views.operand_index(eqn, output, index))
        if name == "dynamic_slice":
            return (yield from self._dynamic_slice(eqn, index))
        if name == "iota":
            position = self._append(ir.Position(Value(ir.INT64), index[eqn.params["dimension"]]))
            return self._scalars.convert(position, _dtype_of(output))
        if name not in elementwise.SUPPORTED:
            raise Declined(f"kernels do not support `{name}`")
        operands = []
        for operand in eqn.invars:
            if len(shape_of(operand)) not in (0, len(index)):
                raise Declined(f"`{name}` changes the rank")
            operands.append((yield operand, views.broadcast_index(index, shape_of(operand))))
        return elementwise.apply(self._scalars, eqn, operands)

    def _dynamic_slice(self, eqn: Eqn, index: Index) -> Evaluation:
        operand, *starts = eqn.invars
        moved, do = [], self._scalars
        sizes = zip(shape_of(operand), eqn.params["slice_sizes"], strict=True)
        for position, start_atom, (whole, part) in zip(index, starts, sizes, strict=True):
            if whole > part:  # the start is clamped, so that no read leaves the array
                start = yield start_atom, ()
                last = min(whole - part, np.iinfo(start.dtype).max)
                if isinstance(start, Constant):
                    position += min(max(int(start.number), 0), last)
                else:
                    start = do("max", start, Constant(start.dtype, 0))
                    start = do.convert(do("min", start, Constant(start.dtype, last)), ir.INT64)
                    assert isinstance(start, Value)
                    position += Affine.of(start)
            moved.append(position)
        return (yield operand, tuple(moved))

    def _carry(self, var: Var, index: Index) -> Value:
        own = {Affine.of(axis): axis.extent for axis in self._lanes} | {Affine(): 1}
        if any(own.get(i) != size for i, size in zip(index, shape_of(var), strict=True)):
            raise Declined("the lanes are not independent: a step reads part of a carry")
        current = Value(_dtype_of(var))
        self._per_step.add(current)
        self._open_carries.append((current, self._body.carries[var], index))
        return current

    def _compute(self, op: str, dtype: np.dtype, operands: Sequence[Operand]) -> Operand:
        key = op, dtype, *operands
        if key not in self._computed:
            self._computed[key] = self._append(ir.Compute(Value(dtype), op, tuple(operands)))
        return self._computed[key]

    def _append(self, statement: ir.Compute | ir.Position | ir.Load) -> Value:
        """Place the statement in the loop only if it depends on the step."""
        if not self._per_step.isdisjoint(ir.symbols_read(statement)):
            self._per_step.add(statement.result)
            self._inside.append(statement)
        else:
            self._before.append(statement)
        return statement.result
