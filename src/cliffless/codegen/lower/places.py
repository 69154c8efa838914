"""Where an array's elements are in a buffer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cliffless.codegen import ir
from cliffless.codegen.ir import Affine
from cliffless.codegen.lower.elements import dtype_of
from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.views import Index, Shape
from cliffless.compat.jaxprs import Atom, aval_of
from cliffless.jaxpr.atoms import is_array, is_threefry_key, shape_of, size_of
from cliffless.jaxpr.findings import Declined


def scalars_in(atom: Atom) -> tuple[np.dtype, int]:
    """The type and number of the scalars in one element. Raises `Declined` for other types."""
    dtype = aval_of(atom).dtype if is_array(atom) else None
    if dtype is not None and not size_of(atom):
        raise Declined("empty", "an array is empty")
    if dtype is not None and is_threefry_key(dtype):
        return np.dtype(np.uint32), 2
    if isinstance(dtype, np.dtype) and dtype.kind == "c":
        return np.finfo(dtype).dtype, 2
    return dtype_of(atom), 1


def strides_of(shape: Shape, scale: int = 1) -> Shape:
    return tuple(scale * math.prod(shape[a + 1 :]) * (size > 1) for a, size in enumerate(shape))


@dataclass(frozen=True)
class Place:
    """`parts` has the offset of each scalar of an element."""

    buffer: ir.Buffer
    strides: Shape
    parts: Shape
    start: Affine = field(default_factory=Affine)

    @classmethod
    def argument(cls, atom: Atom) -> "Place":
        """A new operand or result of the kernel."""
        dtype, count = scalars_in(atom)
        buffer = ir.Buffer(dtype, count * size_of(atom))
        return cls(buffer, strides_of(shape_of(atom), count), tuple(range(count)))

    @classmethod
    def scratch(cls, atom: Atom, lanes: Lanes) -> "Place":
        """A pair's parts lie apart, so that each is a plain vector."""
        (dtype, count), shape = scalars_in(atom), lanes.own_shape(atom)
        size, axes = math.prod(shape), tuple(filter(None, lanes.of(atom)))
        buffer = ir.Buffer(dtype, count * size, lanes=axes)
        return cls(buffer, strides_of(shape), tuple(range(0, count * size, size)))

    def address(self, index: Sequence[Affine]) -> Affine:
        address = self.start
        for position, stride in zip(index, self.strides, strict=False):
            address += position * stride
        return address

    def addresses(self, index: Index) -> list[Affine]:
        return [self.address(index) + part for part in self.parts]

    def row(self, position: Affine) -> "Place":
        return replace(self, start=self.address([position]), strides=self.strides[1:])
