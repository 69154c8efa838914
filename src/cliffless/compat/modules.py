"""jaxlib's parsers for HLO and MLIR, and its conversion from one to the other."""

import functools
from typing import Any

import jax
from jax._src.interpreters import mlir
from jax._src.lib import _jax
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import hlo as stablehlo
from jaxlib import _hlo  # type: ignore[attr-defined]

from cliffless.compat import scopes
from cliffless.compat.jaxprs import Eqn, Var, evaluate, new_jaxpr
from cliffless.compat.lowered import bytecode_of

MlirError = ir.MLIRError

_NOT_OF_ARRAYS = ("PRIMITIVE_TYPE_INVALID", "TUPLE", "OPAQUE_TYPE", "TOKEN")


def parse_hlo(text: str) -> bytes:
    """The serialised HloModuleProto."""
    return _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()


def parse_mlir(source: str | bytes) -> Any:
    """From text, bytecode or a portable artifact."""
    context = mlir.make_ir_context()
    context.allow_unregistered_dialects = True
    # Nothing else that Python can call loads the dialect of quantised types.
    stablehlo.deserialize_portable_artifact(context, _empty_artifact())
    module = ir.Module.parse(source, context)
    if any(op.operation.name.startswith("vhlo.") for op in module.body.operations):
        module = stablehlo.deserialize_portable_artifact(context, bytecode_of(module))
    return module


@functools.cache
def _empty_artifact() -> bytes:
    return portable_artifact(ir.Module.parse("module {}", _bare_context()), None)


def portable_artifact(module: Any, version: str | None) -> bytes:
    """Without a version, one that StableHLO's releases of the last twelve weeks can read."""
    weeks = stablehlo.StablehloCompatibilityRequirement.WEEK_12
    version = version or stablehlo.get_version_from_compatibility_requirement(weeks)
    return _jax.mlir.serialize_portable_artifact(bytecode_of(module), version, True)


def mlir_to_hlo(module: Any) -> bytes:
    """The serialised HloModuleProto of the module as it is written."""
    computation = _jax.mlir.mlir_module_to_xla_computation(bytecode_of(module))
    return computation.as_serialized_hlo_module_proto()


@functools.cache
def dtype_of(element_type: int) -> Any:
    """From XLA's number for it. None for a token, or a type that NumPy lacks."""
    try:
        kind = _hlo.PrimitiveType(element_type)
        if kind.name in _NOT_OF_ARRAYS:  # older versions abort if they are asked
            return None
        dtype = _hlo.Shape.scalar_shape(kind).numpy_dtype()
    except (RuntimeError, TypeError, ValueError):
        return None
    return None if dtype.hasobject else dtype


@functools.lru_cache(maxsize=256)
def attribute_dictionary(text: str) -> dict[str, Any]:
    """An FFI call's attributes. Those that are not numbers or strings stay as MLIR text."""
    try:
        parsed: Any = ir.DictAttr(ir.Attribute.parse(text, _bare_context()))
    except (ir.MLIRError, ValueError):
        return {}
    return {entry.name: _plain(entry.attr) for entry in parsed}


def _plain(attribute: Any) -> Any:
    try:
        value = attribute.value
    except (AttributeError, RuntimeError, UnicodeDecodeError):  # it has none, or holds raw bytes
        return str(attribute)
    return value if isinstance(value, int | float | str) else str(attribute)


@functools.cache
def _bare_context() -> Any:
    return ir.Context()


def lower_alone(eqn: Eqn, platform: str | None) -> bytes | None:
    """The serialised HLO of one equation, or None if it needs the program around it."""
    module = _module_of(eqn, platform)
    return None if module is None else mlir_to_hlo(module)


def can_lower(eqn: Eqn, platform: str) -> bool:
    return _module_of(eqn, "cuda" if platform == "gpu" else platform) is not None


def _module_of(eqn: Eqn, platform: str | None) -> Any:
    inputs = list(dict.fromkeys(atom for atom in eqn.invars if isinstance(atom, Var)))
    alone = new_jaxpr(inputs, eqn.outvars, [eqn])
    try:
        with eqn.ctx.manager, scopes.in_thread(scopes.STOCK):
            traced = jax.jit(lambda *values: evaluate(alone, values)).trace(
                *(v.aval for v in inputs)
            )
            platforms = None if platform is None else (platform,)
            return traced.lower(lowering_platforms=platforms).compiler_ir()
    except Exception:  # another library's lowering rule may raise anything
        return None
