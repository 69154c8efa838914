"""What `cliffless.cost` and `cliffless.cost_of` return."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from cliffless.counting import table
from cliffless.counting.devices import device_for
from cliffless.counting.marks import KERNEL
from cliffless.counting.tally import Place, Unknown


@dataclass(frozen=True)
class Figures:
    """For one device, or for one part of a program."""

    flops: int = 0
    transcendentals: int = 0
    bytes_accessed: int = 0
    peak_memory: int = 0


@dataclass(frozen=True, kw_only=True)
class Cost(Figures):
    """The cost of one call, summed over its devices. `print` shows it as a table.

    Attributes:
        flops: What the compiled program executes, with the costliest branch of each `cond`.
        model_flops: The textbook count of the program as written. None for compiled HLO alone.
        flops_range: With the cheapest and with the costliest branches.
        unknown: The loops and calls whose cost the figures lack.
        notes: How the figures were got, where that limits them.
        target: The device that the program was compiled for, if one was named.
    """

    model_flops: int | None
    flops_range: tuple[int, int]
    unknown: tuple[Unknown, ...]
    devices: int
    notes: tuple[str, ...] = ()
    target: str | None = None
    _places: Mapping[Place, Figures] = field(repr=False, hash=False)

    @property
    def per_device(self) -> Figures:
        return Figures(*(getattr(self, name) // self.devices for name in Figures.__match_args__))

    @property
    def is_lower_bound(self) -> bool:
        return bool(self.unknown)

    @property
    def arithmetic_intensity(self) -> float:
        """FLOPs for each byte accessed."""
        return self.flops / self.bytes_accessed if self.bytes_accessed else 0.0

    @property
    def by_operation(self) -> dict[str, Figures]:
        return self._grouped("operation")

    @property
    def by_scope(self) -> dict[str, Figures]:
        return self._grouped("scope")

    @property
    def by_source(self) -> dict[str, Figures]:
        return self._grouped("source")

    @property
    def by_kernel(self) -> dict[str, Figures]:
        """Generated kernels alone, by their source lines."""
        return self._grouped("source", only=KERNEL)

    def roofline_seconds(self, device: str | tuple[float, float]) -> float:
        """The time at a device's peak speeds: by name, or as (FLOPs, bytes) per second."""
        return max(self._seconds(device))

    def to_dict(self, device: str | None = None) -> dict[str, Any]:
        """Plain values. The roofline is for `device`, or else for the target."""
        whole = [*Figures.__match_args__, "model_flops", "arithmetic_intensity", "is_lower_bound"]
        return {
            **{name: getattr(self, name) for name in whole},
            "flops_range": list(self.flops_range),
            "devices": self.devices,
            "per_device": asdict(self.per_device),
            "roofline": self._roofline(device or self.target),
            "unknown": [{**asdict(each), "description": str(each)} for each in self.unknown],
            "notes": list(self.notes),
            **{
                key: {name: asdict(part) for name, part in getattr(self, key).items()}
                for key in ("by_operation", "by_scope", "by_source", "by_kernel")
            },
        }

    def to_json(self, device: str | None = None) -> str:
        return json.dumps(self.to_dict(device), indent=2)

    def table(self, device: str | None = None, rows: int = table.ROWS) -> str:
        """With this many rows in each breakdown."""
        return table.render(self.to_dict(device), rows)

    def __str__(self) -> str:
        return self.table()

    def _seconds(self, device: str | tuple[float, float]) -> tuple[float, float]:
        peak, each = device_for(device), self.per_device
        return each.flops / peak.flops_per_second, each.bytes_accessed / peak.bytes_per_second

    def _roofline(self, device: str | None) -> dict[str, Any] | None:
        if device is None:
            return None
        computing, moving = self._seconds(device)
        limit = "compute" if computing >= moving else "memory"
        return {"device": device, "seconds": max(computing, moving), "limit": limit}

    def _grouped(self, key: str, only: str = "") -> dict[str, Figures]:
        """The costliest first, of the operations whose names start with `only`."""
        sums: dict[str, Counter[str]] = {}
        for place, figures in self._places.items():
            if place.operation.startswith(only):
                sums.setdefault(getattr(place, key), Counter()).update(vars(figures))
        ranked = sorted(sums.items(), key=lambda row: (-row[1]["flops"], -row[1]["bytes_accessed"]))
        return {name: Figures(**figures) for name, figures in ranked}
