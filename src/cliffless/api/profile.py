"""`cliffless.profile`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cliffless.api import engine
from cliffless.api.measure import check_request
from cliffless.api.report import Report
from cliffless.profiling.result import Timing
from cliffless.report import terminal


@dataclass(frozen=True, kw_only=True)
class Profile(Timing):
    """Where the time of one call goes. It prints as a table, and displays in a notebook.

    Attributes:
        report: The findings, the cost, and the stages of the first call.
    """

    report: Report

    def to_dict(self) -> dict[str, Any]:
        """The document that `save` writes as JSON."""
        return self.report.to_dict()

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write a `.json` file, or an `.html` page that needs nothing else."""
        self.report.save(file)

    def __str__(self) -> str:
        return "\n".join(terminal.profile_lines(self.report))

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def profile(fn: Callable[..., Any], *, seconds: float = 0.6) -> Callable[..., Profile]:
    """Run `fn` under cliffless, and measure its time and utilisation by source line.

    ```python
    print(cliffless.profile(train_step)(params, batch))
    ```

    Args:
        fn: Plain, or jitted by JAX, cliffless or a library. It gets copies of the arguments, so it
            may donate or change them. It is called many times, and so are its callbacks.
        seconds: How long to measure for, after the first call.
    """
    check_request("profile", fn, seconds=seconds)

    def measure(*args: Any, **kwargs: Any) -> Profile:
        engine.require_internals()
        trial = engine.trials.Trial("profile", fn, args, kwargs, engine.make_pipeline())
        report = engine.profiling.profiled(trial, seconds)
        return Profile(**vars(report.timing), report=report)

    return measure
