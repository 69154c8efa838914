"""The one FFI target of all CPU kernels. Each call of it carries its own object code.

XLA *instantiates* a call when it compiles or loads an executable. The code is linked then, and is
freed once its last executable has been.
"""

import ctypes
import functools
import itertools
import re
import threading
import weakref
from collections.abc import Mapping
from typing import Any

from cliffless.codegen.cpu import abi, runtime, threads
from cliffless.codegen.cpu.calling import SYMBOL_PREFIX
from cliffless.codegen.cpu.compiler import compile_object
from cliffless.codegen.cpu.handler import ENTRY_POINT
from cliffless.codegen.cpu.host import baseline, check_runs_here
from cliffless.codegen.llvm.library import binding
from cliffless.compat.lowerings import handler_address, register_on_cpu
from cliffless.jaxpr.findings import Declined

# Executables are stored with this name. It has to change if what a kernel calls in `runtime` does.
TARGET = "cliffless_cpu_v1"

_LIBRARIES_PER_LINKER = 64
_Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_CALLED = re.compile(re.escape(SYMBOL_PREFIX).encode() + rb"(\w+)\0")

_lock = threading.RLock()
_numbers = itertools.count()
_runtime_symbols: dict[str, int] = {}
_libraries: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_calls: list[tuple[runtime.State, Any]] = []  # each with the library that it keeps alive


def check_loading() -> None:
    """Registers the target. Raises `Declined` if this process cannot run code of its own."""
    with _lock:
        if (fault := _registration_fault()) is not None:
            raise Declined("platform", f"this system does not load generated code ({fault})")


@functools.cache
def _registration_fault() -> str | None:
    code = compile_object(runtime.runtime_module(), baseline(), effort=0)
    instantiate, type_info = _Handler(_instantiate), _words(24, 0, 0)
    try:
        library = _link(code, {}, *runtime.SYMBOLS)
        _keep_for_ever(_calls, instantiate, type_info)
        library.detach()
        type_info[2] = library[runtime.DROP]
        _runtime_symbols.update({name: library[name] for name in runtime.SYMBOLS})
        state = {"type_id": library[runtime.TYPE_ID], "type_info": ctypes.addressof(type_info)}
        stages = {"instantiate": instantiate, "execute": library[runtime.EXECUTE]}
        register_on_cpu(TARGET, state, stages)
    except (OSError, RuntimeError) as error:
        return " ".join(str(error).split())
    return None


def _keep_for_ever(*values: Any) -> None:
    """A kernel may still run, or XLA drop its state, while Python ends."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(values))


def _instantiate(frame: int) -> int | None:
    extension = _word(frame + abi.FRAME_EXTENSION)
    if extension and _int32(extension + abi.EXTENSION_TYPE) == abi.METADATA_EXTENSION_TYPE:
        return _Handler(_runtime_symbols[runtime.EXECUTE])(frame)
    try:
        attributes = _attributes(frame)
        check_runs_here(attributes["needs"].decode())
        state = _new_state(attributes)
    except BaseException as error:  # ctypes would print it, and report success
        message = ctypes.create_string_buffer(f"cliffless: {error}".encode())
        reason = ctypes.addressof(message), abi.FAILED_PRECONDITION
        return _call_api(frame, abi.API_ERROR_CREATE, *reason)
    context, type_id = _word(frame + abi.FRAME_CONTEXT), _runtime_symbols[runtime.TYPE_ID]
    fields = context, abi.INSTANTIATE_STAGE, type_id, ctypes.addressof(state)
    return _call_api(frame, abi.API_STATE_SET, *fields)


def _new_state(attributes: Mapping[str, bytes]) -> runtime.State:
    with _lock:
        library = _library(attributes)
        state = runtime.State(library[ENTRY_POINT])
        _calls[:] = [*(call for call in _calls if not call[0].is_dropped), (state, library)]
    return state


def _library(attributes: Mapping[str, bytes]) -> Any:
    """The attributes of a kernel that this one calls stand beside its own, as in `name.code`."""
    if (library := _libraries.get(key := tuple(attributes.items()))) is not None:
        return library
    callees, imports = [], {threads.SHARE: _runtime_symbols[threads.SHARE]}
    for name in map(bytes.decode, set(_CALLED.findall(attributes["code"]))):
        own = {k.partition(".")[2]: x for k, x in attributes.items() if k.startswith(f"{name}.")}
        callees += [_library(own)] if own else []
        imports[SYMBOL_PREFIX + name] = callees[-1][ENTRY_POINT] if own else handler_address(name)
    library = _libraries[key] = _link(attributes["code"], imports, ENTRY_POINT)
    library.callees = callees  # which then live as long
    return library


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """It keeps 9 kB for each library that it ever linked, and is freed with the last of them."""
    # The other linker maps code and constants apart, and aborts if they land 2 GB from each other.
    return binding.create_lljit_compiler(use_jit_link=True)


def _link(code: bytes, imports: Mapping[str, int], *exports: str) -> Any:
    builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    number = next(_numbers)
    return builder.link(_linker(number // _LIBRARIES_PER_LINKER), f"cliffless_{number}")


def _attributes(frame: int) -> dict[str, bytes]:
    count, kinds, names, values = (_word(frame + abi.FRAME_ATTRIBUTES + 8 * i) for i in range(4))

    def text(spans: int, index: int) -> bytes:
        span = _word(spans + 8 * index)
        return ctypes.string_at(_word(span), _word(span + 8))

    given = {
        text(names, index).decode(): text(values, index)
        for index in range(count)
        if _int32(kinds + 4 * index) == abi.STRING_KIND
    }
    if missing := {"code", "needs"} - given.keys():
        raise ValueError(f"a kernel's call lacks `{min(missing)}`")
    return given


def _call_api(frame: int, entry: int, *fields: int) -> int | None:
    arguments = _words(8 * (2 + len(fields)), 0, *fields)
    return _Handler(_word(_word(frame + abi.FRAME_API) + entry))(ctypes.addressof(arguments))


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _int32(address: int) -> int:
    return ctypes.c_int32.from_address(address).value


def _words(*values: int) -> Any:
    return (ctypes.c_uint64 * len(values))(*values)
