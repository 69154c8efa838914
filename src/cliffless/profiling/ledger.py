"""Time and work by source line, which add up over calls and executables."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cliffless.jaxpr.findings import Finding
from cliffless.perf.machine import Usage
from cliffless.profiling import causes
from cliffless.profiling.causes import Cause
from cliffless.profiling.launches import Launch
from cliffless.profiling.peaks import Peak, peak_of
from cliffless.profiling.result import UNATTRIBUTED, Line, PossibleCliff, Timing

_CLIFF_SHARE, _CLIFF_SPEED = 1 / 10, 1 / 20
_SHORTEST_CLIFF = 50e-6  # a shorter line costs little more than dispatching the call
_CAUSE_SHARE = 1 / 3
_NOT_COUNTED = "A figure with ≥ lacks work that is not known, such as a while loop's in a kernel."


@dataclass
class Account:
    """What one line has been charged with. `loops` are the lines of the loops that it is in."""

    figures: Usage = field(default_factory=Usage)
    flops_by_precision: Usage = field(default_factory=Usage)
    seconds_by_cause: dict[Cause, float] = field(default_factory=dict)
    loops: set[str] = field(default_factory=set)

    def add_time(self, seconds: float, cause: Cause | None = None) -> None:
        self.figures["seconds"] += seconds
        if cause is not None:
            self.seconds_by_cause[cause] = self.seconds_by_cause.get(cause, 0) + seconds

    def add_work(self, launch: Launch, runs: float, is_tiny: bool) -> None:
        """A better form would move no large temporary, and keep a tiny step's in registers."""
        avoidable = launch.work.bytes_accessed if is_tiny else launch.temporary_bytes
        self.figures["flops"] += launch.work.flops * runs
        self.figures["model_flops"] += launch.model_flops * runs
        self.figures["bytes_accessed"] += launch.work.bytes_accessed * runs
        self.figures["avoidable_bytes"] += avoidable * runs
        self.figures["unknown"] += launch.is_lower_bound * runs
        self.flops_by_precision[launch.precision] += launch.work.flops * runs
        loop = launch.loop
        while loop is not None:
            self.loops.add(loop.source)
            loop = loop.outer

    def add(self, other: "Account", times: float = 1) -> None:
        self.figures += other.figures * times
        self.flops_by_precision += other.flops_by_precision * times
        for cause, seconds in other.seconds_by_cause.items():
            self.seconds_by_cause[cause] = self.seconds_by_cause.get(cause, 0) + seconds * times
        self.loops |= other.loops

    @property
    def precision(self) -> str:
        """That of most of its FLOPs."""
        flops = self.flops_by_precision
        return max(flops, key=flops.__getitem__, default="float32")


@dataclass
class Ledger:
    """The accounts of some calls of a function.

    Attributes:
        model_flops: Of the program as written, which the lines' own need not add up to.
        machines: How many accelerators, or processes on CPUs, share the work.
    """

    accounts: dict[str, Account] = field(default_factory=dict)
    calls: float = 0
    model_flops: float = 0
    device_kind: str = ""
    machines: int = 1
    notes: tuple[str, ...] = ()

    def account(self, source: str) -> Account:
        return self.accounts.setdefault(source or UNATTRIBUTED, Account())

    def add(self, other: "Ledger", times: float = 1) -> None:
        for source, account in other.accounts.items():
            self.account(source).add(account, times)
        self.calls += other.calls * times
        self.model_flops += other.model_flops * times
        self.device_kind, self.machines = other.device_kind, max(self.machines, other.machines)
        self.notes = tuple(dict.fromkeys((*self.notes, *other.notes)))

    def timing(self, findings: Sequence[Finding]) -> Timing:
        """Of the mean call."""
        whole = Account()
        for account in self.accounts.values():
            whole.add(account)
        peak = functools.cache(functools.partial(self._peak, whole))
        totals = self._speed(whole, peak(whole.precision))
        totals["model_flops"] = round(self.model_flops / self.calls)
        lines = [
            self._line(source, account, whole, peak(account.precision), findings)
            for source, account in self.accounts.items()
            if account.figures["seconds"]
        ]
        notes = [*self.notes, *[_NOT_COUNTED] * totals["is_lower_bound"]]
        if totals["peak"] is None:
            notes.append(f"The peak speeds of {self.device_kind} are not known.")
        ranked = sorted(lines, key=lambda line: -line.seconds)
        return Timing(**totals, lines=tuple(ranked), notes=tuple(notes))

    def _peak(self, whole: Account, precision: str) -> Peak | None:
        speeds = [
            each.figures["flops"] / each.figures["seconds"] / self.machines
            for each in self.accounts.values()
            if each.precision == precision and _is_large(each, whole)
        ]
        peak = peak_of(self.device_kind, precision, achieved=max(speeds, default=0))
        return peak and peak.times(self.machines)

    def _line(
        self,
        source: str,
        account: Account,
        whole: Account,
        peak: Peak | None,
        findings: Sequence[Finding],
    ) -> Line:
        is_long = account.figures["seconds"] >= _SHORTEST_CLIFF * self.calls
        is_judged = is_long and _is_large(account, whole) and source != UNATTRIBUTED
        return Line(
            **self._speed(account, peak),
            source=source,
            share=account.figures["seconds"] / whole.figures["seconds"],
            findings=tuple(each for each in findings if each.source in {source, *account.loops}),
            cliff=_cliff(account, peak) if is_judged and peak else None,
        )

    def _speed(self, account: Account, peak: Peak | None) -> dict[str, Any]:
        """The fields of a `Speed`."""
        each = account.figures * (1 / self.calls)
        return {
            "seconds": each["seconds"],
            **{name: round(each[name]) for name in ("flops", "model_flops", "bytes_accessed")},
            "is_lower_bound": bool(each["unknown"]),
            "peak": peak,
        }


def _is_large(account: Account, whole: Account) -> bool:
    return account.figures["seconds"] > _CLIFF_SHARE * whole.figures["seconds"]


def _cliff(account: Account, peak: Peak) -> PossibleCliff | None:
    figures, by_cause = account.figures, account.seconds_by_cause
    moved = figures["bytes_accessed"] - figures["avoidable_bytes"]
    least = max(figures["flops"] / peak.flops_per_second, moved / peak.bytes_per_second)
    by_name = sum((Usage({cause.name: x}) for cause, x in by_cause.items()), Usage())
    cause = max(by_cause, key=lambda x: (by_name[x.name], by_cause[x]), default=causes.UNKNOWN)
    if by_name[cause.name] < _CAUSE_SHARE * figures["seconds"]:
        cause = causes.UNKNOWN
    # Work that could not be counted may well fill the time.
    is_known = not figures["unknown"] or cause.name in ("callback", "launches")
    if is_known and least < _CLIFF_SPEED * figures["seconds"]:
        return PossibleCliff(cause.name, cause.detail, least / figures["seconds"])
    return None
