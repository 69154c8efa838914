"""The source line that a finding points to."""

import math
from collections.abc import Sequence
from dataclasses import replace

from cliffless.compat.jaxprs import Eqn
from cliffless.compat.sources import call_stack, is_library
from cliffless.jaxpr.findings import Finding

UNKNOWN_SOURCE = "<unknown>"
_SAMPLES = 16


def _sample(eqns: Sequence[Eqn]) -> list[Eqn]:
    return [*eqns[:: max(1, len(eqns) // _SAMPLES)], *eqns[-1:]]


def outermost(eqns: Sequence[Eqn]) -> Eqn:
    """The equation whose source line best stands for all: the first one not inside a helper."""

    def rank(eqn: Eqn) -> tuple[float, list[int]]:
        lines = [line for _, line in call_stack(eqn)]
        return len(lines) or math.inf, lines

    return min(_sample(eqns), key=rank)


def source_of(eqns: Sequence[Eqn]) -> str:
    """`file:line`. For a step of a Python loop, that is near the top of the loop's body."""
    stack = call_stack(outermost(eqns)) if eqns else []
    return f"{stack[-1][0]}:{stack[-1][1]}" if stack else UNKNOWN_SOURCE


def nearer_the_user(findings: Sequence[Finding], caller: str) -> list[Finding]:
    """Each finding moves to the caller's line, if the user is more likely to have written that."""

    def distance(source: str) -> int:
        return 2 if source == UNKNOWN_SOURCE else int(is_library(source))

    return [
        replace(each, source=caller) if distance(caller) < distance(each.source) else each
        for each in findings
    ]
