"""Rules that say which axes of a primitive's operands are which of its result."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from cliffless.compat.jaxprs import Eqn, Var
from cliffless.jaxpr.atoms import shape_of
from cliffless.jaxpr.indexing import indexing_of

Shape: TypeAlias = tuple[int, ...]


class Link(NamedTuple):
    """One operand's axes, each with the result's axis that it becomes.

    Attributes:
        kept: Where the two have one size, a position of the result needs only that position.
        shifted: A position may need any other.
        spreads: The operand serves every position along the result's remaining axes.
    """

    operand: int
    kept: Mapping[int, int]
    shifted: Mapping[int, int] = {}
    spreads: bool = False


class Source(NamedTuple):
    """The position along an operand's axis: `start + step × position along the result's axis`."""

    axis: int | None
    start: int = 0
    step: int = 1


class Stride(NamedTuple):
    """The position along an operand's axis: `(start + Σ step × position along axis) / divisor`.

    `steps` pairs each of those axes of the result with its step. A fraction is no position.
    """

    steps: tuple[tuple[int, int], ...]
    start: int = 0
    divisor: int = 1


AxisMap: TypeAlias = tuple[Source, ...]  # one per axis of the operand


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


def of_reshape(eqn: Eqn, _: Var, **__: Any) -> AxisMap | None:
    groups = reshape_groups(eqn)
    if groups is None or any(len(before) + len(after) > 2 for before, after in groups):
        return None
    moved = {before: after for (before,), (after,) in groups}
    return tuple(Source(moved.get(axis)) for axis in range(len(shape_of(eqn.invars[0]))))


def of_broadcast(eqn: Eqn, output: Var, broadcast_dimensions: Shape, **_: Any) -> AxisMap:
    return broadcast_map(shape_of(eqn.invars[0]), shape_of(output), broadcast_dimensions)


def of_transpose(_: Eqn, __: Var, permutation: Shape) -> AxisMap:
    return tuple(Source(list(permutation).index(axis)) for axis in range(len(permutation)))


def of_reversal(_: Eqn, output: Var, dimensions: Shape) -> AxisMap:
    sizes = enumerate(shape_of(output))
    return tuple(Source(a, size - 1, -1) if a in dimensions else Source(a) for a, size in sizes)


def of_slice(_: Eqn, __: Var, start_indices: Shape, strides: Any, **___: Any) -> AxisMap:
    pairs = enumerate(zip(start_indices, strides or [1] * len(start_indices), strict=True))
    return tuple(Source(axis, int(start), int(step)) for axis, (start, step) in pairs)


def of_split(eqn: Eqn, output: Var, sizes: Shape, axis: int) -> AxisMap:
    start = int(sum(sizes[: eqn.outvars.index(output)]))
    return tuple(Source(a, start if a == axis else 0) for a in range(len(shape_of(output))))


def of_unstack(eqn: Eqn, output: Var, axis: int) -> AxisMap:
    kept = [Source(a) for a in range(len(shape_of(output)))]
    return (*kept[:axis], Source(None, eqn.outvars.index(output)), *kept[axis:])


def viewed(view: Eqn, sources: AxisMap | None) -> Iterator[Link]:
    if sources is None:
        groups = reshape_groups(view) or ()
        yield Link(0, {old[0]: new[0] for old, new in groups if len(old) == len(new) == 1})
        return
    moved = {axis: source.axis for axis, source in enumerate(sources) if source.axis is not None}
    kept = {axis: target for axis, target in moved.items() if sources[axis][1:] == (0, 1)}
    shifted = {axis: target for axis, target in moved.items() if axis not in kept}
    yield Link(0, kept, shifted, spreads=view.primitive.name == "broadcast_in_dim")


def _in_place(operand: int, rank: int, shifted: Iterable[int] = (), spreads: bool = False) -> Link:
    moving = {axis: axis for axis in shifted}
    return Link(operand, {a: a for a in range(rank) if a not in moving}, moving, spreads)


def aligned(eqn: Eqn, result: Var) -> Iterator[Link]:
    """Operands are scalars or of the result's rank, but for a bitcast to another width."""
    rank = len(shape_of(result))
    for position, own in enumerate(len(shape_of(operand)) for operand in eqn.invars):
        yield _in_place(position, min(own, rank), spreads=own in (0, rank))


def leading(eqn: Eqn, result: Var) -> Iterator[Link]:
    yield _in_place(0, min(len(shape_of(eqn.invars[0])), len(shape_of(result))))


def concatenated(eqn: Eqn, result: Var) -> Iterator[Link]:
    for position in range(len(eqn.invars)):
        yield _in_place(position, len(shape_of(result)), [eqn.params["dimension"]])


def stacked(eqn: Eqn, result: Var) -> Iterator[Link]:
    others = [axis for axis in range(len(shape_of(result))) if axis != eqn.params["axis"]]
    return (Link(position, dict(enumerate(others))) for position in range(len(eqn.invars)))


def padded(eqn: Eqn, _: Var) -> Iterator[Link]:
    widths = eqn.params["padding_config"]
    yield _in_place(0, len(widths), (axis for axis, each in enumerate(widths) if any(each)))


def accumulated(eqn: Eqn, result: Var) -> Iterator[Link]:
    yield _in_place(0, len(shape_of(result)), [eqn.params["axis"]])


def reduced(eqn: Eqn, _: Var) -> Iterator[Link]:
    kept = (a for a in range(len(shape_of(eqn.invars[0]))) if a not in eqn.params["axes"])
    yield Link(0, {axis: target for target, axis in enumerate(kept)})


def contracted(product: Eqn, _: Var) -> Iterator[Link]:
    numbers = product.params["dimension_numbers"]
    position = len(numbers[1][0])
    for side, (factor, summed, batch) in enumerate(zip(product.invars, *numbers, strict=True)):
        free = [a for a in range(len(shape_of(factor))) if a not in (*summed, *batch)]
        kept = {int(axis): target for target, axis in enumerate(batch)}
        yield Link(side, kept | {a: position + i for i, a in enumerate(free)}, spreads=True)
        position += len(free)


def windowed(eqn: Eqn, _: Var) -> Iterator[Link]:
    """Of a gather. For a scatter, the links lead to its updates in place of its result."""
    access = indexing_of(eqn)
    batch = {axis: access.index_axes[partner] for axis, partner in access.batching.items()}
    # Many positions may read one table at their own indices, but may not write to it.
    yield Link(0, access.window_axes | batch, spreads=eqn.primitive.name == "gather")
    yield Link(1, dict(enumerate(access.index_axes)), spreads=True)


def strided(eqn: Eqn, _: Var) -> Iterator[Link]:
    sources = eqn.params["sources"]
    used = [axis for source in sources for axis, _ in source.steps]
    alone = {Stride(((axis, 1),)): axis for axis in used if used.count(axis) == 1}
    yield Link(0, {a: alone[each] for a, each in enumerate(sources) if each in alone}, spreads=True)


def batched(eqn: Eqn, _: Var) -> Iterator[Link]:
    return (_in_place(position, eqn.params["batch"]) for position in range(len(eqn.invars)))
