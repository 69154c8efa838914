"""How a kernel is laid out on a GPU.

A *team* of threads runs each lane. A team of one keeps its scratch buffers in registers, and its
neighbours in the warp have the neighbouring lanes. A larger team is a block: it deals out each
stage's positions, and its buffers are in shared memory, or failing that in a spare result.
Scalars stay in registers even then, and every thread computes them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from cliffless.codegen import ir
from cliffless.codegen.llvm.tiles import Group, Tile

WARP = 32
SCALAR = Group(vector_bytes=0)

_MOST_UNROLLED_POSITIONS = 256
_TILE_SIDES = 4, 4


@dataclass(frozen=True, eq=False)
class Layout:
    """`shared` and `spilled` have each buffer's offset in a team's share of that memory.

    The assembler unrolls a sum wholly, and keeps its weights in registers from step to step. With
    `keeps_loops` it may not, and each trip of a sum takes a few terms.
    """

    kernel: ir.Kernel
    body: tuple[ir.Statement, ...]
    team: int
    private: frozenset[ir.Buffer]
    shared: Mapping[ir.Buffer, int]
    shared_bytes: int
    spilled: Mapping[ir.Buffer, int]
    spilled_bytes: int
    keeps_loops: bool = False

    @property
    def lanes(self) -> int:
        return math.prod(axis.extent for axis in self.kernel.lanes)

    @property
    def threads(self) -> int:
        """The threads in a block. Few lanes get small blocks, to reach more multiprocessors."""
        if self.team > 1:
            return self.team
        return WARP if self.lanes <= 256 * WARP else 4 * WARP

    @property
    def blocks(self) -> int:
        return math.ceil(self.lanes * self.team / self.threads)

    @property
    def workspace_bytes(self) -> int:
        return self.lanes * self.spilled_bytes

    @property
    def arguments(self) -> int:
        return len(self.kernel.inputs) + len(self.kernel.outputs) + bool(self.spilled_bytes)

    def is_dealt_out(self, stage: ir.Stage) -> bool:
        """Whether the team shares out its positions. Otherwise every thread runs them all."""
        stores = (s for s in ir.walk(stage.body) if isinstance(s, ir.Store))
        return self.team > 1 and not all(store.buffer in self.private for store in stores)

    def is_unrolled(self, loop: ir.Loop) -> bool:
        """Whether to write it out, so that an array's addresses are constants."""
        inner = list(ir.walk(loop.body))
        if loop.counter.extent > _MOST_UNROLLED_POSITIONS or any(
            isinstance(s, ir.Stage) for s in inner
        ):
            return loop.unrolled
        accesses = (s for s in inner if isinstance(s, ir.Load | ir.Store))
        return any(s.buffer in self.private and s.address.factor(loop.counter) for s in accesses)

    def tile_of(self, stage: ir.Stage) -> Tile:
        positions, copies = math.prod(axis.extent for axis in stage.axes), {}
        if not self.is_dealt_out(stage):
            if positions <= _MOST_UNROLLED_POSITIONS:
                copies = {axis: axis.extent for axis in stage.axes}
        elif len(stage.axes) > 1 and any(isinstance(s, ir.Loop) for s in stage.body):
            # The positions of a product share what they load.
            for axis, most in zip(stage.axes[-2:], _TILE_SIDES, strict=True):
                sides = range(min(most, positions // self.team), 1, -1)
                copies[axis] = next((side for side in sides if axis.extent % side == 0), 1)
                positions //= copies[axis]
        return Tile({}, copies, stage.along, 1)
