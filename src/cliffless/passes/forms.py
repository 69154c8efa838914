"""When unrolling is slow to compile, and how far a scan is unrolled on an accelerator."""

import math
from collections.abc import Sequence

from cliffless.compat.jaxprs import Eqn
from cliffless.jaxpr.atoms import argument_bytes, bytes_of
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.scans import Scan
from cliffless.perf.choice import allowed_growth
from cliffless.perf.effort import CYCLE_SECONDS, Effort, effort_of

FEWEST_STEPS, FEWEST_LONG_STEPS = 8, 4
_FEWEST_SAVED_EQUATIONS = 1000  # by rolling a few long steps

WRITE_A_SCAN = "write a `scan` if the compile time matters more"
PASS_STACKED = "pass them as one stacked array"

# What XLA's compiler takes for each step of an unrolled loop.
_SECONDS_PER_EQUATION, _SECONDS_PER_FUNCTION, _SECONDS_PER_UNIQUE_STEP = 0.5e-3, 2.5e-3, 20e-3
_CLIFF_SECONDS = 0.08  # about what the rolled form takes
_SECONDS_PER_STACKED_OPERAND = 5e-3

_LARGEST_CHOSEN_UNROLL = 64

# A trip's compile time is bounded by these, so that it does not depend on the number of steps.
_MOST_STEPS_PER_TRIP, _MOST_EQUATIONS_PER_TRIP = {"gpu": 16, "tpu": 64}, {"gpu": 256, "tpu": 512}

_ACCELERATOR_TRIP_SECONDS, _ACCELERATOR_LAUNCH_SECONDS = 10e-6, 2e-6
_MOST_UNROLL_OF_A_USERS_SCAN, _MOST_LAUNCHES_TO_UNROLL = 5, 10
_ACCELERATOR_SPEEDUP = 200  # over one CPU core

_TPU_LARGE_STEP_SECONDS = 5e-6  # below it, the compiler estimated a scan at up to 1.34× unrolled


def unrolled_compile_seconds(step: Effort, steps: int, *, stacks: bool, varies: bool) -> float:
    """What XLA takes to compile the steps. Equal fusions count once, as in plain layers.

    Each step needs code of its own if its result is stacked, or if it cannot fuse and `varies`
    in an offset or a constant.
    """
    seconds = step.equations * _SECONDS_PER_EQUATION
    if not step.products:
        seconds += (step.maths + step.launches) * _SECONDS_PER_FUNCTION
    if stacks or (varies and step.launches):
        seconds += _SECONDS_PER_UNIQUE_STEP
    return steps * seconds


def is_compile_cliff(steps: int, unrolled_seconds: float, stacked_operands: int = 0) -> bool:
    """Whether a rolled loop, with a stack of this many operands, compiles clearly sooner."""
    rolled_seconds = _CLIFF_SECONDS + stacked_operands * _SECONDS_PER_STACKED_OPERAND
    least = _FEWEST_SAVED_EQUATIONS * _SECONDS_PER_EQUATION * (steps < FEWEST_STEPS)
    return steps >= FEWEST_LONG_STEPS and unrolled_seconds >= max(least, rolled_seconds)


def has_enough_steps(steps: int, step: Sequence[Eqn]) -> bool:
    if not FEWEST_LONG_STEPS <= steps < FEWEST_STEPS:
        return steps >= FEWEST_STEPS
    return (steps - 1) * effort_of(step).equations >= _FEWEST_SAVED_EQUATIONS


def describe_scan(unroll: int) -> str:
    return "one scan" + (f" with unroll={unroll}" if unroll > 1 else "")


def unrolling_is_a_cliff(scan: Scan) -> bool:
    """Whether its `unroll` is slow to compile. A small one is left as the user's choice."""
    steps = scan.length if scan.fully_unrolled else scan.eqn.params["unroll"]
    if steps < FEWEST_STEPS or (not scan.fully_unrolled and steps <= _LARGEST_CHOSEN_UNROLL):
        return False
    stacks, varies = bool(scan.stacked), bool(scan.sequences)
    step = effort_of(scan.body.eqns)
    seconds = unrolled_compile_seconds(step, steps, stacks=stacks, varies=varies)
    return is_compile_cliff(steps, seconds)


def allowed_growth_of(loop: Eqn) -> int:
    """The memory that a rewrite may add, judged by one loop's operands and results."""
    return allowed_growth(argument_bytes(loop))


def unroll_on_accelerator(scan: Scan, context: Context) -> int:
    """The `unroll` for a scan that replaces an unrolled loop. Raises `Declined` if it is slower."""
    step = effort_of(scan.body.eqns)
    seconds = step.cycles * CYCLE_SECONDS / _ACCELERATOR_SPEEDUP
    platform = "tpu" if context.platform == "tpu" else "gpu"
    if platform == "tpu" and step.products and scan.sequences and seconds < _TPU_LARGE_STEP_SECONDS:
        raise Declined(
            "slower",
            "on a TPU a loop of small matrix products is slower than the unrolled steps; "
            f"{WRITE_A_SCAN}",
        )
    seconds += (1 + step.launches) * _ACCELERATOR_LAUNCH_SECONDS
    enough = math.ceil(_ACCELERATOR_TRIP_SECONDS / (0.05 * seconds))
    fitting = _MOST_EQUATIONS_PER_TRIP[platform] // max(step.equations, 1)
    most = min(_MOST_STEPS_PER_TRIP[platform], fitting, scan.length // 4)
    # A TPU copies a trip's rows at once, so its cost falls with the unroll at any step size.
    return _dividing(scan.length, max(1, most if platform == "tpu" else min(enough, most)))


def unroll_against_launches(loop: Eqn, context: Context) -> int:
    """The `unroll` for a user's own scan that stays with XLA on a GPU."""
    is_plain_scan = loop.params.get("unroll") == 1 and not loop.effects
    is_free = not (context.partitioned or context.portable or "reroll" in context.disabled)
    if context.gpu is None or not is_plain_scan or not is_free:
        return 1
    scan = Scan(loop)
    step = effort_of(scan.body.eqns)
    seconds = step.cycles * CYCLE_SECONDS / _ACCELERATOR_SPEEDUP
    if seconds > _ACCELERATOR_TRIP_SECONDS or step.launches > _MOST_LAUNCHES_TO_UNROLL:
        return 1
    # XLA may keep every step's rows and results until the trip ends.
    _, _, rows = scan.split_inputs(scan.body.invars)
    kept = sum(map(bytes_of, (*rows, *scan.body.outvars)))
    spare = allowed_growth_of(loop)
    most = min(
        _MOST_UNROLL_OF_A_USERS_SCAN,
        _MOST_EQUATIONS_PER_TRIP["gpu"] // max(step.equations, 1),
        spare // max(kept, 1),
        scan.length // FEWEST_STEPS,
    )
    return next((k for k in range(most, 1, -1) if scan.length % k == 0), 1)


def _dividing(length: int, wanted: int) -> int:
    """An unroll near `wanted` that leaves no remainder, which JAX would copy the sequences for."""
    nearby = sorted(range(wanted // 2 + 1, wanted + wanted // 2 + 1), key=lambda k: abs(k - wanted))
    return next((k for k in nearby if length % k == 0), wanted)
