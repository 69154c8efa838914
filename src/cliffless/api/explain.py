"""`cliffless.explain`."""

import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from cliffless.api import engine
from cliffless.api.absent import compile_for, lower_for, platform_of, tracing
from cliffless.api.cost import cost_of
from cliffless.api.report import Report


def explain(fn: Callable[..., Any], *, target: str | None = None) -> Callable[..., Report]:
    """Say what `cliffless.jit` does to `fn` for given arguments, without running it.

    ```python
    print(cliffless.explain(states)(x, weight))
    ```

    `fn` may be plain, or jitted by JAX, cliffless or a library. A jitted one keeps its options,
    such as `static_argnums` and `disable`. Arguments may be arrays or `jax.ShapeDtypeStruct`s.

    `target` is "h100", "tpu-v4", "tpu-v5e" or "tpu-v6e". The program is then rewritten for that
    device, and compiled for it in a child process. The device need not be present.
    """
    if target is not None:
        platform_of(target)

    def report(*args: Any, **kwargs: Any) -> Report:
        explained = functools.partial(_explained, getattr(fn, "__name__", None), target)
        if not engine.is_loaded():
            return explained(fn, args, kwargs)
        return engine.libraries.inspected(fn, args, kwargs, explained)

    return report


def _explained(name: str | None, target: str | None, fn: Any, args: Any, kwargs: Any) -> Report:
    jitted, reports = observed(fn)
    with tracing(target):
        started = time.perf_counter()
        traced = jitted.trace(*args, **kwargs)
        traced_at = time.perf_counter()
        lowered = lower_for(target, traced)
    found = reports[-1] if reports else Report()
    stages = {
        "tracing": traced_at - started,
        "passes": found.seconds,
        "lowering": time.perf_counter() - traced_at - found.seconds,
    }
    found = replace(found, name=str(name or getattr(jitted, "__name__", "")), stages=stages)
    if target is None:
        return found
    compiled = compile_for(target, lowered.compiler_ir())
    return replace(
        found,
        compiled=compiled,
        stages={**stages, "compiling": compiled.seconds},
        cost=cost_of(compiled) if engine.is_loaded() else None,
        device=target,
    )


def observed(fn: Callable[..., Any]) -> tuple[Any, list[Report]]:
    """`fn` freshly jitted with the passes on, and a list that gets a report at each lowering."""
    reports: list[Report] = []
    pipeline = engine.make_pipeline()
    if pipeline is None:
        return fn if hasattr(fn, "trace") else jax.jit(fn), reports
    jitted = fn if engine.tags.is_jitted(fn) else jax.jit(fn)
    own: Any = engine.tags.rewriter_of(jitted) or pipeline
    watched = replace(
        own,
        strict=own.strict or pipeline.strict,
        observer=lambda findings, seconds: reports.append(Report(tuple(findings), seconds)),
    )
    return engine.tags.retagged(jitted, watched), reports
