"""The parts of XLA's FFI structs that handlers touch, from `xla/ffi/api/c_api.h`.

Structs there only grow at the end, so these offsets hold for every supported version.
"""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir as llvm

from cliffless.codegen.llvm.vectors import I64, POINTER, Code, Spelled

API_VERSION = (0, 3)  # that of the oldest supported runtime: claiming a newer one is an error

# XLA_FFI_CallFrame
FRAME_EXTENSION, FRAME_API, FRAME_CONTEXT, FRAME_ARGUMENTS, FRAME_RESULTS = 8, 16, 24, 72, 112
FRAME_GROUPS = 40, 80, 120  # where the operands, the results and the attributes start
FRAME_ATTRIBUTES = 136  # their count, and then their kinds, names and values
INSTANTIATE_STAGE, EXECUTE_STAGE, BUFFER_KIND, SCALAR_KIND, STRING_KIND = 0, 3, 1, 3, 4
# XLA_FFI_Metadata_Extension and XLA_FFI_Metadata
EXTENSION_TYPE, EXTENSION_METADATA, METADATA_EXTENSION_TYPE = 8, 24, 1
METADATA_MAJOR, METADATA_MINOR, METADATA_TRAITS = 24, 28, 32
# XLA_FFI_Buffer
BUFFER_DATA, BUFFER_SIZE = 24, 48
# XLA_FFI_DataType, from 1 on
_TYPES = [
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "float32",
    "float64",
]
_TYPES += ["tuple", "opaque", "complex64", "bfloat16", "token", "complex128"]
# XLA_FFI_Api
API_ERROR_CREATE, API_ERROR_DESTROY, API_SCHEDULE, API_THREAD_COUNT = 48, 64, 136, 144
API_STATE_SET, API_STATE_GET, LARGEST_API_BYTES = 104, 112, 1024
# XLA_FFI_State_Get_Args
QUERY_STATE = 40
# XLA_FFI_Error_Code
RESOURCE_EXHAUSTED, FAILED_PRECONDITION = 8, 9


def type_code(dtype: np.dtype | None) -> int:
    return 1 + _TYPES.index("token" if dtype is None else dtype.name)


def struct(code: Code, members: Sequence[llvm.Value]) -> llvm.Value:
    """These eight-byte members, on the stack."""
    start = code.stack(8 * len(members))
    for index, member in enumerate(members):
        code.builder.store(member, code.offset(start, index, 8))
    return start


def field(code: Code, struct: llvm.Value, offset: int, kind: llvm.Type = POINTER) -> llvm.Value:
    return code.builder.load(code.offset(struct, offset), typ=kind)


def call_pointer(
    code: Code, pointer: llvm.Value, result: llvm.Type, *args: llvm.Value
) -> llvm.Value:
    signature = llvm.FunctionType(result, [arg.type for arg in args])
    callee = Spelled(POINTER, pointer.get_reference())
    callee.function_type = signature
    return code.builder.call(callee, args)


def api_entry(code: Code, frame: llvm.Value, entry: int) -> llvm.Value:
    return field(code, field(code, frame, FRAME_API), entry)


def arguments(code: Code, *fields: llvm.Value) -> llvm.Value:
    """The struct that an entry of the API table takes: a size, no extension, and `fields`."""
    return struct(code, [I64(8 * (2 + len(fields))), POINTER(None), *fields])


def call_api(
    code: Code, frame: llvm.Value, entry: int, *fields: llvm.Value, result: llvm.Type = POINTER
) -> llvm.Value:
    return call_pointer(code, api_entry(code, frame, entry), result, arguments(code, *fields))
