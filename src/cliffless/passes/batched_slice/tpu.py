"""Choosing a form for the TPU.

The figures are cycles, fitted to the compiler's own estimates for v4, v5e and v6e: from below for
stock's loop and from above for our forms, so that a form that is chosen is not estimated slower.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cliffless.jaxpr.findings import Declined
from cliffless.passes.batched_slice import dense, elements
from cliffless.passes.batched_slice.dense import Method
from cliffless.passes.batched_slice.windows import Windows

_LOOP_STEP = {"read": 1200, "update": 2400}
_NARROW_READ, _FEW_WINDOWS = 8, 16
_KERNEL = 1900
_PER_WORD = 0.03  # for a pass that reads and writes
_PER_COMPARED_WORD = 0.004
# The compiler reckons a fraction of a cycle per index. Nothing here could check that on a device,
# and memory latency makes it unlikely, so single elements win only by a wide margin.
_PER_INDEX = 4
_CLOSE = 1.25  # within this, a dense form is preferred
_MOST_COMPARED = 32  # columns: each is an operation to compile
_MOST_SCATTERED = 2**17  # indices: the compiler may sort more, and takes long over it
_ON_CHIP_BYTES = 2**25  # temporaries up to here stay in vector memory
_SUBLANES, _LANES = 8, 128


@dataclass(frozen=True)
class Candidate:
    name: str
    cycles: float
    scratch_bytes: float
    function: Callable[..., Any]
    is_dense: bool = True


class _Stage(NamedTuple):
    """The move along one axis. `words` counts the larger of its operand and its result."""

    words: float
    size: int
    width: int
    span: int


def becomes_a_loop(windows: Windows) -> bool:
    """Whether the compiler runs this one index vector at a time, as far as is known for sure."""
    indexing = windows.indexing
    moving = [axis for axis in windows.spans if axis in indexing.indexed]
    if windows.count < 2:
        return False
    if not windows.is_read:
        return any(axis in indexing.window_axes for axis in moving)
    widths = [indexing.window[axis] for axis in moving]
    whole_axes = sum(width > 1 for width in indexing.window) - sum(width > 1 for width in widths)
    partial_widths = [width for width in widths if width > 1]
    # It reads narrow windows element by element itself, and many with whole axes row by row.
    if len(partial_widths) != 1:
        return bool(partial_widths) and (not whole_axes or min(widths) >= _NARROW_READ)
    if whole_axes:
        return whole_axes == len(widths) == 1 and not windows.paired
    return partial_widths[0] >= _NARROW_READ or widths[-1] == 1


def choose(windows: Windows, split_axes: Collection[int], is_copied: bool) -> Candidate:
    """For windows that become a loop. Raises `Declined` if that is still the best.

    Unless the operand `is_copied` or filled in any case, the loop is taken to update it in place.
    """
    may_overlap = windows.free and not windows.eqn.params["unique_indices"]
    if may_overlap and windows.eqn.primitive.name == "scatter":
        raise Declined(
            "order",
            "the windows may overlap, and only XLA's loop keeps their order; "
            "`unique_indices=True` would say that they do not",
        )
    loop = windows.count * _LOOP_STEP["read" if windows.is_read else "update"]
    entries = math.prod(windows.shape) * (2 if is_copied else 1) + math.prod(windows.data_layout)
    # A tenth of the peak. The estimates of scratch space are about one and a half times too high.
    allowed_bytes = max(_ON_CHIP_BYTES, 0.15 * entries * windows.dtype.itemsize)
    candidates = [*_dense(windows, split_axes), *_elements(windows, is_copied)]
    viable = [c for c in candidates if c.cycles < loop and c.scratch_bytes <= allowed_bytes]
    if not viable:
        raise Declined(
            "slower",
            f"XLA's loop over {windows.count:,} windows touches only them, "
            "and no other form is expected to be quicker without more memory",
        )
    return min(viable, key=lambda c: c.cycles * (1 if c.is_dense else _CLOSE))


def _words(shape: Collection[int], dtype: Any) -> float:
    """Entries, padded to tiles in the best layout. Those wider than 32 bits count for more."""
    *rest, rows, lanes = sorted([1, 1, *shape])
    padded = (
        math.ceil(rows / _SUBLANES) * _SUBLANES if rows > 4 else 2 ** math.ceil(math.log2(rows))
    )
    return (
        math.prod(rest)
        * padded
        * math.ceil(lanes / _LANES)
        * _LANES
        * max(1, dtype.itemsize / 2 - 1)
    )


def _dense(windows: Windows, split_axes: Collection[int]) -> Iterator[Candidate]:
    if not isinstance(windows.dtype, np.dtype) or (windows.free and not windows.is_read):
        return
    dtype, stages = windows.dtype, list(_stages(windows))
    function = partial(dense.read if windows.is_read else dense.update, windows)
    size = min(dtype.itemsize, 4)  # of a word
    caution = 1 if len(stages) == 1 else 1.5  # one of two moving axes is laid out badly
    # The windows themselves may be laid out anew, and each stage but one stores its array.
    between = sum(s.words for s in stages) - max(s.words for s in stages)
    between += _words(windows.data_layout, dtype)
    if len(windows.shape) > 2 and windows.shape[-1] < _SUBLANES:  # and here so may the operand
        between += 2 * max(s.words for s in stages)
    has_bits = dtype.kind != "c" and not dtype.name.startswith(("int4", "uint4", "float4"))
    if max(s.width for s in stages) <= _MOST_COMPARED and (has_bits or not windows.is_read):
        # With a shared operand or few windows, each column may get a kernel of its own.
        kernels = sum(
            s.width if windows.free or windows.count <= _FEW_WINDOWS else 1 for s in stages
        )
        work = sum(s.words * (_PER_WORD + _PER_COMPARED_WORD * s.width) for s in stages)
        cycles = caution * (_KERNEL * kernels + work)
        yield Candidate(
            Method.COMPARE.value, cycles, size * between, partial(function, Method.COMPARE)
        )
    if not any(axis in split_axes for axis in windows.spans):  # a shift would cross the shards
        kernels, work, stored = 1, 0.0, between
        for stage in stages:
            *low, (unit, values) = dense.digits(stage.span)
            narrow = stage.words * min(1, (stage.width + unit) / stage.size)
            kernels, stored = kernels + 1 + len(low), stored + 2 * narrow
            work += stage.words * (_PER_WORD + _PER_COMPARED_WORD * values)
            work += 2 * _PER_WORD * narrow * len(low)
        cycles = caution * (_KERNEL * kernels + work)
        yield Candidate(Method.SHIFT.value, cycles, size * stored, partial(function, Method.SHIFT))


def _stages(windows: Windows) -> Iterator[_Stage]:
    """An update grows to the operand's size axis by axis, and a read shrinks from it."""
    axes, free = list(windows.spans), windows.data_layout[: len(windows.free)]
    for done, axis in enumerate(axes):
        narrow = axes[:done] if windows.is_read else axes[done + 1 :]
        sizes = (
            windows.indexing.window[a] if a in narrow else n for a, n in enumerate(windows.shape)
        )
        words = _words([*free, *sizes], windows.dtype)
        low, high = windows.spans[axis]
        yield _Stage(words, windows.shape[axis], windows.indexing.window[axis], high - low)


def _elements(windows: Windows, is_copied: bool) -> Iterator[Candidate]:
    free, rank, dtype = len(windows.free), elements.indexed_rank(windows), windows.dtype
    indices = math.prod(windows.data_layout[: free + rank])
    if (
        indices > (2**31 if windows.is_read else _MOST_SCATTERED)
        or math.prod(windows.shape[:rank]) >= 2**31
    ):
        return
    # Unless whole rows of lanes are moved, the compiler first lays the operand out flat.
    *_, rows, lanes = 1, *windows.shape
    fills_tiles = lanes % _LANES == 0 and (rows % _SUBLANES == 0 or _SUBLANES % rows == 0)
    moves_rows = rank < len(windows.shape) and fills_tiles
    relaid = _words(windows.data_layout, dtype) + (
        0 if moves_rows else _words(windows.shape, dtype)
    )
    cycles = 2 * _KERNEL + indices * _PER_INDEX + 2 * _PER_WORD * relaid
    if is_copied:  # the compiler hides the loop's copy behind other work, and not a scatter's
        cycles += _PER_WORD * _words(windows.shape, dtype)
    function = partial(elements.read if windows.is_read else elements.update, windows)
    what = f"a {'gather' if windows.is_read else 'scatter'} of single "
    what += "rows" if moves_rows else "elements"
    yield Candidate(what, cycles, 4 * (relaid + indices * rank), function, is_dense=False)
