"""The ways to run a region without a loop as one CPU kernel."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax.numpy as jnp

from cliffless.codegen.call import Plan, cpu_launch
from cliffless.codegen.cpu.emitter import routine_of
from cliffless.codegen.cpu.schedule import Schedule, schedules
from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.opening import opened
from cliffless.codegen.lower.program import Body, Update
from cliffless.codegen.lower.tidying import tidied
from cliffless.codegen.lower.translator import translate
from cliffless.codegen.region import Region, Result
from cliffless.compat.jaxprs import Atom, Eqn, Var
from cliffless.jaxpr.atoms import bytes_of, shape_of, size_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import producers
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.ops import Kind, op_of
from cliffless.perf.choice import Estimate
from cliffless.perf.machine import Machine

_FEWEST_IN_A_VECTOR, _SHORTEST_VECTORISED_AXIS = 8, 16
_MOST_COMPILE_SECONDS = 0.3
_FEWEST_READS_OF_A_COPY, _MOST_SCATTERED = 16, 64


def map_plans(
    eqns: Sequence[Eqn], results: Sequence[Var], context: Context, machine: Machine
) -> Iterator[tuple[Plan, Estimate]]:
    """Each plan, with the bytes of its temporaries in its estimate. It may raise `Declined`."""
    eqns, originals = _with_own_operands(eqns)
    region = Region(producers(eqns), [Result(var, (var,)) for var in results])
    body = tidied(opened(region, context)[0], "cpu")
    lanes = Lanes.of_a_map(body)
    if not lanes.axes:
        raise Declined("dependency", "its results have no axis along which they are independent")
    for layout in _layouts(body, lanes):
        before = Builder(eqns[0])
        turned = {
            x: before.apply(jnp.transpose, originals.get(x, x)) for x in _to_turn(body, layout)
        }
        kernel, operands = translate(
            replace(region, transposed=turned), body, layout, context.strict
        )
        inputs = [originals.get(x, x) if isinstance(x, Var) else x for x in operands]
        for schedule in schedules(kernel, machine):
            if (schedule.group.lane is not None) == layout.fill_vectors:
                if schedule.compile_seconds > _MOST_COMPILE_SECONDS:
                    schedule = replace(schedule, group=replace(schedule.group, is_compact=True))
                seconds = machine.seconds(schedule.usage)
                copied = sum(map(bytes_of, turned.values()))
                estimate = Estimate(
                    seconds, schedule.compile_seconds, schedule.workspace_bytes + copied
                )
                yield _plan(schedule, inputs, results, before.eqns), estimate


def _to_turn(body: Body, lanes: Lanes) -> Iterator[Var]:
    """The matrices with a row for each lane of a vector, which many other lanes read too."""
    *others, last = lanes.axes
    if lanes.fill_vectors and math.prod(axis.extent for axis in others) >= _FEWEST_READS_OF_A_COPY:
        yield from (
            var for var in body.outer() if lanes.of(var) == (last, None) and shape_of(var)[1] > 1
        )


def _plan(
    schedule: Schedule, inputs: Sequence[Atom], results: Sequence[Var], before: Sequence[Eqn]
) -> Plan:
    return Plan(
        inputs,
        results,
        {},
        lambda: cpu_launch(routine_of(schedule)),
        ", on XLA's thread pool" * (schedule.shares > 1),
        schedule.workspace_bytes,
        around=lambda call: [*before, call],
    )


def _layouts(body: Body, lanes: Lanes) -> Iterator[Lanes]:
    """Vectors may lie across the lanes, or along a long axis within each."""
    has_long_lanes = max(axis.extent for axis in lanes.axes) >= _FEWEST_IN_A_VECTOR
    updates = (node.eqn.invars[-1] for node in body.nodes if isinstance(node, Update))
    if any(math.prod(lanes.own_shape(x)) > _MOST_SCATTERED for x in updates):
        has_long_lanes = False  # each lane would wait for the others' stores
    if has_long_lanes:
        yield lanes.filling_vectors()
    own = (size for node in body.nodes for var in node.outvars for size in lanes.own_shape(var))
    read = (size for var in body.outer() for size in lanes.own_shape(var) if any(lanes.of(var)))
    if not has_long_lanes or max((*own, *read), default=0) >= _SHORTEST_VECTORISED_AXIS:
        yield lanes


def _with_own_operands(eqns: Sequence[Eqn]) -> tuple[list[Eqn], dict[Var, Var]]:
    """Each view gets its own name for an operand, so that rows and columns stay different axes."""
    defined, originals = producers(eqns), dict[Var, Var]()

    def renamed(atom: Atom) -> Atom:
        if not isinstance(atom, Var) or atom in defined:
            return atom
        originals[alias := Var(atom.aval)] = atom
        return alias

    return [
        eqn.replace(invars=list(map(renamed, eqn.invars))) if _may_turn(eqn) else eqn
        for eqn in eqns
    ], originals


def _may_turn(eqn: Eqn) -> bool:
    """Not a transpose of small matrices, which are better read once."""
    if eqn.primitive.name == "transpose":
        return math.prod(shape_of(eqn.invars[0])[-2:]) > _SHORTEST_VECTORISED_AXIS**2
    return op_of(eqn).kind in (Kind.VIEW, Kind.LOOKUP, Kind.PRODUCT) and size_of(eqn.outvars[0]) > 1
