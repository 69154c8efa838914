"""Findings for the loops that no pass can reach."""

from collections.abc import Iterator

from cliffless.compat.jaxprs import Eqn, Jaxpr
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.findings import Finding
from cliffless.jaxpr.ops import PALLAS_KERNELS
from cliffless.jaxpr.sources import nearer_the_user, source_of
from cliffless.jaxpr.walk import held_jaxprs, is_entered


def unreached_loops(jaxpr: Jaxpr, context: Context) -> Iterator[Finding]:
    """One for each outermost loop inside an equation that passes do not enter."""
    for eqn in jaxpr.eqns:
        if eqn.params and not is_entered(eqn, context) and not _is_a_compiled_kernel(eqn):
            for loop in _outermost_loops(eqn, set()):
                reason = f"the loop is inside `{eqn.primitive.name}`, which the pass cannot enter"
                finding = Finding("kernel", False, source_of([loop]), reason, "unreachable")
                yield from nearer_the_user([finding], source_of([eqn]))


def _is_a_compiled_kernel(eqn: Eqn) -> bool:
    """Its loops run in one launch already."""
    return eqn.primitive.name in PALLAS_KERNELS and not eqn.params["interpret"]


def _outermost_loops(eqn: Eqn, seen: set[Jaxpr]) -> Iterator[Eqn]:
    for body in held_jaxprs(eqn):
        if body not in seen:
            seen.add(body)
            for inner in body.eqns:
                is_loop = inner.primitive.name in ("scan", "while")
                yield from [inner] if is_loop else _outermost_loops(inner, seen)
