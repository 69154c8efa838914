"""Undoing `unstack` where the rows of a scan's output are only put together again.

    a, b, c = unstack(ys); stack([first, a, b, c])   ->   concatenate([first[None], ys])

This covers `jnp.stack`, the tree of concatenates from `jnp.array`, and `jnp.concatenate`, along
any axis, with the rows reversed, strided or interleaved.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from cliffless.compat.jaxprs import Atom, Eqn, Var
from cliffless.jaxpr.atoms import shape_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.dataflow import fold_copies, producers, use_counts, variables
from cliffless.jaxpr.windows import WindowFinder

_MOST_INTERLEAVED = 64
MOST_SLICED_ROWS = 16


@dataclass(frozen=True)
class _Row:
    stacked: Var
    index: int
    shape: tuple[int, ...]  # as the gather sees it


@dataclass(frozen=True)
class _Run:
    """`count` rounds of the rows in `first`, each round `stride` rows further on."""

    first: Sequence[_Row]
    stride: int
    count: int


class Regatherer:
    """Rewrites gathers and drops dead code.

    Attributes:
        gathered: Per stacked output, how many of its rows went into gathers.
        loose: Per stacked output, how many of its rows are still used one by one.
        returned: How many of those are results of the jaxpr.
    """

    def __init__(
        self,
        eqns: Sequence[Eqn],
        results: Sequence[Atom],
        stacked: Collection[Var],
        finals: Mapping[Var, Var],
    ) -> None:
        self._eqns, self._results, self._stacked, self._finals = eqns, results, stacked, finals
        self._producers = producers(eqns)
        self._uses = use_counts(eqns, results)
        self._window_of = WindowFinder(self._producers)
        self._result_vars = frozenset(variables(results))
        self._flattened: set[Eqn] = set()
        self.gathered: Counter[Var] = Counter()
        self.loose: Counter[Var] = Counter()
        self.returned: Counter[Var] = Counter()

    def rewrite(self) -> list[Eqn]:
        needed = set(self._result_vars)
        kept: list[Eqn] = []
        for eqn in reversed(self._eqns):
            if not eqn.effects and needed.isdisjoint(eqn.outvars):
                continue
            replacement = [eqn]
            if eqn.primitive.name in ("stack", "concatenate") and eqn not in self._flattened:
                replacement = self._gather(eqn)
            elif eqn.primitive.name == "unstack":
                replacement = self._unstack(eqn, needed)
            for new in reversed(replacement):
                needed.update(variables(new.invars))
                kept.append(new)
        return fold_copies(kept[::-1], self._results)

    def _unstack(self, eqn: Eqn, needed: Collection[Var]) -> list[Eqn]:
        """JAX lowers every row of an `unstack`, so slice out the few that are left."""
        (array,), axis = eqn.invars, eqn.params["axis"]
        rows = {index: var for index, var in enumerate(eqn.outvars) if var in needed}
        if isinstance(array, Var) and array in self._stacked:
            self.loose[array] = sum(var not in self._finals for var in rows.values())
            self.returned[array] = len(self._result_vars.intersection(rows.values()))
        if len(rows) > MOST_SLICED_ROWS or len(rows) == len(eqn.outvars):
            return [eqn]
        builder = Builder(eqn)
        for index, var in rows.items():
            value = self._finals.get(var) or builder.apply(
                lambda x, index=index: jax.lax.index_in_dim(x, index, axis, keepdims=False), array
            )
            builder.define(var, value)
        return builder.eqns

    def _gather(self, eqn: Eqn) -> list[Eqn]:
        is_stack = eqn.primitive.name == "stack"
        axis = eqn.params["axis" if is_stack else "dimension"]
        pieces = list(eqn.invars) if is_stack else self._concatenated(eqn)
        rows = list(map(self._row, pieces))
        if is_stack and (shuffled := self._shuffled(eqn, rows)):
            return shuffled
        parts: list[Atom | _Run] = []
        position = 0
        while position < len(pieces):
            run = _run_at(rows, position)
            parts.append(run or pieces[position])
            position += len(run.first) * run.count if run else 1
        if len(parts) == len(pieces):
            return [eqn]

        builder, blocks = Builder(eqn), []
        for part in parts:
            if isinstance(part, _Run):
                self.gathered.update({row.stacked: part.count for row in part.first})
                blocks.append(_join(builder, part, axis, is_stack))
            elif is_stack:
                blocks.append(builder.apply(lambda x: jnp.expand_dims(x, axis), part))
            else:
                blocks.append(part)
        builder.define(
            eqn.outvars[0], builder.apply(lambda *xs: jnp.concatenate(xs, axis), *blocks)
        )
        return builder.eqns

    def _shuffled(self, stack: Eqn, rows: Sequence[_Row | None]) -> list[Eqn] | None:
        """For the rows of several outputs in no regular order, with other values among them."""
        counts = Counter(row.stacked for row in rows if row)
        following = _run_at(rows, len(rows) // 2), _run_at(rows, len(rows) // 4)
        is_regular = any(run and run.count >= MOST_SLICED_ROWS / 2 for run in following)
        if is_regular or len(counts) < 2 or counts.total() <= MOST_SLICED_ROWS:
            return None
        builder, shape = Builder(stack), shape_of(stack.invars[0])
        blocks = [builder.reshape(var, (shape_of(var)[0], *shape)) for var in counts]
        if others := [piece for piece, row in zip(stack.invars, rows, strict=True) if not row]:
            blocks.append(builder.stack(others))
        starts = [0, *itertools.accumulate(shape_of(block)[0] for block in blocks)]
        first, further = (
            dict(zip(counts, starts, strict=False)),
            itertools.count(starts[len(counts)]),
        )
        order = np.array([first[row.stacked] + row.index if row else next(further) for row in rows])

        def gather(*blocks: jax.Array) -> jax.Array:
            taken = jnp.concatenate(blocks).at[order.astype(np.int32)].get(mode="promise_in_bounds")
            return jnp.moveaxis(taken, 0, stack.params["axis"])

        self.gathered.update(counts)
        builder.define(stack.outvars[0], builder.apply(gather, *blocks))
        return builder.eqns

    def _concatenated(self, root: Eqn) -> list[Atom]:
        pieces, pending = [], root.invars[::-1]
        while pending:
            atom = pending.pop()
            is_private = isinstance(atom, Var) and self._uses[atom] == 1
            eqn = self._producers.get(atom) if isinstance(atom, Var) and is_private else None
            if eqn is not None and (eqn.primitive, eqn.params) == (root.primitive, root.params):
                self._flattened.add(eqn)
                pending += eqn.invars[::-1]
            else:
                pieces.append(atom)
        return pieces

    def _row(self, piece: Atom) -> _Row | None:
        window = self._window_of(piece)
        if window is None or not isinstance(window.base, Var) or window.base not in self._stacked:
            return None
        if window.size != (1, *shape_of(window.base)[1:]):
            return None
        return _Row(window.base, window.start[0], shape_of(piece))


def _run_at(rows: Sequence[_Row | None], start: int) -> _Run | None:
    first: list[_Row] = []
    for row in rows[start : start + _MOST_INTERLEAVED + 1]:
        if row is None or (first and row.shape != first[0].shape):
            return None
        if first and row.stacked is first[0].stacked and row.index != first[0].index:
            stride = row.index - first[0].index
            break
        first.append(row)
    else:
        return None

    def round_of(count: int) -> list[_Row]:
        return [_Row(row.stacked, row.index + count * stride, row.shape) for row in first]

    count = 1
    while rows[start + count * len(first) : start + (count + 1) * len(first)] == round_of(count):
        count += 1
    return _Run(first, stride, count) if count > 1 else None


def _join(builder: Builder, run: _Run, axis: int, is_stack: bool) -> Atom:
    """What stacking or concatenating the run's rows along `axis` gives."""
    shape = run.first[0].shape
    if not is_stack and shape[axis] == 1:  # a plain transpose, which a kernel can absorb
        shape, is_stack = shape[:axis] + shape[axis + 1 :], True

    def rows_from(stacked: jax.Array, first: int) -> jax.Array:
        low, high = sorted((first, first + (run.count - 1) * run.stride))
        rows = stacked
        if run.count < len(stacked):  # even a whole slice would keep a kernel from transposing
            rows = jax.lax.slice_in_dim(stacked, low, high + 1, abs(run.stride))
        return (rows if run.stride > 0 else jax.lax.rev(rows, (0,))).reshape(run.count, *shape)

    def join(*arrays: jax.Array) -> jax.Array:
        columns = [
            rows_from(array, row.index) for array, row in zip(arrays, run.first, strict=True)
        ]
        total = run.count * len(columns)
        rows = columns[0] if len(columns) == 1 else jnp.stack(columns, 1).reshape(total, *shape)
        rows = jnp.moveaxis(rows, 0, axis)
        return rows if is_stack else jax.lax.collapse(rows, axis, axis + 2)

    return builder.apply(join, *(row.stacked for row in run.first))
