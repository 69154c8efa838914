"""Which axes of a value may be split across devices.

XLA chooses the shardings of intermediates after we have run, so this is an estimate. It follows
the arguments' shardings forward, and takes every axis to be split where it has no rule.
"""

from collections.abc import Sequence
from typing import Any

from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Literal, Var, aval_of
from cliffless.ir.atoms import shape_of
from cliffless.ir.primitives import ELEMENTWISE, called_jaxpr

WOULD_GATHER = "the steps index an axis that may be sharded, which would gather it"

SplitAxes = frozenset[int]
_WHOLE: SplitAxes = frozenset()


def argument_split_axes(jaxpr: Jaxpr, shardings: Sequence[Any] | None) -> tuple[SplitAxes, ...]:
    if shardings is None:
        return tuple(map(unknown_split, jaxpr.invars))
    return tuple(map(_split_by, shardings, jaxpr.invars))


def unknown_split(atom: Atom) -> SplitAxes:
    """The cautious answer, which explicit mesh axes make exact because they are in the type."""
    sharding = getattr(atom.aval, "sharding", None)
    if sharding is not None and not sharding.mesh.empty and not sharding.mesh.auto_axes:
        return _split_by(sharding, atom)
    return frozenset(range(len(shape_of(atom))))


def _split_by(sharding: Any, atom: Atom) -> SplitAxes:
    shape = shape_of(atom)
    if sharding is None or not shape:
        return _WHOLE
    if hasattr(sharding, "spec"):
        return frozenset(axis for axis, names in enumerate(sharding.spec.partitions) if names)
    shard = sharding.shard_shape(shape)
    return frozenset(axis for axis, size in enumerate(shape) if shard[axis] != size)


class Splits:
    """The split axes of every variable in a jaxpr."""

    def __init__(self, jaxpr: Jaxpr, inputs: Sequence[SplitAxes]) -> None:
        self._axes: dict[Var, SplitAxes] = dict(zip(jaxpr.invars, inputs, strict=True))
        for eqn in jaxpr.eqns:
            self._axes.update(zip(eqn.outvars, self._outputs(eqn), strict=True))

    def __getitem__(self, atom: Atom) -> SplitAxes:
        return _WHOLE if isinstance(atom, Literal) else self._axes.get(atom, _WHOLE)

    def indexes_a_split_axis(self, eqn: Eqn) -> bool:
        """Whether XLA would gather this equation's operand, once the index is not a constant."""
        if (called := called_jaxpr(eqn)) is not None:
            inner = Splits(called, [self[atom] for atom in eqn.invars])
            return any(map(inner.indexes_a_split_axis, called.eqns))
        return bool(eqn.invars) and not self[eqn.invars[0]].isdisjoint(_indexed_axes(eqn))

    def _outputs(self, eqn: Eqn) -> list[SplitAxes]:
        name, inputs = eqn.primitive.name, [self[atom] for atom in eqn.invars]
        if name == "sharding_constraint":
            return [_split_by(eqn.params["sharding"], eqn.outvars[0])]
        if (called := called_jaxpr(eqn)) is not None:
            inner = Splits(called, inputs)
            return [inner[atom] for atom in called.outvars]
        if not any(inputs) and name not in _PLACES_DATA:
            return [_WHOLE] * len(eqn.outvars)
        if name in ELEMENTWISE or name in _KEEPS_AXES:
            return [_WHOLE.union(*inputs)] * len(eqn.outvars)
        if name in _AXIS_MAPS:
            origins = _AXIS_MAPS[name](eqn, **eqn.params)
            split = (
                i for i, origin in enumerate(origins) if origin and origin[1] in inputs[origin[0]]
            )
            return [frozenset(split)] * len(eqn.outvars)
        return [unknown_split(var) for var in eqn.outvars]


def _indexed_axes(eqn: Eqn) -> Sequence[int]:
    name = eqn.primitive.name
    if name == "gather":
        return eqn.params["dimension_numbers"].start_index_map
    if name.startswith("scatter"):
        return eqn.params["dimension_numbers"].scatter_dims_to_operand_dims
    if name in ("dynamic_slice", "dynamic_update_slice"):
        window = shape_of(eqn.outvars[0] if name == "dynamic_slice" else eqn.invars[1])
        return [axis for axis, size in enumerate(shape_of(eqn.invars[0])) if size != window[axis]]
    return ()


_PLACES_DATA = {"jit", "reshard", "device_put", "shard_map", "scan", "while", "cond"}
_KEEPS_AXES = {"slice", "dynamic_slice", "concatenate", "split", "rev", "pad", "cumsum"}

# Per output axis, the operand and axis that it comes from.
Origins = list[tuple[int, int] | None]


def _remaining(eqn: Eqn, operand: int, removed: Sequence[int]) -> Origins:
    rank = aval_of(eqn.invars[operand]).ndim
    return [(operand, axis) for axis in range(rank) if axis not in removed]


def _broadcast(eqn: Eqn, broadcast_dimensions: Sequence[int], **_: Any) -> Origins:
    origin = {target: (0, axis) for axis, target in enumerate(broadcast_dimensions)}
    return [origin.get(axis) for axis in range(aval_of(eqn.outvars[0]).ndim)]


def _reduction(eqn: Eqn, axes: Sequence[int], **_: Any) -> Origins:
    return _remaining(eqn, 0, axes)


def _product(eqn: Eqn, dimension_numbers: Any, **_: Any) -> Origins:
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    return [
        *((0, axis) for axis in left_batch),
        *_remaining(eqn, 0, (*left_summed, *left_batch)),
        *_remaining(eqn, 1, (*right_summed, *right_batch)),
    ]


_AXIS_MAPS: dict[str, Any] = {
    "broadcast_in_dim": _broadcast,
    "dot_general": _product,
    "transpose": lambda eqn, permutation, **_: [(0, axis) for axis in permutation],
    "squeeze": lambda eqn, dimensions, **_: _remaining(eqn, 0, dimensions),
    "unstack": lambda eqn, axis, **_: _remaining(eqn, 0, (axis,)),
    "reduce_sum": _reduction,
    "reduce_max": _reduction,
    "reduce_min": _reduction,
}
