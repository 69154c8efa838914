"""The one door to the parts that need JAX's internals, which may not match."""

import contextlib
import functools
import numbers
import os
import sys
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

import jax

from cliffless.jaxpr.findings import CliffWarning, Declined
from cliffless.passes import PASS_NAMES

if TYPE_CHECKING:
    from cliffless.passes.pipeline import Pipeline

_MODES = ("on", "off", "strict")

_import_error: Exception | None = None
try:
    # Loaded now, LLVM included, so that no first call pays for it.
    from cliffless.api import counting as counting
    from cliffless.api import optimising as optimising
    from cliffless.api import profiling as profiling
    from cliffless.api import recorder as recorder
    from cliffless.api import session as session
    from cliffless.api import trials as trials
    from cliffless.codegen.cpu import loader
    from cliffless.compat import libraries as libraries
    from cliffless.compat import tags as tags
    from cliffless.counting import declaring as declaring
    from cliffless.passes import pipeline
except (ImportError, AttributeError) as error:
    _import_error = error
else:
    # An executable with kernels may be deserialised before any function is made.
    if os.environ.get("CLIFFLESS", "").strip().lower() != "off":
        with contextlib.suppress(Declined):
            loader.check_loading()


def make_pipeline(
    disable: str | Iterable[str] = (), strict: bool = False, extra_memory: float = 0
) -> "Pipeline | None":
    """The pipeline for these options and the CLIFFLESS variable, or None to run as stock."""
    disabled, granted, mode = _pass_names(disable), _bytes(extra_memory), _mode()
    if mode == "off":
        return None
    strict = strict or mode == "strict"
    try:
        if _import_error is not None:
            raise _import_error
        return pipeline.Pipeline(disabled, strict, extra_memory=granted)
    except (ImportError, AttributeError) as error:
        _cannot_hook(error, strict)
        return None


def is_loaded() -> bool:
    return _import_error is None


def internals_match() -> bool:
    """For what can do without them. If they do not, it warns, or raises in strict mode."""
    if _import_error is not None:
        _cannot_hook(_import_error, _mode() == "strict")
    return _import_error is None


def require_internals() -> None:
    if _import_error is not None:
        _cannot_hook(_import_error, strict=True)


def _cannot_hook(error: Exception, strict: bool) -> None:
    problem = f"cliffless cannot hook into JAX {jax.__version__} ({error})"
    if strict:
        raise RuntimeError(problem) from error
    _warn_once(f"{problem}, so everything runs as stock JAX.")


def _mode() -> str:
    given = os.environ.get("CLIFFLESS", "")
    mode = given.strip().lower() or "on"
    if mode not in _MODES:
        raise ValueError(f"CLIFFLESS={given!r} is not a mode. The modes are: {', '.join(_MODES)}.")
    return mode


def _pass_names(disable: str | Iterable[str]) -> frozenset[str]:
    known = f"The passes are: {', '.join(PASS_NAMES)}."
    if not isinstance(disable, Iterable):
        raise TypeError(f"disable takes pass names, not {disable!r}. {known}")
    names = [disable] if isinstance(disable, str) else list(disable)
    if unknown := [name for name in names if name not in PASS_NAMES]:
        raise ValueError(f"Unknown pass {', '.join(map(repr, unknown))} in disable. {known}")
    return frozenset(names)


def _bytes(extra_memory: float) -> int:
    if isinstance(extra_memory, bool) or not isinstance(extra_memory, numbers.Real):
        raise TypeError(f"extra_memory takes a number of bytes, not {extra_memory!r}.")
    if not extra_memory >= 0:
        raise ValueError(f"extra_memory must be 0 or more bytes, not {extra_memory}.")
    return int(min(extra_memory, sys.maxsize))


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, CliffWarning, stacklevel=5)
