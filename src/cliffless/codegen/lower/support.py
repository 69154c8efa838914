"""Which equations a kernel can hold, what stands in for others, and which keep it out."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath

from cliffless.codegen import ir
from cliffless.codegen.lower import elementwise
from cliffless.codegen.lower.places import scalars_in
from cliffless.codegen.lower.translator import RULES
from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Eqn, Jaxpr, Literal, aval_of
from cliffless.compat.kernel_call import (
    fence_p,
    kernel_call_p,
    name_as_written,
    routine_p,
    strided_p,
)
from cliffless.compat.sources import call_stack, is_library, library_line
from cliffless.decompositions import restatements, routines, samplers, windows
from cliffless.decompositions.expansions import LINEAR_ALGEBRA, RANDOM, check_expands
from cliffless.jaxpr.atoms import is_array, size_of
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import live_eqns
from cliffless.jaxpr.findings import Declined, without_advice
from cliffless.jaxpr.ops import IDENTITIES, OPS, VIEWS, Kind, named, op_of
from cliffless.jaxpr.primitives import bodies_of, called_jaxpr, implementation

LOWERED = elementwise.SUPPORTED | VIEWS | named(Kind.LOOKUP) | RULES.keys()
_OPENED = {*IDENTITIES, *named(Kind.UPDATE), "platform_index"}
_CONTROL = {"scan", "while", "cond"}
# Some only at small sizes, or only on a CPU.
SUPPORTED = {*LOWERED, *_OPENED, *LINEAR_ALGEBRA, *RANDOM, *restatements.FUNCTIONS}
SUPPORTED = SUPPORTED - {fence_p.name, strided_p.name}
SUPPORTED |= {*routines.FUNCTIONS, *samplers.FUNCTIONS, *windows.FUNCTIONS, *named(Kind.CALLBACK)}

_MOST_LISTED = 12
_HOIST = "if it does not depend on the carry, apply it to the whole sequence outside the loop"
_IN_A_BRANCH = "a callback that only some steps need can go in a `cond`"


def is_expanded(eqn: Eqn, context: Context) -> bool:
    """Whether it is a library call that `expansion` writes in plain operations."""
    if eqn.primitive.name not in LINEAR_ALGEBRA and eqn.primitive.name not in RANDOM:
        return False
    try:
        check_expands(eqn)
    except Declined:
        if eqn.primitive.name in RANDOM or stand_in(eqn, context) is None:
            raise
        return False
    if "small_ops" in context.disabled:
        raise Declined("disabled", f"`{eqn.primitive.name}` needs `small_ops`, which is off")
    return True


def stand_in(eqn: Eqn, context: Context) -> Jaxpr | None:
    """A jaxpr that does the equation's work, if the generator has no better rule for it."""
    name = eqn.primitive.name
    if (known := called_jaxpr(eqn) or restatements.restated(eqn)) is not None:
        return known
    for table in (routines, samplers, windows) if context.platform == "cpu" else ():
        if table.applies_to(eqn):
            return jaxprs.restate(eqn, table.FUNCTIONS[name])
    if name in LOWERED or name in _OPENED or name in _CONTROL:
        return None
    return implementation(eqn, context.platform)


def is_a_call(eqn: Eqn) -> bool:
    """Whether it is done by an FFI handler, which a CPU kernel can call too."""
    return eqn.primitive in (routine_p, kernel_call_p) or op_of(eqn).kind is Kind.CALLBACK


def screen(
    eqns: Sequence[Eqn],
    context: Context,
    check_product: Callable[[Eqn], None],
    is_rare: bool = False,
) -> None:
    """Raises `Declined` with all that keeps the equations out of a kernel, and where each is."""
    found = list(_Screen(context, check_product).blockers(eqns, (), is_rare))
    if not found:
        return
    reasons = dict.fromkeys(without_advice(reason.detail) + _where(path) for reason, path in found)
    listed = list(itertools.islice(reasons, _MOST_LISTED))
    listed += [f"{len(reasons) - len(listed)} more"] * (len(reasons) > len(listed))
    # Advice about a library's own lines is none that the user can follow.
    own = (reason.detail for reason, path in found if not any(map(library_line, path)))
    advice = next(own, "").partition("; ")[2]
    raise Declined(found[0][0].cause, ", and ".join(listed) + f"; {advice}" * bool(advice))


def _where(path: Sequence[Eqn]) -> str:
    """The library's line and the user's, for the last of some equations that hold each other."""
    stacks = (stack[-1] for eqn in reversed(path) if (stack := call_stack(eqn)))
    own = next((f"{PurePath(file).name}:{n}" for file, n in stacks if not is_library(file)), None)
    library = next(filter(None, map(library_line, reversed(path))), None)
    places = ", from ".join(filter(None, (library, own)))
    return f" (at {places})" * bool(places)


class _Screen:
    def __init__(self, context: Context, check_product: Callable[[Eqn], None]) -> None:
        self._context, self._check_product = context, check_product
        self._seen: set[tuple[Jaxpr, bool]] = set()

    def blockers(
        self, eqns: Sequence[Eqn], around: tuple[Eqn, ...], is_rare: bool
    ) -> Iterator[tuple[Declined, tuple[Eqn, ...]]]:
        """Each reason, with its equation after those that hold it. `is_rare` within a branch."""
        for eqn in eqns:
            path, name = (*around, eqn), eqn.primitive.name
            try:
                bodies = self._checked_bodies(eqn, is_rare)
            except Declined as reason:
                yield reason, path
                continue
            for body in bodies:
                if (key := (body, is_rare or name == "cond")) not in self._seen:
                    self._seen.add(key)
                    inner = self.blockers(live_eqns(body.eqns, body.outvars), path, key[1])
                    if name not in OPS or op_of(eqn).bodies or op_of(eqn).kind is Kind.WRAPPER:
                        yield from inner
                    elif first := next(inner, None):  # the user knows it only by its own name
                        yield _unsupported(eqn) if first[0].cause == "primitive" else first[0], path

    def _checked_bodies(self, eqn: Eqn, is_rare: bool) -> Sequence[Jaxpr]:
        """The jaxprs that a kernel runs for it. Raises `Declined` if it cannot."""
        name = eqn.primitive.name
        if is_idle(eqn) or restatements.changes_nothing(eqn) or is_expanded(eqn, self._context):
            return ()
        if name in _CONTROL:
            is_decided = eqn.params.get("branches_platforms") or (
                name == "cond" and isinstance(eqn.invars[0], Literal)
            )
            return () if is_decided and not eqn.effects else bodies_of(eqn)
        if (body := stand_in(eqn, self._context)) is not None:
            return [body]
        if is_a_call(eqn) and self._context.platform == "cpu":
            _check_call(eqn, is_rare)
        elif eqn.effects or (name not in LOWERED and name not in _OPENED):
            raise _unsupported(eqn)
        if name == "dot_general":
            self._check_product(eqn)
        list(map(scalars_in, eqn.outvars))
        return ()


def is_idle(eqn: Eqn) -> bool:
    """Whether it has no effect, and only empty results."""
    return not eqn.effects and not any(map(size_of, eqn.outvars))


def _check_call(eqn: Eqn, is_rare: bool) -> None:
    if op_of(eqn).kind is not Kind.CALLBACK:
        return
    if not is_rare:  # Python would take all the time
        cause = _unsupported(eqn).cause
        raise Declined(cause, f"every step runs `{eqn.primitive.name}`; {_IN_A_BRANCH}")
    atoms = (*eqn.invars, *eqn.outvars)
    if eqn.params.get("partitioned") or not all(map(is_array, atoms)):
        raise _unsupported(eqn)
    dtypes = (aval_of(atom).dtype for atom in atoms)
    if not all(getattr(dtype, "kind", "") == "c" or dtype in ir.DTYPES for dtype in dtypes):
        raise Declined("dtype", "a callback has a type that kernels do not pass on")


def _unsupported(eqn: Eqn) -> Declined:
    name = name_as_written(eqn)
    if eqn.effects:
        return Declined("effect", f"`{name}` has a side effect; move it out of the loop")
    return Declined("primitive", f"kernels do not support `{name}`; {_HOIST}")
