"""`cliffless cost`."""

from typing import Annotated

import typer

from cliffless.api.cost import cost_of_named
from cliffless.cli import files
from cliffless.cli.options import positional
from cliffless.compat.targets import TARGETS
from cliffless.counting.devices import DEVICES, device_for
from cliffless.counting.table import ROWS


def cost(
    file: Annotated[str, positional("FILE")],
    json: Annotated[bool, typer.Option("--json", help="Print JSON, with every row.")] = False,
    device: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"Give the roofline time on: {', '.join(DEVICES)}."),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"Compile StableHLO first, for: {', '.join(TARGETS)}."),
    ] = None,
    trips: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[LOOP=]COUNT", help="The trip count of one loop that depends on data, or all."
        ),
    ] = None,
    rows: Annotated[int, typer.Option(min=0, metavar="N", help="Rows in each breakdown.")] = ROWS,
) -> None:
    """Count the FLOPs, bytes and peak memory of a module.

    FILE is HLO or StableHLO, or - for standard input.
    """
    try:
        trip_counts = _trip_counts(trips or [])
        if device is not None:
            device_for(device)
    except ValueError as error:
        files.fail(str(error), 2)
    name = files.name_of(file)
    try:
        found = cost_of_named(files.read(file), name, target, trip_counts)
    except OSError as error:
        files.fail(f"{name}: {error.strerror}", 1)
    except (ModuleNotFoundError, RuntimeError, ValueError) as error:
        files.fail(f"{name}: {error}", 1)
    typer.echo(found.to_json(device) if json else found.table(device, rows))


def _trip_counts(options: list[str]) -> int | dict[str, int] | None:
    counts = {}
    for option in options:
        loop, _, count = option.rpartition("=")
        if not count.isdecimal():
            raise ValueError(f"--trips takes COUNT or LOOP=COUNT, not {option!r}.")
        counts[loop] = int(count)
    if "" in counts and len(counts) > 1:
        raise ValueError("--trips takes one count for all loops, or one for each, and not both.")
    return counts.get("", counts or None)
