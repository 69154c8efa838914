"""Rolling a set of loops, and checking that the result keeps the never-worse promise."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from cliffless.codegen.region import Neighbourhood
from cliffless.compat.jaxprs import Eqn, Jaxpr, Var, constants_of, with_eqns
from cliffless.counting.units import size
from cliffless.jaxpr.atoms import bytes_of
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import producers
from cliffless.jaxpr.findings import Declined, without_advice
from cliffless.jaxpr.scans import Scan
from cliffless.jaxpr.windows import WindowFinder
from cliffless.passes import forms
from cliffless.passes.kernel.plan import becomes_a_kernel
from cliffless.passes.reroll import maps, pallas
from cliffless.passes.reroll.budget import Uses, over_budget
from cliffless.passes.reroll.candidates import compile_seconds
from cliffless.passes.reroll.gathers import Regatherer
from cliffless.passes.reroll.reads import Outside
from cliffless.passes.reroll.wiring import Loop, Wiring
from cliffless.passes.reroll.writer import Rolled, write_loop


@dataclass
class Attempt:
    """`jaxpr` is the rolled program only if nothing was declined."""

    jaxpr: Jaxpr
    forms: dict[Loop, str] = field(default_factory=dict)
    declined: dict[Loop, Declined] = field(default_factory=dict)


def roll(jaxpr: Jaxpr, wiring: Wiring, loops: Sequence[Loop], context: Context) -> Attempt:
    attempt = Attempt(jaxpr)
    definitions = producers(jaxpr.eqns)
    outside = Outside(
        constants_of(jaxpr), WindowFinder(definitions), context.splits_in(jaxpr), context.is_early
    )
    rolled: dict[Loop, Rolled] = {}
    kernel_bodies = set()
    eqns: list[Eqn] = []
    position = 0
    for loop in loops:
        try:
            new = write_loop(wiring, loop, outside)
            is_kernel = becomes_a_kernel(new.scan, context)
            attempt.forms[loop], form = _form_of(wiring, loop, new, context, is_kernel)
        except Declined as reason:
            attempt.declined[loop] = _with_trade_off(wiring, loop, reason)
            continue
        rolled[loop] = new
        if is_kernel:
            kernel_bodies.add(new.scan.body)
        eqns += [*jaxpr.eqns[position : loop.start], *new.before, *form, *new.after]
        position = loop.stop
        # Later loops now see this one's values as rows of its outputs.
        definitions.update(producers([new.scan.eqn, *new.after]))
    if attempt.declined:
        return attempt

    stacked = {var for new in rolled.values() for var in new.scan.stacked}
    finals = {row: final for new in rolled.values() for row, final in new.finals.items()}
    regatherer = Regatherer([*eqns, *jaxpr.eqns[position:]], jaxpr.outvars, stacked, finals)
    attempt.jaxpr = with_eqns(jaxpr, regatherer.rewrite())
    never_stored = _never_stored(attempt.jaxpr, kernel_bodies, context)
    uses = Uses(regatherer.gathered, regatherer.loose, regatherer.returned, never_stored)
    attempt.declined = over_budget(jaxpr, rolled, uses)
    return attempt


def _form_of(
    wiring: Wiring, loop: Loop, new: Rolled, context: Context, is_kernel: bool
) -> tuple[str, list[Eqn]]:
    """What the loop becomes, in words and as equations."""
    if context.in_kernel:
        return "one fori_loop", [pallas.as_fori_loop(new.scan, context.platform)]
    if is_kernel:
        return forms.describe_scan(1), [new.scan.eqn]
    operands = loop.steps * len(new.stacks)
    if operands and not forms.is_compile_cliff(loop.steps, compile_seconds(wiring, loop), operands):
        raise Declined(
            "separate_inputs",
            f"stacking the steps' separate inputs would compile no sooner; {forms.PASS_STACKED}",
        )
    if not new.stacks and not context.partitioned and (batch := maps.as_one_batch(new.scan)):
        return "one batched operation", batch
    tile = forms.tile_size(new.scan, context, sum(map(bytes_of, new.stacks)))
    return forms.describe_scan(tile), [new.scan.with_unroll(tile)]


def _with_trade_off(wiring: Wiring, loop: Loop, reason: Declined) -> Declined:
    """For a stack of layers: what rolling would save, and what it would cost."""
    weights = [var for var in wiring.separate_operands(loop) if wiring.is_argument(var)]
    if not weights:
        return reason
    why = without_advice(reason.detail)
    saved, copied = compile_seconds(wiring, loop), loop.steps * sum(map(bytes_of, weights))
    return Declined(
        reason.cause,
        f"{why}. A scan would save an estimated {saved:.1f} s of compiling, and would copy "
        f"{size(copied)} of arguments on each call; stack them once, outside the jit",
    )


def _never_stored(jaxpr: Jaxpr, kernel_bodies: set[Jaxpr], context: Context) -> set[Var]:
    """The sequences that the kernel pass will read or write as separate rows."""
    neighbourhood = Neighbourhood(jaxpr, context)
    found: set[Var] = set()
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "scan" and Scan(eqn).body in kernel_bodies:
            around = neighbourhood.around(Scan(eqn))
            found.update(eqn.outvars[r.position] for r in around.results if len(r.parts) > 1)
            if not context.donated:  # XLA would copy donated rows to keep them from the results
                found.update(around.separate)
    return found
