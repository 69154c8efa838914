"""What the rules of `array_ops` know about a jaxpr, and what they give back."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from cliffless.codegen.call import cpu_launch
from cliffless.codegen.cpu.handler import Routine
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Var
from cliffless.counting.kernels import with_own_cost
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import use_counts
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.primitives import only_reshapes
from cliffless.jaxpr.values import Values
from cliffless.passes.kernel.availability import check_kernels_can_run
from cliffless.perf.choice import Candidate, Estimate, choose
from cliffless.perf.machine import Machine, Usage
from cliffless.perf.xla_arrays import LEAST_CLIFF_SECONDS, cliff_seconds, least_seconds

SLOWER = Declined("slower", "no kernel is expected to beat XLA's own code")


class Rewrite(NamedTuple):
    """Equations that take the place of those which define the same variables, and what was done."""

    eqns: Sequence[Eqn]
    detail: str


@dataclass(frozen=True)
class Site:
    """One jaxpr, with its calls opened, and its target."""

    jaxpr: Jaxpr
    values: Values
    context: Context
    machine: Machine

    def is_a_cliff(self, eqns: Sequence[Eqn], kernels: int = 1) -> bool:
        """Whether XLA takes long enough over them to repay making so many kernels."""
        return (
            sum(cliff_seconds(eqn, self.machine) for eqn in eqns) >= kernels * LEAST_CLIFF_SECONDS
        )

    def check_kernels(self) -> None:
        check_kernels_can_run(self.context)
        self.check_one_device()

    def check_one_device(self) -> None:
        if self.context.partitioned:
            raise Declined(
                "sharding",
                "the program is sharded, and a kernel would gather it; "
                "inside `jax.shard_map` each shard can have one",
            )

    def counted(self, call: Eqn, replaced: Sequence[Eqn]) -> Eqn:
        """A kernel's call, marked with the work of the equations that it stands for."""
        return with_own_cost(call, "array", replaced, self.jaxpr)

    def is_used(self, var: Var) -> bool:
        return self._uses[var] > 0

    def is_reusable(self, operand: Atom) -> bool:
        """Whether it is donated or a temporary, and its one user may overwrite it."""
        if not isinstance(operand, Var) or self._uses[operand] > 1:
            return False
        if (maker := self.values.producers.get(operand)) is None:
            return any(self.jaxpr.invars[i] is operand for i in self.context.donated)
        return not only_reshapes(maker) or self.is_reusable(maker.invars[0])

    @cached_property
    def _uses(self) -> Counter[Var]:
        return use_counts(self.jaxpr.eqns, self.jaxpr.outvars)

    def check_gain(self, replaced: Sequence[Eqn], usage: Usage, pieces: float) -> None:
        """Raises `Declined` unless a routine that uses this much beats the equations."""
        written = Estimate(sum(least_seconds(eqn, self.machine) for eqn in replaced))
        seconds = self.machine.seconds(usage) / self.machine.speed_up(pieces)
        offer = Candidate("kernel", Estimate(seconds), lambda: None, SLOWER)
        choose(written, [offer], self.machine)

    def call(
        self,
        routine: Routine,
        inputs: Sequence[Atom],
        outputs: Sequence[Var],
        replaced: Sequence[Eqn],
        in_place: dict[int, int] | None = None,
    ) -> Eqn:
        """Compiles the routine, which stands for the `replaced` equations."""
        call = cpu_launch(routine).call(inputs, outputs, in_place or {}, replaced[-1])
        return self.counted(call, replaced)
