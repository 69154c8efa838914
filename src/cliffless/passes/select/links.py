"""How a sorted axis runs through the equations that keep entries apart."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from cliffless.compat.jaxprs import Atom, Eqn, Literal, Var
from cliffless.jaxpr.atoms import is_array, shape_of, size_of
from cliffless.jaxpr.axes import Source, broadcast_map, reshape_groups
from cliffless.jaxpr.indexing import indexing_of
from cliffless.jaxpr.ops import ELEMENTWISE, VIEWS, axis_map

# Per axis of an operand. None where each entry of the result may need the whole axis.
Link: TypeAlias = Sequence[Source | None]


def links(eqn: Eqn, output: Var) -> list[Link] | None:
    """One per operand, or None if the primitive has none."""
    name, shape = eqn.primitive.name, shape_of(output)
    if eqn.effects or not is_array(output) or not size_of(output):
        return None
    if name in VIEWS:
        sources = axis_map(eqn, output) if len(eqn.invars) == 1 else None
        return None if sources is None else [sources]
    if name in ELEMENTWISE:
        shapes = list(map(shape_of, eqn.invars))
        keeps_rank = {len(each) for each in shapes} | {0} == {0, len(shape)}
        return [broadcast_map(each, shape) for each in shapes] if keeps_rank else None
    if name == "concatenate":
        return [[Source(axis) for axis in range(len(shape))]] * len(eqn.invars)
    if name == "stack":
        axes = [Source(axis) for axis in range(len(shape)) if axis != eqn.params["axis"]]
        return [axes] * len(eqn.invars)
    return _gather_links(eqn) if name == "gather" else None


def _gather_links(eqn: Eqn) -> list[Link]:
    gather = indexing_of(eqn)
    targets = {axis: gather.index_axes[partner] for axis, partner in gather.batching.items()}
    for axis, target in gather.window_axes.items():
        if axis not in gather.indexed and gather.window[axis] == shape_of(gather.operand)[axis]:
            targets[axis] = target
    operand = [Source(targets[a]) if a in targets else None for a in range(len(gather.window))]
    return [operand, [*map(Source, gather.index_axes), None]]


class SortedAxes:
    """For each variable, the axes along which its entries come from a sort's positions."""

    def __init__(self) -> None:
        self._axes: dict[Var, frozenset[int]] = {}

    def __getitem__(self, atom: Atom) -> frozenset[int]:
        return frozenset() if isinstance(atom, Literal) else self._axes.get(atom, frozenset())

    def start(self, outputs: Sequence[Var], axis: int) -> None:
        self._axes.update(dict.fromkeys(outputs, frozenset({axis})))

    def reach(self, eqn: Eqn) -> bool:
        return any(self[atom] for atom in eqn.invars)

    def follow(self, eqn: Eqn) -> None:
        if self.reach(eqn) and not self.is_indexed_by(eqn):
            self._axes.update((var, frozenset(self._after(eqn, var))) for var in eqn.outvars)

    def is_indexed_by(self, eqn: Eqn) -> bool:
        """Whether the equation reads windows at computed places along a sorted axis."""
        if eqn.primitive.name == "gather":
            return not self[eqn.invars[0]].isdisjoint(indexing_of(eqn).indexed)
        return eqn.primitive.name == "dynamic_slice" and bool(self[eqn.invars[0]])

    def _after(self, eqn: Eqn, output: Var) -> Iterator[int]:
        if (found := links(eqn, output)) is not None:
            for operand, link in zip(eqn.invars, found, strict=True):
                sources = (link[axis] for axis in self[operand])
                yield from (s.axis for s in sources if s is not None and s.axis is not None)
        elif eqn.primitive.name == "reshape":
            for before, after in reshape_groups(eqn) or ():
                yield from () if self[eqn.invars[0]].isdisjoint(before) else after
