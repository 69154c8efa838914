"""The one builder of modules whose entry point is an XLA FFI handler."""

import sys
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from llvmlite import ir as llvm

from cliffless.codegen.cpu import abi, threads
from cliffless.codegen.ir import INT32, INT64
from cliffless.codegen.llvm.vectors import I32, I64, POINTER, Code, Vector

ENTRY_POINT = "handler"

_HUGE_PAGE_BYTES, _MADV_HUGEPAGE = 2 * 2**20, 14
_FRAME, _ERROR = -1, -2  # the table's entries before its pointers


class Routine(NamedTuple):
    """What a handler runs. Shapes are compiled in, so it gets only a table of data pointers.

    Attributes:
        results: The bytes of each, if it is likely to be fresh memory, and otherwise 0.
        emit: Adds `run(table, first, end)` to a module, for a range of the `units` of work.
        units: None if each call says how many, by the first int32 of its first operand.
        smallest, largest: The units that are worth a thread, and that one call may be given.
        callees: The attributes of each kernel that it calls, by the name that it calls it by.
    """

    operands: int
    results: Sequence[int]
    emit: Callable[[llvm.Module], llvm.Function]
    units: int | None = 1
    smallest: int = 1
    largest: int = 1
    callees: Mapping[str, Mapping[str, Any]] = MappingProxyType({})


def handler_module(routine: Routine) -> str:
    module = llvm.Module("kernel")
    code = Code(llvm.Function(module, llvm.FunctionType(POINTER, [POINTER]), ENTRY_POINT))
    (frame,) = code.args
    table = _pointer_table(code, frame, routine.operands, len(routine.results))
    for number, size in enumerate(routine.results, routine.operands):
        _ask_for_huge_pages(code, table, number, size)
    units = (
        code.load(pointer_at(code, table, 0), INT32).resized(INT64)
        if routine.units is None
        else routine.units
    )
    threads.share(
        code, frame, routine.emit(module), table, units, routine.smallest, routine.largest
    )
    code.builder.ret(pointer_at(code, table, _ERROR))
    return str(module)


def pointer_at(code: Code, table: llvm.Value, number: Vector | int) -> llvm.Value:
    """The data of an operand, or after those of a result."""
    return code.builder.load(code.offset(table, number, 8), typ=POINTER)


def frame_of(code: Code, table: llvm.Value) -> llvm.Value:
    return pointer_at(code, table, _FRAME)


def fail(code: Code, table: llvm.Value, message: str) -> None:
    """Makes XLA raise this, for want of memory, once every thread has returned."""
    text = code.constant_bytes("failure", f"cliffless: {message}\0".encode())
    fields = text, I64(abi.RESOURCE_EXHAUSTED)
    error = abi.call_api(code, frame_of(code, table), abi.API_ERROR_CREATE, *fields)
    code.builder.store(error, code.offset(table, _ERROR, 8))


def return_if_failed(code: Code, table: llvm.Value) -> None:
    """Spares the rest of the work once some part of it has met an error."""
    return_error(
        code,
        table,
        code.builder.load_atomic(code.offset(table, _ERROR, 8), "monotonic", 8, typ=POINTER),
    )


def return_error(code: Code, table: llvm.Value, error: llvm.Value) -> None:
    """Unless the error is null, returns from this function, and has XLA raise it."""
    with code.when(~code.is_null(error), likely=False):
        code.builder.store(error, code.offset(table, _ERROR, 8))
        code.builder.ret_void()


def _ask_for_huge_pages(code: Code, buffers: llvm.Value, number: int, size: int) -> None:
    """A large output is often fresh memory, and faulting in small pages can outweigh the loop.

    NumPy gives the same advice for its own arrays. If it is refused, nothing is lost but speed.
    """
    if sys.platform == "linux" and size >= 4 * _HUGE_PAGE_BYTES:
        start = code.index(abi.field(code, buffers, 8 * number, I64))
        first = (start + (_HUGE_PAGE_BYTES - 1)) & -_HUGE_PAGE_BYTES
        length = ((start + size) & -_HUGE_PAGE_BYTES) - first
        code.call("madvise", I32, first.value, length.value, I32(_MADV_HUGEPAGE))


def _pointer_table(code: Code, frame: llvm.Value, inputs: int, outputs: int) -> llvm.Value:
    table = code.offset(code.stack(8 * (inputs + outputs - _ERROR)), -_ERROR, 8)
    for entry, value in ((_FRAME, frame), (_ERROR, POINTER(None))):
        code.builder.store(value, code.offset(table, entry, 8))

    def copy_pointers(group: int, first: int, count: int) -> None:
        def copy(index: Vector) -> None:
            buffer = pointer_at(code, abi.field(code, frame, group), index)
            code.builder.store(
                abi.field(code, buffer, abi.BUFFER_DATA), code.offset(table, index + first, 8)
            )

        if count:
            code.loop(0, count, copy)

    copy_pointers(abi.FRAME_ARGUMENTS, 0, inputs)
    copy_pointers(abi.FRAME_RESULTS, inputs, outputs)
    return table
