"""Reaching the `jax.jit` object inside a library's own jit, such as `equinox.filter_jit`.

A library sets static arguments apart and threads its state through before it calls JAX. So its
`lower` is called, and stopped where it asks JAX to lower.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np
from jax._src import pjit

from cliffless.compat.tags import is_jitted

R = TypeVar("R")
Inspection = Callable[[Any, tuple[Any, ...], dict[str, Any]], R]

_waiting = contextvars.ContextVar[Inspection[Any] | None]("waiting", default=None)


class _Inspected(BaseException):
    """Carries the result out through the library's code, past any `except Exception`."""


def as_jitted(fn: Any) -> Any:
    """`fn` itself if JAX or a library has jitted it."""
    if callable(getattr(fn, "lower", None)):
        return fn
    try:
        hash(fn)
    except TypeError:  # a module that holds its weights, or one of its methods
        fn = functools.partial(fn)
    return jax.jit(fn)


def inspected(fn: Any, args: Any, kwargs: Any, inspect: Inspection[R]) -> R:
    """`inspect(jitted, args, kwargs)`, for the call that JAX gets. A plain `fn` is jitted first."""
    if is_jitted(fn := as_jitted(fn)):
        return inspect(fn, args, kwargs)
    _attach()
    # A library may take whatever is not an array for a static argument.
    shapes: dict[int, tuple[Any, Any]] = {}

    def hide(leaf: Any) -> Any:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        dtype = leaf.dtype if isinstance(leaf.dtype, np.dtype) else np.uint32
        stand_in = np.broadcast_to(np.zeros((), dtype), leaf.shape)
        shapes[id(stand_in)] = stand_in, leaf
        return stand_in

    def with_shapes(jitted: Any, *call: Any) -> R:
        return inspect(jitted, *_mapped(lambda x: shapes.get(id(x), (x, x))[1], *call))

    hidden_args, hidden_kwargs = _mapped(hide, args, kwargs)
    token = _waiting.set(with_shapes)
    try:
        fn.lower(*hidden_args, **hidden_kwargs)
    except _Inspected as done:
        return done.args[0]
    finally:
        _waiting.reset(token)
    return inspect(jax.jit(fn), args, kwargs)  # its `lower` did not go through JAX's


def _mapped(change: Callable[[Any], Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """An argument in which nothing changes stays the same object, as a static one has to."""

    def changed(argument: Any) -> Any:
        leaves, tree = jax.tree.flatten(argument)
        new = [*map(change, leaves)]
        is_same = all(after is before for after, before in zip(new, leaves, strict=True))
        return argument if is_same else jax.tree.unflatten(tree, new)

    return tuple(map(changed, args)), {name: changed(x) for name, x in kwargs.items()}


class _Untraced:
    """Stands for JAX's `Traced`, which a library may also want for its shapes alone."""

    def __init__(self, trace: Callable[[], Any], inspect: Callable[[], Any]) -> None:
        self._trace, self._inspect = trace, inspect

    def lower(self, *_: Any, **__: Any) -> NoReturn:
        _waiting.set(None)
        raise _Inspected(self._inspect())

    def __getattr__(self, name: str) -> Any:
        token = _waiting.set(None)
        try:
            return getattr(self._trace(), name)
        finally:
            _waiting.reset(token)


@functools.cache
def _attach() -> None:
    trace = pjit.jit_trace

    @functools.wraps(trace)
    def trace_hook(jitted: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (inspect := _waiting.get()) is None:
            return trace(jitted, *args, **kwargs)
        return _Untraced(
            lambda: trace(jitted, *args, **kwargs), lambda: inspect(jitted, args, kwargs)
        )

    pjit.jit_trace = trace_hook  # type: ignore[assignment]
    jax.jit(lambda: None)  # making a jit is what puts `jit_trace` on their class
