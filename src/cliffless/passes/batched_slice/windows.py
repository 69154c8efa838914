"""What a batched gather or scatter means: one window of the operand per index vector."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cliffless.compat.jaxprs import Eqn, aval_of
from cliffless.jaxpr.arrays import clamped, rearranged
from cliffless.jaxpr.atoms import shape_of
from cliffless.jaxpr.axes import Shape
from cliffless.jaxpr.indexing import Indexing, indexing_of
from cliffless.jaxpr.values import Values


def _add(old: Any, new: Any) -> Any:
    """XLA drops the addition of a constant zero, which would let -0.0 through."""
    if jnp.iscomplexobj(old):
        return lax.complex(_add(old.real, new.real), _add(old.imag, new.imag))
    if jnp.issubdtype(old.dtype, jnp.floating):
        new = jnp.where((new == 0) & ~jnp.signbit(old), jnp.zeros_like(new), new)
    return jnp.add(old, new)


COMBINERS: dict[str, Callable[[Any, Any], Any]] = {
    "scatter": lambda _, new: new,
    "scatter-add": _add,
    "scatter-sub": jnp.subtract,
    "scatter-mul": jnp.multiply,
    "scatter-min": lax.min,
    "scatter-max": lax.max,
}


def combined(scatter: Eqn, old: Any, new: Any) -> Any:
    return COMBINERS[scatter.primitive.name](old, new)


@dataclass(frozen=True)
class Windows:
    """The *layout* is an axis per free axis of the indices, and then the operand's own axes.

    Attributes:
        paired: The operand's batch axes, with the axes of the indices that they run in step with.
        spans: For each other axis that a window does not fill, its least and greatest start.
    """

    eqn: Eqn
    indexing: Indexing
    paired: dict[int, int]
    spans: dict[int, tuple[int, int]]

    @property
    def is_read(self) -> bool:
        return self.eqn.primitive.name == "gather"

    @property
    def shape(self) -> Shape:
        return shape_of(self.indexing.operand)

    @property
    def dtype(self) -> Any:
        return aval_of(self.indexing.operand).dtype

    @property
    def grid(self) -> Shape:
        """The shape of the indices, without the vectors' own axis."""
        return shape_of(self.indexing.indices)[:-1]

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    @property
    def free(self) -> list[int]:
        """Axes of the indices along which several windows share one part of the operand."""
        pairs = self.paired.values()
        return [axis for axis, size in enumerate(self.grid) if size > 1 and axis not in pairs]

    @property
    def data_layout(self) -> Shape:
        """The shape of all the windows."""
        sizes = enumerate(self.indexing.window)
        own = (self.shape[axis] if axis in self.paired else size for axis, size in sizes)
        return (*(self.grid[axis] for axis in self.free), *own)

    @functools.cached_property
    def _grid_targets(self) -> list[int | None]:
        targets = {along: len(self.free) + axis for axis, along in self.paired.items()}
        targets |= {along: place for place, along in enumerate(self.free)}
        return list(map(targets.get, range(len(self.grid))))

    @functools.cached_property
    def _data_targets(self) -> list[int | None]:
        targets = dict(zip(self.indexing.index_axes, self._grid_targets, strict=True))
        for axis, shown in self.indexing.window_axes.items():
            targets[shown] = None if axis in self.paired else len(self.free) + axis
        return [targets[axis] for axis in range(len(targets))]

    def rounded(self, updates: Any) -> Any:
        """Kept apart from their producer, whose last step XLA might fuse with the arithmetic."""
        return (
            updates if self.eqn.primitive.name == "scatter" else lax.optimization_barrier(updates)
        )

    def laid_out(self, updates: Any, free_before: int = 0) -> jax.Array:
        """With `free_before`, the free axes go before that axis of the operand instead."""
        free, rank = len(self.free), len(self.data_layout)
        order = [*range(free, free + free_before), *range(free), *range(free + free_before, rank)]
        targets = [None if axis is None else order.index(axis) for axis in self._data_targets]
        return rearranged(updates, targets, tuple(self.data_layout[axis] for axis in order))

    def as_result(self, windows: Any) -> jax.Array:
        """From the layout to that of the gather's own result."""
        back = {target: axis for axis, target in enumerate(self._data_targets)}
        targets = list(map(back.get, range(windows.ndim)))
        return rearranged(windows, targets, shape_of(self.eqn.outvars[0]))

    def starts(self, indices: Any) -> tuple[dict[int, Any], Any | None]:
        """The clamped start along each axis in `spans`, and which windows are kept, if not all.

        They broadcast against the layout.
        """
        targets = self._grid_targets
        shape = tuple(size if axis in targets else 1 for axis, size in enumerate(self.data_layout))
        starts: dict[int, Any] = dict.fromkeys(self.spans, jnp.zeros([1] * len(shape), np.int32))
        checks = []
        for component, axis in enumerate(self.indexing.indexed):
            if axis not in self.paired:
                given = rearranged(indices[..., component], targets, shape)
                start = clamped(given, self.shape[axis] - self.indexing.window[axis])
                checks.append(start.astype(given.dtype) == given)
                starts |= {axis: start} if axis in starts else {}
        is_kept = functools.reduce(jnp.logical_and, checks) if checks else None
        return starts, is_kept if self.indexing.drops else None


def windows_of(eqn: Eqn, values: Values) -> Windows:
    indexing = indexing_of(eqn)
    paired, spans = values.paired_axes(indexing), {}
    for axis, size in enumerate(shape_of(indexing.operand)):
        if axis in paired or not (last := size - indexing.window[axis]):
            continue
        low, high = 0.0, 0.0
        if axis in indexing.indexed:
            low, high = values.bounds(values.starts_along(indexing, axis)) or (0, last)
        spans[axis] = min(max(int(low), 0), last), min(max(int(high), 0), last)
    return Windows(eqn, indexing, paired, spans)
