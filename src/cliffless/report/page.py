"""A document as HTML: a whole page, or a fragment for a notebook. It loads and runs nothing."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from cliffless.counting import units
from cliffless.counting.units import printable, shortened
from cliffless.profiling.peaks import Peak
from cliffless.report import files, roofline
from cliffless.report.document import STAGES
from cliffless.report.excerpts import code_at, listings

_MOST_BARS, _MOST_COSTS, _MOST_LINES, _MOST_LISTED = 12, 6, 8, 40


def check_name(file: str) -> None:
    if _suffix(file) not in (".json", ".html", ".htm"):
        raise ValueError(f"A report's name ends in .json or .html, and {file!r} does not.")


def save(document: Mapping[str, Any], file: str) -> None:
    check_name(file)
    is_json = _suffix(file) == ".json"
    text = json.dumps(document, indent=2) if is_json else _render("page.html", document)
    files.write(file, f"{text}\n".encode())


def fragment(document: Mapping[str, Any], preamble: str = "") -> str:
    return _render("report.html", document, preamble)


def _suffix(file: str) -> str:
    return os.path.splitext(file)[1].lower()


def _render(template: str, document: Mapping[str, Any], preamble: str = "") -> str:
    """A document of the first release lacks the keys that are given defaults here."""
    findings = [{"minor": False, **each} for each in document["findings"]]
    programs = [
        {"calls": None, "profile": None, **each, "total": sum(each["seconds"].values())}
        for each in document["programs"]
    ]
    profiled = [each for each in programs if each["profile"]]
    profiled.sort(key=lambda each: -each["seconds"].get("running", 0))
    costed = [each for each in programs if each["cost"] and not each["profile"]]
    costed.sort(key=lambda each: -each["cost"]["flops"])
    return (
        _templates()
        .get_template(template)
        .render(
            document,
            preamble=preamble.splitlines(),
            findings=findings,
            programs=programs,
            profiles=[{**each, **_measured(each["profile"])} for each in profiled[:_MOST_COSTS]],
            profiles_left_out=len(profiled[_MOST_COSTS:]),
            bars=[each for each in programs if each["total"]][:_MOST_BARS],
            stages=[
                stage for stage in STAGES if any(stage in each["seconds"] for each in programs)
            ],
            costs=[{**each, **_breakdown(each)} for each in costed[:_MOST_COSTS]],
            costs_left_out=len(costed[_MOST_COSTS:]),
            frame=roofline,
            distinct=_distinct,
        )
    )


def _distinct(findings: Sequence[Mapping[str, Any]]) -> list[tuple[Mapping[str, Any], int]]:
    """Each of one line's findings, with the number of programs that have it."""
    groups: dict[tuple[str, bool, str], list[Mapping[str, Any]]] = {}
    for each in findings:
        groups.setdefault((each["kind"], each["applied"], each["detail"]), []).append(each)
    return [(group[0], len(group)) for group in groups.values()]


def _breakdown(program: Mapping[str, Any]) -> dict[str, Any]:
    cost = program["cost"]
    parts = [
        item for item in cost["by_source"].items() if item[1]["flops"] or item[1]["bytes_accessed"]
    ]
    lines = [
        {"source": source, "code": code_at(source), **part} for source, part in parts[:_MOST_LINES]
    ]
    intensities = {
        str(number): line["flops"] / line["bytes_accessed"]
        for number, line in enumerate(lines, start=1)
        if line["bytes_accessed"]
    }
    intensities["all"] = cost["arithmetic_intensity"]
    return {
        "lines": lines,
        "lines_left_out": len(parts[_MOST_LINES:]),
        "plot": roofline.plot(program["device"], intensities),
    }


def _measured(profile: Mapping[str, Any]) -> dict[str, Any]:
    lines, peak = profile["lines"][:_MOST_BARS], profile["peak"]
    labelled = {**{str(n): line for n, line in enumerate(lines, start=1)}, "all": profile}
    points = {
        label: (each["flops"] / each["bytes_accessed"], each["flops_per_second"])
        for label, each in labelled.items()
        if each["bytes_accessed"] and not each["is_lower_bound"]
    }
    roof = peak and Peak(**{name: peak[name] for name in Peak.__match_args__})
    timed = {line["source"]: line for line in profile["lines"][:_MOST_LISTED]}
    return {
        "lines": lines,
        "plot": roof and roofline.measured(roof, points),
        "timed": timed,
        "listings": listings(timed),
    }


def _as_text(value: Any) -> Any:
    """Jinja escapes markup. This shows control characters, and a file name's undecodable bytes."""
    return printable(value) if type(value) is str else value


@functools.cache
def _templates() -> Any:
    import jinja2  # only those who look at a page wait for it

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("cliffless.report"),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        duration=units.duration,
        quantity=units.quantity,
        percentage=units.percentage,
        shortened=shortened,
        percent=lambda part, whole: f"{100 * part / whole if whole else 0:.1f}%",
    )
    return templates
