"""Measuring one program."""

from dataclasses import dataclass
from functools import partial

import jax

import cliffless
from benchmarks.program import Program
from cliffless.api import measure
from cliffless.api.explain import observed


@dataclass(frozen=True)
class Timing:
    """Seconds, and bytes. `rewrite` includes generating kernels; `lower` is JAX's own share."""

    trace: float
    rewrite: float
    lower: float
    compile: float
    first_call: float
    run: float
    temporary_bytes: int


@dataclass(frozen=True)
class Comparison:
    """`fired` lists the passes applied. `difference` is the largest among all three results."""

    ours: Timing
    stock: Timing | None
    peer_run: float
    fired: tuple[str, ...]
    difference: float


def compare(program: Program, seconds: float) -> Comparison:
    host_args = program.make_args()
    args = jax.block_until_ready(jax.device_put(host_args))
    jitted, reports = observed(cliffless.jit(program.fn, strict=True))
    contenders = [jitted, jax.jit(program.fn)] if program.with_stock else [jitted]
    rounds = [
        [measure.first_call(each, args) for each in contenders] for _ in range(program.repeats)
    ]
    calls = [_median(list(column)) for column in zip(*rounds, strict=True)]
    report = reports[[first for first, *_ in rounds].index(calls[0])]

    references = [program.peer(*host_args), *(call.result for call in calls[1:])]
    runs = measure.run_times([partial(call.compiled, *args) for call in calls], seconds)
    # Apart from the others, because BLAS threads keep spinning after a call.
    (peer_run,) = measure.run_times([partial(program.peer, *host_args)], seconds / 2)
    return Comparison(
        ours=_timing(calls[0], report.seconds, runs[0]),
        stock=_timing(calls[1], 0, runs[1]) if program.with_stock else None,
        peer_run=peer_run,
        fired=tuple(dict.fromkeys(finding.kind for finding in report.findings if finding.applied)),
        difference=max(measure.largest_difference(calls[0].result, other) for other in references),
    )


def _median(calls: list[measure.FirstCall]) -> measure.FirstCall:
    return sorted(calls, key=lambda call: call.total)[len(calls) // 2]


def _timing(call: measure.FirstCall, rewrite: float, run: float) -> Timing:
    lower = call.lower - rewrite
    return Timing(call.trace, rewrite, lower, call.compile, call.total, run, call.temporary_bytes)
