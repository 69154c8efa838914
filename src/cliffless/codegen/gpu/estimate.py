"""What a layout is expected to take. The constants are round figures for an A100 or an H100."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cliffless.codegen import ir
from cliffless.codegen.gpu.layout import WARP, Layout
from cliffless.codegen.llvm.scalar import LIBRARY_FUNCTIONS
from cliffless.codegen.llvm.tiles import Tile, weighted
from cliffless.jaxpr.ops import MATHS

MEMORY_LATENCY = 600  # cycles

_CYCLE_SECONDS, _MULTIPROCESSORS, _RESIDENT_THREADS = 0.6e-9, 100, 1024
_CACHE_LATENCY, _BARRIER_CYCLES = 35, 30
_CYCLES_PER_INSTRUCTION = 3  # for one warp alone, which mostly waits for its last result
_ARITHMETIC_PER_CYCLE, _LINE_BYTES, _CACHE_BYTES = 2, 128, 192 * 1024
_OVERLAPPED_LOADS = 4


class Estimate(NamedTuple):
    """For one team.

    Attributes:
        busy_cycles: From start to end, if it had a multiprocessor to itself and memory were near.
        waiting_cycles: What distant memory adds.
        issue_cycles: For which it takes up the multiprocessor.
    """

    busy_cycles: float = 0
    waiting_cycles: float = 0
    issue_cycles: float = 0
    code_size: float = 0


def seconds_of(layout: Layout) -> float:
    team = team_estimate(layout)
    units = layout.lanes if layout.team > 1 else math.ceil(layout.lanes / WARP)
    on_each = math.ceil(units / _MULTIPROCESSORS)
    waves = math.ceil(on_each * max(layout.team, WARP) / _RESIDENT_THREADS)
    latency = team.busy_cycles + team.waiting_cycles
    return max(waves * latency, on_each * team.issue_cycles) * _CYCLE_SECONDS


def team_estimate(layout: Layout) -> Estimate:
    return _sequence(layout.body, layout, frozenset())


def _sequence(
    body: Sequence[ir.Statement], layout: Layout, counters: frozenset[ir.Axis]
) -> Estimate:
    parts = [Estimate()]
    for statement in body:
        if isinstance(statement, ir.Stage):
            parts.append(_stage(statement, layout, counters))
        elif isinstance(statement, ir.Barrier):
            parts.append(Estimate(_BARRIER_CYCLES, 0, layout.team / WARP, 1))
        else:
            runs = ir.usual_runs(statement)
            inside = counters | {statement.counter} if isinstance(statement, ir.Loop) else counters
            for inner in ir.bodies_of(statement):
                busy, waiting, issue, code_size = _sequence(inner, layout, inside)
                copies = runs if isinstance(statement, ir.Loop) and statement.unrolled else 1
                parts.append(
                    Estimate(runs * busy, runs * waiting, runs * issue, copies * code_size)
                )
    return Estimate(*map(sum, zip(*parts, strict=True)))


def _stage(stage: ir.Stage, layout: Layout, counters: frozenset[ir.Axis]) -> Estimate:
    tile = layout.tile_of(stage)
    tiles = math.prod(axis.extent // tile.extent(axis) for axis in stage.axes)
    threads = min(tiles, layout.team) if layout.is_dealt_out(stage) else 1
    rounds, warps = (
        math.ceil(tiles / threads),
        math.ceil((threads if layout.is_dealt_out(stage) else layout.team) / WARP),
    )
    across = (
        stage.axes[-1:]
        if layout.is_dealt_out(stage)
        else layout.kernel.lanes[-1:] * (layout.team == 1)
    )
    instructions = code_size = lines = near_loads = far_loads = 0.0
    for statement, runs in weighted(stage.body):
        axes = ir.axes_read(statement, tile.along)
        copies = math.prod(count for axis, count in tile.copies.items() if axis in axes)
        size = copies * _instructions(statement, layout)
        instructions += runs * size
        code_size += size * (runs if layout.team == 1 else min(runs, _OVERLAPPED_LOADS))
        if size and isinstance(statement, ir.Load | ir.Store):
            lines += runs * copies * _lines(statement, across, tile)
            if isinstance(statement, ir.Load):
                waits = math.ceil(runs / _OVERLAPPED_LOADS)
                near_loads = max(near_loads, waits)
                far_loads = max(far_loads, waits * _is_far(statement, layout, counters))
    issue = rounds * warps * max(instructions / _ARITHMETIC_PER_CYCLE, lines)
    busy = max(
        issue, rounds * (instructions * _CYCLES_PER_INSTRUCTION + near_loads * _CACHE_LATENCY)
    )
    return Estimate(
        busy, math.ceil(rounds / _OVERLAPPED_LOADS) * far_loads * MEMORY_LATENCY, issue, code_size
    )


def _instructions(statement: ir.Statement, layout: Layout) -> int:
    if isinstance(statement, ir.Load | ir.Store):
        is_fixed = not any(isinstance(symbol, ir.Value) for symbol, _ in statement.address.terms)
        return 0 if statement.buffer in layout.private and is_fixed else 1
    if not isinstance(statement, ir.Compute):
        return 0
    count = 60 if statement.op in LIBRARY_FUNCTIONS else 20 if statement.op in MATHS else 1
    return count * (2 if statement.operands[-1].dtype.itemsize == 8 else 1)


def _lines(access: ir.Load | ir.Store, across: Sequence[ir.Axis], tile: Tile) -> float:
    """How many cache lines a warp touches, when its threads are neighbours `across` an axis."""
    for axis in across:
        if any(isinstance(s, ir.Value) and axis in tile.along[s] for s, _ in access.address.terms):
            return WARP
        stride = abs(access.address.factor(axis)) * access.buffer.dtype.itemsize
        count = min(WARP, axis.extent)
        return min(count, max(1, count * stride / _LINE_BYTES))
    return 1


def _is_far(load: ir.Load, layout: Layout, counters: frozenset[ir.Axis]) -> bool:
    """Whether it is likely to miss the multiprocessor's own cache."""
    if load.buffer in layout.private or load.buffer in layout.shared:
        return False
    terms, lanes = load.address.terms, layout.kernel.lanes
    reach = math.prod(s.extent for s, _ in terms if isinstance(s, ir.Axis) and s not in lanes)
    if any(isinstance(symbol, ir.Value) for symbol, _ in terms):
        reach = load.buffer.size
    return (
        any(symbol in counters for symbol, _ in terms)
        or reach * load.buffer.dtype.itemsize > _CACHE_BYTES
    )
