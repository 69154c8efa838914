"""`cliffless.verify`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cliffless.api import engine
from cliffless.api.differences import Difference
from cliffless.api.measure import check_request
from cliffless.api.report import Report
from cliffless.report import page, terminal

_SAME_ORDER = 30  # a chain meets rounding at every step, and the arguments' only once


@dataclass(frozen=True)
class Measurement:
    """Seconds for the first call and for a later one, and the compiler's peak bytes per device."""

    first_call: float
    run_time: float
    peak_memory: int


@dataclass(frozen=True)
class Verification:
    """One function under stock JAX and under cliffless. It is true if the results match.

    Attributes:
        differences: One for each array that the function returns or changes in place.
        at_fault: On a mismatch, the first pass after which the results differ. None if they match,
            or if stock JAX does not repeat its own results.
        report: The findings, and the stages and cost of cliffless's first call.
        sensitivity: On a mismatch, how stock's own results move when each float among the arguments
            moves by one unit in the last place.
    """

    differences: tuple[Difference, ...]
    stock: Measurement
    cliffless: Measurement
    at_fault: str | None
    report: Report
    sensitivity: tuple[Difference, ...] = ()

    @property
    def ok(self) -> bool:
        return not any(each.mismatches for each in self.differences)

    @property
    def largest_difference(self) -> float:
        return max((each.largest for each in self.differences), default=0.0)

    @property
    def amplifies_rounding(self) -> bool:
        """Whether stock moves each array that differs about as far, for one ulp of input."""
        moved = {each.path: each.largest for each in self.sensitivity}
        differing = [each for each in self.differences if each.mismatches]
        return bool(differing) and all(
            each.largest <= _SAME_ORDER * moved.get(each.path, 0) for each in differing
        )

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join([*self._comparison(), "", str(self.report)])

    def _repr_html_(self) -> str:
        return page.fragment(self.report.to_dict(), preamble="\n".join(self._comparison()))

    def _comparison(self) -> list[str]:
        if self.ok:
            verdict = "The results match."
        elif self.at_fault is None:
            verdict = "The results differ, but so do two runs of stock JAX: no pass is at fault."
        elif self.amplifies_rounding:
            verdict = (
                f"The results differ after the pass {self.at_fault!r}, but the function amplifies "
                "rounding: stock JAX's own move about as far if the arguments move by one ulp."
            )
        else:
            verdict = (
                f"The results differ after the pass {self.at_fault!r}. "
                f"`disable={self.at_fault!r}` turns it off."
            )
        worst = sorted(self.differences, key=lambda each: (-each.mismatches, -each.largest))
        moved = {
            each.path: f"; one ulp of input moves stock by {each.largest:.2g}"
            for each in self.sensitivity
        }
        lines = [str(each) + moved.get(each.path, "") * bool(each.mismatches) for each in worst]
        return terminal.comparison_lines(verdict, lines, self.stock, self.cliffless)


def verify(
    fn: Callable[..., Any],
    *,
    rtol: float | None = None,
    atol: float | None = None,
    seconds: float = 0.5,
) -> Callable[..., Verification]:
    """Run `fn` under stock JAX and under cliffless, and compare values, time and memory.

    ```python
    outcome = cliffless.verify(train_step)(params, batch)
    assert outcome.ok, outcome
    ```

    Args:
        fn: Plain, or jitted by JAX, cliffless or a library. It gets copies of the arguments, so it
            may donate or change them. It is called many times, and so are its callbacks.
        rtol: For floats. The default is 1e-4 for float32, 1e-10 for float64, and four units in the
            last place for narrower types. Integers and keys must be equal.
        atol: The default is `rtol` times the median size of the array's non-zero entries.
        seconds: How long to time later calls for.
    """
    check_request("verify", fn, rtol=rtol, atol=atol, seconds=seconds)

    def compare(*args: Any, **kwargs: Any) -> Verification:
        engine.require_internals()
        pipeline = engine.make_pipeline()
        trial = engine.trials.Trial("verify", fn, args, kwargs, pipeline, (rtol, atol))
        ours, stock = trial.with_passes(counts=True), trial.as_stock()
        found = tuple(trial.differences(stock, ours))
        measured = [
            Measurement(run.first_call, run_time, run.peak_bytes)
            for run, run_time in zip(
                (stock, ours), trial.run_times((stock, ours), seconds), strict=True
            )
        ]
        at_fault = trial.first_faulty_pass(stock, found)
        moved = tuple(trial.sensitivity(stock)) if at_fault else ()
        return Verification(found, measured[0], measured[1], at_fault, ours.report, moved)

    return compare
