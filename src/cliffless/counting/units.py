"""Durations, sizes and ratios for people to read."""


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


def quantity(count: float, unit: str = "") -> str:
    """Three figures and a decimal prefix, as in 17.2 G."""
    value, prefixes = float(f"{count:.3g}"), ["", *"kMGTPEZY"]
    while value >= 1000 and len(prefixes) > 1:
        value, prefixes = value / 1000, prefixes[1:]
    return f"{value:.3g} {prefixes[0]}{unit}".rstrip()
