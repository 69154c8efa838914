"""Computing cheap residuals again in the backward pass.

JAX saves both `h` and `1 - h` for the gradient of `tanh`. Unrolled, XLA fuses the second into its
user and stores only the first. A scan would stack both.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Var, with_eqns
from cliffless.compat.sources import is_backward, origin_of
from cliffless.jaxpr.dataflow import live_eqns, variables
from cliffless.jaxpr.ops import ARITHMETIC, IDENTITIES, MATHS, VIEWS
from cliffless.passes.forms import FEWEST_STEPS

_CHEAP = (ARITHMETIC | IDENTITIES | VIEWS | {"iota", "dynamic_slice"}) - {"split", "unstack"}
_LONGEST_CHAIN = 4


def with_fewer_residuals(jaxpr: Jaxpr) -> Jaxpr:
    is_imported = origin_of(jaxpr.eqns[0]) is not None
    marked = (i for i, eqn in enumerate(jaxpr.eqns) if is_backward(eqn))
    first = _turning_point(jaxpr.eqns) if is_imported else next(marked, None)
    if first is None:
        return jaxpr
    forward, backward = jaxpr.eqns[:first], jaxpr.eqns[first:]
    saved = {var for eqn in backward for var in variables(eqn.invars)}
    recipes = _recipes(forward, saved, [*jaxpr.constvars, *jaxpr.invars])
    if saved.isdisjoint(recipes):
        return jaxpr

    eqns = list(forward)

    def again(atom: Atom) -> Atom:
        if not isinstance(atom, Var) or atom not in recipes:
            return atom
        operands, result = [again(x) for x in recipes[atom].invars], Var(atom.aval)
        eqns.append(recipes[atom].replace(invars=operands, outvars=[result]))
        return result

    for eqn in backward:
        if (is_imported or is_backward(eqn)) and any(
            var in recipes for var in variables(eqn.invars)
        ):
            eqn = eqn.replace(invars=[again(atom) for atom in eqn.invars])
        eqns.append(eqn)
    return with_eqns(jaxpr, live_eqns(eqns, jaxpr.outvars))


def _turning_point(eqns: Sequence[Eqn]) -> int | None:
    """A module does not say where a backward pass starts. It is where the most values are alive."""
    last_uses = {var: i for i, eqn in enumerate(eqns) for var in variables(eqn.invars)}
    changes = np.zeros(len(eqns) + 1, int)
    for i, eqn in enumerate(eqns):
        for var in filter(last_uses.__contains__, eqn.outvars):
            changes[i + 1] += 1
            changes[last_uses[var] + 1] -= 1
    alive = changes.cumsum()
    peak = int(alive.argmax())
    return peak if alive[peak] >= FEWEST_STEPS and 0.2 < peak / len(eqns) < 0.65 else None


def _kind(eqn: Eqn) -> Hashable:
    return eqn.primitive, eqn.source_info.traceback


def _recipes(forward: list[Eqn], saved: set[Var], inputs: list[Var]) -> dict[Var, Eqn]:
    """The values that a few cheap equations give from the inputs and from what is saved anyway.

    A value that is itself cheap to get is never counted on as saved. In a recurrence of cheap
    steps, some steps would then be saved and others not, and they would no longer be alike.
    """
    effort = dict.fromkeys(inputs, 0)  # in equations
    recipes = {}
    # A first step may not need what the others save. Saving it there too keeps the steps alike.
    kinds = {
        _kind(eqn) for eqn in forward if eqn.primitive.name in MATHS and eqn.outvars[0] in saved
    }
    for eqn in forward:
        operands = variables(eqn.invars)
        if eqn.primitive.name in MATHS and _kind(eqn) in kinds:
            effort[eqn.outvars[0]] = 0
        elif eqn.primitive.name not in _CHEAP:
            effort.update((var, 0) for var in eqn.outvars if var in saved)
        elif all(var in effort for var in operands):
            total = 1 + sum(effort[var] for var in operands)
            if total <= _LONGEST_CHAIN:
                effort[eqn.outvars[0]], recipes[eqn.outvars[0]] = total, eqn
    return recipes
