"""A jaxpr's scans and while loops, for `iterations`."""

import functools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Literal, Var, aval_of
from cliffless.counting import iterations, scalars
from cliffless.counting.scalars import Budget, Carry, NotFixed, Operation, Scalar
from cliffless.jaxpr.atoms import literal_value, shape_of
from cliffless.jaxpr.dataflow import producers
from cliffless.jaxpr.ops import IDENTITIES, Kind, op_of
from cliffless.jaxpr.primitives import bodies_of

_STEP_NUMBER = -1  # the position of a carry that a scan has without saying so
_INDEX = np.dtype(np.int64)


class Frame:
    """One run of a jaxpr. Its last inputs are the `arguments`, which lie in the `caller`."""

    def __init__(
        self, jaxpr: Jaxpr, arguments: Sequence[Atom] = (), caller: "Frame | None" = None
    ) -> None:
        self.jaxpr, self.arguments, self.caller = jaxpr, arguments, caller
        self.loop: Loop | None = None  # if it is that loop's body or test
        self.innermost_loop: Loop | None = caller.innermost_loop if caller else None

    @functools.cached_property
    def producers(self) -> dict[Var, Eqn]:
        return producers(self.jaxpr.eqns)


class Loop(iterations.Loop):
    """`test` is a value in a while loop's condition, which stands in for the whole of it."""

    def __init__(self, eqn: Eqn, caller: Frame | None, test: Atom | None = None) -> None:
        self.eqn, self.caller = eqn, caller
        self.outer = caller.innermost_loop if caller else None
        self.length, operands = eqn.params.get("length"), eqn.invars
        if eqn.primitive.name == "scan":
            invariants, self._carries = jaxprs.scan_arity(eqn)
            self.frames = [Frame(eqn.params["jaxpr"], operands, caller)]
            self._first = invariants
        else:
            tests, steps = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
            self._first, self._carries = tests + steps, len(eqn.outvars)
            tested = [*operands[:tests], *operands[self._first :]]
            self.frames = [
                Frame(eqn.params["body_jaxpr"], operands[tests:], caller),
                Frame(eqn.params["cond_jaxpr"], tested, caller),
            ]
        self._rows = len(operands) - self._first - self._carries
        self._test = test
        for frame in self.frames:
            frame.loop = frame.innermost_loop = self

    def test(self) -> Scalar:
        condition = self.frames[-1]
        return _read(self._test or condition.jaxpr.outvars[0], condition, None, Budget())

    def initial(self, position: int) -> Scalar:
        if position == _STEP_NUMBER:
            return np.int64(0)
        return _read(self.eqn.invars[self._first + position], self.caller, None, Budget())

    def following(self, position: int) -> Scalar:
        if position == _STEP_NUMBER:
            return Operation("add", (Carry(self, position), np.int64(1)), _INDEX)
        body = self.frames[0]
        return _read(body.jaxpr.outvars[position], body, None, Budget())

    def entry_of(
        self, operand: Atom, from_end: int, index: Scalar | None, budget: Budget
    ) -> Scalar:
        """What a step has for the operand that stands this far from the end of its inputs."""
        body, position = self.frames[0].jaxpr, self._carries + self._rows - from_end
        is_carried = 0 <= position < self._carries
        if position < 0 or (is_carried and body.invars[-from_end] is body.outvars[position]):
            return _read(operand, self.caller, index, budget)
        if index is not None:
            raise NotFixed
        if is_carried:
            return Carry(self, position)
        row: Scalar = Carry(self, _STEP_NUMBER)
        if self.eqn.params["reverse"]:
            row = Operation("sub", (np.int64(self.eqn.params["length"] - 1), row), _INDEX)
        return _read(operand, self.caller, row, budget)


def frames_of(eqn: Eqn, bodies: Sequence[Jaxpr], caller: Frame | None) -> list[Frame]:
    """For the jaxprs that an equation other than a loop runs."""
    name, arguments = eqn.primitive.name, list[Atom]()
    if op_of(eqn).kind is Kind.CALL or name == "cond":
        arguments = eqn.invars[name == "cond" :]
    elif name == "custom_linear_solve":
        arguments = jaxprs.solver_of(eqn)[1]
    return [Frame(body, arguments, caller) for body in bodies]


def most_trips(loop: Eqn) -> float | None:
    """Of a while loop, by those parts of its test that data has no say in."""
    condition = loop.params["cond_jaxpr"]
    makers = producers(condition.eqns)

    def parts(test: Atom) -> Iterator[Atom]:
        eqn = makers.get(test) if isinstance(test, Var) else None
        if eqn is not None and eqn.primitive.name == "and":
            yield from (part for operand in eqn.invars for part in parts(operand))
        else:
            yield test

    bounds = (iterations.trips_of(Loop(loop, None, part)) for part in parts(condition.outvars[0]))
    return min((bound for bound in bounds if bound is not None), default=None)


def _read(atom: Atom, frame: Frame | None, index: Scalar | None, budget: Budget) -> Scalar:
    budget.spend()
    dtype = getattr(aval_of(atom), "dtype", None)
    index = scalars.index_into(shape_of(atom), dtype, index)
    if isinstance(atom, Literal):
        return scalars.constant(literal_value(atom), index)
    if frame is None:
        raise NotFixed
    if (eqn := frame.producers.get(atom)) is None:
        return _read_input(atom, frame, index, budget)
    name = eqn.primitive.name
    if op_of(eqn).kind is Kind.CALL:
        (inner,) = frames_of(eqn, bodies_of(eqn), frame)
        return _read(inner.jaxpr.outvars[eqn.outvars.index(atom)], inner, index, budget)
    if name == "integer_pow":
        base = _read(eqn.invars[0], frame, index, budget)
        return Operation("pow", (base, np.int64(eqn.params["y"])), aval_of(atom).dtype)
    if name == "iota" and shape_of(atom)[eqn.params["dimension"]] == 1:
        index = None
    return scalars.result_of(
        "reshape" if name in IDENTITIES else name,
        [*map(shape_of, eqn.invars)],
        aval_of(atom).dtype,
        index,
        lambda number, entry: _read(eqn.invars[number], frame, entry, budget),
    )


def _read_input(var: Var, frame: Frame, index: Scalar | None, budget: Budget) -> Scalar:
    inputs = frame.jaxpr.invars
    if (value := jaxprs.constants_of(frame.jaxpr).get(var)) is not None:
        if isinstance(value, jax.core.Tracer) or not getattr(value, "is_fully_addressable", True):
            raise NotFixed
        return scalars.constant(np.asarray(value, aval_of(var).dtype), index)
    if var not in inputs or (from_end := len(inputs) - inputs.index(var)) > len(frame.arguments):
        raise NotFixed
    if frame.loop is None:
        return _read(frame.arguments[-from_end], frame.caller, index, budget)
    return frame.loop.entry_of(frame.arguments[-from_end], from_end, index, budget)
