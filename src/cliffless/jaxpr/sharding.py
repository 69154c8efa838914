"""Which axes of a value may be split across devices.

XLA chooses the shardings of intermediates after we have run, so this is an estimate. It follows
the arguments' shardings forward, and takes every axis to be split where it has no rule.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from jax.sharding import NamedSharding, PartitionSpec

from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Literal, Var, aval_of
from cliffless.jaxpr.atoms import shape_of
from cliffless.jaxpr.axes import Link, reshape_groups
from cliffless.jaxpr.ops import op_of
from cliffless.jaxpr.primitives import called_jaxpr

WOULD_GATHER = (
    "the steps index an axis that may be sharded, which would gather it; "
    "shard the batch axis instead"
)


@dataclass(frozen=True)
class Split:
    """An axis is split over these axes of this mesh. Without a mesh, how is not known."""

    mesh: Any = None
    names: tuple[Any, ...] = ()

    @property
    def shards(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self.names)


# Per axis. None where every device holds the whole of it.
Placement: TypeAlias = tuple[Split | None, ...]
_SOMEHOW = Split()


def argument_placements(jaxpr: Jaxpr, shardings: Sequence[Any] | None) -> tuple[Placement, ...]:
    if shardings is None:
        return tuple(map(unknown_split, jaxpr.invars))
    return tuple(map(_split_by, shardings, jaxpr.invars))


def unknown_split(atom: Atom) -> Placement:
    """The cautious answer, which explicit mesh axes make exact because they are in the type."""
    if has_explicit_axes(atom):
        return _split_by(aval_of(atom).sharding, atom)
    return (_SOMEHOW,) * len(shape_of(atom))


def has_explicit_axes(atom: Atom) -> bool:
    sharding = getattr(atom.aval, "sharding", None)
    return sharding is not None and not sharding.mesh.empty and not sharding.mesh.auto_axes


def _whole(atom: Atom) -> Placement:
    return (None,) * len(shape_of(atom))


def _split_by(sharding: Any, atom: Atom) -> Placement:
    shape = shape_of(atom)
    if sharding is None or not shape:
        return _whole(atom)
    if not hasattr(sharding, "spec"):
        shard = sharding.shard_shape(shape)
        return tuple(None if a == b else _SOMEHOW for a, b in zip(shard, shape, strict=True))

    def split(names: Any) -> Split | None:
        if names is PartitionSpec.UNCONSTRAINED:
            return _SOMEHOW
        names = names if isinstance(names, tuple) else () if names is None else (names,)
        return Split(sharding.mesh.abstract_mesh, names) if names else None

    return (*map(split, sharding.spec.partitions), *_whole(atom))[: len(shape)]


def _merged(placements: Sequence[Placement], rank: int) -> Placement:
    """Of arrays that are combined entry by entry."""
    alike = [placement for placement in placements if len(placement) == rank]
    choices = ({placement[axis] for placement in alike} - {None} for axis in range(rank))
    return tuple(_SOMEHOW if len(splits) > 1 else next(iter(splits), None) for splits in choices)


class Splits:
    """The placement of every variable in a jaxpr."""

    def __init__(
        self, jaxpr: Jaxpr, inputs: Sequence[Placement], known: Mapping[Var, Placement] = {}
    ) -> None:
        """`known` has the results that a rewrite has placed itself."""
        self._placements: dict[Var, Placement] = dict(zip(jaxpr.invars, inputs, strict=True))
        for eqn in jaxpr.eqns:
            for var, placement in zip(eqn.outvars, self._outputs(eqn), strict=True):
                self._placements[var] = known.get(var, placement)

    def __getitem__(self, atom: Atom) -> frozenset[int]:
        """The axes that may be split."""
        return frozenset(axis for axis, split in enumerate(self.placement(atom)) if split)

    def placement(self, atom: Atom) -> Placement:
        if isinstance(atom, Literal) or atom not in self._placements:
            return _whole(atom)
        return self._placements[atom]

    def common_sharding(self, atoms: Sequence[Atom], mesh: Any) -> NamedSharding | None:
        """Of arrays of one shape, if it is known and even. `mesh` serves if nothing is split."""
        shape = shape_of(atoms[0])
        known = (unknown_split(a) if has_explicit_axes(a) else self.placement(a) for a in atoms)
        placement = _merged(list(known), len(shape))
        splits = {axis: split for axis, split in enumerate(placement) if split}
        meshes = {split.mesh for split in splits.values()} or {mesh and mesh.abstract_mesh}
        names = [name for split in splits.values() for name in split.names]
        if len(meshes) > 1 or None in meshes or len(set(names)) < len(names):
            return None
        if any(shape[axis] % split.shards for axis, split in splits.items()):
            return None
        return NamedSharding(meshes.pop(), PartitionSpec(*(s and s.names for s in placement)))

    def indexes_a_split_axis(self, eqn: Eqn) -> bool:
        """Whether XLA would gather this equation's operand, once the index is not a constant."""
        if (called := called_jaxpr(eqn)) is not None:
            inner = Splits(called, list(map(self.placement, eqn.invars)))
            return any(map(inner.indexes_a_split_axis, called.eqns))
        return bool(eqn.invars) and not self[eqn.invars[0]].isdisjoint(_indexed_axes(eqn))

    def _outputs(self, eqn: Eqn) -> list[Placement]:
        name, inputs = eqn.primitive.name, list(map(self.placement, eqn.invars))
        if name == "sharding_constraint":
            return [_split_by(eqn.params["sharding"], eqn.outvars[0])]
        if (called := called_jaxpr(eqn)) is not None:
            return list(map(Splits(called, inputs).placement, called.outvars))
        if not any(map(any, inputs)) and name not in _PLACES_DATA:
            return list(map(_whole, eqn.outvars))
        if name == "reshape":
            return [_reshaped(eqn, inputs[0]) or unknown_split(eqn.outvars[0])]
        is_looked_up_in_shards = name == "gather" and (any(inputs[0]) or inputs[1][-1])
        if (links := op_of(eqn).axes) is not None and not is_looked_up_in_shards:
            return [_followed(links(eqn, var), inputs, len(shape_of(var))) for var in eqn.outvars]
        return [unknown_split(var) for var in eqn.outvars]


def _followed(links: Iterable[Link], inputs: Sequence[Placement], rank: int) -> Placement:
    placements = []
    for operand, kept, shifted, _ in links:
        by_axis = {target: inputs[operand][axis] for axis, target in {**kept, **shifted}.items()}
        placements.append(tuple(map(by_axis.get, range(rank))))
    return _merged(placements, rank)


def _reshaped(eqn: Eqn, operand: Placement) -> Placement | None:
    """Only the first of the axes that are merged, or made by splitting, can keep its shards."""
    groups, shape = reshape_groups(eqn), shape_of(eqn.outvars[0])
    if groups is None:
        return None
    result: list[Split | None] = [None] * len(shape)
    for before, after in groups:
        split = result[after[0]] = operand[before[0]]
        is_even = split is None or (split.mesh and shape[after[0]] % split.shards == 0)
        if not is_even or any(operand[axis] for axis in before[1:]):
            return None
    return tuple(result)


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
