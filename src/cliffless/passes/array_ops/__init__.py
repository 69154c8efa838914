"""The `array_ops` pass: an operation on whole arrays that XLA's CPU code does badly gets a kernel.

    (p[:, None] - p[None]) ... .sum(1)   ->   one kernel, which stores nothing of size n×n
    sort(x), cumsum(x), isin(x, y)       ->   a routine that is generated for those sizes

`groups` and `fusing` make a kernel of any equations around a cliff. The other rules each call one
routine, or write a portable form.

Preconditions:
1. The target is a CPU, and the arrays are on one device or inside `shard_map`.
2. XLA would take long enough to repay making a kernel. Otherwise there is no finding.
3. Kernels have its primitives and types.
4. A kernel is expected to be faster than XLA at its best, in no more memory.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from cliffless.codegen.cpu.host import host
from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Eqn, Jaxpr
from cliffless.compat.kernel_call import kernel_call_p
from cliffless.compat.sources import at_line_of
from cliffless.jaxpr import calls
from cliffless.jaxpr.atoms import size_of
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import in_dependency_order, live_eqns, producers, read_past_copies
from cliffless.jaxpr.findings import Declined, Finding
from cliffless.jaxpr.ops import ORDERING, Kind, named, op_of
from cliffless.jaxpr.sources import source_of
from cliffless.jaxpr.subjects import Subject
from cliffless.jaxpr.values import Values
from cliffless.passes.array_ops import fusing, groups, portable, prefixes, sets, sorting
from cliffless.passes.array_ops.groups import Graph
from cliffless.passes.array_ops.site import Rewrite, Site
from cliffless.passes.kernel.availability import cpu_kernels_can_run
from cliffless.perf.machine import Machine, machine_for
from cliffless.perf.xla_arrays import LEAST_CLIFF_SECONDS, cliff_seconds

NAME = "array_ops"
_SMALL_CALL = 100  # equations
_MARGIN = 1.2  # so that a kernel repays its making

_Rule = Callable[[Eqn, Site], Rewrite | None]
_Attempts = Iterator[tuple[Eqn, Callable[[], Rewrite | None]]]

# These come first: they are portable, or end chains that other rules would take one by one.
_IDIOMS: dict[str, _Rule] = {
    "cumsum": prefixes.compacted,
    **dict.fromkeys(("reduce_or", "reduce_and"), sets.looked_up),
    **dict.fromkeys(named(Kind.SEARCH), portable.searched_by_slices),
    "scatter-add": portable.counted_by_comparing,
}
_ROUTINES: dict[str, _Rule] = {
    **dict.fromkeys(ORDERING, sorting.sorted_by_kernel),
    **dict.fromkeys((*named(Kind.CUMULATIVE), "cumlogsumexp"), prefixes.running_total),
}


def run(jaxpr: Jaxpr, context: Context) -> tuple[Jaxpr, list[Finding]]:
    # The equations of an inlinable body were seen from its caller, with their neighbours.
    if context.platform != "cpu" or context.inlinable or not holds_a_suspect(jaxpr):
        return jaxpr, []

    def opens(_: Eqn, body: Jaxpr) -> bool:
        return len(body.eqns) <= _SMALL_CALL or holds_a_suspect(body)

    machine = machine_for("cpu", host().vector_bytes if cpu_kernels_can_run(context) else 32)
    machine = replace(machine, margin=_MARGIN)
    eqns = read_past_copies(list(calls.flatten(jaxpr.eqns, opens)), jaxpr.outvars)
    findings: list[Finding] = []
    for attempts in (_at_idioms, _at_cliffs):
        tried: set[Eqn] = set()
        while True:
            flat = jaxprs.with_eqns(jaxpr, eqns)
            site = Site(flat, Values(producers(eqns), jaxprs.constants_of(jaxpr)), context, machine)
            if (rewrite := _first_applied(attempts(site, tried), tried, findings)) is None:
                break
            tried.update(rewrite.eqns)
            eqns = _with(rewrite, flat)
    return flat if any(each.applied for each in findings) else jaxpr, findings


def _first_applied(attempts: _Attempts, tried: set[Eqn], findings: list[Finding]) -> Rewrite | None:
    for eqn, attempt in attempts:
        tried.add(eqn)
        try:
            if (rewrite := attempt()) is not None:
                findings.append(Finding(NAME, True, source_of([eqn]), rewrite.detail))
                return rewrite._replace(eqns=[_placed(each, eqn) for each in rewrite.eqns])
        except Declined as reason:
            findings.append(Subject.of(eqn).declined(NAME, reason))
    return None


def _placed(new: Eqn, cliff: Eqn) -> Eqn:
    """A kernel may cover several lines. Its time and its finding belong together."""
    return at_line_of(new, cliff) if new.primitive is kernel_call_p else new


def _at_idioms(site: Site, tried: set[Eqn]) -> _Attempts:
    for eqn in site.jaxpr.eqns:
        if eqn not in tried and (rule := _IDIOMS.get(eqn.primitive.name)):
            yield eqn, partial(rule, eqn, site)


def _at_cliffs(site: Site, tried: set[Eqn]) -> _Attempts:
    graph = Graph(site.jaxpr.eqns, site.jaxpr.outvars, site.values, site.context)
    for part in (part for part in graph.parts if part.eqn not in tried):
        is_slow = site.is_a_cliff([part.eqn])
        if (seed := graph.seed_at(part, is_slow)) is not None:
            yield part.eqn, partial(fusing.fused, graph, part, seed, site, tried)
        elif is_slow and (rule := _ROUTINES.get(part.eqn.primitive.name)):
            yield part.eqn, partial(rule, part.eqn, site)


def _with(rewrite: Rewrite, jaxpr: Jaxpr) -> list[Eqn]:
    defined = producers(rewrite.eqns)
    is_kept = [defined.keys().isdisjoint(eqn.outvars) for eqn in jaxpr.eqns]
    at = is_kept.index(False)
    later = [eqn for eqn, kept in zip(jaxpr.eqns[at:], is_kept[at:], strict=True) if kept]
    eqns = [*jaxpr.eqns[:at], *rewrite.eqns, *later]
    ordered = in_dependency_order(eqns)
    assert len(ordered) == len(eqns)
    return live_eqns(ordered, jaxpr.outvars)


def holds_a_suspect(jaxpr: Jaxpr) -> bool:
    """A quick test of its equations and of its calls', each by itself."""
    machine = machine_for("cpu")
    return any(_is_a_suspect(eqn, machine) for eqn in calls.distinct_eqns(jaxpr))


def _is_a_suspect(eqn: Eqn, machine: Machine) -> bool:
    """It is a cliff by itself, or it makes a large array from smaller ones, as pairs start."""
    if op_of(eqn).kind is Kind.ELEMENTWISE or eqn.primitive.name in ("broadcast_in_dim", "gather"):
        size, largest = size_of(eqn.outvars[0]), max(map(size_of, eqn.invars))
        return size >= groups.FEWEST_PAIRS and 1 < largest < size
    return cliff_seconds(eqn, machine) >= LEAST_CLIFF_SECONDS
