"""Making equations alike that differ only in constants which a scan could pass them.

    cond(p, lambda: h + 3), cond(p, lambda: h + 4)   ->   cond(p, f, 3), cond(p, f, 4)
    ref[0:8], ref[8:16]                              ->   ref[ds(0, 8)], ref[ds(8, 8)]

A call is opened instead, which shows its constants as operands.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial

import jax
import numpy as np

from cliffless.compat import jaxprs, references
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Literal, Var
from cliffless.jaxpr.atoms import identity_of, shape_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.calls import flatten, inlinable_body
from cliffless.jaxpr.compare import Structure, is_contiguous_slice, recurring
from cliffless.jaxpr.dataflow import fold_copies, variables
from cliffless.jaxpr.scans import Scan
from cliffless.jaxpr.walk import subjaxprs
from cliffless.passes.forms import FEWEST_STEPS

_TAKE_OPERANDS = {"cond", "scan", "while", "remat2"}
_DEEPEST_CALL = 4

Column = Sequence[Atom]  # an operand's value in each of the equations


class _Unlike(Exception):
    """The equations differ where no operand can be added."""


def with_constants_lifted(jaxpr: Jaxpr, *, moves_slices: bool) -> Jaxpr:
    """Makes hidden constants operands. With `moves_slices`, a slice's start is one too."""
    eqns = jaxpr.eqns
    for _ in range(_DEEPEST_CALL):
        groups = _near_twins(eqns)
        recomputed = {eqn for group in groups for eqn in group if _is_recomputation(eqn)}
        eqns = (
            [
                new
                for eqn in eqns
                for new in (_behind_a_barrier(eqn, jaxpr) if eqn in recomputed else [eqn])
            ]
            if recomputed
            else eqns
        )
        groups = _near_twins(eqns) if recomputed else groups
        calls = {eqn for group in groups for eqn in group if inlinable_body(eqn) is not None}
        if not calls:
            break
        eqns = list(flatten(eqns, lambda call, _, calls=calls: call in calls))  # type: ignore[misc]
    new: dict[Eqn, Eqn] = {}
    for group in groups:
        new.update(zip(group, made_alike(group, moves_slices=moves_slices), strict=True))
    if eqns is jaxpr.eqns and not new:
        return jaxpr
    return jaxprs.with_eqns(jaxpr, fold_copies([new.get(eqn, eqn) for eqn in eqns], jaxpr.outvars))


def made_alike(eqns: Sequence[Eqn], *, moves_slices: bool) -> Sequence[Eqn]:
    """For equations that differ only in constants. They are returned as they are if it cannot."""
    try:
        return _Lifter(moves_slices).alike(eqns)
    except _Unlike:
        return eqns


def _is_recomputation(eqn: Eqn) -> bool:
    return eqn.primitive.name == "remat2" and eqn.params["differentiated"] and not eqn.effects


def _behind_a_barrier(remat: Eqn, jaxpr: Jaxpr) -> list[Eqn]:
    """As JAX lowers it: a barrier keeps XLA from sharing its work with the forward pass."""
    out, arguments = Builder(remat), {*jaxpr.constvars, *jaxpr.invars}
    computed = [var for var in variables(remat.invars) if var not in arguments]
    hidden = dict(
        zip(
            computed,
            out.apply_many(lambda *xs: jax.lax.optimization_barrier(xs), *computed),
            strict=True,
        )
    )
    operands = [hidden.get(atom, atom) if isinstance(atom, Var) else atom for atom in remat.invars]
    return [
        *out.eqns,
        remat.replace(invars=operands, params={**remat.params, "differentiated": False}),
    ]


def _near_twins(eqns: Sequence[Eqn]) -> list[list[Eqn]]:
    """Groups of equations that are the same but for their constants, and not wholly the same."""
    holders = [
        eqn for eqn in eqns if references.is_access(eqn) or any(True for _ in subjaxprs(eqn))
    ]
    loose, exact = Structure(any_constants=True), Structure()
    groups: dict[Hashable, list[Eqn]] = defaultdict(list)
    for eqn in itertools.compress(holders, recurring(holders, FEWEST_STEPS)):
        reference = id(eqn.invars[0]) if references.is_access(eqn) else None
        groups[loose.operation(eqn), reference].append(eqn)
    return [
        group
        for group in groups.values()
        if len(group) >= FEWEST_STEPS and len(set(map(exact.operation, group))) > 1
    ]


class _Lifter:
    def __init__(self, moves_slices: bool) -> None:
        self._moves_slices, self._exact = moves_slices, Structure()

    def alike(self, eqns: Sequence[Eqn]) -> list[Eqn]:
        """Each with the same parameters, and what it alone had as further operands."""
        if len(set(map(self._exact.operation, eqns))) == 1:
            return list(eqns)
        first, name = eqns[0], eqns[0].primitive.name
        if references.is_access(first):
            starts = np.array([references.static_starts(eqn) for eqn in eqns])
            moving = (starts != starts[0]).any(axis=0).tolist()
            return [references.with_dynamic_starts(eqn, moving) for eqn in eqns]
        if name not in _TAKE_OPERANDS:
            raise _Unlike
        merged = [self._merge(bodies) for bodies in zip(*map(subjaxprs, eqns), strict=True)]
        bodies = [
            jaxprs.rebuilt(
                body, [*_own_or_unused(merged, position), *body.invars], body.outvars, body.eqns
            )
            for position, (body, _) in enumerate(merged)
        ]
        columns = [column for _, lifted in merged for column in lifted.values()]
        return [
            _with_operands(eqn, bodies, [column[i] for column in columns])
            for i, eqn in enumerate(eqns)
        ]

    def _merge(self, bodies: Sequence[Jaxpr]) -> tuple[Jaxpr, dict[Var, Column]]:
        """One body for them all, and the values of the new variables that it reads."""
        constants = {
            var: value for body in bodies for var, value in jaxprs.constants_of(body).items()
        }
        lifted: dict[Var, Column] = {}

        def operand(atoms: Column) -> Atom:
            if isinstance(atoms[0], Var) and atoms[0] not in constants:
                return atoms[0]
            values = [a if isinstance(a, Literal) else Literal(constants[a], a.aval) for a in atoms]
            if len(set(map(identity_of, values))) == 1:
                return values[0]
            lifted[var := Var(atoms[0].aval)] = values
            return var

        eqns: list[Eqn] = []
        opened = [list(flatten(body.eqns, lambda *_: True)) for body in bodies]
        for column in zip(*opened, strict=True):
            if (
                is_contiguous_slice(column[0])
                and len({e.params["start_indices"] for e in column}) > 1
            ):
                if not self._moves_slices:
                    raise _Unlike
                starts = zip(*(eqn.params["start_indices"] for eqn in column), strict=True)
                corner = [operand([*map(jaxprs.index_literal, each)]) for each in starts]
                out, result = Builder(column[0]), column[0].outvars[0]
                array = operand([eqn.invars[0] for eqn in column])
                out.define(result, out.apply(partial(_window, shape_of(result)), array, *corner))
                eqns += out.eqns
            else:
                same = self.alike(column)
                operands = map(operand, zip(*(eqn.invars for eqn in same), strict=True))
                eqns.append(same[0].replace(invars=list(operands)))
        results = [*map(operand, zip(*(body.outvars for body in bodies), strict=True))]
        return jaxprs.rebuilt(bodies[0], bodies[0].invars, results, eqns), lifted


def _window(size: tuple[int, ...], array: jax.Array, *corner: jax.Array) -> jax.Array:
    return jax.lax.dynamic_slice(array, corner, size, allow_negative_indices=False)


def _own_or_unused(merged: Sequence[tuple[Jaxpr, dict[Var, Column]]], position: int) -> list[Var]:
    """Every body of an equation takes all the new operands."""
    return [
        var if index == position else Var(var.aval)
        for index, (_, lifted) in enumerate(merged)
        for var in lifted
    ]


def _with_operands(eqn: Eqn, bodies: list[Jaxpr], extra: list[Atom]) -> Eqn:
    name, old, params = eqn.primitive.name, eqn.invars, dict(eqn.params)
    if name == "cond":
        return eqn.replace(
            invars=[old[0], *extra, *old[1:]], params=params | {"branches": tuple(bodies)}
        )
    if name == "scan":
        scan = Scan(eqn)
        invariants, carries, sequences = scan.split_inputs(old)
        operands = [*extra, *invariants], carries, sequences
        new = jaxprs.scan_eqn(
            bodies[0], operands, eqn.outvars, length=scan.length, reverse=scan.reverse, like=eqn
        )
        return Scan(new).with_unroll(params["unroll"])
    if name == "while":
        split = params["cond_nconsts"]
        params.update(cond_jaxpr=bodies[0], cond_nconsts=split + len(extra))
        params.update(body_jaxpr=bodies[1], body_nconsts=params["body_nconsts"] + len(extra))
        return eqn.replace(invars=[*extra, *old[:split], *extra, *old[split:]], params=params)
    if isinstance(params["prevent_cse"], tuple):
        params["prevent_cse"] = (False,) * len(extra) + params["prevent_cse"]
    return eqn.replace(invars=[*extra, *old], params=params | {"jaxpr": bodies[0]})
