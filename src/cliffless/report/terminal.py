"""Findings and measurements as plain text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from cliffless.counting.units import (
    aligned,
    duration,
    percentage,
    printable,
    quantity,
    ratio,
    shortened,
    size,
)
from cliffless.jaxpr.findings import Finding
from cliffless.profiling.result import Line, Speed, Timing
from cliffless.report.document import STAGES
from cliffless.report.excerpts import code_at

NO_FINDINGS = "No findings: the program runs as stock JAX."
_MOST_PROGRAMS, _MOST_DIFFERENCES, _MOST_LINES = 8, 6, 8
_MOST_PROFILES, _LEAST_SHARE = 3, 0.05  # of a run's time, for a program's lines to be shown


def finding_lines(findings: Iterable[Finding], timed: Sequence[Line] = ()) -> list[str]:
    """Those of one source line stand together, above its text. The slowest lines come first."""
    cliffs = {line.source: line.cliff for line in timed if line.cliff}
    by_source = {line.source: Counter[Finding]() for line in timed}
    folded = 0
    for finding in findings:
        group = by_source.setdefault(finding.source, Counter())
        if finding.minor:
            folded += 1
        else:
            group[finding] += 1
    lines = []
    for source, group in by_source.items():
        lines += [f"{source}: possible cliff: {cliffs[source]}"] if source in cliffs else []
        for each, programs in group.items():
            shared = f" (in {programs} programs)" * (programs > 1)
            lines.append(f"{source}: {each.kind} {each.verdict}: {each.reason}{shared}")
            lines += [f"    To change that: {each.advice}"] if each.advice else []
        if (group or source in cliffs) and (code := code_at(source)):
            lines.append(f"    | {code}")
    if folded:
        count = f"{folded} minor finding{'s' * (folded != 1)}"
        lines.append(f"({count} inside libraries or JAX, listed in the JSON and HTML reports)")
    return list(map(printable, lines))


def profile_lines(report: Any) -> list[str]:
    """Of a `cliffless.Report` that has a timing."""
    listed = finding_lines(report.findings, report.timing.lines)
    return [*_timing_lines(report.name, report.timing), *[""] * bool(listed), *listed]


def _timing_lines(name: str, timing: Timing) -> list[str]:
    flops, moved, executed, model = _speeds(timing, "FLOP/s", "B/s")
    lines = [f"{shortened(name)}: {duration(timing.seconds)} a call, at {flops} and {moved}."]
    if timing.peak is not None:
        lines.append(f"Utilisation is {executed} by executed FLOPs and {model} by model FLOPs.")
        lines.append(f"The peak is {timing.peak}.")
    rows = [["Source line", "Time", "Share", "FLOP/s", "B/s", "Utilisation", "By model"]] + [
        [shortened(line.source, 40), duration(line.seconds), percentage(line.share), *_speeds(line)]
        for line in timing.lines[:_MOST_LINES]
    ]
    return [*lines, "", *aligned(rows), *_more(len(timing.lines) - _MOST_LINES), *timing.notes]


def _speeds(speed: Speed, flops_unit: str = "", bytes_unit: str = "") -> list[str]:
    shares = speed.utilisation, speed.model_utilisation
    figures = [
        quantity(speed.flops_per_second, flops_unit),
        quantity(speed.bytes_per_second, bytes_unit),
        *("" if share is None else percentage(share) for share in shares),
    ]
    if not speed.is_lower_bound:
        return figures
    return [each and "≥" + each.replace("<0.1", "0") for each in figures]


def summary_lines(reports: Sequence[Any]) -> list[str]:
    """Of a whole run, from its `cliffless.Report`s."""
    if not reports:
        return ["cliffless: no program was compiled."]
    findings = [finding for report in reports for finding in report.findings]
    applied = sum(finding.applied for finding in findings)
    count = sum(report.compilations for report in reports)
    heading = (
        f"cliffless: {count} program{'s' * (count != 1)} compiled, "
        f"{applied} rewrite{'s' * (applied != 1)} applied, {len(findings) - applied} declined."
    )
    profiled = _main_profiles(reports)
    listed = finding_lines(findings, [line for each in profiled for line in each.timing.lines])
    profiles = [_timing_lines(each.name, each.timing) for each in profiled]
    table = _program_lines(reports)
    is_timed = reports[0].calls is not None
    sections = [table, *profiles, listed] if is_timed else [listed, table]
    return [heading, *(line for section in sections if section for line in ("", *section))]


def _main_profiles(reports: Sequence[Any]) -> list[Any]:
    """The reports of the programs that ran the longest."""
    total = sum(each.stages.get("running", 0) for each in reports)
    timed = (x for x in reports if x.timing and x.stages["running"] >= _LEAST_SHARE * total)
    return sorted(timed, key=lambda each: -each.stages["running"])[:_MOST_PROFILES]


def _program_lines(reports: Sequence[Any]) -> list[str]:
    ranked = sorted(reports, key=lambda report: -sum(report.stages.values()))
    is_timed = ranked[0].calls is not None
    stages = STAGES if is_timed else STAGES[:-1]
    rows = [["Program", "Compiled", *map(str.capitalize, stages), *["Calls"] * is_timed]]
    for each in ranked[:_MOST_PROGRAMS]:
        times = [duration(each.stages[stage]) for stage in stages]
        calls = [f"{each.calls:,}"] if is_timed else []
        rows.append([shortened(each.name), f"{each.compilations}×", *times, *calls])
    return [*aligned(rows), *_more(len(ranked) - _MOST_PROGRAMS)]


def comparison_lines(verdict: str, differences: Sequence[str], stock: Any, ours: Any) -> list[str]:
    """Of two `cliffless.Measurement`s."""
    rows = [
        ["", "stock JAX", "cliffless", "ratio"],
        _row("First call", stock.first_call, ours.first_call, duration),
        _row("Run time", stock.run_time, ours.run_time, duration),
        _row("Peak memory", stock.peak_memory, ours.peak_memory, size),
    ]
    shown = [f"  {printable(each)}" for each in differences[:_MOST_DIFFERENCES]]
    return [verdict, *shown, *_more(len(differences) - _MOST_DIFFERENCES), "", *aligned(rows)]


def _row(title: str, stock: float, ours: float, written: Any) -> list[str]:
    return [title, written(stock), written(ours), ratio(stock, ours) if ours else ""]


def _more(count: int) -> list[str]:
    return [f"  ({count} more)"] if count > 0 else []
