"""An optimising layer for JAX: change `jax.jit` to `cliffless.jit`."""

from cliffless.api.absent import Compilation
from cliffless.api.cost import cost, cost_of, register_cost
from cliffless.api.differences import Difference
from cliffless.api.explain import explain
from cliffless.api.install import install, opt_out, uninstall
from cliffless.api.jit import jit
from cliffless.api.optimize import optimize_stablehlo
from cliffless.api.profile import Profile, profile
from cliffless.api.report import Report
from cliffless.api.verify import Measurement, Verification, verify
from cliffless.api.with_cost import with_cost
from cliffless.counting.call import Call
from cliffless.counting.result import Cost, Figures
from cliffless.counting.tally import Unknown
from cliffless.jaxpr.findings import CliffWarning, Finding
from cliffless.profiling.peaks import Peak
from cliffless.profiling.result import Line, PossibleCliff

__all__ = [
    "Call",
    "CliffWarning",
    "Compilation",
    "Cost",
    "Difference",
    "Figures",
    "Finding",
    "Line",
    "Measurement",
    "Peak",
    "PossibleCliff",
    "Profile",
    "Report",
    "Unknown",
    "Verification",
    "cost",
    "cost_of",
    "explain",
    "install",
    "jit",
    "opt_out",
    "optimize_stablehlo",
    "profile",
    "register_cost",
    "uninstall",
    "verify",
    "with_cost",
]
