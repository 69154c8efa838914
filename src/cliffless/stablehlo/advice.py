"""Findings about what kept a pass from an imported function."""

from collections.abc import Iterator
from typing import Any

from cliffless.compat.jaxprs import Jaxpr
from cliffless.jaxpr import calls
from cliffless.jaxpr.atoms import shape_of
from cliffless.jaxpr.findings import Finding
from cliffless.jaxpr.ops import ORDERING
from cliffless.jaxpr.sources import source_of
from cliffless.passes.select.links import SortedAxes
from cliffless.passes.select.orders import Order, holds_a_sort, is_internal

_LONG_SORT = 1024  # elements


def is_worth_telling(op: Any, kind: str, platform: str) -> bool:
    """Whether it is a cliff: a small sort is none, nor a scatter of windows off a TPU."""
    if kind == "select":
        return max(op.operands[0].type.shape, default=0) >= _LONG_SORT
    return platform == "tpu" and max(op.operands[1].type.shape[:-1], default=1) > 1


def whole_sorts(jaxpr: Jaxpr) -> Iterator[Finding]:
    """For each result of the entry point that has all the positions of a sort."""
    if not holds_a_sort(jaxpr):
        return
    axes, sorts = SortedAxes(), {}
    for eqn in calls.flatten(jaxpr.eqns, lambda call, body: axes.reach(call) or holds_a_sort(body)):
        if eqn.primitive.name in ORDERING and not is_internal(eqn):
            axes.start(eqn.outvars, Order(eqn).axis)
            sorts[Order(eqn).length] = eqn
        else:
            axes.follow(eqn)
    for number, result in enumerate(jaxpr.outvars):
        for axis in sorted(axes[result]):
            if (length := shape_of(result)[axis]) in sorts and length >= _LONG_SORT:
                detail = (
                    f"all {length:,} sorted positions reach result {number}; if you use only a "
                    f"few, say which, as in --keep '{number}[{':, ' * axis}:100]'"
                )
                yield Finding("select", False, source_of([sorts[length]]), detail, "mostly_used")
