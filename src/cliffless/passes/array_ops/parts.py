"""Equations as the parts of a kernel without a loop, in forms that have many lanes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from cliffless.codegen.lower.lanes import FEWEST_OF_A_MAP
from cliffless.compat.jaxprs import Atom, Eqn, Var, aval_of
from cliffless.decompositions import windows
from cliffless.decompositions.windows import stride, strided
from cliffless.jaxpr.arrays import neutral, take_along
from cliffless.jaxpr.atoms import shape_of, size_of
from cliffless.jaxpr.indexing import Indexing, indexing_of
from cliffless.jaxpr.ops import Kind, op_of
from cliffless.jaxpr.primitives import only_reshapes
from cliffless.jaxpr.values import Values
from cliffless.passes.array_ops import frames

_ENOUGH_LANES, _BLOCK = 64, 2**14
_PRIVATE_TABLES, _UPDATES_PER_SLOT = 16, 8

Function = Callable[..., Sequence[Any]]


@dataclass(frozen=True, eq=False)
class Part:
    """An equation, and how a kernel computes it.

    Attributes:
        inside: What the kernel does with `invars`, if that is not the equation itself.
        after: What XLA then does with those results and the `late` operands. Nothing that uses its
            own results can be in that kernel.
        is_a_view: Any element is had by itself, though the primitive does not say so.
    """

    eqn: Eqn
    invars: Sequence[Atom]
    inside: Function | None = None
    after: Function | None = None
    late: Sequence[Atom] = ()
    is_a_view: bool = False

    @property
    def outvars(self) -> Sequence[Var]:
        return self.eqn.outvars

    @property
    def effects(self) -> Any:
        return self.eqn.effects


def part_of(eqn: Eqn, values: Values) -> Part:
    rule = _RULES.get(eqn.primitive.name) or _RULES.get(op_of(eqn).kind)
    is_empty = not all(map(size_of, (*eqn.invars, *eqn.outvars)))
    return (rule(eqn, values) if rule and not is_empty else None) or Part(eqn, eqn.invars)


def _in_blocks(x: Any, axis: int, fill: Any, block: int) -> Any:
    """The axis is moved last and cut in two: blocks, and their entries. `fill` ends the last."""
    others = [a for a in range(x.ndim) if a != axis]
    sources = [stride({others.index(a): 1}) for a in others]
    sources.insert(axis, stride({x.ndim - 1: block, x.ndim: 1}))
    shape = (*(x.shape[a] for a in others), math.ceil(x.shape[axis] / block), block)
    return strided(x, shape, sources, fill)


def _reduction(eqn: Eqn, _: Values) -> Part | None:
    """With few results, the kernel leaves one axis to XLA: the longest, or that of its blocks."""
    (operand,), axes, op = eqn.invars, tuple(map(int, eqn.params["axes"])), str(op_of(eqn).combine)
    shape, dtype, results = shape_of(operand), aval_of(operand).dtype, size_of(eqn.outvars[0])
    long = [axis for axis in axes if shape[axis] > 1]
    if results >= _ENOUGH_LANES or not long or dtype == jnp.bfloat16:
        return None

    def reduced(x: Any, *axes: int) -> list[Any]:
        return [eqn.primitive.bind(x, **{**eqn.params, "axes": axes})]

    if len(long) > 1:
        kept = max(long, key=shape.__getitem__)
        first = [axis for axis in axes if axis != kept]
        last = kept - sum(axis < kept for axis in first)
        return Part(eqn, eqn.invars, lambda x: reduced(x, *first), lambda x: reduced(x, last))
    if len(axes) > 1 or results >= FEWEST_OF_A_MAP or not 2 * _BLOCK <= shape[axes[0]] < 2**30:
        return None
    return Part(
        eqn,
        eqn.invars,
        lambda x: reduced(_in_blocks(x, axes[0], neutral(op, dtype), _BLOCK), x.ndim),
        lambda totals: reduced(totals, totals.ndim - 1),
    )


def _search(eqn: Eqn, values: Values) -> Part | None:
    """Few long rows are searched in blocks, and XLA picks among those."""
    (operand,), (axis,), dtype = eqn.invars, eqn.params["axes"], eqn.params["index_dtype"]
    length, rows = shape_of(operand)[axis], size_of(eqn.outvars[0])
    if rows >= FEWEST_OF_A_MAP or not _BLOCK * 2 <= length < min(np.iinfo(dtype).max, 2**30):
        return None
    maker, block = values.producer(operand), _BLOCK
    is_flattened = maker is not None and only_reshapes(maker) and len(shape_of(operand)) == 1
    source = maker.invars[0] if maker and is_flattened else operand
    if has_rows := source is not operand and _ENOUGH_LANES <= shape_of(source)[-1] <= length // 8:
        block = shape_of(source)[-1]
    search = partial(eqn.primitive.bind, index_dtype=dtype)
    worst = neutral("max" if eqn.primitive.name == "argmax" else "min", aval_of(operand).dtype)

    def in_blocks(x: Any) -> list[Any]:
        x = x if has_rows else _in_blocks(x, axis, worst, block)
        places = search(x, axes=(x.ndim - 1,))
        return [places, take_along(x, places[..., None], -1)[..., 0]]

    def among_blocks(*found: Any) -> list[Any]:
        places, best = (each.reshape(*shape_of(eqn.outvars[0]), -1) for each in found)
        winner = search(best, axes=(best.ndim - 1,))
        return [winner * dtype.type(block) + take_along(places, winner[..., None], -1)[..., 0]]

    return Part(eqn, [source if has_rows else operand], in_blocks, among_blocks)


def _convolution(eqn: Eqn, _: Values) -> Part | None:
    """Joining the axes of groups and features would take their lanes away."""
    groups = eqn.params["feature_group_count"] * eqn.params["batch_group_count"]
    if groups in (1, shape_of(eqn.outvars[0])[eqn.params["dimension_numbers"].out_spec[1]]):
        return None
    return Part(
        eqn,
        eqn.invars,
        lambda *operands: [windows.grouped_convolution(*operands, **eqn.params)],
        lambda grouped: [windows.features_joined(grouped, **eqn.params)],
    )


def _gather(eqn: Eqn, values: Values) -> Part | None:
    cut = frames.as_a_view(eqn, values)
    return cut and Part(eqn, eqn.invars[:1], cut, is_a_view=True)


def _pad(eqn: Eqn, _: Values) -> Part | None:
    (result,), widths = eqn.outvars, enumerate(eqn.params["padding_config"])
    if not windows.has_plain_arrays(eqn):
        return None
    sources = [stride({axis: 1}, -low, gap + 1) for axis, (low, _, gap) in widths]
    return Part(
        eqn,
        eqn.invars,
        lambda x, fill: [strided(x, shape_of(result), sources, fill)],
        is_a_view=True,
    )


def _scatter(eqn: Eqn, values: Values) -> Part | None:
    access, op = indexing_of(eqn), str(op_of(eqn).combine)
    if op == "add" and (summed := frames.as_overlap_add(eqn, values)) is not None:
        return Part(eqn, eqn.invars[2:], *summed, late=eqn.invars[:1])
    if not _is_a_histogram(access, eqn.invars[2]):
        return None
    (slots,), (count,) = shape_of(access.operand), shape_of(eqn.invars[2])
    dtype, block = aval_of(access.operand).dtype, math.ceil(count / _PRIVATE_TABLES)
    numbers = lax.ScatterDimensionNumbers((), (1,), (1,), (0,), (0,))

    def by_blocks(indices: Any, updates: Any) -> list[Any]:
        places, new = _in_blocks(indices[:, 0], 0, -1, block), _in_blocks(updates, 0, 0, block)
        tables = jnp.full((len(new), slots), neutral(op, dtype), dtype)
        return [getattr(lax, f"scatter_{op}")(tables, places[..., None], new, numbers, mode="drop")]

    def merged(tables: Any, old: Any) -> list[Any]:
        return [
            getattr(lax, op)(
                old, getattr(lax, "reduce_sum" if op == "add" else f"reduce_{op}")(tables, [0])
            )
        ]

    return Part(eqn, eqn.invars[1:], by_blocks, merged, late=eqn.invars[:1])


def _is_a_histogram(access: Indexing, updates: Atom) -> bool:
    """Whether so many single entries go into one short table that threads can have their own."""
    dtype, count = aval_of(updates).dtype, size_of(updates)
    if not (access.is_by_rows and access.drops) or access.batching or count >= 2**30:
        return False
    is_exact = dtype.kind in "iu" or dtype in (np.float32, np.float64)
    is_short = size_of(access.operand) * _PRIVATE_TABLES * _UPDATES_PER_SLOT <= count
    return is_exact and is_short and aval_of(access.indices).dtype.kind == "i"


_RULES: dict[object, Callable[[Eqn, Values], Part | None]] = {
    Kind.REDUCTION: _reduction,
    Kind.SEARCH: _search,
    "conv_general_dilated": _convolution,
    "gather": _gather,
    "pad": _pad,
    **{f"scatter-{op}": _scatter for op in ("add", "min", "max")},
}
