"""Naming the lines that are to blame, if a program is still slow to compile."""

from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath

from cliffless.compat.jaxprs import Jaxpr
from cliffless.compat.sources import is_library
from cliffless.jaxpr.findings import Finding
from cliffless.jaxpr.sources import UNKNOWN_SOURCE, source_of
from cliffless.jaxpr.walk import subjaxprs
from cliffless.passes.forms import unrolled_compile_seconds
from cliffless.perf.effort import effort_of

_SLOW_SECONDS, _MOST_LINES = 1.5, 3


def slow_to_compile(jaxpr: Jaxpr) -> Iterator[Finding]:
    effort = effort_of(jaxpr.eqns)._replace(products=0)
    if unrolled_compile_seconds(effort, 1, stacks=False, varies=False) < _SLOW_SECONDS:
        return
    counts = _equations_by_line(jaxpr, {})
    lines = counts.most_common(_MOST_LINES)
    shares = ", ".join(f"{PurePath(line).name} ({n / counts.total():.0%})" for line, n in lines)
    detail = (
        f"{counts.total():,} equations are left, which may compile for seconds: most from {shares}"
    )
    yield Finding("reroll", False, lines[0][0], detail, "code_size")


def _equations_by_line(jaxpr: Jaxpr, known: dict[Jaxpr, Counter[str]]) -> Counter[str]:
    """A call's body counts at each call, as XLA compiles it for each."""
    if jaxpr not in known:
        counts = known[jaxpr] = Counter[str]()
        for eqn in jaxpr.eqns:
            own, bodies = source_of([eqn]), subjaxprs(eqn)
            counts[own] += not bodies
            for line, count in (
                each for body in bodies for each in _equations_by_line(body, known).items()
            ):
                counts[own if line == UNKNOWN_SOURCE or is_library(line) else line] += count
    return known[jaxpr]
