"""An interpreted Pallas call as the plain JAX that it is lowered to, which shows its loops."""

from cliffless.compat import jaxprs
from cliffless.compat.foreign import call_equation
from cliffless.compat.jaxprs import Eqn, Jaxpr
from cliffless.compat.lowerings import interpreter_of
from cliffless.counting.model.control import holds
from cliffless.counting.model.reader import estimate_of, mark_of
from cliffless.jaxpr.build import inlined_in_place_of
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import producers
from cliffless.jaxpr.ops import Kind, named
from cliffless.jaxpr.values import Values
from cliffless.passes.kernel.availability import cpu_kernels_can_run
from cliffless.passes.kernel.counted import as_a_scan


def with_interpreters_opened(jaxpr: Jaxpr, context: Context) -> Jaxpr:
    calls = [eqn for eqn in jaxpr.eqns if _hides_a_loop(eqn)]
    if not calls or context.partitioned or not cpu_kernels_can_run(context):
        return jaxpr
    return jaxprs.with_replaced(jaxpr, {call: [_as_a_jit(call)] for call in calls})


def _hides_a_loop(eqn: Eqn) -> bool:
    """A call that declares its cost stays whole, so that the cost does."""
    if eqn.primitive.name != "pallas_call" or eqn.params["interpret"] is not True or eqn.effects:
        return False
    is_declared = estimate_of(eqn) is not None or mark_of(eqn) is not None
    return not is_declared and holds(eqn.params["jaxpr"], named(Kind.LOOP))


def _as_a_jit(call: Eqn) -> Eqn:
    with call.ctx.manager:
        plain = jaxprs.trace(interpreter_of(call), call.invars)
    values = Values(producers(plain.eqns), jaxprs.constants_of(plain))
    grids = (as_a_scan(eqn, values) for eqn in plain.eqns)
    # The interpreter writes a loop even for a call without a grid.
    once = {
        old: inlined_in_place_of(new, new.params["jaxpr"])
        for old, new in zip(plain.eqns, grids, strict=True)
        if new is not old and new.params["length"] == 1
    }
    plain = jaxprs.without_dead_code(jaxprs.with_replaced(plain, once))
    jit = call_equation("pallas_call", plain, call.invars, call.outvars)
    return jit.replace(source_info=call.source_info, ctx=call.ctx)
