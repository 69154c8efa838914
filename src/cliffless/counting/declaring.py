"""Calling a function so that its operations carry a declared cost, under any transformation."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.custom_derivatives import SymbolicZero

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Jaxpr, Var
from cliffless.compat.sources import hide_from_locations
from cliffless.counting.marking import marked
from cliffless.counting.marks import Mark
from cliffless.counting.model.control import holds
from cliffless.jaxpr.atoms import is_array

R = TypeVar("R")

_CUSTOM_VJPS = {"custom_vjp_call", "call_hi_primitive"}

hide_from_locations(__file__)


def call_declared(thunk: Callable[[], R], make_mark: Callable[[], Mark | None]) -> R:
    """Outside a jit there is no module to mark, and `thunk` is only called."""
    if not jaxprs.is_staging() or (mark := make_mark()) is None:
        return thunk()
    jaxpr, rebuild = _traced(thunk)
    return rebuild(_call_marked(jaxpr, mark))


def _traced(thunk: Callable[[], R]) -> tuple[Jaxpr, Callable[[Sequence[Any]], R]]:
    """Its jaxpr, whose constants are all that it reads, and how to make its result from that one's.

    Arguments and results that are not traced stay as they are, so they need not be arrays.
    """
    leaves: list[Any] = []
    trees: list[Any] = []

    def traced_results() -> list[Any]:
        flat, tree = jax.tree.flatten(thunk())
        trees.append(tree)
        leaves.extend(None if _is_traced(leaf) else leaf for leaf in flat)
        return [*filter(_is_traced, flat)]

    def rebuild(results: Sequence[Any]) -> R:
        remaining = iter(results)
        return trees[0].unflatten([next(remaining) if leaf is None else leaf for leaf in leaves])

    return jax.make_jaxpr(traced_results)(), rebuild


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _with_mark(jaxpr: Jaxpr, mark: Mark, results: int | None = None) -> Jaxpr:
    """On the way to its first `results`. Under `jax.checkpoint`, residuals are only recomputed."""
    return jaxprs.with_eqns(jaxpr, marked(jaxpr.eqns, jaxpr.outvars[:results], mark))


def _call_marked(jaxpr: Jaxpr, mark: Mark) -> Sequence[Any]:
    """JAX would copy a mark to the derivative's operations, so each pass is traced by itself."""
    constants = list(jaxpr.consts)
    if not all(map(is_array, jaxpr.constvars)):  # a reference, which a custom rule cannot take
        return jaxprs.evaluate(_with_mark(jaxpr, mark), constants)
    plain, with_mark = map(jaxprs.without_constants, (jaxpr, _with_mark(jaxpr, mark)))

    def call(*values: Any) -> Sequence[Any]:
        return jaxprs.evaluate(with_mark, values)

    def forward(split: Callable[..., Any], values: Sequence[Any], moving: list[int]) -> Any:
        def of_moving(*changed: Any) -> Sequence[Any]:
            new = dict(zip(moving, changed, strict=True))
            return jaxprs.evaluate(plain, [new.get(i, old) for i, old in enumerate(values)])

        traced, rebuild = _traced(lambda: split(of_moving, *(values[i] for i in moving)))
        return rebuild(jaxprs.evaluate(_with_mark(traced, mark, len(plain.outvars)), traced.consts))

    # What a `custom_vjp` linearises to cannot be batched, as a `custom_jvp`'s rule may be.
    differentiable = _in_reverse if holds(jaxpr, _CUSTOM_VJPS) else _in_both_modes
    return differentiable(call, forward)(*constants)


def _in_both_modes(call: Callable[..., Any], forward: Callable[..., Any]) -> Callable[..., Any]:
    def derivative(values: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not SymbolicZero]
        results, linear = forward(jax.linearize, values, moving)
        return results, _tangents(linear, [tangents[i] for i in moving], results)

    custom = jax.custom_jvp(call)
    custom.defjvp(derivative, symbolic_zeros=True)
    return custom


def _in_reverse(call: Callable[..., Any], forward: Callable[..., Any]) -> Callable[..., Any]:
    def start(*primals: Any) -> Any:
        moving = [i for i, primal in enumerate(primals) if primal.perturbed]
        results, pull_back = forward(jax.vjp, [primal.value for primal in primals], moving)
        return results, (pull_back, tuple(() if primal.perturbed else None for primal in primals))

    def finish(residuals: Any, cotangents: Sequence[Any]) -> Any:
        pull_back, places = residuals
        slopes = iter(pull_back([*map(jaxprs.instantiated, cotangents)]))
        return tuple(None if place is None else next(slopes) for place in places)

    custom = jax.custom_vjp(call)
    custom.defvjp(start, finish, symbolic_zeros=True)
    return custom


def _tangents(linear: Callable[..., Any], given: list[Any], results: Sequence[Any]) -> list[Any]:
    """A result that does not move says so, or JAX would differentiate all that uses it."""
    jaxpr = jax.make_jaxpr(linear)(*given)
    moves = set(jaxpr.invars[len(jaxpr.invars) - len(given) :])
    for eqn in jaxpr.eqns:
        if any(isinstance(atom, Var) and atom in moves for atom in eqn.invars):
            moves.update(eqn.outvars)
    return [
        tangent
        if isinstance(var, Var) and var in moves
        else SymbolicZero(jax.typeof(result).to_tangent_aval())
        for var, tangent, result in zip(jaxpr.outvars, linear(*given), results, strict=True)
    ]
