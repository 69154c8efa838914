"""The tree of an `associative_scan`, evaluated from left to right.

The prefix of m elements is that of m - low elements, combined with the balanced tree of the last
`low`, which is the lowest set bit of m. So one tree and one prefix for each bit are all that has to
be kept. A step takes a block of elements, within which it is all written out.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cliffless.compat import jaxprs
from cliffless.passes.reroll.trees.instances import with_size
from cliffless.passes.reroll.trees.matching import Tree

_LARGEST_BLOCK, _MOST_EQUATIONS_IN_A_STEP, _FEWEST_STEPS = 8, 60, 8


def streamed(tree: Tree, is_typical: bool, *operands: Any) -> list[jax.Array]:
    """Every component's prefixes. If it `is_typical`, each step merges once, which is wrong."""
    axes, count = tree.axes, len(tree.elements)
    elements, invariants = operands[:count], operands[count:]
    fitting = min(
        _MOST_EQUATIONS_IN_A_STEP // (2 * len(tree.function.eqns) or 1),
        tree.length // _FEWEST_STEPS,
    )
    block = math.gcd(tree.length, _LARGEST_BLOCK, 2 ** max(0, fitting.bit_length() - 1))
    steps = tree.length // block

    def combine(early: Sequence[Any], late: Sequence[Any]) -> list[Any]:
        return list(jaxprs.evaluate(tree.function, [*early, *late, *invariants]))

    def extended(is_first: Any, prefix: Sequence[Any], total: Sequence[Any]) -> list[Any]:
        pairs = zip(total, combine(prefix, total), strict=True)
        return [lax.select(is_first, alone, both) for alone, both in pairs]

    def step(carry: Any, blocks: Sequence[Any]) -> tuple[Any, list[Any]]:
        done, totals, prefixes = carry
        before = _row(prefixes, _trailing_zeros(done))
        spans: dict[int, list[Any]] = {}  # by where each ends
        found = [before]
        for end in range(1, block + 1):
            spans[end] = [
                lax.index_in_dim(x, end - 1, a) for x, a in zip(blocks, axes, strict=True)
            ]
            for size in (2**level for level in range((end & -end).bit_length() - 1)):
                spans[end] = combine(spans[end - size], spans[end])
            if end < block and (start := end & (end - 1)):
                found.append(_as_interleaved(combine(found[start], spans[end])))
            elif end < block:
                found.append(_as_interleaved(extended(done == 0, before, spans[end])))

        def merge(level: Any, total: Sequence[Any]) -> list[Any]:
            return combine(_row(totals, level), total)

        level, rest = _trailing_zeros(done + 1), (done + 1) & done
        total = (
            merge(level, spans[block])
            if is_typical
            else lax.fori_loop(np.int32(0), level, merge, spans[block])
        )
        last = _as_interleaved(extended(rest == 0, _row(prefixes, _trailing_zeros(rest)), total))
        rows = list(map(lax.concatenate, zip(*found[1:], last, strict=True), axes))
        return (done + 1, _with_row(totals, level, total), _with_row(prefixes, level, last)), rows

    def by_blocks(x: Any, axis: int) -> Any:
        return jnp.moveaxis(x.reshape(with_size(x.shape, axis, steps, block)), axis, 0)

    def stack_for(x: Any, axis: int) -> Any:
        return lax.full_like(x, 0, shape=(steps.bit_length(), *with_size(x.shape, axis, 1)))

    def joined(blocks: Any, x: Any, axis: int) -> Any:
        return jnp.moveaxis(blocks, 0, axis).reshape(x.shape)

    stacks = list(map(stack_for, elements, axes))
    stacked = lax.scan(step, (np.int32(0), stacks, stacks), list(map(by_blocks, elements, axes)))[1]
    return list(map(joined, stacked, elements, axes))


def _trailing_zeros(number: Any) -> Any:
    """0 for 0, whose row is read but not used."""
    return lax.population_count(lax.max((number & -number) - 1, np.int32(0)))


def _row(stacks: Sequence[Any], level: Any) -> list[Any]:
    return [
        lax.dynamic_index_in_dim(x, level, 0, False, allow_negative_indices=False) for x in stacks
    ]


def _with_row(stacks: Sequence[Any], level: Any, rows: Sequence[Any]) -> list[Any]:
    pairs = zip(stacks, rows, strict=True)
    return [
        lax.dynamic_update_index_in_dim(x, row, level, 0, allow_negative_indices=False)
        for x, row in pairs
    ]


def _as_interleaved(values: Sequence[Any]) -> list[Any]:
    """The tree interleaves by adding zeros, which makes -0.0 and denormals 0.0."""

    def plain(x: Any) -> Any:
        if jnp.iscomplexobj(x):
            return lax.complex(plain(x.real), plain(x.imag))
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        return lax.select(x == 0, lax.full_like(x, 0), x) if is_float else x

    return list(map(plain, values))
