"""Calling a function afresh, with some or none of the passes, on copies of its arguments."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from cliffless.api import measure
from cliffless.api.differences import Difference, differences
from cliffless.api.recorder import EAGER, OnCompiled, Recorder, merged
from cliffless.api.report import Report
from cliffless.api.session import Session
from cliffless.compat import scopes
from cliffless.compat.libraries import as_jitted
from cliffless.passes import PASS_NAMES
from cliffless.passes.pipeline import Pipeline


@dataclass(frozen=True, eq=False)
class Run:
    """A first call. `changed` holds the arguments' leaves that it wrote to, by their paths."""

    session: Session
    result: Any
    changed: dict[str, Any]
    first_call: float
    peak_bytes: int
    report: Report


class Trial:
    """A function and its arguments. `command` is who asks, for an error."""

    def __init__(
        self,
        command: str,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        pipeline: Pipeline | None,
        tolerances: tuple[float | None, float | None] = (None, None),
    ) -> None:
        for leaf in jax.tree.leaves((args, kwargs)):
            if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
                raise TypeError(f"{command} runs the function, so it needs arrays, not {leaf!r}.")
        self._fn, self._arguments = as_jitted(fn), (args, kwargs)
        self._name = str(getattr(fn, "__name__", type(fn).__name__))
        self._pipeline, self._tolerances = pipeline, tolerances
        self._spare: tuple[list[Any], dict[str, Any]] | None = None
        with scopes.in_thread(scopes.STOCK):
            measure.start_jax()

    def with_passes(
        self,
        passes: tuple[str, ...] = PASS_NAMES,
        *,
        counts: bool = False,
        on_compiled: OnCompiled | None = None,
    ) -> Run:
        """A new session with these passes. It shares no entry of JAX's caches with any other."""
        args, kwargs = arguments = self._copied_arguments()
        given = jax.tree.leaves(arguments)
        with Recorder(counts=counts, on_compiled=on_compiled) as recorder:
            session = Session(self._pipeline, recorder, passes if self._pipeline else ())
            with scopes.in_thread(session):
                started = time.perf_counter()
                result = jax.block_until_ready(self._fn(*args, **kwargs))
                seconds = time.perf_counter() - started - recorder.own_seconds
        reports = sorted(recorder.reports, key=lambda report: report.name == EAGER)
        report = replace(merged(reports or [Report()]), name=self._name)
        running = max(0.0, seconds - sum(report.stages.values()))
        report = replace(report, stages={**report.stages, "running": running})
        return Run(
            session, result, _changed(arguments, given), seconds, recorder.peak_bytes, report
        )

    def as_stock(self) -> Run:
        return self.with_passes(())

    def differences(self, stock: Run, ours: Run) -> list[Difference]:
        found = differences(stock.result, ours.result, *self._tolerances, root="result")
        for path, value in stock.changed.items():
            found += differences(value, ours.changed.get(path), *self._tolerances, root=path)
        return found

    @property
    def host_bytes(self) -> int:
        """Of the arguments that JAX has to bring to a device at every call."""
        return sum(x.nbytes for x in jax.tree.leaves(self._arguments) if isinstance(x, np.ndarray))

    def prepare(self) -> None:
        """Makes the arguments for the next `call`, unless those of the last have survived it."""
        leaves = jax.tree.leaves(self._spare)
        if self._spare is None or any(isinstance(x, jax.Array) and _is_gone(x) for x in leaves):
            self._spare = self._copied_arguments()

    def call(self, run: Run) -> Any:
        """A later call of what that run compiled."""
        assert self._spare is not None
        with scopes.in_thread(run.session):
            return self._fn(*self._spare[0], **self._spare[1])

    def run_times(self, runs: Sequence[Run], seconds: float) -> list[float]:
        calls = [functools.partial(self.call, run) for run in runs]
        budget = None if self.spans_processes(runs[0]) else seconds
        return measure.run_times(calls, budget, before_each=self.prepare)

    def first_faulty_pass(self, stock: Run, found: Sequence[Difference]) -> str | None:
        """The first pass that changes the results. Each chooses as it did in the whole pipeline."""

        def has_mismatch(found: Sequence[Difference]) -> bool:
            here = np.array(any(each.mismatches for each in found))
            return bool((process_allgather(here) if self.spans_processes(stock) else here).any())

        def differs(count: int) -> bool:
            return has_mismatch(self.differences(stock, self.with_passes(PASS_NAMES[:count])))

        if not has_mismatch(found):
            return None
        count = next((n for n in range(1, len(PASS_NAMES)) if differs(n)), len(PASS_NAMES))
        # Last, because stock is the slowest to compile.
        return None if count == 1 and differs(0) else PASS_NAMES[count - 1]

    def sensitivity(self, stock: Run) -> list[Difference]:
        """How stock's own results move when each float among the arguments moves by one ulp."""
        if not any(map(_is_float, jax.tree.leaves(self._arguments))):
            return []
        args, kwargs = jax.tree.map(
            lambda x: _nudged(x) if _is_float(x) else x, self._copied_arguments()
        )
        with scopes.in_thread(stock.session):
            return differences(
                stock.result, self._fn(*args, **kwargs), *self._tolerances, root="result"
            )

    def spans_processes(self, run: Run) -> bool:
        """Then every process has to make the same calls, or one would wait for ever."""
        leaves = jax.tree.leaves((self._arguments, run.result))
        arrays = (x for x in leaves if isinstance(x, jax.Array) and not isinstance(x, jax.Ref))
        return not all(x.is_fully_addressable for x in arrays)

    def _copied_arguments(self) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = self._arguments
        copies = list(map(_copied, args)), {name: _copied(x) for name, x in kwargs.items()}
        return jax.block_until_ready(copies)


def _copied(argument: Any) -> Any:
    """One without arrays may be static, and has to stay the same object."""

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, jax.Ref):
            return jax.new_ref(leaf[...])
        return jax.lax.copy_p.bind(leaf) if isinstance(leaf, jax.Array) else leaf

    has_arrays = any(isinstance(x, jax.Array | jax.Ref) for x in jax.tree.leaves(argument))
    return jax.tree.map(copy, argument) if has_arrays else argument


def _is_float(leaf: Any) -> bool:
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.floating) and not isinstance(
        leaf, jax.Ref
    )
    return is_array and bool(jnp.issubdtype(leaf.dtype, jnp.floating))


def _nudged(leaf: Any) -> Any:
    """Every other entry goes up and the rest go down, since a common factor may cancel."""
    with scopes.in_thread(scopes.STOCK):
        values = jnp.asarray(leaf)
        limits = np.where(np.arange(leaf.size).reshape(leaf.shape) % 2, -np.inf, np.inf)
        moved = jnp.where(
            jnp.isfinite(values), jnp.nextafter(values, limits.astype(values.dtype)), values
        )
        return moved if isinstance(leaf, jax.Array) else np.asarray(moved)


def _is_gone(array: jax.Array) -> bool:
    return not isinstance(array, jax.Ref) and array.is_deleted()


def _changed(arguments: tuple[Any, Any], given: list[Any]) -> dict[str, Any]:
    """Refs, and the state that a library such as Flax NNX puts back into a module."""
    known = set(map(id, given))
    return {
        root + jax.tree_util.keystr(path): leaf[...] if isinstance(leaf, jax.Ref) else leaf
        for root, tree in zip(("args", "kwargs"), arguments, strict=True)
        for path, leaf in jax.tree.leaves_with_path(tree)
        if isinstance(leaf, jax.Ref) or id(leaf) not in known
    }
