"""A custom call, as a rule sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from cliffless.jaxpr.work import Shape

if TYPE_CHECKING:
    from cliffless.counting.hlo.module import Instruction


@dataclass(frozen=True)
class Call:
    """What a rule for `cliffless.register_cost` is given.

    Attributes:
        operands: Their shapes on one device, with tuples flattened.
        results: Likewise.
        config: The attributes of an FFI call, or XLA's JSON backend config.
        textbook: True when counting `model_flops`, which leaves out recomputation.
    """

    target: str
    operands: tuple[Shape, ...]
    results: tuple[Shape, ...]
    config: Mapping[str, Any]
    textbook: bool = False
    _instruction: "Instruction | None" = field(default=None, repr=False)

    def settings(self, name: str) -> Mapping[str, Any]:
        """One library's part of the config. Older versions of XLA have it at the top."""
        return self.config.get(name, self.config)


Rule = Callable[[Call], Any]

registered: dict[str, Rule] = {}  # the user's, by target
