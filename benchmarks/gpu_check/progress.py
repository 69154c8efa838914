"""A case's record as it grows, the time limit of each step, and taking turns on the device."""

import contextlib
import faulthandler
import fcntl
from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu_check.results import Record, write_json

# How a step uses the device. Compiling counts as using it, because XLA times its own variants.
WITHOUT_DEVICE, BESIDE_OTHERS, ALONE = fcntl.LOCK_UN, fcntl.LOCK_SH, fcntl.LOCK_EX


class Progress:
    """`file` always has the record so far. The cases in its folder share one device."""

    def __init__(self, file: Path, step_seconds: float) -> None:
        self.faults: list[str] = []
        self.record: Record = {"faults": self.faults}
        self._file, self._step_seconds = file, step_seconds

    @contextlib.contextmanager
    def step(self, name: str, use: int = BESIDE_OTHERS) -> Iterator[None]:
        """If it takes too long, the process prints its stacks and exits, which frees the lock."""
        self.record["step"] = name
        write_json(self._file, self.record)
        with self._file.with_name("device.lock").open("a") as lock:
            fcntl.flock(lock, use)
            faulthandler.dump_traceback_later(self._step_seconds, exit=True)
            try:
                yield
            finally:
                faulthandler.cancel_dump_traceback_later()
        del self.record["step"]

    def finish(self, status: str) -> None:
        self.record["status"] = status
        write_json(self._file, self.record)
