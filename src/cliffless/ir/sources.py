"""The source line that a finding points to."""

import math
from collections.abc import Sequence

from cliffless.compat.jaxprs import Eqn
from cliffless.compat.sources import call_stack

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
