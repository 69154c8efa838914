"""`cliffless opt`."""

import json
import os
from dataclasses import asdict
from typing import Annotated

import typer

from cliffless.api import engine
from cliffless.api.optimize import FORMS, PLATFORMS, Options, optimise
from cliffless.cli import files
from cliffless.cli.options import Disable, positional
from cliffless.counting.units import printable
from cliffless.report.files import write


def opt(
    file: Annotated[str, positional("FILE")],
    platform: Annotated[
        str, typer.Option("--platform", metavar="NAME", help=f"One of: {', '.join(PLATFORMS)}.")
    ],
    output: Annotated[
        str,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Default: standard output.", show_default=False
        ),
    ] = "-",
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="RESULT[SLICE]", help="The part of a result that is used."),
    ] = None,
    form: Annotated[
        str | None,
        typer.Option("--format", metavar="NAME", help=f"{', '.join(FORMS)}. Default: the input's."),
    ] = None,
    json_file: Annotated[
        str | None,
        typer.Option(
            "--json", metavar="FILE", help="Write the findings here, or - for standard output."
        ),
    ] = None,
    disable: Disable = None,
    round_trip: Annotated[
        bool, typer.Option("--round-trip", help="Rewrite even if no pass fires.")
    ] = False,
) -> None:
    """Apply the portable passes to a StableHLO module.

    FILE is text, bytecode or a portable artifact, or - for standard input.
    """
    try:
        options = Options(platform, keep or (), round_trip, disable or ())
        engine.make_pipeline(options.disable)
        _check_outputs(file, output, form, json_file)
    except ValueError as error:
        files.fail(str(error), 2)
    name = current = files.name_of(file)
    try:
        outcome = optimise(files.read(file), options, name)
        data = outcome.written(form or outcome.form)
        if json_file is not None:
            current, found = json_file, [asdict(finding) for finding in outcome.findings]
            write(
                json_file,
                (
                    json.dumps({"changed": outcome.is_changed, "findings": found}, indent=2) + "\n"
                ).encode(),
            )
        current = output
        write(output, data)
    except OSError as error:
        files.fail(f"{current}: {error.strerror}", 1)
    except (RuntimeError, ValueError) as error:
        files.fail(f"{name}: {error}", 1)
    for finding in outcome.findings if json_file is None else ():
        typer.echo(printable(str(finding)), err=True)


def _check_outputs(file: str, output: str, form: str | None, json_file: str | None) -> None:
    if form not in (None, *FORMS):
        raise ValueError(f"Unknown format {form!r}. The formats are: {', '.join(FORMS)}.")
    if json_file == output == "-":
        raise ValueError("The module and the findings cannot both go to standard output. Give -o.")
    if json_file is None or json_file == "-":
        return
    is_the_output = output != "-" and os.path.realpath(json_file) == os.path.realpath(output)
    if is_the_output or files.would_overwrite(json_file, file):
        raise ValueError(f"--json would overwrite the module in {json_file}.")
