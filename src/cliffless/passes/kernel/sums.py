"""The running sums in a scan's step that nothing else in it depends on, and what they need."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import jax
from jax import lax

from cliffless.compat.jaxprs import Atom, Eqn, Var, aval_of
from cliffless.jaxpr.atoms import shape_of
from cliffless.jaxpr.build import Builder, inline
from cliffless.jaxpr.dataflow import live_eqns, producers, variables
from cliffless.jaxpr.ops import ELEMENTWISE, JOINS, VIEWS
from cliffless.jaxpr.primitives import factor_axes
from cliffless.jaxpr.scans import Scan

_SUMMING = {"dot_general", "reduce_sum"}
_MOVING = VIEWS | JOINS


@dataclass(frozen=True)
class Sum:
    """One carry's share of the step, in two parts.

    Attributes:
        in_turn: What has to run step by step, and a product whose results are too large to store.
        terms: What that reads of each step.
        at_once: What makes the terms, for all steps together.
        needs: What that reads of each step: rows, and values of the main loop.
    """

    carry: Var
    in_turn: list[Eqn]
    terms: list[Var]
    at_once: list[Eqn]
    needs: list[Var]


class Step:
    """A scan's body with its calls opened. `carries` and `main` leave out the sums."""

    def __init__(self, scan: Scan) -> None:
        inputs = [Var(var.aval) for var in scan.body.invars]
        self.eqns: list[Eqn] = []
        results, self.stacked = scan.split_outputs(
            inline(scan.body, inputs, self.eqns, through_calls=True)
        )
        self.invariants, carries, self.rows = scan.split_inputs(inputs)
        self.operands = dict(zip(inputs, scan.eqn.invars, strict=True))
        self.following = dict(zip(carries, results, strict=True))
        self.finals = dict(zip(carries, scan.eqn.outvars, strict=False))
        self._sources = {var: frozenset([var]) for var in (*carries, *self.rows)}
        self._follow(self.eqns)
        unread = [carry for carry in carries if self._is_unread(carry)]
        shared = self._needed_without(unread)
        self.summed = [carry for carry in unread if self._sums_alone(carry, shared)]
        self.carries = [carry for carry in carries if carry not in self.summed]
        self.main = self._needed_without(self.summed)
        makers = producers(eqn for eqn in self.eqns if eqn not in self.main)
        self.eqns = [new for eqn in self.eqns for new in _with_factor_split(eqn, makers)]
        self._follow(self.eqns)

    def sum_of(self, carry: Var, free_rows: Collection[Var]) -> Sum:
        """A carry's sum, cut if possible where a value can replace one of the `free_rows`."""
        eqns = live_eqns(self.eqns, [self.following[carry]])
        in_turn = self._in_turn(carry, eqns)
        defined = {carry, *producers(in_turn)}
        read = dict.fromkeys(variables(atom for eqn in in_turn for atom in eqn.invars))
        terms = [var for var in read if var not in defined and self._sources_of([var])]
        kinds = set(map(_kind, free_rows))
        wanted, at_once = dict.fromkeys(terms), list[Eqn]()
        for eqn in reversed(eqns):
            if not wanted.keys().isdisjoint(eqn.outvars) and self._is_redone(eqn, kinds):
                at_once.insert(0, eqn)
                wanted = {var: None for var in wanted if var not in eqn.outvars}
                wanted |= dict.fromkeys(variables(eqn.invars))
        needs = [var for var in wanted if var not in self.invariants]
        return Sum(carry, in_turn, terms, at_once, needs)

    def _follow(self, eqns: Sequence[Eqn]) -> None:
        for eqn in eqns:
            self._sources |= dict.fromkeys(eqn.outvars, self._sources_of(eqn.invars))

    def _sources_of(self, atoms: Iterable[Atom]) -> frozenset[Var]:
        """The carries and rows that they depend on."""
        return frozenset().union(*(self._sources.get(var, ()) for var in variables(atoms)))

    def _results_without(self, carries: Collection[Var]) -> list[Atom]:
        return [*(x for carry, x in self.following.items() if carry not in carries), *self.stacked]

    def _needed_without(self, carries: Collection[Var]) -> set[Eqn]:
        return set(live_eqns(self.eqns, self._results_without(carries)))

    def _is_unread(self, carry: Var) -> bool:
        accumulates = carry in self._sources_of([self.following[carry]])
        return accumulates and carry not in self._sources_of(self._results_without([carry]))

    def _sums_alone(self, carry: Var, shared: set[Eqn]) -> bool:
        own = (eqn for eqn in live_eqns(self.eqns, [self.following[carry]]) if eqn not in shared)
        sums = (eqn for eqn in own if eqn.primitive.name in _SUMMING)
        return any(self._sources_of(eqn.invars) - {carry} for eqn in sums)

    def _in_turn(self, carry: Var, eqns: Sequence[Eqn]) -> list[Eqn]:
        products: set[Var] = set()  # and what follows from them entry by entry
        for eqn in (eqn for eqn in eqns if eqn not in self.main):
            name, follows = eqn.primitive.name, not products.isdisjoint(variables(eqn.invars))
            if name == "dot_general" or (follows and name in ELEMENTWISE | _MOVING):
                products.update(eqn.outvars)
        wanted, kept = set(variables([self.following[carry]])), list[Eqn]()
        is_term = set[Var]()
        for eqn in reversed(eqns):
            sources, result = self._sources_of(eqn.invars), eqn.outvars[0]
            is_product = result in products and result not in is_term
            if not wanted.isdisjoint(eqn.outvars) and (
                carry in sources or not sources or is_product
            ):
                kept.insert(0, eqn)
                wanted.update(variables(eqn.invars))
                is_term.update(variables(eqn.invars) if eqn.primitive.name == "dot_general" else ())
        return kept

    def _is_redone(self, eqn: Eqn, kinds: set[object]) -> bool:
        """Otherwise the main loop saves its result."""
        name, result = eqn.primitive.name, eqn.outvars[0]
        if not self._sources_of(eqn.invars):
            return True
        if any(var in variables(self.stacked) for var in eqn.outvars):
            return False
        if name in _MOVING:
            return True
        return _kind(result) not in kinds and (name in ELEMENTWISE or eqn not in self.main)


def _with_factor_split(split: Eqn, makers: Mapping[Var, Eqn]) -> list[Eqn]:
    """split(a @ b) -> a @ each of split(b). Weights that a step joins have such a gradient."""
    if split.primitive.name != "split":
        return [split]
    order, product = range(len(shape_of(split.invars[0]))), _maker(split, makers)
    if product is not None and product.primitive.name == "transpose":
        order, product = product.params["permutation"], _maker(product, makers)
    if product is None or product.primitive.name != "dot_general":
        return [split]
    along, params = order[split.params["axis"]], product.params
    axes = [next((a for a, b in kept.items() if b == along), None) for kept in factor_axes(product)]

    def pieces(*factors: jax.Array) -> list[jax.Array]:
        sizes = split.params["sizes"]
        parts = (
            [x] * len(sizes) if axis is None else lax.split(x, sizes, axis)
            for x, axis in zip(factors, axes, strict=True)
        )
        products = (lax.dot_general_p.bind(*pair, **params) for pair in zip(*parts, strict=True))
        return [lax.transpose(each, order) for each in products]

    out = Builder(product)
    for var, piece in zip(split.outvars, out.apply_many(pieces, *product.invars), strict=True):
        out.define(var, piece)
    return out.eqns


def _maker(eqn: Eqn, makers: Mapping[Var, Eqn]) -> Eqn | None:
    return makers.get(operand) if isinstance(operand := eqn.invars[0], Var) else None


def _kind(var: Var) -> object:
    return aval_of(var).dtype, *sorted(shape_of(var))
