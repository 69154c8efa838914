"""The process of one case."""

import contextlib
import faulthandler
import time
import traceback
import warnings
from pathlib import Path

import jax
import typer

import cliffless
from benchmarks.gpu_check import cases, device, emulator
from benchmarks.gpu_check.measuring import Measurement
from benchmarks.gpu_check.progress import Progress
from benchmarks.gpu_check.results import FAILED, PASSED
from cliffless.api.measure import warm_up
from cliffless.codegen.gpu.self_check import check_device

_STEP_SECONDS, _REHEARSED_STEP_SECONDS = 75, 300
_TIMING_SECONDS = {"smoke": 0.25, "speed": 0.25, "sweep": 0.05}


def main(stage: str, name: str, file: Path, rehearse: bool = False) -> None:
    faulthandler.enable()
    warnings.simplefilter("error", cliffless.CliffWarning)
    progress = Progress(file, _REHEARSED_STEP_SECONDS if rehearse else _STEP_SECONDS)
    try:
        with emulator.as_device() if rehearse else contextlib.nullcontext():
            _measure(cases.of_stage(stage, rehearse)[name], progress, stage, rehearse)
    except Exception as error:
        progress.record["output"] = traceback.format_exc()
        progress.faults.append(f"{type(error).__name__}: {error}")
    if progress.faults:
        progress.record["error"] = "\n".join(progress.faults)
    progress.finish(FAILED if progress.faults else PASSED)


def _measure(case: cases.Case | None, progress: Progress, stage: str, rehearse: bool) -> None:
    """A process pays for the self-check once, so it is timed apart from the first call."""
    with progress.step("the self-check"):
        warm_up()
        gpu, started = device.current(rehearse), time.perf_counter()
        check_device(gpu)
        progress.record["self_check_seconds"] = time.perf_counter() - started
    if case is None:
        return
    with jax.enable_x64(case.needs_x64):
        Measurement(case, progress, gpu, 0 if rehearse else _TIMING_SECONDS[stage]).run()


if __name__ == "__main__":
    typer.run(main)
