"""What `explain` returns, and what `verify` and `cliffless run` keep for each program."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from cliffless.api.absent import Compilation
from cliffless.counting.result import Cost
from cliffless.jaxpr.findings import Finding
from cliffless.profiling.result import Timing
from cliffless.report import document, page, terminal


@dataclass(frozen=True)
class Report:
    """What the passes did to one program. It prints as text, and displays in a notebook.

    Attributes:
        findings: Every rewrite applied or declined, in the order of the passes.
        seconds: The time that the passes took, generating kernels included.
        compiled: What the target's own compiler made of the result, if a target was named.
        stages: Seconds of "tracing", "passes", "lowering", "compiling" and "running", where known.
        cost: Of the compiled program, if it was compiled.
        device: The kind of device that it was compiled for.
        compilations: How many the times are summed over.
        calls: How many "running" is summed over, if they were counted.
        timing: The mean call by source line, if it was profiled.
    """

    findings: tuple[Finding, ...] = ()
    seconds: float = 0.0
    compiled: Compilation | None = None
    name: str = ""
    source: str = ""
    stages: Mapping[str, float] = field(default_factory=dict, hash=False)
    cost: Cost | None = None
    device: str = ""
    compilations: int = 1
    calls: int | None = None
    timing: Timing | None = None

    def to_dict(self) -> dict[str, Any]:
        """The document that `save` writes as JSON."""
        return document.of(self.name, [self])

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write a `.json` file, or an `.html` page that needs nothing else."""
        page.save(self.to_dict(), os.fspath(file))

    def __str__(self) -> str:
        lines = terminal.finding_lines(dict.fromkeys(self.findings)) or [terminal.NO_FINDINGS]
        return "\n".join([*lines, str(self.compiled)] if self.compiled else lines)

    def _repr_html_(self) -> str:
        return page.fragment(self.to_dict())
