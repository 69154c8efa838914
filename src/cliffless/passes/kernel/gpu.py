"""Whether a loop becomes a GPU kernel, and which.

Preconditions, beyond those of `availability`:
1. Each primitive and type in the body has a rule, or an expansion into those that do (`support`).
2. A layout fits the device's registers, shared memory and grid, and needs little more memory.
3. It is expected to take clearly less time than XLA's launches (`choose`). If a sum over
   the batch is what slows it, that sum may get a kernel of its own (`fission`).
4. A kernel has given the right answer on the device, if there is one (`self_check`).
5. The assembler fits it in the registers. If the fastest layout spills, the next is tried.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from cliffless.codegen.call import Plan, Replacement, describe
from cliffless.codegen.gpu import launching
from cliffless.codegen.gpu.estimate import seconds_of, team_estimate
from cliffless.codegen.gpu.layout import Layout
from cliffless.codegen.gpu.layouts import MOST_ARGUMENTS, MOST_BLOCKS, layouts
from cliffless.codegen.gpu.self_check import check_device
from cliffless.codegen.lower.opening import opened
from cliffless.codegen.lower.program import Body
from cliffless.codegen.lower.tidying import tidied
from cliffless.codegen.lower.translator import translations
from cliffless.codegen.region import Neighbourhood, Region
from cliffless.codegen.verify import verify
from cliffless.compat.jaxprs import Eqn
from cliffless.jaxpr.atoms import argument_bytes, bytes_of
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import live_eqns, variables
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.primitives import sides_of
from cliffless.jaxpr.scans import Scan
from cliffless.passes.kernel import plan
from cliffless.passes.kernel.availability import check_may_be_a_kernel
from cliffless.passes.kernel.fission import with_sums_apart
from cliffless.perf import xla
from cliffless.perf.choice import TOO_LARGE, Candidate, Estimate
from cliffless.perf.machine import machine_for

_MOST_CODE = 20_000
_LARGE_MATRIX_BYTES, _LARGE_SIDE = 2**20, 64
_LARGE_STEPS = "the steps are large, and XLA can spread each over the whole GPU"


def plan_gpu_kernels(loop: Eqn, around: Neighbourhood, context: Context) -> Replacement:
    """Plans and assembles the loop's kernels, or raises `Declined`."""
    check_may_be_a_kernel(loop, context)
    machine = machine_for("gpu")

    def prepared(part: Eqn, around: Neighbourhood) -> tuple[Region, Body, Sequence[Eqn]]:
        region = around.alone(part)
        body, expanded = opened(region, context, _check_product)
        return region, tidied(body, "gpu"), expanded

    region, body, expanded = prepared(loop, around)
    seconds = xla.seconds_as_written(loop, machine)
    written = Estimate(seconds, peak_bytes=plan.bytes_as_written(loop, body))
    try:
        whole = {loop: offered(loop, region, body, expanded, context)}
        return Replacement([loop], plan.chosen(written, whole, machine, context.in_loop))
    except Declined:
        is_scan = loop.primitive.name == "scan"
        if not is_scan or (eqns := with_sums_apart(Scan(loop), around, context)) is None:
            raise
    around = around.replacing(loop, eqns)
    main, *sums = scans = [eqn for eqn in eqns if eqn.primitive.name == "scan"]
    parts = {scan: offered(scan, *prepared(scan, around), context) for scan in scans}
    # The parts' further operands and results are what `with_sums_apart` has found room for.
    further = max(0, max(map(argument_bytes, scans)) - argument_bytes(loop))
    written = written._replace(peak_bytes=written.peak_bytes + further)
    plans = plan.chosen(written, parts, machine, context.in_loop)
    more = f", and then {len(sums)} more for the sums over its lanes"
    described = replace(plans[main], description=plans[main].description + more)
    return Replacement(eqns, {**plans, main: described})


def offered(
    loop: Eqn, region: Region, body: Body, expanded: Sequence[Eqn], context: Context
) -> list[Candidate[Plan]]:
    """A candidate for each layout that is within the device's limits. Compiles nothing."""
    before = _left_to_xla(body)
    operands = {
        layout: translation.operands
        for translation in translations(region, body, context.strict)
        for layout in layouts(translation.kernel)
    }
    made = [var for eqn in before for var in eqn.outvars]
    kept = argument_bytes(loop) + sum(map(bytes_of, made))

    def build(layout: Layout) -> Plan:
        assert context.gpu is not None
        if context.strict:
            verify(replace(layout.kernel, body=layout.body))
        check_device(context.gpu)
        launch = launching.launch(layout, context.gpu)
        return Plan(
            operands[layout],
            loop.outvars,
            layout.kernel.aliases,
            lambda: launch,
            _describe(loop, layout),
            layout.workspace_bytes,
            expanded,
            lambda call: [*before, call],
        )

    return [
        Candidate(
            "kernel",
            Estimate(seconds_of(layout), peak_bytes=kept + layout.workspace_bytes),
            partial(build, layout),
            Declined("large_step", _LARGE_STEPS),
        )
        for layout in within_limits(list(operands))
    ]


def within_limits(fitting: list[Layout]) -> list[Layout]:
    """The layouts that a device can run. Raises `Declined` with the last one's limit."""
    for holds, otherwise in (
        (lambda _: True, "a step's scalars do not fit in the registers"),
        (lambda each: each.arguments <= MOST_ARGUMENTS, "the kernel would have too many arguments"),
        (lambda each: each.blocks <= MOST_BLOCKS, "the grid would have too many blocks"),
        (lambda each: team_estimate(each).code_size <= _MOST_CODE, TOO_LARGE),
    ):
        if not (fitting := list(filter(holds, fitting))):
            raise Declined("code_size" if otherwise == TOO_LARGE else "device_limit", otherwise)
    return fitting


def _check_product(product: Eqn) -> None:
    sides = sides_of(product)
    if min(sides.terms, sides.long) >= _LARGE_SIDE and sides.matrix_bytes >= _LARGE_MATRIX_BYTES:
        raise Declined("large_product", plan.LARGE_PRODUCT)


def _left_to_xla(body: Body) -> list[Eqn]:
    """Takes out the copies of weights, which each block would otherwise make for itself."""
    others = {var for node in body.nodes if not isinstance(node, Eqn) for var in node.outvars}
    eqns = []
    for node in body.nodes:
        if isinstance(node, Eqn) and others.isdisjoint(variables(node.invars)):
            eqns.append(node)
        else:
            others.update(node.outvars)
    before = live_eqns(eqns, [eqn.outvars[0] for eqn in eqns if eqn in body.laid_out])
    body.nodes = [node for node in body.nodes if node not in before]
    return before


def _describe(loop: Eqn, layout: Layout) -> str:
    team = "a thread" if layout.team == 1 else f"a block of {layout.team} threads"
    return f"{describe(loop, layout.lanes)} GPU kernel, with {team}" + " each" * (layout.lanes > 1)
