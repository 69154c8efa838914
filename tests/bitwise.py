"""Awkward data, and comparisons with stock that look at every bit."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import check, rewrite
from jax.extend.core import jaxpr_as_fun

FLOATS = ["float32", "float64", "float16", "bfloat16"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
PATTERNS = ["any bits", "special", "ties", "ascending", "descending", "equal", "organ pipe"]


def awkward(shape, dtype="float32", pattern="special", seed=0, axis=-1):
    rng, dtype = np.random.default_rng(seed), jnp.dtype(dtype)
    if dtype.kind == "c":
        parts = [awkward(shape, np.finfo(dtype).dtype, pattern, seed + i, axis) for i in (0, 1)]
        return np.stack(parts, -1).view(dtype)[..., 0]
    if dtype.kind == "b":
        return rng.random(shape) < 0.3
    if pattern in ("any bits", "special"):
        bits = rng.integers(0, 256, (*shape, dtype.itemsize), np.uint8).view(f"u{dtype.itemsize}")
        bits = bits[..., 0]
        if pattern == "special":
            bits = np.where(rng.random(shape) < 0.7, rng.choice(_special_bits(dtype), shape), bits)
        return bits.view(dtype)
    length = shape[axis]
    ramp = np.arange(length) * (100 / length if dtype.itemsize < 4 else 1)
    row = {"ascending": ramp, "descending": ramp[::-1], "organ pipe": np.minimum(ramp, ramp[::-1])}
    if pattern in row:
        moved = np.moveaxis(np.empty(shape), axis, -1)
        return np.moveaxis(np.broadcast_to(row[pattern], moved.shape), -1, axis).astype(dtype)
    return rng.integers(0, 5 if pattern == "ties" else 1, shape).astype(dtype)


def _special_bits(dtype):
    """Zeros, denormals, infinities and NaNs of both signs; or an integer's extremes."""
    unsigned, sign = np.dtype(f"u{dtype.itemsize}"), 2 ** (8 * dtype.itemsize - 1)
    magnitudes = [0, 0, 1, 2, sign - 1]
    if jnp.issubdtype(dtype, jnp.floating):
        named = np.array([np.inf, np.nan, 1, jnp.finfo(dtype).tiny], dtype).view(unsigned)
        magnitudes += [*map(int, named), min(int(named[0]) + 1, sign - 1)]
    return np.array([bits | side for bits in magnitudes for side in (0, sign)], unsigned)


def assert_same_bits(actual, expected):
    """XLA itself rewrites the payloads of NaNs narrower than 32 bits when it moves them."""
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        got, want = np.array(got), np.array(want)
        if jnp.issubdtype(got.dtype, jnp.floating) and got.dtype.itemsize < 4:
            got[got != got] = want[want != want] = np.nan
        assert got.tobytes() == want.tobytes(), (got, want)


def selects(fn, *args, **options):
    """Assert stock's bits, and that no sort is left alone. Returns what was done."""
    outcome = check(fn, *args, exact=True, **options)
    assert_same_bits(outcome.compiled(*args), jax.jit(fn)(*args))
    assert outcome.applied("select"), outcome.reasons("select")
    assert not outcome.causes("select")
    return " | ".join(finding.detail for finding in outcome.applied("select"))


def cures(fn, *args, **options):
    """Assert stock's results, and that `array_ops` applies."""
    outcome = check(fn, *args, **options)
    assert outcome.applied("array_ops"), outcome.reasons("array_ops")
    return outcome


def rewritten_for(platform, fn, *args):
    """The flat results of the form for another platform, run on the CPU, and whether it is new."""
    jaxpr = jax.make_jaxpr(fn)(*args)
    new = rewrite(jaxpr, platform)
    return jax.jit(jaxpr_as_fun(new))(*args), new is not jaxpr
