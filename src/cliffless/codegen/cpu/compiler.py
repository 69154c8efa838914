"""From the text of an LLVM module to object code, in the background and never twice."""

import functools
import hashlib
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from cliffless.codegen.cache import Cache, current_cache
from cliffless.codegen.cpu.host import Host
from cliffless.codegen.llvm.library import binding, emit_unlocked, optimise

_MOST_REMEMBERED = 256
_PASSES = "sroa", "jump_threading", "instruction_combine", "simplify_cfg", "loop_rotate"

_lock = threading.Lock()
_recent: dict[str, Future[bytes]] = {}  # the oldest first
_workers = ThreadPoolExecutor(os.cpu_count(), "cliffless-llvm")
_own = threading.local()


def object_code(module_text: str, host: Host) -> Future[bytes]:
    """LLVM works while the passes go on, and on several kernels side by side."""
    identity = f"{binding.llvm_version_info} {_PASSES} {host}\n{module_text}"
    key = f"kernel-{hashlib.sha256(identity.encode()).hexdigest()}"
    with _lock:
        code = _recent.pop(key, None)
        if code is None or (code.done() and code.exception()):
            code = _workers.submit(_from_cache_or_llvm, key, module_text, host, current_cache())
        _recent[key] = code
        if len(_recent) > _MOST_REMEMBERED:
            del _recent[next(iter(_recent))]
    return code


def _from_cache_or_llvm(key: str, module_text: str, host: Host, cache: Cache | None) -> bytes:
    if cache and (code := cache.get(key)):
        return code
    code = compile_object(module_text, host)
    if cache:
        cache.put(key, code)
    return code


def compile_object(module_text: str, host: Host, effort: int = 2) -> bytes:
    machine = _target_machine(host, effort)
    with (
        binding.create_context() as context,
        binding.parse_assembly(module_text, context) as module,
    ):
        module.triple, module.data_layout = host.triple, str(machine.target_data)
        module.verify()
        if effort:  # the schedule has vectorised and interleaved already; this only tidies up
            passes = binding.create_new_module_pass_manager()
            for name in _PASSES:
                getattr(passes, f"add_{name}_pass")()
            options = binding.PipelineTuningOptions()
            optimise(module, passes, binding.create_pass_builder(machine, options))
        return emit_unlocked(machine, module)


def _target_machine(host: Host, effort: int) -> Any:
    """Each thread has its own."""
    if (host, effort) not in (machines := vars(_own).setdefault("machines", {})):
        _initialise_targets()
        machines[host, effort] = binding.Target.from_triple(host.triple).create_target_machine(
            host.cpu, host.features, opt=effort, reloc="pic", codemodel="small"
        )
    return machines[host, effort]


@functools.cache
def _initialise_targets() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
