"""The forms that a rolled loop can take in place of the unrolled one."""

import contextlib

from cliffless.jaxpr.atoms import bytes_of
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.findings import Cause, Declined
from cliffless.jaxpr.scans import Scan
from cliffless.passes import forms
from cliffless.passes.kernel.cpu import kernel_for
from cliffless.perf import xla
from cliffless.perf.choice import Candidate, Estimate, choose
from cliffless.perf.effort import effort_of
from cliffless.perf.machine import Usage, machine_for

_PENALTIES: tuple[tuple[Cause, str], ...] = (
    (
        "separate_inputs",
        f"stacking the steps' separate inputs would make it slower to run; {forms.PASS_STACKED}",
    ),
    (
        "large_step",
        f"it would be slower, as XLA may keep a rolled loop on one core; {forms.WRITE_A_SCAN}",
    ),
    (
        "slower",
        f"it would be slower, as each step would store its carries; {forms.WRITE_A_SCAN}",
    ),
)


def unroll_of(scan: Scan, context: Context, copied_bytes: int = 0) -> int:
    """The `unroll` for a scan that replaces an unrolled loop. Raises `Declined` if it is slower.

    `copied_bytes` of its inputs have to be stacked first, unless it becomes a kernel. On a CPU a
    trip costs little, and XLA's code for several steps at once is often much slower.
    """
    if context.platform != "cpu":
        return forms.unroll_on_accelerator(scan, context)
    machine = machine_for("cpu")
    step, effort = xla.step_of(scan.eqn, machine), effort_of(scan.body.eqns)
    unrolled = machine.seconds(step.launched * scan.length + xla.streaming(scan.eqn))
    # Unrolled, cheap elementwise steps fuse, and their carries never leave the registers.
    carried = sum(map(bytes_of, scan.split_outputs(scan.body.outvars)[0]))
    is_one_fusion = carried > xla.CACHE_BYTES and not (
        effort.launches or effort.maths or scan.stacked
    )
    extra = [
        machine.seconds(Usage({"streamed byte": 2 * copied_bytes})),
        max(0, machine.seconds(step.alone) - machine.seconds(step.launched))
        * scan.length
        * (not step.calls_a_library),
        machine.seconds(Usage({"streamed byte": 2 * scan.length * carried * is_one_fusion})),
    ]
    if_slower = Declined(*_PENALTIES[extra.index(max(extra))])

    def offer(form: str, seconds: float) -> int:
        candidate = Candidate(form, Estimate(seconds), lambda: 1, if_slower)
        return choose(Estimate(unrolled), [candidate], machine)

    with contextlib.suppress(Declined):
        return offer("scan", unrolled + sum(extra))
    # Planning a kernel takes time, so it is asked about only when the scan alone will not do.
    return offer("kernel", kernel_for(scan, context) or float("inf"))
