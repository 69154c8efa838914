"""Arrays of indices that rise evenly along each axis, as the starts of frames do."""

from typing import NamedTuple

import numpy as np

from cliffless.compat.jaxprs import Atom, aval_of
from cliffless.jaxpr.atoms import shape_of
from cliffless.jaxpr.ops import VIEWS, axis_map
from cliffless.jaxpr.values import Values

_DEEPEST = 24


class Ramp(NamedTuple):
    """The entry at `index` is `start + steps @ index`."""

    start: int
    steps: tuple[int, ...]

    def bounds(self, shape: tuple[int, ...]) -> tuple[int, int]:
        spans = [step * (size - 1) for step, size in zip(self.steps, shape, strict=True)]
        low, high = (sum(side(0, span) for span in spans) for side in (min, max))
        return self.start + low, self.start + high


def ramp_of(atom: Atom, values: Values, depth: int = 0) -> Ramp | None:
    """None unless it is such an array, computed without wrapping around."""
    dtype, shape = aval_of(atom).dtype, shape_of(atom)
    if getattr(dtype, "kind", "") not in ("i", "u") or depth > _DEEPEST or not all(shape):
        return None
    if (ramp := _derived(atom, values, depth)) is None:
        return None
    ramp = Ramp(
        ramp.start, tuple(step * (n > 1) for step, n in zip(ramp.steps, shape, strict=True))
    )
    low, high = ramp.bounds(shape)
    return ramp if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max else None


def _derived(atom: Atom, values: Values, depth: int) -> Ramp | None:
    eqn, rank = values.producer(atom), len(shape_of(atom))
    if eqn is None:
        return _fitted(values.constant(values.original(atom)))
    name, operands = eqn.primitive.name, eqn.invars
    if name == "iota":
        return Ramp(0, tuple(int(axis == eqn.params["dimension"]) for axis in range(rank)))
    if name == "select_n" and values.bounds(operands[0]) == (0, 0):  # no index is negative
        name, operands = "convert_element_type", operands[1:2]
    if name not in ("add", "sub", "mul", "convert_element_type", *VIEWS) or len(eqn.outvars) > 1:
        return None
    ramps = [ramp for x in operands if (ramp := ramp_of(x, values, depth + 1)) is not None]
    if len(ramps) < len(operands):
        return None
    if name in VIEWS:
        if (sources := axis_map(eqn, eqn.outvars[0])) is None:
            return None
        pairs = list(zip(ramps[0].steps, sources, strict=True))
        steps = {source.axis: step * source.step for step, source in pairs}
        start = ramps[0].start + sum(step * source.start for step, source in pairs)
        return Ramp(start, tuple(steps.get(axis, 0) for axis in range(rank)))
    first, *others = (np.array([r.start, *(r.steps or [0] * rank)], object) for r in ramps)
    for other in others:
        if name == "mul" and any(first[1:]) and any(other[1:]):
            return None
        scaled = first * other[0] if any(first[1:]) else other * first[0]
        first = scaled if name == "mul" else first + other if name == "add" else first - other
    return Ramp(first[0], tuple(first[1:]))


def _fitted(constant: np.ndarray | None) -> Ramp | None:
    if constant is None or constant.dtype == np.uint64:
        return None
    rises = [np.unique(np.diff(constant.astype(np.int64), axis=a)) for a in range(constant.ndim)]
    if any(len(each) > 1 for each in rises):
        return None
    return Ramp(int(constant.flat[0]), tuple(int(each.sum()) for each in rises))
