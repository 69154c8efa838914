"""Items in registers and in memory. Each is a tuple of int32 fields, compared in order."""

from dataclasses import dataclass

from llvmlite import ir as llvm

from cliffless.codegen.algorithms.compress import Item, scramble
from cliffless.codegen.ir import INT32, INT64
from cliffless.codegen.llvm.vectors import Code, Vector

LANES = 8
ALL_LANES = 2**LANES - 1


def spread(item: Item) -> Item:
    return [field.broadcast(LANES) for field in item]


def lane_numbers(code: Code) -> Vector:
    return code.pack([code.constant(lane, INT32) for lane in range(LANES)])


def load_int(code: Code, array: llvm.Value, at: Vector | int) -> Vector:
    """An entry of an int32 array, widened for use as an index."""
    return code.load(code.offset(array, at, 4), INT32).resized(INT64)


def store_int(value: Vector, array: llvm.Value, at: Vector | int) -> None:
    value.code.store(value.resized(INT32), value.code.offset(array, at, 4))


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
