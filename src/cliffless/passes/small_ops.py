"""The `small_ops` pass: in a loop, tiny library calls become operations that XLA can fuse.

    scan(lambda x, _: (solve(a, b @ x), None), ...)   ->   multiplies, adds and selects

A call costs far more than its arithmetic. On the CPU, one is also enough to keep XLA from
compiling the whole loop as one function.

Preconditions:
1. The operation is in a loop that stays with XLA, on one device or inside `shard_map`.
2. It has a form in plain operations that rounds alike (`expansions`).
3. It is small enough for that form to be faster on the platform.
"""

import math
from collections import Counter
from collections.abc import Sequence

from cliffless.compat.jaxprs import Eqn, Jaxpr, with_eqns
from cliffless.decompositions.expansions import (
    LINEAR_ALGEBRA,
    RANDOM,
    check_expands,
    expansion,
    side_of,
)
from cliffless.jaxpr.atoms import shape_of, size_of
from cliffless.jaxpr.build import Builder, inline
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import fold_copies, live_eqns
from cliffless.jaxpr.findings import Declined, Finding
from cliffless.jaxpr.subjects import Subject

_LARGEST_SIDE, _MOST_ENTRIES = 4, 256
_MOST_TERMS, _MOST_MULTIPLIES = 8, 128
_MOST_RANDOM_WORDS = 256


def run(jaxpr: Jaxpr, context: Context) -> tuple[Jaxpr, list[Finding]]:
    if not context.in_loop:
        return jaxpr, []
    eqns: list[Eqn] = []
    findings: list[Finding] = []
    for eqn in jaxpr.eqns:
        if not _is_small(eqn, context):
            eqns.append(eqn)
            continue
        try:
            eqns += _expanded(eqn, context)
        except Declined as reason:
            eqns.append(eqn)
            findings.append(Subject.of(eqn).declined("small_ops", reason))
        else:
            findings.append(finding_for([eqn], Subject.of(eqn)))
    if not any(finding.applied for finding in findings):
        return jaxpr, findings
    return with_eqns(jaxpr, fold_copies(live_eqns(eqns, jaxpr.outvars), jaxpr.outvars)), findings


def finding_for(calls: Sequence[Eqn], subject: Subject) -> Finding:
    counts = Counter(call.primitive.name for call in calls)
    names = ", ".join(f"`{name}`" + f" ({n} times)" * (n > 1) for name, n in counts.items())
    return subject.applied("small_ops", f"{names} became plain operations", is_small=True)


def _is_small(eqn: Eqn, context: Context) -> bool:
    """An accelerator's compiler expands products and threefry itself, and a TPU's all the rest."""
    name, platform = eqn.primitive.name, context.platform
    if name in LINEAR_ALGEBRA:
        entries = max(map(size_of, eqn.outvars))
        return platform != "tpu" and side_of(eqn) <= _LARGEST_SIDE and entries <= _MOST_ENTRIES
    if platform != "cpu":
        return False
    # XLA inlines these too, so in a long body they gain too little to pay for compiling them.
    if context.in_long_loop and (name != "dot_general" or size_of(eqn.outvars[0]) == 1):
        return False
    if name == "dot_general":
        summed = eqn.params["dimension_numbers"][0][0]
        terms = math.prod(shape_of(eqn.invars[0])[axis] for axis in summed)
        return terms <= _MOST_TERMS and terms * size_of(eqn.outvars[0]) <= _MOST_MULTIPLIES
    is_hash = name in RANDOM and name not in ("random_seed", "iota_2x32_shape")
    return is_hash and size_of(eqn.outvars[0]) <= _MOST_RANDOM_WORDS


def _expanded(eqn: Eqn, context: Context) -> list[Eqn]:
    if context.partitioned:
        raise Declined("sharding", "the program is sharded, and XLA may split the call better")
    check_expands(eqn)
    opened: list[Eqn] = []
    results = inline(expansion(eqn), eqn.invars, opened, through_calls=True)
    builder = Builder(eqn)
    for inner in opened:
        inner.source_info = eqn.source_info
        builder.eqns += _expanded(inner, context) if _is_small(inner, context) else [inner]
    for var, result in zip(eqn.outvars, results, strict=True):
        builder.define(var, result)
    return builder.eqns
