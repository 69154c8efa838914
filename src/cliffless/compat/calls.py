"""Seeing each call of an executable, also when JAX dispatches it from C++.

A call goes through Python until JAX is handed its *fast path*. After that, the only Python that
runs is a custom node in the tree of results. So an observer may hold the fast path back, and is
then put into that tree.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax._src import pjit, tree_util
from jax._src.interpreters import pxla


class Observer(Protocol):
    def through_python(self, call: Callable[[], Any], arguments: Sequence[Any]) -> Any:
        """Makes the call, and returns its flat results."""

    def holds_back(self, is_final: bool) -> bool:
        """Whether the next call is to go through Python. A `Compiled` object asks only once."""

    def on_fast_path(self, results: Sequence[Any]) -> None:
        """After a call has been dispatched."""


class _LastCall(threading.local):
    is_held_back = False


_last_call = _LastCall()
# By the id of XLA's executable. JAX's own executable keeps both alive.
_observers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def observe(executable: Any, observer: Observer) -> None:
    """For as long as the executable can be called, and no longer."""
    _attach()
    vars(executable)["_cliffless_observer"] = observer
    _observers[id(executable.xla_executable)] = observer


class _Results:
    def __init__(self, observer: Observer, tree: Any) -> None:
        self._observer, self._tree = observer, tree

    def flatten(self) -> tuple[list[int], "_Results"]:
        return [0] * self._tree.num_leaves, self

    def unflatten(self, leaves: Any) -> Any:
        self._observer.on_fast_path(leaves)
        return self._tree.unflatten(leaves)


@functools.cache
def _attach() -> None:
    execute, fast_path = pxla.ExecuteReplicated.__call__, pxla.MeshExecutableFastpathData
    asks_again = pjit._need_to_rebuild_with_fdo
    jax.tree_util.register_pytree_node(_Results, _Results.flatten, _Results.unflatten)

    @functools.wraps(execute)
    def execute_hook(caller: Any, *arguments: Any) -> Any:
        observer = _observers.get(id(caller.xla_executable))
        call = functools.partial(execute, caller, *arguments)
        results = call() if observer is None else observer.through_python(call, arguments)
        _last_call.is_held_back = observer is not None and observer.holds_back(is_final=False)
        return results

    def asks_again_hook(profiler: Any) -> bool:
        """JAX's own way to put off a jit's fast path. Without it, a refusal is for ever."""
        return _last_call.is_held_back or asks_again(profiler)

    def fast_path_hook(xla_executable: Any, tree: Any, *rest: Any) -> Any:
        if (observer := _observers.get(id(xla_executable))) is not None:
            if observer.holds_back(is_final=True):
                return None
            tree = tree_util.dispatch_registry.flatten(_Results(observer, tree))[1]
        return fast_path(xla_executable, tree, *rest)

    pjit._need_to_rebuild_with_fdo = asks_again_hook
    pxla.ExecuteReplicated.__call__ = execute_hook  # type: ignore[method-assign]
    pxla.MeshExecutableFastpathData = fast_path_hook  # type: ignore[misc, assignment]
