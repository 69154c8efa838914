"""Running totals along one axis of a dense array, in one pass.

Along a contiguous axis, each vector is scanned in a few shuffles. Along any other, a vector holds
neighbouring columns. A sum is widened to float64, or compensated if it is that already, so its
error does not grow with its length.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from llvmlite import ir as llvm

from cliffless.codegen.cpu.handler import Routine, pointer_at
from cliffless.codegen.ir import BFLOAT16, BOOL, FLOAT32, FLOAT64, FLOATS
from cliffless.codegen.llvm import scalar
from cliffless.codegen.llvm.vectors import I64, POINTER, Code, Vector
from cliffless.jaxpr.arrays import neutral
from cliffless.perf.machine import Machine

LOGADDEXP = "logaddexp"

_ENTRIES_PER_THREAD, _MOST_COLUMNS, _FEWEST_COLUMNS, _PREFETCHED_BYTES = 2**16, 1024, 128, 4096


@dataclass(frozen=True)
class Running:
    """Along the middle of three axes. `op` is a key of `scalar.EMITTERS`, or LOGADDEXP."""

    op: str
    dtype: np.dtype
    rows: int
    length: int
    columns: int
    reverse: bool

    @property
    def wide(self) -> np.dtype:
        """The type of the total."""
        if self.dtype in FLOATS and self.op in ("add", LOGADDEXP):
            return FLOAT64
        return FLOAT32 if self.dtype == BFLOAT16 else self.dtype

    @property
    def is_compensated(self) -> bool:
        return self.op == "add" and self.dtype == FLOAT64

    def combined(self, x: Vector, y: Vector) -> Vector:
        if self.op != LOGADDEXP:
            return scalar.emit(self.op, [x, y], self.wide)
        gap = x - y
        tail = scalar.EMITTERS["log1p"](scalar.EMITTERS["exp"](-abs(gap)))
        return gap.ne(gap).select(x + y, x.at_least(y) + tail)

    def start(self, code: Code, width: int) -> list[Vector]:
        """A total is one vector, and for a compensated sum another with what rounding has lost."""
        first = neutral("max" if self.op == LOGADDEXP else self.op, self.wide)
        return [code.constant(first, self.wide, width)] * (1 + self.is_compensated)

    def advanced(self, total: Sequence[Vector], new: Vector) -> tuple[list[Vector], Vector]:
        """The total with `new` in it, and its value."""
        if not self.is_compensated:
            return [value := self.combined(total[0], new)], value
        high = total[0] + new
        taken = high - total[0]
        lost = (total[0] - (high - taken)) + (new - taken)
        low = total[1] + lost.eq(lost).select(lost, 0)  # it is NaN once the sum is not finite
        return [high, low], high + low


def routine(running: Running, machine: Machine) -> Routine:
    """Its result may overwrite its operand."""
    width = min(16, machine.vector_bytes // running.wide.itemsize)
    wanted = running.columns * running.rows // machine.cores
    chunk = min(running.columns, _MOST_COLUMNS, max(_FEWEST_COLUMNS, wanted + -wanted % width))
    units = running.rows * math.ceil(running.columns / chunk)
    least = math.ceil(_ENTRIES_PER_THREAD / (running.length * chunk))
    size = running.rows * running.length * running.columns * running.dtype.itemsize
    emit = partial(_emit, running=running, width=width, chunk=chunk)
    return Routine(
        1, [size], emit, units, least, max(least, math.ceil(units / (4 * machine.cores)))
    )


def _emit(module: llvm.Module, running: Running, width: int, chunk: int) -> llvm.Function:
    code = Code.internal(module, "running", POINTER, I64, I64)
    source, target = (pointer_at(code, code.args[0], number) for number in (0, 1))
    scanner, chunks = _Scanner(code, running, source, target), math.ceil(running.columns / chunk)

    def run(unit: Vector) -> None:
        first = unit // chunks * (running.length * running.columns) + unit % chunks * chunk
        if running.columns == 1:
            scanner.along_row(first, width)
        elif rest := running.columns % chunk:
            with code.builder.if_else((unit % chunks < chunks - 1).value) as branches:
                for branch, count in zip(branches, (chunk, rest), strict=True):
                    with branch:
                        scanner.down_columns(first, count, width)
        else:
            scanner.down_columns(first, chunk, width)

    code.loop(code.index(code.args[1]), code.index(code.args[2]), run)
    code.builder.ret_void()
    return code.function


class _Scanner:
    def __init__(
        self, code: Code, running: Running, source: llvm.Value, target: llvm.Value
    ) -> None:
        self._code, self._running, self._source, self._target = code, running, source, target

    def _read(self, at: Vector, width: int) -> Vector:
        dtype, ahead = self._running.dtype, -1 if self._running.reverse else 1
        place = self._code.offset(self._source, at, dtype.itemsize)
        self._code.prefetch(self._code.offset(place, ahead * _PREFETCHED_BYTES))
        return scalar.convert(self._code.load(place, dtype, width), self._running.wide)

    def _write(self, at: Vector, value: Vector) -> None:
        dtype = self._running.dtype
        self._code.store(
            scalar.convert(value, dtype), self._code.offset(self._target, at, dtype.itemsize)
        )

    def along_row(self, first: Vector, width: int) -> None:
        code, running, length = self._code, self._running, self._running.length

        def scan(size: int, done: Vector, *total: Vector) -> list[Vector]:
            at, lanes = (
                first + ((length - size) - done if running.reverse else done),
                np.arange(size),
            )
            order = lanes[::-1] if running.reverse else lanes
            within = self._read(at, size).shuffled(order)
            for distance in (2**i for i in range((size - 1).bit_length())):
                earlier = within.shuffled(np.maximum(lanes - distance, 0))
                within = code.constants(lanes >= distance, BOOL).select(
                    running.combined(earlier, within), within
                )
            following, value = running.advanced([each.broadcast(size) for each in total], within)
            self._write(at, value.shuffled(order))
            return [each.shuffled([size - 1]) for each in following]

        even = length - length % width
        total = code.each(0, even, partial(scan, width), running.start(code, 1), step=width)
        if even < length:
            code.loop(even, length, partial(scan, 1), total)

    def down_columns(self, first: Vector, count: int, width: int) -> None:
        code, running = self._code, self._running
        totals = [code.local(running.wide, count) for _ in running.start(code, 1)]

        def each_vector(body: "partial[None]") -> None:
            if even := count - count % width:
                code.loop(0, even, partial(body, width), step=width)
            if even < count:
                body(count - even, code.constant(even))

        def keep(column: Vector, total: Sequence[Vector]) -> None:
            for slot, value in zip(totals, total, strict=True):
                code.store(value, code.offset(slot, column, running.wide.itemsize))

        def advance(start: Vector, size: int, column: Vector) -> None:
            places = (code.offset(slot, column, running.wide.itemsize) for slot in totals)
            old = [code.load(place, running.wide, size) for place in places]
            total, value = running.advanced(old, self._read(start + column, size))
            self._write(start + column, value)
            keep(column, total)

        def step(number: Vector) -> None:
            row = (running.length - 1) - number if running.reverse else number
            each_vector(partial(advance, first + row * running.columns))

        each_vector(partial(lambda size, column: keep(column, running.start(code, size))))
        code.loop(0, running.length, step)
