"""A rolled loop without carries, from a Python map and a stack, as one batched operation."""

from typing import Any

import jax

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Eqn
from cliffless.jaxpr.atoms import bytes_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.calls import flatten
from cliffless.jaxpr.dataflow import variables
from cliffless.jaxpr.ops import ELEMENTWISE, VIEWS, Kind, named
from cliffless.jaxpr.scans import Scan
from cliffless.passes.forms import allowed_growth_of

# Batching a `cond` would do more work than the loop, and batching can change random bits.
_BATCH_WELL = ELEMENTWISE | VIEWS | named(Kind.REDUCTION, Kind.SEARCH, Kind.PRODUCT)
_BATCH_WELL |= {"iota", "dynamic_slice", "concatenate", "stack", "cumsum"}


def as_one_batch(scan: Scan) -> list[Eqn] | None:
    """None unless the steps are independent, and all their values together take little memory."""
    invariants, carries, sequences = scan.split_inputs(scan.eqn.invars)
    if carries or not sequences or scan.eqn.effects:
        return None
    varying, step_bytes = set(scan.split_inputs(scan.body.invars)[2]), 0
    for eqn in flatten(scan.body.eqns, lambda *_: True):
        if eqn.primitive.name not in _BATCH_WELL:
            return None
        if not varying.isdisjoint(variables(eqn.invars)):
            varying.update(eqn.outvars)
            if eqn.primitive.name not in ELEMENTWISE | VIEWS:
                step_bytes += sum(map(bytes_of, eqn.outvars))
    if step_bytes * scan.length > allowed_growth_of(scan.eqn):
        return None

    def step(*values: Any) -> Any:
        return jaxprs.evaluate(scan.body, values)

    out = Builder(scan.eqn)
    batched = jax.vmap(step, [None] * len(invariants) + [0] * len(sequences))
    for var, value in zip(scan.eqn.outvars, out.apply_many(batched, *scan.eqn.invars), strict=True):
        out.define(var, value)
    return out.eqns
