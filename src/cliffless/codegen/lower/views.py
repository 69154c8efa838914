"""Primitives that only move elements, as maps from an output index to the operand's index."""

from typing import TypeAlias

from cliffless.codegen.ir import Affine
from cliffless.compat.jaxprs import Eqn, Var
from cliffless.jaxpr.ops import axis_map

Index: TypeAlias = tuple[Affine, ...]
Shape: TypeAlias = tuple[int, ...]


def address_of(index: Index, shape: Shape) -> Affine:
    address = Affine()
    for position, size in zip(index, shape, strict=True):
        address = address * size + position
    return address


def broadcast_index(index: Index, shape: Shape) -> Index:
    """The index into an operand of an elementwise primitive: a scalar, or of the same rank."""
    return tuple(Affine() if size == 1 else i for i, size in zip(index, shape, strict=False))


def operand_index(eqn: Eqn, output: Var, index: Index) -> Index:
    sources = axis_map(eqn, output)
    assert sources is not None
    return tuple(
        (Affine() if source.axis is None else index[source.axis] * source.step) + source.start
        for source in sources
    )
