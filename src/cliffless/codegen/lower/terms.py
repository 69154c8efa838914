"""Symbolic evaluation of one lane: values with the same term are equal, under some assumptions.

It is enough to show that a step changes nothing in a lane whose flag is off.
"""

import copy
import operator
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cliffless.codegen.lower.program import Body, Branching, Loop, Node, Update
from cliffless.compat.jaxprs import Atom, Eqn, Var, aval_of
from cliffless.jaxpr.atoms import identity_of, literal_value, shape_of, size_of
from cliffless.jaxpr.indexing import indexing_of
from cliffless.jaxpr.ops import ELEMENTWISE, IDENTITIES, VIEWS
from cliffless.jaxpr.primitives import only_reshapes

# True or False for an array of which the lane's every entry is that.
Term = Hashable
Equal = list[tuple[Var, Var]]


_RELATIONS = {"eq", "ne", "lt", "le", "gt", "ge"}


@dataclass(frozen=True, order=True)
class _Integer:
    """At every position, and of any width."""

    number: int


class _Made(NamedTuple):
    eqn: Eqn
    operands: Sequence[Term]
    operation: Hashable = None  # all that decides it but for the operands


class _Window(NamedTuple):
    """The one window that a lane reads or writes. `starts` leaves out those that are 0."""

    starts: dict[int, Term]
    sizes: tuple[int, ...]
    drops: bool


class Terms:
    def __init__(self) -> None:
        self._names: dict[Var, Term] = {}
        self._truths: dict[Term, bool] = {}
        self._interned: dict[Hashable, Term] = {}
        self._made: dict[Term, _Made] = {}
        self._uniform: set[Term] = set()  # the same at every position, in any shape

    def fork(self) -> "Terms":
        """A copy, for assumptions and values that do not hold here."""
        new = copy.copy(self)
        new._names, new._truths = dict(self._names), dict(self._truths)
        return new

    def of(self, atom: Atom) -> Term:
        if isinstance(atom, Var):
            term = self._names.get(atom, atom)
            return self._truths.get(term, term)
        kind = getattr(aval_of(atom).dtype, "kind", "") if size_of(atom) == 1 else ""
        if kind in ("b", "i"):
            number = literal_value(atom).item()
            return number if kind == "b" else _Integer(number)
        return identity_of(atom)

    def bind(self, variables: Iterable[Var], terms: Iterable[Term]) -> None:
        self._names.update(list(zip(variables, terms, strict=False)))

    def assume(self, term: Term, truth: bool) -> None:
        if not isinstance(term, bool):
            self._truths[term] = truth
        name, operands = self._definition(term)
        if name == "not":
            self.assume(operands[0], not truth)
        for operand in operands if name == ("and" if truth else "or") else ():
            self.assume(operand, truth)

    def implies(self, one: Term, other: Term, operands: Collection[Var] = ()) -> Equal | None:
        """The `operands` that have to be equal for that. None if that would not be enough.

        A loop's test and its body may each have their own copy of a value.
        """
        given, needed = self._conjuncts(one), Equal()
        for wanted in self._conjuncts(other) if one is not False else ():
            ways = (self._unified(wanted, each, operands) for each in given)
            way = min((each for each in ways if each is not None), key=len, default=None)
            if way is None:
                return None
            needed += way
        return needed

    def _unified(self, one: Term, other: Term, operands: Collection[Var]) -> Equal | None:
        if one == other:
            return []
        if isinstance(one, Var) and isinstance(other, Var):
            is_alike = _types(one) == _types(other) and aval_of(one).dtype.kind in "biuf"
            return [(one, other)] if is_alike and one in operands and other in operands else None
        first, second = self._made.get(one), self._made.get(other)
        if first is None or second is None or first.operation != second.operation:
            return None
        needed = Equal()
        for pair in zip(first.operands, second.operands, strict=True):
            if (way := self._unified(*pair, operands)) is None:
                return None
            needed += way
        return needed

    def run(self, body: Body) -> list[Term]:
        for node in body.nodes:
            self.step(node)
        return list(map(self.of, body.results))

    def step(self, node: Node) -> None:
        """Names the node's results. One that gets no name is a symbol of its own."""
        terms: Sequence[Term]
        if isinstance(node, Eqn):
            terms = self._computed(node)
        elif isinstance(node, Update):
            terms = [self.of(node.target) if self._changes_nothing(node) else object()]
        elif isinstance(node, Branching):
            each = zip(*(self.fork().run(body) for body in node.bodies), strict=True)
            terms = [first if all(t == first for t in rest) else object() for first, *rest in each]
        elif isinstance(node, Loop):
            inner, symbols = self.fork(), [object() for _ in (*node.carries, *node.rows)]
            inner.bind((*node.carries, *node.rows), symbols)
            steps = zip(node.initial, symbols, inner.run(node.body), strict=False)
            terms = [self.of(first) if new is old else object() for first, old, new in steps]
        else:
            terms = []
        self.bind(node.outvars, [*terms, *(object() for _ in node.outvars[len(terms) :])])

    def _computed(self, eqn: Eqn) -> list[Term]:
        name, operands = eqn.primitive.name, list(map(self.of, eqn.invars))
        pairs = list(zip(eqn.invars, operands, strict=True))
        self._uniform.update(term for atom, term in pairs if size_of(atom) == 1)
        if name in IDENTITIES or only_reshapes(eqn):
            return operands
        if name in VIEWS and self._is_uniform(operands[0]):
            return operands * len(eqn.outvars)
        if name in _RELATIONS and all(isinstance(each, _Integer) for each in operands):
            return [getattr(operator, name)(*operands)]
        if name == "not" and isinstance(operands[0], bool):
            return [not operands[0]]
        if name == "select_n" and isinstance(operands[0], bool):
            return [operands[1:][-1 if operands[0] else 0]]
        if name == "select_n" and len(set(operands[1:])) == 1:
            return operands[1:2]
        if name in ("and", "or"):
            for one, other in ((0, 1), (1, 0)):
                if operands[one] is (name == "or"):
                    return [operands[one]]
                is_whole = shape_of(eqn.invars[other]) in ((), shape_of(eqn.outvars[0]))
                if isinstance(operands[one], bool) and is_whole:
                    return [operands[other]]
        types, terms = _types(*eqn.invars), []
        if name in ELEMENTWISE:  # it does the same for a scalar as for the array that that fills
            types = tuple(aval_of(x).dtype if self._is_uniform(t) else _types(x) for x, t in pairs)
        for position in range(len(eqn.outvars)):
            operation = name, position, types, *eqn.params.items()
            terms.append(self._interned.setdefault((operation, *operands), object()))
            self._made[terms[-1]] = _Made(eqn, operands, operation)
        if name in ELEMENTWISE and all(map(self._is_uniform, operands)):
            self._uniform.update(terms)
        return terms

    def _is_uniform(self, term: Term) -> bool:
        return isinstance(term, bool | _Integer) or term in self._uniform

    def _definition(self, term: Term) -> tuple[str, Sequence[Term]]:
        made = self._made.get(term)
        return (made.eqn.primitive.name, made.operands) if made else ("", ())

    def _conjuncts(self, term: Term) -> list[Term]:
        name, operands = self._definition(term)
        if name == "and":
            return [part for operand in operands for part in self._conjuncts(operand)]
        return [] if term is True else [term]

    def _changes_nothing(self, update: Update) -> bool:
        """Whether it writes back the window that was read from the same place."""
        eqn, operands = update.eqn, list(map(self.of, update.eqn.invars))
        read = self._made.get(operands[1 if eqn.primitive.name == "dynamic_update_slice" else 2])
        if update.combine or read is None or read.operands[:1] != operands[:1]:
            return False
        source, target = self._window(read), self._window(_Made(eqn, operands))
        if (
            source is None
            or target is None
            or shape_of(read.eqn.invars[0]) != shape_of(update.target)
        ):
            return False
        return source[:2] == target[:2] and (target.drops or not source.drops)

    def _window(self, access: _Made) -> _Window | None:
        eqn, name = access.eqn, access.eqn.primitive.name
        if name in ("dynamic_slice", "dynamic_update_slice"):
            is_read = name == "dynamic_slice"
            starts = dict(enumerate(access.operands[1 if is_read else 2 :]))
            sizes, drops = shape_of(eqn.outvars[0] if is_read else eqn.invars[1]), False
        elif name in ("gather", "scatter"):
            indexing, indices = indexing_of(eqn), access.operands[1]
            joined, parts = self._definition(indices)
            components = parts if joined == "concatenate" else [indices]
            lanes = enumerate(shape_of(indexing.indices)[:-1])
            is_one = all(n == 1 or axis in indexing.batching.values() for axis, n in lanes)
            if not is_one or len(components) != len(indexing.indexed):
                return None
            starts, drops = dict(zip(indexing.indexed, components, strict=True)), indexing.drops
            whole = enumerate(zip(indexing.window, shape_of(indexing.operand), strict=True))
            sizes = tuple(n if axis in indexing.batching else own for axis, (own, n) in whole)
        else:
            return None
        positions = {axis: self._position(start) for axis, start in starts.items()}
        return _Window({a: at for a, at in positions.items() if at != _Integer(0)}, sizes, drops)

    def _position(self, index: Term) -> Term:
        """The index whatever its width. JAX narrows some to 32 bits, before or after wrapping."""
        name, operands = self._definition(index)
        if name not in ("convert_element_type", "select_n", "lt", "add"):
            return index
        eqn = self._made[index].eqn
        allowed = ("int32", "int64", *["bool"] * (name != "convert_element_type"))
        if not all(aval_of(atom).dtype.name in allowed for atom in (*eqn.invars, *eqn.outvars)):
            return index
        inner = tuple(map(self._position, operands))
        return inner[0] if name == "convert_element_type" else (name, *inner)


def _types(*atoms: Atom) -> Hashable:
    return tuple((shape_of(atom), aval_of(atom).dtype) for atom in atoms)
