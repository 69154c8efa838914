"""What happens to the programs that JAX compiles: by default, once installed, and in `verify`."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from cliffless.api import analysis
from cliffless.api.recorder import Recorder
from cliffless.compat import scopes
from cliffless.compat.jaxprs import Jaxpr
from cliffless.compat.sources import hide_from_locations
from cliffless.compat.tags import Rewriter
from cliffless.passes import PASS_NAMES, opt_out
from cliffless.passes.pipeline import Pipeline, may_hold_a_cliff
from cliffless.report import progress


@dataclass(frozen=True, eq=False)
class Session:
    """A `scopes.Scope`.

    Attributes:
        pipeline: For the functions that have none of their own.
        recorder: Keeps a report of each program.
        passes: The only ones that run, whatever a function's own pipeline says.
    """

    pipeline: Pipeline | None = None
    recorder: Recorder | None = None
    passes: tuple[str, ...] = PASS_NAMES

    @functools.cached_property
    def as_stock(self) -> "Session":
        return replace(self, passes=()) if self.passes else self

    def rewriter_for(self, jaxpr: Jaxpr, own: Rewriter | None) -> Rewriter | None:
        if not self.passes:
            return None
        chosen = own or (self.pipeline if self.pipeline and may_hold_a_cliff(jaxpr) else None)
        if self.recorder is None or not isinstance(chosen, Pipeline):
            return chosen
        return replace(chosen, passes=self.passes, observer=chosen.observer or self.recorder.note)

    def watch(self, name: str, jaxpr: Jaxpr, is_rewritten: bool) -> scopes.Watch | None:
        shown = progress.Progress(name if self.passes else f"{name} as stock JAX")
        if self.recorder is not None:
            return self.recorder.watch(name, jaxpr, shown)
        return shown if is_rewritten or self.pipeline else None

    def cost_analysis(self, stage: Any, is_ours: bool | None, xlas_own: Callable[[], Any]) -> Any:
        if is_ours is None:  # as for an executable that was deserialised
            is_ours = self.pipeline is not None or analysis.has_a_kernel(stage)
        return analysis.cost_analysis(stage, xlas_own) if is_ours else xlas_own()


_recorder: Recorder | None = None
# Kept, so that going back to a session finds what was compiled under it.
_for_process = functools.cache(Session)


def install(pipeline: Pipeline | None) -> None:
    scopes.set_for_process(_for_process(pipeline, _recorder))


def record_process(recorder: Recorder) -> None:
    """From the next `install` on."""
    global _recorder
    _recorder = recorder


def current() -> Session:
    scope = scopes.current()
    return scope if isinstance(scope, Session) else _for_process(None, None).as_stock


def call_as_stock(fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The scope covers what is compiled during the call, and the mark what is only traced."""
    with scopes.in_thread(current().as_stock), opt_out.marking():
        return fn(*args, **kwargs)


# These stand between the user's code and JAX's.
hide_from_locations(os.path.dirname(__file__))
hide_from_locations(progress.__file__)
install(None)
