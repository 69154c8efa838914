"""Writing one loop as a scan."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Var, aval_of
from cliffless.compat.references import is_reference
from cliffless.compat.sources import is_backward
from cliffless.jaxpr.atoms import bytes_of, identity_of, is_array, shape_of
from cliffless.jaxpr.build import Builder, rewired
from cliffless.jaxpr.compare import is_contiguous_slice
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.scans import Scan
from cliffless.jaxpr.sharding import WOULD_GATHER
from cliffless.jaxpr.sources import outermost
from cliffless.jaxpr.windows import Window, windows_cut_by
from cliffless.passes.reroll.reads import Outside, Reads
from cliffless.passes.reroll.wiring import Loop, Wiring

# A value that escapes at more steps than this is stacked. At fewer, each gets a carry.
MOST_CAPTURES = 4


@dataclass
class Rolled:
    """The equations that replace a loop. They define the same variables for the code after it.

    Attributes:
        before: Equations that prepare the scan's operands.
        after: One `unstack` per stacked output, which defines the rows that escape.
        finals: For a row that is also a carry's last value, the scan's output that holds it.
        stacks: The sequences that are stacked at run time from separate values.
        added_bytes: The size of repeated constants, and of carries that only keep a value.
        is_backward: It is in a gradient's backward pass.
    """

    before: list[Eqn]
    scan: Scan
    after: list[Eqn]
    finals: dict[Var, Var]
    stacks: list[Var]
    added_bytes: int
    is_backward: bool


@dataclass
class _Carry:
    initial: Atom
    current: Var
    next: Atom
    final: Var = field(init=False)

    def __post_init__(self) -> None:
        self.final = Var(self.current.aval)


def write_loop(wiring: Wiring, loop: Loop, outside: Outside) -> Rolled:
    """The loop as a scan. Raises `Declined` if it cannot be one."""
    step = wiring.step(loop)
    if not all(jaxprs.may_be_in_a_loop(eqn) for eqn in step):
        raise Declined("effect", "the steps have a side effect that a scan cannot have")
    if len({eqn.ctx for eqn in step}) > 1:
        raise Declined(
            "configuration",
            "a step switches mesh, device or XLA metadata; set it once, around the loop",
        )
    operands = (atom for eqn in step for atom in eqn.invars if not is_reference(atom))
    for atom in (*operands, *(var for eqn in step for var in eqn.outvars)):
        if not is_array(atom) or aval_of(atom).dtype == jax.dtypes.float0:
            raise Declined("dtype", f"a scan cannot carry a value of type {atom.aval}")
    if outside.splits is not None and any(map(outside.splits.indexes_a_split_axis, step)):
        raise Declined("sharding", WOULD_GATHER)
    return _Writer(wiring, loop, outside).write()


class _Writer:
    def __init__(self, wiring: Wiring, loop: Loop, outside: Outside) -> None:
        self._wiring, self._loop, self._outside = wiring, loop, outside
        self._step = wiring.step(loop, loop.steps // 2)  # the first may have weaker types
        self._locals = [Var(var.aval) for eqn in self._step for var in eqn.outvars]
        self._like = outermost(self._step)
        self._before, self._body = Builder(self._like), Builder(self._like)
        self._reverse = self._reads_backwards()
        self._reads = Reads(outside, self._before, self._body, self._reverse)
        self._carries: dict[Hashable, _Carry] = {}
        self._delayed: dict[tuple[int, int], _Carry] = {}  # by (variable, lag)
        self._captured_bytes = 0

    def write(self) -> Rolled:
        self._write_step()
        stacked, unstacks, finals = self._write_escapes()
        carries = list(self._carries.values())
        invariants, sequences = self._reads.invariants.values(), self._reads.sequences.values()
        body = jaxprs.new_jaxpr(
            [
                *(v for _, v in invariants),
                *(c.current for c in carries),
                *(v for _, v in sequences),
            ],
            [*(carry.next for carry in carries), *stacked],
            self._body.eqns,
        )
        scan = jaxprs.scan_eqn(
            body,
            ([a for a, _ in invariants], [c.initial for c in carries], [a for a, _ in sequences]),
            [*(carry.final for carry in carries), *stacked.values()],
            length=self._loop.steps,
            reverse=self._reverse,
            like=self._like,
        )
        added = self._reads.repeated_bytes + self._captured_bytes
        return Rolled(
            self._before.eqns,
            Scan(scan),
            unstacks,
            finals,
            self._reads.stacks,
            added,
            any(map(is_backward, self._step)),
        )

    def _windows_cut_at(self, position: int) -> list[Window]:
        loop = self._loop
        eqns = self._wiring.eqns[loop.start + position : loop.stop : loop.period]
        return [windows_cut_by(eqn)[0] for eqn in eqns]

    def _reads_backwards(self) -> bool:
        """Whether the first moving read goes down. A reversed scan then needs no copies."""

        def windows(step: int) -> Iterator[Window | None]:
            for eqn in self._wiring.step(self._loop, step):
                cut = eqn.outvars if is_contiguous_slice(eqn) else eqn.invars
                yield from map(self._outside.window_of, cut)

        for one, other in zip(windows(1), windows(2), strict=True):
            if one and other and one.base is other.base and one.start != other.start:
                return other.start < one.start
        return False

    def _write_step(self) -> None:
        operands = iter(range(len(self._loop.sources)))
        outputs = iter(self._locals)
        for position, eqn in enumerate(self._step):
            columns = [next(operands) for _ in eqn.invars]
            results = [next(outputs) for _ in eqn.outvars]
            windows = self._windows_cut_at(position) if is_contiguous_slice(eqn) else []
            if len({window.start for window in windows}) > 1:
                self._write_moving_slice(windows, columns[0], results[0])
            else:
                inputs = list(map(self._operand, columns))
                self._body.eqns.append(rewired(eqn, inputs, results))

    def _write_moving_slice(self, windows: Sequence[Window], column: int, result: Var) -> None:
        read = self._reads.windows(windows, lambda: self._operand(column))
        self._body.define(result, self._body.reshape(read, shape_of(result)))

    def _operand(self, column: int) -> Atom:
        source = self._loop.sources[column]
        if source is None:
            return self._reads.column(self._wiring.column(self._loop, column))
        variable, lag = source
        return self._from_earlier_step(variable, self._wiring.column(self._loop, column)[:lag])

    def _from_earlier_step(self, variable: int, initial: Sequence[Atom]) -> Atom:
        """The variable as it was `len(initial)` steps ago, through a chain of that many carries."""
        if not initial:
            return self._locals[variable]
        key = variable, *map(identity_of, initial)
        if key not in self._carries:
            newer = self._from_earlier_step(variable, initial[1:])
            self._carries[key] = _Carry(initial[0], Var(newer.aval), newer)
            self._delayed[variable, len(initial)] = self._carries[key]
        return self._carries[key].current

    def _write_escapes(self) -> tuple[dict[Var, Var], list[Eqn], dict[Var, Var]]:
        steps = self._loop.steps
        stacked, unstacks, finals = {}, [], {}
        for variable, escapes in self._wiring.escapes(self._loop).items():
            local = self._locals[variable]
            if len(escapes) <= MOST_CAPTURES:
                for step, var in escapes.items():
                    carry = self._delayed.get((variable, steps - step)) or self._capture(
                        local, step
                    )
                    carry.final = var
                continue
            stacked[local] = Var(jaxprs.stacked_aval(steps, local.aval))
            rows = [escapes.get(step) or Var(local.aval) for step in range(steps)]
            rows = rows[::-1] if self._reverse else rows
            unstacks.append(
                jaxprs.new_eqn(
                    jaxprs.unstack_p, [stacked[local]], rows, {"axis": 0}, like=self._like
                )
            )
            for step, var in escapes.items():
                if (variable, steps - step) in self._delayed:
                    finals[var] = self._delayed[variable, steps - step].final
        return stacked, unstacks, finals

    def _capture(self, local: Var, step: int) -> _Carry:
        """A new carry that ends up with the value that `local` has at this step."""
        current, following = Var(local.aval), local
        carry = _Carry(self._before.apply(jnp.zeros_like, current), current, following)
        if step != self._loop.steps - 1:
            is_the_step = self._reads.table(np.arange(self._loop.steps) == step)
            carry.next = self._body.apply(jax.lax.select, is_the_step, local, current)
            self._captured_bytes += bytes_of(local)
        self._carries[local, step] = carry
        return carry
