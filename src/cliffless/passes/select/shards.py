"""Selection in a program that is split across devices, where the operands' sharding is known.

A shard's own share is written as a sort of which little is used. The pass meets it again inside
the `shard_map`, and gives it the best form there.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from cliffless.compat.jaxprs import Atom
from cliffless.jaxpr.arrays import take_along
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.values import Values
from cliffless.passes.select import bisection, needs
from cliffless.passes.select.orders import INTERNAL
from cliffless.passes.select.selection import Selection

# (the compared operands, the results' sources, the picks' positions) -> results
_Local = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], Sequence[Any]]


class Shards:
    def __init__(self, selection: Selection, sharding: NamedSharding, platform: str) -> None:
        self._selection, self._axis, self._platform = selection, selection.order.axis, platform
        self._mesh, self._spec = sharding.mesh, sharding.spec
        names = self._spec[self._axis]
        self._names = names if isinstance(names, tuple) else (names,) if names else ()
        self.count = math.prod(self._mesh.shape[name] for name in self._names)
        self.length = selection.order.length // self.count

    def write_whole_rows(self, out: Builder, _: Values) -> list[Atom]:
        """Every row is on one device, so nothing is exchanged."""
        selection, axis = self._selection, self._axis

        def local(compared: Sequence[Any], sources: Sequence[Any], picked: Sequence[Any]) -> Any:
            keys = selection.order.keys(compared, self._platform)
            ordered = lax.sort((*keys, *sources), axis, num_keys=len(keys))[len(keys) :]
            # Clamping changes nothing, but tells the pass the bounds again.
            pairs = zip(picked, selection.picks, strict=True)
            picked = [jnp.clip(at, picks.low, picks.high) for at, picks in pairs]

            def wanted(x: Any) -> Any:
                fixed = [needs.take_positions(x, selection.fixed, axis)] * bool(
                    len(selection.fixed)
                )
                return jnp.concatenate([*fixed, *(take_along(x, at, axis) for at in picked)], axis)

            return list(map(wanted, ordered))

        return self._write(out, local)

    def write_merge(self, out: Builder, around: Values) -> list[Atom]:
        """Each shard offers its own first and last few. In shard order, ties stay in order."""
        selection, axis = self._selection, self._axis
        head, tail = selection.ends
        ends = needs.union([range(head), range(self.length - tail, self.length)])
        # A descending argsort reverses its operand, which would send every shard to another device.
        forwards = [_before_reversal(x, axis, around) for x in selection.order.eqn.invars]
        is_reversed = selection.order.name == "sort" and forwards[0] is not None

        def local(compared: Sequence[Any], sources: Sequence[Any], picked: Sequence[Any]) -> Any:
            keys = selection.order.keys(compared, self._platform)
            operands = [jnp.flip(x, axis) if is_reversed else x for x in (*keys, *sources)]
            ordered = lax.sort(operands, axis, num_keys=len(keys))
            offered = [needs.take_positions(x, ends, axis) for x in ordered]
            by_shard = lax.all_gather(offered, self._names, axis=axis)
            by_shard = [jnp.flip(x, axis) if is_reversed else x for x in by_shard]
            candidates = [lax.collapse(x, axis, axis + 2) for x in by_shard]
            merged = lax.sort(candidates, axis, num_keys=len(keys))[len(keys) :]
            return [selection.take_from_ends(x, picked) for x in merged]

        if not is_reversed:
            return self._write(out, local)
        pairs = zip(forwards, selection.order.eqn.invars, strict=True)
        return self._write(
            out, local, [x or out.apply(partial(jnp.flip, axis=axis), y) for x, y in pairs]
        )

    def write_bisection(self, out: Builder, _: Values) -> list[Atom]:
        selection, axis, platform = self._selection, self._axis, self._platform

        def local(compared: Sequence[Any], sources: Sequence[Any], picked: Sequence[Any]) -> Any:
            first = lax.axis_index(self._names) * self.length
            found = bisection.positions_of(
                jnp.moveaxis(selection.ranks(picked), axis, -1),
                [jnp.moveaxis(x, axis, -1) for x in selection.order.keys(compared, platform)],
                selection.order.length,
                platform,
                first=first,
                total=lambda counts: lax.psum(counts, self._names),
            )
            owners, places = jnp.divmod(jnp.moveaxis(found, -1, axis), np.int32(self.length))
            offered = [take_along(x, places, axis) for x in sources]
            gathered = lax.all_gather(offered, self._names)
            return [take_along(x, owners[None], 0)[0] for x in gathered]

        return self._write(out, local)

    def _write(self, out: Builder, local: _Local, sorted_: Sequence[Atom] = ()) -> list[Atom]:
        """`sorted_` stands in for the sort's own operands."""
        selection, spec = self._selection, self._spec

        def spec_along(axes: Sequence[int]) -> PartitionSpec:
            return PartitionSpec(*(names if a in axes else None for a, names in enumerate(spec)))

        batch = [a for a in range(len(spec)) if a != self._axis]
        of_picks = [spec_along(picks.varies_along) for picks in selection.picks]
        mapped = jax.shard_map(
            jax.named_scope(INTERNAL)(local),
            mesh=self._mesh,
            in_specs=(spec, spec, of_picks),
            out_specs=spec_along(batch),
            check_vma=False,
        )

        def run(*arguments: Any) -> Any:
            operands, picked = selection.split(arguments)
            if self._mesh.explicit_axes:
                picked = list(map(jax.reshard, picked, of_picks))
            compared = list(operands[: len(selection.order.compared)])
            return mapped(compared, selection.sources(operands), list(picked))

        return out.apply_many(run, *sorted_, *selection.operands[len(sorted_) :])


def _before_reversal(atom: Atom, axis: int, around: Values) -> Atom | None:
    eqn = around.producer(atom)
    if eqn is None or eqn.primitive.name != "rev" or tuple(eqn.params["dimensions"]) != (axis,):
        return None
    return eqn.invars[0]
