"""The tree of an `associative_scan` becomes a scan that computes the same tree in one pass.

    associative_scan(f, xs)   ->   scan(step, stacks, blocks_of(xs))

Nothing is reassociated, so results are stock's even if `f` is not associative.

Preconditions:
1. Every level applies the same function, to each position by itself (`matching`).
2. Nothing else uses a level's values, as a gradient does. Such a tree is left to `levels`.
3. The scan becomes a CPU kernel, which is expected to be no slower than the tree.
"""

from collections.abc import Sequence
from functools import partial

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr
from cliffless.jaxpr import calls
from cliffless.jaxpr.atoms import size_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import live_eqns, producers, read_past_copies
from cliffless.jaxpr.findings import Declined, Finding
from cliffless.jaxpr.scans import Scan
from cliffless.jaxpr.sources import source_of
from cliffless.jaxpr.subjects import Subject
from cliffless.passes.kernel.availability import cpu_kernels_can_run
from cliffless.passes.kernel.cpu import kernel_for
from cliffless.passes.reroll.trees.matching import (
    Tree,
    spreads_evenly,
    trees_in,
    with_transposes_first,
)
from cliffless.passes.reroll.trees.streaming import streamed
from cliffless.perf import xla_arrays
from cliffless.perf.choice import Candidate, Estimate, choose
from cliffless.perf.machine import machine_for

_FEWEST_PADS = 8  # two for each level
_SLOWER = Declined("slower", "XLA's code for the tree is expected to be faster than one pass")


def with_trees_rolled(jaxpr: Jaxpr, context: Context, findings: list[Finding]) -> Jaxpr:
    is_possible = not (context.is_early or context.partitioned or context.in_kernel)
    if not is_possible or sum(map(spreads_evenly, jaxpr.eqns)) < _FEWEST_PADS:
        return jaxpr
    if not cpu_kernels_can_run(context):
        return jaxpr
    opened = read_past_copies(list(calls.flatten(jaxpr.eqns, lambda *_: True)), jaxpr.outvars)
    flat = eqns = live_eqns(with_transposes_first(opened), jaxpr.outvars)
    for tree in trees_in(flat):
        if _is_used_inside(tree, eqns, jaxpr.outvars):
            continue
        subject = Subject(source_of(tree.roots), is_internal=True, is_in_a_tree=True)
        name = f"an `associative_scan` of {tree.length:,} steps"
        try:
            eqns = _rolled(tree, jaxprs.with_eqns(jaxpr, eqns), context)
        except Declined as reason:
            findings.append(subject.declined("reroll", reason, f"{name} stays a tree: "))
        else:
            findings.append(subject.applied("reroll", f"{name} became one scan"))
    return jaxpr if eqns is flat else jaxprs.with_eqns(jaxpr, eqns)


def _is_used_inside(tree: Tree, eqns: Sequence[Eqn], results: Sequence[Atom]) -> bool:
    others = [eqn for eqn in eqns if eqn not in tree.roots]
    needed = live_eqns(others, [*results, *tree.elements, *tree.function.invars])
    return not producers(needed).keys().isdisjoint(tree.inner)


def _rolled(tree: Tree, jaxpr: Jaxpr, context: Context) -> list[Eqn]:
    new = _written(tree, is_typical=False)
    replaced = {root: new * (root is tree.roots[0]) for root in tree.roots}
    eqns = live_eqns(jaxprs.with_replaced(jaxpr, replaced).eqns, jaxpr.outvars)
    # An estimate cannot know that the merges of a step are one on average, so it is shown one.
    seconds = _kernel_seconds(_written(tree, is_typical=True), context)
    machine, live, entries = machine_for("cpu"), set(eqns), sum(map(size_of, tree.elements))
    written = xla_arrays.tree_seconds(entries, tree.length, len(tree.inner), machine)
    written += sum(xla_arrays.least_seconds(e, machine) for e in jaxpr.eqns if e not in live)
    offer = Candidate("scan", Estimate(seconds), partial(_kernel_seconds, new, context), _SLOWER)
    choose(Estimate(written), [offer], machine)
    return eqns


def _kernel_seconds(eqns: Sequence[Eqn], context: Context) -> float:
    (scan,) = (Scan(eqn) for eqn in eqns if eqn.primitive.name == "scan")
    if (seconds := kernel_for(scan, context)) is None:
        raise Declined("primitive", "its function would not become a kernel")
    return seconds


def _written(tree: Tree, is_typical: bool) -> list[Eqn]:
    out = Builder(tree.roots[0])
    invariants = tree.function.invars[2 * len(tree.elements) :]
    results = out.apply_many(partial(streamed, tree, is_typical), *tree.elements, *invariants)
    for root, component in zip(tree.roots, tree.components, strict=True):
        out.define(root.outvars[0], results[component])
    outputs = [root.outvars[0] for root in tree.roots]
    alone = jaxprs.new_jaxpr([*dict.fromkeys([*tree.elements, *invariants])], outputs, out.eqns)
    return list(jaxprs.without_dead_code(alone).eqns)
