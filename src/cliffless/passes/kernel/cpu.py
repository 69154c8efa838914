"""Whether a loop becomes a CPU kernel, and which.

Preconditions, beyond those of `availability`:
1. Each primitive and type in the body has a rule, a routine, or a stand-in that has (`support`).
2. No matrix product is so large that only XLA's library does it well.
3. Some schedule is expected to be no worse than XLA's loop (`choose`).
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from cliffless.codegen.call import Plan, Replacement, cpu_launch, describe
from cliffless.codegen.cpu.emitter import routine_of
from cliffless.codegen.cpu.host import host
from cliffless.codegen.cpu.schedule import Schedule, schedules
from cliffless.codegen.llvm.scalar import LIBRARY_FUNCTIONS
from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.opening import opened
from cliffless.codegen.lower.overwriting import overwriting
from cliffless.codegen.lower.places import scalars_in
from cliffless.codegen.lower.program import Body, Call, every_node, name_of
from cliffless.codegen.lower.support import screen
from cliffless.codegen.lower.tidying import tidied
from cliffless.codegen.lower.translator import translations
from cliffless.codegen.lower.untying import untie
from cliffless.codegen.region import Neighbourhood, Region, Result
from cliffless.codegen.vectorising import vectorised
from cliffless.codegen.verify import verify
from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Var
from cliffless.counting.model.trips import most_trips
from cliffless.jaxpr.atoms import bytes_of, shape_of, size_of
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import variables
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.ops import MATHS
from cliffless.jaxpr.primitives import sides_of
from cliffless.jaxpr.scans import Scan
from cliffless.passes.kernel import plan
from cliffless.passes.kernel.availability import check_may_be_a_kernel
from cliffless.passes.kernel.rounds import in_rounds
from cliffless.perf import xla
from cliffless.perf.choice import Candidate, Estimate
from cliffless.perf.effort import is_elementwise
from cliffless.perf.machine import ASSUMED_TRIPS, Machine, Usage, machine_for

_too_short = partial(Declined, "too_small", "it is short, and a call slows the loop around it")
_STEPS_OF_AN_INNER_WHILE = 4  # it is often over at once, as those of NUTS's tree building are
_LARGE_MATRIX_BYTES, _LARGE_SIDE, _LARGE_MULTIPLIES = 2**19, 64, 2**20
_MOST_SHAPES = 16
# With a call in it, XLA does not compile a loop as one function, and hands steps between threads.
_SECONDS_IN_A_LOOP = 25e-6


class Options(NamedTuple):
    """The ways to run one loop as a kernel, each with its operands."""

    loop: Eqn
    region: Region
    body: Body
    expanded: Sequence[Eqn]
    around: Callable[[Eqn], Sequence[Eqn]]
    schedules: dict[Schedule, list[Atom]]


def plan_cpu_kernels(loop: Eqn, around: Neighbourhood, context: Context) -> Replacement:
    """Plans the loop's kernels without compiling them, or raises `Declined`."""
    check_may_be_a_kernel(loop, context)
    is_inner_while = context.in_loop and loop.primitive.name == "while"
    if is_inner_while and most_trips(loop) in (0, 1):
        raise _too_short()
    machine = machine_for("cpu", host().vector_bytes)
    whole, step = options_for(loop, around, context, machine), xla.step_of(loop, machine)
    share = _STEPS_OF_AN_INNER_WHILE / ASSUMED_TRIPS if is_inner_while else 1
    toll = _SECONDS_IN_A_LOOP * (context.in_loop and not step.calls_a_library)

    def offered(options: Options) -> Iterator[Candidate[Plan]]:
        kept = sum(map(bytes_of, (*loop.invars, *options.region.outputs)))
        for each in options.schedules:
            seconds = share * machine.seconds(usage_of(options, each))
            estimate = Estimate(seconds + toll, each.compile_seconds, kept + each.workspace_bytes)
            reason = _too_short() if toll > seconds else _why_slower(options, each, step)
            yield Candidate("kernel", estimate, partial(plan_of, options, each, context), reason)

    offers = {loop: list(offered(whole))}
    if parts := _by_shape(loop, whole.region):
        apart = around.replacing(loop, parts)
        split = {part: list(offered(options_for(part, apart, context, machine))) for part in parts}
        offers = min(offers, split, key=plan.seconds_of)
    seconds = share * machine.seconds(xla.usage_as_written(loop, step, machine))
    written = Estimate(seconds, peak_bytes=plan.bytes_as_written(loop, whole.body))
    return Replacement(list(offers), plan.chosen(written, offers, machine, context.in_loop))


def supports(loop: Eqn, context: Context) -> bool:
    """Whether CPU kernels have its primitives and types, which is quick to find out."""
    try:
        check_may_be_a_kernel(loop, context)
        screen([loop], context, _check_product)
        list(map(scalars_in, loop.outvars))
    except Declined:
        return False
    return context.platform == "cpu"


def kernel_for(scan: Scan, context: Context) -> float | None:
    """The run time of the kernel that the scan would get by itself, if it would get one."""
    if context.platform != "cpu":
        return None
    around = Neighbourhood(jaxprs.alone(scan.eqn), replace(context, donated=frozenset()))
    try:
        _, plans = plan_cpu_kernels(scan.eqn, around, context)
    except Declined:
        return None
    return sum(each.seconds for each in plans.values())


def options_for(loop: Eqn, around: Neighbourhood, context: Context, machine: Machine) -> Options:
    region = around.with_neighbours(loop)
    body, expanded = opened(region, context, _check_product)
    if (untied := untie(body)) is not None and not untied.holds_in(Lanes(body)):
        body, untied = opened(region, context)[0], None
    placed: Callable[[Eqn], Sequence[Eqn]] = partial(_after_its_callbacks, body)
    if untied and (rounds := untied.rounds):
        placed = partial(in_rounds, loop, region, rounds)
        results = [Result(var, (var,)) for var in variables(body.results)]
        region = Region({}, results, reusable=frozenset(rounds.carries))
    found = {
        schedule: translation.operands
        for translation in translations(region, tidied(body, "cpu"), context.strict)
        for schedule in schedules(vectorised(overwriting(translation, region)), machine)
    }
    return Options(loop, region, body, expanded, placed, found)


def _after_its_callbacks(body: Body, call: Eqn) -> list[Eqn]:
    calls = (node for node in every_node(body.nodes) if isinstance(node, Call))
    return [*(each.index for each in calls if each.index), call]


def usage_of(options: Options, schedule: Schedule) -> Usage:
    return schedule.usage + xla.streaming(options.loop) * (1 / schedule.speed_up)


def plan_of(options: Options, schedule: Schedule, context: Context) -> Plan:
    if context.strict:
        verify(schedule.kernel)
    lanes = math.prod(axis.extent for axis in schedule.kernel.lanes)
    threads = ", on XLA's thread pool" * (schedule.shares > 1)
    return Plan(
        options.schedules[schedule],
        options.region.outputs,
        schedule.kernel.aliases,
        lambda: cpu_launch(routine_of(schedule)),
        f"{describe(options.loop, lanes)} CPU kernel{threads}",
        schedule.workspace_bytes,
        options.expanded,
        options.around,
        seconds=schedule.machine.seconds(usage_of(options, schedule)),
        compile_seconds=schedule.compile_seconds,
    )


def _by_shape(loop: Eqn, region: Region) -> list[Eqn]:
    """An elementwise scan whose results differ in shape, as one scan for each shape."""
    if loop.primitive.name != "scan" or not is_elementwise(Scan(loop).body):
        return []
    groups: defaultdict[tuple[int, ...], list[Var]] = defaultdict(list)
    for var in dict.fromkeys(result.value for result in region.results):
        shape = shape_of(var)[var in Scan(loop).stacked :]
        groups[tuple(size for size in shape if size > 1)].append(var)
    scalars = groups.pop((), [])
    if not 1 < len(groups) <= _MOST_SHAPES:
        return []
    first, *others = groups.values()
    return [jaxprs.with_results(loop, wanted) for wanted in ([*first, *scalars], *others)]


def _why_slower(options: Options, schedule: Schedule, step: xla.Step) -> Declined:
    usage, seconds = schedule.usage, schedule.machine.seconds
    in_functions = Usage({name: usage[name] for name in ("kernel maths call", "lone function")})
    functions = (node for node in every_node(options.body.nodes) if name_of(node) in MATHS)
    if 2 * seconds(in_functions) > seconds(usage) and (calls := list(functions)):
        worst = max(calls, key=lambda n: (name_of(n) in LIBRARY_FUNCTIONS, size_of(n.outvars[0])))
        return Declined("slow_function", f"XLA computes `{name_of(worst)}` faster here")
    if step.is_threaded and not step.is_one_function:
        return Declined("large_step", "the steps are large, and XLA spreads each over its threads")
    return Declined("slower", "XLA's own loop is expected to be faster")


def _check_product(product: Eqn) -> None:
    """A batch of small products is not a large one, nor is a small matrix applied to many rows."""
    terms, short, long, matrix_bytes = sides_of(product)
    exceeds_cache = min(terms, long) >= _LARGE_SIDE and matrix_bytes >= _LARGE_MATRIX_BYTES
    is_busy = terms * short * long >= _LARGE_MULTIPLIES
    if exceeds_cache or (is_busy and sorted((terms, short, long))[1] > _LARGE_SIDE):
        raise Declined("large_product", plan.LARGE_PRODUCT)
