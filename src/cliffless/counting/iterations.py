"""How often a loop runs, if data plays no part in that.

Its bounds may follow the counters of the loops around it, so their iterations are enumerated, with
only the counters that matter. A counter that takes equal steps is solved, and any other is run.
"""

import abc
import itertools
from dataclasses import dataclass

import numpy as np

from cliffless.counting.scalars import Carry, NotFixed, Operation, Scalar, carries_in, evaluate

_MOST_ITERATIONS, _MOST_STEPS = 2**23, 256  # enumerated in all, and run one after another
# The sign and margin that turn `left <comparison> right` into `sign * (left - right) < margin`.
_AS_LESS = {"lt": (1, 0), "le": (1, 1), "gt": (-1, 0), "ge": (-1, 1)}

Carries = dict[Carry, np.ndarray]


class Loop(abc.ABC):
    """A loop to count. Each method raises `NotFixed` if its value may depend on data.

    Attributes:
        outer: The innermost loop around it.
        length: Its trip count, if the program states that.
    """

    outer: "Loop | None"
    length: int | None

    @abc.abstractmethod
    def test(self) -> Scalar: ...

    @abc.abstractmethod
    def initial(self, position: int) -> Scalar: ...

    @abc.abstractmethod
    def following(self, position: int) -> Scalar:
        """What a carry is in the next iteration."""


def trips_of(loop: Loop) -> float | None:
    """On average, over all the times that it starts. None if that is not fixed."""
    if loop.length is not None:
        return loop.length
    try:
        with np.errstate(divide="raise", invalid="raise", over="ignore", under="ignore"):
            points, starts = _Points({}, np.ones(1)), 1.0
            for steps in reversed(_nest_of(loop)):
                starts, points = points.weights.sum(), steps.iterations(points)
    except NotFixed:
        return None
    mean = float(points.weights.sum() / starts) if starts else 0.0
    return int(mean) if mean.is_integer() else mean


@dataclass(frozen=True)
class _Points:
    """Iterations, by their carries. One point stands for as many as its weight says."""

    carries: Carries
    weights: np.ndarray

    def taken(self, rows: np.ndarray, own: Carries) -> "_Points":
        outer = {carry: values[rows] for carry, values in self.carries.items()}
        return _Points(outer | own, self.weights[rows])

    def value_of(self, scalar: Scalar, own: Carries) -> np.ndarray:
        return np.broadcast_to(evaluate(scalar, self.carries | own), self.weights.shape)


def _nest_of(loop: Loop) -> list["_Steps"]:
    """From the loop outwards, as far as the last loop that its trip count depends on."""
    nest = [_Steps(loop, set())]
    wanted, outer = nest[0].outer_carries, loop.outer
    while wanted and outer is not None:
        own = {carry for carry in wanted if carry.loop is outer}
        try:
            nest.append(_Steps(outer, own))
            wanted = wanted - own | nest[-1].outer_carries
        except NotFixed:  # it multiplies all iterations alike, unless they read its carries
            if own:
                raise
        outer = outer.outer
    return nest


class _Steps:
    """The part of a loop that decides its trip count and the `wanted` carries."""

    def __init__(self, loop: Loop, wanted: set[Carry]) -> None:
        self._length, self._wanted = loop.length, wanted
        self._test = loop.test() if loop.length is None else np.True_
        self._initial: dict[Carry, Scalar] = {}
        self._following: dict[Carry, Scalar] = {}
        self.outer_carries: set[Carry] = set()
        pending = [*wanted, *carries_in(self._test)]
        while pending:
            if (carry := pending.pop()).loop is not loop:
                self.outer_carries.add(carry)
            elif carry not in self._initial:
                self._initial[carry] = loop.initial(carry.position)
                self._following[carry] = loop.following(carry.position)
                pending += [*carries_in(self._initial[carry]), *carries_in(self._following[carry])]

    def iterations(self, starts: _Points) -> _Points:
        first = {carry: starts.value_of(x, {}) for carry, x in self._initial.items()}
        is_solvable = all(
            values.dtype.kind in "iu" and self._takes_equal_steps(self._following[carry], carry)
            for carry, values in first.items()
        )
        if is_solvable and (self._length is not None or self._compares_lines(self._test)):
            return self._solved(starts, first)
        return self._run(starts, first)

    def _advanced(self, points: _Points, own: Carries) -> Carries:
        return {carry: points.value_of(x, own) for carry, x in self._following.items()}

    def _solved(self, starts: _Points, first: Carries) -> _Points:
        second = self._advanced(starts, first)
        if self._length is None:
            assert isinstance(self._test, Operation)
            left, right = self._test.operands
            gap, later = (
                _difference(starts.value_of(left, own), starts.value_of(right, own))
                for own in (first, second)
            )
            trips = _steps_while(self._test.name, gap, later - gap)
        else:
            trips = np.full(starts.weights.shape, self._length)
        if not self._wanted:
            return _Points(starts.carries, starts.weights * trips)
        if trips.sum(dtype=float) > _MOST_ITERATIONS:
            raise NotFixed
        rows = np.repeat(np.arange(len(trips)), trips)
        step = np.arange(len(rows)) - (trips.cumsum() - trips)[rows]
        own = {
            carry: first[carry][rows] + step.astype(values.dtype) * (values - first[carry])[rows]
            for carry, values in second.items()
        }
        return starts.taken(rows, own)

    def _run(self, starts: _Points, own: Carries) -> _Points:
        rows, count = np.arange(len(starts.weights)), 0
        visited: list[tuple[np.ndarray, Carries]] = [(rows[:0], _rows_of(own, rows[:0]))]
        for _ in itertools.count() if self._length is None else range(self._length):
            goes_on = starts.taken(rows, {}).value_of(self._test, own)
            rows, own = rows[goes_on], _rows_of(own, goes_on)
            if not len(rows):
                break
            visited.append((rows, own))
            if (count := count + len(rows)) > _MOST_ITERATIONS or len(visited) > _MOST_STEPS:
                raise NotFixed
            own = self._advanced(starts.taken(rows, {}), own)
        every = {carry: np.concatenate([each[carry] for _, each in visited]) for carry in own}
        return starts.taken(np.concatenate([rows for rows, _ in visited]), every)

    def _is_invariant(self, *scalars: Scalar) -> bool:
        return not any(carry in self._initial for x in scalars for carry in carries_in(x))

    def _takes_equal_steps(self, scalar: Scalar, carry: Carry) -> bool:
        """Whether it is the carry, plus or minus invariants."""
        if not isinstance(scalar, Operation) or scalar.name not in ("add", "sub"):
            return isinstance(scalar, Carry) and scalar == carry
        left, right = scalar.operands
        orders = [(left, right), (right, left)] if scalar.name == "add" else [(left, right)]
        return any(
            self._is_invariant(step) and self._takes_equal_steps(rest, carry)
            for rest, step in orders
        )

    def _compares_lines(self, test: Scalar) -> bool:
        if not isinstance(test, Operation) or test.name not in (*_AS_LESS, "ne"):
            return False
        return all(map(self._is_a_line, test.operands))

    def _is_a_line(self, scalar: Scalar) -> bool:
        """Whether it is an integer that changes by the same amount in each iteration."""
        if isinstance(scalar, Carry) or self._is_invariant(scalar):
            return True
        if not isinstance(scalar, Operation) or scalar.dtype.kind not in "iu":
            return False
        is_scaled = scalar.name == "mul" and any(map(self._is_invariant, scalar.operands))
        is_linear = is_scaled or scalar.name in ("add", "sub", "neg", "convert_element_type")
        return is_linear and all(map(self._is_a_line, scalar.operands))


def _rows_of(carries: Carries, rows: np.ndarray) -> Carries:
    return {carry: values[rows] for carry, values in carries.items()}


def _difference(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left.astype(np.int64) - right.astype(np.int64)


def _steps_while(comparison: str, gap: np.ndarray, step: np.ndarray) -> np.ndarray:
    """The least n for which `gap + n * step <comparison> 0` is false. Raises if there is none."""
    sign, margin = (-np.sign(gap), 0) if comparison == "ne" else _AS_LESS[comparison]
    distance, speed = np.maximum(margin - sign * gap, 0), sign * step
    overshoots = comparison == "ne" and (distance % np.maximum(speed, 1)).any()
    if overshoots or (speed[distance > 0] <= 0).any():
        raise NotFixed
    return -(-distance // np.maximum(speed, 1))
