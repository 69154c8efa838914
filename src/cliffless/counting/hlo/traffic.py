"""The bytes that an instruction reads and writes. What stays inside a fusion is not counted."""

from collections import defaultdict

from cliffless.counting.hlo.arithmetic import BOOKKEEPING
from cliffless.counting.hlo.module import Computation, Instruction

_SLICES = {"slice", "dynamic-slice", "gather"}
_UPDATES = {"dynamic-update-slice", "scatter"}
_RENAMES = {"bitcast", "reshape"}


def bytes_accessed(op: Instruction) -> int:
    return 0 if op.opcode in BOOKKEEPING else sum(_reads(op).values()) + _written(op)


def by_operand(op: Instruction) -> dict[str, float]:
    """The same bytes, and the share of each operand that is read, under XLA's names for them."""
    figures: dict[str, float] = {"bytes accessedout{}": _written(op)}
    for position, count in _reads(op).items():
        figures[f"bytes accessed{position}{{}}"] = count
        figures[f"utilization{position}{{}}"] = count / max(op.operands[position].nbytes, 1)
    return figures


def updated_operands(op: Instruction) -> dict[int, int]:
    """For each result that is an operand updated in place, that operand's position."""
    if op.opcode in _UPDATES:
        return {position: position for position in range(len(op.results))}
    if op.opcode != "fusion":
        return op.aliases if op.opcode == "custom-call" else {}
    targets = (
        (position, _unrenamed(output.operands[0]))
        for position, output in enumerate(_outputs(op.called[0]))
        if output.opcode in _UPDATES
    )
    return {at: target.parameter_number for at, target in targets if target.opcode == "parameter"}


def _reads(op: Instruction) -> dict[int, int]:
    """By operand."""
    if op.opcode == "fusion":
        return _fusion_reads(op.called[0])
    return {position: _read(op, position) for position in range(len(op.operands))}


def _read(op: Instruction, position: int) -> int:
    if position == 0 and op.opcode in _SLICES:
        return op.nbytes
    if position == 0 and op.opcode in _UPDATES:
        return op.operands[-1].nbytes if op.opcode == "scatter" else 0
    return op.operands[position].nbytes


def _written(op: Instruction) -> int:
    if op.opcode == "fusion":
        return sum(map(_written, _outputs(op.called[0])))
    if op.opcode in _UPDATES:
        return op.operands[-1 if op.opcode == "scatter" else 1].nbytes
    if op.opcode.endswith("-start") and len(op.results) > 1:  # the tuple repeats the operand
        return op.results[1].nbytes
    return op.nbytes


def _fusion_reads(fused: Computation) -> dict[int, int]:
    """By parameter. One that is only sliced is read in part, and none is read twice."""
    reads: dict[Instruction, int] = defaultdict(int)
    for op in fused.instructions:
        if op.opcode in _RENAMES and op is not fused.root:
            continue
        inner = _fusion_reads(op.called[0]) if op.opcode == "fusion" else None
        for position, operand in enumerate(op.operands):
            if (source := _unrenamed(operand)).opcode == "parameter":
                reads[source] += _read(op, position) if inner is None else inner.get(position, 0)
    return {op.parameter_number: min(count, op.nbytes) for op, count in reads.items()}


def _outputs(fused: Computation) -> list[Instruction]:
    return [*map(_unrenamed, fused.root.operands if fused.root.opcode == "tuple" else [fused.root])]


def _unrenamed(op: Instruction) -> Instruction:
    while op.opcode in _RENAMES:
        op = op.operands[0]
    return op
