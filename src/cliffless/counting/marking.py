"""Putting a mark on the equation of a function that is likeliest to come through compiling."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Var
from cliffless.compat.sources import in_scope
from cliffless.counting.iterations import trips_of
from cliffless.counting.marks import ATTRIBUTE, Mark
from cliffless.counting.model.control import runs_of
from cliffless.counting.model.trips import Loop
from cliffless.jaxpr.atoms import is_array, size_of
from cliffless.jaxpr.dataflow import live_eqns
from cliffless.jaxpr.ops import PALLAS_KERNELS, work_of


class _Candidate(NamedTuple):
    """`path` has the position of each equation around it, and the jaxpr that is entered."""

    merit: tuple[float, ...]
    path: tuple[tuple[int, Jaxpr], ...]
    position: int
    runs: int


def with_mark(eqn: Eqn, mark: Mark) -> Eqn:
    return jaxprs.with_metadata(eqn, {ATTRIBUTE: str(mark)})


def marked(eqns: Sequence[Eqn], outputs: Sequence[Atom], mark: Mark) -> list[Eqn]:
    """The equations in the mark's scope, with one of them, at any depth, bearing it."""
    best = max(_candidates(eqns, outputs, 0, 1), key=lambda one: one.merit, default=None)
    if best is not None:
        eqns = _mark_at(eqns, best.path, best.position, replace(mark, runs=best.runs))
    return [in_scope(eqn, mark.scope) for eqn in eqns]


def _candidates(
    eqns: Sequence[Eqn], outputs: Sequence[Atom], depth: int, runs: int
) -> Iterator[_Candidate]:
    """A call to outside code is best, since the compiler leaves it alone.

    Failing that, what depends on the most inputs is batched whenever the function is, and is not
    hoisted out of a loop. Among those, the most work is the least likely to be simplified away.
    """
    live, inputs = set(live_eqns(eqns, outputs)), dict[Var, frozenset[Var]]()
    for position, eqn in enumerate(eqns):
        read = [inputs.get(a, frozenset([a])) for a in eqn.invars if isinstance(a, Var)]
        inputs.update(dict.fromkeys(eqn.outvars, used := frozenset().union(*read)))
        if eqn not in live:
            continue
        is_compiled_kernel = eqn.primitive.name in PALLAS_KERNELS and not eqn.params["interpret"]
        merit: tuple[float, ...]
        if (inner := runs_of(eqn)) is None or is_compiled_kernel:
            if eqn.outvars and is_array(eqn.outvars[0]) and size_of(eqn.outvars[0]):
                work = work_of(eqn)
                amount = work.flops + work.transcendentals if work else 0
                is_call = is_compiled_kernel or work is None
                merit = (
                    is_call,
                    bool(amount),
                    len(used),
                    runs > 0,
                    amount * runs,
                    -depth,
                    position,
                )
                yield _Candidate(merit, (), position, runs)
            continue
        trips = trips_of(Loop(eqn, None)) if eqn.primitive.name == "while" else inner.trips
        times = int(trips or 0) if inner.is_loop else 1
        for jaxpr in inner.jaxprs[: None if inner.is_choice else 1]:
            within = _candidates(jaxpr.eqns, jaxpr.outvars, depth + 1, runs * times)
            if best := max(within, key=lambda one: one.merit, default=None):
                merit = (*best.merit[:2], len(used), *best.merit[3:])
                yield best._replace(merit=merit, path=((position, jaxpr), *best.path))


def _mark_at(
    eqns: Sequence[Eqn], path: Sequence[tuple[int, Jaxpr]], position: int, mark: Mark
) -> list[Eqn]:
    changed = list(eqns)
    if not path:
        eqn = eqns[position]
        changed[position] = with_mark(eqn, replace(mark, elements=size_of(eqn.outvars[0])))
    else:
        at, jaxpr = path[0]
        inner = jaxprs.with_eqns(jaxpr, _mark_at(jaxpr.eqns, path[1:], position, mark))
        changed[at] = jaxprs.with_jaxpr_swapped(eqns[at], jaxpr, inner)
    return changed
