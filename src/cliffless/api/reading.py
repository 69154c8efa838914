"""The one way in for a module that a user brings, to be optimised or counted."""

from typing import Any

from cliffless.api import absent, limits, parsing
from cliffless.api.parsing import ModuleError
from cliffless.stablehlo.operations import functions_of


def source_of(given: Any) -> str | bytes | None:
    """None unless it is text, bytes or an MLIR module."""
    if isinstance(given, str | bytes):
        return given
    if isinstance(given, bytearray | memoryview):
        return bytes(given)
    if hasattr(given, "operation"):
        return given.operation.get_asm(enable_debug_info=True)
    return None


def read(source: str | bytes) -> parsing.Hlo | Any:
    """An `Hlo`, or a new MLIR module. Raises `ModuleError` if it is damaged or beyond `limits`."""
    problem = limits.problem_with_size(len(source))
    if problem is None and isinstance(source, bytes) and parsing.is_bytecode(source):
        problem = limits.problem_with_bytecode(source, absent.child_environment())
    elif problem is None:
        problem = limits.problem_with_text(parsing.decoded(source))
    if problem is not None:
        raise ModuleError(problem)
    module = parsing.parse(source)
    if not isinstance(module, parsing.Hlo) and not functions_of(module):
        raise ModuleError("XLA cannot take this module: it has no function")
    return module
