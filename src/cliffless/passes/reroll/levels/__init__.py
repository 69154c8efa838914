"""Levels that halve in length, as in the gradient of an `associative_scan`, share a few kernels.

    f(x[::2], x[1::2]); f(y[::2], y[1::2]); ...   ->   kernel(table, x); kernel(table, y); ...

Slices, pads and joins along the axis become tables that say which rows a kernel reads. Every
operation is done as it was written, so nothing has to be known of what the levels mean.

Preconditions:
1. Pads with gaps give arrays of several lengths along one axis.
2. The work between them is on each row by itself, and CPU kernels have its primitives (`stages`).
3. The kernels are far fewer than the stages, and are expected to be no slower than XLA.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from cliffless.codegen.cpu.host import host
from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Eqn, Jaxpr, Var
from cliffless.jaxpr import calls
from cliffless.jaxpr.atoms import shape_of, size_of
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import in_dependency_order, live_eqns, read_past_copies, variables
from cliffless.jaxpr.findings import Declined, Finding
from cliffless.jaxpr.sources import source_of
from cliffless.passes.kernel.availability import check_kernels_can_run
from cliffless.passes.reroll.levels.kernels import Call, Kernels
from cliffless.passes.reroll.levels.stages import Cutter, is_strided, padded_axes
from cliffless.perf import xla_arrays
from cliffless.perf.choice import Candidate, Estimate, choose
from cliffless.perf.machine import Machine, machine_for

_FEWEST_LENGTHS, _MOST_ROWS = 5, 2**31
_SECONDS_PER_CALL = 0.5e-6
_SLOWER = Declined("slower", "XLA's code for each level is expected to be faster")


def with_levels_shared(jaxpr: Jaxpr, context: Context, findings: list[Finding]) -> Jaxpr:
    if context.is_early or context.in_kernel:
        return jaxpr
    for batch, pads in _interleaving(jaxpr.eqns).items():
        lengths = {shape_of(pad.outvars[0])[len(batch)] for pad in pads}
        if len(lengths) >= _FEWEST_LENGTHS:
            source, subject = source_of(pads), f"levels of up to {max(lengths):,} steps"
            try:
                jaxpr, count = _shared(jaxpr, batch, pads, context)
            except Declined as reason:
                findings.append(
                    reason.finding("reroll", source, f"{subject} are compiled one by one: ")
                )
            else:
                findings.append(
                    Finding("reroll", True, source, f"{subject} share {count} CPU kernels")
                )
    return jaxpr


def _interleaving(eqns: Sequence[Eqn]) -> dict[tuple[int, ...], list[Eqn]]:
    """The pads with gaps, by the sizes of the axes before theirs."""
    found = defaultdict(list)
    for pad in (eqn for eqn in eqns if eqn.primitive.name == "pad" and is_strided(eqn)):
        if len(axes := padded_axes(pad)) == 1 and size_of(pad.outvars[0]):
            found[shape_of(pad.outvars[0])[: axes[0]]].append(pad)
    return found


def _shared(
    jaxpr: Jaxpr, batch: tuple[int, ...], pads: Sequence[Eqn], context: Context
) -> tuple[Jaxpr, int]:
    check_kernels_can_run(context)
    if context.partitioned:
        raise Declined("sharding", "the program is sharded, and a kernel would gather it")
    opened = read_past_copies(list(calls.flatten(jaxpr.eqns, lambda *_: True)), jaxpr.outvars)
    eqns, machine = live_eqns(opened, jaxpr.outvars), machine_for("cpu", host().vector_bytes)
    cutter = Cutter(eqns, batch)
    if not cutter.stages or max(stage.length for stage in cutter.stages) >= _MOST_ROWS:
        raise Declined("structure", "they do not work on each step by itself")
    kernels = Kernels(cutter, context, machine)
    kept = _planned(jaxpr, [*cutter.out.eqns, *eqns], cutter, kernels)
    planned = [each for each in kept if isinstance(each, Call)]
    if 2 * len(kernels.schedules) > len(planned):
        raise Declined("structure", "too few of them are alike")
    _check_speed(planned, pads, len(batch), machine)
    new = [kernels.written(each) if isinstance(each, Call) else each for each in kept]
    return jaxprs.with_eqns(jaxpr, live_eqns(in_dependency_order(new), jaxpr.outvars)), len(
        kernels.schedules
    )


def _planned(
    jaxpr: Jaxpr, eqns: Sequence[Eqn], cutter: Cutter, kernels: Kernels
) -> list[Eqn | Call]:
    """The equations that stay with XLA, and a call in the place of each stage's last."""
    stages = {eqn: stage for stage in cutter.stages for eqn in stage.by_rows}
    stored: set[Var] = set(variables(jaxpr.outvars))
    kept: list[Eqn | Call] = []
    for eqn in (each for each in eqns if each not in stages):
        if cutter.views.keys().isdisjoint(eqn.outvars):
            stored.update(variables(eqn.invars))
    for stage in cutter.stages:
        own = {var for eqn in stage.by_rows for var in eqn.outvars}
        stored.update(v for eqn in stage.by_rows for v in variables(eqn.invars) if v not in own)
    stored.update(variables(piece.source for rows in cutter.views.values() for piece in rows))
    for eqn in eqns:
        if (stage := stages.get(eqn)) is None:
            kept.append(eqn)
        elif eqn is next(reversed(stage.by_rows)):
            results = [var for each in stage.by_rows for var in each.outvars if var in stored]
            if results:
                kept.append(kernels.planned(stage, live_eqns([*stage.by_rows], results), results))
    return kept


def _check_speed(planned: Sequence[Call], pads: Sequence[Eqn], axis: int, machine: Machine) -> None:
    largest = max(math.prod(shape_of(pad.outvars[0])[: axis + 1]) for pad in pads)
    entries = sum(size_of(pad.outvars[0]) for pad in pads) // 4  # two pads for each, on each level
    written = xla_arrays.tree_seconds(entries, largest, len(planned), machine)
    written += sum(xla_arrays.least_seconds(e, machine) for each in planned for e in each.replaced)
    seconds = sum(each.seconds + _SECONDS_PER_CALL for each in planned)
    import os

    if os.environ.get("DBG"):
        print("est", written, seconds, len(planned))
        return
    choose(
        Estimate(written), [Candidate("kernel", Estimate(seconds), lambda: None, _SLOWER)], machine
    )
