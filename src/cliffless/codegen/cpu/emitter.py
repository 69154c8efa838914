"""A scheduled kernel as the function that a thread runs on its part of the lanes."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
from llvmlite import ir as llvm

from cliffless.codegen import ir
from cliffless.codegen.algorithms.quicksort import Quicksort
from cliffless.codegen.cpu.calling import emit_call
from cliffless.codegen.cpu.handler import Routine, pointer_at, return_if_failed
from cliffless.codegen.cpu.loader import TARGET
from cliffless.codegen.cpu.schedule import Schedule
from cliffless.codegen.llvm.accesses import MOST_IN_A_REGISTER, Access
from cliffless.codegen.llvm.emitter import GroupEmitter
from cliffless.codegen.llvm.tiles import plain_copy
from cliffless.codegen.llvm.vectors import (
    I64,
    POINTER,
    Code,
    Vector,
    power_of_two,
    unravel,
)
from cliffless.decompositions.routines import SORT

_CACHE_LINE_BYTES, _PREFETCH_DISTANCE_BYTES, _SMALLEST_PREFETCHED_BYTES = 64, 512, 4 * 2**20
_ROW_PREFETCH_DISTANCE_BYTES = 4096


def routine_of(plan: Schedule) -> Routine:
    """The routine for a schedule. Its last result is the workspace, if there is one."""
    kernel = plan.kernel
    sizes = [b.bytes * (b.parts == 1) for b in kernel.outputs for _ in range(b.parts)]
    units = plan.shares, 1, 1
    if plan.strip is not None:
        units = plan.groups, plan.groups // plan.shares, plan.groups_per_strip
    operands, results = sum(b.parts for b in kernel.inputs), sizes + [0] * bool(plan.workspace[1])
    callees = {name: call.attributes for call, name in _callees(kernel).items()}
    return Routine(operands, results, lambda module: Thread(module, plan).emit(), *units, callees)


def _callees(kernel: ir.Kernel) -> dict[ir.Call, str]:
    """A name for each call of another kernel, which the loader links to it directly."""
    calls = (call for call in ir.calls_in(kernel.body) if call.target == TARGET)
    return {call: f"kernel_{number}" for number, call in enumerate(calls)}


class _Group(GroupEmitter):
    """One group of lanes, with scratch buffers of its own on the stack."""

    def __init__(
        self, thread: "Thread", number: Vector, starts: dict[ir.Axis, Vector], lanes: int
    ) -> None:
        code, plan = thread.code, thread.plan
        group, pointers = replace(plan.group, width=lanes), dict(thread.pointers)
        for buffer in filter(plan.local.__contains__, plan.lifetimes):
            scale = group.scale(buffer)
            pointers[buffer] = code.local(buffer.dtype, power_of_two(buffer.size) * scale)
            if scale == 1 and buffer.size > MOST_IN_A_REGISTER:
                code.keep_in_memory(pointers[buffer])
        super().__init__(code, group, pointers, plan.local, starts)
        self.number, self._thread, self.prefetches = number, thread, False

    def start_of(self, buffer: ir.Buffer, part: Callable[[], Vector]) -> llvm.Value:
        if buffer.parts == 1:
            return self.pointers[buffer]
        return pointer_at(self.code, self.code.args[0], part() + self._thread.firsts[buffer])

    def stage(self, stage: ir.Stage) -> None:
        if (copy := plain_copy(stage, self.group)) is None:
            super().stage(stage)
            return
        self.starts |= dict.fromkeys(stage.axes, 0)
        source, target = (
            self._at(
                self.start_of(each.buffer, partial(self._value_of, each.part)),
                each.buffer,
                each.address,
            )
            for each in copy
        )
        count = math.prod(axis.extent for axis in stage.axes)
        self.code.move(target, source, self.code.constant(count * copy[0].buffer.dtype.itemsize))

    def _value_of(self, index: ir.Affine) -> Vector:
        terms = (self.starts[cast(ir.Axis, axis)] * factor for axis, factor in index.terms)
        return functools.reduce(Vector.__add__, terms, self.code.constant(index.offset))

    def _at(self, start: llvm.Value, buffer: ir.Buffer, address: ir.Affine) -> llvm.Value:
        return self.code.offset(start, self._value_of(address), buffer.dtype.itemsize)

    def call(self, call: ir.Call) -> None:
        def data_of(array: ir.Array) -> llvm.Value:
            assert array.buffer is not None
            return self._at(self.pointers[array.buffer], array.buffer, array.address)

        if call.target == SORT:
            (row,) = call.results
            self.code.builder.call(self._thread.sort_for(row), [data_of(row), I64(*row.shape)])
        else:
            if name := self._thread.callees.get(call):
                call = replace(call, target=name, attributes={})
            emit_call(self.code, self.code.args[0], call, data_of)

    def approach(self, statement: ir.Load | ir.Store, access: Access) -> None:
        """Fetches for the next groups of a strip, or further along a long row of a map.

        The hardware is slow to pick up a strip's short runs, and masked loads.
        """
        buffer, lane = statement.buffer, self.group.lane
        if buffer.bytes * buffer.parts < _SMALLEST_PREFETCHED_BYTES:
            return
        if self.prefetches and lane and statement.address.factor(lane) == 1:
            self._prefetch(statement, access, _PREFETCH_DISTANCE_BYTES, self.group.width)
        elif self._thread.plan.kernel.is_repeatable and lane is None and access.is_a_run:
            self._prefetch(statement, access, _ROW_PREFETCH_DISTANCE_BYTES, len(access.offsets))

    def _prefetch(
        self, statement: ir.Load | ir.Store, access: Access, ahead: int, count: int
    ) -> None:
        size = statement.buffer.dtype.itemsize
        for line in range(0, count * size, _CACHE_LINE_BYTES):
            place = self.code.offset(access.pointer, int(access.offsets[0]) * size + ahead + line)
            self.code.prefetch(place, isinstance(statement, ir.Store))


class Thread:
    """Writes run(table, first, end), which takes shares, or with strips takes groups."""

    def __init__(self, module: llvm.Module, plan: Schedule) -> None:
        code = self.code = Code.internal(module, "run", POINTER, I64, I64)
        self.plan, self._first, self._end = plan, *map(code.index, code.args[1:])
        self.firsts = ir.first_parts((*plan.kernel.inputs, *plan.kernel.outputs))
        self._sorts: dict[np.dtype | None, llvm.Function] = {}
        self.callees = _callees(plan.kernel)
        # Loaded up front: LLVM cannot tell that the kernel's stores leave the table alone.
        self.pointers = {b: pointer_at(code, code.args[0], at) for b, at in self.firsts.items()}

    def sort_for(self, row: ir.Array) -> llvm.Function:
        """All rows of one type share a sort, which is made for the longest."""
        if row.dtype not in self._sorts:
            calls = (call for call in ir.calls_in(self.plan.kernel.body) if call.target == SORT)
            length = max(x.shape[0] for call in calls for x in call.results if x.dtype == row.dtype)
            module, size = self.code.builder.module, self.plan.group.vector_bytes
            self._sorts[row.dtype] = Quicksort(
                module, cast(np.dtype, row.dtype), 1, length, size
            ).sort
        return self._sorts[row.dtype]

    def emit(self) -> llvm.Function:
        if self.plan.strip is not None:
            self._run_strips(self.plan.strip)
        elif self.plan.shares == 1:
            self._run_share(self.code.constant(0))
        else:
            self.code.loop(self._first, self._end, self._run_share)
        self.code.builder.ret_void()
        return self.code.function

    def _run_share(self, share: Vector) -> None:
        code, plan = self.code, self.plan
        if ir.calls_in(plan.kernel.body):
            return_if_failed(code, code.args[0])
        self.use_workspace(share, sum(buffer.parts for buffer in self.firsts))
        if plan.groups == 1:
            self.run_group(code.constant(0))
        else:
            first, end = ((share + i) * plan.groups // plan.shares for i in (0, 1))
            code.loop(first, end, self.run_group)

    def use_workspace(self, share: Vector, position: int) -> None:
        """Puts scratch buffers in this share's part of the array at that position of the table."""
        code, (offsets, size) = self.code, self.plan.workspace
        if size:
            memory = pointer_at(code, code.args[0], position)
            self.pointers |= {b: code.offset(memory, share * size + i) for b, i in offsets.items()}

    def run_group(self, number: Vector) -> None:
        self._visit(lambda group: group.run(self.plan.kernel.body), number)

    def _visit(self, run: Callable[[_Group], None], number: Vector) -> None:
        """The last group along the lane axis may be narrower, and then has code of its own."""
        axes, lane, width = self.plan.axes, self.plan.group.lane, self.plan.group.width
        starts = unravel(number, axes)
        if lane is not None:
            starts[lane] = starts[axes[-1]] * width
        if lane is not None and lane.extent % width and not self.plan.remainder:
            starts[lane] = starts[lane].at_most(lane.extent - width)
        if lane is None or not self.plan.remainder:
            run(_Group(self, number, starts, width))
            return
        with self.code.builder.if_else((starts[lane] + width <= lane.extent).value) as branches:
            for branch, lanes in zip(branches, (width, self.plan.remainder), strict=True):
                with branch:
                    run(_Group(self, number, starts, lanes))

    def _run_strips(self, steps: int) -> None:
        code, (offsets, size) = self.code, self.plan.state
        before, loop, after = self.plan.kernel.around_loop()
        waiting = code.stack(self.plan.groups_per_strip * size)

        def move(group: _Group, statements: Iterable[ir.Statement], kind: type) -> None:
            """Restores the state that the statements load, or saves what they store."""
            accesses = (s for s in ir.walk(statements) if isinstance(s, ir.Load | ir.Store))
            for buffer in dict.fromkeys(s.buffer for s in accesses if type(s) is kind):
                if buffer in offsets:
                    slot = code.offset(
                        waiting, (group.number - self._first) * size + offsets[buffer]
                    )
                    source, target = (slot, group.pointers[buffer])[:: 1 if kind is ir.Load else -1]
                    scale = group.group.scale(buffer)
                    for at in range(0, buffer.size * scale, scale):
                        there, here = (
                            code.offset(p, at, buffer.dtype.itemsize) for p in (source, target)
                        )
                        code.store(code.load(there, buffer.dtype, scale), here)

        def for_each_group(
            statements: tuple[ir.Statement, ...], run: Callable[[_Group], None]
        ) -> None:
            def resume(group: _Group) -> None:
                if statements is not before:
                    move(group, statements, ir.Load)
                run(group)
                if statements is not after:
                    move(group, statements, ir.Store)

            if statements:
                code.loop(self._first, self._end, partial(self._visit, resume))

        def run_strip(start: Vector) -> None:
            def advance(group: _Group) -> None:
                def step(counter: Vector) -> None:
                    group.starts[loop.counter], group.prefetches = counter, True
                    group.run(loop.body)

                code.loop(start, (start + steps).at_most(loop.counter.extent), step)

            for_each_group(loop.body, advance)

        for_each_group(before, lambda group: group.run(before))
        code.loop(0, loop.counter.extent, run_strip, step=steps)
        for_each_group(after, lambda group: group.run(after))
