"""A selection in plain JAX, for any platform.

Where XLA may split the axis across devices, it is first cut into `pieces` that each lie on one
device. They count as rows, which XLA partitions without moving them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from cliffless.compat.jaxprs import Atom
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.values import Values
from cliffless.passes.select import bisection
from cliffless.passes.select.prefilter import Prefilter
from cliffless.passes.select.selection import Selection


@dataclass(frozen=True)
class Portable:
    selection: Selection
    platform: str
    pieces: int = 1

    @property
    def prefilters(self) -> list[Prefilter]:
        sides = zip(self.selection.ends, (False, True), strict=True)
        return [Prefilter(count, last, self.platform) for count, last in sides if count]

    @property
    def share_sorted(self) -> float:
        """The part of the entries that the prefilters leave to a sort."""
        order = self.selection.order
        length, rows = order.length // self.pieces, order.rows * self.pieces
        return sum(each.items_sorted(length, rows) for each in self.prefilters) / length

    def write_prefilter(self, out: Builder, _: Values) -> list[Atom]:
        selection = self.selection

        def select(*arguments: Any) -> Any:
            operands, picked = selection.split(arguments)
            keys = self._keys(operands)
            found = [self._positions(prefilter, keys) for prefilter in self.prefilters]
            ends = jnp.moveaxis(jnp.concatenate(found, -1), -1, selection.order.axis)
            return selection.results_at(selection.take_from_ends(ends, picked), operands)

        return out.apply_many(select, *selection.operands)

    def write_bisection(self, out: Builder, _: Values) -> list[Atom]:
        selection, order = self.selection, self.selection.order

        def select(*arguments: Any) -> Any:
            operands, picked = selection.split(arguments)
            ranks = jnp.moveaxis(selection.ranks(picked), order.axis, -1)
            found = bisection.positions_of(
                ranks, self._keys(operands), order.length, self.platform, self.pieces
            )
            return selection.results_at(jnp.moveaxis(found, -1, order.axis), operands)

        return out.apply_many(select, *selection.operands)

    def _keys(self, operands: Sequence[Any]) -> list[Any]:
        order = self.selection.order
        return [jnp.moveaxis(key, order.axis, -1) for key in order.keys(operands, self.platform)]

    def _positions(self, prefilter: Prefilter, keys: Sequence[Any]) -> Any:
        if self.pieces == 1:
            return prefilter.find(keys)[-1]
        *batch, length = keys[0].shape
        *offered, local = prefilter.find([key.reshape(*batch, self.pieces, -1) for key in keys])
        positions = local + lax.iota(np.int32, self.pieces)[:, None] * (length // self.pieces)
        *merged, labels = (x.reshape(*batch, -1) for x in (*offered, positions))
        return prefilter.by_sorting(merged, labels)[-1]
