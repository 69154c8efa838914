"""What is measured for one case. The most valuable comes first, since a later step may crash."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import cliffless
from benchmarks.gpu_check import choices
from benchmarks.gpu_check.cases import Case
from benchmarks.gpu_check.launch_counts import launch_counts
from benchmarks.gpu_check.progress import ALONE, WITHOUT_DEVICE, Progress
from benchmarks.gpu_check.results import Record
from benchmarks.sweep import TOLERANCE
from cliffless.api.differences import differences
from cliffless.api.explain import observed
from cliffless.api.measure import FirstCall, first_call, run_times
from cliffless.compat.gpus import Gpu

_SLOWEST_ESTIMATE = 1.0  # seconds; a layout beyond it is not worth the device's time


class Measurement:
    """`seconds` are spent on each contender. A wrong result is noted, and the rest goes on."""

    def __init__(self, case: Case, progress: Progress, gpu: Gpu, seconds: float) -> None:
        self._case, self._progress, self._gpu, self._seconds = case, progress, gpu, seconds
        self._record = progress.record
        with progress.step("making the arguments"):
            self._fn, args = case.make()
            self._args = jax.block_until_ready(jax.device_put(args))
        self._answers: list[Any] = []

    def run(self) -> None:
        ours, considered = self._beside_stock()
        self._each_layout(ours, considered)
        for name, peer in {**self._case.floors, **self._case.peers}.items():
            self._beside_peer(ours, name, peer)

    def _beside_stock(self) -> tuple[FirstCall, choices.Choices]:
        record = self._record
        with self._progress.step("stock's first call"):
            stock = first_call(jax.jit(self._fn), self._args)
            record["stock"] = _figures(stock)
            self._answers.append(self._case.compared(stock.result))
        with self._progress.step("our first call"), choices.watched() as considered:
            jitted, reports = self._freshly_jitted()
            ours = first_call(jitted, self._args)
            record["cliffless"] = _figures(ours)
            record["findings"] = [str(finding) for finding in reports[0].findings]
            record["loops"] = considered.as_records()
            self._check("cliffless", ours.result)
        if self._case.target is not None:
            record["h100_target"] = self._case.target
            if not any(finding.applied for finding in reports[0].findings):
                self._progress.faults.append("nothing was rewritten")
        times = self._timed("stock", [ours.compiled, stock.compiled])
        record["cliffless"]["seconds"], record["stock"]["seconds"] = times
        return ours, considered

    def _each_layout(self, ours: FirstCall, considered: choices.Choices) -> None:
        """A layout's `seconds` are the whole program's, with the other loops as `kernels` says."""
        programs: list[tuple[Record, Any]] = []
        for place in considered.places():
            entry = self._record["loops"][place.loop]["layouts"][place.rank]
            if entry["chosen"]:
                entry |= choices.usage_of(considered.at(place), self._gpu.capability)
                entry["kernels"], compiled = considered.chosen, ours.compiled
            elif entry["estimate"] > _SLOWEST_ESTIMATE:
                entry["not_timed"], compiled = "it is expected to be too slow", None
            else:
                compiled = self._with_layout(place, entry)
            programs += [(entry, compiled)] * (compiled is not None)
        if programs:
            times = self._timed("each layout", [compiled for _, compiled in programs])
            for (entry, _), seconds in zip(programs, times, strict=True):
                entry["seconds"] = seconds

    def _with_layout(self, place: choices.Place, entry: Record) -> Any:
        name = f"layout {place.rank} of loop {place.loop}"
        with self._progress.step(f"lowering {name}", WITHOUT_DEVICE), choices.watched(place) as now:
            jitted, reports = self._freshly_jitted()
            lowered = jitted.lower(*self._args)
            entry |= choices.usage_of(now.at(place), self._gpu.capability)
        if place not in now.chosen:
            reasons = [finding.reason for finding in reports[0].findings if not finding.applied]
            entry["not_timed"] = " | ".join(reasons) or "it spills, so the loop was taken apart"
            return None
        entry["kernels"] = now.chosen
        with self._progress.step(f"the first call of {name}"):
            compiled = lowered.compile()
            self._check(name, compiled(*self._args))
        return compiled

    def _beside_peer(self, ours: FirstCall, name: str, fn: Callable[..., Any]) -> None:
        with self._progress.step(f"the first call of {name}"):
            peer = first_call(jax.jit(fn), self._args)
            entry = self._record.setdefault("peers", {})[name] = _figures(peer)
            if name in self._case.peers:
                self._check(name, peer.result)
        times = self._timed(name, [ours.compiled, peer.compiled])
        entry["our_seconds"], entry["seconds"] = times

    def _freshly_jitted(self) -> tuple[Any, list[cliffless.Report]]:
        return observed(cliffless.jit(self._fn, strict=True))

    def _timed(self, name: str, programs: list[Any]) -> list[float]:
        with self._progress.step(f"timing {name}", ALONE):
            calls = [partial(compiled, *self._args) for compiled in programs]
            return run_times(calls, self._seconds * len(calls))

    def _check(self, name: str, result: Any) -> None:
        """Stock's own error from TensorFloat-32 can be the larger, so it also gets a second try."""
        result, found = self._case.compared(result), None
        for answer in self._stocks_answers():
            if (found := _first_difference(result, answer)) is None:
                return
        self._progress.faults.append(f"{name} differs from stock: {found}")

    def _stocks_answers(self) -> Iterator[Any]:
        """The second is compiled only when it is first asked for."""
        yield self._answers[0]
        if len(self._answers) == 1:
            with jax.default_matmul_precision("highest"):
                self._answers.append(self._case.compared(jax.jit(self._fn)(*self._args)))
        yield self._answers[1]


def _figures(call: FirstCall) -> Record:
    stages = {name: getattr(call, name) for name in ("trace", "lower", "compile", "run", "total")}
    return {
        "first_call": stages,
        "temporary_bytes": call.temporary_bytes,
        "launches": launch_counts(call.compiled),
    }


def _first_difference(result: Any, answer: Any) -> str | None:
    """Integers have to be equal, and floats near in relation to their array's largest."""
    for got, want in zip(jax.tree.leaves(result), jax.tree.leaves(answer), strict=True):
        largest = np.abs(np.asarray(want)).max(initial=0, where=np.asarray(jnp.isfinite(want)))
        (found,) = differences(want, got, rtol=0, atol=TOLERANCE * float(largest), root="a result")
        if found.mismatches:
            return str(found)
    return None
