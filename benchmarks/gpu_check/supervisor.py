"""Runs a stage in child processes, so that a crash, a hang or a dead CUDA context ends one case."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from benchmarks.gpu_check.results import FAILED, HUNG, NOT_RUN, TIME_IS_UP, Record, Results

ROOT = Path(__file__).parents[2]

_KERNEL_TESTS = ROOT / "tests" / "passes" / "kernel"
_LAST_CHARACTERS = 4000
_TEST_SECONDS, _REHEARSED_TEST_SECONDS = 60, 300


class Run(NamedTuple):
    """`deadline` is a `time.time()`."""

    results: Results
    workers: int
    deadline: float
    rehearse: bool


def prepare_environment(rehearse: bool) -> None:
    """Of this process and its children. The checkout is tested, whatever is installed."""
    sys.path.insert(0, str(ROOT / "src"))
    paths = str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["CLIFFLESS"] = "strict"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share the device
    if rehearse:
        os.environ["JAX_PLATFORMS"] = "cpu"


def worker_command(run: Run, name: str) -> list[str]:
    module, stage = "benchmarks.gpu_check.worker", run.results.shared["stage"]
    return [sys.executable, "-m", module, *["--rehearse"] * run.rehearse, stage, name]


def run_cases(run: Run, commands: Mapping[str, Sequence[str]]) -> None:
    """Each command gets one more argument: the file for its `Progress`."""
    with (
        tempfile.TemporaryDirectory(prefix="gpu-check-") as folder,
        ThreadPoolExecutor(run.workers) as pool,
    ):
        running = {
            pool.submit(_run_case, command, Path(folder, f"{number}.json"), run.deadline): name
            for number, (name, command) in enumerate(commands.items())
        }
        try:
            for done in as_completed(running):
                run.results.append({"case": running[done], **done.result()})
        finally:
            pool.shutdown(cancel_futures=True)


def _run_case(command: Sequence[str], file: Path, deadline: float) -> Record:
    if (left := deadline - time.time()) <= 0:
        return {"status": NOT_RUN, "error": TIME_IS_UP}
    try:
        done = subprocess.run(
            [*command, file], capture_output=True, text=True, errors="replace", timeout=left
        )
    except subprocess.TimeoutExpired:
        ending = {"status": NOT_RUN, "error": f"{TIME_IS_UP} before the case ended"}
    else:
        is_hung = "Timeout (" in done.stderr  # as `faulthandler` puts it
        ending = {
            "status": HUNG if is_hung else FAILED,
            "error": "a step took too long" if is_hung else f"exit status {done.returncode}",
            "output": done.stderr[-_LAST_CHARACTERS:],
        }
    record = json.loads(file.read_bytes()) if file.exists() else {}
    return record if "status" in record else ending | record


def run_tests(run: Run, only: Sequence[str], folder: Path = _KERNEL_TESTS) -> None:
    """`in_pytest` records each test. pytest starts a new worker for one that has exited."""
    limit = _REHEARSED_TEST_SECONDS if run.rehearse else _TEST_SECONDS
    settings = {
        "file": str(run.results.file.resolve()),
        "shared": run.results.shared,
        "only": only,
        "last_start": run.deadline - limit,
    }
    command = [sys.executable, "-m", "pytest", "-q", "-m", "on_device", str(folder)]
    command += ["-p", "benchmarks.gpu_check.in_pytest", f"--gpu-check={json.dumps(settings)}"]
    command += ["-n", str(run.workers), "--max-worker-restart", "1000"]
    command += ["-o", f"faulthandler_timeout={limit}", "-o", "faulthandler_exit_on_timeout=true"]
    environment = os.environ | {"GPU_TESTS_ON": "rehearsal" if run.rehearse else "device"}
    if run.rehearse:
        command += ["--cases", "1"] * (not only)
        environment["HYPOTHESIS_PROFILE"] = "sample"
    log = run.results.file.with_suffix(".log")
    with log.open("a") as output:
        status = subprocess.call(command, cwd=ROOT, env=environment, stdout=output, stderr=output)
    if status and not any(record["status"] == FAILED for record in run.results.records):
        cause = "no test has such a name" if status == 5 else f"exit status {status}: see {log}"
        run.results.append({"case": "pytest", "status": FAILED, "error": cause})
