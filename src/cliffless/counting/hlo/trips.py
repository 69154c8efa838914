"""An HLO module's while loops, for `iterations`. Only the CPU and GPU compilers note a count."""

import re
from collections.abc import Hashable
from typing import NamedTuple

from cliffless.counting import scalars
from cliffless.counting.hlo.module import Instruction
from cliffless.counting.iterations import Loop
from cliffless.counting.scalars import Budget, Carry, NotFixed, Scalar

_KNOWN = re.compile(r'"known_trip_count":\s*\{\s*(?:"n":\s*"?(\d+))?')
_UNCHANGED = {"copy", "copy-start", "copy-done", "bitcast", "reshape", "opt-barrier"}
_JAX_NAMES = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "remainder": "rem", "negate": "neg"},
    **{"maximum": "max", "minimum": "min", "power": "pow", "select": "select_n", "reverse": "rev"},
    **{"convert": "convert_element_type", "broadcast": "broadcast_in_dim"},
}
_ANY_INDEX = Carry(None, 0)


class Frame:
    """One run of a computation. Its parameters are the `arguments`, which lie in `outer`."""

    def __init__(self, arguments: list[Instruction], outer: "Frame | None") -> None:
        self.arguments, self.caller = arguments, outer
        self.innermost_loop: Loop | None = outer.innermost_loop if outer else None


class While(Frame, Loop):
    def __init__(self, loop: Instruction, outer: Frame | None) -> None:
        super().__init__(loop.operands, outer)
        self.outer, self.innermost_loop = self.innermost_loop, self
        known = _KNOWN.search(loop.backend_config)
        self.length = int(known[1] or 0) if known else None
        self.body, self._condition = loop.called

    def test(self) -> Scalar:
        return _read(_Value(self._condition.root, 0, self), None, Budget())

    def initial(self, position: int) -> Scalar:
        return _read(_Value(self.arguments[0], position, self.caller), None, Budget())

    def following(self, position: int) -> Scalar:
        return _read(_Value(self.body.root, position, self), None, Budget())


def what_loops_see(frame: Frame) -> Hashable:
    """It is equal for two calls of a function if the loops inside run equally often."""

    def fixed(argument: Instruction, position: int) -> Scalar | None:
        try:
            return _read(_Value(argument, position, frame.caller), _ANY_INDEX, Budget())
        except NotFixed:
            return None

    known = tuple(fixed(x, i) for x in frame.arguments for i in range(len(x.results)))
    carries = (c for scalar in known if scalar is not None for c in scalars.carries_in(scalar))
    return known, any(carry is not _ANY_INDEX for carry in carries) and frame.innermost_loop


class _Value(NamedTuple):
    """Result number `position` of an instruction."""

    instruction: Instruction
    position: int
    frame: Frame | None


def _read(value: _Value, index: Scalar | None, budget: Budget) -> Scalar:
    budget.spend()
    shape = value.instruction.results[value.position]
    index = scalars.index_into(shape, shape.dtype, index)
    at, position, frame = _follow(value)
    if at.opcode == "parameter" and isinstance(frame, While):
        if _passes_on(frame, position):
            return _read(_Value(frame.arguments[0], position, frame.caller), index, budget)
        if index is not None:
            raise NotFixed
        return Carry(frame, position)
    if at.opcode == "constant" and (array := at.literal) is not None:
        return scalars.constant(array, index)
    name = at.comparison if at.opcode == "compare" else at.opcode
    name = _JAX_NAMES.get(name, name.replace("-", "_"))
    operands = [at.operands[i] for i in (0, 2, 1)] if name == "select_n" else at.operands
    if name == "iota" and at.shape[at.dimensions[0]] == 1:
        index = None
    return scalars.result_of(
        name,
        [operand.shape for operand in operands],
        shape.dtype,
        index,
        lambda number, entry: _read(_Value(operands[number], 0, frame), entry, budget),
    )


def _passes_on(loop: While, position: int) -> bool:
    at, *place = _follow(_Value(loop.body.root, position, loop))
    return at.opcode == "parameter" and place == [position, loop]


def _follow(value: _Value) -> _Value:
    """Back through tuples, copies and calls, to what computes it or to a loop's carry."""
    at, position, frame = value
    while True:
        if at.opcode == "get-tuple-element":
            at, position = at.operands[0], at.picked.start + position
        elif at.opcode == "tuple":
            for at in at.operands:  # noqa: B020
                if position < len(at.results):
                    break
                position -= len(at.results)
        elif at.opcode in _UNCHANGED:
            at = at.operands[0]
        elif at.opcode in ("fusion", "call"):
            at, frame = at.called[0].root, Frame(at.operands, frame)
        elif at.opcode == "parameter" and frame and not isinstance(frame, While):
            at, frame = frame.arguments[at.parameter_number], frame.caller
        else:
            return _Value(at, position, frame)
