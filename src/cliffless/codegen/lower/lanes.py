"""The axes along which a loop is many independent loops, as `vmap` makes it.

Axes of different arrays that always hold the same position are joined in a class. A class is
independent unless some operation reads or writes one of its positions for another.
"""

import copy
import math
from collections.abc import Iterable
from typing import TypeAlias

from cliffless.codegen.ir import Axis
from cliffless.codegen.lower.program import (
    Body,
    Branching,
    Call,
    Loop,
    Node,
    Update,
    every_node,
    is_on_demand,
    kind_of,
    name_of,
)
from cliffless.compat.jaxprs import Atom, Eqn, Var
from cliffless.jaxpr.atoms import identity_of, shape_of, size_of
from cliffless.jaxpr.axes import windowed
from cliffless.jaxpr.dataflow import variables
from cliffless.jaxpr.ops import Kind, op_of

Pairs: TypeAlias = Iterable[tuple[int, int]]
_MIXED, _CUTS = "mixed", ("dynamic_slice", "cliffless_strided")
_SHORT_AXIS, _LONGEST_OWN, FEWEST_OF_A_MAP = 8, 16, 16


class Lanes:
    """The lanes of a region's loop. There is only one without a body, or if `at_most_one`.

    A lane can read any part of an operand, or compute any part of what follows from operands alone.
    So cutting up such an array ties no lanes together, unless the operands are to be `sharded`.

    Attributes:
        recomputed: The arrays that must not be stored: those, and the loop's sequences.
        repeats_work: Whether there are any of the first kind.
        is_a_map: The region has no loop of its own, and the lanes are axes of its results.
        fill_vectors: It is settled that each vector element will hold one lane.
    """

    is_a_map = fill_vectors = False

    def __init__(
        self, body: Body | None = None, *, sharded: bool = False, at_most_one: bool = False
    ) -> None:
        self._parents: dict[object, object] = {}
        self._arrays: dict[object, Atom] = {}
        self._lanes: dict[object, Axis] = {}
        self.recomputed: set[Var] = set()
        self.repeats_work = False
        if body is None or (loop := body.loop) is None:
            return
        self._cut = list(loop.sequences)
        calls = (node for node in every_node(body.nodes) if isinstance(node, Call))
        at_most_one |= any(call.index and not call.is_fatal for call in calls)  # it has to run once
        if not at_most_one and any(size_of(var) > 1 for var in (*loop.carries, *loop.body.results)):
            self._anywhere = set() if sharded else _from_operands_alone(body, loop)
            self._find_lanes(body, loop)
            self.repeats_work = len(self._cut) > len(loop.sequences)
        self._keep_unstored((*body.nodes, *loop.body.nodes))

    @classmethod
    def of_a_map(cls, body: Body) -> "Lanes":
        """For a region without a loop: the axes that all of its results have.

        A short one is left to each lane, whose positions along it then share their work.
        """
        self = cls()
        self.is_a_map, self._cut, self._anywhere = True, [], _read_in_parts(body)
        self._link_all(body)
        self._keep_unstored(body.nodes)
        first, *others = (
            {self._class_of(result, axis): size for axis, size in enumerate(shape_of(result))}
            for result in body.results
        )
        common = set(first).intersection(*others) - {self._find(_MIXED)}
        sizes = {own: size for own, size in first.items() if own in common and size > 1}
        long = {own: size for own, size in sizes.items() if size > _SHORT_AXIS}
        chosen = long if math.prod(long.values()) >= FEWEST_OF_A_MAP and not body.loop else sizes
        self._lanes = {own: Axis(size) for own, size in chosen.items()}
        return self

    def filling_vectors(self) -> "Lanes":
        new = copy.copy(self)
        new.fill_vectors = True
        return new

    def _keep_unstored(self, nodes: Iterable[Node]) -> None:
        sources = {var: n.invars for n in filter(is_on_demand, nodes) for var in n.outvars}
        for atom in self._cut:  # it grows meanwhile
            if isinstance(atom, Var) and size_of(atom) > 1 and atom not in self.recomputed:
                self.recomputed.add(atom)
                self._cut += sources.get(atom, ())

    def _link_all(self, body: Body) -> None:
        for node in every_node(body.nodes):
            self._visit(node)
        for atom in self._arrays.values():  # a lane cannot be at two positions of one array
            classes = [self._class_of(atom, axis) for axis in range(len(shape_of(atom)))]
            for axis, each in enumerate(classes):
                if classes.count(each) > 1:
                    self._mix(atom, [axis])

    def _find_lanes(self, body: Body, loop: Loop) -> None:
        self._link_all(body)
        arrays = [carry for carry in loop.carries if size_of(carry) > 1] or loop.body.results
        for largest in sorted(arrays, key=size_of)[-1:]:
            for axis, size in enumerate(shape_of(largest)):
                if size > 1 and (own := self._class_of(largest, axis)) != self._find(_MIXED):
                    self._lanes[own] = Axis(size)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(self._lanes.values())

    def of(self, atom: Atom) -> tuple[Axis | None, ...]:
        """For each of its axes, the lane axis that it is."""
        axes = range(len(shape_of(atom)))
        if not self._lanes:
            return (None,) * len(axes)
        return tuple(self._lanes.get(self._class_of(atom, axis)) for axis in axes)

    def own_shape(self, atom: Atom) -> tuple[int, ...]:
        """The shape of one lane's part."""
        shape = shape_of(atom)
        if not self._lanes:
            return shape
        return tuple(1 if lane else n for n, lane in zip(shape, self.of(atom), strict=True))

    def _class_of(self, atom: Atom, axis: int) -> object:
        return self._find((identity_of(atom), axis))

    def _find(self, key: object) -> object:
        while (parent := self._parents.get(key, key)) != key:
            self._parents[key] = key = self._parents.get(parent, parent)
        return key

    def _mix(self, atom: Atom, axes: Iterable[int]) -> None:
        for axis in axes:
            self._parents[self._class_of(atom, axis)] = self._find(_MIXED)

    def _link(
        self,
        source: Atom,
        result: Atom,
        pairs: Pairs,
        spreads: bool = False,
        is_lookup: bool = False,
    ) -> None:
        """Axes in no pair are mixed. If the source `spreads`, it is the same along the result's."""
        before, after = shape_of(source), shape_of(result)
        linked = {int(a): int(b) for a, b in pairs if before[a] == after[b] > 1}
        for a, b in linked.items():
            self._parents[self._class_of(source, a)] = self._class_of(result, b)
        lost = [a for a, size in enumerate(before) if size > 1 and a not in linked]
        if self.is_a_map and all(before[a] <= _LONGEST_OWN for a in lost):
            is_lookup = False  # so short a part is better stored than computed for each reader
        if lost and is_lookup and isinstance(source, Var) and source in self._anywhere:
            self._cut.append(source)
        else:
            self._mix(source, lost)
            self._mix(result, () if spreads else set(range(len(after))) - set(linked.values()))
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
        elif isinstance(node, Call):
            self._visit(node.eqn)
        elif (links := op_of(node).axes) is None:
            for atom in (*node.invars, *node.outvars):
                self._mix(atom, range(len(shape_of(atom))))
        else:
            for result in node.outvars:
                for operand, kept, _, spreads in links(node, result):
                    self._link(node.invars[operand], result, kept.items(), spreads, _is_a_cut(node))


def _is_a_cut(node: Node) -> bool:
    return is_on_demand(node) and (kind_of(node) is Kind.VIEW or name_of(node) in _CUTS)


def _read_in_parts(body: Body) -> set[Var]:
    """In a map: views of operands, and what windows are cut from, if operands alone give it."""
    plain, views = set(body.outer()), set(body.outer())
    for node in filter(is_on_demand, body.nodes):
        arrays = [var for var in variables(node.invars) if size_of(var) > 1]
        plain.update(node.outvars if plain.issuperset(arrays) else ())
        views.update(node.outvars if _is_a_cut(node) and views.issuperset(arrays) else ())
    cut = variables(node.invars[0] for node in body.nodes if name_of(node) == "cliffless_strided")
    return (views | plain.intersection(cut)) - set(variables(body.results))


def _from_operands_alone(body: Body, loop: Loop) -> set[Var]:
    """The arrays of which a lane can compute any element, and that nothing needs stored.

    They may read scalars too, so none qualifies in a step that can overwrite one before its end.
    """
    nodes = [node for node in (*body.nodes, *loop.body.nodes) if node is not loop]
    if loop.test is not None or not all(isinstance(node, Eqn) for node in nodes):
        return set()
    stored = {*variables(loop.body.results), *(eqn.outvars[0] for eqn in body.laid_out)}
    relabelled = (node for node in nodes if name_of(node) == "reshape" and not is_on_demand(node))
    stored.update(variables(node.invars[0] for node in relabelled))
    found, sequences = set(body.outer()) - stored, dict(zip(loop.rows, loop.sequences, strict=True))
    for node in nodes:
        rows = (var for var in variables(node.invars) if var in sequences and var not in stored)
        found.update(row for row in rows if found.issuperset(variables([sequences[row]])))
        arrays = (var for var in variables(node.invars) if size_of(var) > 1)
        if is_on_demand(node) and found.issuperset(arrays):
            found.update(set(node.outvars) - stored)
    return found
