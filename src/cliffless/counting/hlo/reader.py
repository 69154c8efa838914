"""Reading an HLO module into the counters' tree."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from cliffless.compat.modules import attribute_dictionary
from cliffless.counting import library
from cliffless.counting.call import Call
from cliffless.counting.hlo import trips
from cliffless.counting.hlo.arithmetic import BOOKKEEPING, arithmetic
from cliffless.counting.hlo.module import Computation, Instruction, Module
from cliffless.counting.hlo.traffic import by_operand, bytes_accessed
from cliffless.counting.iterations import trips_of
from cliffless.counting.marks import KERNEL, Mark
from cliffless.counting.tree import RECOMPUTATION, ROUNDS, Body, Entry
from cliffless.jaxpr.work import Work

_RUN_BODIES = {"while", "conditional", "call", "async-start"}
_MANUAL_BODY = "xla.sdy.manual_computation_body"  # a `shard_map`, before partitioning


def read_tree(
    module: Module, *, textbook: bool = False, shards: int = 1, detailed: bool = False
) -> Body:
    """`textbook` selects the conventions of `model_flops`, and `detailed` adds bytes by operand.

    `shards` is the number of devices that a module is still to be partitioned over.
    """
    return _Reader(module, textbook, shards, detailed).whole(module.entry)


def operation_name(op: Instruction) -> str:
    """A fusion goes by the operation in it that does the most, and a kernel by its mark."""
    if op.mark and (name := Mark.parse(op.mark).name).startswith(KERNEL):
        return name
    if op.opcode == "fusion":
        return _heaviest(_Reader(None, False, 1).fused(op, _OUTSIDE), op).name
    return op.target or op.opcode


_OUTSIDE = Entry("")


class _Reader:
    def __init__(
        self, module: Module | None, textbook: bool, shards: int, detailed: bool = False
    ) -> None:
        self._textbook, self._shards, self._detailed = textbook, shards, detailed
        # Until the compiler inlines a function, the scopes in it are relative to its caller's.
        self._relative_scopes = module is not None and not module.is_scheduled
        self._functions: dict[tuple[object, ...], Body] = {}
        self._unread: list[tuple[Body, Sequence[Computation], trips.Frame | None, Entry]] = []

    def whole(self, entry: Computation) -> Body:
        """Without recursion, since calls may be nested deeper than Python's stack."""
        root = self._body([entry], None, _OUTSIDE)
        while self._unread:
            body, computations, frame, caller = self._unread.pop()
            for instruction in (each for part in computations for each in part.instructions):
                if instruction.opcode not in BOOKKEEPING:
                    for op in self._ops(instruction, frame, caller):
                        op.instruction = instruction
                        body.ops.append(op)
            if self._textbook:
                body.ops = [op for op in body.ops if RECOMPUTATION not in op.scope]
        return root

    def _body(self, parts: Sequence[Computation], frame: trips.Frame | None, caller: Entry) -> Body:
        """It is filled in later."""
        self._unread.append((body := Body(), parts, frame, caller))
        return body

    def fused(self, fusion: Instruction, caller: Entry) -> list[Entry]:
        ops, outer = [], self._bare(fusion, caller)
        for instruction in fusion.called[0].instructions:
            if instruction.opcode == "fusion":
                ops += self.fused(instruction, outer)
            elif instruction.opcode not in BOOKKEEPING:
                ops.append(self._leaf(instruction, outer))
        return ops

    def _ops(
        self, instruction: Instruction, frame: trips.Frame | None, caller: Entry
    ) -> list[Entry]:
        if instruction.opcode in _RUN_BODIES or _is_offloaded(instruction):
            return [self._control_flow(instruction, frame, caller)]
        ops = self._work(instruction, caller)
        if self._detailed and instruction.target not in library.FREE:
            ops[-1].details = by_operand(instruction)
        return ops

    def _work(self, instruction: Instruction, caller: Entry) -> list[Entry]:
        if instruction.opcode == "fusion":
            ops = self.fused(instruction, caller)
            heaviest = _heaviest(ops, instruction)
            moved = Work(bytes_accessed=bytes_accessed(instruction))
            return [*ops, Entry(heaviest.name, moved, heaviest.scope, heaviest.source)]
        op = self._leaf(instruction, caller)
        if op.work is None and op.mark and op.mark.bytes_accessed is not None:
            return [op]
        if op.work is None:  # a call has to read its operands and write its results, at the least
            moved = Work(bytes_accessed=bytes_accessed(instruction))
            return [op, Entry(operation_name(instruction), moved, op.scope, op.source)]
        if not op.is_call:
            op.work += Work(bytes_accessed=bytes_accessed(instruction))
        return [op]

    def _control_flow(self, at: Instruction, frame: trips.Frame | None, caller: Entry) -> Entry:
        op = self._bare(at, caller)
        op.mark = None  # it is also on the operation inside that it was meant for
        around = replace(op, scope=caller.scope) if self._relative_scopes else op
        if at.opcode == "while":
            loop = trips.While(at, frame)
            is_loop = not at.scope.removesuffix("/while").rstrip(")").endswith(ROUNDS)
            op.name, op.is_loop, op.trips = at.name, is_loop, trips_of(loop) if is_loop else 1
            op.bodies = (self._body(at.called, loop, around),)
        elif at.opcode == "conditional":
            op.bodies = tuple(
                self._body([branch], trips.Frame([argument], frame), around)
                for branch, argument in zip(at.called, at.operands[1:], strict=True)
            )
        else:
            function, inner = at.called[0], trips.Frame(at.operands, frame)
            if self._relative_scopes:
                op.scope = "/".join(filter(None, (caller.scope, at.scope)))
            bounds = function.holds_a_loop and trips.what_loops_see(inner)
            key = function, op.scope, op.source, bounds
            if key not in self._functions:
                self._functions[key] = self._body([function], inner, op)
            op.bodies = (self._functions[key],)
            op.trips = self._shards if function.name.startswith(_MANUAL_BODY) else 1
        return op

    def _leaf(self, instruction: Instruction, caller: Entry) -> Entry:
        op = self._bare(instruction, caller)
        if instruction.opcode == "custom-call":
            op.name, op.is_call = instruction.target, True
            op.work = library.work_of(_call(instruction, self._textbook))
        else:
            op.work = arithmetic(instruction, textbook=self._textbook)
        return op

    def _bare(self, instruction: Instruction, caller: Entry) -> Entry:
        """Without its work. What the compiler added belongs to whatever it is inside."""
        scope = instruction.scope.rpartition("/")[0]
        if self._relative_scopes:
            scope = "/".join(filter(None, (caller.scope, scope)))
        return Entry(
            instruction.opcode,
            scope=scope or caller.scope,
            source=instruction.source or caller.source,
            elements=instruction.shape.size,
            mark=Mark.parse(instruction.mark) if instruction.mark else None,
        )


def _is_offloaded(op: Instruction) -> bool:
    """A TPU hands ordinary operations to its SparseCores inside a custom call."""
    return bool(op.target and op.called) and '"sparse_core_config"' in op.backend_config


def _call(op: Instruction, textbook: bool) -> Call:
    operands = tuple(array for operand in op.operands for array in operand.results)
    config = _parse_config(op.backend_config)
    return Call(op.target, operands, op.results, config, textbook, op)


def _heaviest(ops: list[Entry], fusion: Instruction) -> Entry:
    def weight(op: Entry) -> float:
        return op.work.flops + op.work.transcendentals if op.work else 0

    return max(reversed(ops), key=weight, default=Entry(fusion.opcode))


def _parse_config(text: str) -> Mapping[str, Any]:
    """Empty if it is opaque bytes."""
    if re.match(r'\s*\{\s*["}]', text):
        try:
            return json.loads(text)
        except ValueError:
            pass
    return attribute_dictionary(text) if text.lstrip().startswith("{") else {}
