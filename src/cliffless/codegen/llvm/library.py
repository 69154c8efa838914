"""llvmlite's binding to LLVM. Where its library does not load, only the kernels are lost."""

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
