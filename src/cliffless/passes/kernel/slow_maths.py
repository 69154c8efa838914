"""The functions that XLA computes faster on a CPU than a kernel does."""

from cliffless.codegen.ir import FLOAT64, FLOATS
from cliffless.codegen.llvm.scalar import LIBRARY_FUNCTIONS
from cliffless.codegen.lower.elementwise import EXPANDED_POWERS
from cliffless.compat.jaxprs import Eqn, Literal, aval_of
from cliffless.counting.model.control import distinct_at_any_depth
from cliffless.jaxpr.atoms import literal_value, size_of
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.walk import subjaxprs
from cliffless.perf.effort import effort_of

_SLOWER_IN_FLOAT64, _FEW_LANES, _SHORT_BODY = ("tanh", "erf", "log"), 4, 50
_FREE_CALLS, _CALLS_PER_LAUNCH = 2, 8
_ALSO_CALLED_BY_XLA = {"pow", "tan", "cbrt", "atan2"}


def check_maths(loop: Eqn) -> None:
    """Raises `Declined` if they would cost more than the kernel saves."""
    eqns = [eqn for body in subjaxprs(loop) for eqn in distinct_at_any_depth(body)]
    calls = [eqn for eqn in eqns if _calls_the_c_library(eqn)]
    chained = [eqn for eqn in eqns if _is_in_a_float64_chain(eqn)]
    is_long = sum(not any(subjaxprs(eqn)) for eqn in eqns) > _SHORT_BODY
    if sum(map(_lost_calls, calls)) <= _FREE_CALLS and (is_long or not chained):
        return  # without adding up the effort, which is slow for a long body
    step = effort_of(eqn for body in subjaxprs(loop) for eqn in body.eqns)
    if chained and not step.launches and step.equations <= _SHORT_BODY:
        raise Declined(
            "slow_function", "there are few lanes, and XLA's float64 maths has less latency"
        )
    if sum(map(_lost_calls, calls)) > _FREE_CALLS + _CALLS_PER_LAUNCH * step.launches:
        name = max(calls, key=_lost_calls).primitive.name
        raise Declined("slow_function", f"XLA computes `{name}` of many elements faster")


def _calls_the_c_library(eqn: Eqn) -> bool:
    name = eqn.primitive.name
    if name == "pow" and isinstance(power := eqn.invars[1], Literal) and size_of(power) == 1:
        return literal_value(power).item() not in EXPANDED_POWERS
    return name in LIBRARY_FUNCTIONS or (name == "rem" and aval_of(eqn.outvars[0]).dtype in FLOATS)


def _lost_calls(call: Eqn) -> float:
    """A kernel makes one for each element. XLA vectorises most of these functions."""
    return size_of(call.outvars[0]) / (4 if call.primitive.name in _ALSO_CALLED_BY_XLA else 1)


def _is_in_a_float64_chain(eqn: Eqn) -> bool:
    if eqn.primitive.name not in _SLOWER_IN_FLOAT64:
        return False
    return aval_of(eqn.outvars[0]).dtype == FLOAT64 and size_of(eqn.outvars[0]) <= _FEW_LANES
