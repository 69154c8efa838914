"""What passes report."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One rewrite, applied or declined.

    Attributes:
        kind: The name of the pass.
        applied: Whether the program was changed.
        source: The user's code, as `file:line`.
        detail: What was done, or why not.
    """

    kind: str
    applied: bool
    source: str
    detail: str

    def __str__(self) -> str:
        verdict = "applied" if self.applied else "declined"
        return f"{self.source}: {self.kind} {verdict}: {self.detail}"


class Declined(Exception):
    """A precondition of a rewrite does not hold. The message becomes the finding's detail."""


class CliffWarning(UserWarning):
    """cliffless met a fault of its own and left the program as stock JAX would run it."""
