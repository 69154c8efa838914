"""A stage's results in under a page."""

import statistics
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from benchmarks.gpu_check.results import FINE, NOT_RUN, Record, Results

_MOST_ROWS, _MOST_PROBLEMS, _WIDTH = 12, 10, 100
_LEAST_SPEED, _SLACK_SECONDS = 0.95, 10e-6


def summary(results: Results) -> str:
    records, shared = results.records, results.shared
    counts = Counter(record["status"] for record in records)
    tally = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    lines = [f"{shared['stage']} on {shared['device']}, JAX {shared['jax']}: {tally}"]
    if shared["rehearsal"]:
        lines.append("A rehearsal: the times say nothing about a GPU.")
    if not shared["has_toolkit"]:
        lines.append("ptxas or libdevice was not found, so the kernels were not assembled first.")
    timed = [record for record in records if "seconds" in record.get("stock", {})]
    lines += [*_speeds(timed), *_model(timed), *_problems(records)]
    if checks := [r["self_check_seconds"] for r in records if "self_check_seconds" in r]:
        lines.append(f"The self-check took {statistics.median(checks):.1f} s.")
    return "\n".join([*lines, f"Every figure is in {results.file}."])


def _speedup(record: Record) -> float:
    return record["stock"]["seconds"] / record["cliffless"]["seconds"]


def _speeds(timed: Sequence[Record]) -> Iterator[str]:
    from cliffless.counting.units import duration

    if not timed:
        return
    mean = statistics.geometric_mean(map(_speedup, timed))
    yield f"{mean:.2f}× stock's speed, as a geometric mean. Slowest first, as cliffless / stock:"
    for record in sorted(timed, key=_speedup)[:_MOST_ROWS]:
        ours, stock = both = record["cliffless"], record["stock"]
        run = " / ".join(duration(each["seconds"]) for each in both)
        first = " / ".join(duration(each["first_call"]["total"]) for each in both)
        launches = " / ".join(f"{each['launches']['total']:.0f}" for each in both)
        limit = max(stock["seconds"] / _LEAST_SPEED, stock["seconds"] + _SLACK_SECONDS)
        yield (
            f"  {record['case']:26}{_speedup(record):7.2f}×  run {run}, first call {first}, "
            f"launches {launches}" + "  SLOWER" * (ours["seconds"] > limit)
        )
        peers = record.get("peers", {}).items()
        beside = [
            f"{name} {duration(peer['seconds'])}" for name, peer in peers if "seconds" in peer
        ]
        if (target := record.get("h100_target")) and "H100" in record["device"]:
            verdict = "met" if ours["seconds"] <= target else "MISSED"
            beside.append(f"the target of {duration(target)} is {verdict}")
        if beside:
            yield f"    {', '.join(beside)}"


def _model(timed: Sequence[Record]) -> Iterator[str]:
    loops = [loop["layouts"] for record in timed for loop in record["loops"]]
    measured = [[layout for layout in each if "seconds" in layout] for each in loops]
    losses = [
        layout["seconds"] / min(other["seconds"] for other in each)
        for each in measured
        for layout in each
        if layout["chosen"]
    ]
    if loops:
        good = sum(loss <= 1.1 for loss in losses)
        yield (
            f"{sum(map(len, measured))} of {sum(map(len, loops))} layouts were timed. "
            f"{good} of {len(losses)} chosen ones are within 10% of their loop's fastest."
        )


def _problems(records: Sequence[Record]) -> Iterator[str]:
    problems = [record for record in records if record["status"] not in (*FINE, NOT_RUN)]
    for record in problems[:_MOST_PROBLEMS]:
        step = f" in {record['step']}" if "step" in record else ""
        yield f"{record['status'].upper()} {record['case']}{step}"
        yield f"    {' '.join(record['error'].split())[:_WIDTH]}"
    if len(problems) > _MOST_PROBLEMS:
        yield f"... and {len(problems) - _MOST_PROBLEMS} more."
    if missed := [record["case"] for record in records if record["status"] == NOT_RUN]:
        yield from textwrap.wrap(f"Out of time for: {' '.join(missed)}", _WIDTH, max_lines=4)
