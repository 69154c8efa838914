"""The least that XLA's CPU back end takes for one operation on large arrays.

Its libraries make some operations fast in ways that are hard to foresee. So each rate is about the
best that was measured, and a form that beats it beats XLA. They are in nanoseconds on one core.
"""

import math
from collections.abc import Callable

from cliffless.compat.jaxprs import Eqn, aval_of
from cliffless.jaxpr.atoms import shape_of, size_of
from cliffless.jaxpr.ops import Kind, op_of
from cliffless.jaxpr.primitives import sides_of
from cliffless.perf.machine import Machine
from cliffless.perf.xla import SCALAR_CYCLES

# A kernel takes about 0.1 s to make. With less to gain, that would take a thousand calls to repay.
LEAST_CLIFF_SECONDS = 0.25e-3
NANOSECOND = 1e-9

_ELEMENTS_PER_THREAD, _SHORT_ROW, _LONGEST_UNROLLED_SEARCH = 2**15, 8, 32
_STORED_BYTE = 0.08


def cliff_seconds(eqn: Eqn, machine: Machine) -> float:
    """The time that it takes because of its form. It is 0 if XLA does it well."""
    rule = _RULES.get(eqn.primitive.name) or _RULES.get(op_of(eqn).kind)
    if rule is None or not all(map(size_of, (*eqn.invars, *eqn.outvars))):
        return 0
    nanoseconds, pieces = rule(eqn)
    return NANOSECOND * nanoseconds / machine.speed_up(pieces)


def least_seconds(eqn: Eqn, machine: Machine) -> float:
    """Its cliff, or else its arithmetic in full vectors."""
    size, op = max(map(size_of, (*eqn.invars, *eqn.outvars)), default=0), op_of(eqn)
    each = 0.02 * op.cycles if op.cycles < SCALAR_CYCLES else 3
    return cliff_seconds(eqn, machine) or NANOSECOND * each * size / machine.speed_up(_pieces(size))


def storing_seconds(size: int, machine: Machine) -> float:
    """For writing a temporary of so many bytes, and reading it again."""
    return NANOSECOND * _STORED_BYTE * size / machine.speed_up(_pieces(size))


def tree_seconds(entries: int, length: int, arrays: int, machine: Machine) -> float:
    """For slicing and interleaving so many entries, through the arrays of an `associative_scan`."""
    each = 7 if entries <= _SHORT_ROW * length else 3  # short rows fill no vector
    moving = NANOSECOND * each * entries / machine.speed_up(_pieces(entries))
    return moving + arrays * machine.rates["xla launch"]


def _pieces(size: float) -> float:
    return size / _ELEMENTS_PER_THREAD


def _is_float(eqn: Eqn) -> bool:
    return getattr(aval_of(eqn.invars[0]).dtype, "kind", "") not in "biu"


def _reduction(eqn: Eqn) -> tuple[float, float]:
    """Floats go to a library that pays for each row. Other operands are stored first."""
    shape, size = shape_of(eqn.invars[0]), size_of(eqn.invars[0])
    long = [axis for axis, length in enumerate(shape) if length > 1]
    if not _is_float(eqn):
        return 0.2 * size, _pieces(size)
    if not long or size == size_of(eqn.outvars[0]):
        return 0, 1
    if long[-1] in eqn.params["axes"]:
        return 3 * size_of(eqn.outvars[0]), _pieces(size)
    return 3 * size / shape[long[-1]] * (shape[long[-1]] <= _SHORT_ROW), _pieces(size)


def _search(eqn: Eqn) -> tuple[float, float]:
    size, rows = size_of(eqn.invars[0]), size_of(eqn.outvars[0])
    each = 0.25 if size <= _LONGEST_UNROLLED_SEARCH * rows else 2.5 if _is_float(eqn) else 0.6
    return each * size, min(rows, _pieces(size))


def _pooling(eqn: Eqn) -> tuple[float, float]:
    terms = size_of(eqn.outvars[0]) * math.prod(eqn.params["window_dimensions"])
    is_padded = any(map(any, eqn.params["padding"])) or max(eqn.params["base_dilation"]) > 1
    return (0.7 if is_padded else 0.2) * terms, _pieces(terms)


def _convolution(eqn: Eqn) -> tuple[float, float]:
    """It copies each patch of the image, which only many output features repay."""
    weights, params = eqn.invars[1], eqn.params
    features = shape_of(weights)[params["dimension_numbers"].rhs_spec[0]]
    groups = params["feature_group_count"] * params["batch_group_count"]
    multiplies = size_of(eqn.outvars[0]) * size_of(weights) / features
    if features > _SHORT_ROW * groups:
        return 0, 1
    copied = multiplies * groups / features
    each = 0.3 if len(shape_of(weights)) == 3 else 1.2 if features == groups else 0.55
    return each * copied, _pieces(copied)


def _product(eqn: Eqn) -> tuple[float, float]:
    return 0.02 * sides_of(eqn).terms * size_of(eqn.outvars[0]), _pieces(size_of(eqn.outvars[0]))


def _sort(eqn: Eqn) -> tuple[float, float]:
    size = size_of(eqn.invars[0])
    length = shape_of(eqn.invars[0])[eqn.params["dimension"]]
    each = 5 if _is_float(eqn) or len(eqn.invars) > 1 else 0.9
    return each * size * math.log2(length), size / length


def _top_k(eqn: Eqn) -> tuple[float, float]:
    """A heap of `k`. A small one is left to `select`."""
    size, kept = size_of(eqn.invars[0]), size_of(eqn.outvars[0])
    rows = kept / eqn.params["k"]
    return 8 * kept * math.log2(eqn.params["k"]) * (2 * kept > size), rows


def _factorisation(eqn: Eqn) -> tuple[float, float]:
    """A call of LAPACK for each matrix."""
    *batch, rows, columns = (1, *shape_of(eqn.invars[0]))
    return math.prod(batch) * (40 + 8 * rows * columns), _pieces(size_of(eqn.invars[0]))


def _scatter(eqn: Eqn) -> tuple[float, float]:
    """An index is priced as a kernel's estimate prices it: both update one window at a time."""
    return 3 * math.prod(shape_of(eqn.invars[1])[:-1]) + 0.1 * size_of(eqn.invars[2]), 1


def _for_each(operand: int, nanoseconds: float) -> Callable[[Eqn], tuple[float, float]]:
    return lambda eqn: (nanoseconds * (size := size_of(eqn.invars[operand])), _pieces(size))


_RULES: dict[object, Callable[[Eqn], tuple[float, float]]] = {
    Kind.REDUCTION: _reduction,
    Kind.SEARCH: _search,
    Kind.CUMULATIVE: _for_each(0, 2.5),
    "cumlogsumexp": _for_each(0, 100),
    **{f"reduce_window_{name}": _pooling for name in ("sum", "max", "min")},
    "select_and_scatter_add": _for_each(1, 25),
    "conv_general_dilated": _convolution,
    "sort": _sort,
    "top_k": _top_k,
    **dict.fromkeys(("lu", "cholesky", "triangular_solve", "qr", "geqrf"), _factorisation),
    "householder_product": _factorisation,
    **{f"scatter-{name}": _scatter for name in ("add", "sub", "mul", "min", "max")},
    "random_poisson": _for_each(1, 200),
    **dict.fromkeys(("random_gamma", "random_gamma_grad"), _for_each(1, 1000)),
}
