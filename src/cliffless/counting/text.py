"""Names and columns for a terminal."""

import os
from collections.abc import Sequence

_LONGEST_NAME = 56


def printable(text: str) -> str:
    """Names come from files, and must not steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def shortened(name: str) -> str:
    name = printable(name.removeprefix(os.getcwd() + os.sep))
    return name if len(name) <= _LONGEST_NAME else "..." + name[3 - _LONGEST_NAME :]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(len(rows[0]))]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]
