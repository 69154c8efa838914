"""How a nest of stages is laid out on a CPU, and what it is expected to take.

Independent lanes run in *groups*. A group of one vectorises each stage along its own axes; a wider
one has a lane in each vector element. Groups are dealt out in *shares*, which threads claim, and
each share has its own part of a spare result as scratch memory.
"""

import math
from dataclasses import dataclass

from llvmlite import ir as llvm

from cliffless.codegen import ir
from cliffless.codegen.cpu import abi, threads
from cliffless.codegen.cpu.estimate import Estimate, estimate_of
from cliffless.codegen.cpu.handler import ask_for_huge_pages, begin_handler
from cliffless.codegen.llvm import workspace
from cliffless.codegen.llvm.accesses import MOST_IN_A_REGISTER
from cliffless.codegen.llvm.emitter import GroupEmitter
from cliffless.codegen.llvm.tiles import Group
from cliffless.codegen.llvm.vectors import I64, POINTER, Code, Vector, power_of_two, unravel
from cliffless.perf.effort import CYCLE_SECONDS

_FEWEST_DOUBLE_GROUPS, _MOST_DOUBLED_CODE = 16, 500
_MOST_LOCAL_BYTES, _MOST_STACK_BYTES = 1024, 64 * 1024
_SECONDS_PER_SHARE, _MOST_SHARES, _MOST_WORKSPACE_BYTES = 40e-6, 64, 2**19


@dataclass(frozen=True, eq=False)
class Grouping:
    """`estimate` is for one group."""

    kernel: ir.Kernel
    group: Group
    local: frozenset[ir.Buffer]
    offsets: dict[ir.Buffer, int]
    share_bytes: int
    estimate: Estimate

    @property
    def axes(self) -> list[ir.Axis]:
        """The lane axes, with the one that groups lie along counted in groups, and last."""
        lane, lanes = self.group.lane, self.kernel.nests[0].lanes
        along = [ir.Axis(math.ceil(lane.extent / self.group.width))] if lane else []
        return [*(axis for axis in lanes if axis is not lane), *along]

    @property
    def groups(self) -> int:
        return math.prod(axis.extent for axis in self.axes)

    @property
    def seconds(self) -> float:
        """On one thread."""
        return self.groups * self.estimate.cycles * CYCLE_SECONDS

    @property
    def shares(self) -> int:
        fitting = max(self.groups // 2, _MOST_WORKSPACE_BYTES // max(self.share_bytes, 1))
        return max(
            1, min(self.groups, _MOST_SHARES, fitting, int(self.seconds / _SECONDS_PER_SHARE))
        )

    @property
    def workspace_bytes(self) -> int:
        return self.shares * self.share_bytes


def groupings(kernel: ir.Kernel, vector_bytes: int) -> list[Grouping]:
    (nest,) = kernel.nests
    groups = [Group(vector_bytes)]
    if nest.lanes:
        buffers = (b for statement in nest.body for b in workspace.buffers_in(statement))
        has_doubles = any(buffer.dtype == ir.FLOAT64 for buffer in buffers)
        full = vector_bytes // (8 if has_doubles else 4)
        lane = max(reversed(nest.lanes), key=lambda axis: min(axis.extent, full))
        groups.append(Group(vector_bytes, lane, min(full, lane.extent)))
    plans = [_grouping(kernel, group) for group in groups]
    if nest.lanes and lane.extent >= _FEWEST_DOUBLE_GROUPS * 2 * full:
        is_small = plans[-1].estimate.code_size <= _MOST_DOUBLED_CODE
        if is_small and not any(isinstance(s, ir.While) for s in ir.walk(nest.body)):
            plans[-1] = _grouping(kernel, Group(vector_bytes, lane, 2 * full))  # hides latency
    return plans


def _grouping(kernel: ir.Kernel, group: Group) -> Grouping:
    body = kernel.nests[0].body
    spans = workspace.lifetimes(body)
    sizes = {buffer: buffer.bytes * group.scale(buffer) for buffer in spans}
    local, stack = set(), 0
    for buffer in sorted(sizes, key=sizes.__getitem__):
        stack += sizes[buffer]
        if sizes[buffer] <= _MOST_LOCAL_BYTES and stack <= _MOST_STACK_BYTES:
            local.add(buffer)
    offsets, size = workspace.packed({b: n for b, n in sizes.items() if b not in local}, spans)
    estimate = estimate_of(body, group)
    versions = 1 + bool(group.lane and group.lane.extent % group.width)
    code_size = estimate.code_size * versions
    return Grouping(
        kernel, group, frozenset(local), offsets, size, estimate._replace(code_size=code_size)
    )


def handler_module(plan: Grouping) -> str:
    """Its results are the kernel's, and then the workspace if there is one."""
    kernel = plan.kernel
    code, frame, table = begin_handler(
        len(kernel.inputs), len(kernel.outputs) + bool(plan.share_bytes)
    )
    for number, output in enumerate(kernel.outputs, len(kernel.inputs)):
        ask_for_huge_pages(code, table, number, output.bytes)
    threads.share(code, frame, _emit_shares(code.builder.module, plan), table, plan.shares, 1, 1)
    code.builder.ret(POINTER(None))
    return str(code.builder.module)


def _emit_shares(module: llvm.Module, plan: Grouping) -> llvm.Function:
    """shares(buffers, first, end)."""
    code, (nest,) = Code.internal(module, "shares", POINTER, I64, I64), plan.kernel.nests
    arguments, lane, width = (
        (*plan.kernel.inputs, *plan.kernel.outputs),
        plan.group.lane,
        plan.group.width,
    )
    pointers = {buffer: abi.field(code, code.args[0], 8 * i) for i, buffer in enumerate(arguments)}
    for buffer in workspace.lifetimes(nest.body):
        if buffer in plan.local:
            scale = plan.group.scale(buffer)
            pointers[buffer] = code.local(buffer.dtype, power_of_two(buffer.size) * scale)
            if scale == 1 and buffer.size > MOST_IN_A_REGISTER:
                code.keep_in_memory(pointers[buffer])

    def run_group(number: Vector) -> None:
        axes = plan.axes
        indices = unravel(number, axes)
        starts = {axis: indices[axis] for axis in axes}

        def emit(lanes: int) -> None:
            group = Group(plan.group.vector_bytes, lane, lanes)
            GroupEmitter(code, group, pointers, plan.local, starts).run(nest.body)

        if lane is not None:
            starts[lane] = starts[axes[-1]] * width
        if lane is None or not lane.extent % width:
            emit(width)
            return
        with code.builder.if_else((starts[lane] + width <= lane.extent).value) as branches:
            for branch, lanes in zip(branches, (width, lane.extent % width), strict=True):
                with branch:
                    emit(lanes)

    def run_share(share: Vector) -> None:
        if plan.share_bytes:
            memory = abi.field(code, code.args[0], 8 * len(arguments))
            for buffer, offset in plan.offsets.items():
                pointers[buffer] = code.offset(memory, share * plan.share_bytes + offset)
        first, end = ((share + i) * plan.groups // plan.shares for i in (0, 1))
        if plan.groups == 1:
            run_group(code.constant(0))
        else:
            code.loop(first, end, run_group)

    if plan.shares == 1:
        run_share(code.constant(0))
    else:
        code.loop(code.index(code.args[1]), code.index(code.args[2]), run_share)
    code.builder.ret_void()
    return code.function
