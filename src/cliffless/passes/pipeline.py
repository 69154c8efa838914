"""Run the passes in order, and fall back to stock when one fails."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from cliffless.compat import hook, jaxprs
from cliffless.compat.collector import collection_paused
from cliffless.compat.jaxprs import Jaxpr
from cliffless.compat.sources import definition_of
from cliffless.compat.tags import Lowering
from cliffless.counting.kernels import with_pallas_marks
from cliffless.jaxpr.atoms import bytes_of, shape_of
from cliffless.jaxpr.context import Context, platform_among, program_context
from cliffless.jaxpr.findings import CliffWarning, Declined, DeviceLost, Finding
from cliffless.jaxpr.ops import ORDERING, PALLAS_KERNELS
from cliffless.jaxpr.sources import source_of
from cliffless.jaxpr.walk import Pass, apply_everywhere, has_a_users_line, held_jaxprs
from cliffless.passes import (
    PASS_NAMES,
    array_ops,
    batched_slice,
    foreign,
    kernel,
    opt_out,
    reroll,
    select,
    small_ops,
)
from cliffless.passes.batched_slice.windows import COMBINERS
from cliffless.passes.forms import FEWEST_STEPS
from cliffless.passes.recomputing import with_cliffs_recomputed
from cliffless.passes.remembering import entry_for
from cliffless.passes.reroll.early import rolled_for_differentiation
from cliffless.passes.reroll.leftovers import slow_to_compile

_IN_ORDER = (
    Pass(reroll.run, reroll.enters),
    Pass(select.run),
    Pass(batched_slice.run),
    Pass(kernel.run),
    Pass(small_ops.run),
    Pass(array_ops.run),
)
PASSES = dict(zip(PASS_NAMES, _IN_ORDER, strict=True))

_LARGE_OPERAND_BYTES = 2**19
_SUSPECTS = {"scan", "while", "gather", *ORDERING, *COMBINERS, *PALLAS_KERNELS}


@dataclass(frozen=True)
class Pipeline:
    """The rewriter that a tagged function carries.

    `observer` is told the findings and the seconds that the passes took. A pass that is not among
    `passes` does not run, but the others count on it as if it did, which isolates a fault.
    """

    disabled: frozenset[str] = frozenset()
    strict: bool = False
    observer: Callable[[list[Finding], float], None] | None = None
    passes: tuple[str, ...] = PASS_NAMES
    extra_memory: int = 0

    rewrites_calls = True

    def __post_init__(self) -> None:
        hook.attach()

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the constructor, so that the hook is attached in the process that unpickles.
        return Pipeline, (self.disabled, self.strict, self.observer, self.passes, self.extra_memory)

    def rewrite(self, jaxpr: Jaxpr, lowering: Lowering) -> Jaxpr:
        started = time.perf_counter()
        result, findings = self._run_passes(jaxpr, lowering)
        self._observe(findings, started)
        return result

    @jaxprs.standard_promotion()
    def before_differentiation(self, jaxpr: Jaxpr, platform: str) -> Jaxpr:
        if _has_symbolic_shapes(jaxpr) or opt_out.is_used_in(jaxpr):
            return jaxpr
        started = time.perf_counter()
        context = Context(platform_among((platform,)), disabled=self.disabled)
        try:
            rolled, findings = rolled_for_differentiation(jaxpr, context)
            if rolled is not jaxpr:  # a loop that was declined is met again when it is lowered
                self._observe([finding for finding in findings if finding.applied], started)
            return with_cliffs_recomputed(rolled, context)
        except Exception as error:
            self.failed("preparing for differentiation", error)
            return jaxpr

    def failed(self, stage: str, error: Exception) -> None:
        if self.strict or isinstance(error, DeviceLost):
            raise error
        warnings.warn(
            f"cliffless: {stage} failed and was skipped ({type(error).__name__}: {error}). "
            "Results are unaffected. Set CLIFFLESS=strict to see the traceback.",
            CliffWarning,
            stacklevel=2,
        )

    def _observe(self, findings: list[Finding], started: float) -> None:
        if self.observer is not None:
            self.observer(list(dict.fromkeys(findings)), time.perf_counter() - started)

    @collection_paused()
    @jaxprs.standard_promotion()
    def _run_passes(self, jaxpr: Jaxpr, lowering: Lowering) -> tuple[Jaxpr, list[Finding]]:
        names = [name for name in self.passes if name not in self.disabled]
        if _has_symbolic_shapes(jaxpr):
            symbolic = Declined("symbolic_shape", "the shapes are symbolic, so costs are unknown")
            return jaxpr, [symbolic.finding(name, source_of(jaxpr.eqns)) for name in names]
        context = program_context(jaxpr, lowering, self.disabled, self.strict, self.extra_memory)
        try:
            live, findings = opt_out.fenced(jaxprs.without_dead_code(jaxpr), _without_passes())
        except Declined as reason:
            return jaxpr, [reason.finding(opt_out.NAME, source_of(jaxpr.eqns))]
        try:
            live = foreign.opened(live, context)
        except Exception as error:
            self.failed("opening libraries' primitives", error)
        entry = entry_for(live, context, names)
        # An observer wants the findings, which only the passes give.
        current = entry.recall() if entry and self.observer is None else None
        if current is None:
            current, found = self._apply(names, live, context)
            findings += found
            if entry and not any(finding.cause == "failure" for finding in found):
                entry.remember(current)
        if self.observer and "reroll" in names:
            findings += slow_to_compile(current)
        return jaxpr if current is live else current, findings

    def _apply(
        self, names: list[str], live: Jaxpr, context: Context
    ) -> tuple[Jaxpr, list[Finding]]:
        current, findings = live, []
        for name in names:
            try:
                current, found = apply_everywhere(name, PASSES[name], current, context)
            except Exception as error:
                self.failed(f"the pass {name!r}", error)
                found = [Finding.failure(name, source_of(live.eqns), error)]
            findings += found
        try:
            current = with_pallas_marks(current)
        except Exception as error:
            self.failed("marking Pallas kernels with their cost", error)
        return current, findings


def may_hold_a_cliff(jaxpr: Jaxpr) -> bool:
    """A quick test that spares most eager operations the passes."""
    if _has_symbolic_shapes(jaxpr):
        return _is_long_or_has_a_suspect(jaxpr)  # for the finding
    if not (_is_long_or_has_a_suspect(jaxpr) or array_ops.holds_a_suspect(jaxpr)):
        return False
    # Generating a kernel for a small `jnp.median` would take longer than all its calls.
    is_small = sum(map(bytes_of, jaxpr.invars)) < _LARGE_OPERAND_BYTES
    return not is_small or definition_of(jaxpr) is not None or has_a_users_line(jaxpr)


def _is_long_or_has_a_suspect(jaxpr: Jaxpr) -> bool:
    return len(jaxpr.eqns) >= FEWEST_STEPS or any(
        eqn.primitive.name in _SUSPECTS or any(map(_is_long_or_has_a_suspect, held_jaxprs(eqn)))
        for eqn in jaxpr.eqns
    )


def _without_passes() -> Pipeline:
    return Pipeline(frozenset(PASS_NAMES))


def _has_symbolic_shapes(jaxpr: Jaxpr) -> bool:
    return any(jax.export.is_symbolic_dim(size) for var in jaxpr.invars for size in shape_of(var))
