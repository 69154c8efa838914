"""`cliffless.jit`."""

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
    extra_memory: float = 0,
    **jax_jit_options: Any,
) -> jax.stages.Wrapped: ...


@overload
def jit(
    *,
    disable: str | Iterable[str] = (),
    strict: bool = False,
    extra_memory: float = 0,
    **jax_jit_options: Any,
) -> Callable[[Callable[..., Any]], jax.stages.Wrapped]: ...


def jit(
    fn: Any = ...,
    /,
    *,
    disable: str | Iterable[str] = (),
    strict: bool = False,
    extra_memory: float = 0,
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
        extra_memory: Bytes that rewrites may add, beyond the usual 10%, to compile sooner.
        **jax_jit_options: Passed on to `jax.jit`.

    Returns:
        A real `jax.jit` object, so `grad`, `vmap`, `lower` and donation work as usual.
    """
    pipeline = engine.make_pipeline(disable, strict, extra_memory)

    def decorate(fn: Callable[..., Any]) -> Any:
        if pipeline is None:
            return jax.jit(fn, **jax_jit_options)
        jax.jit(fn)  # refuses what is not a function, in JAX's own words
        wrapper = engine.tags.tagged(fn, pipeline)
        jitted = jax.jit(wrapper, **_without_early_inlining(jax_jit_options))
        return engine.tags.looking_like(fn, jitted)

    return decorate if fn is ... else decorate(fn)


def _without_early_inlining(options: dict[str, Any]) -> dict[str, Any]:
    """Inlining while tracing would erase the tag. XLA inlines the call in any case."""
    inline = options.get("inline")
    if inline is True or getattr(inline, "name", None) == "JAX_EARLY":
        return {**options, "inline": False}
    return options
