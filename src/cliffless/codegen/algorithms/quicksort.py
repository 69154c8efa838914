"""A vectorised quicksort, in place, of items that are one or more signed integers.

A bitonic network sorts each part that fits in a few registers. Pivots are medians of scattered
samples, so the expected time is n log n whatever the order. Equal items cost less, not more.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from llvmlite import ir as llvm

from cliffless.codegen.algorithms.compress import Item, chosen_first, mask_bits, precedes, scramble
from cliffless.codegen.ir import BOOL
from cliffless.codegen.llvm.vectors import I64, POINTER, Code, Vector, power_of_two


@dataclass(frozen=True)
class Quicksort:
    """The functions that sort up to `length` items. Each field is an array of that length."""

    module: llvm.Module
    dtype: np.dtype
    fields: int
    length: int
    vector_bytes: int

    @property
    def width(self) -> int:
        return self.vector_bytes // self.dtype.itemsize

    @property
    def registers(self) -> int:
        """For each field, in the network. More would spill, and take LLVM long."""
        most = 8 if self.fields == 1 else 4 if self.fields == 2 else 2
        return min(most, power_of_two(-(-self.length // self.width)))

    @property
    def most_in_registers(self) -> int:
        return self.registers * self.width

    def at(self, code: Code, start: llvm.Value, position: Vector | int) -> llvm.Value:
        return code.offset(start, position, self.dtype.itemsize)

    def load(self, code: Code, start: llvm.Value, width: int, mask: Vector | None = None) -> Item:
        places = (self.at(code, start, field * self.length) for field in range(self.fields))
        return [code.load(place, self.dtype, width, mask) for place in places]

    def store(self, item: Item, start: llvm.Value, mask: Vector | None = None) -> None:
        for field, vector in enumerate(item):
            vector.code.store(vector, self.at(vector.code, start, field * self.length), mask)

    def _new(self, name: str, result: llvm.Type | None = None) -> Code:
        return Code.internal(
            self.module, self.module.get_unique_name(name), POINTER, I64, result=result
        )

    @cached_property
    def sort(self) -> llvm.Function:
        """sort(start, count)."""
        if self.length <= self.most_in_registers:
            return self._network
        code = self._new("quicksort")

        def divide(first: Vector, count: Vector) -> list[Vector]:
            """Sorts the smaller part, so that the stack stays short, and returns the other."""
            start = self.at(code, code.args[0], first)
            split = code.index(code.builder.call(self.split, [start, count.value]))
            left, is_done = abs(split), split < 0
            goes_right = is_done | (left + left < count)
            with code.when(~is_done):
                smaller = self.at(code, start, goes_right.select(0, left))
                code.builder.call(
                    code.function, [smaller, goes_right.select(left, count - left).value]
                )
            return [goes_right.select(first + left, first), goes_right.select(count - left, left)]

        whole = [code.constant(0), code.index(code.args[1])]
        first, count = code.repeat(lambda _, count: count > self.most_in_registers, divide, whole)
        code.builder.call(self._network, [self.at(code, code.args[0], first), count.value])
        code.builder.ret_void()
        return code.function

    @cached_property
    def split(self) -> llvm.Function:
        """split(start, count) moves some least items to the front, and returns their number.

        That is negated if they are all equal. There have to be more than `most_in_registers`.
        """
        code = self._new("split", I64)
        start, count = code.args[0], code.index(code.args[1])
        pivot = self._pivot(code, start, count)
        if self.fields > 1:  # the last field is a position, so no two items are equal
            code.builder.ret(self._partition(code, start, count, pivot).value)
            return code.function

        def attempt(limit: Vector, _: Vector) -> list[Vector]:
            left = self._partition(code, start, count, [limit])
            with code.when(left.eq(0) & limit.eq(np.iinfo(self.dtype).max)):
                code.builder.ret((-count).value)
            return [limit + 1, limit.eq(pivot[0]).select(left, -left)]

        _, left = code.repeat(lambda _, left: left.eq(0), attempt, [pivot[0], code.constant(0)])
        code.builder.ret(left.value)
        return code.function

    def _pivot(self, code: Code, start: llvm.Value, count: Vector) -> Item:
        """The median of the lanes' medians, among three vectors at places that a hash picks."""
        room, noise = count - self.width, scramble(count)
        places = (((noise >> 20 * i & 0xFFFFF) + (i << 20)) * room // (3 << 20) for i in range(3))
        first, second, third = (
            self.load(code, self.at(code, start, at), self.width) for at in places
        )
        low, high = _ordered(first, second)
        (median,) = _sorted([_ordered(low, _ordered(high, third)[0])[1]])
        return [field.lane(self.width // 2) for field in median]

    def _partition(self, code: Code, start: llvm.Value, count: Vector, pivot: Item) -> Vector:
        """Moves the items before the pivot to the front. Returns their number.

        Some items at each end are set aside, which leaves gaps to write whole vectors into. Each
        step reads from the side with the smaller gap.
        """
        width, run = self.width, self.most_in_registers // 2
        aside = [code.local(self.dtype, 3 * run) for _ in range(self.fields)]
        for source, target, size in ((count - run, 0, run), (code.constant(0), run, 2 * run)):
            for field, slot in enumerate(aside):
                here = self.at(code, start, source + field * self.length)
                code.move(
                    self.at(code, slot, target), here, code.constant(size * self.dtype.itemsize)
                )
        odd = count % run

        def place(item: Item, front: Vector, back: Vector) -> list[Vector]:
            size = item[0].width
            is_early = precedes(item, [field.broadcast(size) for field in pivot])
            bits = mask_bits(is_early)
            moved, early = chosen_first(item, bits) if size > 1 else item, bits.intrinsic("ctpop")
            for at in (front, back - size):
                self.store(moved, self.at(code, start, at))
            return [front + early, back - size + early]

        def step(low: Vector, high: Vector, *ends: Vector) -> list[Vector]:
            is_low = low - ends[0] <= ends[1] - high
            source = self.at(code, start, is_low.select(low, high - run))
            for item in [
                self.load(code, self.at(code, source, i), width) for i in range(0, run, width)
            ]:
                ends = (*place(item, *ends),)
            return [is_low.select(low + run, low), is_low.select(high, high - run), *ends]

        def place_aside(size: int, first: Vector | int, end: Vector, ends: Item) -> list[Vector]:
            def one(at: Vector, *ends: Vector) -> list[Vector]:
                return place(
                    [code.load(self.at(code, s, at), self.dtype, size) for s in aside], *ends
                )

            return code.each(first, end, one, ends, step=size)

        unread = [odd + run, count - run, code.constant(0), count]
        ends = code.repeat(lambda low, high, *_: low < high, step, unread)[2:]
        # Single items go first. The gap is then whole vectors, so no store overwrites a result.
        ends = place_aside(1, 0, odd % width, ends)
        return place_aside(width, odd % width, odd + 2 * run, ends)[0]

    @cached_property
    def _network(self) -> llvm.Function:
        """network(start, count). It stops at the first size that holds all the items."""
        code, width = self._new("network"), self.width
        count, lanes = code.index(code.args[1]), code.constants(range(width), self.dtype)
        room = count.resized(self.dtype).broadcast(width)

        def place(register: int) -> tuple[llvm.Value, Vector]:
            return self.at(code, code.args[0], register * width), lanes + register * width < room

        def read(register: int) -> Item:
            start, mask = place(register)
            fields = self.load(code, start, width, mask)
            return [mask.select(field, np.iinfo(self.dtype).max) for field in fields]

        def finish(items: Sequence[Item]) -> None:
            for register, item in enumerate(items):
                self.store(item, *place(register))
            code.builder.ret_void()

        items = _sorted([*map(read, range(min(2, self.registers)))])
        while len(items) < self.registers:
            with code.when(count <= len(items) * width):
                finish(items)
            items = _merged(items, _sorted([*map(read, range(len(items), 2 * len(items)))]))
        finish(items)
        return code.function


def _choose(is_first: Vector, first: Item, second: Item) -> Item:
    return [is_first.select(x, y) for x, y in zip(first, second, strict=True)]


def _ordered(one: Item, other: Item) -> tuple[Item, Item]:
    if len(one) == 1:
        return [one[0].extremum("min", other[0])], [one[0].extremum("max", other[0])]
    is_first = precedes(one, other)
    return _choose(is_first, one, other), _choose(is_first, other, one)


def _sorted(items: Sequence[Item]) -> list[Item]:
    if half := len(items) // 2:
        return _merged(_sorted(items[:half]), _sorted(items[half:]))
    (item,) = items
    for level in range(1, item[0].width.bit_length()):
        item = _cleaned(_exchanged(item, 2**level - 1), 2**level // 4)
    return [item]


def _merged(first: Sequence[Item], second: Sequence[Item]) -> list[Item]:
    turned = [[field.shuffled(range(field.width)[::-1]) for field in item] for item in second[::-1]]
    return _from_bitonic([*first, *turned])


def _from_bitonic(items: Sequence[Item]) -> list[Item]:
    if not (half := len(items) // 2):
        return [_cleaned(items[0], items[0][0].width // 2)]
    lows, highs = zip(*map(_ordered, items[:half], items[half:]), strict=True)
    return [*_from_bitonic(lows), *_from_bitonic(highs)]


def _cleaned(item: Item, distance: int) -> Item:
    return _cleaned(_exchanged(item, distance), distance // 2) if distance else item


def _exchanged(item: Item, mask: int) -> Item:
    """Puts each lane in order with the one whose number differs in these bits."""
    lanes = np.arange(item[0].width)
    other = [field.shuffled(lanes ^ mask) for field in item]
    is_low = item[0].code.constants(lanes < lanes ^ mask, BOOL)
    if len(item) == 1:
        return _choose(is_low, *_ordered(item, other))
    return _choose(precedes(item, other) ^ is_low, other, item)
