"""`cliffless.install`, `uninstall` and `opt_out`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from cliffless.api import engine
from cliffless.passes import PASS_NAMES

_Function = TypeVar("_Function", bound=Callable[..., Any])


def install(
    *, disable: str | Iterable[str] = (), strict: bool = False, extra_memory: float = 0
) -> None:
    """Treat every jit in the process as `cliffless.jit`: yours, earlier ones and libraries'.

    A function that was compiled before is compiled again at its next call. The arguments are those
    of `cliffless.jit`, and a function that has its own keeps them.
    """
    pipeline = engine.make_pipeline(disable, strict, extra_memory)
    if pipeline is not None:
        engine.session.install(pipeline)


def uninstall() -> None:
    """Undo `install`. Functions go back to what stock JAX compiled for them."""
    if engine.is_loaded():
        engine.session.install(None)


def opt_out(fn: _Function) -> _Function:
    """Make `fn`, and all that it calls, run as stock JAX inside any program.

    ```python
    @cliffless.opt_out
    def reference_loss(model, batch): ...
    ```

    `fn` may be plain or jitted, and may take and return anything.
    """
    if not callable(fn):
        raise TypeError(f"opt_out takes a function, not {type(fn).__name__}.")
    without_passes = engine.make_pipeline(PASS_NAMES)
    if without_passes is None:
        return fn
    if engine.tags.is_jitted(fn):  # it stays one, with `lower` and the rest
        return engine.tags.looking_like(fn, engine.tags.retagged(fn, without_passes))

    @functools.wraps(fn, updated=())
    def as_stock(*args: Any, **kwargs: Any) -> Any:
        return engine.session.call_as_stock(fn, args, kwargs)

    return cast(_Function, as_stock)
