"""A thread's module, wrapped as a kernel and compiled to PTX."""

import contextlib
import functools
import hashlib
import threading
from typing import Any, NamedTuple

from cliffless.codegen.gpu import toolkit
from cliffless.codegen.gpu.emitter import BARRIER, LIBRARY_PREFIX, THREAD, thread_module
from cliffless.codegen.gpu.layout import Layout
from cliffless.codegen.llvm.library import binding, optimise
from cliffless.jaxpr.findings import Declined

_TRIPLE = "nvptx64-nvidia-cuda"
_HEADER = ".address_size 64"  # its last line


class Architecture(NamedTuple):
    """What PTX is written for. The driver compiles it for any later device too.

    Attributes:
        capability: 90 for 9.0.
        ptx_version: 78 for 7.8. It is the first that knows the architecture.
        oldest_driver: The first that reads this version, as 11080 for CUDA 11.8.
    """

    capability: int
    ptx_version: int
    oldest_driver: int


_ARCHITECTURES = (
    Architecture(75, 63, 10000),
    Architecture(80, 70, 11000),
    Architecture(90, 78, 11080),
)
OLDEST_CAPABILITY = _ARCHITECTURES[0].capability

_lock = threading.Lock()


class Ptx(NamedTuple):
    name: str
    text: str
    capability: int


def architecture_for(capability: int) -> Architecture:
    return max(each for each in _ARCHITECTURES if each.capability <= capability)


def compile_ptx(layout: Layout, capability: int) -> Ptx:
    ptx = _compile(thread_module(layout), _entry_module(layout), architecture_for(capability))
    if layout.keeps_loops:
        return ptx._replace(text=ptx.text.replace(_HEADER, f'{_HEADER}\n.pragma "nounroll";', 1))
    return ptx


def _entry_module(layout: Layout) -> str:
    """Inputs are never written, so their loads may be cached and moved up past any store.

    The attributes make the assembler fit the registers to one block, and to no more.
    """
    inputs, numbers = len(layout.kernel.inputs), range(layout.arguments)
    parameters = ", ".join(
        f"ptr align 16 {'noalias readonly ' * (i < inputs)}%a{i}" for i in numbers
    )
    arguments = ", ".join(f"ptr %a{i}" for i in numbers)
    return f"""
@shared = internal addrspace(3) global [{max(layout.shared_bytes, 1)} x i8] undef, align 16
declare i32 @llvm.nvvm.read.ptx.sreg.tid.x()
declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
declare void @llvm.nvvm.barrier0()
declare void @{THREAD}(ptr, i64, i64{", ptr" * layout.arguments}) convergent

define void @{BARRIER}() convergent alwaysinline {{
  call void @llvm.nvvm.barrier0()
  ret void
}}

define ptx_kernel void @entry({parameters}) convergent #0 {{
  %t = call i32 @llvm.nvvm.read.ptx.sreg.tid.x(), !range !0
  %b = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x(), !range !1
  %thread = zext i32 %t to i64
  %block = zext i32 %b to i64
  %memory = addrspacecast ptr addrspace(3) @shared to ptr
  call void @{THREAD}(ptr %memory, i64 %thread, i64 %block, {arguments})
  ret void
}}
attributes #0 = {{ "nvvm.maxntid"="{layout.threads}" "nvvm.minctasm"="1" }}
!0 = !{{i32 0, i32 {layout.threads}}}
!1 = !{{i32 0, i32 {layout.blocks}}}
"""


@functools.lru_cache(maxsize=64)
def _compile(thread_text: str, entry_text: str, architecture: Architecture) -> Ptx:
    name = f"cliffless_{hashlib.sha256((thread_text + entry_text).encode()).hexdigest()[:16]}"
    library = _library() if f'@"{LIBRARY_PREFIX}' in thread_text else None
    with _lock, contextlib.ExitStack() as stack:
        # A module that outlived its context would crash the process when it is collected.
        machine, context = (
            _target_machine(architecture),
            stack.enter_context(binding.create_context()),
        )
        parts = [
            stack.enter_context(binding.parse_assembly(text, context))
            for text in (entry_text, thread_text)
        ]
        if library is not None:
            parts.append(stack.enter_context(binding.parse_bitcode(library, context)))
        module = parts[0]
        for part in parts:
            part.triple, part.data_layout = _TRIPLE, str(machine.target_data)
            if part is not module:
                module.link_in(part)
        module.get_function("entry").name = name
        for function in module.functions:
            if not function.is_declaration and function.name != name:
                function.linkage = "internal"
        module.verify()
        options = binding.PipelineTuningOptions(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = False
        builder = binding.create_pass_builder(machine, options)
        optimise(module, builder.getModulePassManager(), builder)
        return Ptx(name, machine.emit_assembly(module), architecture.capability)


@functools.cache
def _target_machine(architecture: Architecture) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(_TRIPLE).create_target_machine(
        f"sm_{architecture.capability}", f"+ptx{architecture.ptx_version}", opt=2
    )


@functools.cache
def _library() -> bytes:
    """With a linkage that makes the linker take only what is called."""
    if (path := toolkit.libdevice()) is None:
        raise Declined("toolchain", "NVIDIA's libdevice.10.bc was not found; set CUDA_HOME")
    with (
        binding.create_context() as context,
        binding.parse_bitcode(path.read_bytes(), context) as module,
    ):
        for function in module.functions:
            if not function.is_declaration and function.linkage.name == "external":
                function.linkage = "linkonce_odr"
        return module.as_bitcode()
