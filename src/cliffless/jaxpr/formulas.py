"""The FLOPs of products, convolutions, transforms and factorisations. Both counters use these.

A matrix's shape may have batch axes in front. The factorisations' counts are the leading terms
from LAPACK Working Note 41 and, for the iterative ones, Golub and Van Loan's estimates.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Sizes = Sequence[int]


def product(lhs: Sizes, contracted: Iterable[int], result: Sizes) -> int:
    return 2 * math.prod(result) * math.prod(lhs[axis] for axis in contracted)


def ragged_product(lhs: Sizes, contracted: Sizes, ragged: int, result: Sizes) -> int:
    """If the groups divide a contracted axis, each has a result and a part of the sum."""
    return product(lhs, contracted, result[1:] if ragged in contracted else result)


class Sweep(NamedTuple):
    """How a convolution's window moves along one axis."""

    inputs: int
    window: int
    outputs: int
    stride: int = 1
    padding: int = 0  # before the first input
    window_dilation: int = 1
    input_dilation: int = 1


@functools.lru_cache(maxsize=1024)
def real_taps(sweep: Sweep) -> int:
    """The pairs of an output and a weight that meet an input, not padding or a dilation's hole."""
    stride, spacing = sweep.stride, sweep.input_dilation
    common = math.gcd(stride, spacing)
    period = spacing // common
    inverse, taps = pow(stride // common, -1, period), 0
    for weight in range(sweep.window):
        # Output i reads position i * stride - behind, which must be a multiple of the spacing.
        behind = sweep.padding - weight * sweep.window_dilation
        if behind % common == 0:
            first = max(0, -(-behind // stride))
            last = min(sweep.outputs - 1, ((sweep.inputs - 1) * spacing + behind) // stride)
            first += (behind // common * inverse - first) % period
            taps += len(range(first, last + 1, period))
    return taps


def padded_taps(sweep: Sweep, *, is_gradient: bool) -> int:
    """As PyTorch counts: each weight once per output, or per input if transposed.

    A gradient costs what its convolution did. Its three sizes are that one's in another order.
    """
    if is_gradient:
        return math.prod(sorted(sweep[:3])[:2])
    return sweep.window * (sweep.inputs if sweep.input_dilation > 1 else sweep.outputs)


def convolution(batch: int, features_per_group: int, out_features: int, taps: Iterable[int]) -> int:
    return 2 * batch * features_per_group * out_features * math.prod(taps)


def fft(batch: int, lengths: Sizes, *, is_real: bool) -> float:
    points = math.prod(lengths)
    return (2.5 if is_real else 5) * batch * points * math.log2(max(points, 1))


def comparisons(elements: int, kept: int) -> int:
    """To put `kept` entries of each row in order. A sort keeps them all."""
    return elements * max(1, (kept - 1).bit_length())


def _sides(matrix: Sizes) -> tuple[int, int, int]:
    """The batch, the longer side and the shorter side."""
    return math.prod(matrix[:-2]), max(matrix[-2:]), min(matrix[-2:])


def cubic(matrix: Sizes, factor: float) -> float:
    batch, _, n = _sides(matrix)
    return factor * batch * n**3


def cholesky(matrix: Sizes) -> float:
    return cubic(matrix, 1 / 3)


def cholesky_update(matrix: Sizes) -> int:
    """Of rank one, by a rotation for each row."""
    return 3 * math.prod(matrix)


def lu(matrix: Sizes) -> float:
    batch, m, n = _sides(matrix)
    return batch * (m * n**2 - n**3 / 3)


def qr(matrix: Sizes) -> float:
    """To find the reflectors."""
    return 2 * lu(matrix)


def reflectors_to_matrix(matrix: Sizes, taus: Sizes) -> float:
    (m, n), k = matrix[-2:], taus[-1]
    return math.prod(matrix[:-2]) * (4 * m * n * k - 2 * (m + n) * k**2 + 4 * k**3 / 3)


def apply_reflectors(reflectors: Sizes, taus: Sizes, other: Sizes) -> float:
    m, k = reflectors[-2], taus[-1]
    return math.prod(other) * (4 * k - 2 * k**2 / max(m, 1))


def triangular_solve(triangle: Sizes, sides: Sizes) -> int:
    return triangle[-1] * math.prod(sides)


def tridiagonal_solve(sides: Sizes) -> int:
    return 8 * math.prod(sides)


def tridiagonalise(matrix: Sizes) -> float:
    return cubic(matrix, 4 / 3)


def hessenberg(matrix: Sizes) -> float:
    return cubic(matrix, 10 / 3)


def eigh(matrix: Sizes, *, vectors: bool = True) -> float:
    return cubic(matrix, 9) if vectors else tridiagonalise(matrix)


def eig(matrix: Sizes, *, vectors: bool) -> float:
    return cubic(matrix, 25 if vectors else 10)


def svd(matrix: Sizes, *, vectors: bool, full: bool) -> float:
    """The cheaper of bidiagonalising at once and after a QR factorisation."""
    batch, m, n = _sides(matrix)
    if not vectors:
        return batch * min(4 * m * n**2 - 4 * n**3 / 3, 2 * m * n**2 + 2 * n**3)
    if full:
        return batch * (4 * m**2 * n + min(8 * m * n**2 + 9 * n**3, 22 * n**3))
    return batch * min(14 * m * n**2 + 8 * n**3, 6 * m * n**2 + 20 * n**3)
