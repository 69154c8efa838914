"""Which arrays are alive when a module needs the most memory.

This estimates what XLA's buffer assignment decides: it knows which results share an operand's
memory, but not alignment, padding or fragmentation.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from cliffless.counting.hlo.arithmetic import BOOKKEEPING
from cliffless.counting.hlo.module import Computation, Instruction, Module
from cliffless.counting.hlo.traffic import updated_operands
from cliffless.counting.tree import inside_out
from cliffless.jaxpr.ops import ELEMENTWISE

_PASS_ON = {"tuple", "bitcast", "opt-barrier", "add-dependency", "domain", "while"}
_RUNS_A_BODY = {"while", "conditional", "call", "async-start"}


@dataclass(eq=False, slots=True)
class Buffer:
    """It is in use from step `first` to step `last`."""

    maker: Instruction
    nbytes: int
    first: int
    last: int


@dataclass(eq=False)
class _Peak:
    """A body's own buffers when it needs the most, and the peak of the body that it then runs."""

    buffers: list[Buffer]
    inner: "_Peak | None"
    nbytes: int


def alive_at_peak(module: Module) -> list[Buffer]:
    peaks: dict[Computation, _Peak] = {}
    for body in [*inside_out(module.entry, _bodies_run_by)][:-1]:
        # A body's arguments and results are in its caller's memory.
        buffers, results = _buffers(body)
        own = [b for b in buffers if b.maker.opcode != "parameter" and b not in results]
        peaks[body] = _peak(body, own, peaks)

    buffers, results = _buffers(module.entry)
    outputs, end = list(results), len(module.entry.instructions)
    donated = {outputs[position] for position in module.donated if position < len(outputs)}
    for buffer in buffers:
        if buffer.maker.opcode == "parameter" or buffer in results:
            buffer.first, buffer.last = 0, end
    own = [b for b in buffers if b not in donated or b.maker.opcode == "parameter"]
    chain = inside_out(_peak(module.entry, own, peaks), lambda peak: filter(None, [peak.inner]))
    return [buffer for peak in reversed([*chain]) for buffer in peak.buffers]


def _bodies_run_by(body: Computation) -> list[Computation]:
    return [inner for op in body.instructions if op.opcode in _RUNS_A_BODY for inner in op.called]


def _peak(body: Computation, buffers: list[Buffer], peaks: Mapping[Computation, _Peak]) -> _Peak:
    changes = [0] * (len(body.instructions) + 2)
    for buffer in buffers:
        changes[buffer.first] += buffer.nbytes
        changes[buffer.last + 1] -= buffer.nbytes
    inner = {
        step: max((peaks[called] for called in op.called), key=lambda peak: peak.nbytes)
        for step, op in enumerate(body.instructions)
        if op.opcode in _RUNS_A_BODY
    }
    levels = list(itertools.accumulate(changes))
    for step, peak in inner.items():
        levels[step] += peak.nbytes
    step = levels.index(max(levels))
    return _Peak([b for b in buffers if b.first <= step <= b.last], inner.get(step), levels[step])


def _buffers(body: Computation) -> tuple[list[Buffer], dict[Buffer, None]]:
    """All of them, and in order those that hold the body's results."""
    buffers: list[Buffer] = []
    held: dict[Instruction, list[Buffer]] = {}
    for step, op in enumerate(body.instructions):
        if op.opcode == "get-tuple-element":
            held[op] = held[op.operands[0]][op.picked]
            continue
        read = [buffer for operand in op.operands for buffer in held[operand]]
        for buffer in read:
            buffer.last = step
        if op.opcode in _PASS_ON and len(read) >= len(op.results):
            held[op] = read[: len(op.results)]
            continue
        if op.opcode in BOOKKEEPING and op.opcode.endswith("-done"):
            new = [buffer for buffer in read if buffer.maker is op.operands[0]]
            held[op] = (new + read)[: len(op.results)]
            continue
        in_place, held[op] = updated_operands(op), []
        if op.opcode.endswith("-start") and len(op.results) > len(read):
            in_place = {int(op.opcode == "copy-start") + i: i for i in range(len(op.operands))}
        for position, result in enumerate(op.results):
            if position in in_place and held[op.operands[in_place[position]]]:
                held[op].append(held[op.operands[in_place[position]]][0])
            else:
                buffers.append(Buffer(op, result.nbytes, step, step))
                held[op].append(buffers[-1])
    _overwrite_dying_operands(body, held)
    return buffers, dict.fromkeys(held[body.root])


def _overwrite_dying_operands(body: Computation, held: dict[Instruction, list[Buffer]]) -> None:
    for step, op in enumerate(body.instructions):
        inner = op.called[0].root if op.opcode == "fusion" else op
        if inner.opcode in ELEMENTWISE:
            dying = (b for x in op.operands for b in held[x] if b.first < b.last == step)
            if same := next((b for b in dying if b.nbytes == op.nbytes), None):
                same.last -= 1
