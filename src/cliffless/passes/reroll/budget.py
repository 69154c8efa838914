"""Whether the code around rolled loops still keeps the never-worse promise.

The unrolled program is taken to hold only the rows that it gathers, twice: apart, then together.
Anything else that a scan stacks is extra, because XLA may free or fuse the unrolled values.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from cliffless.compat.jaxprs import Jaxpr, Var
from cliffless.jaxpr.atoms import bytes_of
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import variables
from cliffless.jaxpr.findings import Declined
from cliffless.passes.reroll.gathers import MOST_SLICED_ROWS
from cliffless.passes.reroll.wiring import Loop
from cliffless.passes.reroll.writer import Rolled
from cliffless.perf.choice import allowed_growth


@dataclass(frozen=True)
class Uses:
    """How the stacked sequences of the rolled program are used.

    Attributes:
        gathered: Per stacked output, how many rows are put together again.
        loose: Per stacked output, how many rows are used one by one.
        returned: How many of those are results, and so stored in any case.
        never_stored: The sequences that a kernel reads or writes as separate rows.
        copied: The stacked outputs that one call takes apart.
    """

    gathered: Mapping[Var, int]
    loose: Mapping[Var, int]
    returned: Mapping[Var, int]
    never_stored: Collection[Var] = ()
    copied: Collection[Var] = ()


def spare_bytes(jaxpr: Jaxpr, context: Context) -> int:
    """What rolling may add to the program's memory."""
    own = sum(map(bytes_of, (*jaxpr.constvars, *jaxpr.invars, *jaxpr.outvars)))
    return allowed_growth(own) + context.extra_memory


def over_budget(
    rolled: Mapping[Loop, Rolled], uses: Uses, allowed: int, advice: Callable[[int], str]
) -> dict[Loop, Declined]:
    """The loops that must stay unrolled, with reasons. `advice` is told the bytes that all need."""
    declined = {
        loop: Declined(
            "separate_results",
            "their values are used one by one, and copying each out would be slower; "
            "gather them with `jnp.stack`",
        )
        for loop, new in rolled.items()
        for var in new.scan.stacked
        if uses.loose[var] > max(MOST_SLICED_ROWS, loop.steps // 2)
        and var not in uses.never_stored
        and var not in uses.copied
    }
    extra = _extra_bytes(rolled, uses)
    total, over = sum(extra.values()), []
    for loop in sorted(extra.keys() - declined.keys(), key=lambda loop: (extra[loop], loop.start)):
        allowed -= extra[loop]
        over += [loop] * bool(allowed < 0 and extra[loop])
    if any(rolled[loop].is_backward and rolled[loop].stacks for loop in over):
        over += [loop for loop, new in rolled.items() if new.stacks]  # the same layers, forwards
    if over:
        more = f"{total / 1e6:.1f} MB more memory; {advice(total)}"
        reason = Declined("memory", f"rolling would stack the steps' values, which takes {more}")
        declined |= dict.fromkeys(over, reason)
    return declined


def _extra_bytes(rolled: Mapping[Loop, Rolled], uses: Uses) -> dict[Loop, int]:
    last_reader = {v: loop for loop, new in rolled.items() for v in variables(new.scan.eqn.invars)}
    # Of each stacked output, the bytes that the unrolled program holds as well.
    kept = {
        var: min(uses.gathered[var], loop.steps) * bytes_of(var) // loop.steps
        for loop, new in rolled.items()
        for var in new.scan.stacked
    }

    # The unrolled program also keeps a gradient's residuals, from one pass to the other.
    residuals = {
        var
        for new in rolled.values()
        for var in new.scan.stacked
        if var in last_reader and rolled[last_reader[var]].is_backward and not new.is_backward
    }

    # But it keeps them in the memory of results that are not written yet, which a scan's cannot be.
    forward = (var for new in rolled.values() if not new.is_backward for var in new.scan.stacked)
    held = sum(bytes_of(var) for var in forward if var in residuals or uses.gathered[var])

    # A sequence that one loop hands to the next can use this room until its last reader is done.
    room = 2 * sum(kept.values())
    extra = {}
    for loop, new in rolled.items():
        copies = (var for var in new.stacks if var not in uses.never_stored)
        extra[loop] = new.added_bytes + sum(map(bytes_of, copies))
        if new.is_backward and new.stacks:
            borrowed = min(held, sum(map(bytes_of, new.scan.stacked)))
            extra[loop], held = extra[loop] + borrowed, held - borrowed
        shortfall = max(0, -room)
        for var in new.scan.stacked:
            if var in residuals:
                continue
            if var in last_reader:
                room -= bytes_of(var)
            else:
                room -= kept[var]
                if kept[var] or var not in uses.never_stored:
                    extra[loop] += bytes_of(var) - kept[var]
            if var in uses.never_stored:
                extra[loop] += (loop.steps - uses.returned[var]) * bytes_of(var) // loop.steps
        extra[loop] += max(0, -room) - shortfall
        for var in (kept.keys() & variables(new.scan.eqn.invars)) - residuals:
            if last_reader[var] == loop and not uses.loose[var]:
                room += bytes_of(var) - kept[var]
    return extra
