"""How a nest is laid out on a CPU.

The inner lane axes are flattened and cut into *blocks*, each a few vector registers wide so that
independent chains of arithmetic overlap. Consecutive blocks make up a *chunk*, which one thread
runs. A block keeps its carries in registers while it steps.

A block that ran through all the steps alone would touch a new page at each one. So when a loop
streams memory, a chunk goes through the steps in *tiles*: every block takes a few steps, then every
block takes the next few. Between tiles, the carries wait on the stack.
"""

import enum
import math
from collections.abc import Container
from dataclasses import dataclass

from cliffless.codegen import ir
from cliffless.codegen.llvm.vectors import power_of_two
from cliffless.perf.effort import CYCLE_SECONDS, vector_cycles

_VECTORS_PER_BLOCK = 4
_VECTORS_PER_SMALL_BLOCK = 8  # for a body of a few operations, which is all latency
_CODE_BUDGET = 400  # cycles in one step of one block, which is a proxy for LLVM's compile time
_STREAMS_PER_TILE = 8  # what hardware prefetchers follow
_SPILL_BYTES = 16 * 1024  # per chunk, to stay in the first-level cache
_SECONDS_PER_THREAD = 40e-6  # less work than this does not repay waking a thread
_TRIP_CYCLES = 10
_SCATTERED_CYCLES = 2  # per lane, and again for each axis that has to be divided out


class Access(enum.Enum):
    """How the addresses of a block's lanes relate."""

    SHARED = enum.auto()
    CONTIGUOUS = enum.auto()
    SCATTERED = enum.auto()


def stride_along(address: ir.Affine, axes: tuple[ir.Axis, ...]) -> int | None:
    """The distance between neighbours when the axes are flattened, or None if it varies."""
    stride = address.factor(axes[-1]) if axes else 0
    dense = (math.prod(axis.extent for axis in axes[i + 1 :]) for i in range(len(axes)))
    return stride if list(map(address.factor, axes)) == [stride * size for size in dense] else None


def access_along(address: ir.Affine, axes: tuple[ir.Axis, ...]) -> Access:
    stride = stride_along(address, axes)
    return Access.SHARED if stride == 0 else Access.CONTIGUOUS if stride == 1 else Access.SCATTERED


@dataclass(frozen=True)
class Schedule:
    """`steps_per_tile` is None if each block runs the whole nest in one go."""

    nest: ir.Nest
    outer: tuple[ir.Axis, ...]
    inner: tuple[ir.Axis, ...]
    varying: frozenset[ir.Value]
    width: int
    lanes_per_vector: int
    cycles_per_step: float  # of one block
    steps_per_tile: int | None

    @property
    def row_length(self) -> int:
        return math.prod(axis.extent for axis in self.inner)

    def padded(self, lanes: int) -> int:
        """The width of the vectors in a block of this many lanes."""
        return lanes if lanes <= self.lanes_per_vector else power_of_two(lanes)

    @property
    def blocks_per_row(self) -> int:
        """The last one is narrower if the width does not divide the row."""
        return math.ceil(self.row_length / self.width)

    @property
    def blocks(self) -> int:
        return math.prod(axis.extent for axis in self.outer) * self.blocks_per_row

    @property
    def seconds(self) -> float:
        """The estimated time on one thread."""
        loop = split_at_loop(self.nest)[1]
        return self.blocks * loop.counter.extent * self.cycles_per_step * CYCLE_SECONDS

    @property
    def repeated_work(self) -> float:
        """Our arithmetic, over that of a loop that computes each value once, at its own shape.

        It exceeds 1 when much of the body does not depend on some lane axis.
        """
        loop = split_at_loop(self.nest)[1]
        along = {axis: ir.varying_along(self.nest.body, [axis]) for axis in self.nest.lanes}

        def vectors(value: ir.Value) -> float:
            lanes = math.prod(axis.extent for axis, varying in along.items() if value in varying)
            return max(1, lanes / self.lanes_per_vector)

        ours, constants = 0.0, ir.constant_values(self.nest.body)
        once = _TRIP_CYCLES + 2 * sum(vectors(carry.current) for carry in loop.carries)
        for statement in loop.body:
            if isinstance(statement, ir.Compute):
                per_block = self.width / self.lanes_per_vector * (statement.result in self.varying)
                cycles = _cycles(statement, constants)
                ours += cycles * self.blocks * max(1, per_block)
                once += cycles * vectors(statement.result)
            elif isinstance(statement, ir.Store) and isinstance(statement.value, ir.Value):
                once += 2 * vectors(statement.value)
        return ours / once

    @property
    def smallest_chunk(self) -> int:
        return min(self.blocks, math.ceil(self.blocks * _SECONDS_PER_THREAD / self.seconds))

    @property
    def is_threaded(self) -> bool:
        return self.blocks >= 2 * self.smallest_chunk

    @property
    def largest_chunk(self) -> int:
        if self.steps_per_tile is None:
            return self.blocks
        return min(self.blocks, max(1, _SPILL_BYTES // max(1, self.spill_layout()[1])))

    def spill_layout(self) -> tuple[dict[ir.Value, int], int]:
        """Where a block keeps each value between tiles, and the bytes that it needs in all."""
        before, loop, after = split_at_loop(self.nest)
        carried: set[object] = {carry.next for carry in loop.carries}
        needed = carried.union(*(ir.symbols_read(s) for s in ir.walk([*loop.body, *after])))
        needed -= ir.constant_values(before).keys()  # recomputed, so that LLVM still sees them
        earlier = [s.result for s in before if isinstance(s, ir.Compute | ir.Position | ir.Load)]
        values = [c.current for c in loop.carries] + [value for value in earlier if value in needed]
        offsets, size = {}, 0
        for value in values:
            offsets[value] = size
            lanes = self.padded(self.width) if value in self.varying else 1
            size += math.ceil(lanes * value.dtype.itemsize / 32) * 32
        return offsets, size


def split_at_loop(
    nest: ir.Nest,
) -> tuple[tuple[ir.Statement, ...], ir.Loop, tuple[ir.Statement, ...]]:
    """The statements before the nest's main loop, that loop, and the statements after it."""
    index, loop = next((i, s) for i, s in enumerate(nest.body) if isinstance(s, ir.Loop))
    return nest.body[:index], loop, nest.body[index + 1 :]


def schedule(nest: ir.Nest, vector_bytes: int) -> Schedule:
    """Flatten as many inner axes as is fastest: more makes fuller vectors, but may scatter."""
    splits = range(max(1, len(nest.lanes)))
    return min((_split_at(nest, i, vector_bytes) for i in splits), key=lambda plan: plan.seconds)


def _cycles(statement: ir.Compute, constants: Container[ir.Value]) -> float:
    last = statement.operands[-1]
    is_constant = isinstance(last, ir.Constant) or last in constants
    if statement.op in ("div", "rem") and is_constant and last.dtype in ir.INTEGERS:
        return 8 * vector_cycles("mul", last.dtype)  # LLVM multiplies and shifts instead
    return vector_cycles(statement.op, last.dtype)


def _split_at(nest: ir.Nest, split: int, vector_bytes: int) -> Schedule:
    outer, inner = nest.lanes[:split], nest.lanes[split:]
    varying = frozenset(ir.varying_along(nest.body, inner))
    loop = split_at_loop(nest)[1]
    values = [s.result for s in loop.body if isinstance(s, ir.Compute | ir.Load)]
    # A bfloat16 takes four bytes in a register, and a boolean as many as what it selects.
    sizes = (max(v.dtype.itemsize, 4 * (v.dtype in ir.FLOATS)) for v in values if v in varying)
    per_vector = vector_bytes // max(sizes, default=4)

    vector_cost = scalar_cost = lane_cost = 0.0
    streams, constants = 0, ir.constant_values(nest.body)
    for statement in ir.walk(loop.body):
        if isinstance(statement, ir.Compute):
            cycles = _cycles(statement, constants)
            vector_cost += cycles * (statement.result in varying)
            scalar_cost += cycles * (statement.result not in varying)
        elif isinstance(statement, ir.Position | ir.Load | ir.Store):
            access = access_along(statement.address, inner)
            streams += any(map(statement.address.factor, nest.lanes))
            scalar_cost += access is Access.SHARED
            vector_cost += access is Access.CONTIGUOUS
            lane_cost += (access is Access.SCATTERED) * _SCATTERED_CYCLES * len(inner)

    row = math.prod(axis.extent for axis in inner)
    most = _VECTORS_PER_SMALL_BLOCK if vector_cost <= 4 else _VECTORS_PER_BLOCK
    most = min(most, power_of_two(int(_CODE_BUDGET / max(vector_cost, 1)) // 2 + 1))
    vectors = min(most, power_of_two(math.ceil(row / per_vector)))
    width = min(row, vectors * per_vector)
    # One vector alone waits on its own latency about as long as a full block takes.
    cycles = max(vectors, most / 2) * vector_cost + scalar_cost + width * lane_cost + 1

    tile = max(2, _STREAMS_PER_TILE // max(streams, 1))
    tiled = streams and (outer or width < row) and tile < loop.counter.extent
    return Schedule(nest, outer, inner, varying, width, per_vector, cycles, tile if tiled else None)
