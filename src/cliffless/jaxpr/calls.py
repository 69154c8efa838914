"""Seeing through calls. XLA inlines them in any case, so opening one changes no result."""

from collections.abc import Callable, Iterator, Sequence

import jax

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Eqn, Jaxpr
from cliffless.compat.sources import as_inlined
from cliffless.compat.tags import Tag
from cliffless.jaxpr.build import inline
from cliffless.jaxpr.primitives import called_jaxpr


def inlinable_body(eqn: Eqn) -> Jaxpr | None:
    """The body of a call that means nothing more than its equations."""
    name = eqn.params.get("name")
    keeps_passes_out = type(name) is Tag and name.rewriter.disabled
    is_recomputation = eqn.primitive.name == "remat2" and eqn.params["differentiated"]
    return None if eqn.effects or keeps_passes_out or is_recomputation else called_jaxpr(eqn)


def distinct_eqns(jaxpr: Jaxpr, seen: set[Jaxpr] | None = None) -> Iterator[Eqn]:
    """The jaxpr's equations and those of its inlinable calls, with each body visited once."""
    seen = set() if seen is None else seen
    for eqn in jaxpr.eqns:
        yield eqn
        if (body := inlinable_body(eqn)) is not None and body not in seen:
            seen.add(body)
            yield from distinct_eqns(body, seen)


def flatten(eqns: Sequence[Eqn], opens: Callable[[Eqn, Jaxpr], bool]) -> Iterator[Eqn]:
    """The equations, with each inlinable call for which `opens(call, body)` replaced by its body.

    `opens` is asked only once the equations before the call have been yielded.
    """
    for call in eqns:
        body = inlinable_body(call)
        if body is None or not opens(call, body):
            yield call
            continue
        inner: list[Eqn] = []
        results = inline(body, call.invars, inner)
        for eqn in inner:
            eqn.source_info = as_inlined(eqn, call)
        yield from flatten(inner, opens)
        for var, result in zip(call.outvars, results, strict=True):
            yield jaxprs.new_eqn(jax.lax.copy_p, [result], [var], {}, like=call)
