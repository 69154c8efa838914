"""`cliffless.with_cost`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from cliffless.api import engine
from cliffless.counting.marks import Mark, safe_name
from cliffless.jaxpr.work import Shape, as_count

P = ParamSpec("P")
R = TypeVar("R")
Figure = float | Callable[..., float]


def with_cost(
    fn: Callable[P, R], *, flops: Figure, bytes_accessed: Figure | None = None
) -> Callable[P, R]:
    """`fn`, which `cost` and `cost_of` count by these figures in place of its operations.

    ```python
    attention = cliffless.with_cost(flash, flops=lambda q, k, v: 4 * q.size * k.shape[-2])
    ```

    A figure is a number, or a function of `fn`'s arguments with each array replaced by its shape:
    a tuple that also has `shape`, `dtype`, `ndim`, `size` and `nbytes`. `vmap` and loops multiply
    it. Under `grad` it is the cost of the forward pass; to declare that of the backward pass, use
    `with_cost` in the backward rule of a `jax.custom_vjp`. Like a jitted one, `fn` must be pure.
    """
    if not callable(fn):
        raise TypeError(f"with_cost takes a function, not {fn!r}.")
    figures = {"flops": flops} | (
        {} if bytes_accessed is None else {"bytes_accessed": bytes_accessed}
    )
    for what, figure in figures.items():
        if not callable(figure):
            as_count(figure, what)
    name = safe_name(getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__))

    if not engine.internals_match():
        return fn

    def mark_for(args: Any, kwargs: Any) -> Mark | None:
        shapes, named = jax.tree.map(_shape_or_value, (args, kwargs))
        counts: dict[str, Any] = {
            what: figure(*shapes, **named) if callable(figure) else figure
            for what, figure in figures.items()
        }
        if any(map(jax.export.is_symbolic_dim, counts.values())):
            return None
        return Mark(name, **{what: as_count(count, what) for what, count in counts.items()})

    @functools.wraps(fn, updated=())
    def declared(*args: P.args, **kwargs: P.kwargs) -> R:
        call = functools.partial(fn, *args, **kwargs)
        return engine.declaring.call_declared(call, lambda: mark_for(args, kwargs))

    return declared


def _shape_or_value(leaf: Any) -> Any:
    return (
        Shape(leaf.shape, leaf.dtype) if hasattr(leaf, "shape") and hasattr(leaf, "dtype") else leaf
    )
