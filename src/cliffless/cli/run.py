"""`cliffless run`: it becomes a new Python, whose `sitecustomize` installs cliffless.

So the script is `__main__`, and has the arguments, signals, tracebacks and exit status of
`python SCRIPT`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from cliffless.api import engine
from cliffless.cli import files
from cliffless.cli.options import Disable, positional
from cliffless.report import page

SETTINGS = {"allow_interspersed_args": False}  # what follows the script's name is the script's


def run(
    script: Annotated[str, positional("SCRIPT")],
    args: Annotated[list[str] | None, positional("ARGS")] = None,
    is_module: Annotated[bool, typer.Option("-m", help="Run a module, as Python does.")] = False,
    report: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a .json or .html report.")
    ] = None,
    disable: Disable = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print no summary at the end.")] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Measure each program's time, by source line.")
    ] = False,
) -> None:
    """Run a script with cliffless on for every jit, and list what changed.

    SCRIPT is a Python file, or with -m a module. ARGS are passed on to it.
    """
    try:
        engine.make_pipeline(disable or ())
        if not is_module and script != "-" and not os.path.exists(script):
            raise ValueError(f"{script}: No such file or directory")
        if report is not None:
            _check_report(report)
            _check_inputs_survive(report, None if is_module else script, args or [])
    except ValueError as error:
        files.fail(str(error), 2)
    search_path = os.environ.get("PYTHONPATH")
    options = {
        "title": script,
        "report": report and os.path.abspath(report),  # the script may change its directory
        "disable": disable or [],
        "quiet": quiet,
        "profile": profile,
        "search_path": search_path,
    }
    startup = str(Path(__file__).with_name("startup"))
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, (startup, search_path))),
        "_CLIFFLESS_RUN": json.dumps(options),
    }
    command = [sys.executable, "-m" if is_module else "--", script, *(args or ())]
    if os.name != "posix":  # where `exec` would return to the shell at once
        raise typer.Exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def _check_report(file: str) -> None:
    """Now, and not after hours of training."""
    page.check_name(file)
    folder = os.path.dirname(os.path.realpath(file))
    if os.path.isdir(file):
        raise ValueError(f"{file}: Is a directory")
    if not os.path.isdir(folder):
        raise ValueError(f"{file}: There is no folder {folder}")
    if not os.access(folder, os.W_OK):
        raise ValueError(f"{file}: The folder {folder} cannot be written to")


def _check_inputs_survive(report: str, script: str | None, args: list[str]) -> None:
    if script is not None and files.would_overwrite(report, script):
        raise ValueError(f"--report would overwrite the script in {report}.")
    # An argument may name a file by itself, or as in `--config=settings.json`.
    named = {"-", *args, *(argument.partition("=")[2] for argument in args)}
    if any(files.would_overwrite(report, file) for file in named):
        raise ValueError(f"--report would overwrite {report}, which is given to the script.")
