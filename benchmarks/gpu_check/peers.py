"""The IndRNN as an expert would write it for a GPU."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl


def unrolled_indrnn(x: jax.Array, weight: jax.Array) -> jax.Array:
    def step(h: jax.Array, row: jax.Array) -> Any:
        return (jnp.tanh(row + weight * h),) * 2

    return lax.scan(step, jnp.zeros_like(x[0]), x, unroll=True)[1]


def pallas_indrnn(x: jax.Array, weight: jax.Array, interpret: bool | None = None) -> jax.Array:
    from jax.experimental.pallas import triton

    def kernel(rows: Any, weights: Any, states: Any) -> None:
        w = weights[...]

        def step(t: jax.Array, h: jax.Array) -> jax.Array:
            states[t, :] = h = jnp.tanh(rows[t, :] + w * h)
            return h

        lax.fori_loop(0, len(x), step, jnp.zeros_like(w))

    column = pl.BlockSpec((len(x), None, len(weight)), lambda i: (0, i, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=x.shape[1:2],
        in_specs=[column, pl.BlockSpec(weight.shape, lambda i: (0,))],
        out_specs=column,
        compiler_params=triton.CompilerParams(),
        interpret=jax.default_backend() != "gpu" if interpret is None else interpret,
    )(x, weight)
