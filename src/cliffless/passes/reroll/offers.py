"""The forms that a rolled loop can take in place of the unrolled one."""

import contextlib
from typing import Any

import jax

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Eqn
from cliffless.jaxpr.atoms import bytes_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.calls import flatten
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import variables
from cliffless.jaxpr.findings import Cause, Declined
from cliffless.jaxpr.ops import ELEMENTWISE, VIEWS, Kind, named
from cliffless.jaxpr.scans import Scan
from cliffless.passes.forms import (
    PASS_STACKED,
    WRITE_A_SCAN,
    allowed_growth_of,
    unroll_on_accelerator,
)
from cliffless.passes.kernel.cpu import kernel_for
from cliffless.passes.kernel.separate import can_copy_rows
from cliffless.perf import xla
from cliffless.perf.choice import Candidate, Estimate, choose
from cliffless.perf.effort import effort_of
from cliffless.perf.machine import machine_for

_SLOWER: dict[Cause, str] = {
    "separate_inputs": f"stacking the steps' separate inputs would be slower; {PASS_STACKED}",
    "large_step": f"it would be slower, as XLA may keep a rolled loop on one core; {WRITE_A_SCAN}",
    "slower": f"it would be slower, as each step would store its carries; {WRITE_A_SCAN}",
}

_MOST_CACHED_BYTES, _MOST_WEIGHT_BYTES = 2**20, 2**18  # of one step
_MOST_REUSED_BYTES = 2**24  # more temporaries than this may be fresh pages on every call
_BYTES_PER_LAUNCH = 1024  # that can be stacked in the time which batching saves for each

# Batching a `cond` would do more work than the loop, and batching can change random bits.
_BATCH_WELL = ELEMENTWISE | VIEWS | named(Kind.REDUCTION, Kind.SEARCH, Kind.PRODUCT)
_BATCH_WELL |= {"iota", "dynamic_slice", "concatenate", "stack", "cumsum"}


def unroll_of(scan: Scan, context: Context, copied_bytes: int = 0, weights: int = 0) -> int:
    """The `unroll` for a scan that replaces an unrolled loop. Raises `Declined` if it is slower.

    `copied_bytes` of its inputs have to be stacked first, unless it becomes a kernel. Each step
    reads `weights` bytes of arguments of its own. On a CPU a trip costs little, and XLA's code for
    several steps at once is often much slower.
    """
    if context.platform != "cpu":
        return unroll_on_accelerator(scan, context)
    machine = machine_for("cpu")
    step, effort = xla.step_of(scan.eqn, machine), effort_of(scan.body.eqns)
    unrolled = machine.seconds(step.launched * scan.length + xla.streaming(scan.eqn))
    # Unrolled, cheap elementwise steps fuse, and their carries never leave the registers.
    carried = sum(map(bytes_of, scan.split_outputs(scan.body.outvars)[0]))
    fuses = carried > xla.CACHE_BYTES and not (effort.launches or effort.maths or scan.stacked)
    unthreaded = machine.seconds(step.alone) - machine.seconds(step.launched)
    extra: dict[Cause, float] = {
        "separate_inputs": _copying_seconds(scan, context, copied_bytes, weights),
        "large_step": scan.length * max(0, unthreaded) * (not step.calls_a_library),
        "slower": 2 * scan.length * carried * fuses * machine.rates["streamed byte"],
    }
    cause = max(extra, key=extra.__getitem__)

    def offer(form: str, seconds: float) -> int:
        candidate = Candidate(form, Estimate(seconds), lambda: 1, Declined(cause, _SLOWER[cause]))
        return choose(Estimate(unrolled), [candidate], machine)

    with contextlib.suppress(Declined):
        return offer("scan", unrolled + sum(extra.values()))
    # Planning a kernel takes time, so it is asked about only when the scan alone will not do.
    return offer("kernel", kernel_for(scan, context) or float("inf"))


def _copying_seconds(scan: Scan, context: Context, copied_bytes: int, weights: int) -> float:
    """Copying a step's own rows brings them into the cache, which its products would have to."""
    stacked = sum(map(bytes_of, scan.stacked))
    is_cached = copied_bytes + stacked <= _MOST_CACHED_BYTES * scan.length
    is_cached &= weights <= _MOST_WEIGHT_BYTES
    is_free = is_cached and stacked <= _MOST_REUSED_BYTES and effort_of(scan.body.eqns).products
    if is_free and can_copy_rows(context):
        return 0
    return 2 * copied_bytes * machine_for("cpu").rates["streamed byte"]


def as_one_batch(scan: Scan, copied_bytes: int) -> list[Eqn] | None:
    """The scan as one batched operation, if its steps are independent and take little memory."""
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

    machine = machine_for("cpu")
    launches = xla.step_of(scan.eqn, machine).launched["xla launch"] if copied_bytes else 0
    if copied_bytes > scan.length * (launches * _BYTES_PER_LAUNCH):
        return None

    def step(*values: Any) -> Any:
        return jaxprs.evaluate(scan.body, values)

    out = Builder(scan.eqn)
    batched = jax.vmap(step, [None] * len(invariants) + [0] * len(sequences))
    for var, value in zip(scan.eqn.outvars, out.apply_many(batched, *scan.eqn.invars), strict=True):
        out.define(var, value)
    return out.eqns
