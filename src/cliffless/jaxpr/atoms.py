"""Small questions about variables and literals."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from cliffless.compat.jaxprs import Atom, Eqn, Literal, ShapedArray, Var, aval_of


def shape_of(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def size_of(atom: Atom) -> int:
    return math.prod(shape_of(atom))


def bytes_of(atom: Atom) -> int:
    return size_of(atom) * aval_of(atom).dtype.itemsize if is_array(atom) else 0


def argument_bytes(eqn: Eqn) -> int:
    """The bytes of its operands and results."""
    return sum(map(bytes_of, (*eqn.invars, *eqn.outvars)))


def is_array(atom: Atom) -> bool:
    return type(atom.aval) is ShapedArray


def is_threefry_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and dtype.name == "key<fry>"


def resized(atom: Atom, shape: Sequence[int]) -> Var:
    """A new variable of the atom's type, with other sizes along the same axes."""
    return Var(aval_of(atom).update(shape=tuple(shape)))


def literal_value(literal: Literal) -> np.ndarray:
    return np.asarray(literal.val, aval_of(literal).dtype)


def identity_of(atom: Atom) -> Hashable:
    """Equal for atoms that are sure to hold the same bits. Literals cannot be hashed themselves."""
    if not isinstance(atom, Literal):
        return atom
    aval = aval_of(atom)
    if aval.shape or not isinstance(aval.dtype, np.dtype):
        return id(atom.val)
    return aval.dtype, literal_value(atom).tobytes()
