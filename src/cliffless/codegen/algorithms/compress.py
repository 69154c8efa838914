"""Moving the chosen lanes of vectors to the front, and comparing items of several fields."""

import functools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from llvmlite import ir as llvm

from cliffless.codegen.ir import BOOL, INT32
from cliffless.codegen.llvm.vectors import I64, Vector, unsigned

Item: TypeAlias = Sequence[Vector]  # its fields, the most significant first

_MOST_IN_A_TABLE = 8


def precedes(one: Item, other: Item) -> Vector:
    result = one[-1] < other[-1]
    for left, right in zip(one[-2::-1], other[-2::-1], strict=True):
        result = (left < right) | (left.eq(right) & result)
    return result


def mask_bits(mask: Vector) -> Vector:
    """Lane i as bit i of an int64."""
    builder = mask.code.builder
    return mask.code.index(builder.zext(builder.bitcast(mask.value, llvm.IntType(mask.width)), I64))


def chosen_first(item: Item, bits: Vector) -> Item:
    """Moves the lanes whose bits are set to the front, in order, and the others to the back."""
    code, width = bits.code, item[0].width
    if width > _MOST_IN_A_TABLE:  # only AVX-512 has so many, and it has an instruction for this
        narrow = code.builder.trunc(bits.value, llvm.IntType(width))
        mask = Vector(
            code, code.builder.bitcast(narrow, llvm.VectorType(llvm.IntType(1), width)), BOOL, width
        )
        rests = (_compressed(field, ~mask, 0).shuffled(range(width)[::-1]) for field in item)
        return [_compressed(field, mask, rest) for field, rest in zip(item, rests, strict=True)]
    table = code.constant_bytes(f"permutations.{width}", _permutations(width))
    order = code.load(code.offset(table, bits * width), unsigned(8), width).resized(INT32)
    return [field.looked_up(order) for field in item]


def _compressed(vector: Vector, mask: Vector, rest: Vector | int) -> Vector:
    return vector.intrinsic("experimental.vector.compress", mask, rest)


@functools.cache
def _permutations(width: int) -> bytes:
    is_set = np.arange(2**width)[:, None] >> np.arange(width) & 1
    return np.argsort(-is_set, axis=1, kind="stable").astype(np.uint8).tobytes()


def scramble(number: Vector) -> Vector:
    """A cheap hash of an int64."""
    for _ in range(2):
        number = (number ^ (number >> 29)) * 0x2545F4914F6CDD1D
    return number
