"""What a kernel is made from, and how much of its surroundings a loop's region takes in.

XLA cannot fuse into a custom call. So a kernel does the cheap work on either side itself, which
saves storing `zeros_like(h)`, `x * scale`, or a transposed or stacked copy of a sequence.
"""

import copy
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from cliffless.codegen import ir
from cliffless.codegen.lower import elementwise, views
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Var, aval_of, constants_of
from cliffless.jaxpr.atoms import bytes_of, is_array, shape_of, size_of
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import producers, use_counts, variables
from cliffless.jaxpr.ops import ARITHMETIC, IDENTITIES, VIEWS
from cliffless.jaxpr.primitives import only_reshapes
from cliffless.jaxpr.scans import Scan
from cliffless.jaxpr.values import Values
from cliffless.perf.effort import is_elementwise

_MOST_SEPARATE_ROWS = 4096  # their pointers go on the stack
_MOST_ABSORBED = 64
_SMALLEST_REUSED_BYTES = 64 * 1024
_ALIASING = VIEWS | IDENTITIES | {"dynamic_slice"}


class Result(NamedTuple):
    """A value that a kernel writes: to one variable, or to one for each of its rows.

    One variable has the value's axes in the order of `permutation`, if that is given.
    """

    value: Var
    parts: tuple[Var, ...]
    permutation: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Region:
    """A closed group of equations: a loop, a loop with its neighbours, or a chain without one.

    Attributes:
        makers: The equations, by the variables that they define. Any other variable is an operand.
        separate: Sequences that are read from their rows, so that they need not be stacked.
        reusable: Operands whose memory nothing else needs.
        ramps: The first value and the step of each sequence that is an `arange`.
        transposed: Matrices that are read from their transposes.
    """

    makers: Mapping[Var, Eqn]
    results: Sequence[Result]
    separate: Mapping[Var, Sequence[Atom]] = field(default_factory=dict)
    reusable: frozenset[Var] = frozenset()
    ramps: Mapping[Hashable, tuple[int, int]] = field(default_factory=dict)
    transposed: Mapping[Var, Atom] = field(default_factory=dict)

    @classmethod
    def of(cls, eqns: Sequence[Eqn]) -> "Region":
        """The region of these equations, with the results of the last."""
        return cls(producers(eqns), [Result(var, (var,)) for var in eqns[-1].outvars])

    @property
    def outputs(self) -> list[Var]:
        return [var for result in self.results for var in result.parts]


class Neighbourhood:
    """The dataflow of one jaxpr, for each of its loops in turn."""

    def __init__(self, jaxpr: Jaxpr, context: Context) -> None:
        self._producers = producers(jaxpr.eqns)
        self._uses: Counter[Var] = use_counts(jaxpr.eqns, jaxpr.outvars)
        self._users: defaultdict[Var, list[Eqn]] = defaultdict(list)
        for eqn in jaxpr.eqns:
            if eqn.primitive.name in ("transpose", "unstack") and isinstance(eqn.invars[0], Var):
                self._users[eqn.invars[0]].append(eqn)
        self._donated = {jaxpr.invars[position] for position in context.donated}
        self._written: set[Var] = set()
        self.values = Values(self._producers, constants_of(jaxpr))

    def replacing(self, loop: Eqn, eqns: Sequence[Eqn]) -> "Neighbourhood":
        """The neighbourhood with these equations in the loop's place."""
        new = copy.copy(self)
        new._producers = self._producers | producers(eqns)
        new._uses = self._uses + use_counts(eqns, ()) - use_counts([loop], ())
        return new

    def written_by_kernel(self, outputs: Iterable[Var]) -> None:
        """Makes later kernels read these, not what they were computed from."""
        self._written.update(outputs)

    def reusable(self, loop: Eqn) -> frozenset[Var]:
        return frozenset(filter(self._is_reusable, variables(loop.invars)))

    def alone(self, loop: Eqn) -> Region:
        """The loop, with only the equations that make an operand from one number."""
        makers = (self._producers.get(var) for var in variables(loop.invars))
        bare = Region.of([*filter(_is_a_fill, filter(None, makers)), loop])
        sequences = variables(Scan(loop).sequences) if loop.primitive.name == "scan" else []
        ramps: dict[Hashable, Any] = {var: ramp for var in sequences if (ramp := self._ramp(var))}
        return Region(bare.makers, bare.results, {}, self.reusable(loop), ramps)

    def with_neighbours(self, loop: Eqn) -> Region:
        """The loop, with cheap equations that make its operands or rearrange its results."""
        alone = self.alone(loop)
        if loop.primitive.name != "scan":
            used = [result for result in alone.results if self._uses[result.value]]
            return replace(alone, results=used or alone.results)
        scan, makers = Scan(loop), dict(alone.makers)
        invariants, initial, sequences = map(variables, scan.split_inputs(loop.invars))
        # Each lane of any other loop may need all of an invariant, and would make it for itself.
        pending = [*invariants, *initial] if is_elementwise(scan.body) else []
        pending += [var for var in sequences if var not in alone.ramps]
        while pending and len(makers) < len(alone.makers) + _MOST_ABSORBED:
            var = pending.pop()
            eqn = None if var in self._written else self._producers.get(var)
            if eqn is not None and var not in makers and self._is_cheap(eqn, var):
                makers[var] = eqn
                pending += variables(eqn.invars)
        separate = {
            var: self._producers[var].invars
            for var in sequences
            if self._uses[var] == 1 and _is_along_rows(self._producers.get(var), "stack")
        }
        results = [result for var in loop.outvars for result in self._results(scan, var)]
        return Region(makers, results or alone.results, separate, alone.reusable, alone.ramps)

    def _ramp(self, sequence: Var) -> tuple[int, int] | None:
        """The first value and the step, if it is an `arange` of 32-bit numbers."""
        is_vector = len(shape_of(sequence)) == 1 and size_of(sequence) > 1
        is_whole = is_vector and getattr(aval_of(sequence).dtype, "kind", "f") in "iu"
        values = self.values.constant(sequence) if is_whole else None
        if values is None or max(-int(values.min()), int(values.max())) >= 2**31:
            return None
        steps = np.diff(values.astype(np.int64))
        return None if np.ptp(steps) else (int(values[0]), int(steps[0]))

    def _is_reusable(self, var: Var) -> bool:
        """Offering XLA a buffer that it does not own, even through a view, would cost a copy."""
        eqn = self._producers.get(var)
        is_new = eqn is not None and not (eqn.primitive.name in _ALIASING or only_reshapes(eqn))
        is_owned = var in self._donated or var in self._written or is_new
        return is_owned and self._uses[var] == 1 and bytes_of(var) >= _SMALLEST_REUSED_BYTES

    def _results(self, scan: Scan, var: Var) -> Iterator[Result]:
        """The forms in which one of the scan's results is used."""
        is_stacked, uses, transpose = var in scan.stacked, self._uses[var], None
        if not (is_stacked or is_elementwise(scan.body)):  # the loop may update it in place
            yield from [Result(var, (var,))] * bool(uses)
            return
        for user in self._users[var]:
            if user.primitive.name == "transpose":
                transpose = user if _keeps_rows_whole(user) else transpose
            elif is_stacked and _is_along_rows(user, "unstack") and self._is_mostly_used(user):
                uses -= 1
                yield Result(var, tuple(user.outvars))
        if transpose is not None and uses == 1:
            yield Result(var, (transpose.outvars[0],), tuple(transpose.params["permutation"]))
        elif uses:
            yield Result(var, (var,))

    def _is_mostly_used(self, unstack: Eqn) -> bool:
        return 2 * sum(self._uses[row] > 0 for row in unstack.outvars) >= len(unstack.outvars)

    def _is_cheap(self, eqn: Eqn, output: Var) -> bool:
        name = eqn.primitive.name
        if not all(map(_is_plain, (*eqn.invars, output))):
            return False
        if name in ARITHMETIC:
            # Scalars and short rows are as well stored, and XLA then folds their constants.
            is_worthwhile = self._uses[output] == 1 and bytes_of(output) >= _SMALLEST_REUSED_BYTES
            is_simple = name in elementwise.SUPPORTED and name != "bitcast_convert_type"
            return is_simple and is_worthwhile and not eqn.params.get("out_dtype")
        is_view = name in ("broadcast_in_dim", "squeeze", "slice", "rev", "transpose")
        return name in IDENTITIES or _is_a_fill(eqn) or (is_view and _keeps_rows_whole(eqn))


def _is_a_fill(eqn: Eqn) -> bool:
    return eqn.primitive.name == "broadcast_in_dim" and size_of(eqn.invars[0]) == 1


def _is_along_rows(eqn: Eqn | None, name: str) -> bool:
    if eqn is None or eqn.primitive.name != name:
        return False
    return eqn.params["axis"] == 0 and len(eqn.invars) + len(eqn.outvars) <= _MOST_SEPARATE_ROWS


def _is_plain(atom: Atom) -> bool:
    return is_array(atom) and size_of(atom) > 0 and any(aval_of(atom).dtype == d for d in ir.DTYPES)


def _keeps_rows_whole(eqn: Eqn) -> bool:
    """Whether neighbours along the output's last axis are neighbours in the operand."""
    output, shape = eqn.outvars[0], shape_of(eqn.outvars[0])
    if not shape:
        return True
    axes = [ir.Axis(size) for size in shape]
    index = views.operand_index(eqn, output, tuple(map(ir.Affine.of, axes)))
    return views.address_of(index, shape_of(eqn.invars[0])).factor(axes[-1]) == 1
