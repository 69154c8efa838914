"""Check cliffless on a GPU: python -m benchmarks.gpu_check STAGE --out DIR"""

import enum
import os
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.gpu_check import supervisor
from benchmarks.gpu_check.results import Results, has_passed
from benchmarks.gpu_check.summary import summary


class Stage(enum.StrEnum):
    smoke = enum.auto()
    speed = enum.auto()
    sweep = enum.auto()
    tests = enum.auto()


_WORKERS = max(2, min(12, (os.cpu_count() or 1) * 3 // 4))
_SMOKE_MINUTES, _MINUTES, _REHEARSAL_MINUTES = 2, 7.75, 20


def main(
    stage: Annotated[Stage, typer.Argument(help="Start with smoke.")],
    out: Annotated[Path, typer.Option(file_okay=False, help="Results go to STAGE.json in it.")],
    only: Annotated[
        list[str] | None, typer.Argument(help="Run only the cases with one of these in the name.")
    ] = None,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Use the emulator as the device, at small sizes.")
    ] = False,
    workers: Annotated[int, typer.Option(min=1, help="Cases that compile at once.")] = _WORKERS,
    minutes: Annotated[
        float | None, typer.Option(min=0, help="When to stop. Default: 2 for smoke, else 7.75.")
    ] = None,
) -> None:
    """The exit status is 1 if a case failed, hung or was not reached."""
    if minutes is None:
        on_device = _SMOKE_MINUTES if stage == Stage.smoke else _MINUTES
        minutes = _REHEARSAL_MINUTES if rehearse else on_device
    deadline = time.time() + 60 * minutes
    supervisor.prepare_environment(rehearse)
    # JAX reads the environment as it is imported.
    from benchmarks.gpu_check import cases, device

    try:
        results = Results(out / f"{stage}.json", {"stage": stage, **device.description(rehearse)})
    except (OSError, ValueError) as error:
        sys.exit(f"gpu_check: {error}")
    run = supervisor.Run(results, workers, deadline, rehearse)
    if stage == Stage.tests:
        supervisor.run_tests(run, only or [])
    else:
        known = list(cases.of_stage(stage, rehearse))
        if not (names := [name for name in known if any(x in name for x in only or [""])]):
            raise typer.BadParameter(f"no case has such a name. They are: {', '.join(known)}.")
        supervisor.run_cases(run, {name: supervisor.worker_command(run, name) for name in names})
    print(summary(results))
    raise typer.Exit(int(not has_passed(results.records)))


if __name__ == "__main__":
    typer.run(main)
