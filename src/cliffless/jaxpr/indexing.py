"""Gathers and scatters, described alike: windows of an operand at computed starts."""

from dataclasses import dataclass

import jax

from cliffless.compat.jaxprs import Atom, Eqn
from cliffless.jaxpr.atoms import shape_of


@dataclass(frozen=True)
class Indexing:
    """How a gather or scatter indexes. The *data* is the result or the updates.

    Attributes:
        indexed: For each component of an index vector, the operand's axis.
        batching: Axes of the operand that run in step with an axis of the indices.
        window: The size of a window along each axis of the operand.
        window_axes: Axes of the operand along which a window shows in the data, and where.
        index_axes: For each axis of the indices but the last, its axis in the data.
        drops: A window that is out of range is filled or dropped. Otherwise it is clamped.
    """

    operand: Atom
    indices: Atom
    indexed: tuple[int, ...]
    batching: dict[int, int]
    window: tuple[int, ...]
    window_axes: dict[int, int]
    index_axes: tuple[int, ...]
    drops: bool

    @property
    def is_by_rows(self) -> bool:
        """Whether each row of the last axis has its own list of single entries."""
        last = len(self.window) - 1
        is_batched = self.batching == {axis: axis for axis in range(last)}
        is_listed = len(self.index_axes) == last + 1 and not self.window_axes
        return is_batched and is_listed and self.indexed == (last,)


def indexing_of(eqn: Eqn) -> Indexing:
    """For a gather or any kind of scatter."""
    operand, indices = eqn.invars[:2]
    numbers, rank = eqn.params["dimension_numbers"], len(shape_of(operand))
    data: Atom
    if eqn.primitive.name == "gather":
        data, shown, hidden = eqn.outvars[0], numbers.offset_dims, numbers.collapsed_slice_dims
        indexed, partners = numbers.start_index_map, numbers.start_indices_batching_dims
    else:
        data, shown = eqn.invars[2], numbers.update_window_dims
        hidden, indexed = numbers.inserted_window_dims, numbers.scatter_dims_to_operand_dims
        partners = numbers.scatter_indices_batching_dims
    batching = dict(zip(map(int, numbers.operand_batching_dims), map(int, partners), strict=True))
    kept = [axis for axis in range(rank) if axis not in hidden and axis not in batching]
    window_axes = dict(zip(kept, map(int, shown), strict=True))
    sizes, mode = shape_of(data), eqn.params["mode"]
    modes = jax.lax.GatherScatterMode
    # XLA clamps a gather and drops a scatter, where JAX was promised that neither is needed.
    clamps = mode == modes.CLIP or (mode == modes.PROMISE_IN_BOUNDS and data is eqn.outvars[0])
    return Indexing(
        operand,
        indices,
        tuple(map(int, indexed)),
        batching,
        tuple(sizes[window_axes[axis]] if axis in window_axes else 1 for axis in range(rank)),
        window_axes,
        tuple(axis for axis in range(len(sizes)) if axis not in shown),
        not clamps,
    )
