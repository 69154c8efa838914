"""A kernel that applies the same scatter to every row, one row at a time.

Within a row the updates keep their order, so repeated indices give stock's bits.
Its operands are the rows (or one value to fill them with), the offsets, and the updates.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from llvmlite import ir as llvm

from cliffless.codegen.cpu.handler import Routine, pointer_at
from cliffless.codegen.ir import INT32, INT64
from cliffless.codegen.llvm import scalar
from cliffless.codegen.llvm.vectors import I64, POINTER, Code, Vector

_ELEMENTS_PER_THREAD = 2**16
_VECTOR_BYTES = 32


@dataclass(frozen=True)
class RowScatter:
    """Each row has `slots` runs of `run` elements, and gets `updates` of them.

    Attributes:
        op: A key of `scalar.EMITTERS`, or None to overwrite.
        fills: The first operand is one value. Otherwise it is the result's own memory.
    """

    dtype: np.dtype
    rows: int
    slots: int
    updates: int
    run: int
    op: str | None
    fills: bool


def routine(scatter: RowScatter) -> Routine:
    """The kernel for a scatter. An offset counts slots, and one out of range drops its update."""
    work = (scatter.updates + scatter.slots * scatter.fills) * scatter.run
    fresh = scatter.rows * scatter.slots * scatter.run * scatter.dtype.itemsize * scatter.fills
    emit, least = partial(_emit_rows, scatter=scatter), math.ceil(_ELEMENTS_PER_THREAD / work)
    # Long chunks, so that threads seldom wait for each other's page to be cleared.
    return Routine(3, [fresh], emit, scatter.rows, least, 64 * least)


def _emit_rows(module: llvm.Module, scatter: RowScatter) -> llvm.Function:
    code, dtype, run = Code.internal(module, "rows", POINTER, I64, I64), scatter.dtype, scatter.run
    value, offsets, updates, result = (pointer_at(code, code.args[0], i) for i in range(4))
    lanes = _VECTOR_BYTES // dtype.itemsize

    def in_vectors(length: int, body: Callable[[Vector, int], None]) -> None:
        even = length - length % lanes
        if even:
            code.loop(0, even, lambda at: body(at, lanes), step=lanes)
        if even < length:
            body(code.constant(even), length - even)

    def run_row(row: Vector) -> None:
        target = code.offset(result, row * (scatter.slots * run), dtype.itemsize)
        source = code.offset(updates, row * (scatter.updates * run), dtype.itemsize)

        def fill(at: Vector, width: int) -> None:
            code.store(filler.broadcast(width), code.offset(target, at, dtype.itemsize))

        def apply(number: Vector) -> None:
            slot = code.load(code.offset(offsets, number, 4), INT32).bits().resized(INT64)

            def combine(at: Vector, width: int) -> None:
                place = code.offset(target, slot * run + at, dtype.itemsize)
                new = code.load(
                    code.offset(source, number * run + at, dtype.itemsize), dtype, width
                )
                if scatter.op is not None:
                    new = scalar.emit(scatter.op, [code.load(place, dtype, width), new], dtype)
                code.store(new, place)

            with code.when(slot < scatter.slots, likely=True):
                in_vectors(run, combine)

        if scatter.fills:
            filler = code.load(value, dtype)
            in_vectors(scatter.slots * run, fill)
        code.loop(0, scatter.updates, apply)

    code.loop(code.index(code.args[1]), code.index(code.args[2]), run_row)
    code.builder.ret_void()
    return code.function
