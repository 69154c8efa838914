"""Loops that differ only in a size, as one for each trial of an experiment does.

    scan(f, h[n]), scan(f, h[m])   ->   kernel(pad(h[n]))[:n], kernel(h[m])

A kernel for each may take longer to make than XLA's loops would lose in hundreds of calls. They
then share the kernel of the widest, or else stay with XLA. Preconditions of sharing:
1. The size is that of an axis whose positions are independent (`widths`).
2. The padded arrays of one loop fit in the memory that a rewrite may add.
3. The shared kernel is expected to be faster than the loop.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from cliffless.codegen import ir
from cliffless.codegen.call import Plan, Replacement
from cliffless.codegen.region import Neighbourhood
from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Var, aval_of
from cliffless.jaxpr.atoms import argument_bytes, bytes_of, shape_of, size_of
from cliffless.jaxpr.build import Builder, inline
from cliffless.jaxpr.compare import without_sizes
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.sources import source_of
from cliffless.jaxpr.widths import is_narrower
from cliffless.passes.kernel.cpu import plan_cpu_kernels
from cliffless.perf import xla
from cliffless.perf.choice import allowed_growth, repays
from cliffless.perf.machine import machine_for

_FEWEST, _LARGEST_RATIO = 3, 4


class Variants:
    """Planning takes as long as XLA takes to compile a loop, so one's decline serves the others."""

    def __init__(self) -> None:
        self._declined: dict[Hashable, tuple[int, Declined]] = {}

    def decline(self, loop: Eqn, reason: Declined) -> None:
        if reason.cause in ("slower", "code_size"):
            self._declined.setdefault(_kind(loop), (argument_bytes(loop), reason))

    def check(self, loop: Eqn) -> None:
        """Raises `Declined` if a kernel did not pay for such a loop of about this size."""
        if self._declined and (found := self._declined.get(_kind(loop))):
            small, large = sorted((found[0], argument_bytes(loop)))
            if large <= _LARGEST_RATIO * small:
                raise found[1]


class Family:
    """Three or more loops of one kind. `widest` is a jaxpr of only the largest."""

    def __init__(self, loops: list[Eqn]) -> None:
        self.loops, self.largest = loops, max(loops, key=argument_bytes)
        operands, results = _fresh(self.largest.invars), _fresh(self.largest.outvars)
        self.widest = jaxprs.alone(self.largest.replace(invars=[*operands], outvars=results))

    def plan(self, context: Context) -> Replacement | None:
        """The largest loop's kernel, or None if each loop should be judged by itself."""
        (loop,) = self.widest.eqns
        replacement = plan_cpu_kernels(loop, Neighbourhood(self.widest, context), context)
        plans = replacement.plans.values()
        saved = xla.seconds_as_written(loop, machine_for("cpu")) - sum(
            plan.seconds for plan in plans
        )
        compiling = sum(plan.compile_seconds for plan in plans)
        return None if repays(saved, compiling, _count_sizes(self.loops)) else replacement

    def sharing(self, plans: Iterable[Plan]) -> list[Eqn]:
        """The loops that can take the largest one's kernel, and gain by it."""
        (wide,), seconds = self.widest.eqns, sum(plan.seconds for plan in plans)
        arrays = (*wide.invars, *wide.outvars)
        room, machine = allowed_growth(sum(map(argument_bytes, self.loops))), machine_for("cpu")

        def can_share(loop: Eqn) -> bool:
            if not is_narrower(loop, wide):
                return False
            pairs = zip((*loop.invars, *loop.outvars), arrays, strict=True)
            padded = [y for x, y in pairs if shape_of(x) != shape_of(y)]
            added = sum(map(bytes_of, padded))
            copying = 2 * added * machine.rates["streamed byte"]
            is_plain = all(aval_of(x).dtype in ir.DTYPES for x in padded)
            fits = is_plain and added <= room
            return fits and seconds + copying < xla.seconds_as_written(loop, machine)

        return list(filter(can_share, self.loops))


def families_of(loops: Sequence[Eqn]) -> list[Family]:
    scans = [loop for loop in loops if loop.primitive.name == "scan"]
    if _count_sizes(scans) < _FEWEST:  # which spares most programs a walk of each body
        return []
    by_kind: defaultdict[Hashable, list[Eqn]] = defaultdict(list)
    for scan in scans:
        by_kind[_kind(scan)].append(scan)
    varied = (each for each in by_kind.values() if _count_sizes(each) >= _FEWEST)
    return [Family(each) for each in varied if not each[0].effects]


def calls_of(kernel: Jaxpr, loops: Sequence[Eqn]) -> dict[Eqn, list[Eqn]]:
    """Each loop as a call of the widest one's kernel.

    Any value will do for padding. One from the call before makes XLA run them in turn, and so reuse
    the padded arrays' memory.
    """
    calls, earlier = {}, list[Atom]()
    for loop in loops:
        out = Builder(loop)
        operands = [
            _resized(out, _padded, x, wide, *earlier)
            for x, wide in zip(loop.invars, kernel.invars, strict=True)
        ]
        results = inline(kernel, operands, out.eqns)
        for var, result in zip(loop.outvars, results, strict=True):
            out.define(var, _resized(out, _cut, result, var))
        numbers = (x for x in loop.outvars if size_of(x) and aval_of(x).dtype in ir.DTYPES)
        calls[loop], earlier = out.eqns, list[Atom](numbers)[:1]
    return calls


def _resized(out: Builder, resize: Callable[..., Any], x: Atom, like: Atom, *more: Atom) -> Atom:
    is_same = shape_of(x) == shape_of(like)
    return x if is_same else out.apply(partial(resize, shape_of(like)), x, *more)


def _padded(shape: tuple[int, ...], x: Any, earlier: Any = 0) -> Any:
    widths = [(0, size - own, 0) for size, own in zip(shape, x.shape, strict=True)]
    return lax.pad(x, (jnp.ravel(earlier)[0] > 0).astype(x.dtype), widths)


def _cut(shape: tuple[int, ...], x: Any) -> Any:
    return lax.slice(x, [0] * len(shape), shape)


def _fresh(atoms: Sequence[Atom]) -> list[Var]:
    return [Var(atom.aval) for atom in atoms]


def _count_sizes(loops: Sequence[Eqn]) -> int:
    return len({tuple(map(shape_of, (*loop.invars, *loop.outvars))) for loop in loops})


def _kind(loop: Eqn) -> Hashable:
    return source_of([loop]), without_sizes(loop)
