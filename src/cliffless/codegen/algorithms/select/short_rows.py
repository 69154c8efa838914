"""Selection in short rows: a row per lane, and every pair of items compared.

The work is the same for all data. The result is (before, count, after), as the sort's is.
"""

import math
from functools import partial

from llvmlite import ir as llvm

from cliffless.codegen.algorithms.compress import precedes
from cliffless.codegen.algorithms.select.items import LANES, Columns
from cliffless.codegen.algorithms.select.keys import Keys, Wanted
from cliffless.codegen.algorithms.select.reader import Operands
from cliffless.codegen.cpu.handler import Routine
from cliffless.codegen.ir import INT32, Axis
from cliffless.codegen.llvm.vectors import I64, POINTER, Code, Vector, unravel

_LONGEST = 48
_ITEMS_PER_THREAD = 2**15


def suits(keys: Keys) -> bool:
    return keys.length <= _LONGEST and keys.rows >= LANES


def routine(keys: Keys, wanted: Wanted) -> Routine:
    # The axes after the sorted one are usually contiguous, which the others would spoil.
    inner = keys.after if math.prod(axis.extent for axis in keys.after) >= LANES else keys.batch
    side_by_side = math.prod(axis.extent for axis in inner)
    blocks = keys.rows // side_by_side * math.ceil(side_by_side / LANES)
    emit = partial(_emit_blocks, keys=keys, wanted=wanted, inner=inner)
    least = math.ceil(_ITEMS_PER_THREAD / (keys.length * LANES))
    return Routine(len(keys.inputs) + 1, [0], emit, blocks, least, 4 * least)


def _emit_blocks(
    module: llvm.Module, keys: Keys, wanted: Wanted, inner: tuple[Axis, ...]
) -> llvm.Function:
    code = Code.internal(module, "blocks", POINTER, I64, I64)
    operands = Operands(code, code.args[0], keys)
    outer = keys.batch[: len(keys.batch) - len(inner)]
    side_by_side = math.prod(axis.extent for axis in inner)
    after = math.prod(axis.extent for axis in keys.after)
    blocks_per_group = math.ceil(side_by_side / LANES)
    seen = Columns.on_stack(code, keys.length * LANES, len(keys.values))
    ranks = code.stack(4 * keys.length * LANES)

    def rank_at(position: Vector) -> llvm.Value:
        return code.offset(ranks, position * LANES, 4)

    def result_at(row: Vector, slot: Vector) -> llvm.Value:
        place = (row // after * wanted.count + slot) * after + row % after
        return code.offset(operands.result, place, 4)

    def run_block(block: Vector) -> None:
        group = block // blocks_per_group
        # The last block of a group overlaps the one before it, and writes the same values there.
        first = (block % blocks_per_group * LANES).at_most(side_by_side - LANES)
        row = group * side_by_side + first

        def add_item(position: Vector) -> None:
            key = operands.read({**unravel(group, outer), keys.position: position}, inner, first)
            seen.store(key, position * LANES)

            def compare(earlier: Vector, rank: Vector) -> list[Vector]:
                overtakes = precedes(key, seen.load(earlier * LANES, LANES)).resized(INT32)
                code.store(code.load(rank_at(earlier), INT32, LANES) + overtakes, rank_at(earlier))
                return [rank - overtakes]

            (rank,) = code.each(0, position, compare, [position.resized(INT32).broadcast(LANES)])
            code.store(rank, rank_at(position))

        def write_position(slot: Vector) -> None:
            at, width = (slot * keys.rows + row, LANES) if wanted.per_row else (slot, 1)
            rank = code.load(code.offset(operands.ranks, at, 4), INT32, width).broadcast(LANES)

            def look(position: Vector, found: Vector) -> list[Vector]:
                matches = code.load(rank_at(position), INT32, LANES).eq(rank)
                return [found | matches.select(position.resized(INT32).broadcast(LANES), 0)]

            (found,) = code.loop(0, keys.length, look, [rank.lift(0)])
            if side_by_side == after:
                code.store(found, result_at(row, slot))
            else:
                for lane in range(LANES):
                    code.store(found.lane(lane), result_at(row + lane, slot))

        code.loop(0, keys.length, add_item)
        code.loop(0, wanted.count, write_position)

    code.loop(code.index(code.args[1]), code.index(code.args[2]), run_block)
    code.builder.ret_void()
    return code.function
