"""Cutting equations into *stages*, each of which computes every row of its results by itself."""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from jax import lax

from cliffless.codegen.ir import DTYPES
from cliffless.codegen.lower.support import LOWERED
from cliffless.compat.jaxprs import Atom, Eqn, Var, aval_of
from cliffless.jaxpr.atoms import identity_of, is_array, resized, shape_of, size_of
from cliffless.jaxpr.axes import Link
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.dataflow import variables
from cliffless.jaxpr.ops import IDENTITIES, Kind, op_of
from cliffless.passes.reroll.levels import rows
from cliffless.passes.reroll.levels.rows import Piece, Rows

_SHAPES = "shape", "new_sizes", "limit_indices"
_MOST_PIECES, _MOST_MULTIPLIES_IN_A_ROW = 12, 4096


@dataclass(eq=False)
class Stage:
    """Equations on arrays of one length. `by_rows` says of each operand whether it has rows."""

    length: int
    by_rows: dict[Eqn, list[bool]] = field(default_factory=dict)


class Cutter:
    """Follows the axis after the `batch` axes, from each strided slice or pad along it.

    Attributes:
        views: The arrays whose rows are only other arrays' rows, and which need not be stored.
        out: The equations that make the rows which fill a pad or a broadcast.
    """

    def __init__(self, eqns: Sequence[Eqn], batch: tuple[int, ...]) -> None:
        self.batch, self.axis = batch, len(batch)
        self.stages: list[Stage] = []
        self.views: dict[Var, Rows] = {}
        self.out = Builder(eqns[0])
        self._fillers: dict[Hashable, Atom] = {}
        self._reached: set[Var] = set()
        self._own: set[Var] = set()  # what the last stage makes
        self._later: set[Var] = set()  # what needs that stage to have ended
        for eqn in eqns:
            self._add(eqn)

    def rows_of(self, atom: Atom) -> Rows:
        if isinstance(atom, Var) and atom in self.views:
            return self.views[atom]
        length = shape_of(atom)[self.axis]
        return [Piece(range(length), atom, 0, 1)] * bool(length)

    def one_row(self, atom: Atom) -> Var:
        return resized(atom, (1,) * (self.axis + 1) + shape_of(atom)[self.axis + 1 :])

    def for_one_row(self, eqn: Eqn) -> dict[str, Any]:
        """Its parameters, where every array has one row."""
        ones, params = (1,) * (self.axis + 1), eqn.params
        return params | {key: (*ones, *params[key][len(ones) :]) for key in _SHAPES & params.keys()}

    def _add(self, eqn: Eqn) -> None:
        operands, is_fit = variables(eqn.invars), self._is_fit(eqn)
        is_reached = not self._reached.isdisjoint(operands)
        if is_fit and (views := self._views(eqn)) and max(map(len, views)) <= _MOST_PIECES:
            self.views.update(zip(eqn.outvars, views, strict=True))
            self._reached.update(eqn.outvars if is_reached or is_strided(eqn) else ())
        elif is_fit and is_reached and (by_rows := self._operands_by_rows(eqn)):
            length = shape_of(eqn.outvars[0])[self.axis]
            lengths = {stage.length for stage in self.stages[-1:]}
            if lengths != {length} or not self._later.isdisjoint(operands):
                self.stages.append(Stage(length))
                self._own, self._later = set(), set()
            self.stages[-1].by_rows[eqn] = by_rows
            self._own.update(eqn.outvars)
            self._reached.update(eqn.outvars)
            return
        if not (self._own.isdisjoint(operands) and self._later.isdisjoint(operands)):
            self._later.update(eqn.outvars)

    def _is_fit(self, eqn: Eqn) -> bool:
        atoms = (*eqn.invars, *eqn.outvars)
        if eqn.effects or not eqn.outvars or not all(map(_is_plain, atoms)):
            return False
        return all(map(self._has_rows, eqn.outvars))

    def _has_rows(self, atom: Atom) -> bool:
        shape = shape_of(atom)
        is_empty = 0 in shape[self.axis + 1 :]
        return shape[: self.axis] == self.batch and len(shape) > self.axis and not is_empty

    def _views(self, eqn: Eqn) -> list[Rows] | None:
        """The rows of each result, if it only moves whole rows."""
        name, params, axis, result = eqn.primitive.name, eqn.params, self.axis, eqn.outvars[0]
        length, rest = shape_of(result)[axis], shape_of(result)[axis + 1 :]
        if name == "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], shape_of(eqn.invars[0]), strict=True))
            if length and sizes.get(axis, 1) == 1:
                row = self._filler(eqn.invars[0], result, params["broadcast_dimensions"])
                return [[Piece(range(length), row)]]
        arrays = eqn.invars[:1] if name == "pad" else eqn.invars
        if not arrays or not all(
            self._has_rows(x) and shape_of(x)[axis + 1 :] == rest for x in arrays
        ):
            return None
        old, lengths = self.rows_of(arrays[0]), [shape_of(x)[axis] for x in arrays]
        if name == "slice":
            stride = (params["strides"] or [1] * (axis + 1))[axis]
            taken = range(params["start_indices"][axis], params["limit_indices"][axis], stride)
            return [rows.sliced(old, taken)]
        if name == "split" and params["axis"] == axis:
            ends = itertools.accumulate(map(int, params["sizes"]), initial=0)
            return [rows.sliced(old, range(*each)) for each in itertools.pairwise(ends)]
        if name == "rev" and tuple(params["dimensions"]) == (axis,):
            return [rows.reversed_rows(old, length)]
        if name == "concatenate" and params["dimension"] == axis:
            placed = zip(arrays, itertools.accumulate(lengths, initial=0), strict=False)
            return [[p for x, start in placed for p in rows.spread(self.rows_of(x), start)]]
        if name == "pad" and padded_axes(eqn) in ([], [axis]):
            filler = self._filler(eqn.invars[1], result, ())
            return [rows.padded(old, lengths[0], params["padding_config"][axis], filler)]
        return [old] if name in IDENTITIES and len(arrays) == 1 else None

    def _filler(self, value: Atom, like: Var, axes: Sequence[int]) -> Atom:
        shape = (*self.batch, 1, *shape_of(like)[self.axis + 1 :])
        if (key := (identity_of(value), shape, tuple(axes))) not in self._fillers:
            self._fillers[key] = self.out.apply(
                lambda x: lax.broadcast_in_dim(x, shape, axes), value
            )
        return self._fillers[key]

    def _operands_by_rows(self, eqn: Eqn) -> list[bool] | None:
        """None unless a row of its result needs only that row of each operand that has rows."""
        op, result = op_of(eqn), eqn.outvars[0]
        is_known = eqn.primitive.name in LOWERED and op.kind is not Kind.LOOKUP
        if not is_known or op.axes is None or eqn.outvars[1:] or not size_of(result):
            return None
        links = {link.operand: link for link in op.axes(eqn, result)}
        if len(links) != len(eqn.invars):
            return None
        by_rows = [self._follows(x, links[i], result) for i, x in enumerate(eqn.invars)]
        for position, operand in enumerate(eqn.invars):
            link = links[position]
            targets = (
                t for a, t in {**link.kept, **link.shifted}.items() if shape_of(operand)[a] > 1
            )
            if not (by_rows[position] or (link.spreads and all(t > self.axis for t in targets))):
                return None
        if op.kind is Kind.PRODUCT:  # a library is better at a large one
            sizes = (
                size_of(self.one_row(x) if is_row else x)
                for x, is_row in zip(eqn.invars, by_rows, strict=True)
            )
            if math.prod(sizes) * size_of(self.one_row(result)) > _MOST_MULTIPLIES_IN_A_ROW**2:
                return None
        return by_rows if any(by_rows) else None

    def _follows(self, operand: Atom, link: Link, result: Var) -> bool:
        """Whether its rows are the result's, or it has one row that serves for all."""
        if not self._has_rows(operand) or any(link.kept.get(a) != a for a in range(self.axis + 1)):
            return False
        length = shape_of(operand)[self.axis]
        return length == shape_of(result)[self.axis] or (length == 1 and link.spreads)


def _is_plain(atom: Atom) -> bool:
    return is_array(atom) and (
        aval_of(atom).dtype in DTYPES or aval_of(atom).dtype.name.startswith("complex")
    )


def padded_axes(pad: Eqn) -> list[int]:
    return [axis for axis, widths in enumerate(pad.params["padding_config"]) if any(widths)]


def is_strided(eqn: Eqn) -> bool:
    gaps = (gap for *_, gap in eqn.params.get("padding_config", ()))
    return any(gaps) or any(stride > 1 for stride in eqn.params.get("strides") or ())
