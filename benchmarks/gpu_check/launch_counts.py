"""How many kernels, copies and library calls one call of a compiled program launches."""

from typing import Any

from benchmarks.gpu_check.results import Record
from cliffless.api.counting import of_executable
from cliffless.counting import library
from cliffless.counting.hlo import trips
from cliffless.counting.hlo.arithmetic import BOOKKEEPING
from cliffless.counting.hlo.module import Computation
from cliffless.counting.iterations import trips_of


def launch_counts(compiled: Any) -> Record:
    """Read from its HLO. A conditional counts as its busiest branch, and a library call as one.

    A loop whose `trips` depend on data counts once, which makes `total` a lower bound.
    """
    loops: list[Record] = []

    def count(computation: Computation, frame: trips.Frame | None) -> float:
        total: float = 0
        for op in computation.instructions:
            if op.opcode == "while":
                loop = trips.While(op, frame)
                times, each = trips_of(loop), sum(count(part, loop) for part in op.called)
                loops.append({"trips": times, "launches_per_trip": each})
                total += each * (1 if times is None else times)
            elif op.opcode == "conditional":
                branches = zip(op.called, op.operands[1:], strict=True)
                total += max(count(body, trips.Frame([given], frame)) for body, given in branches)
            elif op.opcode in ("call", "async-start"):
                total += count(op.called[0], trips.Frame(op.operands, frame))
            else:
                total += op.opcode not in BOOKKEEPING and op.target not in library.FREE
        return total

    return {"total": count(of_executable(compiled).module.entry, None), "loops": loops}
