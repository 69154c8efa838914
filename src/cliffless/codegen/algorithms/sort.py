"""A stable sort of each row, with payloads.

A row's keys go into scratch memory, followed by their positions, so that no two items are equal.
They are sorted there, and each result is gathered. An array that is sorted alone needs no
positions, because its keys give its values back.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from llvmlite import ir as llvm

from cliffless.codegen.algorithms.compress import Item
from cliffless.codegen.algorithms.phases import Job, Rows, phase, routine_by_rows, run_phase
from cliffless.codegen.algorithms.quicksort import Quicksort
from cliffless.codegen.algorithms.select.keys import Keys
from cliffless.codegen.algorithms.select.reader import KeyReader
from cliffless.codegen.cpu.handler import Routine
from cliffless.codegen.ir import FLOATS, INT32, INT64
from cliffless.codegen.llvm.accesses import Access
from cliffless.codegen.llvm.vectors import Vector, power_of_two, unravel, unsigned
from cliffless.perf.machine import Machine

_PARTS_PER_CORE = 4


class Output(NamedTuple):
    """A result: an operand's entries in their new order, or without a `source` their positions."""

    dtype: np.dtype
    source: int | None
    overwrites_source: bool = False


@dataclass(frozen=True)
class RowSort:
    """The first operands are those of the `keys`. If it `is_alone`, it has one, and one output.

    The outputs have the first `kept` entries of each row.
    """

    keys: Keys
    operands: int
    outputs: Sequence[Output]
    is_alone: bool
    kept: int

    @property
    def fields(self) -> list[list[int]]:
        """Which words each field packs. The last word is the position, unless it `is_alone`."""
        dtypes = [value.dtype for value in self.keys.values] + [INT32] * (not self.is_alone)
        fields: list[list[int]] = []
        for number, dtype in enumerate(dtypes):
            if number and len(fields[-1]) == 1 and dtype == dtypes[number - 1] == INT32:
                fields[-1].append(number)
            else:
                fields.append([number])
        return fields

    @property
    def dtype(self) -> np.dtype:
        return self.keys.values[0].dtype if self.is_alone else INT64

    @property
    def item_bytes(self) -> int:
        return len(self.fields) * self.dtype.itemsize


def routine(sort: RowSort, machine: Machine) -> Routine:
    length = sort.keys.length
    rows = Rows(sort.keys.rows, length, machine.cores, math.log2(length) / 4)
    staged = sum(8 * output.overwrites_source for output in sort.outputs if not sort.is_alone)
    parts = power_of_two(_PARTS_PER_CORE * machine.cores) if rows.shares_phases else 1
    size = _header_bytes(parts) + length * (sort.item_bytes + staged)
    fresh = [rows.count * sort.kept * output.dtype.itemsize for output in sort.outputs]

    def run_row(job: Job) -> None:
        module, fields = job.code.builder.module, len(sort.fields)
        quicksort = Quicksort(module, sort.dtype, fields, length, machine.vector_bytes)
        _Sorter(sort, quicksort, rows, parts).sort_row(job)

    return routine_by_rows(rows, sort.operands, fresh, size, run_row)


def _header_bytes(parts: int) -> int:
    """Scratch memory starts with a flag, and then the bounds of the parts that threads sort."""
    return 64 * math.ceil((parts + 2) / 8)


class _Sorter:
    def __init__(self, sort: RowSort, quicksort: Quicksort, rows: Rows, parts: int) -> None:
        self._sort, self._quicksort, self._rows, self._parts = sort, quicksort, rows, parts
        self._length, self._stride = rows.length, math.prod(a.extent for a in sort.keys.after)
        self._width = min(quicksort.width, power_of_two(sort.kept + 1) // 2)
        self._is_lossy = sort.is_alone and sort.outputs[0].dtype in FLOATS

    def sort_row(self, job: Job) -> None:
        code, sort = job.code, self._sort
        for number, value in ((-1, 0), (0, 0), (self._parts, self._length)):
            code.store(code.constant(value), self._bound(job, number))
        self._by_vectors(job, self._read, self._length)
        divide = phase(code.builder.module, "divide", self._divide)
        for level in range(self._parts.bit_length()):
            span = code.constant(self._parts >> level)
            run_phase(job._replace(step=span), self._rows, divide, 2**level)
        if self._is_lossy:
            with code.when(code.load(self._bound(job, -1), INT64).ne(0), likely=False):
                self._restore_ties(job)
        self._by_vectors(job, self._write_values if sort.is_alone else self._gather, sort.kept)
        if not sort.is_alone and any(each.overwrites_source for each in sort.outputs):
            self._by_vectors(job, self._copy, sort.kept)

    def _by_vectors(self, job: Job, body: Callable[[Job, Vector], None], count: int) -> None:
        """Runs a phase over so many entries. The last vector overlaps the one before it."""

        def run(job: Job, first: Vector, end: Vector) -> None:
            last = count - self._width
            job.code.loop(first, end, lambda i: body(job, (i * self._width).at_most(last)))

        function = phase(job.code.builder.module, body.__name__, run)
        run_phase(job, self._rows, function, math.ceil(count / self._width))

    def _bound(self, job: Job, number: Vector | int) -> llvm.Value:
        return job.code.offset(job.scratch, number + 1, 8)

    def _items(self, job: Job, at: Vector | int) -> llvm.Value:
        return self._quicksort.at(
            job.code, job.code.offset(job.scratch, _header_bytes(self._parts)), at
        )

    def _entries(self, job: Job, number: int, dtype: np.dtype, at: Vector, width: int) -> Access:
        """Of this row in an operand or a result, as plain bits."""
        row, stride = job.row, self._stride
        length = self._length if number < self._sort.operands else self._sort.kept
        first = (row // stride * length + at) * stride + row % stride
        start = job.code.offset(job.data(number), first, dtype.itemsize)
        return Access(job.code, start, np.dtype(f"i{dtype.itemsize}"), np.arange(width) * stride)

    def _words(self, job: Job, at: Vector, width: int) -> list[Vector]:
        keys = self._sort.keys
        reader = KeyReader(job.code, job.table, keys)
        return reader.read(unravel(job.row, keys.batch), (keys.position,), at, width)

    def _read(self, job: Job, at: Vector) -> None:
        code, width = job.code, self._width
        words = self._words(job, at, width)
        if self._is_lossy:
            dtype = self._sort.outputs[0].dtype
            bits = self._entries(job, 0, dtype, at, width).load()
            with code.when(bits.ne(_value_of(words[0], dtype)).any(), likely=False):
                code.fetch_and_add(self._bound(job, -1), 1)
        words.append(at.resized(INT32).broadcast(width) + code.constants(range(width), INT32))
        item = [_packed([words[i] for i in field], self._sort.dtype) for field in self._sort.fields]
        self._quicksort.store(item, self._items(job, at))

    def _divide(self, job: Job, first: Vector, end: Vector) -> None:
        """Each unit spans `step` parts. It is split in two, or sorted if it is one."""
        code, quicksort = job.code, self._quicksort

        def divide(unit: Vector) -> None:
            low, high = (code.load(self._bound(job, (unit + i) * job.step), INT64) for i in (0, 1))
            given = [self._items(job, low), (high - low).value]
            with code.when(job.step.eq(1)):
                code.builder.call(quicksort.sort, given)
            if self._parts > 1:
                with code.when(job.step > 1):
                    is_long = high - low > quicksort.most_in_registers
                    left = code.update(
                        is_long,
                        lambda: code.index(code.builder.call(quicksort.split, given)),
                        code.constant(0),
                    )
                    code.store(low + abs(left), self._bound(job, unit * job.step + (job.step >> 1)))

        code.loop(first, end, divide)

    def _restore_ties(self, job: Job) -> None:
        """Zeros and denormals share a key, and so do NaNs. Each gets one for its own bits."""
        code, dtype = job.code, self._sort.outputs[0].dtype
        sign = 2 ** (8 * dtype.itemsize - 1)

        def count(at: Vector, *counts: Vector) -> list[Vector]:
            key = code.load(self._items(job, at), self._sort.dtype)
            return [
                n + (key < tied).resized(INT64)
                for n, tied in zip(counts, (0, sign - 1), strict=True)
            ]

        def restore(at: Vector, zero: Vector, nan: Vector) -> list[Vector]:
            (key,) = self._words(job, at, 1)
            bits = self._entries(job, 0, dtype, at, 1).load().resized(key.dtype)
            own = ((bits < 0) & bits.ne(-sign)).select(-(bits & (sign - 1)), bits)
            with code.when(key.eq(0) | key.eq(sign - 1)):
                code.store(own, self._items(job, key.eq(0).select(zero, nan)))
            return [zero + key.eq(0).resized(INT64), nan + key.eq(sign - 1).resized(INT64)]

        code.loop(
            0, self._length, restore, code.loop(0, self._length, count, [code.constant(0)] * 2)
        )

    def _write_values(self, job: Job, at: Vector) -> None:
        (key,), dtype = (
            self._quicksort.load(job.code, self._items(job, at), self._width),
            self._sort.outputs[0].dtype,
        )
        self._entries(job, self._sort.operands, dtype, at, self._width).store(_value_of(key, dtype))

    def _staged(self, job: Job, number: int, at: Vector) -> llvm.Value:
        """Where a result waits until all of its source has been read."""
        before = sum(8 * each.overwrites_source for each in self._sort.outputs[:number])
        start = job.code.offset(
            self._items(job, 0), self._length * (self._sort.item_bytes + before)
        )
        return job.code.offset(start, at, self._sort.outputs[number].dtype.itemsize)

    def _gather(self, job: Job, at: Vector) -> None:
        code, width = job.code, self._width
        positions = self._quicksort.load(code, self._items(job, at), width)[-1] & (2**31 - 1)
        for number, (dtype, source, is_staged) in enumerate(self._sort.outputs):
            target = self._entries(job, self._sort.operands + number, dtype, at, width)
            if source is None:
                target.store(positions.resized(target.dtype))
                continue
            row = self._entries(job, source, dtype, code.constant(0), 1)
            entries = Access(
                code, row.pointer, row.dtype, np.zeros(width, int), positions * self._stride
            ).load()
            if is_staged:
                code.store(entries, self._staged(job, number, at))
            else:
                target.store(entries)

    def _copy(self, job: Job, at: Vector) -> None:
        for number, output in enumerate(self._sort.outputs):
            if output.overwrites_source:
                target = self._entries(
                    job, self._sort.operands + number, output.dtype, at, self._width
                )
                target.store(
                    job.code.load(self._staged(job, number, at), target.dtype, self._width)
                )


def _packed(words: Item, dtype: np.dtype) -> Vector:
    """One signed integer that compares as these do in turn. A position keeps its low 31 bits."""
    if len(words) == 1:
        return words[0].resized(dtype)
    return words[0].resized(dtype) << 32 | (words[1] ^ -(2**31)).viewed(unsigned(32)).resized(dtype)


def _value_of(key: Vector, dtype: np.dtype) -> Vector:
    """The bits of the value that has this key: `sort_keys.keys_of`, backwards."""
    bits, sign = np.dtype(f"i{dtype.itemsize}"), -(2 ** (8 * dtype.itemsize - 1))
    if dtype in FLOATS:
        return (key < 0).select(-key | sign, key).resized(bits)
    return (key ^ sign if dtype.kind == "u" and dtype.itemsize >= 4 else key).resized(bits)
