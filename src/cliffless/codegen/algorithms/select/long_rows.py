"""Selection in long rows, after Floyd and Rivest. The result is (rows, count).

A random sample of the row gives a bracket that very likely holds a group of nearby ranks. One pass
keeps only the items inside it, and quickselect finishes in the cache. The pass also counts the
items before the bracket, which proves it right; if not, it is drawn again with twice the margin.
"""

import math
from dataclasses import dataclass

import numpy as np
from llvmlite import ir as llvm

from cliffless.codegen.algorithms.compress import scramble
from cliffless.codegen.algorithms.select import items, sieve
from cliffless.codegen.algorithms.select.items import load_int, store_int
from cliffless.codegen.algorithms.select.keys import Keys, Wanted
from cliffless.codegen.algorithms.select.quickselect import FEW, count_below, emit_quickselect
from cliffless.codegen.algorithms.select.reader import Operands
from cliffless.codegen.algorithms.select.sieve import (
    BEFORE,
    BUFFER,
    CAPACITY,
    INSIDE,
    ROW,
    TABLE,
    Job,
)
from cliffless.codegen.cpu import threads
from cliffless.codegen.cpu.handler import Routine, fail, frame_of
from cliffless.codegen.ir import BOOL, FLOAT64, INT32, INT64, Load
from cliffless.codegen.llvm.vectors import I64, POINTER, VOID, Code, Vector, unravel

# The margin of a bracket, in members of the sample: so many standard deviations, and so many more.
_DEVIATIONS, _SLACK = 2.5, 2
_SAMPLE_COST = 8  # of drawing one item, against that of keeping one and selecting among them
_ITEMS_IN_CACHE = 2**15
_ITEMS_PER_THREAD = 2**17
_NEAR_BYTES = 32
_FEW_ROWS = 64  # with fewer, threads also share each long row


@dataclass(frozen=True)
class _Plan:
    """`samples` is 0 if rows are so short that every item is kept.

    One group's ranks are less than `span` apart. That bounds both the passes and the memory.
    """

    keys: Keys
    wanted: Wanted
    samples: int
    span: int

    @property
    def has_low(self) -> bool:
        """Whether a bracket may have to leave out the first items."""
        return bool(self.samples) and self.wanted.high * self.samples > 8 * self.keys.length

    @property
    def has_high(self) -> bool:
        from_end = self.keys.length - self.wanted.low
        return bool(self.samples) and from_end * self.samples > 8 * self.keys.length


def _plan(keys: Keys, wanted: Wanted) -> _Plan:
    length = keys.length
    central = min(max(length / 2, wanted.low), wanted.high) / length

    def cost(samples: int) -> float:
        if not samples:
            return length / 2  # these are never sieved out, and stay in the first-level cache
        margin = _DEVIATIONS * math.sqrt(samples * central * (1 - central)) + _SLACK
        return samples * _SAMPLE_COST + 2 * margin * length / samples

    samples = min([0, *(2**i for i in range(5, length.bit_length() - 3))], key=cost)
    groups = 1 if not samples else 2 if length <= _ITEMS_IN_CACHE else 16
    return _Plan(keys, wanted, samples, math.ceil(length / groups))


def reads_far_apart(keys: Keys) -> bool:
    """Whether a row's items are so spread out that transposing first is quicker."""
    loads = (statement for statement in keys.stage.body if isinstance(statement, Load))
    strides = (
        abs(load.address.factor(keys.position)) * load.buffer.dtype.itemsize for load in loads
    )
    return keys.rows > 1 and any(stride > _NEAR_BYTES for stride in strides)


def routine(keys: Keys, wanted: Wanted) -> Routine:
    def emit(module: llvm.Module) -> llvm.Function:
        return _Rows(module, _plan(keys, wanted)).emit()

    least = math.ceil(_ITEMS_PER_THREAD / 2 / (keys.length + 8 * wanted.count))
    return Routine(len(keys.inputs) + 1, [0], emit, keys.rows, least, 8 * least)


class _Rows:
    """rows(table, first row, end row). A chunk of rows shares one workspace on the heap."""

    def __init__(self, module: llvm.Module, plan: _Plan) -> None:
        self._plan, self._keys, self._wanted = plan, plan.keys, plan.wanted
        self._fields = len(plan.keys.values) + 1
        self._quickselect = emit_quickselect(module, self._fields)
        self._sieve = sieve.emit_sieve(module, plan.keys, plan.has_low, plan.has_high)
        code = self._code = Code.internal(module, "rows", POINTER, I64, I64)
        table = code.args[0]
        self._operands = Operands(code, table, plan.keys)
        job = self._job = Job.on_stack(code, self._fields)
        job[TABLE], job[BUFFER], job[CAPACITY] = table, POINTER(None), I64(0)
        # Three lists, if the ranks have to be put in order: ranks, their slots, and results.
        self._lists = POINTER(None)
        if not plan.wanted.ascending:
            self._lists = code.call("malloc", POINTER, I64(3 * 4 * plan.wanted.count))
            self._fail_if_null(self._lists)

    def emit(self) -> llvm.Function:
        code = self._code
        if not (self._wanted.ascending or self._wanted.per_row):
            self._sort_ranks(code.constant(0))
        code.loop(code.index(code.args[1]), code.index(code.args[2]), self._select_in_row)
        self._leave()
        return code.function

    def _leave(self) -> None:
        for memory in (self._lists, self._job.pointer(BUFFER)):
            self._code.call("free", VOID, memory)
        self._code.builder.ret_void()

    def _fail_if_null(self, memory: llvm.Value) -> None:
        code = self._code
        with code.when(code.is_null(memory), likely=False):
            fail(code, code.args[0], "there is not enough memory for a selection's workspace")
            self._leave()

    def _reserve(self, capacity: Vector) -> None:
        """Room for this many items, twice over. What the buffer held is lost."""
        code, job = self._code, self._job
        with code.when(job[CAPACITY] < capacity, likely=False):
            code.call("free", VOID, job.pointer(BUFFER))
            memory = code.call("malloc", POINTER, ((capacity + FEW) * (8 * self._fields)).value)
            job[BUFFER], job[CAPACITY] = memory, capacity
            self._fail_if_null(memory)

    def _list(self, number: int) -> llvm.Value:
        return self._code.offset(self._lists, number * self._wanted.count, 4)

    def _sort_ranks(self, row: Vector) -> None:
        """By insertion, because they are few or nearly in order."""
        code, ranks, slots = self._code, self._list(0), self._list(1)

        def insert(slot: Vector) -> None:
            at = slot * self._keys.rows + row if self._wanted.per_row else slot
            rank = load_int(code, self._operands.ranks, at)
            store_int(rank, ranks, slot)

            def shift(hole: Vector) -> list[Vector]:
                for array in (ranks, slots):
                    store_int(load_int(code, array, hole - 1), array, hole)
                return [hole - 1]

            (hole,) = code.repeat(
                lambda hole: (hole > 0) & (load_int(code, ranks, (hole - 1).at_least(0)) > rank),
                shift,
                [slot],
            )
            store_int(rank, ranks, hole)
            store_int(slot, slots, hole)

        code.loop(0, self._wanted.count, insert)

    def _select_in_row(self, row: Vector) -> None:
        code, wanted = self._code, self._wanted
        self._job[ROW] = row
        result = code.offset(self._operands.result, row * wanted.count, 4)
        ranks, found = self._operands.ranks, result
        if not wanted.ascending:
            ranks, found = self._list(0), self._list(2)
        if wanted.per_row:
            self._sort_ranks(row)

        def select_group(first: Vector) -> list[Vector]:
            group = code.offset(ranks, first, 4)
            lowest = load_int(code, group, 0)
            count = count_below(code, group, wanted.count - first, lowest + self._plan.span)
            self._keep_around(lowest, load_int(code, group, count - 1))
            size, base = self._job[INSIDE], self._job[BEFORE]
            self._select(group, code.offset(found, first, 4), size, count, base)
            return [first + count]

        code.repeat(lambda first: first < wanted.count, select_group, [code.constant(0)])
        if not wanted.ascending:
            slots = self._list(1)
            code.loop(
                0,
                wanted.count,
                lambda i: store_int(load_int(code, found, i), result, load_int(code, slots, i)),
            )

    def _seed(self) -> Vector:
        """The stack's address varies between processes, so no input is always unlucky."""
        address = self._code.index(self._code.builder.ptrtoint(self._job.start, I64))
        return scramble(address + self._job[ROW])

    def _select(self, ranks: llvm.Value, found: llvm.Value, *size_count_base: Vector) -> None:
        buffer = self._job.buffer
        spare = self._code.offset(buffer.start, buffer.pitch * self._fields, 4)
        numbers = (number.value for number in (buffer.pitch, *size_count_base, self._seed()))
        self._code.builder.call(self._quickselect, [buffer.start, spare, ranks, found, *numbers])

    def _keep_around(self, lowest: Vector, highest: Vector) -> None:
        """Fill the buffer with a run of consecutive ranks that includes these two."""
        code, job = self._code, self._job
        if not self._plan.samples:
            self._reserve(code.constant(self._keys.length))
            self._run_sieve()
            return

        def attempt(_: Vector, caution: Vector) -> list[Vector]:
            self._draw_bracket(lowest, highest, caution)
            self._run_sieve()
            holds = (job[BEFORE] <= lowest) & (highest < job[BEFORE] + job[INSIDE])
            return [holds & (job[INSIDE] <= job[CAPACITY]), caution * 2]

        code.repeat(lambda done, _: ~done, attempt, [code.constant(0, BOOL), code.constant(1)])

    def _run_sieve(self) -> None:
        code, job, segments = self._code, self._job, sieve.segment_count(self._keys)
        job[BEFORE] = job[INSIDE] = I64(0)
        if self._keys.rows < _FEW_ROWS and self._keys.length >= 2 * _ITEMS_PER_THREAD:
            frame, least = frame_of(code, code.args[0]), _ITEMS_PER_THREAD // sieve.SEGMENT
            threads.share(code, frame, self._sieve, job.start, segments, least, 2 * least)
        else:
            code.builder.call(self._sieve, [job.start, I64(0), I64(segments)])

    def _margin(self, variance: Vector, caution: Vector) -> Vector:
        deviation = variance.cast("sitofp", FLOAT64).intrinsic("sqrt")
        return ((deviation * _DEVIATIONS).cast("fptosi", INT64) + _SLACK) * caution

    def _draw_bracket(self, lowest: Vector, highest: Vector, caution: Vector) -> None:
        """Set the job's bracket, and reserve room for what it is likely to hold."""
        code, plan, length, samples = self._code, self._plan, self._keys.length, self._plan.samples

        def member_near(rank: Vector, side: int) -> Vector:
            expected = rank * samples // length
            variance = (expected + 1) * (samples - expected) // samples
            return expected + self._margin(variance, caution) * side

        low = member_near(lowest, -1).at_least(-1) if plan.has_low else code.constant(-1)
        high = member_near(highest, 1).at_most(samples) if plan.has_high else code.constant(samples)
        room = (high - low + self._margin(high - low, caution) * 2) * (length // samples + 1)
        self._reserve(room.at_most(length).at_least(samples))

        row, buffer = unravel(self._job[ROW], self._keys.batch), self._job.buffer
        seed = self._seed() + (caution << 32)

        def item_at(position: Vector) -> items.Item:
            return [*self._operands.read_one(row, position), position.resized(INT32)]

        def draw(i: Vector) -> None:
            start, end = i * length // samples, (i + 1) * length // samples
            buffer.store(item_at(start + items.random_below(end - start, seed + i)), i)

        code.loop(0, samples, draw)
        members, positions = code.stack(8), code.stack(8)
        store_int(low.at_least(0), members, 0)
        store_int(high.at_most(samples - 1), members, 1)
        self._select(members, positions, *map(code.constant, (samples, 2, 0)))
        limits = np.iinfo(INT32)
        for end, (is_open, limit) in enumerate(
            [(low < 0, limits.min), (high >= samples, limits.max)]
        ):
            item = item_at(load_int(code, positions, end))
            self._job.bracket.store([is_open.select(limit, field) for field in item], end)
