"""The geometry of a roofline plot."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cliffless.counting.units import quantity
from cliffless.profiling.peaks import Peak, peak_of

WIDTH, HEIGHT = 520, 300
LEFT, RIGHT, TOP, BOTTOM = 64, 504, 16, 256
_LABEL_GAP = 22

_STAND_IN = "h100"


class Mark(NamedTuple):
    x: float
    y: float
    label: str


@dataclass(frozen=True)
class Plot:
    """In pixels."""

    caption: str
    roof: list[Mark]
    points: list[Mark]
    x_ticks: list[Mark]
    y_ticks: list[Mark]


def plot(device_kind: str, intensities: Mapping[str, float]) -> Plot:
    """Each point stands where the roof allows it. `intensities` are FLOPs a byte, by label."""
    peak = peak_of(device_kind, "bfloat16")
    caption = f"The roof is {peak}"
    if peak is None:
        peak = peak_of(_STAND_IN, "bfloat16")
        caption = f"The roof is {peak}, as the peak speeds of this device are not known"
    assert peak is not None
    limits = {label: (value, _roof(peak, value)) for label, value in intensities.items()}
    return _drawn(caption, peak, limits)


def measured(peak: Peak, points: Mapping[str, tuple[float, float]]) -> Plot:
    """`points` are FLOPs a byte and a second, by label."""
    return _drawn(f"The roof is {peak}", peak, points)


def _roof(peak: Peak, intensity: float) -> float:
    return min(peak.flops_per_second, intensity * peak.bytes_per_second)


def _drawn(caption: str, peak: Peak, points: Mapping[str, tuple[float, float]]) -> Plot:
    shown = {label: point for label, point in points.items() if min(point) > 0}
    ridge = peak.flops_per_second / peak.bytes_per_second
    across = [ridge / 10, ridge, *(intensity for intensity, _ in shown.values())]
    up = [peak.flops_per_second, *(rate for _, rate in shown.values())]
    low, high = math.floor(math.log10(min(across) / 2)), math.ceil(math.log10(max(across) * 2))
    floor = math.floor(math.log10(min(_roof(peak, 10.0**low), min(up) / 4)))
    ceiling = math.ceil(math.log10(max(up) * 2))

    def x_of(power: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (power - low) / (high - low), 1)

    def y_of(power: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (power - floor) / (ceiling - floor), 1)

    def mark(intensity: float, rate: float, label: str = "") -> Mark:
        return Mark(x_of(math.log10(intensity)), y_of(math.log10(rate)), label)

    return Plot(
        caption,
        [mark(corner, _roof(peak, corner)) for corner in (10.0**low, ridge, 10.0**high)],
        _without_overlaps([mark(*point, label) for label, point in shown.items()]),
        [Mark(x_of(power), BOTTOM, f"{10.0**power:g}") for power in _powers(low, high)],
        [Mark(LEFT, y_of(power), quantity(10.0**power)) for power in _powers(floor, ceiling)],
    )


def _powers(first: int, last: int) -> range:
    return range(first, last + 1, 1 + (last - first) // 8)


def _without_overlaps(points: list[Mark]) -> list[Mark]:
    """Neighbours share a point and a label."""
    kept: list[Mark] = []
    for point in sorted(points):
        if kept and math.dist(point[:2], kept[-1][:2]) < _LABEL_GAP:
            kept[-1] = kept[-1]._replace(label=f"{kept[-1].label}, {point.label}")
        else:
            kept.append(point)
    return kept
