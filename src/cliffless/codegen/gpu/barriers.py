"""Where the threads of a block have to wait for each other.

Any thread may run any position of a stage. So a barrier goes between two stages whenever one
writes memory that the other reads or writes.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from cliffless.codegen import ir


class Span(NamedTuple):
    memory: object
    start: int
    end: int

    def overlaps(self, other: "Span") -> bool:
        return self.memory == other.memory and self.start < other.end and other.start < self.end


Pending: TypeAlias = frozenset[tuple[Span, bool]]  # since the last barrier, and whether written
_NOTHING: Pending = frozenset()


def unordered_outputs(kernel: ir.Kernel) -> set[ir.Buffer]:
    """Those in which each element is written once and never read, as a scan's rows are."""
    accesses = [s for s in ir.walk(kernel.body) if isinstance(s, ir.Load | ir.Store)]
    counts = Counter(access.buffer for access in accesses)
    return {
        access.buffer
        for access in accesses
        if isinstance(access, ir.Store)
        and access.buffer.lanes is None
        and counts[access.buffer] == 1
        and not any(isinstance(symbol, ir.Value) for symbol, _ in access.address.terms)
    }


def with_barriers(
    body: Sequence[ir.Statement], spans: Mapping[ir.Buffer, Span]
) -> tuple[ir.Statement, ...]:
    """The body with a barrier wherever a thread may use what another wrote to the `spans`."""
    return _Inserter(spans).sequence(body, _NOTHING)[0]


class _Inserter:
    def __init__(self, spans: Mapping[ir.Buffer, Span]) -> None:
        self._spans = spans

    def sequence(
        self, body: Sequence[ir.Statement], pending: Pending
    ) -> tuple[tuple[ir.Statement, ...], Pending]:
        done: list[ir.Statement] = []
        for statement in body:
            own = self._accesses(statement)
            if any(a.overlaps(b) and (w or x) for a, w in own for b, x in pending):
                done.append(ir.Barrier())
                pending = _NOTHING
            if isinstance(statement, ir.Stage):
                after = own
            elif isinstance(statement, ir.Switch):
                branches, ends = zip(
                    *(self.sequence(b, _NOTHING) for b in statement.branches), strict=True
                )
                statement, after = replace(statement, branches=branches), _NOTHING.union(*ends)
            else:
                assert isinstance(statement, ir.Loop | ir.While)
                statement, after = self._loop(statement)
            done.append(statement)
            pending |= after
        return tuple(done), pending

    def _loop(self, loop: ir.Loop | ir.While) -> tuple[ir.Statement, Pending]:
        """A step starts with whatever any step can leave pending."""
        start = _NOTHING
        while True:
            test, tested = self.sequence(loop.test if isinstance(loop, ir.While) else (), start)
            body, end = self.sequence(loop.body, tested)
            if end <= start:
                break
            start |= end
        if isinstance(loop, ir.While):
            return replace(loop, test=test, body=body), tested
        return replace(loop, body=body), end

    def _accesses(self, statement: ir.Statement) -> Pending:
        return frozenset(
            (self._spans[each.buffer], isinstance(each, ir.Store))
            for each in ir.walk([statement])
            if isinstance(each, ir.Load | ir.Store) and each.buffer in self._spans
        )
