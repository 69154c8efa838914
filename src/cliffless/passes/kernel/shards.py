"""A loop in a sharded program, as the same loop on each device's own lanes.

    scan(f, h, xs)   ->   shard_map(lambda h, xs: scan(f, h, xs))(h, xs)

XLA would gather the operands of a kernel, but inside `shard_map` the loop can become one.

Preconditions:
1. The sharding of every operand is known, on one mesh whose axes are all automatic or all explicit.
2. Some axis is split, and every split axis is one of independent lanes (`lanes`).
3. Operands agree on how each is split, and the shards are equal.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import PartitionSpec

from cliffless.codegen.ir import Axis
from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.opening import opened
from cliffless.codegen.region import Neighbourhood
from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Var, aval_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.sharding import Placement, Split, Splits, has_explicit_axes, unknown_split
from cliffless.passes.kernel.local import LocalProgram

_USE_SHARD_MAP = "inside `jax.shard_map` the loop can be a kernel on each shard"
_NOT_KNOWN = (
    "the program is sharded, and it is not known how the loop's operands are; "
    "`with_sharding_constraint` on each would say"
)


@dataclass(frozen=True)
class PerShard:
    """`eqns` define the loop's results, and `mapped` is the `shard_map` among them."""

    eqns: list[Eqn]
    mapped: Eqn
    placements: dict[Var, Placement]
    shards: int
    expanded: Sequence[Eqn]


def per_shard(loop: Eqn, around: Neighbourhood, splits: Splits, context: Context) -> PerShard:
    """The loop inside a `shard_map` over its sharded lanes, or raises `Declined`."""

    def placement_of(atom: Atom) -> Placement:
        return unknown_split(atom) if has_explicit_axes(atom) else splits.placement(atom)

    mesh = _mesh_of(loop, [split for x in loop.invars for split in placement_of(x) if split])
    try:
        body, expanded = opened(around.alone(loop), context)
    except jaxprs.ShardingTypeError as error:
        raise Declined("sharding", f"kernels lack a sharded type; {_USE_SHARD_MAP}") from error
    lanes, inputs = Lanes(body, sharded=True), body.outer()
    by_lane = _split_lanes(lanes, {var: placement_of(var) for var in inputs}, mesh)
    names = {name for split in by_lane.values() for name in split.names}
    if (
        context.in_loop
        and mesh.auto_axes
        and any(n > 1 and a not in names for a, n in mesh.shape.items())
    ):
        raise Declined(
            "sharding", _NOT_KNOWN
        )  # XLA may have split the outer loop's carries over the others

    def placed(atom: Atom) -> Placement:
        return tuple(by_lane.get(lane) if lane else None for lane in lanes.of(atom))

    placements = dict(zip(loop.outvars, map(placed, body.results), strict=True))
    if mesh.explicit_axes and any(unknown_split(var) != each for var, each in placements.items()):
        raise Declined("sharding", "a result is sharded otherwise than its lanes are")

    def specs(atoms: Sequence[Atom]) -> tuple[PartitionSpec, ...]:
        return tuple(PartitionSpec(*(s and s.names for s in placed(atom))) for atom in atoms)

    def local(*values: Any) -> tuple[Any, ...]:
        return tuple(LocalProgram(lanes, by_lane).run(body, dict(zip(inputs, values, strict=True))))

    on_each = jax.shard_map(
        local,
        mesh=mesh,
        in_specs=specs(inputs),
        out_specs=specs(body.results),
        check_vma=False,
    )

    def whole(*values: Any) -> Any:
        if mesh.explicit_axes:  # this only slices an operand that every device holds
            shardings = (jax.NamedSharding(mesh, spec) for spec in specs(inputs))
            values = tuple(map(jax.reshard, values, shardings))
        return on_each(*values)

    out = Builder(loop)
    for var, result in zip(loop.outvars, out.apply_many(whole, *inputs), strict=True):
        out.define(var, result)
    (mapped,) = (eqn for eqn in out.eqns if eqn.primitive.name == "shard_map")
    shards = Split(mesh, tuple(names)).shards
    return PerShard(out.eqns, mapped, placements, shards, expanded)


def _mesh_of(loop: Eqn, splits: Sequence[Split]) -> Any:
    meshes = {split.mesh for split in splits}
    if len(meshes) != 1 or None in meshes:
        raise Declined("sharding", _NOT_KNOWN)
    (mesh,) = meshes
    is_partly_manual = any(aval_of(var).sharding.mesh.manual_axes for var in loop.outvars)
    if is_partly_manual or (mesh.auto_axes and mesh.explicit_axes):
        raise Declined("sharding", f"the mesh mixes kinds of axes; {_USE_SHARD_MAP}")
    return mesh


def _split_lanes(lanes: Lanes, inputs: Mapping[Var, Placement], mesh: Any) -> dict[Axis, Split]:
    by_lane: dict[Axis, Split] = {}
    for var, placement in inputs.items():
        for lane, split in zip(lanes.of(var), placement, strict=True):
            if split is None or (split.mesh == mesh and split.shards == 1):
                continue
            if split.mesh != mesh:
                raise Declined("sharding", _NOT_KNOWN)
            if lane is None:
                raise Declined(
                    "sharding", f"the steps combine values along a sharded axis; {_USE_SHARD_MAP}"
                )
            if by_lane.setdefault(lane, split) != split or lane.extent % split.shards:
                raise Declined("sharding", "the operands are sharded unevenly, or not alike")
    names = [name for split in by_lane.values() for name in split.names]
    if not names:
        raise Declined("sharding", _NOT_KNOWN)
    if len(set(names)) < len(names):
        raise Declined("sharding", "the operands are sharded unevenly, or not alike")
    return by_lane
