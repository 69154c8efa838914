"""A vectorised merge sort of signed integers. Its time does not depend on their order.

A bitonic network sorts each block of a few registers. Runs are then merged a register at a time,
back and forth between two buffers.
"""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir as llvm

from cliffless.codegen.ir import BOOL
from cliffless.codegen.llvm.vectors import I64, POINTER, Code, Vector

_REGISTERS_PER_BLOCK = 4


def emit_merge_sort(module: llvm.Module, dtype: np.dtype, vector_bytes: int) -> llvm.Function:
    """sort(source, target, spare, count). The source may be the target.

    `spare` has room for `routines.spare_entries(count)` integers.
    """
    if (name := f"merge_sort.{dtype.name}") in module.globals:
        return module.globals[name]
    code = Code.internal(module, name, POINTER, POINTER, POINTER, I64)
    (source, target, spare), count = code.args[:3], code.index(code.args[3])
    width, size = vector_bytes // dtype.itemsize, dtype.itemsize
    block = _REGISTERS_PER_BLOCK * width
    padded = (count + (block - 1)) & -block

    def at(position: Vector) -> llvm.Value:
        return code.offset(spare, position, size)

    def sort_block(first: Vector) -> None:
        places = [at(first + offset) for offset in range(0, block, width)]
        vectors = _sorted([code.load(place, dtype, width) for place in places])
        for vector, place in zip(vectors, places, strict=True):
            code.store(vector, place)

    def merge_all(run: Vector, old: Vector) -> list[Vector]:
        new = padded - old

        def merge_pair(first: Vector) -> None:
            middle, end = ((first + run * i).at_most(padded) for i in (1, 2))
            _merge(code, at(old), at(new), (first, middle, end), dtype, width)

        code.loop(0, padded, merge_pair, step=run * 2)
        return [run * 2, new]

    code.store(code.constant(np.iinfo(dtype).max, dtype, block), at(padded - block))
    code.move(spare, source, count * size)
    code.loop(0, padded, sort_block, step=block)
    start = [code.constant(block), code.constant(0)]
    code.move(
        target, at(code.repeat(lambda run, _: run < padded, merge_all, start)[1]), count * size
    )
    code.builder.ret_void()
    return code.function


def _merge(
    code: Code,
    source: llvm.Value,
    target: llvm.Value,
    bounds: tuple[Vector, Vector, Vector],
    dtype: np.dtype,
    width: int,
) -> None:
    """Merges the runs between the three bounds. The second may be empty."""
    (first, middle, end), size = bounds, dtype.itemsize

    def step(out: Vector, left: Vector, right: Vector, held: Vector) -> list[Vector]:
        heads = [code.load(code.offset(source, i, size), dtype) for i in (left, right)]
        is_left = (right >= end) | ((left < middle) & (heads[0] <= heads[1]))
        taken = code.load(code.offset(source, is_left.select(left, right), size), dtype, width)
        low, high = _merged([held], [taken])
        code.store(low, code.offset(target, out, size))
        advance = is_left.resized(left.dtype) * width
        return [left + advance, right + width - advance, high]

    start = [first + width, middle, code.load(code.offset(source, first, size), dtype, width)]
    held = code.loop(first, end - width, step, start, step=width)[2]
    code.store(held, code.offset(target, end - width, size))


def _sorted(vectors: Sequence[Vector]) -> list[Vector]:
    if half := len(vectors) // 2:
        return _merged(_sorted(vectors[:half]), _sorted(vectors[half:]))
    (vector,) = vectors
    for level in range(1, vector.width.bit_length()):
        vector = _cleaned(_exchanged(vector, 2**level - 1), 2**level // 4)
    return [vector]


def _merged(first: Sequence[Vector], second: Sequence[Vector]) -> list[Vector]:
    turned = [vector.shuffled(range(vector.width)[::-1]) for vector in reversed(second)]
    return _from_bitonic([*first, *turned])


def _from_bitonic(vectors: Sequence[Vector]) -> list[Vector]:
    if not (half := len(vectors) // 2):
        return [_cleaned(vectors[0], vectors[0].width // 2)]
    pairs = list(zip(vectors[:half], vectors[half:], strict=True))
    return [
        v for name in ("min", "max") for v in _from_bitonic([x.extremum(name, y) for x, y in pairs])
    ]


def _cleaned(vector: Vector, distance: int) -> Vector:
    return _cleaned(_exchanged(vector, distance), distance // 2) if distance else vector


def _exchanged(vector: Vector, mask: int) -> Vector:
    """Puts each lane in order with the one whose number differs in these bits."""
    lanes = np.arange(vector.width)
    other, is_first = (
        vector.shuffled(lanes ^ mask),
        vector.code.constants(lanes < lanes ^ mask, BOOL),
    )
    return is_first.select(vector.extremum("min", other), vector.extremum("max", other))
