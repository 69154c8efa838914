"""The positions of the first flags that are set in each row, in one pass."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from llvmlite import ir as llvm

from cliffless.codegen.algorithms.compress import chosen_first, mask_bits
from cliffless.codegen.cpu.handler import Routine, pointer_at
from cliffless.codegen.ir import BOOL, INT32
from cliffless.codegen.llvm.vectors import I64, POINTER, Code, Vector
from cliffless.perf.machine import Machine

_ENTRIES_PER_THREAD = 2**18


@dataclass(frozen=True)
class Compaction:
    """Each row of `length` flags gets `size` positions. Those that are left over are `length`."""

    rows: int
    length: int
    size: int
    dtype: np.dtype


def routine(compaction: Compaction, machine: Machine) -> Routine:
    least = math.ceil(_ENTRIES_PER_THREAD / (compaction.length + compaction.size))
    emit = partial(_emit, compaction=compaction, width=machine.vector_bytes // 4)
    return Routine(1, [0], emit, compaction.rows, least, 4 * least)


def _emit(module: llvm.Module, compaction: Compaction, width: int) -> llvm.Function:
    code = Code.internal(module, "compact", POINTER, I64, I64)
    length, size, dtype = compaction.length, compaction.size, compaction.dtype
    source, target = (pointer_at(code, code.args[0], number) for number in (0, 1))

    def run_row(row: Vector) -> None:
        flags, found = (
            code.offset(source, row * length),
            code.offset(target, row * size, dtype.itemsize),
        )

        def take(lanes: int, at: Vector, count: Vector) -> list[Vector]:
            """What follows the chosen positions is overwritten later."""
            bits = mask_bits(code.load(code.offset(flags, at), BOOL, lanes))
            positions = at.resized(INT32).broadcast(lanes) + code.constants(range(lanes), INT32)
            (chosen,) = chosen_first([positions], bits) if lanes > 1 else [positions]
            code.store(chosen.resized(dtype), code.offset(found, count, dtype.itemsize))
            return [at + lanes, count + bits.intrinsic("ctpop")]

        def has_room(lanes: int, at: Vector, count: Vector) -> Vector:
            return (at <= length - lanes) & (count <= size - lanes)

        state = [code.constant(0)] * 2
        for lanes in (width, 1):
            state = code.repeat(partial(has_room, lanes), partial(take, lanes), state)
        filler = code.constant(length, dtype)
        code.each(
            state[1], size, lambda at: code.store(filler, code.offset(found, at, dtype.itemsize))
        )

    code.loop(code.index(code.args[1]), code.index(code.args[2]), run_row)
    code.builder.ret_void()
    return code.function
