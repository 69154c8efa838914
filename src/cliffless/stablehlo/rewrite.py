"""Running the passes on a module's functions, and writing back those that changed.

Only bodies are replaced, so signatures, their attributes and the rest of the module stay.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax.extend.mlir import ir

from cliffless.compat.foreign import Lowerer
from cliffless.compat.jaxprs import Eqn, Jaxpr, standard_promotion
from cliffless.compat.lowered import partitions_of
from cliffless.compat.sources import origin_of
from cliffless.compat.tags import Lowering
from cliffless.counting.model.control import distinct_at_any_depth
from cliffless.decompositions.expansions import LINEAR_ALGEBRA
from cliffless.jaxpr.atoms import shape_of
from cliffless.jaxpr.findings import Declined, Finding
from cliffless.jaxpr.ops import ORDERING
from cliffless.passes.pipeline import Pipeline
from cliffless.stablehlo import advice
from cliffless.stablehlo.importer import Importer
from cliffless.stablehlo.operations import (
    body_of,
    dictionaries,
    drop_unused_functions,
    entry_among,
    functions_of,
    is_public,
    operations_in,
)
from cliffless.stablehlo.origins import Origins

_DONATIONS = {"tf.aliasing_output", "jax.buffer_donor"}
_ATTEMPTS = 3


@dataclass
class _Attempt:
    importer: Importer
    rewritten: dict[str, Jaxpr] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


def rewrite_module(
    module: Any, pipeline: Pipeline, platform: str, name: str, round_trip: bool
) -> tuple[bool, list[Finding]]:
    """Whether the module was changed, and the findings. `name` is for their source lines."""
    origins, kept = Origins(name), set[Any]()
    with module.context, ir.Location.unknown(), standard_promotion():
        attempt = first = _attempt(module, pipeline, platform, origins, kept, round_trip)
        for number in range(1, _ATTEMPTS + 1):
            if not (unused := set(_still_as_imported(attempt, round_trip))):
                break
            kept |= (
                unused
                if number < _ATTEMPTS
                else {each.op for each in first.importer.tentative.values()}
            )
            attempt = _attempt(module, pipeline, platform, origins, kept, round_trip)
        if attempt.rewritten:
            with jax.enable_x64(attempt.importer.types.has_64_bits):
                _write(module, attempt.rewritten, platform, origins)
    # A pass cannot give its reasons for an operation that it is no longer shown.
    declined = [finding for finding in first.findings if not finding.applied]
    return bool(attempt.rewritten), list(dict.fromkeys([*attempt.findings, *declined]))


def _attempt(
    module: Any,
    pipeline: Pipeline,
    platform: str,
    origins: Origins,
    kept: Collection[Any],
    round_trip: bool,
) -> _Attempt:
    functions = functions_of(module)
    entry = entry_among(functions)
    attempt = _Attempt(importer := Importer(functions, origins, kept))
    observed = replace(
        pipeline,
        disabled=pipeline.disabled | {"kernel"},
        observer=lambda found, _: attempt.findings.extend(found),
    )

    def source(op: Any) -> str:
        return "{}:{}".format(*origins.file_and_line(op.location))

    roots, seen = importer.opaque_callees, set()
    roots += [
        name for name, function in functions.items() if is_public(function) or function is entry
    ]
    for name in roots:  # it grows meanwhile
        if name in seen or not len(functions[name].regions[0].blocks):
            continue
        seen.add(name)
        try:
            with jax.enable_x64(True):
                jaxpr = importer.function(name)
        except Declined as reason:
            subject = f"@{name} stays as it is: "
            attempt.findings.append(reason.finding("import", source(functions[name]), subject))
            continue
        with jax.enable_x64(importer.types.has_64_bits):
            result = observed.rewrite(jaxpr, _lowering(module, functions[name], platform))
        if round_trip or result is not jaxpr:
            attempt.rewritten[name] = result
        if functions[name] is entry and "select" not in pipeline.disabled:
            attempt.findings += advice.whole_sorts(result)
    for op, kind, obstacle in importer.obstacles:
        if kind not in pipeline.disabled and advice.is_worth_telling(op, kind, platform):
            attempt.findings.append(obstacle.finding(kind, source(op)))
    return attempt


def _lowering(module: Any, function: Any, platform: str) -> Lowering:
    """Shardings are not read, so in a partitioned module any axis is taken to be split."""
    if partitions_of(module) > 1 or not is_public(function):
        return Lowering((platform,), for_export=True, partitioned=partitions_of(module) > 1)
    donated = tuple(not _DONATIONS.isdisjoint(each) for each in dictionaries(function, "arg_attrs"))
    shardings = (None,) * len(body_of(function).arguments)
    return Lowering((platform,), True, False, shardings=shardings, donated=donated)


def _still_as_imported(attempt: _Attempt, round_trip: bool) -> Iterator[Any]:
    """The tentative operations that no pass has rewritten, and their like in rolled steps.

    A round trip lowers them from the jaxpr, apart from those that would become calls to a library.
    """
    tentative, present, survivors = attempt.importer.tentative, set(), set()

    def signature(eqn: Eqn) -> Any:
        name = eqn.primitive.name
        counts = name in LINEAR_ALGEBRA or (
            not round_trip and (name in ORDERING or "scatter" in name)
        )
        return counts and (name, *(shape_of(atom) for atom in (*eqn.invars, *eqn.outvars)))

    for jaxpr in attempt.rewritten.values() if tentative else ():
        for eqn in distinct_at_any_depth(jaxpr):
            if (origin := origin_of(eqn)) in tentative:
                present.add(origin)
                if signature(eqn) and signature(eqn) in map(signature, tentative[origin].eqns):
                    survivors.add(origin)
    keys = {tentative[origin].key for origin in survivors}
    for origin, each in tentative.items():
        if origin in survivors or (origin not in present and each.key in keys):
            yield each.op


def _write(module: Any, rewritten: dict[str, Jaxpr], platform: str, origins: Origins) -> None:
    functions, lower = functions_of(module), Lowerer(module, platform, partitions_of(module))
    old = {name: operations_in(body_of(functions[name])) for name in rewritten}
    for name, jaxpr in rewritten.items():
        block, last = body_of(functions[name]), old[name][-1]
        with ir.InsertionPoint(last):
            for position, value in enumerate(lower(jaxpr, list(block.arguments))):
                last.operands[position] = value
    # Only now, because opaque equations are copied from the old operations.
    for ops in old.values():
        for op in reversed(ops[:-1]):
            op.erase()
    drop_unused_functions(module)
    for name, function in functions_of(module).items():
        if name in rewritten or name not in functions:
            origins.restore(function)
    module.operation.verify()
