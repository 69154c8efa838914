"""Parameters that several commands take."""

from typing import Annotated, Any

import typer

from cliffless.passes import PASS_NAMES

Disable = Annotated[
    list[str] | None,
    typer.Option(metavar="PASS", help=f"Skip one of: {', '.join(PASS_NAMES)}. May be repeated."),
]


def positional(name: str) -> Any:
    """An argument that the command's own text describes. Typer would list it with its type."""
    return typer.Argument(metavar=name, hidden=True)
