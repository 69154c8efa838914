"""Levels that halve in length, as in the gradient of an `associative_scan`, share a few kernels.

    f(x[::2], x[1::2]); f(y[::2], y[1::2]); ...   ->   kernel(table, x); kernel(table, y); ...

Slices, pads and joins along the axis become tables that say which rows a kernel reads. Every
operation is done as it was written, so nothing has to be known of what the levels mean.

Preconditions:
1. Pads with gaps give arrays of several lengths along one axis.
2. The work between them is on each row by itself, and CPU kernels have its primitives (`stages`).
3. The kernels are far fewer than the stages, and are expected to be no slower than XLA.
"""

from collections.abc import Mapping, Sequence

from cliffless.codegen.cpu.host import host
from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr
from cliffless.jaxpr import calls
from cliffless.jaxpr.atoms import bytes_of, shape_of, size_of
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import (
    in_dependency_order,
    live_eqns,
    producers,
    read_past_copies,
    variables,
)
from cliffless.jaxpr.findings import Declined, Finding
from cliffless.jaxpr.subjects import Subject
from cliffless.passes.kernel.availability import check_kernels_can_run
from cliffless.passes.reroll.levels.kernels import Call, Kernels
from cliffless.passes.reroll.levels.stages import Cutter, strided_axis
from cliffless.perf import xla, xla_arrays
from cliffless.perf.choice import Candidate, Estimate, choose
from cliffless.perf.machine import Machine, Usage, machine_for

_FEWEST_LENGTHS, _MOST_ROWS = 5, 2**31
_SECONDS_PER_LAUNCH = 0.5e-6
_SLOWER = Declined("slower", "XLA's code for each level is expected to be faster")


def with_levels_shared(jaxpr: Jaxpr, context: Context, findings: list[Finding]) -> Jaxpr:
    axes = ((eqn, strided_axis(eqn)) for eqn in jaxpr.eqns if eqn.primitive.name == "pad")
    pads = {pad: shape_of(pad.outvars[0])[axis] for pad, axis in axes if axis is not None}
    if len(set(pads.values())) < _FEWEST_LENGTHS or context.is_early or context.in_kernel:
        return jaxpr
    subject, name = Subject.of_step([*pads]), f"levels of up to {max(pads.values()):,} steps"
    try:
        shared, count = _shared(jaxpr, pads, context)
    except Declined as reason:
        findings.append(subject.declined("reroll", reason, f"{name} are compiled one by one: "))
        return jaxpr
    kernels = "one CPU kernel" if count == 1 else f"{count} CPU kernels"
    findings.append(subject.applied("reroll", f"{name} share {kernels}"))
    return shared


def _shared(jaxpr: Jaxpr, pads: Mapping[Eqn, int], context: Context) -> tuple[Jaxpr, int]:
    check_kernels_can_run(context)
    if context.partitioned:
        raise Declined("sharding", "the program is sharded, and a kernel would gather it")
    opened = read_past_copies(list(calls.flatten(jaxpr.eqns, lambda *_: True)), jaxpr.outvars)
    eqns, machine = live_eqns(opened, jaxpr.outvars), machine_for("cpu", host().vector_bytes)
    cutter = Cutter(eqns, set(pads.values()))
    if any(stage.length >= _MOST_ROWS for stage in cutter.stages):
        raise Declined("array_size", "the axis has 2³¹ entries or more")
    kernels = Kernels(cutter, context, machine)
    steps = _planned(eqns, jaxpr.outvars, cutter, kernels)
    planned = [each for each in steps if isinstance(each, Call)]
    if 2 * len(kernels.schedules) >= len(planned):
        raise Declined("structure", "too few of them do the same work on each step by itself")
    _check_speed(planned, pads, machine)
    new = [kernels.written(each) if isinstance(each, Call) else each for each in steps]
    return jaxprs.with_eqns(jaxpr, new), len(kernels.schedules)


def _planned(
    eqns: Sequence[Eqn], results: Sequence[Atom], cutter: Cutter, kernels: Kernels
) -> list[Eqn | Call]:
    """The equations that stay with XLA, and a call for each stage."""
    stages = {eqn: stage for stage in cutter.stages for eqn in stage.axes}
    owners = {var: stages.get(eqn) for eqn in eqns for var in eqn.outvars}
    reads = ((var, stages.get(eqn)) for eqn in eqns for var in variables(eqn.invars))
    wanted = {var for var, reader in reads if owners.get(var) is not reader}
    wanted.update(variables(results))
    steps: list[Eqn | Call] = []
    for eqn in eqns:
        if (stage := stages.get(eqn)) is None:
            steps.append(eqn)
        elif eqn is next(reversed(stage.axes)):
            own = [var for var in producers(stage.axes) if var in wanted]
            steps.append(kernels.planned(stage, own))
    return live_eqns(in_dependency_order([*cutter.out.eqns, *steps]), results)


def _check_speed(planned: Sequence[Call], pads: Mapping[Eqn, int], machine: Machine) -> None:
    """XLA does the same arithmetic, across rows. It also moves each entry, on every level."""
    entries = sum(size_of(pad.outvars[0]) for pad in pads) // 2
    written = xla_arrays.tree_seconds(entries, sum(pads.values()) // 2, 0, machine)
    for call in planned:
        usage = sum((xla.usage_of(eqn, machine) for eqn in call.replaced), Usage())
        usage += {"streamed byte": sum(map(bytes_of, call.outvars))}
        written += machine.seconds(usage) / machine.speed_up(call.units) + _SECONDS_PER_LAUNCH
    seconds = sum(call.seconds + _SECONDS_PER_LAUNCH for call in planned)
    offer = Candidate("kernel", Estimate(seconds), lambda: None, _SLOWER)
    choose(Estimate(written), [offer], machine)
