"""A kernel for one row, run on any number of rows. Its code holds no length, so calls share it.

The first operand is a table of int32: the units of work, the number of runs, and then each *run*.
A run is a count of rows, and a `Walk` for each of the kernel's buffers.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir as llvm

from cliffless.codegen.cpu.emitter import Thread
from cliffless.codegen.cpu.handler import Routine, pointer_at
from cliffless.codegen.cpu.schedule import Schedule
from cliffless.codegen.ir import INT32, INT64
from cliffless.codegen.llvm.vectors import Vector

_HEADER = 2


class Walk(NamedTuple):
    """Which array of the call a buffer is in, and where. The distances are in rows."""

    array: int
    first: int
    step: int


def table_of(units: int, runs: Sequence[tuple[int, Sequence[Walk]]]) -> np.ndarray:
    rows = ([count, *itertools.chain(*walks)] for count, walks in runs)
    return np.array([units, len(runs), *itertools.chain(*rows)], np.int32)


def ragged_routine(row: Schedule, operands: int) -> Routine:
    """Its last result is a workspace for each unit, if the kernel needs one."""
    results = [0] * (len(row.kernel.outputs) + bool(row.workspace[1]))
    return Routine(operands, results, lambda module: _Rows(module, row, operands).emit(), None)


class _Rows(Thread):
    def __init__(self, module: llvm.Module, row: Schedule, operands: int) -> None:
        super().__init__(module, row)
        self._workspace_at = operands + len(row.kernel.outputs)
        self._buffers = (*row.kernel.inputs, *row.kernel.outputs)

    def emit(self) -> llvm.Function:
        self.code.loop(self._first, self._end, self._run_unit)
        self.code.builder.ret_void()
        return self.code.function

    def _entry(self, position: Vector | int) -> Vector:
        table = pointer_at(self.code, self.code.args[0], 0)
        return self.code.load(self.code.offset(table, position, 4), INT32).resized(INT64)

    def _run_unit(self, unit: Vector) -> None:
        self.use_workspace(unit, self._workspace_at)
        width = 1 + len(Walk._fields) * len(self._buffers)
        self.code.loop(0, self._entry(1), lambda i: self._run_part(unit, i * width + _HEADER))

    def _run_part(self, unit: Vector, run: Vector) -> None:
        """Each unit takes an equal part of a run's rows."""
        code, count, fields = self.code, self._entry(run), len(Walk._fields)
        low, high = ((unit + i) * count // self._entry(0) for i in (0, 1))
        starts, strides = [], []
        for number, buffer in enumerate(self._buffers):
            array, first, step = (
                self._entry(run + (1 + number * fields + i)) for i in range(fields)
            )
            starts.append(code.offset(pointer_at(code, code.args[0], array), first * buffer.bytes))
            strides.append(step * buffer.bytes)

        def run_row(row: Vector) -> None:
            for buffer, start, stride in zip(self._buffers, starts, strides, strict=True):
                self.pointers[buffer] = code.offset(start, row * stride)
            self.run_group(code.constant(0))

        code.each(low, high, run_row)
