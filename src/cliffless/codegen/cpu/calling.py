"""Calling another FFI handler from a kernel, with a call frame like the one that XLA would make."""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir as llvm

from cliffless.codegen import ir
from cliffless.codegen.cpu import abi
from cliffless.codegen.cpu.handler import frame_of, return_error
from cliffless.codegen.llvm.vectors import I64, POINTER, Code

SYMBOL_PREFIX = "xla_handler."  # the loader resolves what follows it

_NULL = POINTER(None)


def emit_call(
    code: Code, table: llvm.Value, call: ir.Call, data_of: Callable[[ir.Array], llvm.Value]
) -> None:
    """Calls the handler. If that fails, the function returns, and XLA raises the error."""
    data = [_NULL if each.buffer is None else data_of(each) for each in call.arrays]
    function = _framing(code.builder.module, call)
    return_error(code, table, code.builder.call(function, [frame_of(code, table), *data]))


def _framing(module: llvm.Module, call: ir.Call) -> llvm.Function:
    """A function of the kernel's frame and the arrays' data, which keeps the caller small."""
    signature = llvm.FunctionType(POINTER, [POINTER] * (1 + len(call.arrays)))
    code = Code(llvm.Function(module, signature, module.get_unique_name("call")))
    code.function.linkage = "internal"
    code.function.attributes.add("noinline")
    own, data = code.args[0], iter(code.args[1:])

    def constant(values: object, dtype: type | np.dtype) -> llvm.Value:
        content = np.asarray(values, dtype).tobytes() or b"\0"
        return code.constant_bytes(f"bytes.{content.hex()}", content)

    def group(offset: int, kind: int, *columns: Sequence[llvm.Value]) -> list[llvm.Value]:
        count, lists = len(columns[0]), (abi.struct(code, each) for each in columns)
        size = abi.field(code, own, offset, I64)
        return [size, _NULL, I64(count), constant([kind] * count, np.int32), *lists]

    def buffer(array: ir.Array) -> llvm.Value:
        shape = I64(len(array.shape)), constant(array.shape, np.int64)
        fields = I64(abi.BUFFER_SIZE), _NULL, I64(abi.type_code(array.dtype)), next(data), *shape
        return abi.struct(code, fields)

    operands, results = ([*map(buffer, arrays)] for arrays in (call.operands, call.results))
    names, values = [], []
    for name, value in sorted(call.attributes.items()):
        place = next(data) if isinstance(value, ir.Array) else constant(value, value.dtype)
        names.append(abi.struct(code, [constant([*name.encode()], np.uint8), I64(len(name))]))
        values.append(abi.struct(code, [I64(abi.type_code(value.dtype)), place]))
    api, context = (abi.field(code, own, offset) for offset in (abi.FRAME_API, abi.FRAME_CONTEXT))
    api = _without_state(code, api) if call.is_exit else api
    frame = [
        *(abi.field(code, own, 0, I64), _NULL, api, context, I64(abi.EXECUTE_STAGE)),
        *group(abi.FRAME_GROUPS[0], abi.BUFFER_KIND, operands),
        *group(abi.FRAME_GROUPS[1], abi.BUFFER_KIND, results),
        *group(abi.FRAME_GROUPS[2], abi.SCALAR_KIND, names, values),
        _NULL,  # a future, which none of these handlers returns
    ]
    code.builder.ret(code.call(SYMBOL_PREFIX + call.target, POINTER, abi.struct(code, frame)))
    return code.function


def _without_state(code: Code, api: llvm.Value) -> llvm.Value:
    """A copy of XLA's API that finds a null state.

    The handler of callbacks asks for one that XLA makes only for its own calls. It holds plans for
    transposing results, which `register_callback` makes needless.
    """
    module = code.builder.module
    if "no_state" not in module.globals:
        succeed = Code(llvm.Function(module, llvm.FunctionType(POINTER, [POINTER]), "no_state"))
        succeed.function.linkage = "internal"
        succeed.builder.ret(_NULL)
    copy, size = code.stack(abi.LARGEST_API_BYTES), code.index(abi.field(code, api, 0, I64))
    code.move(copy, api, size.at_most(abi.LARGEST_API_BYTES))
    code.builder.store(module.globals["no_state"], code.offset(copy, abi.API_STATE_GET))
    return copy
