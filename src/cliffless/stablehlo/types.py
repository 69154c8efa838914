"""MLIR's types and constants as JAX's."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir

from cliffless.codegen.ir import DTYPES
from cliffless.compat.foreign import TOKEN, Foreign, ir_type_of
from cliffless.compat.jaxprs import ShapedArray
from cliffless.jaxpr.findings import Declined

_MORE_DTYPES = "float16", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2"
_LARGEST_CONSTANT = 2**20  # elements; a larger one is carried through, and not copied


class Types:
    """For one MLIR context. `has_64_bits` says whether any so far needs JAX's 64-bit mode."""

    def __init__(self) -> None:
        self.has_64_bits = False
        self._dtypes = {
            ir_type_of(dtype): dtype for dtype in (*DTYPES, *map(jnp.dtype, _MORE_DTYPES))
        }
        self._known: dict[Any, Any] = {}

    def aval(self, value: Any) -> Any:
        """JAX's type for it. Raises `Declined` for a dynamic shape or a quantised type."""
        if (given := value.type) not in self._known:
            self._known[given] = self._converted(given)
        return self._known[given]

    def _converted(self, given: Any) -> Any:
        text = str(given)
        if "quant." in text:
            raise Declined("dtype", f"it has the quantised type {text[:80]}")
        if "?" in text or "*" in text:
            raise Declined("symbolic_shape", f"it has the dynamic shape {text[:80]}")
        if text == "!stablehlo.token":
            return TOKEN
        is_plain = isinstance(given, ir.RankedTensorType) and given.encoding is None
        if not is_plain or (dtype := self._dtypes.get(given.element_type)) is None:
            return Foreign(given)
        self.has_64_bits |= dtype.itemsize >= (16 if dtype.kind == "c" else 8)
        return ShapedArray(tuple(given.shape), dtype)


def constant_of(attribute: Any, aval: Any) -> np.ndarray | None:
    """A scalar if all elements are equal. None if its bits cannot be read exactly."""
    if not isinstance(attribute, ir.DenseElementsAttr) or not aval.size:
        return None
    if attribute.is_splat and aval.dtype.kind != "c":
        splat: Any = attribute.get_splat_value()
        number = splat.value
        if aval.dtype.kind in "iu":  # the binding may give either sign
            return np.array(number % 2**64, np.uint64).astype(aval.dtype)
        if not math.isnan(number):
            return np.array(number, aval.dtype)
    if (
        aval.size > _LARGEST_CONSTANT
        or aval.dtype.kind not in "biuf"
        or aval.dtype.itemsize * (aval.dtype.kind == "f") == 1
    ):
        return None
    try:
        array = np.array(attribute)
    except (TypeError, ValueError, BufferError):
        return None
    if array.dtype != aval.dtype or array.shape != aval.shape:
        return None
    return array.reshape(-1)[0, ...] if attribute.is_splat else array
