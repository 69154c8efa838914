"""Getting from what a user hands over to the programs that are counted."""

import functools
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax

from cliffless.api import absent, parsing, reading
from cliffless.compat import hook, libraries, scopes, tags
from cliffless.compat.collector import collection_paused
from cliffless.compat.jaxprs import Jaxpr
from cliffless.compat.lowered import local_devices, lowered_platform, peak_bytes, serialised_hlo
from cliffless.counting.hlo.module import read_module
from cliffless.counting.kernels import has_pallas_call, with_pallas_marks
from cliffless.counting.model.reader import read_tree
from cliffless.counting.result import Cost
from cliffless.counting.summary import Program, summarise
from cliffless.counting.tally import TripCounts
from cliffless.stablehlo import countable

_AS_WRITTEN = "The module is counted as it is written, so nothing is fused or removed"
_LONGEST_REASON = 200
_UNTRANSLATED = re.compile(r"'([\w.]+)' op can't be translated")
_UNKNOWN_MAIN = 'HloModule m\nENTRY e { ROOT r = () custom-call(), custom_call_target="main" }'


def count_call(fn: Any, args: Any, kwargs: Any, target: str | None, trips: TripCounts) -> Cost:
    return libraries.inspected(fn, args, kwargs, functools.partial(_count_jitted, target, trips))


def _count_jitted(
    target: str | None, trips: TripCounts, jitted: Any, args: Any, kwargs: Any
) -> Cost:
    with absent.tracing(target):
        traced = lowering = jitted.trace(*args, **kwargs)
        if has_pallas_call(traced.jaxpr):
            hook.attach()
            own = scopes.current().rewriter_for(traced.jaxpr, tags.rewriter_of(jitted))
            marking = _Marking(own, trips)
            lowering = tags.retagged(jitted, marking).trace(*args, **kwargs)
        lowered = absent.lower_for(target, lowering)
    with collection_paused():
        written = read_tree(traced.jaxpr.eqns, lowered_platform(lowered), traced.jaxpr)
        return summarise(_compiled(lowered, target), written, trips, target)


@collection_paused()
def count_executable(executable: Any, jaxpr: Jaxpr) -> tuple[Program, Cost]:
    """Of a program that JAX has just compiled from this jaxpr."""
    platform = next((device.platform for device in local_devices(executable)), None)
    written = read_tree(jaxpr.eqns, "cuda" if platform == "gpu" else platform, jaxpr)
    program = of_executable(executable)
    return program, summarise(program, written, TripCounts(None), None)


@collection_paused()
def count_program(program: Any, target: str | None, trips: TripCounts, name: str) -> Cost:
    if isinstance(program, jax.stages.Lowered):
        written = _as_written(program.compiler_ir()).tree(textbook=True)
        return summarise(_compiled(program, target), written, trips, target)
    if isinstance(program, jax.stages.Compiled | absent.Compilation):
        _refuse_target(target)
        return summarise(of_executable(program), None, trips, getattr(program, "target", None))
    name, parsed = str(program) if isinstance(program, os.PathLike) else name, _read(program)
    if isinstance(parsed, parsing.Hlo):
        _refuse_target(target)
        return summarise(_of_hlo(parsed, name), None, trips, None)
    counted = whole = _of_any_stablehlo(parsed, name)
    if target is not None:
        counted = of_executable(absent.compile_for(target, parsed), name)
    return summarise(counted, whole.tree(textbook=True), trips, target)


@dataclass(frozen=True, eq=False)
class _Marking:
    """A rewriter that gives Pallas calls their marks before the function's own rewriter runs."""

    own: tags.Rewriter | None
    trips: TripCounts

    @property
    def disabled(self) -> frozenset[str]:
        return self.own.disabled if self.own else frozenset()

    @property
    def rewrites_calls(self) -> bool:
        return self.own is not None

    def rewrite(self, jaxpr: Jaxpr, lowering: tags.Lowering) -> Jaxpr:
        jaxpr = with_pallas_marks(jaxpr, self.trips)
        return self.own.rewrite(jaxpr, lowering) if self.own else jaxpr

    def before_differentiation(self, jaxpr: Jaxpr, platform: str) -> Jaxpr:
        return jaxpr  # it is only ever the outermost jit

    def failed(self, stage: str, error: Exception) -> None:
        raise error


def of_lowering(lowered: Any) -> Program:
    """A lowering's program, compiled unless that might wait for the job's other processes."""
    if jax.process_count() > 1:
        return _as_written(lowered.compiler_ir())
    return _compiled(lowered, None)


def _compiled(lowered: Any, target: str | None) -> Program:
    """A model that is too large for the device, or has a call that it lacks, still has a count."""
    try:
        if target is None:
            return of_executable(lowered.compile())
        return of_executable(absent.compile_for(target, lowered.compiler_ir()))
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:_LONGEST_REASON]
    note = f"{_AS_WRITTEN}, because it did not compile: {reason}"
    return replace(_as_written(lowered.compiler_ir()), notes=(note,))


def of_executable(compiled: Any, name: str = "-") -> Program:
    if isinstance(compiled, absent.Compilation):
        return replace(_of_hlo(parsing.parse(compiled.hlo), name), peak_memory=compiled.peak_bytes)
    serialised, memory = serialised_hlo(compiled), compiled.memory_analysis()
    hlo = parsing.Hlo(serialised, 1, True) if serialised else parsing.parse(compiled.as_text())
    return replace(_of_hlo(hlo, name), peak_memory=None if memory is None else peak_bytes(memory))


def _of_hlo(hlo: parsing.Hlo, name: str) -> Program:
    module = read_module(
        hlo.serialised, is_scheduled=hlo.is_scheduled, is_abridged=hlo.is_abridged, file=name
    )
    return Program(module, hlo.devices, is_partitioned=not module.has_split_values)


def _as_written(stablehlo: Any, name: str = "-") -> Program:
    hlo = parsing.as_hlo(stablehlo)
    module = read_module(hlo.serialised, file=name)
    return Program(module, hlo.devices, False, notes=(f"{_AS_WRITTEN}.",))


def _of_any_stablehlo(module: Any, name: str) -> Program:
    """What XLA cannot convert is unknown: an operation if it names one, or else everything."""
    notes = countable.make_countable(module)
    while True:
        try:
            program = _as_written(module, name)
        except parsing.ModuleError as error:
            refused = _UNTRANSLATED.search(str(error))
            if refused is None or not countable.without_operation(module, refused[1]):
                return replace(_of_hlo(parsing.parse(_UNKNOWN_MAIN), name), notes=(f"{error}.",))
        else:
            return replace(program, notes=(*program.notes, *notes))


def _read(program: Any) -> parsing.Hlo | Any:
    if isinstance(program, jax.export.Exported):  # JAX reads it unguarded too
        return parsing.parse(bytes(program.mlir_module_serialized))
    is_path = isinstance(program, os.PathLike)
    if (source := Path(program).read_bytes() if is_path else reading.source_of(program)) is None:
        hint = " For a function, use `cliffless.cost`." * callable(program)
        raise TypeError(
            "cost_of takes a Compiled, Lowered or Exported object, or a module as text, bytes or a "
            f"Path, not {type(program).__name__}.{hint}"
        )
    return reading.read(source)


def _refuse_target(target: str | None) -> None:
    if target is not None:
        raise ValueError(f"Only StableHLO can be compiled for {target}, and this is HLO.")
