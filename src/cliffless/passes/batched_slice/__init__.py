"""The `batched_slice` pass: batched gathers and scatters of windows, in forms that suit the target.

    vmap(dynamic_update_slice)(x, u, at)   ->   where(in_window(at), placed(u, at), x)

Preconditions:
1. The equation is a gather, or a scatter that sets, adds, subtracts, multiplies or takes extremes.
2. It falls off a cliff here: on a TPU it becomes a loop, and elsewhere its indices are shared by a
   batch of rows.
3. Some form keeps the order of overlapping updates, and is expected to be faster in no more memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Var, aval_of
from cliffless.jaxpr.atoms import is_array, size_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import fold_copies, live_eqns, producers
from cliffless.jaxpr.findings import Declined, Finding
from cliffless.jaxpr.sharding import Splits
from cliffless.jaxpr.sources import source_of
from cliffless.jaxpr.subjects import Subject
from cliffless.jaxpr.values import Values
from cliffless.passes.batched_slice import tpu
from cliffless.passes.batched_slice.shared import Shared, as_shared
from cliffless.passes.batched_slice.windows import COMBINERS, Windows, windows_of
from cliffless.passes.kernel.availability import cpu_kernels_can_run

_FEWEST_ROWS, _FEWEST_UPDATES = 8, 2**15  # below these, a strided walk stays in the cache
_LONGEST_RUN_BYTES = 128  # a longer run fills cache lines in any order
_SPARSEST_GATHERED = 4  # slots per update

_Write = Callable[[Builder], Atom]


@dataclass(frozen=True)
class _Site:
    """What is known around one jaxpr's equations. The caller still needs the `kept` arguments."""

    context: Context
    values: Values
    splits: Splits | None
    kept: frozenset[Var]


def run(jaxpr: Jaxpr, context: Context) -> tuple[Jaxpr, list[Finding]]:
    indexed = [eqn for eqn in jaxpr.eqns if _is_candidate(eqn, context)]
    if not indexed:
        return jaxpr, []
    values = Values(producers(jaxpr.eqns), jaxprs.constants_of(jaxpr))
    splits = context.splits_in(jaxpr)
    is_program = context.shardings is not None
    kept = {var for i, var in enumerate(jaxpr.invars) if is_program and i not in context.donated}
    site = _Site(context, values, splits, frozenset(kept))
    replaced, findings = {}, []
    for eqn in indexed:
        try:
            form = _choose(windows_of(eqn, values), site)
        except Declined as reason:
            findings.append(Subject.of(eqn).declined("batched_slice", reason))
            continue
        if form is not None:
            detail, write = form
            out = Builder(eqn)
            out.define(eqn.outvars[0], write(out))
            replaced[eqn] = fold_copies(out.eqns, eqn.outvars)
            findings.append(Finding("batched_slice", True, source_of([eqn]), detail))
    if not replaced:
        return jaxpr, findings
    eqns = [new for eqn in jaxpr.eqns for new in replaced.get(eqn, [eqn])]
    return jaxprs.with_eqns(jaxpr, live_eqns(eqns, jaxpr.outvars)), findings


def _is_candidate(eqn: Eqn, context: Context) -> bool:
    name = eqn.primitive.name
    if name not in COMBINERS and (name != "gather" or context.platform != "tpu"):
        return False
    is_custom = name == "scatter" and eqn.params["update_jaxpr"] is not None
    if is_custom or eqn.params["mode"] == lax.GatherScatterMode.ONE_HOT:
        return False
    if context.platform != "tpu" and size_of(eqn.invars[2]) < _FEWEST_UPDATES:
        return False
    return all(is_array(atom) and size_of(atom) > 0 for atom in (*eqn.invars, *eqn.outvars))


def _choose(windows: Windows, site: _Site) -> tuple[str, _Write] | None:
    """What is done, and how. None if there is no cliff."""
    if site.context.platform != "tpu":
        shared = as_shared(windows)
        if shared is None or shared.rows < _FEWEST_ROWS:
            return None
        if shared.run * windows.dtype.itemsize > _LONGEST_RUN_BYTES:
            return None
        return _choose_for_shared(shared, site)
    if not tpu.becomes_a_loop(windows):
        return None
    if max(windows.shape) >= 2**31:
        raise Declined("array_size", "an axis has 2³¹ entries or more")
    operand = windows.indexing.operand
    is_kept = isinstance(operand, Var) and operand in site.kept
    is_copied = not windows.is_read and (is_kept or site.values.single_value(operand) is not None)
    form = tpu.choose(windows, site.splits[operand] if site.splits else (), is_copied)
    size = "×".join(str(width) for width in windows.indexing.window if width > 1) or "1"
    verb = "read" if windows.is_read else "written"
    detail = f"{windows.count:,} windows of {size} are {verb} by {form.name}, not by a loop"
    return detail, partial(_write_portable, windows.eqn, form.function)


def _choose_for_shared(shared: Shared, site: _Site) -> tuple[str, _Write]:
    windows, context, values, splits = shared.windows, site.context, site.values, site.splits
    what = f"{shared.rows:,} rows share {windows.count:,} indices, and"
    if not context.partitioned and shared.suits_a_kernel and cpu_kernels_can_run(context):
        return f"{what} a CPU kernel updates them row by row", partial(
            shared.write_kernel, values=values
        )
    if splits and any(axis > 0 for atom in windows.eqn.invars for axis in splits[atom]):
        raise Declined("sharding", f"{what} an axis other than the first may be sharded")
    if shared.slots > _SPARSEST_GATHERED * windows.count:
        raise Declined("slower", f"{what} they touch too little of a row to rewrite all of it")
    if shared.op is not None and not shared.has_no_repeats(values):
        raise Declined(
            "order", f"{what} some may repeat; `unique_indices=True` would say that none does"
        )
    if not isinstance(windows.dtype, np.dtype):
        raise Declined("dtype", f"{what} the type {windows.dtype} cannot be gathered alike")
    return f"{what} each entry gathers its update", partial(
        _write_portable, windows.eqn, shared.by_gathering
    )


def _write_portable(eqn: Eqn, function: Callable[..., Any], out: Builder) -> Atom:
    sharding = aval_of(eqn.outvars[0]).sharding
    if sharding.mesh.explicit_axes:  # XLA places the intermediates, as it did the scatter's
        function = jax.sharding.auto_axes(
            function, axes=sharding.mesh.explicit_axes, out_sharding=sharding
        )
    return out.apply(function, *eqn.invars)
