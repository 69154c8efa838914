"""Which form a loop takes: one kernel, a tiled scan, or as it was written."""

import math

from cliffless.cost.effort import CYCLE_SECONDS, Effort, effort_of
from cliffless.ir.atoms import bytes_of
from cliffless.ir.context import Context
from cliffless.ir.findings import Declined
from cliffless.ir.scans import Scan

FEWEST_STEPS = 8

# What XLA's compiler takes for an unrolled loop, per step.
_COMPILE_SECONDS_PER_EQUATION, _COMPILE_SECONDS_PER_LAUNCH = 0.5e-3, 5e-3
_CLIFF_SECONDS = 0.08  # about what the rolled form takes

# A tile's compile time is bounded by these, so that it does not depend on the number of steps.
_MOST_STEPS_PER_TILE, _MOST_EQUATIONS_PER_TILE = 16, 256

_CPU_TRIP_SECONDS, _CPU_LAUNCH_SECONDS = 0.05e-6, 0.1e-6
_CPU_BYTES_PER_SECOND = 20e9


def is_compile_cliff(step: Effort, steps: int, stacked_outputs: int) -> bool:
    """Whether the unrolled loop takes clearly longer to compile than a rolled one."""
    launches = step.launches + step.maths + stacked_outputs
    seconds = (
        step.equations * _COMPILE_SECONDS_PER_EQUATION + launches * _COMPILE_SECONDS_PER_LAUNCH
    )
    return steps >= FEWEST_STEPS and steps * seconds >= _CLIFF_SECONDS


def unrolling_is_a_cliff(scan: Scan) -> bool:
    stacked = len(scan.split_outputs(scan.body.outvars)[1])
    return is_compile_cliff(effort_of(scan.body.eqns), scan.length, stacked)


def allowed_slowdown(seconds: float) -> float:
    """What the never-worse promise lets a rewrite add to code that takes this long."""
    return max(0.05 * seconds, 10e-6)


def allowed_growth(size: int) -> int:
    """What the promise lets a rewrite add to a program that needs this many bytes."""
    return max(size // 10, 1_000_000)


def unrolled_step_seconds(scan: Scan) -> float:
    step = effort_of(scan.body.eqns)
    _, _, rows = scan.split_inputs(scan.body.invars)
    _, stacked = scan.split_outputs(scan.body.outvars)
    return (
        step.cycles * CYCLE_SECONDS
        + (step.launches + len(stacked)) * _CPU_LAUNCH_SECONDS
        + copy_seconds(sum(map(bytes_of, (*rows, *stacked, *stacked))))
    )


def copy_seconds(size: int) -> float:
    return size / _CPU_BYTES_PER_SECOND


def tile_size(scan: Scan, context: Context, copied_bytes: int = 0) -> int:
    """The `unroll` at which the scan runs about as fast as its unrolled form.

    Raises `Declined` if no tile that compiles quickly is large enough.
    """
    step = effort_of(scan.body.eqns)
    largest = min(_MOST_STEPS_PER_TILE, _MOST_EQUATIONS_PER_TILE // max(step.equations, 1))
    largest = max(1, min(largest, scan.length // 4))
    if context.platform != "cpu":
        return _dividing(scan.length, largest)  # each trip costs a launch or a synchronisation

    trip = _CPU_TRIP_SECONDS
    carries, stacked = scan.split_outputs(scan.body.outvars)
    if not (step.launches or stacked):  # unrolled, the carries would never leave the registers
        trip += copy_seconds(2 * sum(map(bytes_of, carries)))
    allowed = allowed_slowdown(scan.length * unrolled_step_seconds(scan))
    allowed -= copy_seconds(2 * copied_bytes)
    if allowed <= 0:
        raise Declined("stacking the steps' separate inputs would make it slower to run")
    needed = math.ceil(scan.length * trip / allowed)
    if needed > largest:
        raise Declined(
            "a rolled loop would run slower, because it moves its carries through memory at each step"
        )
    return _dividing(scan.length, needed)


def _dividing(length: int, wanted: int) -> int:
    """A tile near `wanted` that leaves no remainder, which JAX would copy the sequences for."""
    nearby = sorted(range(wanted // 2 + 1, wanted + wanted // 2 + 1), key=lambda k: abs(k - wanted))
    return next((k for k in nearby if length % k == 0), wanted)
