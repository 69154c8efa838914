"""Rolling a set of loops, and checking that the result keeps the never-worse promise."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cliffless.compat.jaxprs import Eqn, Jaxpr, Var, constants_of
from cliffless.ir.atoms import bytes_of
from cliffless.ir.context import Context
from cliffless.ir.dataflow import producers, variables
from cliffless.ir.findings import Declined
from cliffless.ir.scans import Scan
from cliffless.ir.sharding import Splits
from cliffless.ir.windows import WindowFinder
from cliffless.kernels.lanes import Result, Surroundings
from cliffless.passes import forms
from cliffless.passes.kernel.plan import plan_kernel
from cliffless.passes.reroll.gathers import Regatherer
from cliffless.passes.reroll.reads import Outside
from cliffless.passes.reroll.wiring import Loop, Wiring
from cliffless.passes.reroll.writer import Rolled, write_loop


@dataclass
class Attempt:
    """`eqns` is the new jaxpr's, and is only usable if nothing was declined."""

    eqns: list[Eqn] = field(default_factory=list)
    tiles: dict[Loop, int] = field(default_factory=dict)
    declined: dict[Loop, str] = field(default_factory=dict)


def choose_tile(scan: Scan, context: Context, copied_bytes: int = 0) -> int:
    """The `unroll` for a loop that was unrolled. Raises `Declined` if it is best left so."""
    try:
        results = [Result(position, var) for position, var in enumerate(scan.eqn.outvars)]
        plan_kernel(scan, Surroundings(results), context)
    except Declined:
        return forms.tile_size(scan, context, copied_bytes)
    return 1


def roll(jaxpr: Jaxpr, wiring: Wiring, loops: Sequence[Loop], context: Context) -> Attempt:
    attempt = Attempt()
    definitions = producers(jaxpr.eqns)
    splits = None if context.split_axes is None else Splits(jaxpr, context.split_axes)
    outside = Outside(constants_of(jaxpr), WindowFinder(definitions), splits)
    rolled: dict[Loop, Rolled] = {}
    position = 0
    for loop in loops:
        try:
            new = write_loop(wiring, loop, outside)
            attempt.tiles[loop] = choose_tile(new.scan, context, new.copied_bytes)
        except Declined as reason:
            attempt.declined[loop] = str(reason)
            continue
        rolled[loop] = new
        scan = new.scan.with_unroll(attempt.tiles[loop])
        attempt.eqns += [*jaxpr.eqns[position : loop.start], *new.before, scan, *new.after]
        position = loop.stop
        # Later loops now see this one's values as rows of its outputs.
        definitions.update(producers([scan, *new.after]))
    if attempt.declined:
        return attempt

    stacked = {var for new in rolled.values() for var in _stacked_outputs(new)}
    finals = {row: final for new in rolled.values() for row, final in new.finals.items()}
    regatherer = Regatherer([*attempt.eqns, *jaxpr.eqns[position:]], jaxpr.outvars, stacked, finals)
    attempt.eqns = regatherer.rewrite()
    attempt.declined = _too_costly(jaxpr, rolled, regatherer)
    return attempt


def _stacked_outputs(rolled: Rolled) -> list[Var]:
    return variables(unstack.invars[0] for unstack in rolled.after)


def _too_costly(
    jaxpr: Jaxpr, rolled: dict[Loop, Rolled], regatherer: Regatherer
) -> dict[Loop, str]:
    """The loops that must stay unrolled for the rest to fit in the memory allowed."""
    allowed = forms.allowed_growth(
        sum(map(bytes_of, (*jaxpr.constvars, *jaxpr.invars, *jaxpr.outvars)))
    )
    extra = {loop: _extra_bytes(loop, new, regatherer) for loop, new in rolled.items()}
    declined = {}
    for loop in sorted(extra, key=extra.__getitem__):
        allowed -= extra[loop]
        if allowed < 0:
            what = "inputs" if 2 * rolled[loop].copied_bytes > extra[loop] else "values"
            declined[loop] = (
                f"rolling would stack the steps' separate {what}, "
                f"which takes {extra[loop] / 1e6:.1f} MB more memory"
            )
    return declined


def _extra_bytes(loop: Loop, rolled: Rolled, regatherer: Regatherer) -> int:
    """Memory that the unrolled loop can do without: all but the rows that it gathers too."""
    extra = rolled.copied_bytes + rolled.captured_bytes
    for stacked in _stacked_outputs(rolled):
        not_gathered = max(0, loop.steps - regatherer.gathered[stacked])
        extra += not_gathered * bytes_of(stacked) // loop.steps
    return extra
