"""The part of `cliffless run` that is in the script's own process."""

import contextlib
import os
import sys

from cliffless.api import engine
from cliffless.api.install import install
from cliffless.api.report import Report
from cliffless.counting.units import printable
from cliffless.report import document, page, terminal


class Run:
    def __init__(
        self, title: str, report: str | None, disable: list[str], quiet: bool, profile: bool
    ) -> None:
        self._title, self._file, self._quiet = title, report, quiet
        self._recorder = self._profiler = None
        if engine.make_pipeline() is not None:
            self._profiler = engine.profiling.ProcessProfiler() if profile else None
            watch = self._profiler.watch if self._profiler else None
            recorder = engine.recorder.Recorder(counts=report is not None, on_compiled=watch)
            self._recorder = recorder.__enter__()
            engine.session.record_process(self._recorder)
        install(disable=disable)

    def finish(self) -> None:
        """Prints the summary and writes the report, without changing the script's exit status."""
        reports: list[Report] = self._recorder.reports if self._recorder else []
        reports = self._profiler.with_times(reports) if self._profiler else reports
        lines = terminal.summary_lines(reports) if self._recorder else ["cliffless was off."]
        lines = [] if self._quiet else ["", *lines]
        if self._file is not None:
            file = self._own_file(self._file)
            try:
                page.save(document.of(self._title, reports), file)
                lines += [] if self._quiet else ["", printable(f"The report is in {file}.")]
            except OSError as error:
                lines.append(printable(f"cliffless: {file}: {error.strerror}"))
        with contextlib.suppress(AttributeError, OSError, ValueError):  # the script closed it
            sys.stdout.flush()
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stderr.write("".join(f"{line}\n" for line in lines))

    def _own_file(self, file: str) -> str:
        """Under `jax.distributed`, process 1 writes `report.1.html`."""
        stem, suffix = os.path.splitext(file)
        process = self._recorder.process if self._recorder else 0
        return f"{stem}.{process}{suffix}" if process else file
