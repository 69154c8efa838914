"""Gathers and scatters.

A gather clamps its windows, in StableHLO as in JAX. But where a scatter's window is partly out of
range, the specification writes the part that is inside and JAX drops it all. So a scatter is
imported only if that cannot happen.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.mlir.dialects import stablehlo

from cliffless.compat.jaxprs import Atom, aval_of
from cliffless.jaxpr.atoms import shape_of
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.values import Values
from cliffless.stablehlo.operations import integers
from cliffless.stablehlo.rules import Function, combiner_of

_SCATTERS: dict[str, Function] = {
    "set": lax.scatter,
    "add": lax.scatter_add,
    "subtract": lax.scatter_sub,
    "multiply": lax.scatter_mul,
    "minimum": lax.scatter_min,
    "maximum": lax.scatter_max,
}


def _flags(attributes: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: name in attributes and attributes[name].value for name in names}


def _with_vectors_last(indices: Any, axis: int) -> Any:
    if axis == indices.ndim:
        return lax.expand_dims(indices, [axis])
    return lax.transpose(indices, [*range(axis), *range(axis + 1, indices.ndim), axis])


def _moved(axes: Sequence[int], vector_axis: int) -> tuple[int, ...]:
    return tuple(axis - (axis > vector_axis) for axis in axes)


def gather(_: Any, attributes: Mapping[str, Any], __: Any) -> Function:
    given = stablehlo.GatherDimensionNumbers(attributes["dimension_numbers"])
    groups = (
        given.offset_dims,
        given.collapsed_slice_dims,
        given.start_index_map,
        given.operand_batching_dims,
    )
    partners = _moved(given.start_indices_batching_dims, given.index_vector_dim)
    numbers = lax.GatherDimensionNumbers(*map(tuple, (*groups, partners)))
    sizes, flags = integers(attributes["slice_sizes"]), _flags(attributes, "indices_are_sorted")
    return lambda x, at: lax.gather(
        x, _with_vectors_last(at, given.index_vector_dim), numbers, sizes, mode="clip", **flags
    )


def scatter(
    op: Any, attributes: Mapping[str, Any], operands: list[Atom], values: Values
) -> tuple[Function, str] | None:
    """The function and its mode. If it clamps, the indices in `operands` lose their own clamp."""
    function = _SCATTERS.get(combiner_of(op) or "")
    if function is None or aval_of(operands[0]).dtype.kind == "b":
        return None
    given = stablehlo.ScatterDimensionNumbers(attributes["scatter_dimension_numbers"])
    (target, indices, updates), indexed = operands, given.scattered_dims_to_operand_dims
    hidden = {*given.inserted_window_dims, *given.input_batching_dims}
    shown = (axis for axis in range(len(shape_of(target))) if axis not in hidden)
    widths = {a: shape_of(updates)[b] for a, b in zip(shown, given.update_window_dims, strict=True)}
    lasts = [shape_of(target)[axis] - widths.get(axis, 1) for axis in indexed]
    mode = "drop"
    if given.index_vector_dim == len(shape_of(indices)) - 1 and (
        inner := _unclamped(indices, lasts, values)
    ):
        mode, operands[1] = "clip", inner
    elif wide := [
        last for axis, last in zip(indexed, lasts, strict=True) if widths.get(axis, 1) > 1
    ]:
        low, high = values.bounds(indices) or (-1, 0)
        if low < 0 or high > min(wide):
            raise Declined(
                "order",
                "a window may be partly out of range, where StableHLO and XLA differ; "
                "clamp the indices",
            )
    groups = (
        given.update_window_dims,
        given.inserted_window_dims,
        indexed,
        given.input_batching_dims,
    )
    partners = _moved(given.scatter_indices_batching_dims, given.index_vector_dim)
    numbers = lax.ScatterDimensionNumbers(*map(tuple, (*groups, partners)))
    flags = _flags(attributes, "indices_are_sorted", "unique_indices")

    def apply(x: Any, at: Any, new: Any) -> Any:
        return function(
            x, _with_vectors_last(at, given.index_vector_dim), new, numbers, mode=mode, **flags
        )

    return apply, mode


def _unclamped(indices: Atom, lasts: Sequence[int], values: Values) -> Atom | None:
    """The indices before they were clamped to exactly the starts that are in range."""
    eqn = values.producer(indices)
    if eqn is None or eqn.primitive.name != "clamp":
        return None
    low, high = (values.constant(eqn.invars[i]) for i in (0, 2))
    is_exact = (
        low is not None and high is not None and not low.any() and (high == np.array(lasts)).all()
    )
    return eqn.invars[1] if is_exact else None
