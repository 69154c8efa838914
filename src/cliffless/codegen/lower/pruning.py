"""Dropping what no result depends on, carries of inner loops and results of branches included."""

from itertools import compress

from cliffless.codegen.lower.program import Body, Branching, Loop, Node
from cliffless.compat.jaxprs import Var
from cliffless.jaxpr.dataflow import live_eqns, variables


def prune(body: Body) -> None:
    needed, kept = set(variables(body.results)), list[Node]()
    for node in reversed(body.nodes):
        if node.effects or not needed.isdisjoint(node.outvars):
            if isinstance(node, Loop):
                _narrow_loop(node, needed)
            elif isinstance(node, Branching):
                _narrow_branches(node, needed)
            needed.update(variables(node.invars))
            kept.append(node)
    body.nodes = kept[::-1]


def _narrow_branches(node: Branching, wanted: set[Var]) -> None:
    kept = [var in wanted for var in node.outvars]
    node.outvars = list(compress(node.outvars, kept))
    for body in node.bodies:
        body.results = list(compress(body.results, kept))
        prune(body)


def _narrow_loop(loop: Loop, wanted: set[Var]) -> None:
    """Keeps the wanted results, and the carries and rows that they or the test depend on."""
    tested = set(loop.test.outer()) if loop.test else set()
    kept = [var in wanted for var in loop.outvars]
    step = Body(loop.body.nodes, [])
    while True:
        step.results = list(compress(loop.body.results, kept))
        step.nodes = live_eqns(loop.body.nodes, step.results)
        read = tested.union(step.outer())
        missing = [i for i, carry in enumerate(loop.carries) if carry in read and not kept[i]]
        if not missing:
            break
        kept = [is_kept or i in missing for i, is_kept in enumerate(kept)]
    rows = [row in read for row in loop.rows]
    loop.keep(kept)
    loop.rows = list(compress(loop.rows, rows))
    loop.sequences = list(compress(loop.sequences, rows))
    for body in loop.bodies:
        prune(body)
