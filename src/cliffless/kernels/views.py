"""Primitives that only move elements, as maps from an output index to the operand's index."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from cliffless.compat.jaxprs import Eqn, Var
from cliffless.ir.atoms import shape_of
from cliffless.ir.findings import Declined
from cliffless.kernels.ir import Affine

Index: TypeAlias = tuple[Affine, ...]
Shape: TypeAlias = tuple[int, ...]


def without_unit_axes(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def with_unit_axes(index: Sequence[Affine], shape: Shape) -> Index:
    """Spread an index over the axes of `shape` that are longer than 1."""
    remaining = iter(index)
    return tuple(Affine() if size == 1 else next(remaining) for size in shape)


def address_of(index: Index, shape: Shape) -> Affine:
    address = Affine()
    for position, size in zip(index, shape, strict=True):
        address = address * size + position
    return address


def broadcast_index(index: Index, shape: Shape) -> Index:
    """The index into an operand of an elementwise primitive: a scalar, or of the same rank."""
    return tuple(Affine() if size == 1 else i for i, size in zip(index, shape, strict=False))


def operand_index(eqn: Eqn, output: Var, index: Index) -> Index:
    return _MAPS[eqn.primitive.name](eqn, output, index, **eqn.params)


def _broadcast(eqn: Eqn, _: Var, index: Index, broadcast_dimensions: Shape, **__: Any) -> Index:
    return broadcast_index(tuple(index[i] for i in broadcast_dimensions), shape_of(eqn.invars[0]))


def _reshape(eqn: Eqn, output: Var, index: Index, **params: Any) -> Index:
    before, after = shape_of(eqn.invars[0]), shape_of(output)
    permutes = eqn.primitive.name == "reshape" and params["dimensions"] is not None
    if permutes or without_unit_axes(before) != without_unit_axes(after):
        raise Declined("a `reshape` merges or splits axes")
    return with_unit_axes([i for i, size in zip(index, after, strict=True) if size != 1], before)


def _transpose(_: Eqn, __: Var, index: Index, permutation: Shape) -> Index:
    return tuple(index[list(permutation).index(axis)] for axis in range(len(index)))


def _rev(_: Eqn, output: Var, index: Index, dimensions: Shape) -> Index:
    shape = shape_of(output)
    return tuple(i * -1 + (shape[a] - 1) if a in dimensions else i for a, i in enumerate(index))


def _slice(_: Eqn, __: Var, index: Index, start_indices: Shape, strides: Any, **___: Any) -> Index:
    steps = strides or [1] * len(index)
    return tuple(
        i * step + start for i, step, start in zip(index, steps, start_indices, strict=True)
    )


def _split(eqn: Eqn, output: Var, index: Index, sizes: Shape, axis: int) -> Index:
    start = sum(sizes[: eqn.outvars.index(output)])
    return (*index[:axis], index[axis] + start, *index[axis + 1 :])


def _unstack(eqn: Eqn, output: Var, index: Index, axis: int) -> Index:
    return (*index[:axis], Affine(eqn.outvars.index(output)), *index[axis:])


_MAPS: dict[str, Callable[..., Index]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": _transpose,
    "rev": _rev,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
}

SUPPORTED = frozenset(_MAPS)
