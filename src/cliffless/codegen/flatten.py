"""Making one axis of several, so that a vector can run on from one row into the next."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cliffless.codegen import ir


def flattened(
    body: Sequence[ir.Statement], axes: Sequence[ir.Axis]
) -> tuple[ir.Axis, tuple[ir.Statement, ...]]:
    """An axis that counts through `axes`, and the stages and loops in terms of it.

    An address that does not advance evenly along it divides the old positions out again.
    """
    if len(axes) == 1:
        return axes[0], tuple(body)
    flat = ir.Axis(math.prod(axis.extent for axis in axes))
    strides = [math.prod(axis.extent for axis in axes[i + 1 :]) for i in range(len(axes))]
    positions = {axis: ir.Value(ir.INT64) for axis in axes}

    def moved(address: ir.Affine) -> ir.Affine:
        factors = [address.factor(axis) for axis in axes]
        rest = ir.Affine(address.offset, tuple(t for t in address.terms if t[0] not in positions))
        if factors == [factors[-1] * stride for stride in strides]:
            return rest + ir.Affine.of(flat) * factors[-1]
        return sum((ir.Affine.of(positions[a]) * address.factor(a) for a in axes), rest)

    @functools.cache
    def widened(buffer: ir.Buffer) -> ir.Buffer:
        others = tuple(lane for lane in buffer.lanes or () if lane not in positions)
        return buffer if others == (buffer.lanes or ()) else replace(buffer, lanes=(*others, flat))

    def rewrite(each: ir.Statement) -> ir.Statement:
        if isinstance(each, ir.Load | ir.Store):
            return replace(each, buffer=widened(each.buffer), address=moved(each.address))
        if isinstance(each, ir.Position):
            return replace(each, address=moved(each.address))
        if isinstance(each, ir.Stage):
            read = {symbol for inner in ir.walk(each.body) for symbol in ir.symbols_read(inner)}
            needed = ((a, s) for a, s in zip(axes, strides, strict=True) if positions[a] in read)
            first = (new for a, s in needed for new in _position(positions[a], flat, s, a.extent))
            return replace(each, body=(*first, *each.body))
        return each

    return flat, ir.rewritten(body, rewrite)


def _position(result: ir.Value, flat: ir.Axis, stride: int, extent: int) -> list[ir.Statement]:
    """result = flat // stride % extent, in 32 bits if possible, where it vectorises."""
    dtype = np.dtype(np.uint32 if flat.extent < 2**32 else np.uint64)
    whole, narrow, quotient, position = ir.Value(ir.INT64), *(ir.Value(dtype) for _ in range(3))
    return [
        ir.Position(whole, ir.Affine.of(flat)),
        ir.Compute(narrow, "convert", (whole,)),
        ir.Compute(quotient, "div", (narrow, ir.Constant(dtype, stride))),
        ir.Compute(position, "rem", (quotient, ir.Constant(dtype, extent))),
        ir.Compute(result, "convert", (position,)),
    ]
