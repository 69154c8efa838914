"""Loads and stores of a vector whose lanes are at known distances from each other."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from llvmlite import ir as llvm

from cliffless.codegen import ir
from cliffless.codegen.llvm.vectors import I64, Code, Vector, unsigned

MOST_IN_A_REGISTER, _MOST_WRITTEN_OUT = 16, 32


@dataclass(frozen=True)
class Access:
    """Each lane is `offsets[lane] + computed[lane]` elements after `pointer`.

    Attributes:
        whole: If the buffer starts at `pointer` and can live in registers, its padded length. It is
            then only ever moved whole, which lets LLVM keep it there.
    """

    code: Code
    pointer: llvm.Value
    dtype: np.dtype
    offsets: np.ndarray
    computed: Vector | None = None
    whole: int | None = None

    @property
    def is_a_run(self) -> bool:
        """Whether there are several lanes, each just after the one before it."""
        return self.computed is None and set(np.diff(self.offsets)) == {1}

    def load(self) -> Vector:
        """Loads the vector, or a scalar if all lanes are at one address."""
        code, offsets = self.code, self.offsets
        if self._is_a_loop(spread=4):
            pointer_of = self._pointers()
            return code.assemble(
                self.dtype, len(offsets), lambda i: code.load(pointer_of(i), self.dtype)
            )
        if self.computed is not None:
            return code.pack([code.load(self._lane(i), self.dtype) for i in range(len(offsets))])
        if len(offsets) > 1 and not np.ptp(offsets):
            offsets = offsets[:1]
        if self.whole:
            return code.load(self.pointer, self.dtype, self.whole).shuffled(offsets)
        if len(offsets) == 1:
            return code.load(self._at(offsets[0]), self.dtype)
        first, span = int(offsets.min()), int(np.ptp(offsets)) + 1
        distinct, order = np.unique(offsets, return_inverse=True)
        if is_dense(span, len(distinct)):
            return code.load(self._at(first), self.dtype, span).shuffled(offsets - first)
        return code.pack([code.load(self._at(at), self.dtype) for at in distinct]).shuffled(order)

    def load_where(self, wanted: Vector, start: llvm.Value, size: int) -> Vector:
        """Loads the wanted lanes. The others may be outside the `size` elements from `start`."""
        code, offsets, dtype = self.code, self.offsets[: wanted.width], self.dtype
        first, span = int(offsets.min()), int(np.ptp(offsets)) + 1
        if self.computed is None and span > 1 and is_dense(span, len(offsets)):
            if self.is_a_run:
                return code.load(self._at(first), dtype, span, wanted)
            # Shuffling a mask is very slow, so this reads all that is in the buffer.
            here, there = (code.index(code.builder.ptrtoint(p, I64)) for p in (self.pointer, start))
            place, width = (
                ((here - there) // dtype.itemsize).resized(unsigned(32)),
                MOST_IN_A_REGISTER,
            )
            places = place.broadcast(width) + code.constants(range(width), place.dtype)
            pieces = [
                code.load(self._at(at), dtype, width, places + at < size)
                for at in range(first, first + span, width)
            ]
            return code.joined(pieces).shuffled(offsets - first)
        if wanted.width == 1:
            return code.load(code.builder.select(wanted.value, self._at(first), start), dtype)
        pointer_of, is_wanted = self._pointers(), wanted.lanes()
        return code.assemble(
            dtype,
            wanted.width,
            lambda i: code.load(
                code.builder.select(is_wanted(i).value, pointer_of(i), start), dtype
            ),
        )

    def store(self, vector: Vector) -> None:
        code, offsets = self.code, self.offsets
        if self._is_a_loop(spread=1):
            pointer_of, value_of = self._pointers(), vector.lanes()
            code.loop(0, len(offsets), lambda i: code.store(value_of(i), pointer_of(i)))
        elif self.computed is not None:
            for lane in range(len(offsets)):
                code.store(vector.lane(lane), self._lane(lane))
        elif self.whole:
            source = np.zeros(self.whole, int)
            source[offsets] = np.arange(len(offsets))
            new = vector.broadcast(len(offsets)).shuffled(source).broadcast(self.whole)
            if len(offsets) < self.whole:
                changes = np.isin(np.arange(self.whole), offsets)
                old = code.load(self.pointer, self.dtype, self.whole)
                new = code.constants(changes, ir.BOOL).select(new, old)
            code.store(new, self.pointer)
        elif len(offsets) == 1:
            code.store(vector, self._at(offsets[0]))
        else:
            self.store_runs(vector)

    def store_runs(self, vector: Vector) -> None:
        """Stores each run of neighbouring elements at once."""
        order = np.unique(self.offsets, return_index=True)[1]  # padding repeats lanes
        for run in np.split(order, np.flatnonzero(np.diff(self.offsets[order]) != 1) + 1):
            self.code.store(vector.shuffled(run), self._at(self.offsets[run[0]]))

    def _is_a_loop(self, spread: int) -> bool:
        """Whether to loop over the lanes: code for each of many scattered ones compiles slowly."""
        count = len(self.offsets)
        return count > _MOST_WRITTEN_OUT and (
            self.computed is not None or np.ptp(self.offsets) >= spread * count
        )

    def _pointers(self) -> Callable[[Vector], llvm.Value]:
        places = self.code.constants(self.offsets, ir.INT64)
        place_of = (places if self.computed is None else places + self.computed).lanes()
        return lambda lane: self.code.offset(self.pointer, place_of(lane), self.dtype.itemsize)

    def _at(self, offset: int) -> llvm.Value:
        return (
            self.code.offset(self.pointer, int(offset), self.dtype.itemsize)
            if offset
            else self.pointer
        )

    def _lane(self, lane: int) -> llvm.Value:
        assert self.computed is not None
        return self.code.offset(
            self._at(self.offsets[lane]), self.computed.lane(lane), self.dtype.itemsize
        )


def is_dense(span: int, wanted: int) -> bool:
    """Whether to load all from the first wanted element to the last, and shuffle."""
    return span <= wanted * (4 if wanted >= 8 else 2)
