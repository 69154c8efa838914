"""Freeing the members of a batch from a while loop that runs until none of them wants to go on.

    while any(wants(state)) and step < limit:          while active and step < limit:
        state = where(active, new(state), state)   ->      state = where(active, new(state), state)
        active = active & wants(state)                     active = active & wants(state)

Equinox writes its loops so under `vmap`, and people do by hand. The `any` ties the members
together. Without it they are lanes, and a group of them stops when its own have finished.

Preconditions, which `Terms` shows for one member:
1. Once its flag is off, that stays off, and every result that is used stays as it is.
2. While its flag is on, it wants to go on. So it is never stopped by the others.
3. Nothing else ties the members (`Lanes`).

The outermost loop may run in *rounds*, between which XLA tests it as it is written. That stands in
for what cannot be shown of 2 without knowing the operands. XLA also works out each `any(carry)`
that a step asks for, as Diffrax's does while some member is at its first step. A round is one step
while that may change, and then all the rest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple, cast

import numpy as np
from jax import lax

from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.program import Body, Branching, Loop, every_node, name_of
from cliffless.codegen.lower.pruning import prune
from cliffless.codegen.lower.terms import Equal, Terms
from cliffless.compat.jaxprs import Atom, Eqn, Var, array_literal, aval_of
from cliffless.jaxpr.atoms import shape_of, size_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.dataflow import variables


class Rounds(NamedTuple):
    """What XLA has to run around a kernel that takes one round.

    Attributes:
        before: The equations that make `initial`.
        carries: The operands that hold the state when a round starts.
        test: The loop's test as it is written, as a function of these `tested` variables.
        equal: Operands that have to be equal for a round to be the last.
        active: The position of the flags among them.
        asked: The operand that is `any` of a carry, by that carry's position.
        is_last: The operand that says that those will not change.
        results: The region's results, in terms of the kernel's.
    """

    before: Sequence[Eqn]
    initial: Sequence[Atom]
    carries: Sequence[Var]
    test: Body
    tested: Sequence[Var]
    equal: Equal
    active: int
    asked: dict[int, Var]
    is_last: Var
    results: Sequence[Atom]


@dataclass
class Untied:
    """The flags on which loops now run, and the `rounds` if the outermost needs them."""

    flags: list[Atom]
    rounds: Rounds | None = None

    def holds_in(self, lanes: Lanes) -> bool:
        """Precondition 3. If it fails, the program has to be opened again."""
        return all(size == 1 for flag in self.flags for size in lanes.own_shape(flag))


class _Test(NamedTuple):
    """A test that is `any(wants)` and some `others`, which are scalars."""

    reduction: Eqn
    wants: Atom
    others: list[Atom]


class _Proof(NamedTuple):
    loop: Loop
    test: _Test
    active: Atom
    held: set[Var]
    is_whole: bool
    equal: Equal


def untie(body: Body) -> Untied | None:
    """Rewrites every such loop of an opened region, or none."""
    loops = [node for node in every_node(body.nodes) if isinstance(node, Loop)]
    if not (tests := {loop: test for loop in loops if (test := _test_of(loop))}):
        return None
    proofs: list[_Proof | None] = []
    _prove_all(body, Terms(), tests, proofs, set(body.outer()))
    found = [
        proof for proof in proofs if proof and (proof.is_whole or _may_take_rounds(proof, body))
    ]
    if len(found) < len(tests):
        return None
    untied = Untied([proof.active for proof in found])
    for proof in found:
        asked = _asked(proof) if _may_take_rounds(proof, body) else {}
        if asked or not proof.is_whole:
            untied.rounds = _in_rounds(body, proof, asked)
        else:
            _set_test(proof, lambda active: active, proof.active)
    prune(body)
    return untied


def _may_take_rounds(proof: _Proof, body: Body) -> bool:
    assert proof.loop.test is not None
    is_plain = all(isinstance(node, Eqn) for node in proof.loop.test.nodes)
    return (
        is_plain
        and proof.loop is body.loop
        and any(proof.active is var for var in proof.loop.carries)
    )


def _test_of(loop: Loop) -> _Test | None:
    if loop.test is None or shape_of(loop.test.results[0]):
        return None
    makers = {var: node for node in loop.test.nodes for var in node.outvars}
    pending, others, found = [*loop.test.results], [], []
    for atom in pending:  # it grows meanwhile
        maker: Any = makers.get(atom) if isinstance(atom, Var) else None
        inner: Any = makers.get(maker.invars[0]) if name_of(maker) == "not" else None
        if name_of(maker) == "and":
            pending += maker.invars
        elif name_of(maker) == "reduce_or" and size_of(maker.invars[0]) > 1:
            found.append((maker, maker.invars[0]))
        elif name_of(inner) == "reduce_and" and size_of(inner.invars[0]) > 1:
            unfinished = Builder(inner)
            found.append((inner, unfinished.apply(lax.bitwise_not, inner.invars[0])))
            loop.test.nodes += unfinished.eqns
        else:
            others.append(atom)
    return _Test(*found[0], others) if len(found) == 1 else None


def _prove_all(
    body: Body,
    terms: Terms,
    tests: dict[Loop, _Test],
    proofs: list[_Proof | None],
    operands: set[Var],
) -> None:
    for node in body.nodes:
        if isinstance(node, Loop) and node in tests:
            readers = (other.invars for other in body.nodes if other is not node)
            used = set(variables([*body.results, *(atom for each in readers for atom in each)]))
            proofs.append(_proof(node, tests[node], terms, used, operands))
        for inner in node.bodies if isinstance(node, Loop | Branching) and all(proofs) else ():
            _prove_all(inner, terms.fork(), tests, proofs, operands)
        terms.step(node)


def _proof(
    loop: Loop, test: _Test, outside: Terms, used: set[Var], operands: set[Var]
) -> _Proof | None:
    def tested(terms: Terms, carries: Sequence[Any], *atoms: Atom) -> list[Any]:
        assert loop.test is not None
        (terms := terms.fork()).bind(loop.carries, carries)
        return terms.run(Body(loop.test.nodes, list(atoms)))

    def stepped(active: Atom, truth: bool) -> tuple[Terms, list[Any]]:
        (terms := outside.fork()).assume(tested(outside, loop.carries, active)[0], truth)
        return terms, terms.run(loop.body)

    like = aval_of(test.wants).shape, np.dtype(bool)
    flags = [var for var in loop.carries if (shape_of(var), aval_of(var).dtype) == like]
    for active in (*flags, test.wants):
        off, new = stepped(active, False)
        held = {var for var, term in zip(loop.carries, new, strict=True) if term == off.of(var)}
        pairs = zip(loop.carries, loop.outvars, strict=True)
        keeps_results = all(carry in held for carry, result in pairs if result in used)
        if keeps_results and tested(off, new, active)[0] is False:
            if active is test.wants:
                return _Proof(loop, test, active, held, True, [])
            on, new = stepped(active, True)
            flag, wish = tested(on, new, active, test.wants)
            if (equal := on.implies(flag, wish, operands)) is not None:
                first = tested(outside, list(map(outside.of, loop.initial)), active, test.wants)
                return _Proof(
                    loop, test, active, held, not equal and outside.implies(*first) == [], equal
                )
    return None


def _asked(proof: _Proof) -> dict[int, Eqn]:
    """The steps' `any` of each carry that, like the flag, can only go off."""
    loop, found = proof.loop, {}
    for node in loop.body.nodes:
        if isinstance(node, Eqn) and name_of(node) == "reduce_or" and not shape_of(node.outvars[0]):
            carry = node.invars[0]
            is_flag = shape_of(carry) == shape_of(proof.active)
            if isinstance(carry, Var) and carry in proof.held and is_flag:
                (terms := Terms()).assume(carry, False)
                if terms.run(loop.body)[position := loop.carries.index(carry)] is False:
                    found[position] = node
    return found


def _set_test(proof: _Proof, goes_on: Callable[..., Any], *operands: Atom) -> None:
    def whole(count: int, *values: Any) -> Any:
        flags = goes_on(*values[count:])
        return reduce(lambda x, y: x & lax.broadcast(y, x.shape), values[:count], flags)

    out, others = Builder(proof.test.reduction), proof.test.others
    result = out.apply(partial(whole, len(others)), *others, *operands)
    assert proof.loop.test is not None
    proof.loop.test = Body([*proof.loop.test.nodes, *out.eqns], [result])


def _in_rounds(body: Body, proof: _Proof, asked: dict[int, Eqn]) -> Rounds:
    loop, no, yes = proof.loop, array_literal(np.array(False)), array_literal(np.array(True))
    has_stepped, is_last = Var(no.aval), Var(no.aval)
    rounds = Rounds(
        [node for node in body.nodes if isinstance(node, Eqn)],
        loop.initial,
        [Var(carry.aval) for carry in loop.carries],
        cast(Body, loop.test),
        loop.carries,
        proof.equal,
        next(i for i, carry in enumerate(loop.carries) if carry is proof.active),
        {position: eqn.outvars[0] for position, eqn in asked.items()},
        is_last,
        body.results,
    )

    def goes_on(active: Any, is_last: Any, has_stepped: Any) -> Any:
        is_last, is_first = (lax.broadcast(x, active.shape) for x in (is_last, ~has_stepped))
        return is_first | (active & is_last)

    _set_test(proof, goes_on, proof.active, is_last, has_stepped)
    nodes = [node for node in loop.body.nodes if node not in asked.values()]
    loop.body = Body(nodes, [*loop.body.results, yes])
    loop.carries, loop.initial = [*loop.carries, has_stepped], [*rounds.carries, no]
    body.results, loop.outvars = [*loop.outvars], [*loop.outvars, Var(no.aval)]
    return rounds
