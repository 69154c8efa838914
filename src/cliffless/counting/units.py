"""Durations, sizes, names and columns, for people to read."""

import os
from collections.abc import Sequence


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.1f} s"
    if seconds >= 0.9995e-3:
        return f"{seconds * 1e3:.3g} ms"
    return f"{seconds * 1e6:.0f} µs" if seconds >= 0.9995e-6 else f"{seconds * 1e9:.0f} ns"


def size(count: int) -> str:
    if count >= 999_500:
        return f"{count / 1e6:.1f} MB"
    return f"{count / 1e3:.0f} kB" if count >= 1000 else f"{count} B"


def ratio(before: float, after: float) -> str:
    gain = before / after
    return f"{gain:.0f}×" if gain >= 10 else f"{gain:.2f}×"


def percentage(share: float) -> str:
    if share >= 0.0995:
        return f"{share:.0%}"
    return f"{share:.1%}" if share >= 0.0005 or not share else "<0.1%"


def quantity(count: float, unit: str = "") -> str:
    """Three figures and a decimal prefix, as in 17.2 G."""
    value, prefixes = float(f"{count:.3g}"), ["", *"kMGTPEZY"]
    while value >= 1000 and len(prefixes) > 1:
        value, prefixes = value / 1000, prefixes[1:]
    return f"{value:.3g} {prefixes[0]}{unit}".rstrip()


def printable(text: str) -> str:
    """The text with control characters escaped, so that it cannot steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shortened(name: str, longest: int = 56) -> str:
    name = printable(name.removeprefix(os.getcwd() + os.sep))
    return name if len(name) <= longest else "..." + name[3 - longest :]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(len(rows[0]))]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]
