"""Parts of an array that a program uses, and taking them out of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cliffless.compat.jaxprs import Atom
from cliffless.jaxpr.arrays import rearranged, take_along
from cliffless.jaxpr.atoms import shape_of
from cliffless.jaxpr.axes import Shape, Source
from cliffless.jaxpr.build import Builder

# Along one axis, in the order wanted. A range costs nothing however long it is.
Positions: TypeAlias = range | np.ndarray
Box: TypeAlias = tuple[Positions, ...]

MOST_LISTED = 2**22


@dataclass(frozen=True, eq=False)
class Picks:
    """Positions along `axis` that are known only at run time, as for `take_along_axis`.

    Along any other axis, `positions` has the array's size or 1. All lie in `low` to `high`.
    """

    axis: int
    positions: Atom
    low: int
    high: int

    @property
    def count(self) -> int:
        return shape_of(self.positions)[self.axis]

    @property
    def varies_along(self) -> list[int]:
        return [a for a, size in enumerate(shape_of(self.positions)) if size > 1 and a != self.axis]


Need: TypeAlias = Box | Picks


def everything(shape: Shape) -> Box:
    return tuple(map(range, shape))


def along(shape: Shape, axis: int, positions: Positions) -> Box:
    return (*everything(shape[:axis]), positions, *everything(shape[axis + 1 :]))


def is_all(positions: Positions, size: int) -> bool:
    return isinstance(positions, range) and positions == range(size)


def shape_taken(shape: Shape, need: Need) -> Shape:
    if isinstance(need, Picks):
        return (*shape[: need.axis], need.count, *shape[need.axis + 1 :])
    return tuple(map(len, need))


def listed(positions: Positions) -> np.ndarray:
    if isinstance(positions, range):
        return np.arange(positions.start, positions.stop, positions.step)
    return positions


def compact(positions: np.ndarray) -> Positions:
    """A range, if the positions are evenly spaced."""
    if len(positions) < 2:
        return range(int(positions[0]), int(positions[0]) + 1) if len(positions) else range(0)
    first, step = int(positions[0]), int(positions[1] - positions[0])
    is_even = step and (np.diff(positions) == step).all()
    return range(first, first + step * len(positions), step) if is_even else positions


def mapped(positions: Positions, source: Source) -> Positions:
    if isinstance(positions, range):
        first, step = source.start + source.step * positions.start, source.step * positions.step
        return range(first, first + step * len(positions), step)
    return source.start + source.step * positions


def union(parts: Sequence[Positions]) -> Positions:
    """Ascending and without repeats. It may hold more than the parts, if they are very long."""
    parts = [part for part in parts if len(part)]
    if not parts:
        return range(0)
    ranges = [part[:: 1 if part.step > 0 else -1] for part in parts if isinstance(part, range)]
    if len(ranges) == len(parts) and len(set(ranges)) == 1:
        return ranges[0]
    if sum(map(len, parts)) > MOST_LISTED:
        ends = [end for p in parts for end in ((p[0], p[-1]) if isinstance(p, range) else p)]
        return range(int(min(ends)), int(max(ends)) + 1)
    merged = np.sort(np.concatenate(list(map(listed, parts))))  # `np.unique` is far slower
    return compact(merged[np.diff(merged, prepend=-1) > 0])


def places_in(whole: Positions, part: Positions) -> Positions:
    """Where the members of `part` stand in `whole`, which is ascending and has them all."""
    if isinstance(whole, range) and isinstance(part, range) and len(part) > 1:
        first, step = whole.index(part[0]), part.step // whole.step
        return range(first, first + step * len(part), step)
    if isinstance(whole, range):
        return compact((listed(part) - whole.start) // whole.step)
    return compact(np.searchsorted(whole, listed(part)))


def within(positions: Positions, start: int, stop: int) -> Positions:
    """Those of these ascending positions that lie in the range, counted from its start."""
    if isinstance(positions, range):
        first, last = (len(range(positions.start, end, positions.step)) for end in (start, stop))
        return mapped(positions[first:last], Source(0, -start))
    return compact(positions[(start <= positions) & (positions < stop)] - start)


def bounds(fixed: Positions, picks: Sequence[Picks]) -> tuple[int, int]:
    """The least and the greatest of some ascending positions and some picks."""
    ends = [end for each in picks for end in (each.low, each.high)]
    ends += [int(fixed[0]), int(fixed[-1])] if len(fixed) else []
    return min(ends), max(ends)


def as_array(positions: Positions, axis: int, rank: int) -> jax.Array:
    """Shaped as for `take_along_axis`."""
    if isinstance(positions, range):
        flat = lax.iota(np.int32, len(positions)) * positions.step + positions.start
    else:
        flat = jnp.asarray(positions, np.int32)
    return flat.reshape([len(positions) if a == axis else 1 for a in range(rank)])


def take_positions(x: Any, positions: Positions, axis: int) -> jax.Array:
    if is_all(positions, x.shape[axis]):
        return x
    if not isinstance(positions, range):
        return take_along(x, as_array(positions, axis, x.ndim), axis)
    if not positions:
        return lax.slice_in_dim(x, 0, 0, axis=axis)
    low, high = sorted((positions[0], positions[-1]))
    taken = lax.slice_in_dim(x, low, high + 1, abs(positions.step), axis)
    return taken if positions.step > 0 else lax.rev(taken, [axis])


def take(out: Builder, atom: Atom, need: Need) -> Atom:
    if isinstance(need, Picks):
        return out.apply(lambda x, at: take_along(x, at, need.axis), atom, need.positions)
    if all(map(is_all, need, shape_of(atom))):
        return atom

    def take_box(x: Any) -> Any:
        for axis, positions in enumerate(need):
            x = take_positions(x, positions, axis)
        return x

    return out.apply(take_box, atom)


def moved(
    out: Builder, picks: Picks, targets: dict[int, int], rank: int, start: int = 0, step: int = 1
) -> Picks:
    """The same picks in another array, whose position is `start + step × position`.

    `targets` gives that array's axis for the picks' own axis and each that they vary along.
    """
    sizes = shape_of(picks.positions)
    shape = [1] * rank
    for axis, target in targets.items():
        shape[target] = sizes[axis]

    def move(positions: Any) -> Any:
        positions = rearranged(positions, list(map(targets.get, range(len(sizes)))), tuple(shape))
        return positions if (start, step) == (0, 1) else positions * step + start

    low, high = sorted(start + step * end for end in (picks.low, picks.high))
    return Picks(targets[picks.axis], out.apply(move, picks.positions), low, high)


def joined(fixed: Positions, picked: Sequence[Any], axis: int) -> jax.Array:
    """Fixed positions and then those of some picks, as the positions of one."""
    rank = picked[0].ndim
    parts = [as_array(fixed, axis, rank), *picked]
    shape = [max(part.shape[a] for part in picked) for a in range(rank)]
    sizes = ([*shape[:axis], part.shape[axis], *shape[axis + 1 :]] for part in parts)
    return jnp.concatenate(list(map(jnp.broadcast_to, parts, sizes)), axis)
