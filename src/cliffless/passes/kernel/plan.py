"""Whether a scan over independent lanes becomes a kernel, and which.

Preconditions, beyond those of `availability`:
1. The body has only elementwise primitives and views, on types that kernels support.
2. The lanes are independent.
3. The kernel is expected to be faster, and compiles quickly.
"""

import math

from cliffless.codegen import ir
from cliffless.codegen.call import Plan, cpu_launch, describe_on_cpu
from cliffless.codegen.cpu.handler import handler_module
from cliffless.codegen.cpu.host import host
from cliffless.codegen.cpu.schedule import Schedule, schedule
from cliffless.codegen.lower import scans
from cliffless.codegen.lower.opening import TOO_LARGE
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.scans import Scan
from cliffless.passes.kernel.availability import (
    SECONDS_IN_A_LOOP,
    TOO_SHORT,
    check_may_be_a_kernel,
)

_MOST_STATEMENTS = 3000
_MOST_NESTS = 16
_MOST_REPEATED_WORK = 2


def plan_kernel(scan: Scan, around: scans.Surroundings, context: Context) -> Plan:
    """Raises `Declined` with the precondition that does not hold. Compiles nothing."""
    check_may_be_a_kernel(scan.eqn, context)
    kernel, inputs = scans.translate(scan, around)
    statements = sum(1 for nest in kernel.nests for _ in ir.walk(nest.body))
    if statements > _MOST_STATEMENTS or len(kernel.nests) > _MOST_NESTS:
        raise Declined("code_size", TOO_LARGE)
    schedules = [schedule(nest, host().vector_bytes) for nest in kernel.nests]
    _check_that_it_pays(schedules, context)
    count = sum(math.prod(axis.extent for axis in nest.lanes) for nest in kernel.nests)
    return Plan(
        inputs,
        [var for result in around.results for var in result.parts],
        kernel.aliases,
        lambda: cpu_launch(handler_module(kernel, schedules)),
        describe_on_cpu(scan.eqn, count, any(plan.is_threaded for plan in schedules)),
    )


def becomes_a_kernel(scan: Scan, context: Context) -> bool:
    """Whether the scan qualifies for this kind by itself, before its surroundings are known."""
    if context.platform != "cpu":
        return False
    results = [scans.Result(position, (var,)) for position, var in enumerate(scan.eqn.outvars)]
    try:
        plan_kernel(scan, scans.Surroundings(results), context)
    except Declined:
        return False
    return True


def _check_that_it_pays(schedules: list[Schedule], context: Context) -> None:
    seconds = sum(plan.seconds for plan in schedules)
    if context.in_loop and seconds < SECONDS_IN_A_LOOP:
        raise Declined("too_small", TOO_SHORT)
    if sum(plan.seconds * plan.repeated_work for plan in schedules) > _MOST_REPEATED_WORK * seconds:
        raise Declined("slower", "each lane would repeat work that XLA does once")
