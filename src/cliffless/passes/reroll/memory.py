"""Whether rolled loops need more memory than the unrolled ones did.

The unrolled program is taken to hold only the rows that it gathers, twice: apart, then together.
Anything else that a scan stacks is extra, because XLA may free or fuse the unrolled values.
"""

from collections.abc import Mapping

from cliffless.compat.jaxprs import Jaxpr, Var
from cliffless.ir.atoms import bytes_of
from cliffless.ir.dataflow import variables
from cliffless.passes.forms import allowed_growth
from cliffless.passes.reroll.wiring import Loop
from cliffless.passes.reroll.writer import Rolled


def spare_bytes(jaxpr: Jaxpr) -> int:
    return allowed_growth(sum(map(bytes_of, (*jaxpr.constvars, *jaxpr.invars, *jaxpr.outvars))))


def over_budget(
    rolled: Mapping[Loop, Rolled],
    gathered: Mapping[Var, int],
    loose: Mapping[Var, int],
    allowed: int,
) -> dict[Loop, str]:
    """The loops that must stay unrolled for the rest to fit, each with the reason.

    `gathered` and `loose` count the rows of each stacked output that are so used.
    """
    extra = _extra_bytes(rolled, gathered, loose)
    declined = {}
    for loop in sorted(extra, key=extra.__getitem__):
        allowed -= extra[loop]
        if allowed < 0 and extra[loop]:
            what = "inputs" if 2 * rolled[loop].copied_bytes > extra[loop] else "values"
            declined[loop] = (
                f"rolling would stack the steps' separate {what}, "
                f"which takes {extra[loop] / 1e6:.1f} MB more memory"
            )
    return declined


def _extra_bytes(
    rolled: Mapping[Loop, Rolled], gathered: Mapping[Var, int], loose: Mapping[Var, int]
) -> dict[Loop, int]:
    last_reader = {v: loop for loop, new in rolled.items() for v in variables(new.scan.eqn.invars)}
    kept = {
        var: min(gathered[var], loop.steps) * bytes_of(var) // loop.steps
        for loop, new in rolled.items()
        for var in new.stacked
    }
    # A sequence that one loop hands to the next can use this room until its last reader is done.
    room = 2 * sum(kept.values())
    extra = {}
    for loop, new in rolled.items():
        extra[loop] = new.copied_bytes + new.captured_bytes
        shortfall = max(0, -room)
        for var in new.stacked:
            if var in last_reader and not loose[var]:
                room -= bytes_of(var)
            else:
                room -= kept[var]
                extra[loop] += bytes_of(var) - kept[var]
        extra[loop] += max(0, -room) - shortfall
        for var in set(variables(new.scan.eqn.invars)) & kept.keys():
            if last_reader[var] == loop and not loose[var]:
                room += bytes_of(var) - kept[var]
    return extra
