"""Reports as plain values: what JSON holds, and what the page is drawn from."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import jax

from cliffless.jaxpr.findings import Finding
from cliffless.report.excerpts import code_at

VERSION = 1
STAGES = ("tracing", "passes", "lowering", "compiling", "running")


def of(title: str, reports: Sequence[Any]) -> dict[str, Any]:
    """Of `cliffless.Report`s, the one that took the longest first."""
    ranked = sorted(reports, key=lambda report: -sum(report.stages.values()))
    return {
        "version": VERSION,
        "title": title,
        "jax": jax.__version__,
        "findings": [
            _finding(finding, report.name) for report in ranked for finding in report.findings
        ],
        "programs": list(map(_program, ranked)),
    }


def _finding(finding: Finding, program: str) -> dict[str, Any]:
    more = {"reason": finding.reason, "advice": finding.advice, "code": code_at(finding.source)}
    return {"program": program, **asdict(finding), **more}


def _program(report: Any) -> dict[str, Any]:
    return {
        "name": report.name,
        "source": report.source,
        "device": report.device,
        "compilations": report.compilations,
        "seconds": {stage: report.stages[stage] for stage in STAGES if stage in report.stages},
        "calls": report.calls,
        "cost": report.cost and report.cost.to_dict(),
        "profile": report.timing and _profile(report.timing.figures()),
    }


def _profile(figures: dict[str, Any]) -> dict[str, Any]:
    lines = [{**line, "code": code_at(line["source"])} for line in figures["lines"]]
    return {**figures, "lines": lines}
