"""What passes report."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

# Why a rewrite is declined. Users' code compares with these, so one may be added but not renamed.
Cause: TypeAlias = Literal[
    "disabled", "opt_out", "failure", "unreachable", "portable", "structure",
    "platform", "toolchain", "self_check", "device_limit", "pallas",
    "effect", "primitive", "parameter", "dtype", "empty", "array_size", "code_size",
    "symbolic_shape", "changing_shape", "configuration", "sharding", "accuracy", "order",
    "too_small", "slower", "large_step", "large_product", "slow_function", "memory",
    "separate_inputs", "separate_results", "gradient", "dependency", "mostly_used",
]  # fmt: skip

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
        detail: What was done, or why not. Its wording may change.
        cause: Why it was declined, as a stable identifier such as "effect". Empty if it applied.
        minor: Whether it is a small matter inside a library or JAX. Views fold these away.
    """

    kind: str
    applied: bool
    source: str
    detail: str
    cause: Cause | Literal[""] = ""
    minor: bool = False

    @classmethod
    def failure(cls, kind: str, source: str, error: Exception) -> "Finding":
        fault = f"{type(error).__name__}: {error}".replace(_BEFORE_ADVICE, ", ")
        return cls(kind, False, source, f"it failed ({fault})", "failure")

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
    """A precondition of a rewrite does not hold. `detail` becomes the finding's.

    After a semicolon, it may say what the user can change.
    """

    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(cause, detail)
        self.cause, self.detail = cause, detail

    def __str__(self) -> str:
        return self.detail

    def finding(self, kind: str, source: str, subject: str = "") -> Finding:
        return Finding(kind, False, source, subject + self.detail, self.cause)


class DeviceLost(RuntimeError):
    """A test kernel left the device unusable, so not even stock's program can run."""


class CliffWarning(UserWarning):
    """cliffless met a fault of its own and left the program as stock JAX would run it."""
