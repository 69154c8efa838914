"""The parts of each variable that later equations have asked for."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from cliffless.compat.jaxprs import Atom, Var
from cliffless.jaxpr.atoms import resized, shape_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.dataflow import variables
from cliffless.jaxpr.values import Values
from cliffless.passes.select import needs
from cliffless.passes.select.links import SortedAxes
from cliffless.passes.select.needs import Box, Need, Picks


class Demand:
    """Asking for part of a sorted axis gives a variable that is defined later, by `serve`.

    Equations are therefore written in no particular order.
    """

    def __init__(self, axes: SortedAxes, values: Values) -> None:
        self.axes, self.values = axes, values
        self.whole: set[Var] = set()
        self._requests: defaultdict[Var, list[tuple[Need, Var]]] = defaultdict(list)

    def need_whole(self, atoms: Iterable[Atom]) -> None:
        self.whole.update(variables(atoms))

    def is_wanted(self, var: Var) -> bool:
        return var in self.whole or var in self._requests

    def pull(self, out: Builder, atom: Atom, need: Need) -> Atom:
        """That part of the atom. Only sorted axes are narrowed at their source."""
        shape, sorted_axes = shape_of(atom), self.axes[atom]
        asked: Need = need
        rest: Need = needs.everything(needs.shape_taken(shape, need))
        if isinstance(need, Picks):
            is_narrower = need.axis in sorted_axes
        else:
            asked = tuple(p if a in sorted_axes else range(shape[a]) for a, p in enumerate(need))
            rest = tuple(range(len(p)) if a in sorted_axes else p for a, p in enumerate(need))
            is_narrower = not all(map(needs.is_all, asked, shape))
        if not is_narrower:
            self.need_whole([atom])
            return needs.take(out, atom, need)
        assert isinstance(atom, Var)
        part = resized(atom, needs.shape_taken(shape, asked))
        self._requests[atom].append((asked, part))
        return needs.take(out, part, rest)

    def parts_of(self, var: Var) -> list[Need]:
        """What has to be computed: one box that holds all that were asked for, and the picks."""
        if var in self.whole:
            return [needs.everything(shape_of(var))]
        asked = [need for need, _ in self._requests.get(var, ())]
        boxes = [need for need in asked if not isinstance(need, Picks)]
        box: Box = tuple(map(needs.union, zip(*boxes, strict=True)))
        if boxes and all(map(needs.is_all, box, shape_of(var))):
            return [box]
        return [*([box] if boxes else []), *(need for need in asked if isinstance(need, Picks))]

    def is_all(self, var: Var, parts: list[Need]) -> bool:
        return not isinstance(parts[0], Picks) and all(map(needs.is_all, parts[0], shape_of(var)))

    def serve(self, out: Builder, var: Var, compute: Callable[[Need], Atom]) -> None:
        """Define the variable, or what was asked of it, from `compute` on each of `parts_of`."""
        parts = self.parts_of(var)
        computed = list(map(compute, parts))
        if self.is_all(var, parts):
            out.define(var, computed[0])
            self.serve_from_whole(out, var)
            return
        picked = {id(part): atom for part, atom in zip(parts, computed, strict=True)}
        for need, result in self._requests[var]:
            if isinstance(need, Picks):
                out.define(result, picked[id(need)])
            else:
                assert not isinstance(parts[0], Picks)
                places = tuple(map(needs.places_in, parts[0], need))
                out.define(result, needs.take(out, computed[0], places))

    def serve_from_whole(self, out: Builder, var: Var) -> None:
        for need, result in self._requests.get(var, ()):
            out.define(result, needs.take(out, var, need))
