"""The size of a matrix product, apart from its batch."""

import math
from typing import NamedTuple

from cliffless.compat.jaxprs import Eqn
from cliffless.jaxpr.atoms import bytes_of, shape_of, size_of

LARGE_PRODUCT = "a matrix product is large, and XLA's library is as fast"


class Sides(NamedTuple):
    """Each of `short` × `long` results sums `terms`. `matrix_bytes` is the larger factor's."""

    terms: int
    short: int
    long: int
    matrix_bytes: int


def sides_of(product: Eqn) -> Sides:
    shape = shape_of(product.invars[0])
    terms, count = (
        max(1, math.prod(shape[axis] for axis in axes[0]))
        for axes in product.params["dimension_numbers"]
    )
    short, long = sorted(size_of(factor) // (terms * count) for factor in product.invars)
    return Sides(terms, short, long, max(map(bytes_of, product.invars)) // count)
