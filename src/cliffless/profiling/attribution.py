"""The one source line that each compiled instruction is charged to."""

from collections.abc import Iterator, Sequence

from cliffless.compat.sources import is_library
from cliffless.counting.hlo.arithmetic import BOOKKEEPING
from cliffless.counting.hlo.module import Instruction
from cliffless.counting.tree import Entry
from cliffless.jaxpr.work import Work
from cliffless.perf.machine import Usage

_FLOPS_PER_TRANSCENDENTAL = 10


def arithmetic_of(work: Work | None) -> float:
    return work.flops + _FLOPS_PER_TRANSCENDENTAL * work.transcendentals if work else 0


def lines_of(groups: dict[Instruction, list[Entry]], around: str) -> dict[Instruction, str]:
    """Where an instruction has no line of the user's, it takes its loop's, or a neighbour's."""
    own = {at: _main_source(ops) for at, ops in groups.items()}
    found = {at: line for at, line in own.items() if _is_the_users(line)}
    if _is_the_users(around):
        return dict.fromkeys(own, around) | found
    computes = {at for at, ops in groups.items() if any(arithmetic_of(op.work) for op in ops)}
    # JAX gives some of its own operations a name and no line. They are no part of a neighbour.
    lost = {at for at in computes if not own[at] and any(x.scope for x in at.fused if x.operands)}
    for at in reversed(own):  # XLA adds copies and partial sums for the one that reads them
        for maker in _makers(at) if at in found else ():
            if maker not in lost:
                found.setdefault(maker, found[at])
    for at in own:
        lines = [found[maker] for maker in _makers(at) if maker in found]
        if lines and (own[at] or at not in computes):
            found.setdefault(at, lines[0])
    return own | found


def _is_the_users(source: str) -> bool:
    return bool(source) and not is_library(source)


def _main_source(ops: Sequence[Entry]) -> str:
    """Of a fusion, the line that computes the most."""
    weights = Usage()
    for op in reversed(ops):
        weights[op.source] += arithmetic_of(op.work)
    return max(weights, key=lambda line: (_is_the_users(line), weights[line]))


def _makers(at: Instruction) -> Iterator[Instruction]:
    for operand in at.operands:
        yield from _makers(operand) if operand.opcode in BOOKKEEPING else [operand]
