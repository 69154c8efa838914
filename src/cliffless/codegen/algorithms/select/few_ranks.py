"""Selection of the first two ranks, or the last two: one pass over the row for each.

Each pass finds the least item after the one before. The work is the same for all data, and the
code is small, so it compiles quickly. The result is (before, after, count).
"""

import math
from functools import partial

import numpy as np
from llvmlite import ir as llvm

from cliffless.codegen.algorithms.compress import precedes
from cliffless.codegen.algorithms.select.items import (
    LANES,
    lane_numbers,
    load_int,
    spread,
    store_int,
)
from cliffless.codegen.algorithms.select.keys import Keys, Wanted
from cliffless.codegen.algorithms.select.reader import Operands
from cliffless.codegen.cpu.handler import Routine
from cliffless.codegen.ir import INT32
from cliffless.codegen.llvm.vectors import I64, POINTER, Code, Vector, unravel

_MOST_PASSES, _LONGEST = 2, 4096  # beyond these, a sieve reads less
_ITEMS_PER_THREAD = 2**16
_GREATEST = np.iinfo(np.int32).max


def suits(keys: Keys, wanted: Wanted) -> bool:
    is_short = LANES <= keys.length <= _LONGEST
    return is_short and _passes(keys, wanted) <= _MOST_PASSES and len(keys.values) == 1


def _passes(keys: Keys, wanted: Wanted) -> int:
    return min(wanted.high + 1, keys.length - wanted.low)


def routine(keys: Keys, wanted: Wanted) -> Routine:
    least = math.ceil(_ITEMS_PER_THREAD / (keys.length * _passes(keys, wanted)))
    emit = partial(_emit_rows, keys=keys, wanted=wanted)
    return Routine(len(keys.inputs) + 1, [0], emit, keys.rows, least, 8 * least)


def _emit_rows(module: llvm.Module, keys: Keys, wanted: Wanted) -> llvm.Function:
    code = Code.internal(module, "rows", POINTER, I64, I64)
    operands, passes = Operands(code, code.args[0], keys), _passes(keys, wanted)
    is_from_the_end = passes <= wanted.high
    seen, found = code.stack(4 * keys.length), code.stack(4 * passes)

    def turned(number: Vector) -> Vector:
        """From the end, the least item is the one with the greatest key and position."""
        return ~number if is_from_the_end else number

    def start_of(block: Vector) -> Vector:
        return block.at_most(keys.length - LANES)  # the last may overlap the one before

    def least_after(rank: Vector, key: Vector, place: Vector) -> list[Vector]:
        def look(block: Vector, best: Vector, at: Vector) -> list[Vector]:
            first = start_of(block)
            own = code.load(code.offset(seen, first, 4), INT32, LANES)
            places = turned(first.resized(INT32).broadcast(LANES) + lane_numbers(code))
            is_better = precedes(spread([key, place]), [own, places])
            is_better &= precedes([own, places], [best, at])
            return [is_better.select(own, best), is_better.select(places, at)]

        none = code.constant(_GREATEST, INT32, LANES)
        best, at = code.loop(0, keys.length, look, [none, none], step=LANES)
        least = _least(best)
        first_place = _least(best.eq(least.broadcast(LANES)).select(at, none))
        store_int(turned(first_place), found, rank)
        return [least, first_place]

    def select_in_row(row: Vector) -> None:
        def read(block: Vector) -> None:
            (key,) = operands.read(indices, (keys.position,), first := start_of(block))
            code.store(turned(key).broadcast(LANES), code.offset(seen, first, 4))

        def write(slot: Vector) -> None:
            rank = load_int(
                code, operands.ranks, slot * keys.rows + row if wanted.per_row else slot
            )
            position = load_int(code, found, keys.length - 1 - rank if is_from_the_end else rank)
            store_int(position, operands.result, row * wanted.count + slot)

        indices, before_all = unravel(row, keys.batch), code.constant(~_GREATEST, INT32)
        code.loop(0, keys.length, read, step=LANES)
        code.loop(0, passes, least_after, [before_all, before_all])
        code.loop(0, wanted.count, write)

    code.loop(code.index(code.args[1]), code.index(code.args[2]), select_in_row)
    code.builder.ret_void()
    return code.function


def _least(lanes: Vector) -> Vector:
    for distance in (4, 2, 1):
        lanes = lanes.at_most(lanes.shuffled(np.arange(LANES) ^ distance))
    return lanes.lane(0)
