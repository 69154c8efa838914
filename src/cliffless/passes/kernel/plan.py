"""What planning a kernel has in common on every target."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from cliffless.codegen.call import Plan
from cliffless.codegen.lower.program import Body, Loop, every_node, name_of
from cliffless.compat.jaxprs import Eqn
from cliffless.jaxpr.atoms import argument_bytes, bytes_of
from cliffless.perf.choice import Candidate, Estimate, badness, choose
from cliffless.perf.machine import Machine

LARGE_PRODUCT = "a matrix product is large, and XLA's library is as fast"

Key = TypeVar("Key")
Offers = Mapping[Key, Sequence[Candidate[Plan]]]  # for a region, or for each of its parts


def bytes_as_written(loop: Eqn, body: Body) -> int:
    """The operands and results, and the scratch memory that XLA is sure to need."""
    nodes = list(every_node(body.nodes))
    outer, *inner = (node for node in nodes if isinstance(node, Loop))
    products = (node for node in nodes if name_of(node) == "dot_general")
    stored = sum(bytes_of(var) for each in inner for var in each.outvars)
    stored += max((bytes_of(node.outvars[0]) for node in products), default=0)
    stored += max(map(bytes_of, outer.carries), default=0)
    return stored + argument_bytes(loop)


def best_of(candidates: Sequence[Candidate[Plan]]) -> Estimate:
    return min((each.estimate for each in candidates), key=badness)


def seconds_of(offers: Offers[Key]) -> float:
    return sum(best_of(candidates).run_seconds for candidates in offers.values())


def chosen(
    written: Estimate, offers: Offers[Key], machine: Machine, repeated: bool
) -> dict[Key, Plan]:
    """A plan for each part, whose run time is judged together with the other parts' best."""
    plans, total = {}, seconds_of(offers)
    for part, candidates in offers.items():
        others = total - best_of(candidates).run_seconds
        together = [
            replace(c, estimate=c.estimate._replace(run_seconds=c.estimate.run_seconds + others))
            for c in candidates
        ]
        plans[part] = choose(written, together, machine, repeated)
    return plans
