"""The first or last few ranks, in plain JAX, from about one read of the keys.

The k first items lie in the k blocks whose own first items come first. So reduce each block to
its least key, select k blocks, and select among their items. Both selections are made in the same
way. Blocks are gathered in their original order, which keeps ties in theirs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from cliffless.jaxpr.arrays import take_along

# XLA's CPU compiler stores the operand of a reduction that is any longer.
LONGEST_FUSED_ON_CPU = 32
_LONGEST_BLOCK = {"cpu": LONGEST_FUSED_ON_CPU, "gpu": 4096, "tpu": 4096}
_SHORTEST_BLOCK, _TPU_LANES = 4, 128
# Up to so many items over all rows, one sort beats the launches and gathers of another level.
_FEW_ITEMS = {"cpu": 2**11, "gpu": 2**19}
_SHORT_TPU_ROW = 2**11  # a longer sort takes seconds to compile
_LEAST_GAIN = 4


@dataclass(frozen=True)
class Prefilter:
    """Finds the first `count` ranks along the last axis, or the `last`."""

    count: int
    last: bool
    platform: str

    def items_sorted(self, length: int, rows: int, is_inner: bool = False) -> int:
        """How many of a row's items go through a sort in the end."""
        size = self._block_size(length, rows, is_inner)
        if size is None:
            return length
        stages = length // size, self.count * size + length % size
        return self.count + sum(self.items_sorted(stage, rows, True) for stage in stages)

    def _block_size(self, length: int, rows: int, is_inner: bool) -> int | None:
        """About as many blocks as items in the chosen ones. None if sorting is as good."""
        is_tpu = self.platform == "tpu"
        is_few = length <= _SHORT_TPU_ROW if is_tpu else length * rows <= _FEW_ITEMS[self.platform]
        if is_inner and is_few:
            return None
        largest = length // (_LEAST_GAIN * self.count)
        size = 2 ** round(math.log2(length / self.count) / 2)
        if is_tpu and not is_inner and largest >= _TPU_LANES:
            size = max(size, _TPU_LANES)  # so that cutting the operand up moves nothing
        size = min(size, _LONGEST_BLOCK[self.platform])
        return size if _SHORTEST_BLOCK <= size <= largest else None

    def find(self, keys: Sequence[Any], labels: Any = None, is_inner: bool = False) -> list[Any]:
        """The keys at those ranks, ascending, and then their labels: by default their positions.

        Labels ride through the sorts, because gathering single entries is slow on a TPU.
        """
        (*batch, length), count = keys[0].shape, self.count
        size = self._block_size(length, math.prod(batch), is_inner)
        if size is None:
            if labels is None:
                labels = lax.broadcasted_iota(np.int32, keys[0].shape, len(batch))
            return self.by_sorting(keys, labels)
        blocks = length // size

        def grid(x: Any) -> Any:
            return x[..., : blocks * size].reshape(*batch, blocks, size)

        def joined(kept: Any, ragged: Any) -> Any:
            """The ragged end is always a candidate, so nothing is padded."""
            ragged = jnp.broadcast_to(ragged, (*batch, length % size))
            return jnp.concatenate([kept.reshape(*batch, count * size), ragged], -1)

        def candidates(x: Any) -> Any:
            return joined(take_along(grid(x), chosen[..., None], -2), x[..., blocks * size :])

        ends = _ends_of_blocks(list(map(grid, keys)), self.last)
        chosen = lax.sort(self.find(ends, is_inner=True)[-1], is_stable=False)
        if labels is None:
            kept = chosen[..., None] * size + lax.iota(np.int32, size)
            labels = joined(kept, blocks * size + lax.iota(np.int32, length % size))
        else:
            labels = candidates(labels)
        return self.find(list(map(candidates, keys)), labels, is_inner=True)

    def by_sorting(self, keys: Sequence[Any], labels: Any) -> list[Any]:
        ordered = lax.sort((*keys, labels), num_keys=len(keys))
        return [x[..., -self.count :] if self.last else x[..., : self.count] for x in ordered]


def precedes(one: Sequence[Any], other: Sequence[Any]) -> Any:
    result = one[-1] < other[-1]
    for left, right in zip(one[-2::-1], other[-2::-1], strict=True):
        result = (left < right) | ((left == right) & result)
    return result


def _ends_of_blocks(grids: Sequence[Any], last: bool) -> Sequence[Any]:
    if len(grids) == 1:
        return [grids[0].max(-1) if last else grids[0].min(-1)]

    def better(one: Sequence[Any], other: Sequence[Any]) -> list[Any]:
        is_before = precedes(one, other)
        return [lax.select(is_before != last, *pair) for pair in zip(one, other, strict=True)]

    limits = [np.iinfo(grid.dtype) for grid in grids]
    worst = [np.array(limit.min if last else limit.max, limit.dtype) for limit in limits]
    return lax.reduce(list(grids), worst, better, [grids[0].ndim - 1])
