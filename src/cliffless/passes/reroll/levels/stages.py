"""Cutting equations into *stages*, each of which computes every row of its results by itself.

A *row* is one position along the axis that the levels halve. Kernels see every array with that axis
first, so that a row is contiguous and has one shape on all levels.
"""

import contextlib
import itertools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import cast

import jax.numpy as jnp
from jax import lax

from cliffless.codegen.ir import DTYPES
from cliffless.codegen.lower.support import LOWERED
from cliffless.compat.jaxprs import Atom, Eqn, Var, aval_of, new_eqn
from cliffless.jaxpr.atoms import identity_of, is_array, resized, shape_of, size_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.compare import Mismatch
from cliffless.jaxpr.dataflow import producers, variables
from cliffless.jaxpr.ops import IDENTITIES, op_of
from cliffless.jaxpr.primitives import sides_of
from cliffless.passes.reroll.levels import rows
from cliffless.passes.reroll.levels.rows import Piece, Rows
from cliffless.passes.reroll.trees.instances import operand_axes, with_size

_MOST_PIECES, _DEEPEST = 12, 32
_MOST_TERMS = 16  # a library is better at a larger product


@dataclass(eq=False)
class Stage:
    """Equations on arrays of one length, each with that axis of its operands and of its result."""

    length: int
    axes: dict[Eqn, list[int | None]] = field(default_factory=dict)


class Cutter:
    """Follows the axis from each strided slice or pad of an array with one of these `lengths`.

    Attributes:
        stored: For what a stage computes, the array that its kernel would write.
        out: The equations that XLA needs to pass arrays to kernels, and to take them back.
    """

    def __init__(self, eqns: Sequence[Eqn], lengths: Collection[int]) -> None:
        self.stages: list[Stage] = []
        self.stored: dict[Var, Var] = {}
        self.out = Builder(eqns[0])
        self._made, self._lengths = producers(eqns), lengths
        self._axes: dict[Var, int] = {}
        self._rows: dict[Hashable, Rows] = {}
        self._fillers: dict[Hashable, Atom] = {}
        self._own: set[Var] = set()  # what the last stage makes
        self._later: set[Var] = set()  # what needs that stage to have ended
        for eqn in eqns:
            if not self._joins(eqn) and not (self._own | self._later).isdisjoint(
                variables(eqn.invars)
            ):
                self._later.update(eqn.outvars)

    def rows_of(self, atom: Atom, axis: int, depth: int = 0) -> Rows:
        """Through the slices, pads and joins that it is made by."""
        if (key := (identity_of(atom), axis)) not in self._rows:
            eqn = (
                self._made.get(atom) if isinstance(atom, Var) and atom not in self.stored else None
            )
            length = shape_of(atom)[axis]
            found = (
                self._viewed(eqn, atom, axis, depth + 1)
                if eqn and length and depth < _DEEPEST
                else None
            )
            if length and (found is None or len(found) > _MOST_PIECES):
                self.out.like = eqn or self.out.like
                whole = self.out.apply(lambda x: jnp.moveaxis(x, axis, 0), atom) if axis else atom
                found = [Piece(range(length), whole, 0, 1)]
            self._rows[key] = found or []
        return self._rows[key]

    def _joins(self, eqn: Eqn) -> bool:
        """Adds it to a stage, if it belongs in one."""
        if (axis := self._result_axis(eqn)) is None:
            return False
        if _moves_rows(eqn, axis):
            self._axes |= dict.fromkeys(eqn.outvars, axis)
            return False
        if (axes := self._operand_axes(eqn, axis)) is None:
            return False
        (result,), length = eqn.outvars, shape_of(eqn.outvars[0])[axis]
        is_open = self.stages and self.stages[-1].length == length
        if not is_open or not self._later.isdisjoint(variables(eqn.invars)):
            self.stages.append(Stage(length))
            self._own, self._later = set(), set()
        self.stages[-1].axes[eqn], self._axes[result] = [*axes, axis], axis
        self._own.add(result)
        self._store(eqn, axis, length)
        return True

    def _store(self, eqn: Eqn, axis: int, length: int) -> None:
        stored = result = eqn.outvars[0]
        if axis:
            stored, self.out.like = (
                resized(result, (length, *with_size(shape_of(result), axis))),
                eqn,
            )
            order = *range(1, axis + 1), 0, *range(axis + 1, len(shape_of(result)))
            self.out.eqns.append(
                new_eqn(lax.transpose_p, [stored], [result], {"permutation": order}, like=eqn)
            )
        self.stored[result] = stored
        self._rows[result, axis] = [Piece(range(length), stored, 0, 1)]

    def _result_axis(self, eqn: Eqn) -> int | None:
        op = op_of(eqn)
        if eqn.effects or op.axes is None or not all(map(_is_plain, (*eqn.invars, *eqn.outvars))):
            return None
        if (axis := strided_axis(eqn)) is not None:
            sizes = {
                shape_of(x)[axis] + i for x in (eqn.invars[0], *eqn.outvars) for i in (0, 1, 2)
            }
            if not sizes.isdisjoint(self._lengths):
                return axis
        known = {
            i: self._axes[x]
            for i, x in enumerate(eqn.invars)
            if isinstance(x, Var) and x in self._axes
        }
        links = (
            link
            for link in (op.axes(eqn, eqn.outvars[0]) if known else ())
            if link.operand in known
        )
        found = {{**link.kept, **link.shifted}.get(known[link.operand]) for link in links}
        return found.pop() if len(found) == 1 else None

    def _operand_axes(self, eqn: Eqn, axis: int) -> list[int | None] | None:
        """None unless a row of its result needs only that row of each operand that has rows."""
        if eqn.primitive.name not in LOWERED or eqn.outvars[1:] or not size_of(eqn.outvars[0]):
            return None
        if eqn.primitive.name == "dot_general" and sides_of(eqn).terms > _MOST_TERMS:
            return None
        with contextlib.suppress(Mismatch):
            axes = operand_axes(eqn, eqn.outvars[0], axis)
            pairs = zip(eqn.invars, axes, strict=True)
            if all(self._axes.get(x, own) == own for x, own in pairs if isinstance(x, Var)):
                return axes if any(own is not None for own in axes) else None
        return None

    def _viewed(self, eqn: Eqn, result: Atom, axis: int, depth: int) -> Rows | None:
        name, params, length = eqn.primitive.name, eqn.params, shape_of(result)[axis]
        if name == "broadcast_in_dim":
            kept = params["broadcast_dimensions"]
            if dict(zip(kept, shape_of(eqn.invars[0]), strict=True)).get(axis, 1) == 1:
                return [Piece(range(length), self._filler(eqn, eqn.invars[0], axis, kept))]
        if not _moves_rows(eqn, axis):
            return None
        old = self.rows_of(eqn.invars[0], axis, depth)
        if name == "slice":
            start, stride = (
                params["start_indices"][axis],
                params["strides"] and params["strides"][axis],
            )
            return rows.sliced(old, range(start, params["limit_indices"][axis], stride or 1))
        if name == "split":
            start = int(sum(params["sizes"][: eqn.outvars.index(cast(Var, result))]))
            return rows.sliced(old, range(start, start + length))
        if name == "concatenate":
            starts = itertools.accumulate((shape_of(x)[axis] for x in eqn.invars), initial=0)
            placed = zip(eqn.invars, starts, strict=False)
            return [
                each
                for x, start in placed
                for each in rows.spread(self.rows_of(x, axis, depth), start)
            ]
        if name == "pad":
            filler, count = (
                self._filler(eqn, eqn.invars[1], axis, ()),
                shape_of(eqn.invars[0])[axis],
            )
            return rows.padded(old, count, params["padding_config"][axis], filler)
        return rows.reversed_rows(old, length) if name == "rev" else old

    def _filler(self, eqn: Eqn, value: Atom, axis: int, kept: Sequence[int]) -> Atom:
        shape, self.out.like = with_size(shape_of(eqn.outvars[0]), axis, 1), eqn
        if (key := (identity_of(value), shape, tuple(kept))) not in self._fillers:
            self._fillers[key] = self.out.apply(
                lambda x: lax.broadcast_in_dim(x, shape, kept), value
            )
        return self._fillers[key]


def _moves_rows(eqn: Eqn, axis: int) -> bool:
    """Whether each row of its results is a row of an operand, or a pad's filling."""
    name, params = eqn.primitive.name, eqn.params
    if name == "slice":
        return len({with_size(shape_of(x), axis) for x in (*eqn.invars, *eqn.outvars)}) == 1
    if name == "pad":
        return _padded_axes(eqn) in ([], [axis])
    if name == "rev":
        return tuple(params["dimensions"]) == (axis,)
    if name in ("split", "concatenate"):
        return bool(params["axis" if name == "split" else "dimension"] == axis)
    return name in IDENTITIES and len(eqn.invars) == 1


def _is_plain(atom: Atom) -> bool:
    dtype = aval_of(atom).dtype if is_array(atom) else None
    return dtype in DTYPES or getattr(dtype, "kind", "") == "c"


def _padded_axes(pad: Eqn) -> list[int]:
    return [axis for axis, widths in enumerate(pad.params["padding_config"]) if any(widths)]


def strided_axis(eqn: Eqn) -> int | None:
    """The one axis along which a slice skips entries, or a pad leaves gaps."""
    if eqn.primitive.name == "pad":
        strides = [gap + 1 for *_, gap in eqn.params["padding_config"]]
    else:
        strides = (eqn.primitive.name == "slice" and eqn.params["strides"]) or []
    axes = [axis for axis, stride in enumerate(strides) if stride > 1]
    return axes[0] if len(axes) == 1 and _moves_rows(eqn, axes[0]) else None
