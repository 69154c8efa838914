"""Choosing among a program's forms. The promise never to be worse is kept here."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from cliffless.jaxpr.findings import Declined
from cliffless.perf.machine import Machine

T = TypeVar("T")

TOO_LARGE = "the body is too large to compile quickly; write its repeated parts as inner loops"
MOST_TRIES = 4  # each can take a GPU's assembler seconds

_QUICK_COMPILE_SECONDS, _MOST_COMPILE_SECONDS = 0.75, 4.0
_LEAST_GAIN_IF_SLOW = 1.25  # to compile
_CALLS_TO_REPAY = 300
_SLOWDOWN, _UNNOTICED_SECONDS = 1.05, 10e-6


class Estimate(NamedTuple):
    run_seconds: float
    compile_seconds: float = 0
    peak_bytes: int = 0


@dataclass(frozen=True)
class Candidate(Generic[T]):
    """One form of a program. `if_slower` is the reason to give if it loses on run time."""

    form: str
    estimate: Estimate
    build: Callable[[], T]
    if_slower: Declined


class Unfit(Declined):
    """Building a candidate showed that it will not do. The next best may."""


def allowed_growth(size: int) -> int:
    """What a rewrite may add to a program that needs this many bytes."""
    return max(size // 10, 1_000_000)


def badness(estimate: Estimate) -> float:
    """A form that is slow to compile has to be much faster to run."""
    return estimate.run_seconds * max(1, estimate.compile_seconds / _QUICK_COMPILE_SECONDS) ** 2


def repays(saved_seconds: float, compile_seconds: float, copies: int) -> bool:
    """Whether this many forms, each of which saves and costs so much, are worth compiling."""
    is_quick = copies * compile_seconds <= 2 * _QUICK_COMPILE_SECONDS
    return is_quick or _CALLS_TO_REPAY * saved_seconds >= compile_seconds


def choose(
    written: Estimate, candidates: Sequence[Candidate[T]], machine: Machine, repeated: bool = False
) -> T:
    """Builds the best candidate that is no worse than the program as it is `written`.

    If there is none, raises `Declined` with what is wrong with the best. Code that is `repeated`
    by a loop around it gets no allowance of a few microseconds.
    """
    allowed = written.run_seconds / machine.margin
    if machine.margin == 1:
        allowed = max(_SLOWDOWN * allowed, allowed + _UNNOTICED_SECONDS * (not repeated))

    def objection(candidate: Candidate[T]) -> Declined | None:
        run_seconds, compile_seconds, peak_bytes = candidate.estimate
        if compile_seconds > max(_MOST_COMPILE_SECONDS, written.compile_seconds):
            return Declined("code_size", TOO_LARGE)
        if run_seconds > allowed:
            return candidate.if_slower
        is_slow_to_compile = compile_seconds > max(_QUICK_COMPILE_SECONDS, written.compile_seconds)
        if is_slow_to_compile and _LEAST_GAIN_IF_SLOW * run_seconds > written.run_seconds:
            return Declined("code_size", f"a {candidate.form} would not repay its compile time")
        if peak_bytes > written.peak_bytes + allowed_growth(written.peak_bytes):
            return Declined("memory", f"the {candidate.form} would need more memory than XLA")
        return None

    objections = [(c, objection(c)) for c in sorted(candidates, key=lambda c: badness(c.estimate))]
    admitted = [candidate for candidate, reason in objections if reason is None][:MOST_TRIES]
    if not admitted:
        raise next(reason for _, reason in objections if reason)
    for candidate in admitted[:-1]:
        with contextlib.suppress(Unfit):
            return candidate.build()
    return admitted[-1].build()
