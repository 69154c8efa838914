"""Loops that differ only in a size, as one for each trial of an experiment does."""

from collections.abc import Hashable

from cliffless.compat.jaxprs import Eqn
from cliffless.jaxpr.atoms import argument_bytes
from cliffless.jaxpr.compare import without_sizes
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.sources import source_of

_LARGEST_RATIO = 4


class Variants:
    """Planning takes as long as XLA takes to compile the loop, so it is done for only one."""

    def __init__(self) -> None:
        self._declined: dict[Hashable, tuple[int, Declined]] = {}

    def decline(self, loop: Eqn, reason: Declined) -> None:
        if reason.cause in ("slower", "code_size"):
            self._declined.setdefault(_kind(loop), (argument_bytes(loop), reason))

    def check(self, loop: Eqn) -> None:
        """Raises `Declined` if a kernel did not pay for such a loop of about this size."""
        if self._declined and (found := self._declined.get(_kind(loop))):
            small, large = sorted((found[0], argument_bytes(loop)))
            if large <= _LARGEST_RATIO * small:
                raise found[1]


def _kind(loop: Eqn) -> Hashable:
    return source_of([loop]), without_sizes(loop)
