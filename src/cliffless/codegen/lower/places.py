"""Where an array's elements are in a buffer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cliffless.codegen import ir
from cliffless.codegen.ir import Affine
from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.views import Index, Shape
from cliffless.codegen.unrolling import short_axis
from cliffless.compat.jaxprs import Atom, aval_of
from cliffless.jaxpr.atoms import is_array, is_threefry_key, shape_of, size_of
from cliffless.jaxpr.findings import Declined

LINE_BYTES, LONG_ROW_BYTES = 64, 256


def scalars_in(atom: Atom) -> tuple[np.dtype, int]:
    """The type and number of the scalars in one element. Raises `Declined` for other types."""
    dtype = aval_of(atom).dtype if is_array(atom) else atom.aval
    if isinstance(dtype, np.dtype) and dtype.kind == "c":
        return np.finfo(dtype).dtype, 2
    if isinstance(dtype, np.dtype) and dtype in ir.DTYPES:
        return dtype, 1
    if is_array(atom) and is_threefry_key(dtype):
        return np.dtype(np.uint32), 2
    advice = "compute the loop in float32 or int32"
    raise Declined("dtype", f"kernels do not support the type {dtype}; {advice}")


def is_number(atom: Atom) -> bool:
    return scalars_in(atom)[1] == 1 or getattr(aval_of(atom).dtype, "kind", "") == "c"


def strides_of(shape: Shape, scale: int = 1) -> Shape:
    return tuple(scale * math.prod(shape[a + 1 :]) * (size > 1) for a, size in enumerate(shape))


def _strides_in(order: Sequence[int], shape: Shape, scale: int = 1) -> Shape:
    strides = dict(zip(order, strides_of(tuple(shape[a] for a in order), scale), strict=True))
    return tuple(strides[axis] for axis in range(len(shape)))


@dataclass(frozen=True)
class Place:
    """An array in a buffer. `scalars` has the offset of each scalar of an element.

    `part` is None for an array whose rows are the parts of the buffer.
    """

    buffer: ir.Buffer
    strides: Shape
    scalars: Shape
    start: Affine = field(default_factory=Affine)
    part: Affine | None = field(default_factory=Affine)

    @classmethod
    def argument(cls, parts: Sequence[Atom], permutation: Shape | None = None) -> "Place":
        """A new operand or result: one array, maybe transposed, or one for each row."""
        dtype, count = scalars_in(parts[0])
        buffer = ir.Buffer(dtype, count * size_of(parts[0]), len(parts))
        strides = strides_of(shape_of(parts[0]), count)
        if permutation is not None:
            strides = tuple(strides[permutation.index(axis)] for axis in range(len(strides)))
        return cls(buffer, strides, tuple(range(count)), part=None if parts[1:] else Affine())

    @classmethod
    def scratch(cls, atom: Atom, lanes: Lanes) -> "Place":
        """A new place for a lane's part.

        A pair's parts lie apart, and so do the positions along a short axis, so that each is a
        plain vector.
        """
        (dtype, count), shape = scalars_in(atom), lanes.own_shape(atom)
        size, axes = math.prod(shape), tuple(filter(None, lanes.of(atom)))
        buffer = ir.Buffer(dtype, count * size, lanes=axes)
        order = sorted(range(len(shape)), key=lambda axis: axis != short_axis(shape))
        return cls(buffer, _strides_in(order, shape), tuple(size * part for part in range(count)))

    @classmethod
    def dense(cls, atom: Atom, lanes: Lanes, order: Sequence[int]) -> "Place":
        """A new place for a lane's part, as C lays out the array with its axes in this order."""
        place, shape = cls.scratch(atom, lanes), lanes.own_shape(atom)
        count = len(place.scalars)
        return cls(place.buffer, _strides_in(order, shape, count), tuple(range(count)))

    @classmethod
    def aligned(cls, atom: Atom, lanes: Lanes) -> "Place":
        """As `scratch`, but each long row of a matrix starts a cache line."""
        place, shape = cls.scratch(atom, lanes), lanes.own_shape(atom)
        size = place.buffer.dtype.itemsize
        if len(shape) != 2 or len(place.scalars) > 1 or shape[1] * size < LONG_ROW_BYTES:
            return place
        pitch = shape[1] + -shape[1] % (LINE_BYTES // size)
        return cls(replace(place.buffer, size=shape[0] * pitch), (pitch * (shape[0] > 1), 1), (0,))

    def is_laid_out_like(self, other: "Place") -> bool:
        return other.buffer.parts == 1 and (self.strides, self.scalars) == (
            other.strides,
            other.scalars,
        )

    def address(self, index: Sequence[Affine]) -> Affine:
        address = self.start
        for position, stride in zip(index, self.strides, strict=False):
            address += position * stride
        return address

    def addresses(self, index: Index) -> list[Affine]:
        return [self.address(index) + offset for offset in self.scalars]

    def row(self, position: Affine) -> "Place":
        if self.part is None:
            return replace(self, part=position)
        return replace(self, start=self.address([position]), strides=self.strides[1:])
