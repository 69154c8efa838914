"""A passing line on the terminal while a program is slow to compile."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from cliffless.counting.units import printable

_PATIENCE_SECONDS, _REFRESH_SECONDS = 2.0, 0.1

_line = threading.Lock()  # there is one, for the first thread that wants it


class Progress:
    """A `scopes.Watch`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def lowering(self, lower: Callable[[], Any]) -> Any:
        with showing(f"cliffless: lowering {self._name}"):
            return lower()

    def compiling(self, compile_: Callable[[], Any]) -> Any:
        with showing(f"cliffless: compiling {self._name}"):
            return compile_()


@contextlib.contextmanager
def showing(activity: str, after: float | None = None) -> Iterator[None]:
    """Shows progress if standard error is a terminal and the work takes `after` seconds."""
    if not _is_a_terminal():
        yield
        return
    done = threading.Event()
    delay = _PATIENCE_SECONDS if after is None else after
    thread = threading.Thread(target=_show, args=(activity, delay, done), daemon=True)
    with contextlib.suppress(RuntimeError):  # no thread can start while Python exits
        thread.start()
    try:
        yield
    finally:
        done.set()
        if thread.is_alive():
            thread.join()


def _is_a_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # replaced, or closed
        return False


def _show(activity: str, delay: float, done: threading.Event) -> None:
    started = time.monotonic()
    if done.wait(delay) or not _line.acquire(blocking=False):
        return
    try:
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner
        from rich.text import Text

        spinner = Spinner("line")
        options: Any = {"redirect_stdout": False, "redirect_stderr": False, "auto_refresh": False}
        with Live(spinner, console=Console(stderr=True), transient=True, **options) as live:
            while not done.is_set():
                text = f"{printable(activity)} ({time.monotonic() - started:.0f} s)"
                spinner.update(text=Text(text))
                live.refresh()
                done.wait(_REFRESH_SECONDS)
    finally:
        _line.release()
