"""`cliffless.jit`."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, overload

import jax

from cliffless.api import engine


@overload
def jit(
    fn: Callable[..., Any],
    /,
    *,
    disable: str | Iterable[str] = (),
    strict: bool = False,
    **jax_jit_options: Any,
) -> jax.stages.Wrapped: ...


@overload
def jit(
    *, disable: str | Iterable[str] = (), strict: bool = False, **jax_jit_options: Any
) -> Callable[[Callable[..., Any]], jax.stages.Wrapped]: ...


def jit(
    fn: Any = ...,
    /,
    *,
    disable: str | Iterable[str] = (),
    strict: bool = False,
    **jax_jit_options: Any,
) -> Any:
    """`jax.jit`, with the performance cliffs removed when the function is lowered.

    ```python
    @cliffless.jit
    def states(x, weight):
        h, out = jnp.zeros_like(x[0]), []
        for t in range(len(x)):
            h = jnp.tanh(x[t] + weight * h)
            out.append(h)
        return jnp.stack(out)
    ```

    Args:
        fn: The function. Leave it out to get a decorator.
        disable: Names of passes to skip.
        strict: Raise if a pass fails, instead of warning and keeping the stock program.
        **jax_jit_options: Passed on to `jax.jit`.

    Returns:
        A real `jax.jit` object, so `grad`, `vmap`, `lower` and donation work as usual.
    """
    pipeline = engine.make_pipeline(disable, strict)

    def decorate(fn: Callable[..., Any]) -> Any:
        if pipeline is None:
            return jax.jit(fn, **jax_jit_options)
        jax.jit(fn)  # refuses what is not a function, in JAX's own words
        wrapper = engine.tags.tagged(fn, pipeline)
        jitted = jax.jit(wrapper, **_without_early_inlining(jax_jit_options))
        _take_identity(jitted, fn, name=str(wrapper.__name__))
        return jitted

    return decorate if fn is ... else decorate(fn)


def _without_early_inlining(options: dict[str, Any]) -> dict[str, Any]:
    """Inlining while tracing would erase the tag. XLA inlines the call in any case."""
    inline = options.get("inline")
    if inline is True or getattr(inline, "name", None) == "JAX_EARLY":
        return {**options, "inline": False}
    return options


def _take_identity(jitted: Any, fn: Callable[..., Any], name: str) -> None:
    """Make the jit object look like `fn`, and keep `fn` alive."""
    own = {key: value for key, value in vars(jitted).items() if key in ("_fun", "_jit_info")}
    vars(jitted).pop("_reference", None)
    with contextlib.suppress(AttributeError):
        functools.update_wrapper(jitted, fn)
    # A plain name, or `functools.wraps` would pass the tag on to unrelated functions.
    vars(jitted).update(own, __name__=name, __wrapped__=fn)
