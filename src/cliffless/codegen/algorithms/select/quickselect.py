"""Vectorised quickselect for any number of ranks at once.

Each partition copies the items to the other of two buffers. Pivots come from random samples, so
the expected time is linear whatever the input, and the result does not depend on them.
"""

from llvmlite import ir as llvm

from cliffless.codegen.algorithms.compress import Item, chosen_first, mask_bits, precedes, scramble
from cliffless.codegen.algorithms.select import items
from cliffless.codegen.algorithms.select.items import LANES, Columns, load_int, store_int
from cliffless.codegen.ir import INT32
from cliffless.codegen.llvm.vectors import I64, POINTER, Code, Vector

# So few are ranked by comparing all pairs. Buffers need this many readable entries past the end.
FEW = 4 * LANES


def emit_quickselect(module: llvm.Module, fields: int) -> llvm.Function:
    """quickselect(items, spare, ranks, found, pitch, size, count, base, seed).

    For each of `count` ascending `ranks`, write to `found` the position of the item that
    `rank - base` others precede. Both buffers are overwritten.
    """
    code = Code.internal(module, "quickselect", *[POINTER] * 4, *[I64] * 5)
    ranks, found = code.args[2:4]
    pitch, size, count, base, seed = map(code.index, code.args[4:])
    source, spare = (Columns(code, start, pitch, fields) for start in code.args[:2])

    with code.when(size <= FEW):
        ordered = _positions_in_order(code, source, size)
        code.loop(
            0,
            count,
            lambda i: store_int(load_int(code, ordered, load_int(code, ranks, i) - base), found, i),
        )
        code.builder.ret_void()

    lowest, highest = (load_int(code, ranks, i) - base for i in (0, count - 1))
    pivot = _choose_pivot(code, source, size, lowest, highest, seed)
    split = _partition(code, source, spare, size, pivot)
    on_the_left = count_below(code, ranks, count, base + split)

    def descend(start: Vector, end: Vector, first: Vector, last: Vector) -> None:
        with code.when(first < last):
            buffers = (code.offset(columns.start, start, 4) for columns in (spare, source))
            lists = (code.offset(array, first, 4) for array in (ranks, found))
            numbers = pitch, end - start, last - first, base + start, scramble(seed + end)
            code.builder.call(code.function, [*buffers, *lists, *(n.value for n in numbers)])

    descend(code.constant(0), split, code.constant(0), on_the_left)
    descend(split, size, on_the_left, count)
    code.builder.ret_void()
    return code.function


def count_below(code: Code, ascending: llvm.Value, count: Vector, limit: Vector) -> Vector:
    def halve(low: Vector, high: Vector) -> list[Vector]:
        middle = (low + high) >> 1
        is_below = load_int(code, ascending, middle) < limit
        return [is_below.select(middle + 1, low), is_below.select(high, middle)]

    return code.repeat(lambda low, high: low < high, halve, [code.constant(0), count])[0]


def _ranks_among(code: Code, columns: Columns, size: Vector | int, vectors: int) -> list[Vector]:
    """For each of the first `vectors × LANES` items, how many of the first `size` precede it."""
    groups = [columns.load(i * LANES, LANES) for i in range(vectors)]

    def count(i: Vector, *ranks: Vector) -> list[Vector]:
        other = items.spread(columns.load(i))
        pairs = zip(ranks, groups, strict=True)
        return [rank + precedes(other, group).resized(INT32) for rank, group in pairs]

    return code.loop(0, size, count, [code.constant(0, INT32, LANES)] * vectors)


def _positions_in_order(code: Code, columns: Columns, size: Vector) -> llvm.Value:
    ranks, ordered = code.stack(4 * FEW), code.stack(4 * FEW)
    for i, vector in enumerate(_ranks_among(code, columns, size, FEW // LANES)):
        code.store(vector, code.offset(ranks, i * LANES, 4))
    code.loop(0, size, lambda i: store_int(columns.load(i)[-1], ordered, load_int(code, ranks, i)))
    return ordered


def _choose_pivot(
    code: Code, source: Columns, size: Vector, lowest: Vector, highest: Vector, seed: Vector
) -> Item:
    """The median of a sample, or a member that cuts closer to the ranks. Never its largest."""
    stratum = size // LANES
    jitter = scramble(seed)
    drawn = [
        source.load(stratum * i + (((jitter >> 6 * i) & 0xFFFF) * stratum >> 16))
        for i in range(LANES)
    ]
    sample = Columns.on_stack(code, LANES, source.fields)
    sample.store([code.pack(field) for field in zip(*drawn, strict=True)], 0)
    (ranks,) = _ranks_among(code, sample, LANES, 1)
    rank = code.constant(LANES // 2 - 1)
    rank = rank.at_most(highest * (LANES + 1) // size + 1).at_least(
        lowest * (LANES + 1) // size - 2
    )
    bits = mask_bits(ranks.eq(rank.resized(INT32).broadcast(LANES)))
    return items.spread(sample.load((bits - 1).intrinsic("ctpop")))


def _partition(code: Code, source: Columns, target: Columns, size: Vector, pivot: Item) -> Vector:
    """Copy the items up to the pivot to the front, and the rest to the back. Returns the split.

    Whole vectors are stored at both ends of the gap that is still to be filled. The odd items go
    first, so that the gap is then a multiple of the vector and no store overwrites a result.
    """
    odd = size % LANES
    item = source.load(0, LANES)
    is_real = (code.constant(1) << odd) - 1
    late = mask_bits(precedes(pivot, item)) & is_real
    target.store(chosen_first(item, is_real ^ late), 0)
    target.store(chosen_first(item, late ^ items.ALL_LANES), size - LANES)

    def step(at: Vector, front: Vector) -> list[Vector]:
        item = source.load(at, LANES)
        early = mask_bits(precedes(pivot, item)) ^ items.ALL_LANES
        moved = chosen_first(item, early)
        target.store(moved, front)
        target.store(moved, front + (size - at) - LANES)
        return [front + early.intrinsic("ctpop")]

    return code.loop(odd, size, step, [(is_real ^ late).intrinsic("ctpop")], step=LANES)[0]
