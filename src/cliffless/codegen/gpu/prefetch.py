"""Loading a scan's rows several steps before they are used.

Memory answers after hundreds of cycles, and a loop with few lanes has no other warp to run
meanwhile. So the steps go in *chunks*, and a chunk's rows are loaded together.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import TypeAlias

from cliffless.codegen import ir
from cliffless.codegen.ir import Affine

Rewrite: TypeAlias = Callable[[ir.Statement], ir.Statement]


@dataclass(frozen=True)
class Stream:
    """One lane's row of a sequence is `slots` elements, `gap` apart, from `first` on."""

    buffer: ir.Buffer
    loads: frozenset[ir.Load]
    first: Affine
    gap: int
    slots: int
    is_summed: bool


def streams_of(loop: ir.Loop, kernel: ir.Kernel) -> list[Stream]:
    """The sequences to load ahead: first those that a sum runs through, and then by size."""
    outer, found = {loop.counter, *kernel.lanes}, defaultdict(list)
    for load in ir.walk(loop.body):
        if (
            isinstance(load, ir.Load)
            and load.buffer in kernel.inputs
            and load.address.factor(loop.counter)
        ):
            found[
                load.buffer, frozenset(term for term in load.address.terms if term[0] in outer)
            ].append(load)
    streams = []
    sums = (
        s
        for stage in ir.walk(loop.body)
        if isinstance(stage, ir.Stage)
        for s in stage.body
        if isinstance(s, ir.Loop)
    )
    summed = {s.buffer for s in ir.walk(list(sums)) if isinstance(s, ir.Load)}
    for (buffer, _), loads in found.items():
        moves = [[term for term in load.address.terms if term[0] not in outer] for load in loads]
        if any(isinstance(symbol, ir.Value) for terms in moves for symbol, _ in terms):
            continue
        own = [
            Affine(load.address.offset, tuple(terms))
            for load, terms in zip(loads, moves, strict=True)
        ]
        ends = [end for each in own for end in each.bounds()]
        low = min(ends)
        gap = math.gcd(*(end - low for end in ends), *(f for terms in moves for _, f in terms)) or 1
        first = Affine(low, tuple(term for term in loads[0].address.terms if term[0] in outer))
        streams.append(
            Stream(
                buffer, frozenset(loads), first, gap, (max(ends) - low) // gap + 1, buffer in summed
            )
        )
    return sorted(streams, key=lambda stream: (not stream.is_summed, stream.slots))


def chunked(
    loop: ir.Loop, streams: Collection[Stream], depth: int, *, in_registers: bool
) -> list[ir.Statement]:
    """The loop in chunks of `depth` steps, and then the steps that are left over.

    In registers, a chunk is unrolled, and the next one's rows are on their way while it runs.
    """
    chunks, left_over = divmod(loop.counter.extent, depth)
    chunk, slot = ir.Axis(chunks), ir.Axis(depth)
    rows = {s: ir.Buffer(s.buffer.dtype, depth * s.slots, lanes=()) for s in streams}
    by_load = {load: stream for stream in streams for load in stream.loads}

    def from_chunk(statement: ir.Statement) -> ir.Statement:
        if not (isinstance(statement, ir.Load) and (stream := by_load.get(statement))):
            return _at(loop.counter, Affine.of(chunk) * depth + Affine.of(slot))(statement)
        within = statement.address + stream.first * -1
        terms = tuple((axis, factor // stream.gap) for axis, factor in within.terms)
        address = Affine(within.offset // stream.gap, terms) + Affine.of(slot) * stream.slots
        return ir.Load(statement.result, rows[stream], address)

    def fill(stream: Stream, target: ir.Buffer, wanted: Affine) -> ir.Stage:
        step, element = ir.Axis(depth), ir.Axis(stream.slots)
        number, existing, value = ir.Value(ir.INT64), ir.Value(ir.INT64), ir.Value(target.dtype)
        row = Affine.of(existing) * depth + Affine.of(step)
        source = _substituted(stream.first, loop.counter, row) + Affine.of(element) * stream.gap
        body = (
            ir.Position(number, wanted),
            ir.Compute(existing, "min", (number, ir.Constant(ir.INT64, chunks - 1))),
            ir.Load(value, stream.buffer, source),
            ir.Store(value, target, Affine.of(step) * stream.slots + Affine.of(element)),
        )
        return ir.Stage((step, element), body)

    before: list[ir.Statement] = []
    each: list[ir.Statement] = []
    for stream, current in rows.items():
        if in_registers:
            coming = replace(current)
            before.append(fill(stream, coming, Affine()))
            each += [_copy(coming, current), fill(stream, coming, Affine.of(chunk) + 1)]
        else:
            each.append(fill(stream, current, Affine.of(chunk)))
    each.append(ir.Loop(slot, (), ir.rewritten(loop.body, from_chunk), unrolled=in_registers))
    last = ir.Axis(left_over)
    rest = ir.rewritten(loop.body, _at(loop.counter, Affine.of(last) + chunks * depth))
    return [*before, ir.Loop(chunk, (), tuple(each)), *[ir.Loop(last, (), rest)] * bool(left_over)]


def _copy(source: ir.Buffer, target: ir.Buffer) -> ir.Stage:
    axis, value = ir.Axis(source.size), ir.Value(source.dtype)
    return ir.Stage(
        (axis,), (ir.Load(value, source, Affine.of(axis)), ir.Store(value, target, Affine.of(axis)))
    )


def _substituted(address: Affine, axis: ir.Axis, position: Affine) -> Affine:
    return address + (position + Affine.of(axis) * -1) * address.factor(axis)


def _at(axis: ir.Axis, position: Affine) -> Rewrite:
    def rewrite(statement: ir.Statement) -> ir.Statement:
        if isinstance(statement, ir.Position | ir.Load | ir.Store):
            return replace(statement, address=_substituted(statement.address, axis, position))
        return statement

    return rewrite
