"""The geometry of a roofline plot, and the roof of the device that a program was compiled for."""

import functools
import math
import re
import timeit
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cliffless.counting.devices import DEVICES, Device
from cliffless.counting.units import quantity

WIDTH, HEIGHT = 520, 300
LEFT, RIGHT, TOP, BOTTOM = 64, 504, 16, 256
_LABEL_GAP = 22

# How JAX's `device_kind` spells those that it does not spell as `DEVICES` does.
_KINDS = {"tpu-v5e": "tpu-v5-lite", "tpu-v6e": "tpu-v6-lite", "tpu-v5p": "tpu-v5$"}
_STAND_IN = "h100"


class Mark(NamedTuple):
    x: float
    y: float
    label: str


@dataclass(frozen=True)
class Plot:
    """In pixels. A point stands where the roof allows it: nothing in the plot is a timing."""

    caption: str
    roof: list[Mark]
    points: list[Mark]
    x_ticks: list[Mark]
    y_ticks: list[Mark]


def plot(device_kind: str, intensities: Mapping[str, float]) -> Plot:
    """`intensities` are FLOPs for each byte, by label."""
    name, (flops, bandwidth) = _roof_for(device_kind)
    shown = {label: value for label, value in intensities.items() if value > 0}
    ridge = flops / bandwidth
    low = math.floor(math.log10(min([ridge / 10, *shown.values()]) / 2))
    high = math.ceil(math.log10(max([ridge, *shown.values()]) * 2))
    floor, ceiling = math.floor(math.log10(bandwidth) + low), math.ceil(math.log10(flops * 2))

    def x_of(power: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (power - low) / (high - low), 1)

    def y_of(power: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (power - floor) / (ceiling - floor), 1)

    def on_roof(intensity: float, label: str = "") -> Mark:
        rate = min(flops, intensity * bandwidth)
        return Mark(x_of(math.log10(intensity)), y_of(math.log10(rate)), label)

    return Plot(
        f"{name}: {quantity(flops, 'FLOP/s')} and {quantity(bandwidth, 'B/s')}",
        [on_roof(intensity) for intensity in (10.0**low, ridge, 10.0**high)],
        _without_overlaps([on_roof(value, label) for label, value in shown.items()]),
        [Mark(x_of(power), BOTTOM, f"{10.0**power:g}") for power in _powers(low, high)],
        [Mark(LEFT, y_of(power), quantity(10.0**power)) for power in _powers(floor, ceiling)],
    )


def _powers(first: int, last: int) -> range:
    return range(first, last + 1, 1 + (last - first) // 8)


def _without_overlaps(points: list[Mark]) -> list[Mark]:
    """Neighbours share a point and a label."""
    kept: list[Mark] = []
    for point in sorted(points):
        if kept and point.x - kept[-1].x < _LABEL_GAP:
            kept[-1] = kept[-1]._replace(label=f"{kept[-1].label}, {point.label}")
        else:
            kept.append(point)
    return kept


def _roof_for(device_kind: str) -> tuple[str, Device]:
    kind = device_kind.lower().replace(" ", "-")
    if kind == "cpu":
        return "This CPU, measured with NumPy in float32", _this_cpu()
    for name, device in DEVICES.items():
        if name in kind or re.search(_KINDS.get(name, name), kind):
            return f"{name}, from its data sheet for bfloat16", device
    return f"{_STAND_IN}, as the peak speeds of this device are not known", DEVICES[_STAND_IN]


@functools.cache
def _this_cpu() -> Device:
    matrix, source = np.ones((1024, 1024), np.float32), np.ones(2**25, np.float32)
    target = np.empty_like(source)
    product = min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=4))
    copy = min(timeit.repeat(lambda: np.copyto(target, source), number=1, repeat=3))
    return Device(2 * len(matrix) ** 3 / product, 2 * source.nbytes / copy)
