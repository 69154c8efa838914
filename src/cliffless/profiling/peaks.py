"""The most that a machine can do: from its data sheet, or for a CPU from a short measurement."""

import functools
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cliffless.counting import devices
from cliffless.counting.units import quantity
from cliffless.perf.machine import own_cores

_MANY_CORES, _REPEATS = 8, 5


@dataclass(frozen=True)
class Peak:
    """The speeds of dense products at this precision, and of main memory.

    Attributes:
        origin: Where the figures are from, in words.
    """

    flops_per_second: float
    bytes_per_second: float
    precision: str
    origin: str

    def times(self, count: float) -> "Peak":
        flops, bandwidth = self.flops_per_second * count, self.bytes_per_second * count
        return replace(self, flops_per_second=flops, bytes_per_second=bandwidth)

    def __str__(self) -> str:
        speeds = quantity(self.flops_per_second, "FLOP/s"), quantity(self.bytes_per_second, "B/s")
        return f"{speeds[0]} in {self.precision} and {speeds[1]}, {self.origin}"


_measured: dict[str, float] = {}


def peak_of(device_kind: str, precision: str, achieved: float = 0) -> Peak | None:
    """Of one accelerator, or of all this process's cores. None if the device is not known.

    `achieved` is the FLOP/s that a program has just reached there.
    """
    if device_kind == "cpu":
        return _of_this_cpu("float64" if precision == "float64" else "float32", achieved)
    if (name := devices.name_of(device_kind)) is None:
        return None
    return Peak(*devices.at_precision(name, precision), precision, f"from the {name} data sheet")


def _of_this_cpu(precision: str, achieved: float) -> Peak:
    """It is measured once, and again if a program beats it, since it may have been busy then."""
    if achieved >= _measured.get(precision, 0):
        _measured[precision] = max(_measured.get(precision, 0), _product_speed(precision))
    if achieved > _measured[precision]:
        return Peak(
            achieved, _bandwidth(), precision, "set on this CPU by the program's fastest line"
        )
    return Peak(_measured[precision], _bandwidth(), precision, "measured on this CPU")


def _product_speed(precision: str) -> float:
    side = 960 if own_cores() < _MANY_CORES else 1920  # a power of two collides in the cache
    matrix, result = np.ones((side, side), precision), np.empty((side, side), precision)
    by_all, by_this = time.process_time(), time.thread_time()
    seconds = _least_seconds(lambda: np.matmul(matrix, matrix, out=result))
    # XLA takes every core, also where `OMP_NUM_THREADS=1` holds NumPy to one.
    is_alone = time.process_time() - by_all < 1.1 * (time.thread_time() - by_this)
    return 2 * side**3 / seconds * (own_cores() if is_alone else 1)


@functools.cache
def _bandwidth() -> float:
    """Of a product with a vector, which NumPy spreads over its threads, unlike a copy."""
    rows = 4096 if own_cores() < _MANY_CORES else 16384
    matrix, vector = np.ones((rows, 4096), np.float32), np.ones(4096, np.float32)
    return matrix.nbytes / _least_seconds(lambda: matrix @ vector)


def _least_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=_REPEATS))
