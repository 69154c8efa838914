"""The source line that a finding points to."""

from collections.abc import Sequence

from cliffless.compat.jaxprs import Eqn
from cliffless.compat.sources import call_stack

UNKNOWN_SOURCE = "<unknown>"
_SAMPLES = 16


def source_of(eqns: Sequence[Eqn]) -> str:
    """The first line of the innermost call that holds all of `eqns`.

    For a step of a Python loop that is the top of the loop's body, even if the body calls helpers.
    """
    sampled = [*eqns[:: max(1, len(eqns) // _SAMPLES)], *eqns[-1:]]
    stacks = [stack for stack in map(call_stack, sampled) if stack]
    if not stacks:
        return UNKNOWN_SOURCE
    for frames in zip(*stacks, strict=False):
        file, _, line = min(frames, key=lambda frame: frame[2])
        if len(set(frames)) > 1:
            break
    return f"{file}:{line}"
