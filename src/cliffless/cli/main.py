"""The command line."""

from importlib import metadata
from typing import Annotated

import jax
import typer
from rich.console import Console

from cliffless.api import engine
from cliffless.cli import demo as demo_module
from cliffless.cli.cost import cost
from cliffless.cli.opt import opt
from cliffless.cli.run import SETTINGS, run

# Typer's framed help gives each flag a type, such as `<bool>`.
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"cliffless {metadata.version('cliffless')} (JAX {jax.__version__})")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """An optimising layer for JAX."""
    try:
        engine.make_pipeline()
    except ValueError as error:  # a wrong CLIFFLESS
        typer.echo(f"cliffless: {error}", err=True)
        raise typer.Exit(2) from error


app.command(context_settings=SETTINGS)(run)
app.command()(cost)
app.command()(opt)


@app.command()
def demo(
    steps: Annotated[
        int, typer.Option(min=20, max=10_000, metavar="N", help="Steps of the longest loops.")
    ] = 1000,
) -> None:
    """Run stock JAX and cliffless side by side, in about a minute."""
    demo_module.run(steps, Console(highlight=False))
