"""Rolling a jitted function's loops before JAX differentiates it, for `grad(cliffless.jit(f))`.

The forward and the backward pass are then two programs. Unrolled, the first hands the second each
step's residuals as arrays of their own, which no scan can take. From a scan, they come stacked.
"""

from dataclasses import replace

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Eqn, Jaxpr
from cliffless.counting.model.control import distinct_at_any_depth
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.findings import Finding
from cliffless.jaxpr.ops import PALLAS_KERNELS
from cliffless.jaxpr.walk import Pass, apply_everywhere
from cliffless.passes import reroll

_MAY_HAVE_RULES = ("custom_", "call_hi_", "linear_call", "remat_opt", "run_state", *PALLAS_KERNELS)


def rolled_for_differentiation(jaxpr: Jaxpr, context: Context) -> tuple[Jaxpr, list[Finding]]:
    """Rolls the loops, unless a step may have a derivative of the user's, which could differ."""
    if jaxpr.effects or any(map(_hides_a_derivative, distinct_at_any_depth(jaxpr))):
        return jaxpr, []
    live, early = jaxprs.without_dead_code(jaxpr), replace(context, portable=True, is_early=True)
    rolled, findings = apply_everywhere("reroll", Pass(reroll.run), live, early)
    return jaxpr if rolled is live else rolled, findings


def _hides_a_derivative(eqn: Eqn) -> bool:
    name = eqn.primitive.name
    if name == "custom_jvp_call":
        return not jaxprs.has_a_library_rule(eqn)
    return name.startswith(_MAY_HAVE_RULES)
