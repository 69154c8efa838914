"""Writing out a stage's short axis, so that its positions share work and vectors are full."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from cliffless.codegen import ir

SHORT, LONG = 4, 16  # the most and the fewest positions of such axes


def short_axis(shape: Sequence[int]) -> int | None:
    """The last axis, if it is short and follows a long one, as coordinates do. 1s do not count."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    is_short = len(axes) > 1 and shape[axes[-1]] <= SHORT and shape[axes[-2]] >= LONG
    return axes[-1] if is_short else None


def without_short_axis(stage: ir.Stage) -> ir.Stage:
    """Unrolls it, unless the stage only runs through memory in which it lies innermost."""
    if short_axis([axis.extent for axis in stage.axes]) is None:
        return stage
    long, short = stage.axes[-2:]
    accesses = (
        each.address for each in ir.walk(stage.body) if isinstance(each, ir.Load | ir.Store)
    )
    if all(address.factor(long) == address.factor(short) * short.extent for address in accesses):
        return stage
    return ir.Stage(stage.axes[:-1], _Unroller(stage, short).block(stage.body, {}))


class _Unroller:
    def __init__(self, stage: ir.Stage, axis: ir.Axis) -> None:
        self._stage, self._axis = stage, axis
        self._values: dict[tuple[ir.Value, int], ir.Value] = {}

    def block(
        self, body: Sequence[ir.Statement], known: dict[Hashable, ir.Value]
    ) -> tuple[ir.Statement, ...]:
        """`known` has each value by what defines it, so that none is computed twice."""
        written: list[ir.Statement] = []
        for each in body:
            if isinstance(each, ir.Loop):
                written.append(self._loop(each, known))
                continue
            for at in range(self._axis.extent if self._stage.varies(each, [self._axis]) else 1):
                if isinstance(new := self._moved(each, at), ir.Store):
                    written.append(new)
                    continue
                result = ir.Value(new.result.dtype)
                self._values[new.result, at] = first = known.setdefault(_meaning(new), result)
                written += [replace(new, result=result)] * (first is result)
        return tuple(written)

    def _loop(self, loop: ir.Loop, known: dict[Hashable, ir.Value]) -> ir.Loop:
        copies = [(c, at) for c in loop.carries for at in range(self._count(c.current))]
        self._values |= {(c.current, at): ir.Value(c.current.dtype) for c, at in copies}
        body = self.block(loop.body, dict(known))
        carries = (
            ir.Carry(self._values[c.current, at], self._read(c.initial, at), self._read(c.next, at))
            for c, at in copies
        )
        return replace(loop, carries=tuple(carries), body=body)

    def _count(self, value: ir.Value) -> int:
        return self._axis.extent if self._axis in self._stage.along[value] else 1

    def _read(self, operand: ir.Operand, at: int) -> ir.Operand:
        if isinstance(operand, ir.Constant):
            return operand
        return self._values[operand, at % self._count(operand)]

    def _moved(self, each: ir.Statement, at: int) -> ir.Compute | ir.Position | ir.Load | ir.Store:
        if isinstance(each, ir.Compute):
            return replace(each, operands=tuple(self._read(x, at) for x in each.operands))
        assert isinstance(each, ir.Position | ir.Load | ir.Store)
        address = ir.Affine(each.address.offset + at * each.address.factor(self._axis))
        for symbol, factor in each.address.terms:
            if symbol is not self._axis:
                new = symbol if isinstance(symbol, ir.Axis) else self._read(symbol, at)
                assert not isinstance(new, ir.Constant)
                address += ir.Affine.of(new) * factor
        if isinstance(each, ir.Position):
            return replace(each, address=address)
        each = replace(each, address=address, guard=each.guard and self._read(each.guard, at))
        return (
            each if isinstance(each, ir.Load) else replace(each, value=self._read(each.value, at))
        )


def _meaning(each: ir.Compute | ir.Position | ir.Load) -> Hashable:
    if isinstance(each, ir.Compute):
        return each.op, each.result.dtype, *map(ir.identity_of, each.operands)
    place = each.address.offset, frozenset(each.address.terms)
    return (each.buffer, each.part, each.guard, place) if isinstance(each, ir.Load) else place
