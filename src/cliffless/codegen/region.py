"""What a kernel takes over from the equations around its scan.

XLA cannot fuse into a custom call. So the kernel does the cheap work on either side itself,
which saves storing `zeros_like(h)`, `x * scale`, or a transposed or stacked copy of a sequence.
"""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from cliffless.codegen import ir
from cliffless.codegen.lower import elementwise, views
from cliffless.codegen.lower.scans import Result, Surroundings
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Var, aval_of, constants_of
from cliffless.jaxpr.atoms import bytes_of, is_array, shape_of, size_of
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import producers, use_counts, variables
from cliffless.jaxpr.ops import ARITHMETIC, IDENTITIES, VIEWS
from cliffless.jaxpr.primitives import only_reshapes
from cliffless.jaxpr.scans import Scan
from cliffless.jaxpr.values import Values

_MOST_SEPARATE_ROWS = 4096  # their pointers go on the stack
_MOST_ABSORBED = 64
_SMALLEST_REUSED_BYTES = 64 * 1024


class Neighbourhood:
    """The dataflow of one jaxpr, for each of its scans in turn."""

    def __init__(self, jaxpr: Jaxpr, context: Context) -> None:
        self._producers = producers(jaxpr.eqns)
        self._uses: Counter[Var] = use_counts(jaxpr.eqns, jaxpr.outvars)
        self._users: dict[Var, list[Eqn]] = {}
        for eqn in jaxpr.eqns:
            if eqn.primitive.name in ("transpose", "unstack") and isinstance(eqn.invars[0], Var):
                self._users.setdefault(eqn.invars[0], []).append(eqn)
        self._donated = {jaxpr.invars[position] for position in context.donated}
        self._written: set[Var] = set()
        self._values = Values(self._producers, constants_of(jaxpr))

    def replacing(self, loop: Eqn, eqns: Sequence[Eqn]) -> "Neighbourhood":
        """With these equations, which define the loop's results, in its place."""
        new = copy.copy(self)
        new._producers = self._producers | producers(eqns)
        new._uses = self._uses + use_counts(eqns, ()) - use_counts([loop], ())
        return new

    def around(self, scan: Scan) -> Surroundings:
        results = [
            r for position in range(len(scan.eqn.outvars)) for r in self._results(scan, position)
        ]
        absorbed: dict[Var, Eqn] = {}
        pending = variables(scan.eqn.invars)
        while pending and len(absorbed) < _MOST_ABSORBED:
            var = pending.pop()
            eqn = None if var in self._written else self._producers.get(var)
            if eqn is not None and var not in absorbed and self._is_cheap(eqn, var):
                absorbed[var] = eqn
                pending += variables(eqn.invars)
        separate = {
            var: self._producers[var].invars
            for var in variables(scan.sequences)
            if self._uses[var] == 1 and _is_along_rows(self._producers.get(var), "stack")
        }
        return Surroundings(results, absorbed, separate, self.reusable(scan.eqn))

    def reusable(self, loop: Eqn) -> frozenset[Var]:
        return frozenset(filter(self._is_reusable, variables(loop.invars)))

    def fills(self, loop: Eqn) -> list[Eqn]:
        """The equations that make an operand from one number."""
        makers = (self._producers.get(var) for var in variables(loop.invars))
        return [
            eqn
            for eqn in makers
            if eqn and eqn.primitive.name == "broadcast_in_dim" and size_of(eqn.invars[0]) == 1
        ]

    def ramp(self, sequence: Atom) -> tuple[int, int] | None:
        """The first value and the step, if it is an `arange` of 32-bit numbers."""
        is_whole = (
            len(shape_of(sequence)) == 1 and getattr(aval_of(sequence).dtype, "kind", "f") in "iu"
        )
        values = self._values.constant(sequence) if is_whole and size_of(sequence) > 1 else None
        if values is None or max(-int(values.min()), int(values.max())) >= 2**31:
            return None
        steps = np.diff(values.astype(np.int64))
        return None if np.ptp(steps) else (int(values[0]), int(steps[0]))

    def written_by_kernel(self, outputs: Iterable[Var]) -> None:
        """Later kernels must read these, not what they were computed from."""
        self._written.update(outputs)

    def _is_reusable(self, var: Var) -> bool:
        """Offering XLA a buffer that it does not own, even through a view, would cost a copy."""
        eqn = self._producers.get(var)
        is_view = eqn is not None and (
            eqn.primitive.name in VIEWS | IDENTITIES | {"dynamic_slice"} or only_reshapes(eqn)
        )
        is_owned = var in self._donated or var in self._written or (eqn is not None and not is_view)
        return is_owned and self._uses[var] == 1 and bytes_of(var) >= _SMALLEST_REUSED_BYTES

    def _results(self, scan: Scan, position: int) -> Iterator[Result]:
        """The forms in which one of the scan's outputs is used."""
        var = scan.eqn.outvars[position]
        is_stacked = var in scan.stacked
        uses, transpose = self._uses[var], None
        for user in self._users.get(var, ()):
            if user.primitive.name == "transpose":
                transpose = user if _keeps_rows_whole(user) else transpose
            elif is_stacked and _is_along_rows(user, "unstack") and self._is_mostly_used(user):
                uses -= 1
                yield Result(position, tuple(user.outvars))
        if transpose is not None and uses == 1:
            yield Result(position, (transpose.outvars[0],), tuple(transpose.params["permutation"]))
        elif uses:
            yield Result(position, (var,))

    def _is_mostly_used(self, unstack: Eqn) -> bool:
        return 2 * sum(self._uses[row] > 0 for row in unstack.outvars) >= len(unstack.outvars)

    def _is_cheap(self, eqn: Eqn, output: Var) -> bool:
        name = eqn.primitive.name
        if not all(map(_is_plain, (*eqn.invars, output))):
            return False
        if name in ARITHMETIC or name in IDENTITIES:
            # Scalars and short rows are as well stored, and XLA then folds their constants.
            is_worthwhile = self._uses[output] == 1 and bytes_of(output) >= _SMALLEST_REUSED_BYTES
            is_simple = name in elementwise.SUPPORTED and name != "bitcast_convert_type"
            return (
                is_simple
                and (is_worthwhile or name in IDENTITIES)
                and not eqn.params.get("out_dtype")
            )
        if name == "broadcast_in_dim":
            return size_of(eqn.invars[0]) == 1 or _keeps_rows_whole(eqn)
        return name in ("squeeze", "slice", "rev", "transpose") and _keeps_rows_whole(eqn)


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
