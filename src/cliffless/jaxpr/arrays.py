"""Small JAX functions that rewrites are written with."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cliffless.jaxpr.axes import Shape


def neutral(op: str, dtype: np.dtype) -> Any:
    """The number that leaves another as it is, under the elementwise primitive `op`."""
    if op == "and":
        return (~np.zeros((), dtype)).item()
    if op not in ("max", "min"):
        return op == "mul"
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min
    return op == "min" if dtype.kind == "b" else np.inf if op == "min" else -np.inf


def take_along(x: Any, positions: Any, axis: int) -> jax.Array:
    """`positions` is in range, and broadcasts against the other axes."""
    return jnp.take_along_axis(
        x, positions, axis, mode="promise_in_bounds", wrap_negative_indices=False
    )


def rearranged(x: Any, targets: Sequence[int | None], shape: Shape) -> jax.Array:
    """Move each axis to its target, drop those of size 1 that have none, and broadcast."""
    x = lax.squeeze(x, [axis for axis, target in enumerate(targets) if target is None])
    kept = [target for target in targets if target is not None]
    return lax.broadcast_in_dim(lax.transpose(x, np.argsort(kept).tolist()), shape, sorted(kept))


def clamped(starts: Any, last: int) -> jax.Array:
    """As int32, from any integer type."""
    limit = np.array(min(last, jnp.iinfo(starts.dtype).max), starts.dtype)
    return lax.clamp(np.zeros((), starts.dtype), starts, limit).astype(np.int32)
