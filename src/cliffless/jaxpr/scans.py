"""The parts of a scan equation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Var, scan_arity

T = TypeVar("T")


@dataclass(frozen=True)
class Scan:
    eqn: Eqn

    @property
    def body(self) -> Jaxpr:
        return self.eqn.params["jaxpr"]

    @property
    def length(self) -> int:
        return self.eqn.params["length"]

    @property
    def reverse(self) -> bool:
        return self.eqn.params["reverse"]

    @property
    def fully_unrolled(self) -> bool:
        unroll = self.eqn.params["unroll"]
        return unroll == 0 or unroll >= self.length

    @property
    def sequences(self) -> Sequence[Atom]:
        return self.split_inputs(self.eqn.invars)[2]

    @property
    def stacked(self) -> Sequence[Var]:
        return self.split_outputs(self.eqn.outvars)[1]

    def with_unroll(self, unroll: int) -> Eqn:
        return self.eqn.replace(params={**self.eqn.params, "unroll": unroll})

    def split_inputs(self, inputs: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """Split the operands, or the body's inputs, into invariants, carries and sequences."""
        invariants, carries = scan_arity(self.eqn)
        end = invariants + carries
        return inputs[:invariants], inputs[invariants:end], inputs[end:]

    def split_outputs(self, outputs: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
        """Split the results, or the body's outputs, into carries and stacked values."""
        carries = scan_arity(self.eqn)[1]
        return outputs[:carries], outputs[carries:]
