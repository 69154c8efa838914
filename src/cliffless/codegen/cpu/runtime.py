"""The code that stays in the process while kernels come and go, in LLVM IR.

XLA keeps a `State` for each call of a kernel in an executable, and hands it to `EXECUTE`.
"""

import ctypes

from llvmlite import ir as llvm

from cliffless.codegen.cpu import abi, threads
from cliffless.codegen.llvm.vectors import I32, I64, POINTER, VOID, Code

EXECUTE, DROP, TYPE_ID = "cliffless_execute", "cliffless_drop", "cliffless_type_id"
SYMBOLS = EXECUTE, DROP, TYPE_ID, threads.SHARE


class State(ctypes.Structure):
    _fields_ = (("handler", ctypes.c_void_p), ("is_dropped", ctypes.c_int64))


def runtime_module() -> str:
    module = llvm.Module("runtime")
    type_id = llvm.GlobalVariable(module, I64, TYPE_ID)
    type_id.initializer = I64(0)  # XLA assigns it
    _emit_execute(module, type_id)
    _emit_drop(module)
    threads.emit_share(module)
    return str(module)


def _emit_execute(module: llvm.Module, type_id: llvm.Value) -> None:
    code = Code(llvm.Function(module, llvm.FunctionType(POINTER, [POINTER]), EXECUTE))
    (frame,) = code.args
    _answer_metadata_query(code, frame)
    fields = abi.field(code, frame, abi.FRAME_CONTEXT), I64(abi.INSTANTIATE_STAGE), type_id
    query = abi.arguments(code, *fields, POINTER(None))
    error = abi.call_pointer(code, abi.api_entry(code, frame, abi.API_STATE_GET), POINTER, query)
    with code.when(~code.is_null(error), likely=False):
        code.builder.ret(error)
    handler = abi.field(code, abi.field(code, query, abi.QUERY_STATE), State.handler.offset)
    code.builder.ret(abi.call_pointer(code, handler, POINTER, frame))


def _emit_drop(module: llvm.Module) -> None:
    """It only sets a flag, because XLA may call it without the GIL, or after Python has ended."""
    code = Code(llvm.Function(module, llvm.FunctionType(VOID, [POINTER]), DROP))
    code.fetch_and_add(code.offset(code.args[0], State.is_dropped.offset), 1)
    code.builder.ret_void()


def _answer_metadata_query(code: Code, frame: llvm.Value) -> None:
    """XLA calls a handler once, when it is registered, only to ask for its API version."""
    builder = code.builder
    extension = abi.field(code, frame, abi.FRAME_EXTENSION)
    with code.when(~code.is_null(extension)):
        kind = code.index(builder.zext(abi.field(code, extension, abi.EXTENSION_TYPE, I32), I64))
        with code.when(kind.eq(abi.METADATA_EXTENSION_TYPE)):
            metadata = abi.field(code, extension, abi.EXTENSION_METADATA)
            offsets = abi.METADATA_MAJOR, abi.METADATA_MINOR, abi.METADATA_TRAITS
            for offset, number in zip(offsets, (*abi.API_VERSION, 0), strict=True):
                builder.store(I32(number), code.offset(metadata, offset))
            builder.ret(POINTER(None))
