"""What a sort is really used for: these results, at these ranks of that axis."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cliffless.compat.jaxprs import Atom, Eqn
from cliffless.jaxpr.arrays import take_along
from cliffless.jaxpr.atoms import resized
from cliffless.passes.select import needs
from cliffless.passes.select.needs import Picks, Positions
from cliffless.passes.select.orders import Order


@dataclass(frozen=True, eq=False)
class Selection:
    """Each of `outputs` is wanted at the ascending `fixed` ranks, and then at each of `picks`."""

    order: Order
    outputs: tuple[int, ...]
    fixed: Positions
    picks: tuple[Picks, ...]

    @property
    def count(self) -> int:
        return len(self.fixed) + sum(picks.count for picks in self.picks)

    @property
    def operands(self) -> list[Atom]:
        """The sort's own, and then the picks' positions."""
        return [*self.order.eqn.invars, *(picks.positions for picks in self.picks)]

    @functools.cached_property
    def placeholder(self) -> Eqn:
        """Stands for the selection in the dataflow, until a form is written."""
        eqn, shape = self.order.eqn, list(self.order.shape)
        shape[self.order.axis] = self.count
        results = [resized(eqn.outvars[i], shape) for i in self.outputs]
        return eqn.replace(invars=self.operands, outvars=results)

    @property
    def bounds(self) -> tuple[int, int]:
        return needs.bounds(self.fixed, self.picks)

    @property
    def ends(self) -> tuple[int, int]:
        """How many of the first ranks and of the last would hold all that are wanted."""
        length = self.order.length
        middle = (length + 1) // 2
        spans = [(picks.low, picks.high) for picks in self.picks]
        for start, stop in ((0, middle), (middle, length)):
            if len(half := needs.within(self.fixed, start, stop)):
                spans.append((start + int(half[0]), start + int(half[-1])))
        head = max((high + 1 for low, high in spans if low < middle), default=0)
        tail = max((length - low for low, _ in spans if low >= middle), default=0)
        return head, tail

    @property
    def summary(self) -> str:
        order = self.order
        rows = f" in each of {order.rows:,} rows" if order.rows > 1 else ""
        return f"`{order.name}` is used at {self.count:,} of {order.length:,} positions{rows},"

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        return operands[: len(self.order.eqn.invars)], operands[len(self.order.eqn.invars) :]

    def ranks(self, picked: Sequence[Any]) -> jax.Array:
        """All the ranks, shaped as for `take_along_axis`."""
        axis, rank = self.order.axis, len(self.order.shape)
        if picked:
            return needs.joined(self.fixed, picked, axis)
        return needs.as_array(self.fixed, axis, rank)

    def take_from_ends(self, x: Any, picked: Sequence[Any]) -> jax.Array:
        """The wanted ranks, from an array that starts and finishes with the `ends`."""
        axis, (head, _) = self.order.axis, self.ends
        gap = self.order.length - x.shape[axis]
        if picked:
            ranks = self.ranks(picked)
            return take_along(x, jnp.where(ranks < head, ranks, ranks - gap), axis)
        fixed = self.fixed
        if gap and fixed[-1] >= head:
            fixed = needs.compact(needs.listed(fixed) - gap * (needs.listed(fixed) >= head))
        return needs.take_positions(x, fixed, axis)

    def sources(self, sorted_operands: Sequence[Any]) -> list[Any]:
        """For each wanted output, the array whose entries it holds."""
        if self.order.name == "sort":
            return [sorted_operands[i] for i in self.outputs]
        (x,) = sorted_operands
        positions = lax.broadcasted_iota(
            np.int32, x.shape, self.order.axis, out_sharding=jax.typeof(x).sharding
        )
        return [(x, positions)[i] for i in self.outputs]

    def results_at(self, positions: Any, sorted_operands: Sequence[Any]) -> list[Any]:
        """The wanted outputs, given where their entries stand before sorting."""
        sources = (*sorted_operands, None)
        return [
            positions if sources[i] is None else take_along(sources[i], positions, self.order.axis)
            for i in self.outputs
        ]
