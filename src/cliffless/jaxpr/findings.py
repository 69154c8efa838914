"""What passes report."""

from dataclasses import dataclass

_BEFORE_ADVICE = "; "


def without_advice(detail: str) -> str:
    return detail.partition(_BEFORE_ADVICE)[0]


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

    @classmethod
    def failure(cls, kind: str, source: str, error: Exception) -> "Finding":
        cause = f"{type(error).__name__}: {error}".replace(_BEFORE_ADVICE, ", ")
        return cls(kind, False, source, f"it failed ({cause})")

    @property
    def verdict(self) -> str:
        return "applied" if self.applied else "declined"

    @property
    def reason(self) -> str:
        """The detail without the advice."""
        return without_advice(self.detail)

    @property
    def advice(self) -> str:
        """What the user can change, or "" if nothing would help."""
        return self.detail.partition(_BEFORE_ADVICE)[2]

    def __str__(self) -> str:
        return f"{self.source}: {self.kind} {self.verdict}: {self.detail}"


class Declined(Exception):
    """A precondition of a rewrite does not hold. The message becomes the finding's detail.

    After a semicolon, it may say what the user can change.
    """


class DeviceLost(RuntimeError):
    """A test kernel left the device unusable, so not even stock's program can run."""


class CliffWarning(UserWarning):
    """cliffless met a fault of its own and left the program as stock JAX would run it."""
