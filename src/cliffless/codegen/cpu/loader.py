"""Compile a handler's module, load it into this process, and register it with XLA."""

import functools
import hashlib
import re
import threading
import uuid
from collections.abc import Iterable
from typing import Any

import jax

from cliffless.codegen.cpu.calling import SYMBOL_PREFIX
from cliffless.codegen.cpu.handler import ENTRY_POINT
from cliffless.codegen.cpu.host import Host
from cliffless.codegen.llvm.library import binding, optimise
from cliffless.compat.lowerings import handler_address
from cliffless.jaxpr.findings import Declined

_lock = threading.Lock()
# XLA cannot forget a handler, so loaded code has to stay for the life of the process. Each takes
# about 50 kB, and two of the 65,530 memory mappings that Linux allows.
MOST_KERNELS = 5000
_loaded: set[str] = set()


def register(module_text: str, host: Host) -> str:
    """Return the FFI target's name.

    It is a hash of all that decides the machine code. Equal kernels share a target, and an
    executable in JAX's persistent cache can only ever find the code that it was compiled with.
    """
    identity = f"{binding.llvm_version_info} {host}\n{module_text}"
    name = f"cliffless_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    with _lock:
        if name not in _loaded:
            called = set(re.findall(rf'@"{SYMBOL_PREFIX}(\w+)"', module_text))
            address = _load(name, compile_object(module_text, host), called)
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(address), platform="cpu")
            _loaded.add(name)
    return name


def check_loading(host: Host) -> None:
    """Raises `Declined` if this process cannot map more code of its own."""
    if len(_loaded) >= MOST_KERNELS:
        raise Declined(
            "kernel_limit",
            f"this process has loaded {MOST_KERNELS:,} kernels, and XLA cannot unload one; "
            "pass changing values as arguments, so that fewer programs are compiled",
        )
    if (fault := _loading_fault(host)) is not None:
        raise Declined("platform", f"this system does not load generated code ({fault})")


@functools.cache
def _loading_fault(host: Host) -> str | None:
    try:
        with _lock:
            nothing = compile_object(f"define void @{ENTRY_POINT}() {{ ret void }}", host)
            _load(f"cliffless_probe_{uuid.uuid4().hex}", nothing)
    except (OSError, RuntimeError) as error:
        return " ".join(str(error).split())
    return None


def compile_object(module_text: str, host: Host) -> bytes:
    machine = _target_machine(host)
    with (
        binding.create_context() as context,
        binding.parse_assembly(module_text, context) as module,
    ):
        module.triple, module.data_layout = host.triple, str(machine.target_data)
        module.verify()
        # The schedule has vectorised and interleaved already; this only tidies up.
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_jump_threading_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        optimise(
            module, passes, binding.create_pass_builder(machine, binding.PipelineTuningOptions())
        )
        return machine.emit_object(module)


@functools.cache
def _target_machine(host: Host) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(host.triple)
    return target.create_target_machine(
        host.cpu, host.features, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _linker() -> Any:
    # The other linker maps code and constants apart, and aborts if they land 2 GB from each other.
    linker = binding.create_lljit_compiler(use_jit_link=True)
    linker._owned = True  # never disposed of: a kernel may still be running when Python exits
    return linker


def _load(name: str, object_code: bytes, handlers: Iterable[str] = ()) -> int:
    builder = binding.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    for target in handlers:
        builder.import_symbol(SYMBOL_PREFIX + target, handler_address(target))
    library = builder.export_symbol(ENTRY_POINT).link(_linker(), name)
    address = library[ENTRY_POINT]
    library.detach()
    return address
