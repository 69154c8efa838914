"""A scan over independent lanes, translated into the kernel IR.

Translation works backwards from the results, element by element, until it reaches memory or a
carry. Lanes are independent if every carry is only ever asked for at the lane's own position.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from cliffless.codegen import ir
from cliffless.codegen.ir import Affine, Operand, Value
from cliffless.codegen.lower import views
from cliffless.codegen.lower.elements import Elements, Evaluation, Inputs, buffer_for, dtype_of
from cliffless.codegen.lower.views import Index, Shape
from cliffless.compat.jaxprs import Atom, Eqn, Var
from cliffless.jaxpr.atoms import shape_of
from cliffless.jaxpr.build import inline
from cliffless.jaxpr.dataflow import producers
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.scans import Scan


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
    outputs = {result: buffer_for(result.parts) for result in around.results}
    by_shape: dict[Shape, list[Result]] = {}
    for result in around.results:
        shape = views.without_unit_axes(shape_of(body.outputs[result.position]))
        by_shape.setdefault(shape, []).append(result)
    nests = tuple(
        _NestBuilder(body, shape).build({result: outputs[result] for result in results})
        for shape, results in by_shape.items()
    )
    read = body.inputs.by_identity
    reusable = [read[key] for key in read if key in around.reusable]
    in_place = _share_memory(nests, reusable, outputs)
    kernel = ir.Kernel(body.inputs.buffers, tuple(outputs.values()), nests, in_place)
    return kernel, body.inputs.atoms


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
        self.inputs = Inputs()


class _NestBuilder(Elements):
    """Builds the nest that computes the results of one shape."""

    def __init__(self, body: _Body, shape: Shape) -> None:
        super().__init__(body.producers, body.inputs)
        self._body = body
        self._lanes = tuple(map(ir.Axis, shape))
        self._counter = ir.Axis(body.scan.length)
        self._row = Affine.of(self._counter)
        if body.scan.reverse:
            self._row = self._row * -1 + (body.scan.length - 1)
        self._inside: list[ir.Statement] = []
        self._per_step: set[Operand | ir.Axis] = {self._counter}
        self._open_carries: list[tuple[Value, int, Index]] = []

    def build(self, outputs: Mapping[Result, ir.Buffer]) -> ir.Nest:
        body = self._body
        after: list[ir.Statement] = []
        carries = list(body.carries)
        for result, buffer in outputs.items():
            output = body.outputs[result.position]
            index = views.with_unit_axes(list(map(Affine.of, self._lanes)), shape_of(output))
            is_carry = result.position < len(carries)
            value = self.evaluate(carries[result.position] if is_carry else output, index)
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
            initial = self.evaluate(body.initial[position], index)
            closed.append(ir.Carry(current, initial, self.evaluate(body.outputs[position], index)))
        loop = ir.Loop(self._counter, tuple(closed), tuple(self._inside))
        return ir.Nest(self._lanes, (*self.statements, loop, *after))

    def _element(self, atom: Atom, index: Index) -> Evaluation:
        body = self._body
        if isinstance(atom, Var):
            if atom in body.carries:
                return self._carry(atom, index)
            if atom in body.sequences:
                return (yield body.sequences[atom], (self._row, *index))
            if atom in body.separate:
                buffer = body.inputs.buffer(atom, body.separate[atom])
                address = views.address_of(index[1:], shape_of(atom)[1:])
                return self._append(ir.Load(Value(buffer.dtype), buffer, address, index[0]))
        return (yield from super()._element(atom, index))

    def _carry(self, var: Var, index: Index) -> Value:
        own = {Affine.of(axis): axis.extent for axis in self._lanes} | {Affine(): 1}
        if any(own.get(i) != size for i, size in zip(index, shape_of(var), strict=True)):
            raise Declined(
                "primitive", "the lanes are not independent: a step reads part of a carry"
            )
        current = Value(dtype_of(var))
        self._per_step.add(current)
        self._open_carries.append((current, self._body.carries[var], index))
        return current

    def _append(self, statement: ir.Compute | ir.Position | ir.Load) -> Value:
        """Place the statement in the loop only if it depends on the step."""
        if self._per_step.isdisjoint(ir.symbols_read(statement)):
            return super()._append(statement)
        self._per_step.add(statement.result)
        self._inside.append(statement)
        return statement.result
