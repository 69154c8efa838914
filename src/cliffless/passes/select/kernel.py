"""A selection as a call to a generated CPU kernel, which computes the keys as it reads."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from cliffless.codegen import ir
from cliffless.codegen.algorithms.select import few_ranks, long_rows, short_rows
from cliffless.codegen.algorithms.select import keys as keys_ir
from cliffless.codegen.call import cpu_launch
from cliffless.codegen.region import Region, Result
from cliffless.compat.jaxprs import Atom, Eqn, Var, aval_of
from cliffless.counting.marking import with_mark
from cliffless.counting.marks import Mark
from cliffless.decompositions.sort_keys import as_words
from cliffless.jaxpr.atoms import is_array, shape_of, size_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.dataflow import producers, variables
from cliffless.jaxpr.formulas import comparisons
from cliffless.jaxpr.ops import ELEMENTWISE, IDENTITIES, VIEWS, axis_map
from cliffless.jaxpr.values import Values
from cliffless.passes.select.orders import Order
from cliffless.passes.select.selection import Selection

MOST_KEY_WORDS = 8

_EXACT = (IDENTITIES | VIEWS | {"iota", "convert_element_type", "bitcast_convert_type"}) | (
    {"neg", "abs", "max", "min", "select_n", "is_finite", "and", "or", "xor", "not"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "shift_right_arithmetic"}
)
# XLA fuses a product into a sum, and folds the constants of like operations, so that they round
# once. A product of sums is computed as written.
_STAGES = {"add": 1, "sub": 1, "mul": 2, "square": 2, "integer_pow": 2}
_OPAQUE = 3
_MOST_FUSED, _DEEPEST = 48, 24


def write(selection: Selection, out: Builder, around: Values) -> list[Atom]:
    order, axis = selection.order, selection.order.axis
    operands, picked = selection.split(selection.operands)
    batch = (*order.shape[:axis], *order.shape[axis + 1 :])
    keys, inputs = _read_keys(order, out, order.compared, axis, around.producers)
    is_short = short_rows.suits(keys)
    if not is_short and long_rows.reads_far_apart(keys):
        moved = [out.apply(lambda x: jnp.moveaxis(x, axis, -1), x) for x in order.compared]
        keys, inputs = _read_keys(order, out, moved, len(batch), {})

    per_row = any(picks.varies_along for picks in selection.picks)
    wanted = keys_ir.Wanted(selection.count, *selection.bounds, per_row, not picked)

    def listed_ranks(*picked: Any) -> Any:
        ranks = jnp.moveaxis(selection.ranks(picked), axis, 0)
        return jnp.broadcast_to(ranks, (wanted.count, *batch)) if per_row else ranks

    by_rows = few_ranks if few_ranks.suits(keys, wanted) else long_rows
    routine = (short_rows if is_short else by_rows).routine(keys, wanted)
    slots_at = axis if is_short else len(batch)
    shape = (*batch[:slots_at], wanted.count, *batch[slots_at:])
    model = out.apply(lambda x: lax.full_like(x, 0, np.int32, shape), operands[0])
    found = Var(aval_of(model))
    inputs.append(out.apply(listed_ranks, *picked))
    call = cpu_launch(routine).call(inputs, [found], {}, order.eqn)
    # Each entry is compared with a threshold, and the few that are kept are put in order.
    kept = comparisons(size_of(found), wanted.count)
    out.eqns.append(with_mark(call, Mark("cliffless_select", math.prod(order.shape) + kept)))
    return out.apply_many(
        lambda at, *xs: selection.results_at(jnp.moveaxis(at, slots_at, axis), xs), found, *operands
    )


def _read_keys(
    order: Order, out: Builder, compared: Sequence[Atom], axis: int, outer: Mapping[Var, Eqn]
) -> tuple[keys_ir.Keys, list[Atom]]:
    """Whatever the kernel does not take over is left in `out` for XLA."""
    first = len(out.eqns)
    words = out.apply_many(lambda *xs: as_words(order.keys(xs, "cpu")), *compared)
    fused = _fused(words, producers(out.eqns[first:]), outer)
    return keys_ir.keys_of(Region(fused, [Result(word, ()) for word in variables(words)]), axis)


def _fused(
    words: Sequence[Atom], own: Mapping[Var, Eqn], outer: Mapping[Var, Eqn]
) -> dict[Var, Eqn]:
    """The equations that the kernel computes itself. It must get the very bits that XLA would."""
    defined = {**outer, **own}
    fused: dict[Var, Eqn] = {}
    stages: dict[Var, int] = {}

    def stage(atom: Atom, depth: int = 0) -> int:
        """The latest kind of float arithmetic that XLA may fuse into the atom's users."""
        eqn = defined.get(atom) if isinstance(atom, Var) else None
        if eqn is None or eqn.primitive.name not in ELEMENTWISE | VIEWS or size_of(atom) == 1:
            return 0
        assert isinstance(atom, Var)
        if atom not in stages:
            before = _OPAQUE if depth > _DEEPEST else max(stage(x, depth + 1) for x in eqn.invars)
            stages[atom] = max(before, _own_stage(eqn))
        return stages[atom]

    def is_fusable(eqn: Eqn, var: Var) -> bool:
        atoms, name = (*eqn.invars, var), eqn.primitive.name
        if not all(is_array(x) and aval_of(x).dtype in ir.DTYPES for x in atoms):
            return False
        if name in VIEWS:
            return axis_map(eqn, var) is not None
        if name not in _EXACT and name not in _STAGES:
            return False
        if eqn.params.get("out_dtype") or eqn.params.get("y", 2) != 2:
            return False
        dtypes = {aval_of(x).dtype for x in atoms}
        before = max(map(stage, eqn.invars), default=0)
        if name == "bitcast_convert_type":
            return shape_of(var) == shape_of(eqn.invars[0])
        if name in ("min", "max") and not dtypes.isdisjoint(ir.FLOATS):
            return False  # which NaN comes out decides its place in a `top_k`
        if ir.BFLOAT16 in dtypes and name not in IDENTITIES:
            # XLA skips the rounding between bfloat16 operations, and rewrites NaNs, as it sees fit.
            is_rounded = aval_of(var).dtype == ir.BFLOAT16 and name != "select_n"
            return name in _EXACT and not (before or is_rounded or ir.FLOAT64 in dtypes)
        return not _own_stage(eqn) or before < _own_stage(eqn)

    pending = variables(words)
    while pending and len(fused) < _MOST_FUSED + len(own):
        var = pending.pop(0)
        eqn = defined.get(var)
        if eqn is not None and var not in fused and is_fusable(eqn, var):
            # Work on a broadcast operand would be repeated for every item.
            is_spread = size_of(var) < size_of(words[0]) and eqn.primitive.name in _STAGES
            if not is_spread:
                fused[var] = eqn
                pending += variables(eqn.invars)
    return fused


def _own_stage(eqn: Eqn) -> int:
    name, dtype = eqn.primitive.name, aval_of(eqn.outvars[0]).dtype
    if name in _EXACT or not jnp.issubdtype(dtype, jnp.floating):
        return 0
    return _STAGES.get(name, _OPAQUE)
