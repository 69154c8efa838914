"""The gradient of a selection, which scatters mostly zeros back through the whole permutation.

zeros.at[argsort(x)].add(pad(g))   ->   zeros.at[argsort(x)[:k]].add(g)
"""

import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from cliffless.compat.jaxprs import Atom, Eqn, Literal, Var
from cliffless.jaxpr.atoms import literal_value, shape_of, size_of
from cliffless.jaxpr.axes import Source
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.indexing import indexing_of
from cliffless.jaxpr.ops import IDENTITIES, VIEWS, axis_map
from cliffless.jaxpr.values import Values
from cliffless.passes.select import lookups, needs
from cliffless.passes.select.demand import Demand
from cliffless.passes.select.follow import NO_PROMISES
from cliffless.passes.select.needs import Need, Picks, Positions

# The positions along one axis where an array may not be zero. They may overlap.
Support: TypeAlias = list[Positions | Picks]

_COPIES = IDENTITIES | {"convert_element_type", "reshard", "sharding_constraint"}
_LINEAR = _COPIES | {"add", "add_any", "sub", "neg"}
_DEEPEST = 100
_MOST_PICKS = 256


def scatter_less(demand: Demand, out: Builder, eqn: Eqn) -> bool:
    """Rewrite a scatter-add at sorted positions. False unless its updates are mostly zero."""
    scatter, (zeros, indices, updates) = indexing_of(eqn), eqn.invars
    axes = demand.axes[indices] - {len(scatter.index_axes), *scatter.batching.values()}
    if not axes or not _is_zero(demand.values, zeros, positive=True):
        return False
    axis, shape = scatter.index_axes[min(axes)], shape_of(updates)
    support = _Supports(out, demand).of(updates, axis, _DEEPEST)
    fixed = needs.union([part for part in support if not isinstance(part, Picks)])
    picks = [part for part in support if isinstance(part, Picks)]
    count = len(fixed) + sum(part.count for part in picks)
    targets = {data_axis: own for own, data_axis in enumerate(scatter.index_axes)}
    if not count or (count > _MOST_PICKS if picks else count == shape[axis]):
        return False
    if any(not targets.keys() >= set(part.varies_along) for part in picks):
        return False
    need: Need = needs.along(shape, axis, fixed)
    index_need: Need = needs.along(shape_of(indices), min(axes), fixed)
    if picks:
        need = _joined(out, fixed, picks)
        index_need = needs.moved(out, need, targets, len(shape_of(indices)))
    kept = demand.pull(out, updates, need)
    if isinstance(need, Picks):
        kept = out.apply(lambda x, at: _once_each(x, at, axis), kept, need.positions)
    demand.need_whole([zeros])
    operands = [zeros, demand.pull(out, indices, index_need), kept]
    out.variant(eqn, operands, eqn.outvars[0], **NO_PROMISES)
    return True


def _joined(out: Builder, fixed: Positions, picks: list[Picks]) -> Picks:
    axis = picks[0].axis
    positions = out.apply(
        lambda *parts: needs.joined(fixed, parts, axis), *(part.positions for part in picks)
    )
    return Picks(axis, positions, *needs.bounds(fixed, picks))


def _once_each(updates: Any, positions: Any, axis: int) -> Any:
    at = jnp.moveaxis(positions, axis, -1)
    repeats = jnp.tril(at[..., :, None] == at[..., None, :], -1).any(-1)
    return jnp.where(jnp.moveaxis(repeats, -1, axis), jnp.zeros_like(updates), updates)


def _is_zero(values: Values, atom: Atom, *, positive: bool = False) -> bool:
    while not isinstance(atom, Literal):
        eqn = values.producers.get(atom)
        if eqn is None or eqn.primitive.name not in _COPIES | VIEWS:
            return False
        atom = eqn.invars[0]
    value = literal_value(atom)
    return not any(value.tobytes()) if positive else not value.any()


class _Supports:
    def __init__(self, out: Builder, demand: Demand) -> None:
        self._out, self._demand, self._values = out, demand, demand.values
        self._known: dict[tuple[Var, int], Support] = {}

    def of(self, atom: Atom, axis: int, depth: int) -> Support:
        if _is_zero(self._values, atom):
            return []
        everywhere: Support = [range(shape_of(atom)[axis])]
        if isinstance(atom, Literal) or atom not in self._values.producers or not depth:
            return everywhere
        if (atom, axis) not in self._known:
            found = self._computed(self._values.producers[atom], atom, axis, depth - 1)
            self._known[atom, axis] = everywhere if found is None else _without_repeats(found)
        return self._known[atom, axis]

    def _computed(self, eqn: Eqn, output: Var, axis: int, depth: int) -> Support | None:
        name, operands, shape = eqn.primitive.name, eqn.invars, shape_of(output)
        if name in VIEWS:
            return self._viewed(eqn, output, axis, depth)
        if name in ("pad", "concatenate"):
            return self._placed(eqn, axis, depth)
        if name in ("scatter-add", "dynamic_update_slice"):
            written = self._written(eqn, axis)
            return None if written is None else [*self.of(operands[0], axis, depth), written]
        if name == "select_n" or (name in ("mul", "div") and self._keeps_zeros(eqn)):
            operands = operands[1:] if name == "select_n" else operands[:1]
        elif name == "mul" and self._values.bounds(operands[0]) is not None:
            operands = operands[1:]
        elif name not in _LINEAR:
            return None
        operands = [atom for atom in operands if not _is_zero(self._values, atom)]
        if any(shape_of(atom) != shape for atom in operands):
            return None
        return [part for atom in operands for part in self.of(atom, axis, depth)]

    def _keeps_zeros(self, eqn: Eqn) -> bool:
        """Zero times infinity is NaN, so the other operand has to be known to be finite."""
        bounds = self._values.bounds(eqn.invars[1])
        return bounds is not None and (eqn.primitive.name == "mul" or bounds[0] * bounds[1] > 0)

    def _viewed(self, eqn: Eqn, output: Var, axis: int, depth: int) -> Support | None:
        (operand,), sources = eqn.invars, axis_map(eqn, output) or ()
        targets = {own: s.axis for own, s in enumerate(sources) if s.axis is not None}
        own = next((own for own, target in targets.items() if target == axis), None)
        if own is None:
            return None
        (_, start, step), size = sources[own], shape_of(output)[axis]
        support: Support = []
        for part in self.of(operand, own, depth):
            if not isinstance(part, Picks):
                if len(part) > needs.MOST_LISTED:
                    return None
                places, misses = np.divmod(needs.listed(part) - start, step)
                support.append(places[(misses == 0) & (places >= 0) & (places < size)])
            elif size_of(operand) == size_of(output) and all(
                sources[a][1:] == (0, 1) for a in part.varies_along
            ):
                rank = len(shape_of(output))
                support.append(needs.moved(self._out, part, targets, rank, -start * step, step))
            else:
                return None
        return support

    def _placed(self, eqn: Eqn, axis: int, depth: int) -> Support | None:
        if eqn.primitive.name == "pad" and not _is_zero(self._values, eqn.invars[1]):
            return None
        support: Support = []
        for operand, source in _places(eqn, axis):
            for part in self.of(operand, axis, depth):
                positions = range(part.low, part.high + 1) if isinstance(part, Picks) else part
                placed = needs.union([needs.mapped(positions, source)])
                support.append(needs.within(placed, 0, shape_of(eqn.outvars[0])[axis]))
        return support

    def _written(self, eqn: Eqn, axis: int) -> Positions | Picks | None:
        if eqn.primitive.name == "scatter-add":
            scatter = indexing_of(eqn)
            if axis not in scatter.indexed or not size_of(eqn.invars[2]):
                return None
            self._demand.need_whole([scatter.indices])
            reach = lookups.reach_of_windows(self._out, self._values, scatter, axis)
        else:
            operand, update, *starts = eqn.invars
            width = shape_of(update)[axis]
            self._demand.need_whole(starts)
            reach = lookups.reach_of_slice(
                self._out, self._values, operand, axis, width, starts[axis]
            )
        return reach.need if isinstance(reach.need, Picks) else reach.need[axis]


def _places(eqn: Eqn, axis: int) -> Iterator[tuple[Atom, Source]]:
    """Where each operand of a pad or concatenation lands along the axis."""
    if eqn.primitive.name == "pad":
        low, _, interior = map(int, eqn.params["padding_config"][axis])
        yield eqn.invars[0], Source(axis, low, interior + 1)
        return
    sizes = (shape_of(x)[axis] * (eqn.params["dimension"] == axis) for x in eqn.invars)
    for operand, start in zip(eqn.invars, itertools.accumulate(sizes, initial=0), strict=False):
        yield operand, Source(axis, int(start))


def _without_repeats(support: Support) -> Support:
    fixed = needs.union([part for part in support if not isinstance(part, Picks)])
    return [fixed, *dict.fromkeys(part for part in support if isinstance(part, Picks))]
