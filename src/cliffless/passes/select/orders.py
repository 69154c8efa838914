"""A `sort` or a `top_k`, as the pass sees it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, aval_of
from cliffless.compat.sources import in_innermost_scope
from cliffless.decompositions.sort_keys import has_keys, keys_of
from cliffless.jaxpr.atoms import shape_of, size_of
from cliffless.jaxpr.calls import distinct_eqns
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.ops import ORDERING

# The name of the scope around sorts that this pass writes. They get no findings.
INTERNAL = "cliffless_select"


@dataclass(frozen=True)
class Order:
    eqn: Eqn

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def axis(self) -> int:
        return int(self.eqn.params["dimension" if self.name == "sort" else "axis"])

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.eqn.invars[0])

    @property
    def length(self) -> int:
        return self.shape[self.axis]

    @property
    def rows(self) -> int:
        return size_of(self.eqn.invars[0]) // self.length

    @property
    def compared(self) -> Sequence[Atom]:
        return self.eqn.invars[: self.eqn.params.get("num_keys", 1)]

    def check_types(self) -> None:
        """Raises `Declined` unless `keys` reproduces stock's order."""
        for dtype in (aval_of(atom).dtype for atom in self.compared):
            if not has_keys(self.name, dtype):
                raise Declined(
                    "dtype", f"XLA's `{self.name}` has no dependable order for the type {dtype}"
                )

    def keys(self, operands: Sequence[Any], platform: str) -> list[jax.Array]:
        """int32 or int64 arrays, the most significant first."""
        return keys_of(self.name, operands[: len(self.compared)], platform)


def as_internal(eqn: Eqn) -> Eqn:
    return in_innermost_scope(eqn, INTERNAL)


def holds_a_sort(jaxpr: Jaxpr) -> bool:
    return any(eqn.primitive.name in ORDERING for eqn in distinct_eqns(jaxpr))


def is_internal(eqn: Eqn) -> bool:
    return INTERNAL in str(eqn.source_info.name_stack)
