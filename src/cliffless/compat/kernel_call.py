"""The equation that calls a generated kernel.

It appears only after every transformation, so it needs no derivative or batching rule. Unlike
`jax.ffi.ffi_call` it takes its result types as given, shardings and manual axes included.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax._src import core
from jax._src.interpreters import mlir

from cliffless.compat.jaxprs import Atom, Eqn, Var, new_eqn

kernel_call_p = core.Primitive("cliffless_kernel")
kernel_call_p.multiple_results = True
kernel_call_p.def_abstract_eval(lambda *_, results, **__: results)


def _lower(ctx: Any, *operands: Any, target: str, in_place: Any, attributes: Any, **_: Any) -> Any:
    ctx = ctx.replace(  # a kernel sees a PRNG key as its words
        avals_in=[*map(core.physical_aval, ctx.avals_in)],
        avals_out=[*map(core.physical_aval, ctx.avals_out)],
    )
    return jax.ffi.ffi_lowering(target, operand_output_aliases=dict(in_place))(
        ctx, *operands, **dict(attributes)
    )


mlir.register_lowering(kernel_call_p, _lower)


def kernel_call(
    target: str,
    inputs: Sequence[Atom],
    outputs: Sequence[Var],
    in_place: dict[int, int],
    *,
    like: Eqn,
    attributes: Mapping[str, Any] | None = None,
) -> Eqn:
    """Call the FFI target. `in_place` maps an input to the output that overwrites it.

    `like` is the equation that the kernel stands for.
    """
    params = {
        "target": target,
        "stands_for": like.primitive.name,
        "in_place": tuple(in_place.items()),
        "attributes": tuple((attributes or {}).items()),
        "results": tuple(output.aval for output in outputs),
    }
    return new_eqn(kernel_call_p, inputs, outputs, params, like=like)


def name_as_written(eqn: Eqn) -> str:
    """Its primitive's name. For a kernel, that of the primitive that the user's code has."""
    return eqn.params["stands_for"] if eqn.primitive is kernel_call_p else eqn.primitive.name
