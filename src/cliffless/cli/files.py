"""What the commands share: reading their input, keeping it safe, and failing in one line."""

import os
import sys
from typing import NoReturn

import typer

from cliffless.api import limits
from cliffless.counting.units import printable


def name_of(file: str) -> str:
    return "standard input" if file == "-" else file


def read(file: str) -> bytes:
    """A file's bytes, and no more of them than shows that it is too large."""
    if file == "-":
        return sys.stdin.buffer.read(limits.LARGEST_BYTES + 1)
    with open(file, "rb") as stream:
        return stream.read(limits.LARGEST_BYTES + 1)


def would_overwrite(output: str, file: str) -> bool:
    """Whether writing `output` replaces `file`, by any of its names or as standard input."""
    try:
        read = os.fstat(sys.stdin.fileno()) if file == "-" else os.stat(file)
        return os.path.isfile(output) and os.path.samestat(os.stat(output), read)
    except (OSError, ValueError):  # there is no such file
        return False


def fail(message: str, status: int) -> NoReturn:
    typer.echo(printable(f"cliffless: {' '.join(message.splitlines())}"), err=True)
    raise typer.Exit(status)
