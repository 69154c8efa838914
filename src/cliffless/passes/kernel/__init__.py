"""The `kernel` pass: a loop becomes one generated function.

    scan(lambda h, x: (tanh(x + w * h),) * 2, h0, xs)   ->   cliffless_kernel(w, h0, xs)

`cpu` and `gpu` plan for their targets. `shards` first cuts a sharded loop down to one device's
lanes. Each lists its preconditions.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from cliffless.codegen.call import Plan, Replacement
from cliffless.codegen.region import Neighbourhood
from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Eqn, Jaxpr, Var, with_eqns, with_replaced
from cliffless.counting.kernels import with_own_cost
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import live_eqns
from cliffless.jaxpr.findings import Declined, Finding
from cliffless.jaxpr.scans import Scan
from cliffless.jaxpr.sharding import Placement, Splits
from cliffless.jaxpr.sources import source_of
from cliffless.jaxpr.subjects import Subject
from cliffless.passes import small_ops
from cliffless.passes.forms import (
    FEWEST_STEPS,
    describe_scan,
    unroll_against_launches,
    unrolling_is_a_cliff,
)
from cliffless.passes.kernel.availability import check_may_be_a_kernel
from cliffless.passes.kernel.counted import as_a_scan
from cliffless.passes.kernel.cpu import plan_cpu_kernels
from cliffless.passes.kernel.gpu import plan_gpu_kernels
from cliffless.passes.kernel.interpreted import with_interpreters_opened
from cliffless.passes.kernel.separate import can_copy_rows, separate_rows, with_rows_apart
from cliffless.passes.kernel.shards import per_shard
from cliffless.passes.kernel.unreached import unreached_loops
from cliffless.passes.kernel.variants import Family, Variants, calls_of, families_of
from cliffless.perf.effort import effort_of

_SMALL_LOOP = 600  # equations, in all its steps


def _is_a_loop(eqn: Eqn) -> bool:
    """A short unrolled scan is straight-line code, which XLA fuses with its neighbours."""
    if eqn.primitive.name == "scan":
        return not Scan(eqn).fully_unrolled or unrolling_is_a_cliff(Scan(eqn))
    return eqn.primitive.name == "while"


def _applied(subject: Subject, loop: Eqn, kind: str, detail: str) -> Finding:
    """Only a library's loop can be minor, so the user's own are not walked for their size."""
    return subject.applied(kind, detail, is_small=subject.is_internal and _is_small(loop))


def _is_small(loop: Eqn) -> bool:
    """As a binary search is."""
    if loop.primitive.name != "scan":
        return False
    scan = Scan(loop)
    return scan.length * effort_of(scan.body.eqns).equations <= _SMALL_LOOP


def run(jaxpr: Jaxpr, context: Context) -> tuple[Jaxpr, list[Finding]]:
    jaxpr = with_interpreters_opened(jaxpr, context)
    loops = list(filter(_is_a_loop, jaxpr.eqns))
    replace_loops = _run_per_shard if context.partitioned else _run_on_one_device
    rewritten, findings = replace_loops(jaxpr, loops, context) if loops else (jaxpr, [])
    if loops and can_copy_rows(context) and (apart := separate_rows(rewritten)):
        rewritten = with_rows_apart(rewritten, apart)
        detail = "each step's separate arrays are copied by a CPU kernel"
        findings += [Finding("kernel", True, source_of([loop]), detail) for loop in apart]
    return rewritten, [*findings, *unreached_loops(jaxpr, context)]


def _run_on_one_device(
    jaxpr: Jaxpr, loops: list[Eqn], context: Context
) -> tuple[Jaxpr, list[Finding]]:
    if context.gpu is not None:
        return _with_kernels(jaxpr, loops, context, plan_gpu_kernels)
    findings, alone = list[Finding](), replace(context, donated=frozenset())
    for family in families_of(loops):
        try:
            replacement = family.plan(alone)
        except Declined:
            continue
        if replacement is not None:
            calls, found = _with_one_kernel(family, replacement, alone)
            jaxpr, findings = with_replaced(jaxpr, calls), findings + found
            loops = [loop for loop in loops if loop not in family.loops]
    jaxpr, found = _with_kernels(jaxpr, loops, context, plan_cpu_kernels)
    return jaxpr, findings + found


def _with_one_kernel(
    family: Family, replacement: Replacement, context: Context
) -> tuple[dict[Eqn, list[Eqn]], list[Finding]]:
    """For loops that would not repay a kernel each. Those that cannot share one stay with XLA."""
    sharing, source = family.sharing(replacement.plans.values()), source_of([family.largest])
    calls, findings = {}, list[Finding]()
    if len(sharing) > 1:
        widest = family.widest
        kernel, findings = _with_kernels(widest, widest.eqns, context, lambda *_: replacement)
        calls = calls_of(kernel, sharing)
        detail = f"{len(calls)} loops that differ in a size share one kernel"
        findings.append(Finding("kernel", True, source, detail))
    if left := len(family.loops) - len(calls):
        detail = f"{left} loops differ in a size, and would not repay a kernel each"
        findings.append(Finding("kernel", False, source, detail, "code_size"))
    return calls, findings


def _with_kernels(
    jaxpr: Jaxpr,
    loops: list[Eqn],
    context: Context,
    plan_kernels: Callable[[Eqn, Neighbourhood, Context], Replacement],
) -> tuple[Jaxpr, list[Finding]]:
    neighbourhood = Neighbourhood(jaxpr, context)
    calls: dict[Eqn, Eqn] = {}
    findings = []
    planned: dict[Eqn, Plan] = {}
    parts: dict[Eqn, Sequence[Eqn]] = {}
    unrolled: dict[Eqn, Eqn] = {}
    variants = Variants()
    for loop in loops:
        subject, counted = Subject.of(loop), as_a_scan(loop, neighbourhood.values)
        if counted is not loop and counted.params["length"] <= 1:
            continue  # XLA inlines it
        try:
            variants.check(loop)
            if counted is not loop and counted.params["length"] >= FEWEST_STEPS:
                replacing, plans = plan_kernels(
                    counted, neighbourhood.replacing(loop, [counted]), context
                )
            else:
                replacing, plans = plan_kernels(loop, neighbourhood, context)
            calls |= {part: plan.call(like=loop) for part, plan in plans.items()}
        except Declined as reason:
            variants.decline(loop, reason)
            findings.append(subject.declined("kernel", reason))
            if (unroll := unroll_against_launches(loop, context)) > 1:
                unrolled[loop] = Scan(loop).with_unroll(unroll)
                detail = f"launches dominate, so the loop became {describe_scan(unroll)}"
                findings.append(_applied(subject, loop, "reroll", detail))
            continue
        parts[loop], (plan, *_) = replacing, plans.values()
        planned |= plans
        neighbourhood.written_by_kernel(var for each in plans.values() for var in each.outputs)
        findings.append(_applied(subject, loop, "kernel", plan.description))
        findings += [small_ops.finding_for(plan.expanded, subject)] if plan.expanded else []
    if not calls and not unrolled:
        return jaxpr, findings
    jaxpr = with_replaced(jaxpr, parts)
    # A transpose or unstack whose results a kernel now writes has to go.
    written = {var for call in calls.values() for var in call.outvars}
    kept = [eqn for eqn in jaxpr.eqns if eqn in calls or written.isdisjoint(eqn.outvars)]

    def with_calls(calls: dict[Eqn, Eqn]) -> list[Eqn]:
        each = (planned[eqn].around(calls[eqn]) if eqn in calls else [eqn] for eqn in kept)
        return live_eqns([eqn for eqns in each for eqn in eqns], jaxpr.outvars)

    marked = with_calls(_with_costs(jaxpr, calls, set(with_calls(calls))))
    return with_eqns(jaxpr, [unrolled.get(eqn, eqn) for eqn in marked]), findings


def _run_per_shard(jaxpr: Jaxpr, loops: list[Eqn], context: Context) -> tuple[Jaxpr, list[Finding]]:
    """A loop is put under `shard_map` only if it then becomes a kernel."""
    assert context.split_axes is not None
    local = replace(context, shardings=None, split_axes=None, donated=frozenset())
    neighbourhood, splits = Neighbourhood(jaxpr, context), Splits(jaxpr, context.split_axes)
    placed: dict[Var, Placement] = {}
    replaced: dict[Eqn, list[Eqn]] = {}
    findings = []
    for loop in loops:
        subject = Subject.of(loop)
        try:
            check_may_be_a_kernel(loop, local)
            form = per_shard(loop, neighbourhood, splits, context)
            mapped, detail = _with_kernel(form.mapped, local)
        except Declined as reason:
            findings.append(subject.declined("kernel", reason))
            continue
        replaced[loop] = [mapped if eqn is form.mapped else eqn for eqn in form.eqns]
        placed |= form.placements
        splits = Splits(jaxpr, context.split_axes, placed)
        detail = f"on each of {form.shards} shards, {detail}"
        findings.append(_applied(subject, loop, "kernel", detail))
        findings += [small_ops.finding_for(form.expanded, subject)] if form.expanded else []
    return with_replaced(jaxpr, replaced), findings


def _with_kernel(mapped: Eqn, context: Context) -> tuple[Eqn, str]:
    """The `shard_map` with its one loop as a kernel, and what was done."""
    body = mapped.params["jaxpr"]
    for eqn in body.eqns:
        eqn.source_info = mapped.source_info
    with jaxprs.inside_shard_map(mapped):
        rewritten, (finding, *_) = run(body, context)
    if finding.cause:
        raise Declined(finding.cause, finding.detail)
    return jaxprs.with_jaxpr_swapped(mapped, body, rewritten), finding.detail


def _with_costs(jaxpr: Jaxpr, calls: dict[Eqn, Eqn], live: set[Eqn]) -> dict[Eqn, Eqn]:
    """Each loop's call, marked with the work of the loop and of the equations that it took over."""
    marked, replaced = {}, []
    for eqn in jaxpr.eqns:
        if eqn not in live:
            replaced.append(eqn)
        if eqn in calls:
            marked[eqn] = with_own_cost(calls[eqn], "loop", replaced, jaxpr)
            replaced = []
    return marked
