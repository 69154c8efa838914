"""Opening the primitives that libraries define, so that the passes see what those hide.

    linear_solve(operator, vector)   ->   the triangular solves, or the while loop, that it runs

It holds for any primitive without an `Op` whose lowering traces plain JAX. Like the removal of dead
code, it reaches JAX only if some pass goes on to change the program.
"""

from cliffless.compat.jaxprs import (
    Eqn,
    Jaxpr,
    metadata_of,
    with_eqns,
    with_replaced,
    without_dead_code,
)
from cliffless.jaxpr.build import inlined_in_place_of
from cliffless.jaxpr.calls import flatten
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.findings import Finding
from cliffless.jaxpr.primitives import implementation
from cliffless.jaxpr.walk import Pass, apply_everywhere


def opened(jaxpr: Jaxpr, context: Context) -> Jaxpr:
    """The jaxpr with each such primitive opened, and without what this shows to be dead."""
    plain = apply_everywhere("foreign", Pass(_open_each), jaxpr, context)[0]
    if plain is jaxpr:
        return jaxpr
    return without_dead_code(apply_everywhere("foreign", Pass(_drop_rules), plain, context)[0])


def _drop_rules(jaxpr: Jaxpr, _: Context) -> tuple[Jaxpr, list[Finding]]:
    """JAX keeps every operand of a custom derivative alive, and libraries pass it whole states."""

    def opens(call: Eqn, *_: Jaxpr) -> bool:
        is_custom = call.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        return is_custom and len(call.invars) > 1 and not metadata_of(call)

    is_changed = any(map(opens, jaxpr.eqns))
    return with_eqns(jaxpr, list(flatten(jaxpr.eqns, opens))) if is_changed else jaxpr, []


def _open_each(jaxpr: Jaxpr, context: Context) -> tuple[Jaxpr, list[Finding]]:
    if context.partitioned:  # an implementation is traced without shardings
        return jaxpr, []
    new = {eqn: _plain(eqn) for eqn in jaxpr.eqns if implementation(eqn) is not None}
    return with_replaced(jaxpr, new), []


def _plain(eqn: Eqn) -> list[Eqn]:
    if (body := implementation(eqn)) is None:
        return [eqn]
    eqns = inlined_in_place_of(eqn, body)
    for inner in eqns:
        inner.source_info = eqn.source_info
    return [each for inner in eqns for each in _plain(inner)]
