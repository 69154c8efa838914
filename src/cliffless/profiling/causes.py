"""The known reasons for a line to run far below its roofline."""

import math
from typing import Literal, NamedTuple

from cliffless.counting.hlo.module import Computation, Instruction
from cliffless.counting.library import linalg
from cliffless.counting.units import size

_LARGEST_TINY_MATRIX = 32
_LEAST_TEMPORARY_BYTES, _TIMES_THE_ARGUMENTS = 4e6, 16


class Cause(NamedTuple):
    """`name` is stable, and the wording of `detail` may change."""

    name: Literal["launches", "tiny_matrices", "temporary", "callback", "kernel", "unknown"]
    detail: str


UNKNOWN = Cause("unknown", "")
_A_KERNEL = Cause("kernel", "it is a kernel already, so a gain may need another algorithm")


def launches_per_step(count: int) -> Cause:
    return Cause("launches", f"XLA launches {count} operation{'s' * (count != 1)} at each step")


def size_of_a_large_temporary(entry: Computation) -> float:
    """An array above this size dwarfs all that goes into the program and comes out."""
    arguments = sum(op.nbytes for op in entry.instructions if op.opcode == "parameter")
    return max(_LEAST_TEMPORARY_BYTES, _TIMES_THE_ARGUMENTS * (arguments + entry.root.nbytes))


def of_instruction(at: Instruction, temporary_bytes: int, is_kernel: bool) -> Cause | None:
    if "python" in at.target and "callback" in at.target:
        return Cause("callback", "it calls back to Python")
    shape = at.operands[0].shape if at.target in linalg.RULES and at.operands else ()
    if len(shape) >= 2 and max(shape[-2:]) <= _LARGEST_TINY_MATRIX:
        count, sides = math.prod(shape[:-2]), f"{shape[-2]}×{shape[-1]}"
        which = f"each of {count:,} matrices" if count > 1 else "a matrix"
        return Cause("tiny_matrices", f"it calls a library for {which} of {sides}")
    if temporary_bytes:
        return Cause("temporary", f"it goes through a temporary of {size(temporary_bytes)}")
    return _A_KERNEL if is_kernel else None
