"""The rates from which every run time is estimated."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

import jax

ASSUMED_TRIPS = 100  # of a while loop

_CORES_IN_A_JOB = 16
_FURTHER_THREAD = 0.7  # of the first one's speed: it may share a core, and does share the caches

# Seconds for each unit. `python -m benchmarks.fit` prints this table.
_CPU_RATES = {
    "call": 1.7e-05,
    "kernel far access": 8.1e-10,
    "kernel function cycle": 3.2e-10,
    "kernel maths call": 2.2e-10,
    "kernel near access": 7.3e-10,
    "kernel register access": 1.3e-10,
    "kernel scalar cycle": 3.2e-10,
    "kernel scattered access": 2e-10,
    "kernel stage": 1.9e-09,
    "kernel vector cycle": 2.5e-10,
    "lone function": 2.2e-08,
    "streamed byte": 7.8e-11,
    "wake": 4.9e-05,
    "xla array fusion": 6.6e-09,
    "xla cached byte": 3e-11,
    "xla extreme element": 1.5e-09,
    "xla factor byte": 4.6e-11,
    "xla function cycle": 4e-10,
    "xla fusion": 1.2e-10,
    "xla gathered row": 1.7e-10,
    "xla hash": 1.4e-07,
    "xla hashed word": 9.7e-09,
    "xla inline multiply": 1.2e-10,
    "xla inline product": 4.9e-08,
    "xla launch": 5.5e-08,
    "xla library call": 4.5e-07,
    "xla maths call": 3.1e-09,
    "xla matrix": 2e-07,
    "xla moved element": 1.3e-10,
    "xla multiply": 3.4e-11,
    "xla operation": 5e-10,
    "xla product": 1.5e-06,
    "xla reduced element": 1.3e-10,
    "xla reduced row": 1.6e-08,
    "xla scatter": 2e-10,
    "xla searched element": 2.1e-09,
    "xla stacked byte": 1.4e-10,
    "xla stored byte": 3.3e-11,
    "xla summed row": 1.2e-09,
    "xla trip": 1.9e-08,
    "xla vector": 2.4e-10,
}

# Round figures for an A100 or an H100, not fitted to a device. What is missing costs nothing.
_GPU_RATES = {
    "xla trip": 6e-6,
    "xla launch": 2e-6,
    "xla host read": 8e-6,
    "xla operation": 5e-9,
    "xla vector": 1.6e-12,
    "xla function cycle": 1.6e-13,
    "xla stored byte": 5e-13,
    "xla product": 2e-6,
    "xla multiply": 3.3e-14,
    "xla library call": 8e-6,
    "xla hash": 2e-6,
    "streamed byte": 5e-13,
}


class Usage(dict[str, float]):
    """How much some work uses of each thing that a machine has a rate for."""

    def __missing__(self, _: str) -> float:
        return 0

    def __add__(self, other: Mapping[str, float]) -> "Usage":
        return Usage(self | {name: self[name] + amount for name, amount in other.items()})

    def __mul__(self, times: float) -> "Usage":
        return Usage({name: amount * times for name, amount in self.items()})


@dataclass(frozen=True, eq=False)
class Machine:
    """A target. A form has to be `margin` times as fast as XLA's, where the rates are doubtful."""

    platform: str
    rates: Mapping[str, float]
    cores: int = 1
    margin: float = 1

    def seconds(self, usage: Usage) -> float:
        return sum(self.rates.get(name, 0) * amount for name, amount in usage.items())

    def speed_up(self, pieces: float) -> float:
        """Over one thread, for work that comes in so many independent pieces."""
        return 1 + _FURTHER_THREAD * (max(1, min(pieces, self.cores)) - 1)


def machine_for(platform: str) -> Machine:
    if platform == "cpu":
        return Machine(platform, _CPU_RATES, cores())
    return Machine(platform, _GPU_RATES, margin=1.5)


def cores() -> int:
    """Those that XLA's thread pool gets. A job's processes take one number, and so decide alike."""
    if jax.distributed.is_initialized():
        return _CORES_IN_A_JOB
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
