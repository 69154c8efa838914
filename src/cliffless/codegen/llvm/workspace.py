"""Giving scratch buffers their memory. Those that are never needed together share it."""

from collections.abc import Iterator, Mapping, Sequence

from cliffless.codegen import ir

ALIGNMENT = 64


def buffers_in(statement: ir.Statement) -> Iterator[ir.Buffer]:
    for inner in ir.walk([statement]):
        if isinstance(inner, ir.Load | ir.Store):
            yield inner.buffer
        elif isinstance(inner, ir.Call):
            yield from (array.buffer for array in inner.arrays if array.buffer)
        elif isinstance(inner, ir.While | ir.Switch):
            yield inner.flag if isinstance(inner, ir.While) else inner.index


def lifetimes(body: Sequence[ir.Statement]) -> dict[ir.Buffer, tuple[int, int]]:
    """The first and last stage that needs each scratch buffer.

    One that is first used before a loop and again inside it has to last for all of the loop.
    """
    spans: dict[ir.Buffer, tuple[int, int]] = {}

    def visit(statements: Sequence[ir.Statement], now: int) -> int:
        for statement in statements:
            start = now = now + 1
            if not isinstance(statement, ir.Stage):
                for inner in ir.bodies_of(statement):
                    now = visit(inner, now)
            for buffer in buffers_in(statement):
                first = spans.get(buffer, (start,))[0]
                if buffer.lanes is not None and first <= start:
                    spans[buffer] = first, now
        return now

    visit(body, 0)
    return spans


def packed(
    sizes: Mapping[ir.Buffer, int],
    spans: Mapping[ir.Buffer, tuple[int, int]],
    alignment: int = ALIGNMENT,
) -> tuple[dict[ir.Buffer, int], int]:
    """Each buffer's offset, and the bytes needed in all."""
    offsets: dict[ir.Buffer, int] = {}
    alive: list[tuple[int, int, int]] = []  # start, end, last use
    total = 0
    for buffer in sorted(sizes, key=spans.__getitem__):
        (first, last), size, offset = spans[buffer], -(-sizes[buffer] // alignment) * alignment, 0
        alive = sorted(each for each in alive if each[2] >= first)
        for start, end, _ in alive:
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[buffer], total = offset, max(total, offset + size)
        alive.append((offset, offset + size, last))
    return offsets, total
