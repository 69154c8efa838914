"""A cost as plain text."""

from collections.abc import Mapping
from typing import Any

from cliffless.counting.marks import KERNEL
from cliffless.counting.units import aligned, duration, printable, quantity, shortened

ROWS = 8

_FIGURES = {
    "flops": ("FLOPs", ""),
    "transcendentals": ("Transcendentals", ""),
    "bytes_accessed": ("Bytes accessed", "B"),
    "peak_memory": ("Peak memory", "B"),
}


def render(cost: Mapping[str, Any], rows: int) -> str:
    """From `Cost.to_dict`."""
    sections = [_totals(cost)]
    breakdowns = {
        "Operation": _operations(cost),
        "Scope": cost["by_scope"],
        "Source line": cost["by_source"],
    }
    for title, parts in breakdowns.items():
        if rows > 0 and any(parts):
            sections.append(_breakdown(title, parts, rows, cost["flops"]))
    if unknown := [f"  {each['description']}" for each in cost["unknown"]]:
        sections.append(["Unknown, so the totals are a lower bound:", *unknown])
    sections.append(cost["notes"])
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def _operations(cost: Mapping[str, Any]) -> dict[str, Any]:
    """Each kernel is a row of its own, under the line that it was made from."""
    parts = {name: x for name, x in cost["by_operation"].items() if not name.startswith(KERNEL)}
    for source, part in cost["by_kernel"].items():
        parts[f"kernel at {shortened(source, 46)}" if source else "kernel"] = part
    return dict(
        sorted(parts.items(), key=lambda row: (-row[1]["flops"], -row[1]["bytes_accessed"]))
    )


def _totals(cost: Mapping[str, Any]) -> list[str]:
    devices, bound = cost["devices"], "at least " * cost["is_lower_bound"]
    rows = [["", "Total", *[f"On each of {devices} devices"] * (devices > 1)]]
    for name, (title, unit) in _FIGURES.items():
        sums = [cost[name], *[cost["per_device"][name]] * (devices > 1)]
        rows.append([title, *(bound * (name != "peak_memory") + quantity(x, unit) for x in sums)])
    if cost["model_flops"] is not None:
        rows.insert(2, ["Model FLOPs", bound + quantity(cost["model_flops"])])
    lines = aligned(rows)
    fewest, most = map(quantity, cost["flops_range"])
    if fewest != most:
        lines.append(f"FLOPs range from {fewest} to {most} with the branches.")
    lines.append(f"Arithmetic intensity is {cost['arithmetic_intensity']:.3g} FLOPs a byte.")
    if roofline := cost["roofline"]:
        time = duration(roofline["seconds"])
        lines.append(
            f"The roofline time on {roofline['device']} is {time}, set by {roofline['limit']}."
        )
    return lines


def _breakdown(title: str, parts: Mapping[str, Any], rows: int, flops: int) -> list[str]:
    shown, rest = list(parts.items())[:rows], list(parts.values())[rows:]
    if rest:
        shown.append((f"({len(rest)} more)", {k: sum(part[k] for part in rest) for k in _FIGURES}))
    lines = [[title, "Share", *(heading for heading, _ in _FIGURES.values())]]
    for name, part in shown:
        figures = (quantity(part[key], unit) for key, (_, unit) in _FIGURES.items())
        lines.append(
            [shortened(name) or "(none)", f"{part['flops'] / max(flops, 1):.1%}", *figures]
        )
    return aligned(lines)
