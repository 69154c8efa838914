"""Items in registers and in memory. Each is a tuple of int32 fields, compared in order."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from llvmlite import ir as llvm

from cliffless.codegen.ir import INT32, INT64
from cliffless.codegen.llvm.vectors import I8, I64, Code, Vector, unsigned

LANES = 8
ALL_LANES = 2**LANES - 1

Item: TypeAlias = Sequence[Vector]


def precedes(one: Item, other: Item) -> Vector:
    result = one[-1] < other[-1]
    for left, right in zip(one[-2::-1], other[-2::-1], strict=True):
        result = (left < right) | (left.eq(right) & result)
    return result


def spread(item: Item) -> Item:
    return [field.broadcast(LANES) for field in item]


def lane_numbers(code: Code) -> Vector:
    return code.pack([code.constant(lane, INT32) for lane in range(LANES)])


def mask_bits(mask: Vector) -> Vector:
    """Lane i as bit i of an int64."""
    builder = mask.code.builder
    return mask.code.index(builder.zext(builder.bitcast(mask.value, I8), I64))


def chosen_first(item: Item, bits: Vector) -> Item:
    """Move the lanes whose bits are set to the front, and the others to the back."""
    code = bits.code
    row = code.offset(code.constant_bytes("permutations", _permutations()), bits, LANES)
    order = code.load(row, unsigned(8), LANES).resized(INT32)
    return [field.looked_up(order) for field in item]


@functools.cache
def _permutations() -> bytes:
    is_set = np.arange(2**LANES)[:, None] >> np.arange(LANES) & 1
    return np.argsort(-is_set, axis=1, kind="stable").astype(np.uint8).tobytes()


def load_int(code: Code, array: llvm.Value, at: Vector | int) -> Vector:
    """An entry of an int32 array, widened for use as an index."""
    return code.load(code.offset(array, at, 4), INT32).resized(INT64)


def store_int(value: Vector, array: llvm.Value, at: Vector | int) -> None:
    value.code.store(value.resized(INT32), value.code.offset(array, at, 4))


def scramble(number: Vector) -> Vector:
    """A cheap hash of an int64."""
    for _ in range(2):
        number = (number ^ (number >> 29)) * 0x2545F4914F6CDD1D
    return number


def random_below(limit: Vector, seed: Vector) -> Vector:
    """`limit` must be under 2³²."""
    return ((scramble(seed) >> 32) * limit) >> 32


@dataclass(frozen=True)
class Columns:
    """Items in memory: an int32 array per field, `pitch` entries apart."""

    code: Code
    start: llvm.Value
    pitch: Vector
    fields: int

    def pointers(self, at: Vector | int) -> list[llvm.Value]:
        return [self.code.offset(self.start, self.pitch * i + at, 4) for i in range(self.fields)]

    def load(self, at: Vector | int, width: int = 1) -> Item:
        return [self.code.load(pointer, INT32, width) for pointer in self.pointers(at)]

    def store(self, item: Item, at: Vector | int) -> None:
        for field, pointer in zip(item, self.pointers(at), strict=True):
            self.code.store(field, pointer)

    @classmethod
    def on_stack(cls, code: Code, capacity: int, fields: int) -> "Columns":
        return cls(code, code.stack(4 * capacity * fields), code.constant(capacity), fields)
