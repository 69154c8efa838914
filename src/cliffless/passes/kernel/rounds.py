"""The loop that XLA runs around a kernel whose lanes meet between rounds. See `untying`."""

from collections.abc import Sequence
from typing import Any, cast

import jax.numpy as jnp
from jax import lax

from cliffless.codegen.lower.untying import Rounds
from cliffless.codegen.region import Region
from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Literal, Var
from cliffless.compat.sources import in_innermost_scope
from cliffless.counting.tree import ROUNDS
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.dataflow import variables


def in_rounds(loop: Eqn, region: Region, rounds: Rounds, call: Eqn) -> list[Eqn]:
    """The equations that define the region's results, by calling the kernel until it is done."""
    out, count = Builder(loop), len(rounds.carries)
    out.eqns += rounds.before
    test = jaxprs.new_jaxpr(
        rounds.test.outer(), rounds.test.results, cast(list[Eqn], rounds.test.nodes)
    )
    own = {*rounds.carries, *rounds.tested, *rounds.asked.values(), rounds.is_last}
    read = (
        *variables(call.invars),
        *test.jaxpr.invars,
        *(var for pair in rounds.equal for var in pair),
    )
    fixed = [var for var in dict.fromkeys(read) if var not in own]

    def run(*values: Any) -> Sequence[Any]:
        known = dict(zip(fixed, values[count:], strict=True))
        is_exact = jnp.array(
            [(_bits(known[a]) == _bits(known[b])).all() for a, b in rounds.equal], bool
        ).all()

        def evaluate(jaxpr: Jaxpr, more: dict[Var, Any]) -> Sequence[Any]:
            return jaxprs.evaluate(jaxpr, [(known | more)[var] for var in jaxpr.jaxpr.invars])

        def goes_on(state: tuple[Any, list[Any]]) -> Any:
            return ~state[0] & evaluate(test, dict(zip(rounds.tested, state[1], strict=True)))[0]

        def one_round(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            carries, is_last = state[1], is_exact
            given = dict(zip(rounds.carries, carries, strict=True))
            for position, var in rounds.asked.items():
                given[var] = carries[position].any()
                is_last &= ~given[var] | (carries[position] & ~carries[rounds.active]).any()
            new = evaluate(jaxprs.alone(call), given | {rounds.is_last: is_last})
            return is_last, [*new[:count]]

        return lax.while_loop(goes_on, one_round, (False, [*values[:count]]))[1]

    finals = out.apply_many(run, *rounds.initial, *fixed)
    final: dict[Var, Atom] = dict(zip(call.outvars, finals, strict=False))
    for var, value in zip(region.outputs, rounds.results, strict=True):
        out.define(var, value if isinstance(value, Literal) else final.get(value, value))
    return [in_innermost_scope(e, ROUNDS) if e.primitive.name == "while" else e for e in out.eqns]


def _bits(x: Any) -> Any:
    return x if x.dtype == bool else lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
