"""Where in the user's code an equation came from."""

import itertools
import os
import re
import traceback
from collections.abc import Callable
from typing import Any

import jax
from jax._src import source_info_util, traceback_util

from cliffless.compat.jaxprs import Eqn, Jaxpr

_JAX = os.path.dirname(jax.__file__) + os.sep
_LIBRARY = re.compile(r"\b(site|dist)-packages\b")
_ROUTINES = re.compile(r"_src.(numpy(?!.sorting)|scipy|random|third_party)\b")

# The wrapper and the hook are not the user's code, in locations or in tracebacks.
source_info_util.register_exclusion(os.path.dirname(__file__))
traceback_util.register_exclusion(os.path.dirname(__file__))


class Origin(str):
    """The name of a scope that stands for an operation of an imported module."""

    place: Callable[[], tuple[str, int]]

    def __new__(cls, name: str, place: Callable[[], tuple[str, int]]) -> "Origin":
        self = super().__new__(cls, name)
        self.place = place
        return self


def origin_of(eqn: Eqn) -> Origin | None:
    names = (entry.name for entry in reversed(eqn.source_info.name_stack.stack))
    return next((name for name in names if type(name) is Origin), None)


def has_scope(eqn: Eqn, kind: type[str]) -> bool:
    """Whether the name of one of its scopes has this type."""
    return any(type(entry.name) is kind for entry in eqn.source_info.name_stack.stack)


def definition_of(jaxpr: Jaxpr) -> str | None:
    """`file:line` of the traced function. None for one of JAX's own, as in an eager operation."""
    info = jaxpr.jaxpr.debug_info
    file = info.func_filename or ""
    if not jaxpr.eqns or file.startswith(_JAX):
        return None
    return file and f"{file}:{info.func_lineno}"


def calling_line() -> str | None:
    """Where the user's code is now, as `file:line`."""
    places = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    others = _JAX, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen"
    own = (place for place in places if not (is_library(place[0]) or place[0].startswith(others)))
    return next((f"{file}:{line}" for file, line in own), None)


def is_library(file: str) -> bool:
    return bool(_LIBRARY.search(file))


def library_line(eqn: Eqn) -> str | None:
    """Where an installed library made it, as `package/file.py:line`. None if the user did."""
    frame = next(source_info_util.user_frames(eqn.source_info.traceback), None)
    if frame is None or not (folder := _LIBRARY.search(frame.file_name)):
        return None
    return f"{frame.file_name[folder.end() + 1 :]}:{frame.start_line}"


def is_in_a_tree(eqn: Eqn) -> bool:
    """Whether `associative_scan` made it, or the function that it was given."""
    return any(
        frame.file_name.startswith(_JAX) and frame.function_name.startswith("associative_scan")
        for frame in _frames(eqn)
    )


def is_in_a_routine(eqn: Eqn) -> bool:
    """Whether one of JAX's numerical functions made it, such as `searchsorted` or `cg`."""
    innermost = itertools.takewhile(lambda frame: frame.file_name.startswith(_JAX), _frames(eqn))
    return any(_ROUTINES.match(frame.file_name, len(_JAX)) for frame in innermost)


def _frames(eqn: Eqn) -> list[Any]:
    """JAX's own too, innermost first."""
    return eqn.source_info.traceback.frames if eqn.source_info.traceback else []


def hide_from_locations(file: str) -> None:
    """For a file that traces the user's function, and is not the user's code."""
    source_info_util.register_exclusion(file)


def scope_of(eqn: Eqn) -> str:
    """Its name stack, relative to that of the equation whose jaxpr it is in."""
    names = eqn.source_info.name_stack
    return str(names) if names.stack else ""


def is_backward(eqn: Eqn) -> bool:
    """Whether transposing made it."""
    return any(
        type(entry) is source_info_util.Transform and entry.name == "transpose"
        for entry in eqn.source_info.name_stack.stack
    )


def in_scope(eqn: Eqn, name: str) -> Eqn:
    """With this scope around its own."""
    names = source_info_util.NameStack().extend(name) + eqn.source_info.name_stack
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=names))


def in_innermost_scope(eqn: Eqn, name: str) -> Eqn:
    """With this scope inside its own."""
    names = eqn.source_info.name_stack.extend(name)
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=names))


def at_line_of(eqn: Eqn, other: Eqn) -> Eqn:
    """With the other's source line, and its own scopes."""
    return eqn.replace(source_info=eqn.source_info.replace(traceback=other.source_info.traceback))


def as_inlined(eqn: Eqn, call: Eqn) -> source_info_util.SourceInfo:
    """Where an equation of a call's body stands, once it takes the call's place."""
    outer, inner = call.source_info, eqn.source_info
    scope = outer.name_stack
    if call.primitive.name == "jit":
        scope = scope.extend(f"jit({call.params['name']})")
    # Inside one of JAX's own jitted functions, only the call has a line of the user's.
    frames = inner.traceback if call_stack(eqn) else outer.traceback
    return source_info_util.SourceInfo(frames, scope + inner.name_stack)


def call_stack(eqn: Eqn) -> list[tuple[str, int]]:
    """The frames inside the traced function as (file, line), outermost first.

    They end at the user's own code, not in a library that it calls, unless there is only library.
    """
    if (origin := origin_of(eqn)) is not None:
        return [origin.place()]
    frames = source_info_util.user_frames(eqn.source_info.traceback)
    inner_first = [(frame.file_name, frame.start_line) for frame in frames]
    own = list(itertools.dropwhile(lambda frame: is_library(frame[0]), inner_first))
    return (own or inner_first)[::-1]
