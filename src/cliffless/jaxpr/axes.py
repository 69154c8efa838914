"""Primitives that only move elements, as maps from the result's axes to the operand's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from cliffless.compat.jaxprs import Eqn, Var
from cliffless.jaxpr.atoms import shape_of

Shape: TypeAlias = tuple[int, ...]


class Source(NamedTuple):
    """The position along an operand's axis: `start + step × position along the result's axis`."""

    axis: int | None
    start: int = 0
    step: int = 1


AxisMap: TypeAlias = tuple[Source, ...]  # one per axis of the operand


def axis_map(eqn: Eqn, output: Var) -> AxisMap | None:
    """For a primitive in `MAPPED`. None for a reshape that merges or splits axes."""
    return _MAPS[eqn.primitive.name](eqn, output, **eqn.params)


def broadcast_map(operand: Shape, result: Shape, axes: Sequence[int] | None = None) -> AxisMap:
    """Without `axes`, for an operand of an elementwise primitive."""
    pairs = zip(operand, range(len(operand)) if axes is None else axes, strict=True)
    return tuple(Source(int(axis) if size == result[axis] else None) for size, axis in pairs)


def reshape_groups(eqn: Eqn) -> list[tuple[list[int], list[int]]] | None:
    """The shortest runs of axes, before and after, that hold the same elements.

    Axes of size 1 are left out. None if the reshape also transposes, or is empty.
    """
    shapes = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    if eqn.params.get("dimensions") is not None and eqn.primitive.name == "reshape":
        return None
    if 0 in shapes[0]:
        return None
    remaining = [[axis for axis, size in enumerate(shape) if size > 1] for shape in shapes]
    groups: list[tuple[list[int], list[int]]] = []
    sizes = [1, 1]
    while any(remaining):
        if sizes[0] == sizes[1]:
            groups.append(([], []))
        side = int(sizes[1] < sizes[0])
        groups[-1][side].append(remaining[side].pop(0))
        sizes[side] *= shapes[side][groups[-1][side][-1]]
    return groups


def _reshape(eqn: Eqn, _: Var, **__: Any) -> AxisMap | None:
    groups = reshape_groups(eqn)
    if groups is None or any(len(before) + len(after) > 2 for before, after in groups):
        return None
    moved = {before: after for (before,), (after,) in groups}
    return tuple(Source(moved.get(axis)) for axis in range(len(shape_of(eqn.invars[0]))))


def _broadcast(eqn: Eqn, output: Var, broadcast_dimensions: Shape, **_: Any) -> AxisMap:
    return broadcast_map(shape_of(eqn.invars[0]), shape_of(output), broadcast_dimensions)


def _transpose(_: Eqn, __: Var, permutation: Shape) -> AxisMap:
    return tuple(Source(list(permutation).index(axis)) for axis in range(len(permutation)))


def _rev(_: Eqn, output: Var, dimensions: Shape) -> AxisMap:
    sizes = enumerate(shape_of(output))
    return tuple(Source(a, size - 1, -1) if a in dimensions else Source(a) for a, size in sizes)


def _slice(_: Eqn, __: Var, start_indices: Shape, strides: Any, **___: Any) -> AxisMap:
    pairs = enumerate(zip(start_indices, strides or [1] * len(start_indices), strict=True))
    return tuple(Source(axis, int(start), int(step)) for axis, (start, step) in pairs)


def _split(eqn: Eqn, output: Var, sizes: Shape, axis: int) -> AxisMap:
    start = int(sum(sizes[: eqn.outvars.index(output)]))
    return tuple(Source(a, start if a == axis else 0) for a in range(len(shape_of(output))))


def _unstack(eqn: Eqn, output: Var, axis: int) -> AxisMap:
    kept = [Source(a) for a in range(len(shape_of(output)))]
    return (*kept[:axis], Source(None, eqn.outvars.index(output)), *kept[axis:])


_MAPS: dict[str, Callable[..., AxisMap | None]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": _transpose,
    "rev": _rev,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
}

MAPPED = frozenset(_MAPS)
