"""The gradient of `x[t]`: each step pads its piece to the size of `x`, and adds it to a total.

Rolled as they stand, these take quadratic time. So they become one of:

    pad(a) + pad(b) + pad(c)   ->   concatenate([a, b, c])     if the pieces cover an axis
                               ->   scatter_add(stack([a, b, c]))   if they overlap or leave gaps
    total + pad(a)             ->   total[window] += a         if the total is read in between
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Literal, Var, aval_of
from cliffless.jaxpr.atoms import bytes_of, literal_value, resized, shape_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.dataflow import fold_copies, live_eqns, producers, use_counts
from cliffless.jaxpr.sharding import Splits
from cliffless.passes.forms import FEWEST_STEPS
from cliffless.perf.choice import allowed_growth


class _Piece(NamedTuple):
    value: Atom
    start: tuple[int, ...]


def without_pad_chains(jaxpr: Jaxpr, splits: Splits | None) -> Jaxpr:
    pads = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "pad" and _pads_with_zeros(eqn)]
    alike = Counter(aval_of(eqn.outvars[0]) for eqn in pads)
    pieces = {
        eqn.outvars[0]: _Piece(
            eqn.invars[0], tuple(int(low) for low, _, _ in eqn.params["padding_config"])
        )
        for eqn in pads
        if alike[aval_of(eqn.outvars[0])] >= FEWEST_STEPS and not _grows_a_split_axis(eqn, splits)
    }
    if not pieces:
        return jaxpr
    uses, defined = use_counts(jaxpr.eqns, jaxpr.outvars), producers(jaxpr.eqns)
    sums = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "add_any"]
    inner = {a for eqn in sums for a in eqn.invars if isinstance(a, Var) and uses[a] == 1}
    inner &= {eqn.outvars[0] for eqn in sums}
    replaced: dict[Eqn, list[Eqn]] = {}
    for root in (eqn for eqn in sums if eqn.outvars[0] not in inner):
        terms, pending = [], root.invars[::-1]
        while pending:
            if isinstance(atom := pending.pop(), Var) and atom in inner:
                pending += defined[atom].invars[::-1]
            else:
                terms.append(atom)
        padded = [pieces[term] for term in terms if isinstance(term, Var) and term in pieces]
        others = [term for term in terms if not (isinstance(term, Var) and term in pieces)]
        if padded and len(others) < FEWEST_STEPS:
            replaced[root] = _sum_of(padded, others, root)
    eqns = [new for eqn in jaxpr.eqns for new in replaced.get(eqn, [eqn])]
    return jaxprs.with_eqns(jaxpr, fold_copies(live_eqns(eqns, jaxpr.outvars), jaxpr.outvars))


def _pads_with_zeros(eqn: Eqn) -> bool:
    filler, config = eqn.invars[1], eqn.params["padding_config"]
    is_zero = isinstance(filler, Literal) and not literal_value(filler).any()
    return is_zero and all(low >= 0 and high >= 0 and not gaps for low, high, gaps in config)


def _grows_a_split_axis(pad: Eqn, splits: Splits | None) -> bool:
    grown = (axis for axis, sides in enumerate(pad.params["padding_config"]) if any(sides))
    return splits is not None and not splits[pad.outvars[0]].isdisjoint(grown)


def _sum_of(pieces: list[_Piece], others: list[Atom], root: Eqn) -> list[Eqn]:
    out, result = Builder(root), root.outvars[0]
    whole = _covering(out, pieces, result) if len(pieces) >= FEWEST_STEPS else None
    terms = [*others, *([] if whole is None else [whole])]
    total = (
        out.apply(lambda *xs: sum(xs[1:], xs[0]), *terms)
        if terms
        else out.apply(jnp.zeros_like, result)
    )
    by_shape = defaultdict(list)
    for piece in pieces if whole is None else ():
        by_shape[shape_of(piece.value)].append(piece)
    for alike in by_shape.values():
        stacked_bytes = sum(bytes_of(piece.value) for piece in alike)
        if len(alike) >= FEWEST_STEPS and stacked_bytes <= bytes_of(result) + allowed_growth(0):
            starts = out.constant(np.array([piece.start for piece in alike], np.int32))
            total = out.apply(_scatter, total, starts, out.stack([piece.value for piece in alike]))
        else:
            for value, start in alike:
                corner = [out.constant(np.array(offset, np.int32)) for offset in start]
                total = out.apply(_add_to_window, total, value, *corner)
    out.define(result, total)
    return out.eqns


def _covering(out: Builder, pieces: Sequence[_Piece], result: Var) -> Atom | None:
    """The pieces side by side and padded once, if they follow one another along one axis."""
    pieces = sorted(pieces, key=lambda piece: piece.start)
    starts, sizes = (
        np.array([p.start for p in pieces]),
        np.array([shape_of(p.value) for p in pieces]),
    )
    moving = np.flatnonzero(((starts != starts[0]) | (sizes != sizes[0])).any(axis=0))
    if len(moving) != 1:
        return None
    axis = int(moving[0])
    if any(a.start[axis] + shape_of(a.value)[axis] != b.start[axis] for a, b in pairwise(pieces)):
        return None
    joined = resized(pieces[0].value, (starts[-1] + sizes[-1] - starts[0]).tolist())
    values = [piece.value for piece in pieces]
    out.eqns.append(
        jaxprs.new_eqn(lax.concatenate_p, values, [joined], {"dimension": axis}, like=out.like)
    )
    if shape_of(joined) == shape_of(result):
        return joined
    after = np.array(shape_of(result)) - starts[0] - shape_of(joined)
    return out.apply(partial(jnp.pad, pad_width=np.stack([starts[0], after], 1).tolist()), joined)


def _scatter(total: jax.Array, starts: jax.Array, pieces: jax.Array) -> jax.Array:
    axes = lax.ScatterDimensionNumbers(tuple(range(1, pieces.ndim)), (), tuple(range(total.ndim)))
    return lax.scatter_add(total, starts, pieces, axes, mode="promise_in_bounds")


def _add_to_window(total: jax.Array, piece: jax.Array, *corner: jax.Array) -> jax.Array:
    window = lax.dynamic_slice(total, corner, piece.shape, allow_negative_indices=False)
    return lax.dynamic_update_slice(total, window + piece, corner, allow_negative_indices=False)
