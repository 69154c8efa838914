"""What a nest of stages is expected to take on one core, and to cost LLVM."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cliffless.codegen import ir
from cliffless.codegen.llvm.accesses import MOST_IN_A_REGISTER, is_dense
from cliffless.codegen.llvm.scalar import LIBRARY_FUNCTIONS
from cliffless.codegen.llvm.tiles import Group, Tile, axes_read, cycles_of, tile_of, weighted

_CALL_SIZE = 15  # a loop over the lanes
_LARGE_STAGE = 2**16  # elements; from here on, XLA spreads a fusion over its threads
_CYCLES_BY_REACH = {2**19: 6.0, 2**15: 1.5, 0: 0.5}  # of a vector load, from each level of cache


class Estimate(NamedTuple):
    """`code_size` counts vector operations. `large_cycles` are spent in large stages of a loop."""

    cycles: float = 0
    code_size: float = 0
    large_cycles: float = 0


def estimate_of(body: Sequence[ir.Statement], group: Group, in_loop: bool = False) -> Estimate:
    parts = [Estimate()]
    for statement in body:
        if isinstance(statement, ir.Stage):
            parts.append(_stage(statement, group, in_loop))
            continue
        runs = ir.usual_runs(statement)
        for inner in ir.bodies_of(statement):
            cycles, code_size, large_cycles = estimate_of(inner, group, in_loop=True)
            parts.append(Estimate(runs * (1 + cycles), code_size, runs * large_cycles))
    return Estimate(*map(sum, zip(*parts, strict=True)))


def _stage(stage: ir.Stage, group: Group, in_loop: bool) -> Estimate:
    tile = tile_of(stage, group)
    own = [*stage.axes, *(s.counter for s in ir.walk(stage.body) if isinstance(s, ir.Loop))]
    costs = [(_cycles(s, tile, group, own), runs) for s, runs in weighted(stage.body)]
    tiles = math.prod(axis.extent / tile.extent(axis) for axis in stage.axes)
    versions = math.prod(1 + 0.5 * bool(axis.extent % tile.extent(axis)) for axis in stage.axes)
    cycles = math.ceil(tiles) * sum(cost * runs for cost, runs in costs)
    inner = (statement for statement, _ in weighted(stage.body))
    code_size = sum(
        _CALL_SIZE if _is_a_call(s) else cost for s, (cost, _) in zip(inner, costs, strict=True)
    )
    is_large = in_loop and math.prod(axis.extent for axis in stage.axes) >= _LARGE_STAGE
    return Estimate(cycles, versions * code_size, cycles * is_large)


def _is_a_call(statement: ir.Statement) -> bool:
    return isinstance(statement, ir.Compute) and statement.op in LIBRARY_FUNCTIONS


def _cycles(statement: ir.Statement, tile: Tile, group: Group, own: Sequence[ir.Axis]) -> float:
    """Of all its copies in one tile. `own` are the axes that the stage runs through."""
    axes = axes_read(statement, tile.along)
    copies = math.prod(count for axis, count in tile.copies.items() if axis in axes)
    lanes = math.prod(count for axis, count in tile.vector.items() if axis in axes)
    if isinstance(statement, ir.Compute):
        width = tile.width if lanes > 1 else 1
        return copies * cycles_of(statement, width, tile.lanes_per_register)
    registers = math.ceil(lanes / tile.lanes_per_register)
    if not isinstance(statement, ir.Load | ir.Store):
        return copies * registers
    address, buffer = statement.address, statement.buffer
    if any(
        isinstance(symbol, ir.Value) and not tile.along[symbol].isdisjoint(tile.vector)
        for symbol, _ in address.terms
    ):
        return copies * 1.5 * lanes
    span = 1 + sum(abs(address.factor(axis)) * (n - 1) for axis, n in tile.vector.items())
    is_register = buffer.lanes is not None and buffer.size <= MOST_IN_A_REGISTER
    if not (is_register or group.scale(buffer) > 1 or is_dense(span, lanes)):
        return copies * lanes
    reach = buffer.dtype.itemsize * group.scale(buffer) * (lanes > 1)
    reach *= math.prod(axis.extent for axis in own if address.factor(axis))
    return copies * registers * next(c for least, c in _CYCLES_BY_REACH.items() if reach >= least)
