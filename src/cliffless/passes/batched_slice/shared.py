"""A scatter whose indices all rows of a batch share, as `vmap` makes of `x.at[i].add(u)`.

XLA takes the indices one by one and walks the whole batch for each, a row's length apart.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cliffless.codegen import ir
from cliffless.codegen.algorithms import row_scatter
from cliffless.codegen.call import cpu_launch
from cliffless.compat.jaxprs import Atom, Var
from cliffless.counting.kernels import with_own_cost
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.ops import op_of
from cliffless.jaxpr.values import Values
from cliffless.passes.batched_slice.windows import Windows, combined


@dataclass(frozen=True)
class Shared:
    """The operand as (rows, slots, run): the batch, the indexed axes, and the axes after them."""

    windows: Windows
    rows: int
    slots: int
    run: int

    @property
    def op(self) -> str | None:
        return op_of(self.windows.eqn).combine

    @property
    def suits_a_kernel(self) -> bool:
        """XLA sums repeated bfloat16 updates at a precision of its own choosing."""
        dtype = self.windows.dtype
        return dtype in ir.DTYPES and (self.op is None or dtype != ir.BFLOAT16)

    def has_no_repeats(self, values: Values) -> bool:
        windows = self.windows
        if windows.eqn.params["unique_indices"] and windows.indexing.drops:
            return True
        indices = values.constant(windows.indexing.indices)
        if indices is None:
            return False
        lasts = [windows.shape[a] - windows.indexing.window[a] for a in windows.indexing.indexed]
        starts = np.clip(indices.reshape(windows.count, -1).astype(np.float64), 0, lasts)
        return len(np.unique(starts, axis=0)) == windows.count

    def offsets(self, indices: Any) -> jax.Array:
        """Each update's slot, or `slots` if it is dropped."""
        starts, is_kept = self.windows.starts(indices)
        flat: Any = 0
        for axis, start in starts.items():
            flat = flat * self.windows.shape[axis] + start
        flat = flat if is_kept is None else jnp.where(is_kept, flat, self.slots)
        return flat.reshape(-1)

    def by_row(self, updates: Any) -> jax.Array:
        """With one axis for the updates in place of the indexed ones."""
        shape, first, last = self.windows.shape, min(self.windows.spans), max(self.windows.spans)
        return self.windows.laid_out(updates, first).reshape(*shape[:first], -1, *shape[last + 1 :])

    def write_kernel(self, out: Builder, values: Values) -> Atom:
        windows = self.windows
        operand, indices, updates = windows.eqn.invars
        filler = values.single_value(operand)
        scatter = row_scatter.RowScatter(
            windows.dtype, self.rows, self.slots, windows.count, self.run, self.op, bool(filler)
        )
        launch = cpu_launch(row_scatter.routine(scatter))
        inputs = [
            filler or operand,
            out.apply(self.offsets, indices),
            out.apply(self.by_row, updates),
        ]
        result = Var(windows.eqn.outvars[0].aval)
        call = launch.call(inputs, [result], {} if filler else {0: 0}, like=out.like)
        out.eqns.append(with_own_cost(call, "scatter", [windows.eqn], None))
        return result

    def by_gathering(self, operand: Any, indices: Any, updates: Any) -> jax.Array:
        """Each slot fetches its update, or the last one if it is overwritten several times."""
        numbers = lax.iota(np.int32, self.windows.count)
        sources = (
            jnp.full(self.slots, -1, np.int32).at[self.offsets(indices)].max(numbers, mode="drop")
        )
        first, last = min(self.windows.spans), max(self.windows.spans)
        sources = sources.reshape(operand.shape[first : last + 1])
        new = jnp.take(
            self.by_row(self.windows.rounded(updates)), jnp.maximum(sources, 0), first, mode="clip"
        )
        is_updated = lax.broadcast_in_dim(sources >= 0, operand.shape, range(first, last + 1))
        return jnp.where(is_updated, combined(self.windows.eqn, operand, new), operand)


def as_shared(windows: Windows) -> Shared | None:
    """If single slots along neighbouring axes are written, behind a batch."""
    if windows.is_read or windows.paired or not windows.spans or not windows.free:
        return None
    first, last, shape = min(windows.spans), max(windows.spans), windows.shape
    slots = math.prod(shape[first : last + 1])
    is_single = all(width == 1 for width in windows.indexing.window[first : last + 1])
    if not is_single or slots >= 2**31 or windows.count >= 2**31:
        return None
    return Shared(windows, math.prod(shape[:first]), slots, math.prod(shape[last + 1 :]))
