"""Loops in Pallas kernels, whose back ends lower only a `fori_loop`: a counter and carries.

The scan that `writer` makes reads its per-step constants from tables. Here each table becomes
arithmetic on the counter.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from cliffless.compat import jaxprs, references
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Literal, Var, aval_of
from cliffless.jaxpr.atoms import literal_value, shape_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.dataflow import variables, without_copies
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.scans import Scan

_SUBLANES, _LANES = 8, 128  # of a TPU's register, for 32-bit values


def as_fori_loop(scan: Scan, platform: str) -> Eqn:
    """The scan as a `fori_loop`. Raises `Declined` if it needs more than that has."""
    if scan.stacked:
        raise Declined("pallas", "a kernel's loop cannot gather its values; write each to a Ref")
    invariants, initial, sequences = scan.split_inputs(scan.eqn.invars)
    fixed, carries, rows = scan.split_inputs(scan.body.invars)
    start = jaxprs.index_literal(0)
    counter, body = Var(start.aval), Builder(scan.eqn)
    tables = {
        row: _table(sequence, scan.reverse) for row, sequence in zip(rows, sequences, strict=True)
    }
    for row, table in tables.items():
        body.define(row, body.apply(partial(_line, *_fit(table)), counter))
    if platform == "tpu":
        _check_alignment(scan.body.eqns, tables)
    if any(eqn.primitive.name == "dynamic_slice" for eqn in scan.body.eqns):
        raise Declined(
            "pallas", "a kernel's loop cannot slice a value at a moving offset; slice the Ref"
        )
    following = body.apply(lambda i: jax.lax.add(i, np.int32(1)), counter)
    eqns, results = without_copies([*body.eqns, *scan.body.eqns], [following, *scan.body.outvars])
    return jaxprs.scan_eqn(
        jaxprs.new_jaxpr([*fixed, counter, *carries], results, eqns),
        (invariants, [start, *initial], []),
        [Var(counter.aval), *scan.eqn.outvars],
        length=scan.length,
        reverse=False,
        like=scan.eqn,
    )


def _table(sequence: Atom, reverse: bool) -> np.ndarray:
    if not isinstance(sequence, Literal) or len(shape_of(sequence)) != 1:
        raise Declined(
            "pallas",
            "a kernel's loop cannot take a different value at each step; read it from a Ref",
        )
    return literal_value(sequence)[:: -1 if reverse else 1]


def _fit(table: np.ndarray) -> tuple[np.generic, np.generic]:
    """Its first entry and its slope. Floats must come out the same with a fused multiply-add."""
    if table.dtype.kind in "iuf":
        first, slope = table[0], np.diff(table[:2])[0]
        steps = np.arange(len(table))
        fused = (np.float64(first) + np.float64(slope) * steps).astype(table.dtype)
        if (
            (first + slope * steps.astype(table.dtype)).tobytes()
            == fused.tobytes()
            == table.tobytes()
        ):
            return first, slope
    raise Declined(
        "pallas", "a constant does not change by the same amount at each step; read it from a Ref"
    )


def _line(first: Any, slope: Any, counter: jax.Array) -> jax.Array:
    value = jax.lax.convert_element_type(counter, first.dtype)
    value = value if slope == 1 else jax.lax.mul(value, slope)
    return value if first == 0 and first.dtype.kind != "f" else jax.lax.add(value, first)


def _check_alignment(eqns: Sequence[Eqn], tables: dict[Var, np.ndarray]) -> None:
    """Mosaic refuses these only when XLA compiles the kernel, which is too late to fall back."""
    for eqn in eqns:
        if tables.keys().isdisjoint(variables(eqn.invars)):
            continue
        if eqn.primitive.name in ("cond", "scan", "while") and eqn.effects:
            raise Declined(
                "pallas", "the TPU's compiler may refuse a moving offset inside a branch or a loop"
            )
        if not references.is_access(eqn):
            continue
        reference, axes = aval_of(eqn.invars[0]), references.index_axes(eqn)
        if "smem" in str(reference.memory_space).lower():
            continue
        packing = max(1, 4 // reference.dtype.itemsize)
        is_row = packing == 1 and reference.shape[-1] <= _LANES
        multiples = {
            -1: _LANES * (_SUBLANES if reference.ndim == 1 else 1),
            -2: 1 if is_row or _is_one_row(eqn, packing) else _SUBLANES * packing,
        }
        if axes is None or any(
            (tables[index] % multiples.get(axis, 1)).any()
            for index, axis in axes
            if isinstance(index, Var) and index in tables
        ):
            raise Declined(
                "pallas", "the TPU's compiler needs a moving offset to be aligned to its tiles"
            )


def _is_one_row(access: Eqn, packing: int) -> bool:
    shape = shape_of(access.outvars[0] if access.outvars else access.invars[1])
    return packing == 1 and np.prod(shape[:-1]) == 1


def with_static_slices(jaxpr: Jaxpr) -> Jaxpr:
    """Undo `lifting` wherever a slice did not come to move."""
    eqns = [
        references.with_literal_starts_static(e) if references.is_access(e) else e
        for e in jaxpr.eqns
    ]
    is_same = all(new is old for new, old in zip(eqns, jaxpr.eqns, strict=True))
    return jaxpr if is_same else jaxprs.with_eqns(jaxpr, eqns)
