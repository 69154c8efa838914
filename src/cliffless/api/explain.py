"""`cliffless.explain`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax

from cliffless.api import engine
from cliffless.ir.findings import Finding


@dataclass(frozen=True)
class Report:
    """What the passes did to one program.

    Attributes:
        findings: Every rewrite applied or declined, in the order of the passes.
        seconds: The time that the passes took, generating kernels included.
    """

    findings: tuple[Finding, ...] = ()
    seconds: float = 0.0

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings)) or "No findings: the program runs as stock JAX."


def explain(fn: Callable[..., Any]) -> Callable[..., Report]:
    """Say what `cliffless.jit` does to `fn` for given arguments, without running it.

    ```python
    print(cliffless.explain(states)(x, weight))
    ```

    `fn` may be plain or jitted; a jitted one keeps its options, such as `static_argnums` and
    `disable`. Arguments may be arrays or `jax.ShapeDtypeStruct`s.
    """

    def report(*args: Any, **kwargs: Any) -> Report:
        jitted, reports = observed(fn)
        jitted.lower(*args, **kwargs)
        return reports[-1] if reports else Report()

    return report


def observed(fn: Callable[..., Any]) -> tuple[Any, list[Report]]:
    """`fn` freshly jitted with the passes on, and a list that gets a report at each lowering."""
    reports: list[Report] = []
    pipeline = engine.make_pipeline()
    if pipeline is None:
        return fn if hasattr(fn, "lower") else jax.jit(fn), reports
    jitted = fn if engine.tags.is_jitted(fn) else jax.jit(fn)
    own: Any = engine.tags.rewriter_of(jitted) or pipeline
    watched = replace(
        own,
        strict=own.strict or pipeline.strict,
        observer=lambda findings, seconds: reports.append(Report(tuple(findings), seconds)),
    )
    return engine.tags.retagged(jitted, watched), reports
