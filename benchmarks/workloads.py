"""Real libraries under `cliffless.install()` in strict mode, beside stock JAX.

python -m benchmarks.workloads [NAME ...]
"""

import argparse
import functools
import gc
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

import cliffless
from benchmarks import libraries
from cliffless.api.differences import Difference, differences
from cliffless.api.measure import run_times, warm_up
from cliffless.counting.units import duration, ratio


class Workload(NamedTuple):
    """`small` are the sizes for the tests. An accept test needs float64 to come out alike."""

    build: Callable[..., libraries.Call]
    full: tuple[Any, ...]
    small: tuple[Any, ...] | None = None
    needs_x64: bool = False


WORKLOADS = {
    "eager_operations": Workload(libraries.eager_operations, (16,)),
    "flax_transformer": Workload(libraries.flax_transformer, (12, 128, 64), (2, 16, 8)),
    "equinox_rnn": Workload(libraries.equinox_rnn, (16, 32, 100), (8, 4, 12)),
    "equinox_rnn_wide": Workload(libraries.equinox_rnn, (256, 64, 50)),
    "diffrax_neural_ode": Workload(libraries.diffrax_neural_ode, (32, 16, 50)),
    "diffrax_adaptive": Workload(libraries.diffrax_adaptive, (50.0, False), (2.0, False), True),
    "diffrax_implicit": Workload(libraries.diffrax_adaptive, (10.0, True), None, True),
    "numpyro_regression": Workload(libraries.numpyro_regression, (1000, 500), None, True),
    "numpyro_time_series": Workload(libraries.numpyro_time_series, (500, 500), (20, 5), True),
}
_TOLERANCE_IN_FLOAT64 = 1e-6  # solvers and samplers amplify rounding


def under(is_installed: bool, call: libraries.Call) -> Any:
    if is_installed:
        cliffless.install(strict=True)
    try:
        return jax.block_until_ready(call())
    finally:
        cliffless.uninstall()


def mismatches(workload: Workload, stock: Any, ours: Any) -> list[Difference]:
    rtol = _TOLERANCE_IN_FLOAT64 if workload.needs_x64 else None
    return [each for each in differences(stock, ours, rtol) if each.mismatches]


def _first_call(workload: Workload, is_installed: bool) -> tuple[float, Any]:
    jax.clear_caches()
    call = under(is_installed, lambda: workload.build(*workload.full))
    gc.collect()
    started = time.perf_counter()
    result = under(is_installed, call)
    return time.perf_counter() - started, result


def _compare(name: str, rounds: int, seconds: float) -> bool:
    workload = WORKLOADS[name]
    firsts = [[_first_call(workload, side) for side in (False, True)] for _ in range(rounds)]
    stock, ours = (min(each[side][0] for each in firsts) for side in (0, 1))
    wrong = mismatches(workload, *(result for _, result in firsts[0]))
    call = workload.build(*workload.full)  # one for both: where arrays lie can move a time by 30%
    calls = [functools.partial(under, side, call) for side in (False, True)]
    run_times(calls, 0)
    before, after = run_times(calls, seconds)
    print(
        f"{name:22} first call {duration(stock):>8} {duration(ours):>8} {ratio(stock, ours):>6}   "
        f"run {duration(before):>8} {duration(after):>8} {ratio(before, after):>6}   "
        f"{wrong[0] if wrong else 'same values'}",
        flush=True,
    )
    return not wrong


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"Of: {', '.join(WORKLOADS)}.")
    parser.add_argument("--rounds", type=int, default=3, help="First calls. The least counts.")
    parser.add_argument("--seconds", type=float, default=3, help="For timing later calls.")
    options = parser.parse_args()
    if unknown := set(options.names) - WORKLOADS.keys():
        parser.error(f"unknown workload {min(unknown)!r}")
    warm_up()
    print(f"JAX {jax.__version__}: stock, cliffless and the speed-up")
    matched = []
    for name in options.names or WORKLOADS:
        with jax.enable_x64(WORKLOADS[name].needs_x64):
            matched.append(_compare(name, options.rounds, options.seconds))
    sys.exit(0 if all(matched) else 1)


if __name__ == "__main__":
    main()
