"""A routine that takes each row through phases. Threads share the rows, or else each phase."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llvmlite import ir as llvm

from cliffless.codegen.cpu import abi, threads
from cliffless.codegen.cpu.handler import Routine, fail, frame_of, pointer_at
from cliffless.codegen.llvm.vectors import I64, POINTER, VOID, Code, Vector

_ENTRIES_PER_THREAD, _ROWS_PER_CORE, _MOST_STACK_BYTES = 2**15, 2, 2**15


@dataclass(frozen=True)
class Rows:
    """`count` rows of `length` entries, which threads take at a cost of about `weight` each."""

    count: int
    length: int
    cores: int
    weight: float = 1

    @property
    def shares_phases(self) -> bool:
        is_long = self.length * self.weight >= 2 * _ENTRIES_PER_THREAD
        is_even = self.count >= _ROWS_PER_CORE * self.cores or self.count % self.cores == 0
        return is_long and not is_even


class Job(NamedTuple):
    """What a phase is given. `step` is a number that the row's own function sets."""

    code: Code
    table: llvm.Value
    scratch: llvm.Value
    row: Vector
    step: Vector

    def data(self, number: int) -> llvm.Value:
        """An operand, or after those a result."""
        return pointer_at(self.code, self.table, number)


def phase(
    module: llvm.Module, name: str, body: Callable[[Job, Vector, Vector], object]
) -> llvm.Function:
    """A function that runs `body(job, first, end)` on a range of units that is not empty."""
    code = Code.internal(module, name, POINTER, I64, I64)
    pointers = [abi.field(code, code.args[0], 8 * i) for i in (0, 1)]
    numbers = [code.index(abi.field(code, code.args[0], 8 * i, I64)) for i in (2, 3)]
    body(Job(code, *pointers, *numbers), *map(code.index, code.args[1:]))
    code.builder.ret_void()
    return code.function


def run_phase(job: Job, rows: Rows, function: llvm.Function, units: int) -> None:
    """Runs it on all its units, and waits."""
    code = job.code
    given = abi.struct(code, [job.table, job.scratch, job.row.value, job.step.value])
    if rows.shares_phases:
        most = math.ceil(units / (4 * rows.cores))
        threads.share(code, frame_of(code, job.table), function, given, units, 1, most)
    else:
        code.builder.call(function, [given, I64(0), I64(units)])


def routine_by_rows(
    rows: Rows,
    operands: int,
    results: Sequence[int],
    scratch_bytes: int,
    run_row: Callable[[Job], None],
) -> Routine:
    """`run_row` writes the code for one row. Each thread that takes rows has its own scratch."""

    def emit(module: llvm.Module) -> llvm.Function:
        code = Code.internal(module, "rows", POINTER, I64, I64)
        table, is_large = code.args[0], scratch_bytes > _MOST_STACK_BYTES
        scratch = (
            code.call("malloc", POINTER, I64(scratch_bytes))
            if is_large
            else code.stack(scratch_bytes)
        )
        with code.when(code.is_null(scratch), likely=False):
            fail(
                code, table, f"there is not enough memory for {scratch_bytes:,} bytes of workspace"
            )
            code.builder.ret_void()
        first, end = map(code.index, code.args[1:])
        code.loop(first, end, lambda row: run_row(Job(code, table, scratch, row, code.constant(0))))
        if is_large:
            code.call("free", VOID, scratch)
        code.builder.ret_void()
        return code.function

    if rows.shares_phases:
        return Routine(operands, results, emit, rows.count, rows.count, rows.count)
    least = math.ceil(_ENTRIES_PER_THREAD / (rows.length * rows.weight))
    most = max(least, math.ceil(rows.count / (4 * rows.cores)))
    return Routine(operands, results, emit, rows.count, least, most)
