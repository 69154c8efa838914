"""Measured times, with the work that was done in them."""

from dataclasses import asdict, dataclass
from typing import Any

from cliffless.counting.units import percentage
from cliffless.jaxpr.findings import Finding
from cliffless.profiling.peaks import Peak

UNATTRIBUTED = "(unattributed)"


@dataclass(frozen=True, kw_only=True)
class Speed:
    """The time and the work of one call, or of a part of it. Work is summed over the devices.

    Attributes:
        flops: What the compiled program executes.
        model_flops: Without recomputation.
        is_lower_bound: Whether some of the work could not be counted.
        peak: Of all the devices, at the precision of most of the work. None if it is not known.
    """

    seconds: float
    flops: int = 0
    model_flops: int = 0
    bytes_accessed: int = 0
    is_lower_bound: bool = False
    peak: Peak | None = None

    @property
    def flops_per_second(self) -> float:
        return self.flops / self.seconds if self.seconds else 0.0

    @property
    def bytes_per_second(self) -> float:
        return self.bytes_accessed / self.seconds if self.seconds else 0.0

    @property
    def utilisation(self) -> float | None:
        """The share of the peak FLOP/s that the executed FLOPs reach."""
        return self._of_the_peak(self.flops)

    @property
    def model_utilisation(self) -> float | None:
        return self._of_the_peak(self.model_flops)

    def _of_the_peak(self, flops: int) -> float | None:
        if self.peak is None:
            return None
        return flops / self.seconds / self.peak.flops_per_second if self.seconds else 0.0

    def _figures(self) -> dict[str, Any]:
        names = ["seconds", "flops", "model_flops", "bytes_accessed", "is_lower_bound"]
        names += ["flops_per_second", "bytes_per_second", "utilisation", "model_utilisation"]
        peak = self.peak and {**asdict(self.peak), "description": str(self.peak)}
        return {**{name: getattr(self, name) for name in names}, "peak": peak}


@dataclass(frozen=True)
class PossibleCliff:
    """A line that takes much of the time, and runs far below what the machine allows.

    Attributes:
        cause: "launches", "tiny_matrices", "temporary", "callback", "kernel" or "unknown".
        detail: The cause in words, or "" if it is unknown.
        of_roofline: Its speed, as a share of its roofline's.
    """

    cause: str
    detail: str
    of_roofline: float

    def __str__(self) -> str:
        speed = f"it runs at {percentage(self.of_roofline)} of its roofline"
        return f"{speed}: {self.detail}" if self.detail else speed


@dataclass(frozen=True, kw_only=True)
class Line(Speed):
    """One of the user's source lines, with all that it calls.

    Attributes:
        source: `file:line`, or "(unattributed)" for the time that belongs to none.
        share: Of the call's time.
        findings: Those of the line, and of the loops that it is in.
    """

    source: str
    share: float
    findings: tuple[Finding, ...] = ()
    cliff: PossibleCliff | None = None

    def to_dict(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "share": self.share,
            **self._figures(),
            "findings": [*map(asdict, self.findings)],
            "cliff": self.cliff and {**asdict(self.cliff), "description": str(self.cliff)},
        }


@dataclass(frozen=True, kw_only=True)
class Timing(Speed):
    """One call of a program.

    Attributes:
        lines: The slowest first. Their times add up to the call's.
        notes: What limits the figures.
    """

    lines: tuple[Line, ...] = ()
    notes: tuple[str, ...] = ()

    def figures(self) -> dict[str, Any]:
        """As plain values."""
        lines = [line.to_dict() for line in self.lines]
        return {**self._figures(), "lines": lines, "notes": list(self.notes)}
