"""llvmlite's binding to LLVM. Where its library does not load, only the kernels are lost."""

import ctypes
import importlib
from typing import Any

from cliffless.jaxpr.findings import Declined

binding: Any
try:
    binding = importlib.import_module("llvmlite.binding")
except (ImportError, OSError, RuntimeError) as error:
    binding, _fault = None, str(error).splitlines()[0]


def check_llvm_loaded() -> None:
    if binding is None:
        raise Declined("toolchain", f"LLVM did not load ({_fault}); install llvmlite again")


def optimise(module: Any, passes: Any, builder: Any) -> None:
    """Run a pass manager, and free it: llvmlite's own `close` forgets to."""
    try:
        passes.run(module, builder)
    finally:
        binding.ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)
        passes.detach()


def emit_unlocked(machine: Any, module: Any) -> bytes:
    """`machine.emit_object`, outside llvmlite's one lock. Both must be this thread's alone."""
    lib = binding.ffi.lib
    with binding.ffi.OutputString() as error:
        if not (buffer := lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)):
            raise RuntimeError(str(error))
    try:
        return ctypes.string_at(lib.LLVMPY_GetBufferStart(buffer), lib.LLVMPY_GetBufferSize(buffer))
    finally:
        lib.LLVMPY_DisposeMemoryBuffer(buffer)
