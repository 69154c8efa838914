"""Keeping a cliff's large values out of the residuals of `grad(cliffless.jit(f))`.

    sort(x)[:k]   ->   checkpoint(λ x: sort(x)[:k])(x)

The forward and the backward pass are two programs. If the first handed the second a whole
permutation, or values for all pairs, no rewrite could drop them. Computed again, they stay inside
each program, where the passes see that they are not needed.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import jax

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Eqn, Jaxpr, Var
from cliffless.jaxpr import calls
from cliffless.jaxpr.atoms import size_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import in_dependency_order, live_eqns, producers, variables
from cliffless.jaxpr.ops import Kind, op_of
from cliffless.passes import array_ops, select
from cliffless.passes.array_ops.groups import FEWEST_PAIRS, GROWTH
from cliffless.passes.kernel.availability import cpu_kernels_can_run
from cliffless.passes.select.orders import holds_a_sort

_FUSED = Kind.ELEMENTWISE, Kind.VIEW, Kind.IDENTITY, Kind.REDUCTION, Kind.CALL


def with_cliffs_recomputed(jaxpr: Jaxpr, context: Context) -> Jaxpr:
    def opens(call: Eqn, body: Jaxpr) -> bool:
        """Any other call has a derivative or a policy of its own."""
        is_a_suspect = holds_a_sort(body) or (has_pairs and array_ops.holds_a_suspect(body))
        return call.primitive.name == "jit" and is_a_suspect

    has_pairs = array_ops.NAME not in context.disabled and cpu_kernels_can_run(context)
    if not (holds_a_sort(jaxpr) or (has_pairs and array_ops.holds_a_suspect(jaxpr))):
        return jaxpr
    flat = eqns = live_eqns(list(calls.flatten(jaxpr.eqns, opens)), jaxpr.outvars)
    for seed, least in list(_seeds(flat, context, has_pairs)):
        region = _grown(seed, least, eqns)
        others = [eqn for eqn in eqns if eqn not in region]
        read = {*variables(jaxpr.outvars), *variables(x for eqn in others for x in eqn.invars)}
        defined = producers(region)
        results = [var for var in defined if var in read]
        if not results or max(map(size_of, results)) > least or any(e.effects for e in region):
            continue
        operands = dict.fromkeys(x for e in region for x in variables(e.invars) if x not in defined)
        body = jaxprs.new_jaxpr([*operands], results, [*region])
        if _is_cured(seed, body, context):
            new = [*others, *_checkpointed(body, seed)]
            ordered = in_dependency_order(new)
            eqns = ordered if len(ordered) == len(new) else eqns
    return jaxpr if eqns is flat else jaxprs.with_eqns(jaxpr, eqns)


def _seeds(eqns: Sequence[Eqn], context: Context, has_pairs: bool) -> Iterator[tuple[Eqn, float]]:
    """Each with the size above which a value is large."""
    for eqn in eqns:
        size = max(map(size_of, eqn.outvars), default=0)
        if eqn.primitive.name == "sort" and "select" not in context.disabled:
            yield eqn, size / 2
        elif has_pairs and size >= FEWEST_PAIRS and op_of(eqn).kind is Kind.ELEMENTWISE:
            sizes = [each for each in map(size_of, eqn.invars) if each > 1]
            if len(sizes) > 1 and size >= GROWTH * max(sizes):
                yield eqn, GROWTH * max(sizes) / 2


def _grown(seed: Eqn, least: float, eqns: Sequence[Eqn]) -> dict[Eqn, None]:
    """It and all that uses its large values, directly or not."""
    region, large = dict[Eqn, None](), set[Var]()
    for eqn in eqns:
        if eqn is seed or not large.isdisjoint(variables(eqn.invars)):
            region[eqn] = None
            large.update(var for var in eqn.outvars if size_of(var) > least)
    return region


def _is_cured(seed: Eqn, body: Jaxpr, context: Context) -> bool:
    if seed.primitive.name == "sort":
        return select.narrows_every_sort(body, context)
    return all(op_of(eqn).kind in _FUSED for eqn in calls.distinct_eqns(body))


def _checkpointed(body: Jaxpr, like: Eqn) -> list[Eqn]:
    def run(*values: Any) -> Any:
        return jaxprs.evaluate(body, values)

    out = Builder(like)
    again = jax.checkpoint(run, prevent_cse=False)
    for var, value in zip(
        variables(body.outvars), out.apply_many(again, *body.invars), strict=True
    ):
        out.define(var, value)
    return out.eqns
