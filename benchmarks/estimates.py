"""Each loop of a program by itself: estimated and measured times, for XLA and for a kernel."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import jax

import cliffless
from cliffless.api.measure import run_times
from cliffless.codegen.cpu.host import host
from cliffless.codegen.cpu.schedule import Schedule
from cliffless.codegen.region import Neighbourhood
from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Eqn, Jaxpr
from cliffless.counting.model.control import distinct_at_any_depth
from cliffless.counting.units import ratio
from cliffless.jaxpr.build import Builder, inline
from cliffless.jaxpr.calls import flatten
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import producers, variables
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.ops import Kind, op_of
from cliffless.jaxpr.values import Values
from cliffless.passes import foreign
from cliffless.passes.kernel import cpu
from cliffless.passes.kernel.counted import as_a_scan
from cliffless.passes.pipeline import Pipeline
from cliffless.perf import xla
from cliffless.perf.choice import Estimate, badness
from cliffless.perf.machine import Machine, Usage, machine_for

_CALL = {"call": 1}
_LONGEST_COMPILE_SECONDS, _HOPELESS = 5, 8


class Timing(NamedTuple):
    """Of one form of a loop. The first of a loop's is XLA's, and the others are kernels."""

    usage: Usage
    compile_seconds: float
    seconds: float
    has_known_trips: bool

    def estimate(self, machine: Machine) -> Estimate:
        return Estimate(machine.seconds(self.usage), self.compile_seconds)


def this_machine() -> Machine:
    return machine_for("cpu", host().vector_bytes)


def speed_ups(timings: Sequence[Timing], machine: Machine) -> tuple[float, float]:
    """The estimated and the measured one, of the kernel that would be chosen."""
    stock, *kernels = timings
    best = min(kernels, key=lambda each: badness(each.estimate(machine)))
    return machine.seconds(stock.usage) / machine.seconds(best.usage), stock.seconds / best.seconds


def is_close(estimated: float, measured: float) -> bool:
    return abs(math.log2(estimated / measured)) <= 1


def describe(estimated: float, measured: float) -> str:
    verdict = "" if is_close(estimated, measured) else " (not within 2×)"
    both = f"estimated {ratio(estimated, 1)}, measured {ratio(measured, 1)}"
    return f"kernel against XLA's loop: {both}{verdict}"


def tally(speed_ups: Sequence[tuple[float, float]]) -> str:
    close = sum(is_close(*each) for each in speed_ups)
    return f"{close} of {len(speed_ups)} estimates of a kernel against XLA's loop are within 2×"


def of_chosen_kernels(
    fn: Callable[..., Any], args: Any, seconds: float
) -> list[tuple[float, float]]:
    """`speed_ups` for each outermost loop that could be a kernel."""
    if jax.default_backend() != "cpu":
        return []
    return [speed_ups(each, this_machine()) for each in timed(fn, args, seconds, slack=1)]


def timed(
    fn: Callable[..., Any], args: Any, seconds: float, slack: float = _HOPELESS
) -> Iterator[list[Timing]]:
    """For each such loop, XLA and the kernels that are estimated within `slack` times the best."""
    machine, context = this_machine(), Context()
    for alone, values in _loops(fn, args):
        (loop,) = alone.eqns
        with contextlib.suppress(Declined):
            options = cpu.options_for(loop, Neighbourhood(alone, context), context, machine)
            usages = {each: cpu.usage_of(options, each) for each in options.schedules}
            forms = {alone: (xla.usage_as_written(loop, xla.step_of(loop, machine), machine), 0.0)}
            for each in _promising(usages, machine, slack):
                plan = cpu.plan_of(options, each, context)
                eqns = plan.around(plan.call(like=loop))
                forms[jaxprs.with_eqns(alone, eqns)] = usages[each], each.compile_seconds
            calls = [partial(jax.jit(partial(jaxprs.evaluate, form)), values) for form in forms]
            jax.block_until_ready([call() for call in calls])
            is_counted = all(e.primitive.name != "while" for e in distinct_at_any_depth(alone))
            times = zip(forms.values(), run_times(calls, seconds), strict=True)
            if len(forms) > 1:
                yield [Timing(u + _CALL, c, t, is_counted) for (u, c), t in times]


def _promising(usages: dict[Schedule, Usage], machine: Machine, slack: float) -> list[Schedule]:
    scores = {
        s: badness(Estimate(machine.seconds(u), s.compile_seconds)) for s, u in usages.items()
    }
    near = (each for each, score in scores.items() if score <= slack * min(scores.values()))
    return [each for each in near if each.compile_seconds <= _LONGEST_COMPILE_SECONDS]


def _loops(fn: Callable[..., Any], args: Any) -> Iterator[tuple[Jaxpr, Sequence[Any]]]:
    """Each as a program of its own, with the operands that it gets. Python loops are rolled."""
    with mock.patch.object(
        Pipeline, "rewrite", autospec=True, side_effect=lambda _, j, __: j
    ) as spy:
        cliffless.jit(lambda *values: fn(*values)).lower(*args)
    _, traced, lowering = spy.call_args.args
    live = jaxprs.without_dead_code(Pipeline(passes=("reroll",)).rewrite(traced, lowering))
    eqns = list(_opened(foreign.opened(live, Context()).eqns))
    values = Values(producers(eqns), jaxprs.constants_of(live))
    eqns = [as_a_scan(eqn, values) for eqn in eqns]
    loops = [eqn for eqn in eqns if op_of(eqn).kind is Kind.LOOP and not eqn.effects]
    needed = list(dict.fromkeys(var for loop in loops for var in variables(loop.invars)))
    constants = jaxprs.constants_of(live)
    making = jaxprs.new_jaxpr([*constants, *live.invars], needed, eqns)
    given = [*constants.values(), *jax.tree.leaves(args)]
    known = dict(zip(needed, jax.jit(partial(jaxprs.evaluate, making))(given), strict=True))
    for loop in loops:
        alone = jaxprs.alone(loop)
        yield alone, [known[var] for var in alone.invars]


def _opened(eqns: Sequence[Eqn]) -> Iterator[Eqn]:
    for eqn in flatten(eqns, lambda *_: True):
        if eqn.primitive.name != "custom_linear_solve":
            yield eqn
            continue
        out = Builder(eqn)
        for var, result in zip(eqn.outvars, inline(*jaxprs.solver_of(eqn), out.eqns), strict=True):
            out.define(var, result)
        yield from _opened(out.eqns)
