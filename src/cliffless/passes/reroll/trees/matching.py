"""Recognising the tree of an `associative_scan`.

Each level combines neighbouring pairs of its elements, which makes the elements of the next. That
one's prefixes are its odd ones. Its even prefixes are those, each combined with one more element.
An element is several arrays, its *components*, and the dead parts of each level are already gone.
"""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Literal, Var
from cliffless.jaxpr.atoms import literal_value, resized, shape_of, size_of
from cliffless.jaxpr.dataflow import producers, variables
from cliffless.passes.reroll.trees.instances import Instance, Leaf, Mismatch, require

_SHORTEST = 16  # so that the first levels have several pairs


@dataclass(frozen=True)
class Tree:
    """A recognised tree.

    Attributes:
        function: From early and late elements of length 1, and then invariants, to their total.
        roots: The equations that give the prefixes of these `components`.
        inner: The elements and prefixes of the later levels.
    """

    axis: int
    length: int
    elements: Sequence[Var]
    function: Jaxpr
    roots: Sequence[Eqn]
    components: Sequence[int]
    inner: Sequence[Var]


def spreads_evenly(eqn: Eqn) -> bool:
    """Whether it pads with a gap of one, as interleaving does."""
    return any(gap == 1 for *_, gap in eqn.params.get("padding_config", ()))


def trees_in(eqns: Sequence[Eqn]) -> Iterator[Tree]:
    made = producers(eqns)
    woven = {eqn: parts for eqn in eqns if (parts := _interleaved(eqn, made))}
    later = {id(odd) for _, _, odd in woven.values()}
    runs: list[list[Eqn]] = [[]]
    for eqn in eqns:  # a tree's results follow each other, with only their padding between
        if eqn in woven and id(eqn.outvars[0]) not in later:
            runs[-1].append(eqn)
        elif runs[-1] and not spreads_evenly(eqn):
            runs.append([])
    for roots in filter(None, runs):
        with contextlib.suppress(Mismatch, RecursionError):  # a function is read recursively
            yield _Matcher(eqns, made, woven, roots).tree()


def _interleaved(eqn: Eqn, made: Mapping[Var, Eqn]) -> tuple[int, Atom, Atom] | None:
    """The axis, and the entries that it puts at even and at odd places."""
    pads = (
        [made.get(var) for var in variables(eqn.invars)]
        if eqn.primitive.name in ("add", "or")
        else []
    )
    if len(pads) != 2 or not (
        pads[0] and pads[1] and spreads_evenly(pads[0]) and spreads_evenly(pads[1])
    ):
        return None
    shape = shape_of(eqn.outvars[0])
    axis = [gap for *_, gap in pads[0].params["padding_config"]].index(1)
    for low, pad in enumerate((pads[0], pads[1])):
        own = low, (shape[axis] + low + 1) % 2, 1
        widths = [own if a == axis else (0, 0, 0) for a in range(len(shape))]
        is_zero = isinstance(fill := pad.invars[1], Literal) and not any(
            literal_value(fill).tobytes()
        )
        if not is_zero or list(map(tuple, pad.params["padding_config"])) != widths:
            return None
    return axis, pads[0].invars[0], pads[1].invars[0]


class _Matcher:
    def __init__(
        self,
        eqns: Sequence[Eqn],
        made: Mapping[Var, Eqn],
        woven: Mapping[Eqn, tuple[int, Atom, Atom]],
        roots: Sequence[Eqn],
    ) -> None:
        self._eqns, self._made, self._woven, self._roots = eqns, made, woven, roots
        self._axis = woven[roots[0]][0]
        self._length = shape_of(roots[0].outvars[0])[self._axis]
        self._levels = self._length.bit_length()
        # By level and component. A component goes by its array at level 1: those at 0 may repeat.
        self._elements: dict[tuple[int, Var], Var] = {}
        self._prefixes: dict[tuple[int, Var], Var] = {}
        self._unchecked: list[tuple[int, bool, Var, Atom]] = []
        self._forms: dict[Hashable, int] = {}
        self._own: dict[Var, Eqn] = {}

    def tree(self) -> Tree:
        """Raises `Mismatch` unless every equation that the roots need is in its place."""
        require(self._length >= _SHORTEST and size_of(self._roots[0].outvars[0]))
        names = [self._parts(self._parts(root.outvars[0], 0)[2], 1)[0] for root in self._roots]
        for root, name in zip(self._roots, names, strict=True):
            self._is_prefix(0, name, root.outvars[0])
        source = self._elements[0, names[0]]
        first = next(i for i, eqn in enumerate(self._eqns) if self._cut(eqn, 0, 2)[0] is source)
        self._own = producers(self._eqns[first:])
        while self._unchecked:
            ready = [each for each in self._unchecked if (2, each[2]) in self._elements]
            require(ready)
            self._unchecked.remove(check := min(ready, key=lambda each: each[:2]))
            self._check(*check)
        components = [name for level, name in self._elements if level == 1]
        require(all((0, name) in self._elements for name in components))
        elements = [self._elements[0, name] for name in components]
        later = (*self._elements.items(), *self._prefixes.items())
        return Tree(
            self._axis,
            self._length,
            elements,
            self._function(components),
            self._roots,
            list(map(components.index, names)),
            [var for (level, _), var in later if level],
        )

    def _cut(self, eqn: Eqn | None, level: int, stride: int) -> tuple[Var | None, range]:
        """For a slice of that level's length, along the axis alone: its operand, and what it takes."""
        if (
            eqn is None
            or eqn.primitive.name != "slice"
            or not isinstance(source := eqn.invars[0], Var)
        ):
            return None, range(0)
        shape, params = shape_of(source), eqn.params
        taken = [
            *map(
                range,
                params["start_indices"],
                params["limit_indices"],
                params["strides"] or [1] * len(shape),
            )
        ]
        if len(shape) <= self._axis or shape[self._axis] != self._length >> level:
            return None, range(0)
        along = taken.pop(self._axis)
        is_whole = list(map(len, taken)) == [*shape[: self._axis], *shape[self._axis + 1 :]]
        return source if is_whole and along.step == stride else None, along

    def _parts(self, prefixes: Atom, level: int) -> tuple[Var, Atom | None, Atom]:
        """A level's elements, its even prefixes after the first, and its odd ones."""
        eqn = self._made.get(prefixes) if isinstance(prefixes, Var) else None
        if eqn not in self._woven or shape_of(prefixes)[self._axis] != self._length >> level:
            raise Mismatch
        (axis, even, odd), rest = self._woven[eqn], []
        joined = self._made.get(even) if isinstance(even, Var) else None
        if joined and joined.primitive.name == "concatenate" and joined.params["dimension"] == axis:
            even, *rest = filter(size_of, joined.invars)
        source, taken = self._cut(self._made.get(even) if isinstance(even, Var) else None, level, 1)
        if source is None or axis != self._axis or taken != range(1) or len(rest) > 1:
            raise Mismatch
        return source, next(iter(rest), None), odd

    def _is_element(self, level: int, name: Var, array: Atom) -> None:
        is_new = (level, name) not in self._elements
        require(isinstance(array, Var) and self._elements.setdefault((level, name), array) is array)
        require(level != 1 or name is array)
        if is_new and level:
            self._unchecked.append((level - 1, False, name, array))

    def _is_prefix(self, level: int, name: Var, array: Atom) -> None:
        is_new = (level, name) not in self._prefixes
        require(isinstance(array, Var) and self._prefixes.setdefault((level, name), array) is array)
        if level == self._levels - 1:
            self._is_element(level, name, array)
        elif is_new:
            elements, evens, odds = self._parts(array, level)
            self._is_element(level, name, elements)
            self._is_prefix(level + 1, name, odds)
            self._unchecked += [] if evens is None else [(level, True, name, evens)]

    def _leaf_of(self, level: int, is_even: bool, var: Var) -> Leaf | None:
        length, eqn = self._length >> level, self._made.get(var)
        source, taken = self._cut(eqn, level, 2)
        if not is_even:
            pairs = (range(first, length - 1 + first, 2) for first in (0, 1))
            side = next((i for i, each in enumerate(pairs) if each == taken), None)
            return None if source is None or side is None else Leaf(bool(side), source, var)
        if source is not None and taken == range(2, length, 2):
            return Leaf(True, source, var)
        if length % 2 == 0:
            source, taken = self._cut(eqn, level + 1, 1)
            is_prefix = source is not None and self._made.get(source) in self._woven
            return (
                Leaf(False, source, var)
                if source and is_prefix and taken == range(length // 2 - 1)
                else None
            )
        is_known = any(at == level + 1 and each is var for (at, _), each in self._prefixes.items())
        return Leaf(False, var, var) if is_known or eqn in self._woven else None

    def _instance(self, level: int, is_even: bool) -> Instance:
        return Instance(self._own, partial(self._leaf_of, level, is_even), self._axis, self._forms)

    def _check(self, level: int, is_even: bool, name: Var, result: Atom) -> None:
        """Compares it with the same component between levels 1 and 2, which names its leaves."""
        is_exact = shape_of(result)[self._axis] > 1
        form, leaves = self._instance(level, is_even).form(result, is_exact)
        model, named = self._instance(1, False).form(self._elements[2, name], is_exact)
        require(form == model)
        for leaf, (_, component, _) in zip(leaves, named, strict=True):
            if is_even and not leaf.is_late:
                self._is_prefix(level + 1, component, leaf.source)
            else:
                self._is_element(level, component, leaf.source)

    def _function(self, components: Sequence[Var]) -> Jaxpr:
        def one_position(array: Var) -> Var:
            return resized(
                array, [1 if a == self._axis else n for a, n in enumerate(shape_of(array))]
            )

        arguments = {
            (late, name): one_position(name) for late in (False, True) for name in components
        }
        totals = [self._elements[2, name] for name in components]
        eqns, results = self._instance(1, False).for_one_position(totals, arguments)
        defined = {*producers(eqns), *arguments.values()}
        outer = dict.fromkeys(x for eqn in eqns for x in variables(eqn.invars) if x not in defined)
        return jaxprs.new_jaxpr([*arguments.values(), *outer], results, eqns)
