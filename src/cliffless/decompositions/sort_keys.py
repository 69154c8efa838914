"""`sort` and `top_k` as one thing: a stable ascending order of integer keys."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cliffless.compat.jaxprs import TOP_K_MERGES_BFLOAT16_NANS

# XLA orders the NaNs of other tiny floats by accidents of its conversions, which vary with `k`.
_TOP_K_FLOATS = {"float64", "float32", "float16", "bfloat16", "float8_e4m3fn"}
_SORT_FLOATS = _TOP_K_FLOATS | {"float8_e5m2", "float8_e4m3", "float8_e3m4"}


def has_keys(primitive: str, dtype: Any) -> bool:
    """Whether `keys_of` reproduces stock's order of this type."""
    floats = _SORT_FLOATS if primitive == "sort" else _TOP_K_FLOATS
    is_plain = isinstance(dtype, np.dtype)
    return is_plain and (dtype.kind in "biuc" or dtype.name in (*floats, "int4", "uint4"))


def keys_of(primitive: str, compared: Sequence[Any], platform: str) -> list[jax.Array]:
    """int32 or int64 arrays, the most significant first."""
    if primitive == "top_k":
        return [~_top_k_key(compared[0], platform)]
    parts = ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,) for x in compared)
    return [_sort_key(x, platform) for group in parts for x in group]


def as_words(keys: Sequence[Any]) -> list[Any]:
    """Cuts each 64-bit key into two int32s that compare alike."""
    words = []
    for key in keys:
        if key.dtype.itemsize == 8:
            words += [(key >> 32).astype(np.int32), key.astype(np.int32) ^ -(2**31)]
        else:
            words.append(key)
    return words


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _signed(x: Any) -> Any:
    """The same bits as a signed integer, widened to 32 bits or more."""
    bits = lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))
    return bits if x.dtype.itemsize >= 4 else bits.astype(np.int32)


def _bits_of(number: Any, dtype: np.dtype) -> int:
    return int(np.array(number, dtype).view(f"u{dtype.itemsize}"))


def _magnitudes(dtype: np.dtype) -> tuple[int, int]:
    """The mask that clears a float's sign, and the largest result that is not a NaN."""
    largest = jnp.finfo(dtype).max if dtype.name.endswith("fn") else np.inf
    return 2 ** (8 * dtype.itemsize - 1) - 1, _bits_of(largest, dtype)


def _choose(condition: Any, number: int, otherwise: Any) -> Any:
    return lax.select(condition, lax.full_like(otherwise, number), otherwise)


def _integer_key(x: Any) -> Any:
    if x.dtype.itemsize < 4:
        return x.astype(np.int32)
    return x if x.dtype.kind == "i" else _signed(x) ^ -(2 ** (8 * x.dtype.itemsize - 1))


def _sort_key(x: Any, platform: str) -> Any:
    """Both zeros are equal, and so are all NaNs, which come last."""
    if not _is_float(x):
        return _integer_key(x)
    bits, (mask, largest) = _signed(x), _magnitudes(x.dtype)
    magnitude = bits & mask
    key = _choose(magnitude > largest, mask, lax.select(bits < 0, -magnitude, magnitude))
    if platform != "cpu":
        return _choose(x == np.zeros((), x.dtype), 0, key)  # the device knows what it flushes
    # The CPU takes denormals for zero, but not those of types that it first widens to normals.
    if jnp.finfo(x.dtype).nexp < 8:
        return key
    return _choose(magnitude < _bits_of(jnp.finfo(x.dtype).tiny, x.dtype), 0, key)


def _top_k_key(x: Any, platform: str) -> Any:
    """The total order: -NaN, -inf, ..., -0, +0, ..., inf, NaN."""
    if not _is_float(x):
        return _integer_key(x)
    bits, (mask, largest) = _signed(x), _magnitudes(x.dtype)
    magnitude = bits & mask
    if platform == "cpu" and x.dtype == jnp.bfloat16 and TOP_K_MERGES_BFLOAT16_NANS:
        magnitude = lax.min(magnitude, lax.full_like(magnitude, largest + 1))
    return lax.select(bits < 0, ~magnitude, magnitude)
