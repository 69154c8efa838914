"""Rolling a set of loops, and checking that the result keeps the never-worse promise."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cliffless.compat.jaxprs import Eqn, Jaxpr, constants_of
from cliffless.ir.context import Context
from cliffless.ir.dataflow import producers
from cliffless.ir.findings import Declined
from cliffless.ir.scans import Scan
from cliffless.ir.windows import WindowFinder
from cliffless.kernels.lanes import Result, Surroundings
from cliffless.passes import forms
from cliffless.passes.kernel.plan import plan_kernel
from cliffless.passes.reroll.gathers import Regatherer
from cliffless.passes.reroll.memory import over_budget, spare_bytes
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
    splits = context.splits_in(jaxpr)
    outside = Outside(constants_of(jaxpr), WindowFinder(definitions), splits, spare_bytes(jaxpr))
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

    stacked = {var for new in rolled.values() for var in new.stacked}
    finals = {row: final for new in rolled.values() for row, final in new.finals.items()}
    regatherer = Regatherer([*attempt.eqns, *jaxpr.eqns[position:]], jaxpr.outvars, stacked, finals)
    attempt.eqns = regatherer.rewrite()
    attempt.declined = over_budget(
        rolled, regatherer.gathered, regatherer.loose, outside.spare_bytes
    )
    return attempt
