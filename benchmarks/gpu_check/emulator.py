"""A GPU kernel on the host: the IR that becomes PTX, with a POSIX thread for each of a block's.

It covers indexing, shared memory and barriers. It cannot show the device's memory ordering, or how
it rounds: the C library stands in for libdevice, and exact operations for the approximate ones.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import jax
from llvmlite import binding
from llvmlite import ir as llvm

from cliffless.codegen.call import Launch, launch_of
from cliffless.codegen.cpu import abi
from cliffless.codegen.cpu.handler import Routine, handler_module
from cliffless.codegen.gpu import launching, toolkit
from cliffless.codegen.gpu.emitter import BARRIER, LIBRARY_PREFIX, THREAD, thread_module
from cliffless.codegen.gpu.layout import Layout
from cliffless.codegen.gpu.maths import INSTRUCTION_PREFIX
from cliffless.codegen.ir import FLOAT32, FLOAT64
from cliffless.codegen.llvm.scalar import EMITTERS
from cliffless.codegen.llvm.vectors import I32, I64, POINTER, VOID, Code, Vector, register_type
from cliffless.compat.gpus import Gpu
from cliffless.passes import pipeline

_NULL = POINTER(None)
_POISON = 0xFF  # a NaN, so that reading what no thread has written shows

# With its type and its number of operands.
_INSTRUCTIONS = {
    "div.full": (FLOAT32, 2, EMITTERS["div"]),
    "sqrt.approx.f": (FLOAT32, 1, EMITTERS["sqrt"]),
    "rsqrt.approx.f": (FLOAT32, 1, EMITTERS["rsqrt"]),
    "rsqrt.approx.d": (FLOAT64, 1, EMITTERS["rsqrt"]),
}


def device() -> Gpu:
    """An H100 with a driver for CUDA 13."""
    return Gpu(90, jax.devices("cpu")[0], 13000)


@contextlib.contextmanager
def targeting(gpu: Gpu) -> Iterator[None]:
    """Inside it, a program that is lowered for the CPU gets the kernels that `gpu` would."""
    real = pipeline.program_context

    def program_context(*args: Any) -> Any:
        context = real(*args)
        return replace(context, platform="gpu", gpu=gpu) if context.platform == "cpu" else context

    with mock.patch.object(pipeline, "program_context", program_context):
        yield


@contextlib.contextmanager
def as_device() -> Iterator[None]:
    """Inside it, all but the launch goes as on a device, the self-check and the assembler too."""
    real = launching.launch

    def assemble_and_emulate(layout: Layout, gpu: Gpu) -> Launch:
        if gpu.device is None:
            return real(layout, gpu)
        if toolkit.libdevice() is not None:
            real(layout, gpu)
        return launch(layout, gpu)

    with targeting(device()), mock.patch.object(launching, "launch", assemble_and_emulate):
        yield


def launch(layout: Layout, _: Gpu) -> Launch:
    """Stands in for `launching.launch`. Blocks run one after another."""
    inputs = len(layout.kernel.inputs)
    routine = Routine(inputs, [0] * (layout.arguments - inputs), partial(_run_blocks, layout))
    body = thread_module(layout)
    for prefix in (LIBRARY_PREFIX, INSTRUCTION_PREFIX):
        body = body.replace(f'@"{prefix}', '@"')
    with binding.create_context() as context:
        module = binding.parse_assembly(handler_module(routine), context)
        module.link_in(binding.parse_assembly(body, context))
        with module:
            for name in (THREAD, BARRIER, *_INSTRUCTIONS):
                module.get_function(name).linkage = "internal"
            return launch_of(str(module))


def _define_instructions(module: llvm.Module) -> None:
    for name, (dtype, operands, emit) in _INSTRUCTIONS.items():
        kind = register_type(dtype, 1)
        code = Code(llvm.Function(module, llvm.FunctionType(kind, [kind] * operands), name))
        code.builder.ret(emit(*(Vector(code, arg, dtype, 1) for arg in code.args)).value)


def _global(module: llvm.Module, name: str, size: int) -> llvm.GlobalVariable:
    variable = llvm.GlobalVariable(module, llvm.ArrayType(llvm.IntType(8), max(size, 1)), name)
    variable.linkage, variable.align, variable.type = "internal", 64, POINTER
    return variable


def _run_blocks(layout: Layout, module: llvm.Module) -> llvm.Function:
    code = Code.internal(module, "run", POINTER, I64, I64)
    _define_instructions(module)
    shared = _global(module, "shared", layout.shared_bytes)
    gate, buffers = _global(module, "gate", 64), _global(module, "buffers", 8)
    code.builder.store(code.args[0], buffers)

    barrier = Code(llvm.Function(module, llvm.FunctionType(VOID, []), BARRIER))
    barrier.call("pthread_barrier_wait", I32, gate)
    barrier.builder.ret_void()

    worker = Code.internal(module, "worker", POINTER)
    thread = worker.index(worker.builder.ptrtoint(worker.args[0], I64))
    known = abi.field(worker, buffers, 0)
    arguments = [abi.field(worker, known, 8 * i) for i in range(layout.arguments)]

    def run_block(block: Vector) -> None:
        if layout.team > 1:
            with worker.when(thread.eq(0)):
                worker.call("memset", POINTER, shared, I32(_POISON), I64(layout.shared_bytes))
            worker.call(BARRIER, VOID)
        worker.call(THREAD, VOID, shared, thread.value, block.value, *arguments)
        if layout.team > 1:
            worker.call(BARRIER, VOID)

    worker.loop(0, layout.blocks, run_block)
    worker.builder.ret_void()

    handles = code.stack(8 * layout.threads)

    def start(number: Vector) -> None:
        argument = code.builder.inttoptr(number.value, POINTER)
        code.call("pthread_create", I32, code.offset(handles, number, 8), _NULL, entry, argument)

    def join(number: Vector) -> None:
        code.call("pthread_join", I32, abi.field(code, code.offset(handles, number, 8), 0), _NULL)

    entry = code.builder.bitcast(worker.function, POINTER)
    code.call("pthread_barrier_init", I32, gate, _NULL, I32(layout.threads))
    code.loop(0, layout.threads, start)
    code.loop(0, layout.threads, join)
    code.call("pthread_barrier_destroy", I32, gate)
    code.builder.ret_void()
    return code.function
