"""One element of an array, as statements of the kernel IR.

"Element i of this value" asks for elements of its equation's operands, until it reaches memory.
"""

from collections.abc import Generator, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from cliffless.codegen import ir
from cliffless.codegen.ir import Affine, Constant, Operand, Value
from cliffless.codegen.lower import elementwise, views
from cliffless.codegen.lower.views import Index
from cliffless.compat.jaxprs import Atom, Eqn, Literal, Var, aval_of
from cliffless.compat.kernel_call import name_as_written
from cliffless.jaxpr.atoms import identity_of, is_array, literal_value, shape_of, size_of
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.ops import VIEWS

Element = tuple[Atom, Index]
Evaluation = Generator[Element, Any, Any]


def unsupported(eqn: Eqn) -> str:
    return (
        f"kernels do not support `{name_as_written(eqn)}`; "
        "if it does not depend on the carry, apply it to the whole sequence outside the loop"
    )


def dtype_of(atom: Atom) -> np.dtype:
    dtype = aval_of(atom).dtype if is_array(atom) else atom.aval
    if not isinstance(dtype, np.dtype) or dtype not in ir.DTYPES:
        raise Declined(
            "dtype",
            f"kernels do not support the type {dtype}; compute the loop in float32 or int32",
        )
    if size_of(atom) == 0:
        raise Declined("empty", "an array is empty")
    return dtype


def buffer_for(parts: Sequence[Atom]) -> ir.Buffer:
    return ir.Buffer(dtype_of(parts[0]), size_of(parts[0]), len(parts))


class Inputs:
    """The arrays that a kernel reads, in the order of its operands."""

    def __init__(self) -> None:
        self.by_identity: dict[Hashable, tuple[Sequence[Atom], ir.Buffer]] = {}

    def buffer(self, atom: Atom, parts: Sequence[Atom] = ()) -> ir.Buffer:
        """With `parts`, the array is passed as those rows."""
        parts = parts or [atom]
        return self.by_identity.setdefault(identity_of(atom), (parts, buffer_for(parts)))[1]

    @property
    def buffers(self) -> tuple[ir.Buffer, ...]:
        return tuple(buffer for _, buffer in self.by_identity.values())

    @property
    def atoms(self) -> list[Atom]:
        return [atom for parts, _ in self.by_identity.values() for atom in parts]


class Elements:
    """Computes the variables in `producers`, and loads any other."""

    def __init__(self, producers: Mapping[Var, Eqn], inputs: Inputs) -> None:
        self.statements: list[ir.Statement] = []
        self._producers, self._inputs = producers, inputs
        self._known: dict[Hashable, ir.Item] = {}
        self._computed: dict[Hashable, Operand] = {}
        self._definitions: dict[Value, ir.Compute] = {}
        self._streamed: set[Value] = set()  # made from operands alone, so no step waits for them
        self._scalars = elementwise.Scalars(self._compute)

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
                key = identity_of(atom), index
                if (answer := self._known.get(key)) is None:
                    stack.append((key, self._element(atom, index)))
        return answer

    def _element(self, atom: Atom, index: Index) -> Evaluation:
        dtype = dtype_of(atom)
        if isinstance(atom, Literal):
            if size_of(atom) == 1:
                return Constant(dtype, literal_value(atom).item())
        elif atom in self._producers:
            return (yield from self._computed_element(self._producers[atom], atom, index))
        address = views.address_of(index, shape_of(atom))
        return self._load(self._inputs.buffer(atom), address)

    def _load(self, buffer: ir.Buffer, address: Affine) -> Value:
        value = self._append(ir.Load(Value(buffer.dtype), buffer, address))
        if buffer.lanes is None and not any(isinstance(x, Value) for x, _ in address.terms):
            self._streamed.add(value)
        return value

    def _computed_element(self, eqn: Eqn, output: Var, index: Index) -> Evaluation:
        name = eqn.primitive.name
        if name in VIEWS:
            return (yield eqn.invars[0], views.operand_index(eqn, output, index))
        if name == "dynamic_slice":
            operand, *starts = eqn.invars
            return (
                yield operand, (yield from self.moved(index, starts, operand, output, is_read=True))
            )
        if name == "iota":
            position = self._append(ir.Position(Value(ir.INT64), index[eqn.params["dimension"]]))
            return self._scalars.convert(position, aval_of(output).dtype)
        if name not in elementwise.SUPPORTED:
            raise Declined("primitive", unsupported(eqn))
        operands = []
        for operand in eqn.invars:
            if len(shape_of(operand)) not in (0, len(index)):
                raise Declined("parameter", f"`{name}` changes the rank")
            operands.append((yield operand, views.broadcast_index(index, shape_of(operand))))
        return elementwise.apply(self._scalars, eqn, operands)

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
        """Every computed address comes from here, so that none can leave its array."""
        do, last = self._scalars, min(last, np.iinfo(start.dtype).max)
        if isinstance(start, Constant) or not last:
            return Affine(
                min(max(int(start.number), 0), last) if isinstance(start, Constant) else 0
            )
        limit = Constant(start.dtype, last)
        if is_read and start in self._streamed:  # a branch saves only latency, and may mispredict
            position = do("min", do("max", start, Constant(start.dtype, 0)), limit)
        else:
            position = do("clamp_index", start, self._before_wrapping(start), limit)
        return Affine.of(do.convert(position, ir.INT64))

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
        # As text, so that 0.0 differs from -0.0.
        key = (
            op,
            dtype,
            *(x if isinstance(x, Value) else (x.dtype, repr(x.number)) for x in operands),
        )
        if key not in self._computed:
            statement = ir.Compute(Value(dtype), op, tuple(operands))
            self._definitions[statement.result] = statement
            if self._streamed.issuperset(ir.symbols_read(statement)):
                self._streamed.add(statement.result)
            self._computed[key] = self._append(statement)
        return self._computed[key]

    def _append(self, statement: ir.Compute | ir.Position | ir.Load) -> Value:
        self.statements.append(statement)
        return statement.result
