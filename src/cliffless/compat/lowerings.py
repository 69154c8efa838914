"""What JAX's lowering rules do: the plain JAX that they trace, and the handlers that they call."""

import ctypes
import dis
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import effects, source_info_util
from jax._src.interpreters import mlir
from jax._src.lib import lapack, xla_client

from cliffless.compat.jaxprs import Eqn

CALLBACK_TARGET = "xla_ffi_python_cpu_callback"

_TRACING_RULE = mlir.lower_fun(abs).__code__

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def traced_function(primitive: Any, platform: str | None) -> Callable[..., Sequence[Any]] | None:
    """The function that is lowered in its place. Without a platform, it has to serve them all."""
    own = {name: rules.get(primitive) for name, rules in mlir._platform_specific_lowerings.items()}
    if platform is None and any(own.values()):
        return None
    entry = own.get("cuda" if platform == "gpu" else str(platform)) or mlir._lowerings.get(
        primitive
    )
    is_traced = entry is not None and getattr(entry.rule, "__code__", None) is _TRACING_RULE
    return _function_in(entry.rule) if entry and is_traced else None


@functools.cache
def _function_in(rule: Callable[..., Any]) -> Callable[..., Sequence[Any]]:
    held = inspect.getclosurevars(rule).nonlocals
    function = held["fun"]
    return function if held["multiple_results"] else lambda *xs, **kw: [function(*xs, **kw)]


def interpreter_of(pallas_call: Eqn) -> Callable[..., Sequence[Any]]:
    """The function that runs a Pallas call with `interpret=True`."""
    from jax._src.pallas.hlo_interpreter import pallas_call_hlo_interpret

    params = {name: value for name, value in pallas_call.params.items() if name != "interpret"}
    return functools.partial(pallas_call_hlo_interpret, **params)


def lapack_target(routine: str, dtype: np.dtype) -> str:
    """The name of jaxlib's handler for a LAPACK or BLAS routine, which this makes ready to call."""
    return lapack.prepare_lapack_call(f"{routine}_ffi", dtype)


def handler_address(target: str) -> int:
    """Where the FFI handler with this name is, on the CPU."""
    jax.devices("cpu")  # handlers are registered when the back end starts
    if target.startswith("lapack_"):  # for a kernel that another process made
        lapack._lapack.initialize()
    return _pointer_in(xla_client.custom_call_targets("cpu")[target]["execute"], None)


def register_on_cpu(name: str, state: Mapping[str, Any], stages: Mapping[str, Any]) -> None:
    """Registers an FFI handler and the type of its state, each given as addresses.

    `jax.ffi` would wait until the back end starts, and a fault would then keep that from starting.
    """
    state, stages = ({k: jax.ffi.pycapsule(x) for k, x in each.items()} for each in (state, stages))
    xla_client._xla.register_custom_type(name, state)
    xla_client._xla.register_custom_call_target(name, stages, "cpu", 1)


def ordered_effects(eqn: Eqn) -> list[Any]:
    return list(effects.ordered_effects.filter_in(eqn.effects))


def always_raises(callback: Eqn) -> bool:
    """Whether it is a pure callback whose function has no way to return, as `error_if`'s has."""
    function = getattr(callback.params.get("callback"), "callback_func", None)
    if callback.effects or not inspect.isfunction(function):
        return False
    return not any(step.opname.startswith("RETURN") for step in dis.get_instructions(function))


def register_callback(ctx: Any, callback: Eqn) -> int:
    """Gives the executable a callback's function as stock's lowering does, and returns its index.

    The operation that would call it goes into a module that is thrown away. The function's results
    are flattened, and empty ones left out, so that the handler never has to transpose one.
    """
    context, scratch = ctx.module_context, mlir.ir.Module.create()
    rules = mlir._platform_specific_lowerings["cpu"]
    entry = rules.get(callback.primitive) or mlir._lowerings[callback.primitive]
    with mlir.ir.InsertionPoint(scratch.body), source_info_util.user_context(None):
        tokens = {effect: mlir.create_token() for effect in ordered_effects(callback)}
        own = ctx.replace(
            primitive=callback.primitive,
            avals_in=[atom.aval for atom in callback.invars],
            avals_out=[var.aval for var in callback.outvars],
            tokens_in=mlir.TokenSet(tokens),
        )
        operands = [mlir.full_like_aval(own, 0, aval) for aval in own.avals_in]
        entry.rule(own, *operands, **callback.params)
    function = context.host_callbacks[-1]

    def with_flat_results(*args: Any) -> tuple[Any, ...]:
        results = function(*args)
        arrays = (x.flatten() for x in results[len(tokens) :] if x.size)
        return *results[: len(tokens)], *arrays

    context.host_callbacks[-1] = with_flat_results
    return len(context.host_callbacks) - 1
