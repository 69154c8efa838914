"""Which form a loop takes: one kernel, a tiled scan, or as it was written."""

import math

from cliffless.compat.jaxprs import Eqn
from cliffless.jaxpr.atoms import bytes_of
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.scans import Scan
from cliffless.perf.effort import CYCLE_SECONDS, Effort, effort_of

FEWEST_STEPS = 8

WRITE_A_SCAN = "write a `scan` if the compile time matters more"
PASS_STACKED = "pass them as one stacked array"

# What XLA's compiler takes for each step of an unrolled loop.
_SECONDS_PER_EQUATION, _SECONDS_PER_FUNCTION, _SECONDS_PER_UNIQUE_STEP = 0.5e-3, 2.5e-3, 20e-3
_CLIFF_SECONDS = 0.08  # about what the rolled form takes
_SECONDS_PER_STACKED_OPERAND = 5e-3

_LARGEST_CHOSEN_UNROLL = 64

# A tile's compile time is bounded by these, so that it does not depend on the number of steps.
_MOST_STEPS_PER_TILE, _MOST_EQUATIONS_PER_TILE = {"gpu": 16, "tpu": 64}, {"gpu": 256, "tpu": 512}

_ACCELERATOR_TRIP_SECONDS, _ACCELERATOR_LAUNCH_SECONDS = 10e-6, 2e-6
_MOST_STEPS_IN_A_USERS_TILE, _MOST_LAUNCHES_IN_A_TILED_STEP = 5, 10
_ACCELERATOR_SPEEDUP = 200  # over one CPU core

_TPU_LARGE_STEP_SECONDS = 5e-6  # below it, the compiler estimated tiles at up to 1.34× unrolled

_CPU_LAUNCH_SECONDS = 0.1e-6
_CPU_BYTES_PER_SECOND = 20e9
_CPU_CACHE_BYTES = 32 * 1024  # carries this small cost next to nothing to store and reload
_CPU_THREADED_STEP_SECONDS = 100e-6  # from here on, XLA spreads unrolled steps over its threads


def unrolled_compile_seconds(step: Effort, steps: int, *, stacks: bool, varies: bool) -> float:
    """Equal fusions are compiled once, so a stack of plain layers is quick.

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
    return steps >= FEWEST_STEPS and unrolled_seconds >= rolled_seconds


def describe_scan(tile: int) -> str:
    return "one scan" + (f", tiled with unroll={tile}" if tile > 1 else "")


def unrolling_is_a_cliff(scan: Scan) -> bool:
    """A small `unroll` is the user's choice, whatever it costs."""
    steps = scan.length if scan.fully_unrolled else scan.eqn.params["unroll"]
    if not scan.fully_unrolled and steps <= _LARGEST_CHOSEN_UNROLL:
        return False
    stacks, varies = bool(scan.stacked), bool(scan.sequences)
    step = effort_of(scan.body.eqns)
    seconds = unrolled_compile_seconds(step, steps, stacks=stacks, varies=varies)
    return is_compile_cliff(steps, seconds)


def allowed_growth(size: int) -> int:
    """What the never-worse promise lets a rewrite add to a program that needs this many bytes."""
    return max(size // 10, 1_000_000)


def allowed_growth_of(loop: Eqn) -> int:
    """The same, judged by one loop's operands and results."""
    return allowed_growth(sum(map(bytes_of, (*loop.invars, *loop.outvars))))


def _allowed_slowdown(seconds: float) -> float:
    return max(0.05 * seconds, 10e-6)


def tile_size(scan: Scan, context: Context, copied_bytes: int = 0) -> int:
    """The `unroll` for a scan that replaces an unrolled loop, and that XLA is to run.

    `copied_bytes` of its inputs have to be stacked first. Raises `Declined` if it would be slower.
    """
    step = effort_of(scan.body.eqns)
    if context.platform == "cpu":
        _check_cpu_run_time(scan, step, copied_bytes)
        return 1  # a trip costs little, and XLA's code for a tile is often several times slower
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
    fitting = _MOST_EQUATIONS_PER_TILE[platform] // max(step.equations, 1)
    most = min(_MOST_STEPS_PER_TILE[platform], fitting, scan.length // 4)
    # A TPU copies a tile's rows once per trip, so its cost falls with the tile at any step size.
    return _dividing(scan.length, max(1, most if platform == "tpu" else min(enough, most)))


def tile_against_launches(loop: Eqn, context: Context) -> int:
    """The `unroll` for a user's own scan that stays with XLA on a GPU."""
    is_plain_scan = loop.params.get("unroll") == 1 and not loop.effects
    is_free = not (context.partitioned or context.portable or "reroll" in context.disabled)
    if context.gpu is None or not is_plain_scan or not is_free:
        return 1
    scan = Scan(loop)
    step = effort_of(scan.body.eqns)
    seconds = step.cycles * CYCLE_SECONDS / _ACCELERATOR_SPEEDUP
    if seconds > _ACCELERATOR_TRIP_SECONDS or step.launches > _MOST_LAUNCHES_IN_A_TILED_STEP:
        return 1
    # XLA may keep every step's rows and results until the tile ends.
    _, _, rows = scan.split_inputs(scan.body.invars)
    kept = sum(map(bytes_of, (*rows, *scan.body.outvars)))
    spare = allowed_growth_of(loop)
    most = min(
        _MOST_STEPS_IN_A_USERS_TILE,
        _MOST_EQUATIONS_PER_TILE["gpu"] // max(step.equations, 1),
        spare // max(kept, 1),
        scan.length // FEWEST_STEPS,
    )
    return next((k for k in range(most, 1, -1) if scan.length % k == 0), 1)


def _check_cpu_run_time(scan: Scan, step: Effort, copied_bytes: int) -> None:
    _, _, rows = scan.split_inputs(scan.body.invars)
    carries, stacked = scan.split_outputs(scan.body.outvars)
    seconds = (
        step.cycles * CYCLE_SECONDS
        + (step.launches + len(stacked)) * _CPU_LAUNCH_SECONDS
        + sum(map(bytes_of, (*rows, *stacked, *stacked))) / _CPU_BYTES_PER_SECOND
    )
    allowed = _allowed_slowdown(scan.length * seconds)
    if 2 * copied_bytes / _CPU_BYTES_PER_SECOND > allowed:
        raise Declined(
            "separate_inputs",
            f"stacking the steps' separate inputs would make it slower to run; {PASS_STACKED}",
        )
    if seconds > _CPU_THREADED_STEP_SECONDS and not step.products:
        raise Declined(
            "large_step",
            f"it would be slower, as XLA may keep a rolled loop on one core; {WRITE_A_SCAN}",
        )
    # Unrolled, cheap elementwise steps fuse, and their carries never leave the registers.
    carried = sum(map(bytes_of, carries))
    is_one_fusion = not (step.launches or step.maths or stacked)
    traffic = 2 * scan.length * carried / _CPU_BYTES_PER_SECOND
    if is_one_fusion and carried > _CPU_CACHE_BYTES and traffic > allowed:
        raise Declined(
            "slower",
            "it would be slower, as every step would move the carries through memory; "
            f"{WRITE_A_SCAN}",
        )


def _dividing(length: int, wanted: int) -> int:
    """A tile near `wanted` that leaves no remainder, which JAX would copy the sequences for."""
    nearby = sorted(range(wanted // 2 + 1, wanted + wanted // 2 + 1), key=lambda k: abs(k - wanted))
    return next((k for k in nearby if length % k == 0), wanted)
