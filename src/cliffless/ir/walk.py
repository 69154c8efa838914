"""Applying a pass to a jaxpr and to every jaxpr inside it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Eqn, Jaxpr
from cliffless.compat.tags import Tag
from cliffless.ir.atoms import shape_of
from cliffless.ir.context import Context
from cliffless.ir.findings import Finding
from cliffless.ir.primitives import CALLS
from cliffless.ir.sharding import SplitAxes, Splits, unknown_split

# A pass looks at one jaxpr's own equations. It returns the same object if it changed nothing.
Pass = Callable[[Jaxpr, Context], tuple[Jaxpr, list[Finding]]]

# Only these are entered: other primitives may restrict what their jaxprs hold.
_BODIES = {
    **{name: (parameter,) for name, parameter in CALLS.items()},
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "shard_map": ("jaxpr",),
}


def subjaxprs(eqn: Eqn) -> Iterator[Jaxpr]:
    for parameter in _BODIES.get(eqn.primitive.name, ()):
        value = eqn.params[parameter]
        yield from value if isinstance(value, tuple) else (value,)


def apply_everywhere(
    name: str, rewrite: Pass, jaxpr: Jaxpr, context: Context
) -> tuple[Jaxpr, list[Finding]]:
    """Rewrite from the outside in. A jaxpr that several calls share is rewritten once."""
    findings: list[Finding] = []
    done: dict[tuple[Jaxpr, Context], Jaxpr] = {}

    def visit(jaxpr: Jaxpr, context: Context) -> Jaxpr:
        if name in context.disabled:
            return jaxpr
        if (jaxpr, context) not in done:
            rewritten, found = rewrite(jaxpr, context)
            findings.extend(found)
            done[jaxpr, context] = _visit_inner(rewritten, context, visit)
        return done[jaxpr, context]

    return visit(jaxpr, context), findings


def _visit_inner(jaxpr: Jaxpr, context: Context, visit: Callable[[Jaxpr, Context], Jaxpr]) -> Jaxpr:
    eqns, changed, splits = list(jaxpr.eqns), False, None
    for index, eqn in enumerate(eqns):
        if eqn.primitive.name not in _BODIES:
            continue
        if splits is None and context.split_axes is not None:
            splits = Splits(jaxpr, context.split_axes)
        is_shard_map = eqn.primitive.name == "shard_map"
        with jaxprs.inside_shard_map(eqn) if is_shard_map else contextlib.nullcontext():
            new = {old: visit(old, _enter(eqn, old, context, splits)) for old in subjaxprs(eqn)}
        if any(after is not before for before, after in new.items()):
            params = {key: _swap(eqn.params[key], new) for key in _BODIES[eqn.primitive.name]}
            eqns[index], changed = eqn.replace(params={**eqn.params, **params}), True
    return jaxprs.with_eqns(jaxpr, eqns) if changed else jaxpr


def _swap(value: Any, new: dict[Jaxpr, Jaxpr]) -> Any:
    return tuple(new[old] for old in value) if isinstance(value, tuple) else new[value]


def _enter(eqn: Eqn, inner: Jaxpr, context: Context, splits: Splits | None) -> Context:
    primitive, tag = eqn.primitive.name, eqn.params.get("name")
    if primitive == "shard_map" and jaxprs.is_fully_manual(eqn):
        splits = None
    return replace(
        context,
        shardings=None,
        split_axes=None if splits is None else _inner_split_axes(eqn, inner, splits),
        donated=frozenset(),
        in_loop=context.in_loop or primitive in ("scan", "while"),
        disabled=context.disabled | tag.rewriter.disabled if type(tag) is Tag else context.disabled,
    )


def _inner_split_axes(eqn: Eqn, inner: Jaxpr, splits: Splits) -> tuple[SplitAxes, ...]:
    if inner is eqn.params.get("cond_jaxpr"):
        return tuple(map(unknown_split, inner.invars))
    axes = []
    # A `cond` and a `while` have extra operands at the front. A scan strips a leading axis.
    for outer, var in zip(
        eqn.invars[len(eqn.invars) - len(inner.invars) :], inner.invars, strict=True
    ):
        stripped = len(shape_of(outer)) - len(shape_of(var))
        axes.append(frozenset(axis - stripped for axis in splits[outer] if axis >= stripped))
    return tuple(axes)
