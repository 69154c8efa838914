"""What a finding is about, and whether the user can do anything about it."""

from collections.abc import Sequence
from dataclasses import dataclass

from cliffless.compat.jaxprs import Eqn
from cliffless.compat.sources import call_stack, is_in_a_routine, is_in_a_tree, library_line
from cliffless.jaxpr.findings import Declined, Finding, without_advice
from cliffless.jaxpr.ops import ORDERING, Kind, op_of
from cliffless.jaxpr.sources import source_of

# The advice for these is about how the code is called. Any other is about how it is written.
_MENDED_FROM_OUTSIDE = {"toolchain", "sharding", "memory", "gradient", "separate_inputs"}
_NOTHING_TO_GAIN = {"too_small", "empty", "mostly_used", "dependency"}


@dataclass(frozen=True)
class Subject:
    """The code that a pass has looked at.

    Attributes:
        is_internal: Whether a library or JAX wrote it, so that the user cannot rewrite it.
        is_in_a_tree: Whether it is made of the levels of an `associative_scan`.
    """

    source: str
    is_internal: bool = False
    is_in_a_tree: bool = False

    @classmethod
    def of(cls, eqn: Eqn) -> "Subject":
        """The user answers for a call of `jnp.sort` or `solve`, and not for its helpers."""
        is_loop = op_of(eqn).kind is Kind.LOOP
        is_helper = (is_loop or eqn.primitive.name in ORDERING) and is_in_a_routine(eqn)
        is_jaxs = is_helper or (is_loop and not call_stack(eqn))
        return cls(source_of([eqn]), is_jaxs or library_line(eqn) is not None)

    @classmethod
    def of_step(cls, step: Sequence[Eqn]) -> "Subject":
        """Of a Python loop. A longer step in a library is taken for a layer in the user's loop."""
        in_a_tree = is_in_a_tree(step[0])
        is_internal = in_a_tree or (len(step) == 1 and library_line(step[0]) is not None)
        return cls(source_of(step), is_internal, in_a_tree)

    def applied(self, kind: str, detail: str, *, is_small: bool = False) -> Finding:
        return Finding(kind, True, self.source, detail, minor=self.is_internal and is_small)

    def declined(self, kind: str, reason: Declined, preface: str = "") -> Finding:
        if not self.is_internal or reason.cause in _MENDED_FROM_OUTSIDE:
            return reason.finding(kind, self.source, preface)
        is_minor = self.is_in_a_tree or reason.cause in _NOTHING_TO_GAIN
        detail = preface + without_advice(reason.detail)
        return Finding(kind, False, self.source, detail, reason.cause, is_minor)
