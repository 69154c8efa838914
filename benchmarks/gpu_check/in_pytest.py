"""The pytest plugin of the `tests` stage. It records each test, and keeps to the stage's time."""

import json
import os
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from benchmarks.gpu_check.results import FAILED, NOT_RUN, TIME_IS_UP, Results


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--gpu-check", type=json.loads, help="The stage's settings.")


def pytest_configure(config: pytest.Config) -> None:
    settings = config.getoption("gpu_check")
    if hasattr(config, "workerinput"):
        config.pluginmanager.register(_Worker(settings["only"], settings["last_start"]))
    else:
        config.pluginmanager.register(
            _Recorder(Results(Path(settings["file"]), settings["shared"]))
        )


class _Recorder:
    def __init__(self, results: Results) -> None:
        self._results = results

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.passed and report.when != "call":
            return
        record = {"case": report.nodeid, "status": report.outcome, "seconds": report.duration}
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            error = report.longreprtext if crash is None else crash.message
            record |= {"status": FAILED, "error": error, "output": report.longreprtext}
        elif TIME_IS_UP in report.longreprtext:
            record |= {"status": NOT_RUN, "error": TIME_IS_UP}
        self._results.append(record)


class _Worker:
    def __init__(self, only: list[str], last_start: float) -> None:
        self._only, self._last_start, self._has_failed = only or [""], last_start, False

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if any(part in item.nodeid for part in self._only)]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._has_failed = False
        if time.time() > self._last_start:
            pytest.skip(TIME_IS_UP)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._has_failed |= report.failed

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, Any, Any]:
        """A dead CUDA context would fail every later test of this worker."""
        outcome = yield
        if self._has_failed:
            from benchmarks.gpu_check import device  # after the tests have configured JAX

            if not device.is_working():
                os._exit(1)
        return outcome
