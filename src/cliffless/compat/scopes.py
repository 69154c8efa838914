"""Who decides which programs are rewritten, in this thread and in the process.

The scope in force is part of the key of JAX's caches. So a function that was compiled under one is
compiled again under another, and no cache has to be cleared.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import jax

from cliffless.compat.jaxprs import Jaxpr
from cliffless.compat.tags import Rewriter


class Watch(Protocol):
    """Follows one program through JAX. Each method calls its argument and returns the result."""

    def lowering(self, lower: Callable[[], Any]) -> Any: ...

    def compiling(self, compile_: Callable[[], Any]) -> Any: ...


class Scope(Protocol):
    """Decides how programs are lowered. It compares by identity, as every call compares it."""

    def rewriter_for(self, jaxpr: Jaxpr, own: Rewriter | None) -> Rewriter | None:
        """`own` is the one that the function is tagged with. None lowers it as stock JAX does."""

    def watch(self, name: str, jaxpr: Jaxpr, is_rewritten: bool) -> Watch | None: ...

    def cost_analysis(self, stage: Any, is_ours: bool | None, xlas_own: Callable[[], Any]) -> Any:
        """Of JAX's lowering or executable. `is_ours` is None if the hook did not see it made."""


class _Stock:
    def rewriter_for(self, jaxpr: Jaxpr, own: Rewriter | None) -> None:
        return None

    def watch(self, name: str, jaxpr: Jaxpr, is_rewritten: bool) -> None:
        return None

    def cost_analysis(self, stage: Any, is_ours: bool | None, xlas_own: Callable[[], Any]) -> Any:
        return xlas_own()


STOCK: Scope = _Stock()

_scope: Any = jax.make_user_context(STOCK)


def current() -> Scope:
    return _scope.value


def set_for_process(scope: Scope) -> None:
    _scope._obj.set_global(scope)


def in_thread(scope: Scope) -> AbstractContextManager[None]:
    return _scope(scope)
