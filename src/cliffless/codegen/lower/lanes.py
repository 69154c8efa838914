"""The axes along which a loop is many independent loops, as `vmap` makes it.

Axes of different arrays that always hold the same position are joined in a class. A class is
independent unless some operation reads or writes one of its positions for another.
"""

from collections.abc import Iterable
from typing import TypeAlias

from cliffless.codegen.ir import Axis
from cliffless.codegen.lower import program
from cliffless.codegen.lower.program import Body, Branching, Loop, Node, Update
from cliffless.compat.jaxprs import Atom
from cliffless.jaxpr.atoms import identity_of, shape_of, size_of
from cliffless.jaxpr.axes import windowed
from cliffless.jaxpr.ops import op_of

Pairs: TypeAlias = Iterable[tuple[int, int]]
_MIXED = "mixed"


class Lanes:
    """Without a body, there is one lane."""

    def __init__(self, body: Body | None = None) -> None:
        self._parents: dict[object, object] = {}
        self._arrays: dict[object, Atom] = {}
        self._lanes: dict[object, Axis] = {}
        if body is None:
            return
        for node in program.every_node(body.nodes):
            self._visit(node)
        for atom in self._arrays.values():  # a lane cannot be at two positions of one array
            classes = [self._class_of(atom, axis) for axis in range(len(shape_of(atom)))]
            for axis, each in enumerate(classes):
                if classes.count(each) > 1:
                    self._mix(atom, [axis])
        loop = next(node for node in body.nodes[::-1] if isinstance(node, Loop))
        for carry in sorted(loop.carries or loop.body.results, key=size_of)[-1:]:
            for axis, size in enumerate(shape_of(carry)):
                if size > 1 and (own := self._class_of(carry, axis)) != self._find(_MIXED):
                    self._lanes[own] = Axis(size)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(self._lanes.values())

    def of(self, atom: Atom) -> tuple[Axis | None, ...]:
        """For each of its axes, the lane axis that it is."""
        axes = range(len(shape_of(atom)))
        return tuple(
            self._lanes.get(self._class_of(atom, a)) if self._lanes else None for a in axes
        )

    def own_shape(self, atom: Atom) -> tuple[int, ...]:
        """Of one lane's part."""
        return tuple(
            1 if lane else n for lane, n in zip(self.of(atom), shape_of(atom), strict=True)
        )

    def _class_of(self, atom: Atom, axis: int) -> object:
        return self._find((identity_of(atom), axis))

    def _find(self, key: object) -> object:
        while (parent := self._parents.get(key, key)) != key:
            self._parents[key] = key = self._parents.get(parent, parent)
        return key

    def _mix(self, atom: Atom, axes: Iterable[int]) -> None:
        for axis in axes:
            self._parents[self._class_of(atom, axis)] = self._find(_MIXED)

    def _link(self, source: Atom, result: Atom, pairs: Pairs, *, spreads: bool = False) -> None:
        """Axes in no pair are mixed. If the source `spreads`, it is the same along the result's."""
        before, after = shape_of(source), shape_of(result)
        linked = {int(a): int(b) for a, b in pairs if before[a] == after[b] > 1}
        for a, b in linked.items():
            self._parents[self._class_of(source, a)] = self._class_of(result, b)
        self._mix(source, set(range(len(before))) - linked.keys())
        if not spreads:
            self._mix(result, set(range(len(after))) - set(linked.values()))
        self._arrays.update({identity_of(source): source, identity_of(result): result})

    def _alike(self, source: Atom, result: Atom, shift: int = 0) -> None:
        pairs = ((a, a + shift) for a in range(len(shape_of(source))))
        self._link(source, result, pairs, spreads=not shift)

    def _visit(self, node: Node) -> None:
        if isinstance(node, Loop):
            count = len(node.carries)
            for group in (node.initial, node.body.results[:count], node.outvars[:count]):
                for atom, carry in zip(group, node.carries, strict=True):
                    self._alike(atom, carry)
            rows = (*node.rows, *node.body.results[count:])
            for row, whole in zip(rows, (*node.sequences, *node.outvars[count:]), strict=True):
                self._alike(row, whole, shift=1)
        elif isinstance(node, Branching):
            for body in node.bodies:
                for atom, result in zip(body.results, node.outvars, strict=True):
                    self._alike(atom, result)
        elif isinstance(node, Update):
            (result,) = node.outvars
            for atom in (node.target, *(mask for mask, _ in node.masks)):
                self._alike(atom, result)
            if node.eqn.primitive.name == "dynamic_update_slice":
                self._link(node.eqn.invars[1], result, enumerate(range(len(shape_of(result)))))
            else:
                (changed, indexed), data = windowed(node.eqn, result), node.eqn.invars[2]
                self._link(result, data, changed.kept.items())
                self._link(node.eqn.invars[1], data, indexed.kept.items(), spreads=True)
        elif (links := op_of(node).axes) is None:
            for atom in (*node.invars, *node.outvars):
                self._mix(atom, range(len(shape_of(atom))))
        else:
            for result in node.outvars:
                for operand, kept, _, spreads in links(node, result):
                    self._link(node.invars[operand], result, kept.items(), spreads=spreads)
