"""Writing new equations."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Literal, Var
from cliffless.jaxpr.atoms import shape_of
from cliffless.jaxpr.primitives import called_jaxpr


class Builder:
    """Collects equations, which take their source line and configuration from `like`."""

    def __init__(self, like: Eqn) -> None:
        self.like = like
        self.eqns: list[Eqn] = []

    def constant(self, array: np.ndarray) -> Literal:
        with self.like.ctx.manager:
            return jaxprs.array_literal(array)

    def apply(self, function: Callable[..., Any], *operands: Atom) -> Atom:
        """Add the equations of a JAX function that has one result."""
        (result,) = self.apply_many(function, *operands)
        return result

    def apply_many(self, function: Callable[..., Any], *operands: Atom) -> list[Atom]:
        with self.like.ctx.manager:
            traced = jaxprs.trace(function, operands)
        first = len(self.eqns)
        results = inline(traced, operands, self.eqns)
        for eqn in self.eqns[first:]:
            eqn.source_info = self.like.source_info
        return results

    def variant(self, eqn: Eqn, operands: Sequence[Atom], result: Var, **changes: Any) -> Var:
        """Add `eqn` again, with other operands, another result and these parameters changed."""
        params = {**eqn.params, **changes}
        self.eqns.append(eqn.replace(invars=list(operands), outvars=[result], params=params))
        return result

    def reshape(self, operand: Atom, shape: tuple[int, ...]) -> Atom:
        if shape_of(operand) == shape:
            return operand
        return self.apply(lambda x: jax.lax.reshape(x, shape), operand)

    def stack(self, rows: Sequence[Atom]) -> Var:
        """Adds a stack directly, because tracing thousands of operands is slow."""
        stacked = Var(jaxprs.stacked_aval(len(rows), rows[0].aval))
        self.eqns.append(
            jaxprs.new_eqn(jaxprs.stack_p, rows, [stacked], {"axis": 0}, like=self.like)
        )
        return stacked

    def define(self, var: Var, value: Atom) -> None:
        """Make `var` hold `value`, so that its users need not change."""
        self.eqns.append(jaxprs.new_eqn(jax.lax.copy_p, [value], [var], {}, like=self.like))


def rewired(eqn: Eqn, operands: list[Atom], results: list[Var]) -> Eqn:
    """The equation on other operands. An effect on a Ref follows its variable."""
    effects = eqn.effects and jaxprs.moved_effects(eqn.effects, eqn.invars, operands)
    return eqn.replace(invars=operands, outvars=results, effects=effects)


def inline(
    jaxpr: Jaxpr, operands: Sequence[Atom], eqns: list[Eqn], *, through_calls: bool = False
) -> list[Atom]:
    """Append a copy of the jaxpr's equations, with fresh variables, and return its results."""
    names: dict[Var, Atom] = dict(zip(jaxpr.invars, operands, strict=True))
    names.update(
        (var, Literal(value, var.aval)) for var, value in jaxprs.constants_of(jaxpr).items()
    )

    def renamed(atoms: Sequence[Atom]) -> list[Atom]:
        return [atom if isinstance(atom, Literal) else names[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        called = called_jaxpr(eqn) if through_calls else None
        results: Sequence[Atom]
        if called is not None:
            results = inline(called, renamed(eqn.invars), eqns, through_calls=True)
        else:
            results = fresh = [Var(var.aval) for var in eqn.outvars]
            eqns.append(rewired(eqn, renamed(eqn.invars), fresh))
        names.update(zip(eqn.outvars, results, strict=True))
    return renamed(jaxpr.outvars)


def inlined_in_place_of(eqn: Eqn, body: Jaxpr) -> list[Eqn]:
    """The body's equations, reading the operands of `eqn` and defining its results."""
    out = Builder(eqn)
    for var, result in zip(eqn.outvars, inline(body, eqn.invars, out.eqns), strict=True):
        out.define(var, result)
    return out.eqns
