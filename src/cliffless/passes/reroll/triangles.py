"""Inner loops whose length changes with the outer step, as in `for j in range(i)`.

Once rolled, they are scans of one body and different lengths. Each becomes the same `fori_loop`,
with its length as an operand, so that the next round can roll the outer loop.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Literal
from cliffless.jaxpr.atoms import bytes_of, literal_value
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.compare import Structure
from cliffless.jaxpr.scans import Scan
from cliffless.passes.forms import FEWEST_STEPS
from cliffless.passes.reroll.lifting import made_alike
from cliffless.perf.choice import allowed_growth


def with_lengths_as_operands(jaxpr: Jaxpr, *, moves_slices: bool) -> Jaxpr:
    structure, exact = Structure(any_constants=True), Structure()
    groups: dict[Hashable, list[Scan]] = defaultdict(list)
    for scan in (Scan(eqn) for eqn in jaxpr.eqns if eqn.primitive.name == "scan"):
        is_counted = all(isinstance(sequence, Literal) for sequence in scan.sequences)
        if is_counted and not scan.stacked and not scan.eqn.effects:
            groups[structure.jaxpr(scan.body), jaxprs.scan_arity(scan.eqn)].append(scan)
    new: dict[Eqn, list[Eqn]] = {}
    for group in groups.values():
        longest = max(group, key=lambda scan: scan.length)
        table_bytes = len(group) * sum(map(bytes_of, longest.sequences))
        if len({scan.length for scan in group}) >= FEWEST_STEPS and table_bytes <= allowed_growth(
            0
        ):
            alike = [
                *map(Scan, made_alike([scan.eqn for scan in group], moves_slices=moves_slices))
            ]
            if len({exact.jaxpr(scan.body) for scan in alike}) == 1:
                call = _counted_loop(alike[group.index(longest)])
                for old, scan in zip(group, alike, strict=True):
                    operands = _operands(scan, longest.length)
                    new[old.eqn] = [call.replace(invars=operands, outvars=scan.eqn.outvars)]
    return jaxprs.with_replaced(jaxpr, new)


def _operands(scan: Scan, longest: int) -> list[Atom]:
    """The length, and the scan's operands with each table in the order of its use and padded."""
    invariants, carries, sequences = scan.split_inputs(scan.eqn.invars)
    tables = []
    for sequence in sequences:
        assert isinstance(sequence, Literal)
        rows = literal_value(sequence)[:: -1 if scan.reverse else 1]
        tables.append(Builder(scan.eqn).constant(np.resize(rows, (longest, *rows.shape[1:]))))
    return [jaxprs.index_literal(scan.length), *invariants, *carries, *tables]


def _counted_loop(scan: Scan) -> Eqn:
    def loop(length: jax.Array, *operands: jax.Array) -> Any:
        invariants, initial, tables = scan.split_inputs(operands)

        def step(index: jax.Array, carries: Sequence[jax.Array]) -> Any:
            rows = (
                jax.lax.dynamic_index_in_dim(t, index, 0, False, allow_negative_indices=False)
                for t in tables
            )
            return list(
                jaxprs.evaluate(scan.body, [*scan.body.consts, *invariants, *carries, *rows])
            )

        return jax.lax.fori_loop(np.int32(0), length, step, list(initial))

    out = Builder(scan.eqn)
    out.apply_many(jax.jit(loop), *_operands(scan, scan.length))
    return out.eqns[-1]
