"""The equations that call a generated kernel, and those that only a kernel holds.

They appear only after every transformation, so they need no derivative or batching rule. Unlike
`jax.ffi.ffi_call`, a kernel takes its result types as given, shardings and manual axes included.
"""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from jax._src import core
from jax._src.interpreters import mlir

from cliffless.compat.jaxprs import Atom, Eqn, Var, new_eqn
from cliffless.compat.lowerings import register_callback

kernel_call_p = core.Primitive("cliffless_kernel")
kernel_call_p.multiple_results = True
kernel_call_p.def_effectful_abstract_eval(
    lambda *_, results, side_effects, **__: (results, side_effects)
)


def _lower(ctx: Any, *operands: Any, target: str, in_place: Any, **params: Any) -> Any:
    """A kernel sees a PRNG key as its words. Tokens come last, where it does not look."""
    ordered = list(ctx.tokens_in.effects())
    tokens = [core.abstract_token] * len(ordered)
    own = ctx.replace(
        avals_in=[*map(core.physical_aval, ctx.avals_in), *tokens],
        avals_out=[*map(core.physical_aval, ctx.avals_out), *tokens],
    )
    rule = jax.ffi.ffi_lowering(
        target, operand_output_aliases=dict(in_place), has_side_effect=bool(params["side_effects"])
    )
    attributes = {k: x.result() if isinstance(x, Future) else x for k, x in params["attributes"]}
    results = list(rule(own, *operands, *map(ctx.tokens_in.get, ordered), **attributes))
    count = len(ctx.avals_out)
    if ordered:
        ctx.set_tokens_out(mlir.TokenSet(dict(zip(ordered, results[count:], strict=True))))
    return results[:count]


mlir.register_lowering(kernel_call_p, _lower)


def kernel_call(
    target: str,
    attributes: Mapping[str, Any],
    inputs: Sequence[Atom],
    outputs: Sequence[Var],
    in_place: dict[int, int],
    *,
    like: Eqn,
) -> Eqn:
    """Call the FFI target. `in_place` maps an input to the output that overwrites it.

    `like` is the equation that the kernel stands for, and whose effects it has. An attribute may
    be a `Future`, which is waited for when the call is lowered.
    """
    params = {
        "target": target,
        "stands_for": like.primitive.name,
        "in_place": tuple(in_place.items()),
        "attributes": tuple(attributes.items()),
        "results": tuple(output.aval for output in outputs),
        "side_effects": frozenset(like.effects),
    }
    call = new_eqn(kernel_call_p, inputs, outputs, params, like=like)
    return call.replace(effects=like.effects)


# The number by which XLA's handler finds a Python function, as the two words of a uint64.
_INDEX = core.ShapedArray((2,), np.dtype(np.uint32))
_callback_index_p = core.Primitive("cliffless_callback_index")
_callback_index_p.def_abstract_eval(lambda **_: _INDEX)


def _lower_index(ctx: Any, *, callback: Eqn) -> Any:
    return [mlir.ir_constant(np.array([register_callback(ctx, callback), 0], np.uint32))]


mlir.register_lowering(_callback_index_p, _lower_index, cacheable=False)


def callback_index(callback: Eqn) -> Eqn:
    """An equation that hands the executable the callback's function, for a kernel to call."""
    return new_eqn(_callback_index_p, [], [Var(_INDEX)], {"callback": callback}, like=callback)


# Calls a handler for each position along the operands' first `batch` axes. Only kernels lower it.
routine_p = core.Primitive("cliffless_routine")
routine_p.multiple_results = True


def _routine_results(first: Any, *_: Any, batch: int, results: Any, **__: Any) -> list[Any]:
    whole = first.sharding.update(spec=jax.sharding.PartitionSpec())
    return [
        first.update(
            shape=(*first.shape[:batch], *shape), dtype=dtype, weak_type=False, sharding=whole
        )
        for shape, dtype in results
    ]


routine_p.def_abstract_eval(_routine_results)


# Returns its operand, rounded: no operation fuses across it. Only kernels lower it.
fence_p = core.Primitive("cliffless_fence")
fence_p.def_abstract_eval(lambda x: x)


# Reads an array at affine positions, and gives a filler outside it. Only kernels lower it.
strided_p = core.Primitive("cliffless_strided")
strided_p.def_abstract_eval(
    lambda x, _, *, shape, sources: x.update(
        shape=shape, weak_type=False, sharding=x.sharding.update(spec=jax.sharding.PartitionSpec())
    )
)


def name_as_written(eqn: Eqn) -> str:
    """Its primitive's name. For a kernel, that of the primitive that the user's code has."""
    return eqn.params["stands_for"] if eqn.primitive is kernel_call_p else eqn.primitive.name
