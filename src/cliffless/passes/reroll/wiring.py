"""From a repeat of operations to a loop: the steps must also be wired alike.

Variables are numbered in order of definition. Then each operand of a step is a *column* of numbers,
one per step, and a column is one of two kinds:

- *relative*: it advances by a step's worth of variables. It is local to the step, or a carry from
  `lag` steps back, whose first `lag` entries are initial values from before the loop.
- *external*: every entry is a literal or is defined before the loop.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Var
from cliffless.jaxpr.atoms import bytes_of, identity_of
from cliffless.jaxpr.dataflow import producers, variables
from cliffless.jaxpr.windows import WindowFinder
from cliffless.passes.forms import FEWEST_STEPS, has_enough_steps
from cliffless.passes.reroll.repeats import Repeat

_LITERAL = -1
_LONGEST_LAG = 8
_LARGEST_MULTIPLE = 32
_FAILURES_PER_REPEAT = 8


@dataclass(frozen=True)
class Loop:
    """`steps` × `period` equations from `start` on, whose wiring has been checked.

    Attributes:
        sources: Per operand of a step, in order: (variable of the step, lag), or None if external.
    """

    start: int
    period: int
    steps: int
    sources: tuple[tuple[int, int] | None, ...]

    @property
    def stop(self) -> int:
        return self.start + self.steps * self.period


class Wiring:
    """The dataflow of a jaxpr, as arrays."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.eqns: list[Eqn] = jaxpr.eqns
        self._constants = set(jaxpr.constvars)
        self._arguments = set(jaxpr.invars)
        self._window_of = WindowFinder(producers(self.eqns))
        self._variables = [var for eqn in self.eqns for var in eqn.outvars]
        number = {var: -2 - i for i, var in enumerate((*jaxpr.constvars, *jaxpr.invars))}
        number.update((var, i) for i, var in enumerate(self._variables))
        self._atoms = [atom for eqn in self.eqns for atom in eqn.invars]
        numbers = [
            number[a] if isinstance(a, Var) else _LITERAL for a in self._atoms + jaxpr.outvars
        ]
        self._operands = np.array(numbers, np.int64)

        operand_counts = [len(eqn.invars) for eqn in self.eqns]
        self._first_operand = np.cumsum([0, *operand_counts])
        self._first_variable = np.cumsum([0, *(len(eqn.outvars) for eqn in self.eqns)])
        # The results count as the operands of one more equation.
        self._user = np.repeat(np.arange(len(self.eqns) + 1), [*operand_counts, len(jaxpr.outvars)])
        self._last_user = np.full(len(self._variables), -1)
        is_defined = self._operands >= 0
        np.maximum.at(self._last_user, self._operands[is_defined], self._user[is_defined])

    def step(self, loop: Loop | Repeat, index: int = 0) -> list[Eqn]:
        return self.eqns[loop.start + index * loop.period : loop.start + (index + 1) * loop.period]

    def column(self, loop: Loop, operand: int) -> list[Atom]:
        first, stop = self._first_operand[[loop.start, loop.stop]]
        return self._atoms[first + operand : stop : len(loop.sources)]

    def varying_operands(self, loop: Loop) -> list[Atom]:
        """A sample of each column that takes a different value from outside at each step."""
        columns = (self.column(loop, i) for i, source in enumerate(loop.sources) if source is None)
        return [one for _, one, other, *_ in columns if identity_of(one) != identity_of(other)]

    def separate_operands(self, loop: Loop) -> list[Var]:
        """Those of `varying_operands` that are neither constants nor parts of one array."""
        varying = variables(self.varying_operands(loop))
        return [var for var in varying if var not in self._constants and not self._window_of(var)]

    def is_argument(self, var: Var) -> bool:
        return var in self._arguments

    def last_user(self, index: int) -> Eqn | None:
        """The last equation to use this equation's first output, unless that is a result."""
        user = self._last_user[self._first_variable[index]]
        return self.eqns[user] if 0 <= user < len(self.eqns) else None

    def escapes(self, loop: Loop) -> dict[int, dict[int, Var]]:
        """Per variable of a step, the steps at which it is used after the loop, and as what."""
        first, stop = self._first_variable[[loop.start, loop.stop]]
        per_step = (stop - first) // loop.steps
        found: dict[int, dict[int, Var]] = {}
        for offset in np.flatnonzero(self._last_user[first:stop] >= loop.stop).tolist():
            step, variable = divmod(offset, int(per_step))
            found.setdefault(variable, {})[step] = self._variables[first + offset]
        return found

    def loops_in(self, repeat: Repeat) -> Iterator[Loop]:
        """The evenly wired stretches of a repeat. Each search starts from the middle of a piece."""
        pending, failures = [self._at_best_phase(repeat)], 0
        while pending and failures < _FAILURES_PER_REPEAT:
            piece = pending.pop()
            if not has_enough_steps(piece.count, self.step(piece)):
                continue
            loop = self._at_best_multiple(piece)
            if loop is None:
                failures += 1
                left = right = piece.start + piece.count // 2 * piece.period
            else:
                yield loop
                left, right = loop.start, loop.stop
            pending += [
                Repeat(piece.start, left, piece.period),
                Repeat(right, piece.stop, piece.period),
            ]

    def _at_best_phase(self, repeat: Repeat) -> Repeat:
        """Of the starts that keep every whole step, the one that carries the fewest bytes."""
        slack = (repeat.stop - repeat.start) % repeat.period
        if not slack:
            return repeat
        middle = repeat.start + repeat.count // 2 * repeat.period
        uses = slice(*self._first_operand[[middle, middle + slack + repeat.period]])
        last_use = dict(zip(self._operands[uses].tolist(), self._user[uses].tolist(), strict=True))
        change = np.zeros(slack + 2, np.int64)
        for number, user in last_use.items():
            if number >= self._first_variable[repeat.start]:
                definer = int(np.searchsorted(self._first_variable, number, "right")) - 1
                first, stop = np.clip([definer + 1 - middle, user + 1 - middle], 0, slack + 1)
                change[first] += bytes_of(self._variables[number])
                change[stop] -= bytes_of(self._variables[number])
        phase = int(np.argmin(np.cumsum(change[:-1])))
        return Repeat(repeat.start + phase, repeat.stop, repeat.period)

    def _at_best_multiple(self, repeat: Repeat) -> Loop | None:
        """The wiring may repeat less often than the operations, as when layers share a cell."""
        best, best_score = None, 0.0
        for multiple in range(1, min(_LARGEST_MULTIPLE, repeat.count // FEWEST_STEPS or 1) + 1):
            loop = self.widest_loop(Repeat(repeat.start, repeat.stop, repeat.period * multiple))
            if loop is None:
                continue
            score = (loop.stop - loop.start) / (repeat.stop - repeat.start)
            score /= 2 if self._cycles_through_operands(loop) else 1
            if score > 0.75:
                return loop
            if score > 1.1 * best_score:
                best, best_score = loop, score
        return best

    def _table(self, start: int, period: int, steps: int) -> np.ndarray:
        first, stop = self._first_operand[[start, start + steps * period]]
        return self._operands[first:stop].reshape(steps, (stop - first) // steps)

    def _cycles_through_operands(self, loop: Loop) -> bool:
        """Whether a column takes a few variables in turn, which a longer step would not stack."""
        external = [source is None for source in loop.sources]
        ordered = np.sort(self._table(loop.start, loop.period, loop.steps)[:, external], axis=0)
        distinct = 1 + np.count_nonzero(np.diff(ordered, axis=0), axis=0)
        return bool(np.any((distinct > 1) & (distinct <= loop.steps // 2)))

    def widest_loop(self, repeat: Repeat) -> Loop | None:
        """The most steps around the middle one that are wired as it is."""
        table, middle = self._table(repeat.start, repeat.period, repeat.count), repeat.count // 2
        base, next_base = self._first_variable[[repeat.start, repeat.start + repeat.period]]
        per_step = int(next_base - base)
        if not has_enough_steps(repeat.count, step := self.step(repeat)) or not per_step:
            return None
        steps = np.arange(repeat.count)[:, None]
        # The step that defines each operand. It is negative for anything from before the repeat.
        origin = np.where(table >= base, (table - base) // per_step, -1)
        lag = middle - origin[middle]
        advances = table[middle + 1] - table[middle] == per_step
        relative = advances & (origin[middle] >= 0) & (lag <= _LONGEST_LAG)
        follows = relative & (table == table[middle] + (steps - middle) * per_step)

        def holds_from(first: int) -> np.ndarray:
            """Per step, whether it fits a loop that starts at step `first`."""
            takes_initial_value = ~relative | (steps - lag < first)
            return np.where(takes_initial_value, origin < first, follows).all(axis=1)

        broken = np.flatnonzero(~(follows | ~relative & (origin < middle)).all(axis=1))
        stop = int(broken[broken >= middle].min(initial=repeat.count))
        regular_from = int(broken[broken < middle].max(initial=-1)) + 1
        after_externals = int(origin[regular_from:stop, ~relative].max(initial=-1)) + 1
        latest = max(regular_from, after_externals)
        # Up to `lag` earlier steps may fit too, since they can take any initial value.
        for first in range(max(0, latest - int(lag[relative].max(initial=0))), latest + 1):
            if has_enough_steps(stop - first, step) and holds_from(first)[first:stop].all():
                numbers = ((table[middle] - base) % per_step).tolist()
                columns = zip(numbers, lag.tolist(), relative.tolist(), strict=True)
                sources = tuple(
                    (v, back) if is_relative else None for v, back, is_relative in columns
                )
                return Loop(
                    repeat.start + first * repeat.period, repeat.period, stop - first, sources
                )
        return None
