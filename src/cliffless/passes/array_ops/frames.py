"""Overlapping frames: a gather at evenly rising indices, and the scatter that is its gradient."""

import math
from collections.abc import Callable
from typing import Any

from jax import lax

from cliffless.compat.jaxprs import Atom, Eqn, aval_of
from cliffless.decompositions.windows import stride, strided
from cliffless.jaxpr.atoms import shape_of, size_of
from cliffless.jaxpr.axes import Stride
from cliffless.jaxpr.indexing import indexing_of
from cliffless.jaxpr.ramps import ramp_of
from cliffless.jaxpr.values import Values

_Function = Callable[..., list[Any]]
_FEWEST_ENTRIES = 2**16


def _sources(eqn: Eqn, data: Atom, values: Values) -> list[Stride] | None:
    """Where each entry of the data is in the operand, if that is even and always in range."""
    if not _FEWEST_ENTRIES <= size_of(data) < 2**30 or size_of(eqn.invars[0]) >= 2**30:
        return None
    access, sources = indexing_of(eqn), []
    for axis, size in enumerate(shape_of(access.operand)):
        steps, start = {access.window_axes[axis]: 1} if axis in access.window_axes else {}, 0
        if axis in access.batching:
            steps[access.index_axes[access.batching[axis]]] = 1
        elif axis in access.indexed:
            starts = values.starts_along(access, axis)
            ramp = ramp_of(starts, values) if shape_of(starts)[-1] == 1 else None
            low, high = ramp.bounds(shape_of(starts)) if ramp else (-1, 0)
            if ramp is None or low < 0 or high + access.window[axis] > size:
                return None
            steps |= zip(access.index_axes, ramp.steps, strict=False)
            start = ramp.start
        sources.append(stride({a: n for a, n in steps.items() if shape_of(data)[a] > 1}, start))
    return sources


def as_a_view(gather: Eqn, values: Values) -> _Function | None:
    (result,) = gather.outvars
    is_plain = getattr(aval_of(result).dtype, "kind", "") in tuple("biufc")
    sources = _sources(gather, result, values) if is_plain else None
    return None if sources is None else lambda x: [strided(x, shape_of(result), sources)]


def as_overlap_add(scatter: Eqn, values: Values) -> tuple[_Function, _Function] | None:
    """Each hop of the signal sums the frames that cover it, in their order.

    The first function gives those sums by hops, and the second adds them to the operand.
    """
    operand, _, updates = scatter.invars
    sources, shape = _sources(scatter, updates, values), shape_of(updates)
    framed = [axis for axis, source in enumerate(sources or ()) if len(source.steps) == 2]
    if sources is None or len(framed) != 1 or aval_of(updates).dtype.itemsize < 4:
        return None
    (axis,), sizes = framed, list(shape_of(operand))
    (tap, one), (frame, hop) = sorted(sources[axis].steps, key=lambda pair: (pair[1], -pair[0]))
    others = {s.steps[0][0]: a for a, s in enumerate(sources) if a != axis and s.steps}
    if one != 1 or any(
        sources[a] != stride({b: 1}) or shape[b] != sizes[a] for b, a in others.items()
    ):
        return None
    covered = math.prod(shape[b] for b in others)
    if covered * sizes[axis] != size_of(operand) or covered * shape[tap] * shape[frame] != size_of(
        updates
    ):
        return None
    start, count = sources[axis].start, math.ceil(shape[tap] / hop)
    sizes[axis : axis + 1] = math.ceil((sizes[axis] - start) / hop), hop
    reads = {b: stride({a + (a > axis): 1}) for b, a in others.items()}
    reads[frame] = stride({axis: 1, len(sizes): 1}, 1 - count)
    reads[tap] = stride({axis + 1: 1, len(sizes): -hop}, (count - 1) * hop)

    def by_hops(frames: Any) -> list[Any]:
        every = [reads.get(b, stride({})) for b in range(frames.ndim)]
        return [lax.reduce_sum(strided(frames, (*sizes, count), every), [len(sizes)])]

    def added(sums: Any, signal: Any) -> list[Any]:
        joined = lax.collapse(sums, axis, axis + 2)
        widths = [(0, 0, 0)] * signal.ndim
        widths[axis] = (start, signal.shape[axis] - start - joined.shape[axis], 0)
        return [signal + lax.pad(joined, signal.dtype.type(0), widths)]

    return by_hops, added
