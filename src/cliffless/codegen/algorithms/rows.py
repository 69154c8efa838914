"""Copying between separate arrays and the rows of one.

XLA compiles code for each operand of a `stack`, and for each result of an `unstack`.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir as llvm

from cliffless.codegen.cpu.handler import Routine, pointer_at
from cliffless.codegen.ir import INT32, INT64
from cliffless.codegen.llvm.vectors import I64, POINTER, Code, Vector


def stacking(count: int, sizes: Sequence[int]) -> Routine:
    """From `count` arrays for each size in bytes, to one stack for each."""
    rows = count * len(sizes)

    def copy(code: Code, table: llvm.Value, row: Vector) -> None:
        for column, size in enumerate(sizes):
            place = code.offset(pointer_at(code, table, rows + column), row, size)
            code.move(place, pointer_at(code, table, row + column * count), code.constant(size))

    return _routine(rows, len(sizes), count, copy)


def unstacking(count: int, sizes: Sequence[int]) -> Routine:
    def copy(code: Code, table: llvm.Value, row: Vector) -> None:
        for column, size in enumerate(sizes):
            own = pointer_at(code, table, row + (len(sizes) + column * count))
            code.move(
                own, code.offset(pointer_at(code, table, column), row, size), code.constant(size)
            )

    return _routine(len(sizes), count * len(sizes), count, copy)


def picking(count: int, sizes: Sequence[int]) -> Routine:
    """From an index and `count` arrays for each size, to the one at that index for each."""
    operands = 1 + count * len(sizes)

    def copy(code: Code, table: llvm.Value, _: Vector) -> None:
        for column, size in enumerate(sizes):
            picked = pointer_at(code, table, _index(code, table) + (1 + column * count))
            code.move(pointer_at(code, table, operands + column), picked, code.constant(size))

    return _routine(operands, len(sizes), 1, copy)


def putting(count: int, sizes: Sequence[int]) -> Routine:
    """From an index and an array for each size, into one of `count` more, which are in place."""
    operands = 1 + len(sizes) + count * len(sizes)

    def copy(code: Code, table: llvm.Value, _: Vector) -> None:
        for column, size in enumerate(sizes):
            place = pointer_at(code, table, _index(code, table) + (operands + column * count))
            code.move(place, pointer_at(code, table, 1 + column), code.constant(size))

    return _routine(operands, count * len(sizes), 1, copy)


def allocating() -> Routine:
    """It leaves any number of results as it finds them."""
    return _routine(0, 0, 1, lambda *_: None)


def _index(code: Code, table: llvm.Value) -> Vector:
    return code.load(pointer_at(code, table, 0), INT32).resized(INT64)


def _routine(
    operands: int, results: int, units: int, each: Callable[[Code, llvm.Value, Vector], None]
) -> Routine:
    def emit(module: llvm.Module) -> llvm.Function:
        code = Code.internal(module, "run", POINTER, I64, I64)
        table, first, end = code.args
        code.loop(code.index(first), code.index(end), lambda unit: each(code, table, unit))
        code.builder.ret_void()
        return code.function

    return Routine(operands, [0] * results, emit, units, units, units)
