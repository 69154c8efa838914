"""The loop that XLA runs around a kernel whose lanes meet between rounds. See `untying`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from cliffless.codegen.lower.untying import Rounds
from cliffless.codegen.region import Region
from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Literal, Var
from cliffless.counting.tree import ROUNDS
from cliffless.jaxpr.build import Builder, inline
from cliffless.jaxpr.dataflow import variables


def in_rounds(loop: Eqn, region: Region, rounds: Rounds, call: Eqn) -> list[Eqn]:
    """The equations that define the region's results, by calling the kernel until it is done."""
    out, count = Builder(loop), len(rounds.carries)
    out.eqns += rounds.before
    tests, steps = loop.params["cond_nconsts"], loop.params["body_nconsts"]
    tested = [*loop.invars[:tests], *loop.invars[tests + steps :]]
    (starts,) = inline(loop.params["cond_jaxpr"], tested, out.eqns)
    own = {*rounds.carries, *rounds.asked.values(), rounds.is_last}
    fixed = [var for var in dict.fromkeys(variables(call.invars)) if var not in own]
    kernel = jaxprs.alone(call)

    def run(goes_on: Any, *values: Any) -> Sequence[Any]:
        def one_round(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            carries, is_last = state[1], jnp.array(True)
            known = dict(zip((*rounds.carries, *fixed), (*carries, *values[count:]), strict=True))
            for position, var in rounds.asked.items():
                known[var] = carries[position].any()
                is_last &= ~known[var] | (carries[position] & ~carries[rounds.active]).any()
            known[rounds.is_last] = is_last
            new = jaxprs.evaluate(kernel, [known[var] for var in kernel.jaxpr.invars])
            return ~is_last & new[count] & new[rounds.active].any(), [*new[:count]]

        with jax.named_scope(ROUNDS):
            return lax.while_loop(lambda state: state[0], one_round, (goes_on, [*values[:count]]))[1]

    finals = out.apply_many(run, starts, *rounds.initial, *fixed)
    final: dict[Var, Atom] = dict(zip(call.outvars, finals, strict=False))
    for var, value in zip(region.outputs, rounds.results, strict=True):
        out.define(var, value if isinstance(value, Literal) else final.get(value, value))
    return out.eqns
