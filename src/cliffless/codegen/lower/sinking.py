"""Computing a carry that no step reads only at the last step, as a sampler's log density."""

import itertools

import numpy as np
from jax import lax

from cliffless.codegen.lower.program import Body, Branching, Call, Loop, every_node, kind_of
from cliffless.compat.jaxprs import Eqn, Var, index_literal
from cliffless.jaxpr.atoms import size_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.dataflow import live_eqns
from cliffless.jaxpr.ops import Kind

_FEWEST_TERMS = 32  # of a sum that is worth a branch


def sink_unread_carries(scan: Loop) -> None:
    body, read = scan.body, set(scan.body.outer())
    unread = [i for i, carry in enumerate(scan.carries) if carry not in read]
    if scan.test is not None or not unread or not 1 < scan.length < 2**31:
        return
    always = live_eqns(body.nodes, [x for i, x in enumerate(body.results) if i not in unread])
    at_last = list(itertools.filterfalse(set(always).__contains__, body.nodes))
    if any(isinstance(node, Call) and node.index for node in every_node(at_last)):
        return  # a callback may raise at any step
    sums = (
        n for n in at_last if isinstance(n, Eqn) and kind_of(n) in (Kind.REDUCTION, Kind.PRODUCT)
    )
    if not (like := next((eqn for eqn in sums if size_of(eqn.invars[0]) >= _FEWEST_TERMS), None)):
        return
    out, counter = Builder(like), Var(index_literal(0).aval)
    following, is_last = out.apply_many(
        lambda n: (n + np.int32(1), lax.convert_element_type(n >= scan.length - 1, np.int32)),
        counter,
    )
    kept, new = [scan.carries[i] for i in unread], [body.results[i] for i in unread]
    chosen = [Var(carry.aval) for carry in kept]
    branching = Branching(is_last, [Body([], [*kept]), Body(at_last, new)], chosen)
    for position, var in zip(unread, chosen, strict=True):
        body.results[position] = var
    body.nodes = [*always, *out.eqns, branching]
    scan.carries, scan.initial = [counter, *scan.carries], [index_literal(0), *scan.initial]
    body.results, scan.outvars = [following, *body.results], [Var(counter.aval), *scan.outvars]
