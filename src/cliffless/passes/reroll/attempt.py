"""Rolling a set of loops, and checking that the result keeps the never-worse promise."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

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
from cliffless.passes.kernel.cpu import kernel_for
from cliffless.passes.kernel.separate import can_copy_rows, separate_rows, with_calls_for
from cliffless.passes.reroll import pallas
from cliffless.passes.reroll.budget import Uses, over_budget, spare_bytes
from cliffless.passes.reroll.candidates import compile_seconds
from cliffless.passes.reroll.gathers import Regatherer
from cliffless.passes.reroll.offers import as_one_batch, unroll_of
from cliffless.passes.reroll.reads import Outside
from cliffless.passes.reroll.wiring import Loop, Wiring
from cliffless.passes.reroll.writer import Rolled, write_loop
from cliffless.perf.effort import is_elementwise

_BATCH = "one batched operation"


@dataclass
class Attempt:
    """The outcome of rolling. `jaxpr` is the rolled program only if nothing was declined."""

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
    eqns: list[Eqn] = []
    position = 0
    for loop in loops:
        try:
            new = write_loop(wiring, loop, outside)
            attempt.forms[loop], form = _form_of(wiring, loop, new, context)
        except Declined as reason:
            attempt.declined[loop] = _with_trade_off(wiring, loop, reason)
            continue
        rolled[loop] = new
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
    uses = Uses(regatherer.gathered, regatherer.loose, regatherer.returned)
    allowed = spare_bytes(jaxpr, context)

    def advice(needed: int) -> str:
        granted = float(f"{1.05 * (needed - allowed + context.extra_memory):.2g}")
        saved = sum(compile_seconds(wiring, loop) for loop in loops)
        return f"`extra_memory={granted:_.0f}` would save an estimated {saved:.1f} s of compiling"

    if can_copy_rows(context):
        batched = [new for loop, new in rolled.items() if attempt.forms[loop] == _BATCH]
        groups = [{*new.stacks, *new.scan.stacked} for new in batched]
        attempt.jaxpr = with_calls_for(attempt.jaxpr, groups)
        # Beside a step that is cheaper than these, copying its results would show.
        launching = (
            new for new in rolled.values() if new.stacks and not is_elementwise(new.scan.body)
        )
        uses = replace(uses, copied={var for new in launching for var in new.scan.stacked})
    if over_budget(rolled, uses, allowed, advice):  # only now is it worth planning kernels
        bodies = {new.scan.body for new in rolled.values() if kernel_for(new.scan, context)}
        uses = replace(uses, never_stored=_never_stored(attempt.jaxpr, bodies, context))
        attempt.declined = over_budget(rolled, uses, allowed, advice)
    return attempt


def _form_of(wiring: Wiring, loop: Loop, new: Rolled, context: Context) -> tuple[str, list[Eqn]]:
    """What the loop becomes, in words and as equations."""
    if context.in_kernel:
        return "one fori_loop", [pallas.as_fori_loop(new.scan, context.platform)]
    copies_rows = can_copy_rows(context)
    operands = 0 if copies_rows else loop.steps * len(new.stacks)
    is_sooner = forms.is_compile_cliff(loop.steps, compile_seconds(wiring, loop), operands)
    if operands and not is_sooner:
        raise Declined(
            "separate_inputs",
            f"stacking the steps' separate inputs would compile no sooner; {forms.PASS_STACKED}",
        )
    copied = sum(map(bytes_of, new.stacks))
    batch = None if operands or context.partitioned else as_one_batch(new.scan, copied)
    if batch and not (is_elementwise(new.scan.body) and kernel_for(new.scan, context)):
        return _BATCH, batch
    unroll = unroll_of(new.scan, context, copied, sum(map(bytes_of, _weights(wiring, loop))))
    return forms.describe_scan(unroll), [new.scan.with_unroll(unroll)]


def _weights(wiring: Wiring, loop: Loop) -> list[Var]:
    """The arguments that one step alone reads."""
    return [var for var in wiring.separate_operands(loop) if wiring.is_argument(var)]


def _with_trade_off(wiring: Wiring, loop: Loop, reason: Declined) -> Declined:
    """For a stack of layers: what rolling would save, and what it would cost."""
    if not (weights := _weights(wiring, loop)):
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
            around = neighbourhood.with_neighbours(eqn)
            found.update(result.value for result in around.results if len(result.parts) > 1)
            if not context.donated:  # XLA would copy donated rows to keep them from the results
                found.update(around.separate)
    if can_copy_rows(context):
        for eqn, rows in separate_rows(jaxpr).items():
            found.update(() if Scan(eqn).body in kernel_bodies else rows.never_stored)
    return found
