"""A group of equations as kernels: one if it has lanes, and otherwise one for each result."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from cliffless.codegen.call import Plan
from cliffless.codegen.maps import map_plans
from cliffless.compat.jaxprs import Atom, Eqn, Var
from cliffless.jaxpr.atoms import bytes_of, size_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.dataflow import variables
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.ops import MATHS, Kind, op_of
from cliffless.passes.array_ops.groups import Graph, Seed, is_free
from cliffless.passes.array_ops.parts import Part
from cliffless.passes.array_ops.site import SLOWER, Rewrite, Site
from cliffless.passes.kernel.plan import chosen
from cliffless.perf import xla_arrays
from cliffless.perf.choice import Candidate, Estimate


class _Kernel(NamedTuple):
    """A group's plans, each with its estimate, and what XLA does with their results."""

    members: Sequence[Part]
    plans: list[tuple[Plan, Estimate]]
    after: list[Eqn]

    @property
    def argument_bytes(self) -> int:
        plan = self.plans[0][0]
        return sum(map(bytes_of, {id(x): x for x in (*plan.inputs, *plan.outputs)}.values()))

    def candidates(self, kept_bytes: int) -> Iterator[Candidate[Plan]]:
        for plan, estimate in self.plans:
            whole = estimate._replace(peak_bytes=estimate.peak_bytes + kept_bytes)
            yield Candidate("kernel", whole, partial(replace, plan), SLOWER)


def fused(graph: Graph, first: Part, seed: Seed, site: Site, tried: set[Eqn]) -> Rewrite | None:
    """None if there is no cliff. Raises `Declined` if there is one, and no kernel cures it."""
    members = graph.grown(first, seed)
    if _lost_seconds(graph, members, seed, site) < xla_arrays.LEAST_CLIFF_SECONDS:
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


def _stored_by_xla(graph: Graph, members: Sequence[Part], seed: Seed) -> set[Var]:
    """The large temporaries that it does not fuse away."""
    stored, defined = set[Var](), {var for part in members for var in part.outvars}
    for part in members:
        op, large = op_of(part.eqn), (v for v in part.outvars if size_of(v) >= seed.least)
        is_fused = is_free(part) and not (part.is_a_view and op.kind is Kind.LOOKUP)
        is_dear = part.eqn.primitive.name in MATHS
        stored.update(v for v in large if not is_fused or (is_dear and graph.readers_of(v) > 1))
        if op.kind in (Kind.UPDATE, Kind.PRODUCT, Kind.LINEAR_ALGEBRA):
            stored.update(defined.intersection(variables(part.invars)))
    return stored.difference(graph.results_of(members))


def _lost_seconds(graph: Graph, members: Sequence[Part], seed: Seed, site: Site) -> float:
    """What XLA loses to its forms, and to storing temporaries."""
    size = sum(map(bytes_of, _stored_by_xla(graph, members, seed)))
    cliffs = sum(xla_arrays.cliff_seconds(part.eqn, site.machine) for part in members)
    return cliffs + xla_arrays.storing_seconds(size, site.machine)


def _chosen(graph: Graph, groups: list[list[Part]], seed: Seed, site: Site) -> Rewrite:
    """Each group gets its best kernel, and they are judged together."""
    kernels = [
        _planned(group, group[-1].outvars if groups[1:] else graph.results_of(group), site)
        for group in groups
    ]
    every = list(dict.fromkeys(part for group in groups for part in group))
    stored = list(map(bytes_of, _stored_by_xla(graph, every, seed)))
    seconds = sum(xla_arrays.least_seconds(part.eqn, site.machine) for part in every)
    seconds += xla_arrays.storing_seconds(sum(stored), site.machine)
    kept = max(kernel.argument_bytes for kernel in kernels)
    offers = {i: [*kernel.candidates(kept)] for i, kernel in enumerate(kernels)}
    written = Estimate(seconds, peak_bytes=kept + max(stored, default=0))
    plans = chosen(written, offers, site.machine, repeated=False)
    eqns, counted = list[Eqn](), set[Part]()
    for kernel, plan in zip(kernels, plans.values(), strict=True):
        replaced = [part.eqn for part in kernel.members if part not in counted]
        counted.update(kernel.members)
        eqns += plan.around(site.counted(plan.call(like=kernel.members[-1].eqn), replaced))
        eqns += kernel.after
    count = f"{len(groups)} CPU kernels" if groups[1:] else "one CPU kernel"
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
