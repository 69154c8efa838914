"""A whole kernel as an LLVM module whose entry point is an XLA FFI handler."""

import sys
from collections.abc import Sequence

from llvmlite import ir as llvm

from cliffless.codegen import ir
from cliffless.codegen.cpu import abi, threads
from cliffless.codegen.cpu.chunks import emit_chunk
from cliffless.codegen.cpu.schedule import Schedule
from cliffless.codegen.llvm.vectors import I32, I64, POINTER, Code, Vector

ENTRY_POINT = "handler"

_HUGE_PAGE_BYTES, _MADV_HUGEPAGE = 2 * 2**20, 14


def begin_handler(inputs: int, outputs: int) -> tuple[Code, llvm.Value, llvm.Value]:
    """A new module's entry point, its call frame, and a table of the operands and results.

    Shapes are compiled in, so the handler reads only data pointers.
    """
    module = llvm.Module("kernel")
    code = Code(llvm.Function(module, llvm.FunctionType(POINTER, [POINTER]), ENTRY_POINT))
    (frame,) = code.args
    _answer_metadata_query(code, frame)
    return code, frame, _buffer_table(code, frame, inputs, outputs)


def handler_module(kernel: ir.Kernel, plans: Sequence[Schedule]) -> str:
    """The text of a module that runs the kernel's nests."""
    counts = (sum(buffer.parts for buffer in group) for group in (kernel.inputs, kernel.outputs))
    code, frame, buffers = begin_handler(*counts)
    module = code.builder.module
    firsts = ir.first_parts((*kernel.inputs, *kernel.outputs))
    for output in kernel.outputs:
        if output.parts == 1:
            ask_for_huge_pages(code, buffers, firsts[output], output.bytes)
    for number, plan in enumerate(plans):
        run = emit_chunk(module, f"chunk{number}", plan, (*kernel.inputs, *kernel.outputs))
        if plan.is_threaded:
            sizes = plan.blocks, plan.smallest_chunk, plan.largest_chunk
            threads.share(code, frame, run, buffers, *sizes)
        else:
            threads.run_alone(
                code, run, buffers, code.index(plan.blocks), code.index(plan.largest_chunk)
            )
    code.builder.ret(POINTER(None))
    return str(module)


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


def ask_for_huge_pages(code: Code, buffers: llvm.Value, number: int, size: int) -> None:
    """A large output is often fresh memory, and faulting in small pages can outweigh the loop.

    NumPy gives the same advice for its own arrays. If it is refused, nothing is lost but speed.
    """
    if sys.platform == "linux" and size >= 4 * _HUGE_PAGE_BYTES:
        start = code.index(abi.field(code, buffers, 8 * number, I64))
        first = (start + (_HUGE_PAGE_BYTES - 1)) & -_HUGE_PAGE_BYTES
        length = ((start + size) & -_HUGE_PAGE_BYTES) - first
        code.call("madvise", I32, first.value, length.value, I32(_MADV_HUGEPAGE))


def _buffer_table(code: Code, frame: llvm.Value, inputs: int, outputs: int) -> llvm.Value:
    """An array of the data pointers: the inputs', then the outputs'."""
    table = code.stack(8 * (inputs + outputs))

    def copy_pointers(group: int, first: int, count: int) -> None:
        def copy(index: Vector) -> None:
            buffer = code.builder.load(
                code.offset(abi.field(code, frame, group), index, 8), typ=POINTER
            )
            code.builder.store(
                abi.field(code, buffer, abi.BUFFER_DATA), code.offset(table, index + first, 8)
            )

        if count:
            code.loop(0, count, copy)

    copy_pointers(abi.FRAME_ARGUMENTS, 0, inputs)
    copy_pointers(abi.FRAME_RESULTS, inputs, outputs)
    return table
