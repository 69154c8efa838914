"""What a kernel takes over from the equations around its scan.

XLA cannot fuse into a custom call. So the kernel does the cheap work on either side itself,
which saves storing `zeros_like(h)`, `x * scale` or a transposed copy of a sequence.
"""

from collections import Counter
from collections.abc import Iterable

from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Var, aval_of
from cliffless.ir.atoms import bytes_of, is_array, shape_of, size_of
from cliffless.ir.context import Context
from cliffless.ir.dataflow import producers, use_counts, variables
from cliffless.ir.primitives import ARITHMETIC, IDENTITIES, VIEWS, only_reshapes
from cliffless.ir.scans import Scan
from cliffless.kernels import elementwise, ir, views
from cliffless.kernels.lanes import Result, Surroundings

_MOST_ABSORBED = 64
_SMALLEST_REUSED_BYTES = 64 * 1024


class Neighbourhood:
    """The dataflow of one jaxpr, for each of its scans in turn."""

    def __init__(self, jaxpr: Jaxpr, context: Context) -> None:
        self._producers = producers(jaxpr.eqns)
        self._uses: Counter[Var] = use_counts(jaxpr.eqns, jaxpr.outvars)
        self._transposes = {
            eqn.invars[0]: eqn
            for eqn in jaxpr.eqns
            if eqn.primitive.name == "transpose" and isinstance(eqn.invars[0], Var)
        }
        self._donated = {jaxpr.invars[position] for position in context.donated}
        self._written: set[Var] = set()

    def around(self, scan: Scan) -> Surroundings:
        results = [
            self._result(i, var) for i, var in enumerate(scan.eqn.outvars) if self._uses[var]
        ]
        absorbed: dict[Var, Eqn] = {}
        pending = variables(scan.eqn.invars)
        while pending and len(absorbed) < _MOST_ABSORBED:
            var = pending.pop()
            eqn = None if var in self._written else self._producers.get(var)
            if eqn is not None and var not in absorbed and self._is_cheap(eqn, var):
                absorbed[var] = eqn
                pending += variables(eqn.invars)
        reusable = frozenset(filter(self._is_reusable, variables(scan.eqn.invars)))
        return Surroundings(results, absorbed, reusable)

    def written_by_kernel(self, outputs: Iterable[Var]) -> None:
        """Later kernels must read these, not what they were computed from."""
        self._written.update(outputs)

    def _is_reusable(self, var: Var) -> bool:
        """Offering XLA a buffer that it does not own, even through a view, would cost a copy."""
        eqn = self._producers.get(var)
        is_view = eqn is not None and (
            eqn.primitive.name in VIEWS | IDENTITIES or only_reshapes(eqn)
        )
        is_owned = var in self._donated or var in self._written or (eqn is not None and not is_view)
        return is_owned and self._uses[var] == 1 and bytes_of(var) >= _SMALLEST_REUSED_BYTES

    def _result(self, position: int, var: Var) -> Result:
        transpose = self._transposes.get(var)
        if transpose is not None and self._uses[var] == 1 and _keeps_rows_whole(transpose):
            return Result(position, transpose.outvars[0], tuple(transpose.params["permutation"]))
        return Result(position, var)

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
