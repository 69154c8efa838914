"""Keeping the passes out of a function that opted out, wherever it was traced.

Its equations carry a named scope, which survives every transformation and needs no jit of its own.
Before the passes run, each run of them becomes a call for which all passes are disabled.
"""

import itertools
from contextlib import AbstractContextManager
from typing import Any

import jax

from cliffless.compat import jaxprs
from cliffless.compat.foreign import call_equation
from cliffless.compat.jaxprs import Eqn, Jaxpr
from cliffless.compat.sources import has_scope
from cliffless.compat.tags import Rewriter, Tag
from cliffless.counting.model.control import distinct_at_any_depth
from cliffless.jaxpr.atoms import is_array
from cliffless.jaxpr.build import inline
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import use_counts, variables
from cliffless.jaxpr.findings import Declined, Finding
from cliffless.jaxpr.sources import source_of
from cliffless.jaxpr.walk import Pass, apply_everywhere

NAME = "opt_out"
DETAIL = "the function opted out, so it runs as stock JAX"


class _Marker(str):
    is_in_use = False  # until then, no program has to be searched


def marking() -> AbstractContextManager[Any]:
    _Marker.is_in_use = True
    return jax.named_scope(_Marker("cliffless_opt_out"))


def is_used_in(jaxpr: Jaxpr) -> bool:
    return _Marker.is_in_use and any(map(_is_marked, distinct_at_any_depth(jaxpr)))


def fenced(jaxpr: Jaxpr, without_passes: Rewriter) -> tuple[Jaxpr, list[Finding]]:
    """Sets each function that opted out apart as a call, or raises `Declined`."""
    if not _Marker.is_in_use:
        return jaxpr, []
    name = Tag(NAME)
    name.rewriter = without_passes

    def fence(inner: Jaxpr, _: Context) -> tuple[Jaxpr, list[Finding]]:
        if not any(map(_is_marked, inner.eqns)):
            return inner, []
        uses, eqns, findings = use_counts(inner.eqns, inner.outvars), list[Eqn](), []
        for is_marked, group in itertools.groupby(inner.eqns, _is_marked):
            run = list(group)
            eqns += [_as_call(run, uses, name)] if is_marked else run
            findings += [Finding(NAME, False, source_of(run), DETAIL, "opt_out")] * is_marked
        return jaxprs.with_eqns(inner, eqns), findings

    only_outside = Pass(fence, lambda eqn, _: eqn.params.get("name") is not name)
    return apply_everywhere(NAME, only_outside, jaxpr, Context())


def _is_marked(eqn: Eqn) -> bool:
    return has_scope(eqn, _Marker)


def _as_call(run: list[Eqn], uses: Any, name: Tag) -> Eqn:
    defined, inside = [var for eqn in run for var in eqn.outvars], use_counts(run, ())
    inputs = list(dict.fromkeys(variables(atom for eqn in run for atom in eqn.invars)))
    inputs = list(itertools.filterfalse(set(defined).__contains__, inputs))
    outputs = [var for var in defined if uses[var] > inside[var]]
    if not all(map(is_array, outputs)):
        raise Declined(
            "opt_out", "a function that opted out returns a Ref or a token, so all of this is stock"
        )
    parameters, eqns = [jaxprs.Var(var.aval) for var in inputs], list[Eqn]()
    results = inline(jaxprs.new_jaxpr(inputs, outputs, run), parameters, eqns)
    body = jaxprs.new_jaxpr(parameters, results, eqns)
    return call_equation(name, body, inputs, outputs).replace(
        effects=jaxprs.moved_effects(body.effects, parameters, inputs),
        source_info=run[0].source_info,
    )
