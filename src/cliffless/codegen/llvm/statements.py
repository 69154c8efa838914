"""Statements of the kernel IR as LLVM IR, for one group of lanes.

A schedule subclasses `Emitter` to say where its lanes are in memory.
"""

import abc
from collections.abc import Collection, Sequence

from cliffless.codegen import ir
from cliffless.codegen.llvm import scalar
from cliffless.codegen.llvm.vectors import Code, Vector


class Emitter(abc.ABC):
    """Values in `varying` get `width` lanes. The rest are computed once, as scalars."""

    def __init__(self, code: Code, width: int, varying: Collection[ir.Value]) -> None:
        self.code = code
        self.width = width
        self.varying = varying
        self.known: dict[ir.Value | ir.Axis, Vector] = {}

    @abc.abstractmethod
    def load(self, load: ir.Load) -> Vector: ...

    @abc.abstractmethod
    def store(self, vector: Vector, store: ir.Store) -> None: ...

    @abc.abstractmethod
    def position(self, address: ir.Affine) -> Vector: ...

    def width_of(self, value: ir.Value) -> int:
        return self.width if value in self.varying else 1

    def read(self, operand: ir.Operand, width: int) -> Vector:
        if isinstance(operand, ir.Constant):
            return self.code.constant(operand.number, operand.dtype, width)
        return self.known[operand].broadcast(width)

    def run(self, statements: Sequence[ir.Statement]) -> None:
        for statement in statements:
            match statement:
                case ir.Compute(result, op, operands):
                    vectors = [self.read(operand, self.width_of(result)) for operand in operands]
                    self.known[result] = scalar.emit(op, vectors, result.dtype)
                case ir.Position(result, address):
                    self.known[result] = self.position(address)
                case ir.Load(result):
                    self.known[result] = self.load(statement)
                case ir.Store(value):
                    self.store(self.read(value, self.width), statement)
                case ir.Loop():
                    self.start_carries(statement)
                    self.run_steps(statement, 0, statement.counter.extent)

    def start_carries(self, loop: ir.Loop) -> None:
        for carry in loop.carries:
            self.known[carry.current] = self.read(carry.initial, self.width_of(carry.current))

    def run_steps(self, loop: ir.Loop, start: Vector | int, stop: Vector | int) -> None:
        """Advance the loop's carries from step `start` to step `stop`."""
        values = [carry.current for carry in loop.carries]

        def step(counter: Vector, *state: Vector) -> list[Vector]:
            self.known[loop.counter] = counter
            self.known.update(zip(values, state, strict=True))
            self.run(loop.body)
            return [self.read(carry.next, self.width_of(carry.current)) for carry in loop.carries]

        final = self.code.loop(start, stop, step, [self.known[value] for value in values])
        self.known.update(zip(values, final, strict=True))
