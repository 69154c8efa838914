"""Dropping what no result depends on, carries of inner loops and results of branches included."""

from collections.abc import Sequence
from itertools import compress

from cliffless.codegen.lower.program import Body, Branching, Loop, Node
from cliffless.compat.jaxprs import Atom, Var
from cliffless.jaxpr.dataflow import variables


def prune(body: Body) -> None:
    body.nodes, _ = _live(body, body.results, narrow=True)


def _live(body: Body, results: Sequence[Atom], narrow: bool) -> tuple[list[Node], set[Var]]:
    """The nodes that the results need, and all that those read. With `narrow`, it changes them."""
    needed, kept = set(variables(results)), list[Node]()
    for node in reversed(body.nodes):
        if needed.isdisjoint(node.outvars) and not node.effects:
            continue
        kept.append(node)
        if not isinstance(node, Loop | Branching):
            needed.update(variables(node.invars))
            continue
        wanted = [var in needed for var in node.outvars]
        if isinstance(node, Loop):
            needed |= _read_by_loop(node, wanted, narrow)
        else:
            needed |= _read_by_branches(node, wanted, narrow)
    return kept[::-1], needed


def _read_by_branches(node: Branching, wanted: list[bool], narrow: bool) -> set[Var]:
    read = set(variables([node.index]))
    for body in node.bodies:
        results = list(compress(body.results, wanted))
        nodes, own = _live(body, results, narrow)
        read |= own
        if narrow:
            body.nodes, body.results = nodes, results
    if narrow:
        node.outvars = list(compress(node.outvars, wanted))
    return read


def _read_by_loop(loop: Loop, wanted: list[bool], narrow: bool) -> set[Var]:
    """A carry is kept if a wanted result or the test depends on it."""
    tested = _live(loop.test, loop.test.results, False)[1] if loop.test else set()
    kept = list(wanted)
    while True:
        read = tested | _live(loop.body, list(compress(loop.body.results, kept)), False)[1]
        if not (
            missing := [i for i, var in enumerate(loop.carries) if var in read and not kept[i]]
        ):
            break
        kept = [is_kept or i in missing for i, is_kept in enumerate(kept)]
    rows = [row in read for row in loop.rows]
    read.update(variables([*compress(loop.initial, kept), *compress(loop.sequences, rows)]))
    if narrow:
        loop.keep(kept)
        loop.rows, loop.sequences = [*compress(loop.rows, rows)], [*compress(loop.sequences, rows)]
        for body in loop.bodies:
            prune(body)
    return read
