"""What is known about an array of indices before the program runs."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from cliffless.compat.jaxprs import Atom, Eqn, Literal, Var, aval_of
from cliffless.jaxpr.atoms import literal_value, shape_of, size_of
from cliffless.jaxpr.indexing import Indexing
from cliffless.jaxpr.ops import IDENTITIES, VIEWS, axis_map

Bounds: TypeAlias = tuple[float, float]  # inclusive, and exact Python ints for an integer type

_LARGEST_CONSTANT = 2**20
_DEEPEST = 60


class Values:
    """Looks backwards from a variable, through the equations that produce it."""

    def __init__(self, producers: Mapping[Var, Eqn], constants: Mapping[Var, Any]) -> None:
        self.producers, self._given = producers, constants
        self._constants: dict[Var, np.ndarray | None] = {}
        self._bounds: dict[Var, Bounds | None] = {}

    def original(self, atom: Atom) -> Atom:
        """The atom, or the one that it is a copy of."""
        while isinstance(atom, Var) and atom in self.producers:
            if self.producers[atom].primitive.name not in IDENTITIES:
                break
            (atom,) = self.producers[atom].invars
        return atom

    def producer(self, atom: Atom) -> Eqn | None:
        """The equation that computes the atom, past any copies."""
        original = self.original(atom)
        return None if isinstance(original, Literal) else self.producers.get(original)

    def single_value(self, atom: Atom) -> Atom | None:
        """The array of one entry that the atom is a broadcast of."""
        while size_of(atom) > 1:
            eqn = self.producer(atom)
            if eqn is None or eqn.primitive.name not in VIEWS:
                return None
            atom = eqn.invars[0]
        return atom

    def _stored(self, atom: Atom) -> np.ndarray | None:
        if size_of(atom) > _LARGEST_CONSTANT or not isinstance(aval_of(atom).dtype, np.dtype):
            return None
        if isinstance(atom, Literal):
            return literal_value(atom)
        given = self._given.get(atom)
        is_at_hand = isinstance(given, np.ndarray) or getattr(given, "is_fully_addressable", False)
        return np.asarray(given, aval_of(atom).dtype) if is_at_hand else None

    def constant(self, atom: Atom, depth: int = 0) -> np.ndarray | None:
        """The value of integers or booleans. Floats are not folded: XLA might round otherwise."""
        dtype = aval_of(atom).dtype
        if getattr(dtype, "kind", "") not in ("b", "i", "u") or size_of(atom) > _LARGEST_CONSTANT:
            return None
        if isinstance(atom, Literal) or atom not in self.producers:
            return self._stored(atom)
        if atom not in self._constants and depth < _DEEPEST:
            eqn, value = self.producers[atom], None
            if eqn.primitive.name in _FOLDS or eqn.primitive.name in VIEWS:
                operands = [self.constant(operand, depth + 1) for operand in eqn.invars]
                if all(operand is not None for operand in operands):
                    value = _fold(eqn, atom, operands)
            self._constants[atom] = None if value is None else np.asarray(value).astype(dtype)
        return self._constants.get(atom)

    def bounds(self, atom: Atom, depth: int = 0) -> Bounds | None:
        """Limits on every entry. None for floats that may be NaN or infinite."""
        if isinstance(atom, Literal) or atom not in self.producers:
            stored = self._stored(atom)
            if stored is None or not stored.size or stored.dtype.kind == "c":
                return _within_type(atom, None)
            number = float if jnp.issubdtype(stored.dtype, jnp.floating) else int
            return _within_type(atom, (number(stored.min()), number(stored.max())))
        if atom not in self._bounds and depth < _DEEPEST:
            eqn, found = self.producers[atom], None
            if rule := _BOUNDS.get(eqn.primitive.name):
                operands = [self.bounds(operand, depth + 1) for operand in eqn.invars]
                found = None if None in operands else rule(eqn, *operands)
            elif eqn.primitive.name in ("argmax", "argmin"):
                found = 0, shape_of(eqn.invars[0])[eqn.params["axes"][0]]
            self._bounds[atom] = _within_type(atom, found)
        return self._bounds.get(atom) or _within_type(atom, None)

    def counts_along(self, atom: Atom) -> int | None:
        """The axis along which the atom is 0, 1, 2 and so on, if it is an iota."""
        eqn = self.producer(atom)
        name = eqn.primitive.name if eqn else None
        if eqn and name == "iota":
            axis = eqn.params["dimension"]
            return axis if self.bounds(atom) == (0, shape_of(atom)[axis] - 1) else None
        if eqn and name in ("select_n", "convert_element_type"):
            # Indexing wraps negative indices, which an iota does not have.
            is_same = name != "select_n" or self.bounds(eqn.invars[0]) == (0, 0)
            source = eqn.invars[name == "select_n"]
            if is_same and self.bounds(atom) == self.bounds(source):
                return self.counts_along(source) if shape_of(source) == shape_of(atom) else None
        if eqn and name in VIEWS and len(eqn.outvars) == 1:
            axis, sources = self.counts_along(eqn.invars[0]), axis_map(eqn, eqn.outvars[0])
            if axis is not None and sources is not None and sources[axis][1:] == (0, 1):
                return sources[axis].axis
        value = self.constant(atom)
        if value is None:
            return None
        grids: tuple[np.ndarray, ...] = np.indices(value.shape, sparse=True)
        counts = (a for a, grid in enumerate(grids) if grid.size > 1 and (value == grid).all())
        return next(counts, None)

    def starts_along(self, access: Indexing, axis: int) -> Atom:
        """The part of the indices that holds the starts along `axis`, or failing that all."""
        eqn, last = self.producer(access.indices), len(access.index_axes)
        is_joined = eqn and eqn.primitive.name == "concatenate" and eqn.params["dimension"] == last
        if eqn and is_joined and [shape_of(x)[-1] for x in eqn.invars] == [1] * len(access.indexed):
            return eqn.invars[access.indexed.index(axis)]
        return access.indices

    def paired_axes(self, access: Indexing) -> dict[int, int]:
        """`access.batching`, and also the axes that an iota joined to the indices runs along."""
        pairs, sizes = dict(access.batching), shape_of(access.indices)
        for axis in access.indexed:
            starts = self.starts_along(access, axis)
            along = self.counts_along(starts) if shape_of(starts)[-1] == 1 else None
            if along is not None and along not in pairs.values():
                is_whole = sizes[along] == shape_of(access.operand)[axis]
                if is_whole and access.window[axis] == 1 and along < len(access.index_axes):
                    pairs[axis] = along
        return pairs


def _fold(eqn: Eqn, output: Var, operands: list[Any]) -> Any:
    shape = shape_of(output)
    if eqn.primitive.name in _FOLDS:
        with np.errstate(over="ignore"):
            return np.broadcast_to(_FOLDS[eqn.primitive.name](eqn, *operands), shape)
    sources, grids = axis_map(eqn, output), np.indices(shape, sparse=True)
    if sources is None:
        return None if eqn.params["dimensions"] is not None else operands[0].reshape(shape)
    index = tuple(s.start + (0 if s.axis is None else s.step * grids[s.axis]) for s in sources)
    return np.broadcast_to(operands[0][index], shape)


def _with_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *operands: function(*operands)


_NUMPY_NAMES = {"add": "add", "sub": "subtract", "mul": "multiply", "neg": "negative"} | {
    "lt": "less",
    "ge": "greater_equal",
    "min": "minimum",
    "max": "maximum",
}
_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: _with_numpy(getattr(np, other)) for name, other in _NUMPY_NAMES.items()},
    **dict.fromkeys((*IDENTITIES, "convert_element_type"), lambda _, x: x),
    "iota": lambda eqn: np.indices(eqn.params["shape"], sparse=True)[eqn.params["dimension"]],
    "concatenate": lambda eqn, *parts: np.concatenate(parts, eqn.params["dimension"]),
    "select_n": lambda _, which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    "clamp": lambda _, low, x, high: np.minimum(np.maximum(low, x), high),
}


def _within_type(atom: Atom, bounds: Bounds | None) -> Bounds | None:
    """Allow for the rounding of floats, and for integers that wrap around."""
    dtype = getattr(atom.aval, "dtype", None)
    if not isinstance(dtype, np.dtype):
        return None
    if dtype.kind in "biu":
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if bounds is None or not (least <= bounds[0] and bounds[1] <= most):
            return least, most
        return math.trunc(bounds[0]), math.trunc(bounds[1])
    if bounds is None or not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        return None
    limits = jnp.finfo(dtype)
    low, high = (
        end + side * (2 * float(limits.eps) * abs(end) + float(limits.tiny))
        for end, side in zip(bounds, (-1, 1), strict=True)
    )
    return (low, high) if -float(limits.max) <= low and high <= float(limits.max) else None


def _hull(_: Eqn, *operands: Bounds) -> Bounds:
    return min(low for low, _ in operands), max(high for _, high in operands)


def _corners(function: Callable[[float, float], float]) -> Callable[..., Bounds]:
    """For an operation that is monotonic in each operand."""

    def rule(_: Eqn, x: Bounds, y: Bounds) -> Bounds:
        results = [function(a, b) for a in x for b in y]
        return min(results), max(results)

    return rule


def _divide(eqn: Eqn, x: Bounds, y: Bounds) -> Bounds | None:
    if y[0] <= 0 <= y[1] or max(map(abs, (*x, *y))) >= 2**53:
        return None
    return _corners(lambda a, b: a / b)(eqn, x, y)


def _convert(eqn: Eqn, x: Bounds) -> Bounds | None:
    return None if eqn.params["new_dtype"] == np.dtype(bool) else x


def _select(eqn: Eqn, which: Bounds, *cases: Bounds) -> Bounds:
    is_known = which[0] == which[1] and 0 <= which[0] < len(cases)
    return cases[int(which[0])] if is_known else _hull(eqn, *cases)


def _sum(eqn: Eqn, x: Bounds) -> Bounds | None:
    count = math.prod(shape_of(eqn.invars[0])[axis] for axis in eqn.params["axes"])
    return (count * x[0], count * x[1]) if aval_of(eqn.invars[0]).dtype.kind in "iu" else None


_BOUNDS: dict[str, Callable[..., Bounds | None]] = {
    **dict.fromkeys((*IDENTITIES, *VIEWS, "concatenate"), _hull),
    "iota": lambda eqn: (0, max(0, eqn.params["shape"][eqn.params["dimension"]] - 1)),
    "convert_element_type": _convert,
    "add": _corners(lambda a, b: a + b),
    "sub": _corners(lambda a, b: a - b),
    "mul": _corners(lambda a, b: a * b),
    "min": _corners(min),
    "max": _corners(max),
    "lt": _corners(lambda a, b: int(a < b)),
    "div": _divide,
    "rem": lambda _, x, y: (0, y[1]) if x[0] >= 0 and y[0] > 0 else None,
    "neg": lambda _, x: (-x[1], -x[0]),
    "floor": lambda _, x: (math.floor(x[0]), math.floor(x[1])),
    "ceil": lambda _, x: (math.ceil(x[0]), math.ceil(x[1])),
    "round": lambda _, x: (math.floor(x[0]), math.ceil(x[1])),
    "clamp": lambda _, a, x, b: (min(max(a[0], x[0]), b[0]), min(max(a[1], x[1]), b[1])),
    "select_n": _select,
    "reduce_sum": _sum,
}
