"""A group of equations as kernels: one if it has lanes, and otherwise one for each result."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from cliffless.codegen.call import Plan
from cliffless.codegen.maps import map_plans
from cliffless.compat.jaxprs import Atom, Eqn, Var
from cliffless.jaxpr.atoms import bytes_of, size_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.dataflow import variables
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.ops import Kind, op_of
from cliffless.passes.array_ops.groups import Graph, Seed, is_free
from cliffless.passes.array_ops.parts import Part
from cliffless.passes.array_ops.site import SLOWER, Rewrite, Site
from cliffless.perf import xla_arrays
from cliffless.perf.choice import Candidate, Estimate, badness, choose


class _Kernel(NamedTuple):
    """A group's plans, each with its estimate, and what XLA does with their results."""

    members: Sequence[Part]
    plans: list[tuple[Plan, Estimate]]
    after: list[Eqn]


def fused(graph: Graph, first: Part, seed: Seed, site: Site, tried: set[Eqn]) -> Rewrite | None:
    """None if there is no cliff. Raises `Declined` if there is one, and no kernel cures it."""
    members = graph.grown(first, seed)
    if _as_written(graph, members, seed, site).run_seconds < xla_arrays.LEAST_CLIFF_SECONDS:
        return None
    site.check_kernels()
    reasons = []
    for groups in _divisions(graph, members, first, seed):
        try:
            return _chosen(graph, groups, seed, site)
        except Declined as reason:
            reasons.append(reason)
    tried.update(part.eqn for part in members if is_free(part))
    raise next((each for each in reasons if each.cause != "dependency"), reasons[0])


def _divisions(
    graph: Graph, members: list[Part], first: Part, seed: Seed
) -> Iterator[list[list[Part]]]:
    yield [members]
    if len(cones := list(graph.cones(members, seed.least))) > 1:
        yield cones
    alone = graph.with_makers([first], None if seed.fuses else first)
    if not is_free(first) and alone != members:
        yield [alone]


def _as_written(graph: Graph, members: Sequence[Part], seed: Seed, site: Site) -> Estimate:
    """The time that is lost to cliffs, and the bytes of the temporaries that XLA is sure to store."""
    results, stored = set(graph.results_of(members)), set[Var]()
    defined = {var for part in members for var in part.outvars}
    for part in members:
        large = (var for var in part.outvars if size_of(var) >= seed.least and var not in results)
        is_dear = op_of(part.eqn).cycles > 1
        stored.update(
            v for v in large if not is_free(part) or (is_dear and graph.readers_of(v) > 1)
        )
        stored.update(
            part.outvars if part.eqn.primitive.name == "gather" and part.is_a_view else ()
        )
        if op_of(part.eqn).kind in (Kind.UPDATE, Kind.PRODUCT, Kind.LINEAR_ALGEBRA):
            stored.update(defined.intersection(variables(part.invars)))
    size = sum(map(bytes_of, stored))
    seconds = sum(xla_arrays.cliff_seconds(part.eqn, site.machine) for part in members)
    largest = max(map(bytes_of, stored), default=0)
    return Estimate(seconds + xla_arrays.storing_seconds(size, site.machine), 0, largest)


def _chosen(graph: Graph, groups: list[list[Part]], seed: Seed, site: Site) -> Rewrite:
    """Each group gets its best kernel, and they are judged together."""
    every = [part for part in graph.parts if any(part in group for group in groups)]
    is_whole = len(groups) == 1
    kernels = [
        _planned(group, graph.results_of(group) if is_whole else group[-1].outvars, site)
        for group in groups
    ]
    written = _as_written(graph, every, seed, site)
    plain = (part for part in every if not xla_arrays.cliff_seconds(part.eqn, site.machine))
    seconds = written.run_seconds + sum(
        xla_arrays.least_seconds(p.eqn, site.machine) for p in plain
    )
    best = [min((each for _, each in kernel.plans), key=badness) for kernel in kernels]
    eqns, counted = [], set[Part]()
    plans = []
    for kernel, own in zip(kernels, best, strict=True):
        others = sum(each.run_seconds for each in best) - own.run_seconds
        offers = [
            Candidate(
                "kernel",
                each._replace(run_seconds=each.run_seconds + others),
                lambda plan=plan: plan,  # type: ignore[misc]
                SLOWER,
            )
            for plan, each in kernel.plans
        ]
        kept = sum(map(bytes_of, (*kernel.plans[0][0].inputs, *kernel.plans[0][0].outputs)))
        offers = [
            replace(c, estimate=c.estimate._replace(peak_bytes=c.estimate.peak_bytes + kept))
            for c in offers
        ]
        site.debug(seconds, offers)
        plans.append(choose(Estimate(seconds, 0, written.peak_bytes + kept), offers, site.machine))
    for kernel, plan in zip(kernels, plans, strict=True):
        replaced = [part.eqn for part in kernel.members if part not in counted]
        counted.update(kernel.members)
        eqns += plan.around(site.counted(plan.call(like=kernel.members[-1].eqn), replaced))
        eqns += kernel.after
    count = "one CPU kernel" if is_whole else f"{len(groups)} CPU kernels"
    return Rewrite(eqns, f"{seed.subject} became {count}{plans[0].description}")


def _planned(members: Sequence[Part], results: Sequence[Var], site: Site) -> _Kernel:
    inside: list[Eqn] = []
    after: list[Eqn] = []
    outputs = list(results)
    for part in members:
        if part.inside is None:
            inside.append(part.eqn)
            continue
        out, later = Builder(part.eqn), Builder(part.eqn)
        values: Sequence[Atom] = out.apply_many(part.inside, *part.invars)
        if part.after is not None:
            outputs = [var for var in outputs if var not in part.outvars] + variables(values)
            values = later.apply_many(part.after, *values, *part.late)
        for var, value in zip(part.outvars, values, strict=True):
            (out if part.after is None else later).define(var, value)
        inside += out.eqns
        after += later.eqns
    if not outputs:
        raise SLOWER
    return _Kernel(members, [*map_plans(inside, outputs, site.context, site.machine)], after)
