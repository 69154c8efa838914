"""Findings and measurements as plain text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from cliffless.counting.units import aligned, duration, printable, ratio, shortened, size
from cliffless.jaxpr.findings import Finding
from cliffless.report.document import STAGES
from cliffless.report.excerpts import code_at

NO_FINDINGS = "No findings: the program runs as stock JAX."
_MOST_PROGRAMS, _MOST_DIFFERENCES = 8, 6


def finding_lines(findings: Iterable[Finding]) -> list[str]:
    """Those of one source line stand together, above the text of that line."""
    by_source: dict[str, Counter[Finding]] = {}
    for finding in findings:
        by_source.setdefault(finding.source, Counter())[finding] += 1
    lines = []
    for source, group in by_source.items():
        for each, programs in group.items():
            shared = f" (in {programs} programs)" * (programs > 1)
            lines.append(f"{source}: {each.kind} {each.verdict}: {each.reason}{shared}")
            lines += [f"    To change that: {each.advice}"] if each.advice else []
        lines += [f"    | {code}"] if (code := code_at(source)) else []
    return list(map(printable, lines))


def summary_lines(reports: Sequence[Any]) -> list[str]:
    """Of a whole run, from its `cliffless.Report`s."""
    if not reports:
        return ["cliffless: no program was compiled."]
    findings = [finding for report in reports for finding in report.findings]
    applied = sum(finding.applied for finding in findings)
    count = sum(report.compilations for report in reports)
    ranked = sorted(reports, key=lambda report: -sum(report.stages.values()))
    stages = STAGES[:-1]
    rows = [["Program", "Compiled", *map(str.capitalize, stages)]] + [
        [shortened(each.name), f"{each.compilations}×", *(duration(each.stages[s]) for s in stages)]
        for each in ranked[:_MOST_PROGRAMS]
    ]
    heading = (
        f"cliffless: {count} program{'s' * (count != 1)} compiled, "
        f"{applied} rewrite{'s' * (applied != 1)} applied, {len(findings) - applied} declined."
    )
    listed = ["", *finding_lines(findings)] if findings else []
    return [heading, *listed, "", *aligned(rows), *_more(len(ranked) - _MOST_PROGRAMS)]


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
