"""Whether a loop becomes a GPU kernel, and which.

Preconditions, beyond those of `availability`:
1. Each primitive and type in the body has a rule, or an expansion into those that do (`opening`).
2. A layout fits the device's registers, shared memory and grid, and needs little more memory.
3. It is expected to take clearly less time than XLA's launches (`launches`). If a sum over
   the batch is what slows it, that sum may get a kernel of its own (`fission`).
4. A kernel has given the right answer on the device, if there is one (`self_check`).
5. The assembler fits it in the registers. If the fastest layout spills, the next is tried.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from cliffless.codegen.call import Launch, Plan, Replacement, describe
from cliffless.codegen.gpu import launching
from cliffless.codegen.gpu.estimate import seconds_of, team_estimate
from cliffless.codegen.gpu.layout import Layout
from cliffless.codegen.gpu.layouts import MOST_ARGUMENTS, MOST_BLOCKS, layouts
from cliffless.codegen.gpu.self_check import check_device
from cliffless.codegen.lower.opening import TOO_LARGE, opened
from cliffless.codegen.lower.program import Body
from cliffless.codegen.region import Neighbourhood
from cliffless.compat.gpus import Gpu
from cliffless.compat.jaxprs import Atom, Eqn
from cliffless.jaxpr.atoms import bytes_of
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import live_eqns, variables
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.primitives import sides_of
from cliffless.jaxpr.scans import Scan
from cliffless.passes.kernel import launches
from cliffless.passes.kernel.availability import check_may_be_a_kernel
from cliffless.passes.kernel.fission import with_sums_apart
from cliffless.passes.kernel.translations import NEEDS_MEMORY, spare_bytes, translations

_MARGIN = 1.5  # the model has not been fitted to a device
_MOST_CODE = 20_000
_MOST_TRIES = 4  # each can take the assembler seconds
_LARGE_MATRIX_BYTES, _LARGE_SIDE = 2**20, 64
_LARGE_STEPS = "the steps are large, and XLA can spread each over the whole GPU"
LARGE_PRODUCT = "a matrix product is large, and XLA's library is as fast"


class Candidate(NamedTuple):
    layout: Layout
    inputs: Sequence[Atom]
    seconds: float


class Shortlist(NamedTuple):
    """A loop's layouts that are within the device's limits, fastest first. The rest is `Plan`'s."""

    loop: Eqn
    candidates: Sequence[Candidate]
    expanded: Sequence[Eqn]
    before: Sequence[Eqn]


def plan_gpu_kernels(loop: Eqn, around: Neighbourhood, context: Context) -> Replacement:
    """Raises `Declined` with the precondition that does not hold."""
    assert context.gpu is not None
    check_may_be_a_kernel(loop, context)
    body, expanded = opened(loop, around, context, _check_product)
    allowed = launches.seconds_of(body, expanded, loop.params.get("unroll", 1)) / _MARGIN
    try:
        whole = shortlist(loop, body, expanded, around)
        return Replacement([loop], _plans([whole], allowed, context.gpu))
    except Declined:
        is_scan = loop.primitive.name == "scan"
        if not is_scan or (eqns := with_sums_apart(Scan(loop), around, context)) is None:
            raise
    around = around.replacing(loop, eqns)
    main, *sums = scans = [eqn for eqn in eqns if eqn.primitive.name == "scan"]
    parts = (shortlist(s, *opened(s, around, context, _check_product), around) for s in scans)
    plans = _plans(parts, allowed, context.gpu)
    more = f", and then {len(sums)} more for the sums over its lanes"
    described = replace(plans[main], description=plans[main].description + more)
    return Replacement(eqns, {**plans, main: described})


def shortlist(loop: Eqn, body: Body, expanded: Sequence[Eqn], around: Neighbourhood) -> Shortlist:
    """Raises `Declined` with the limit that the last layouts were over. Compiles nothing."""
    before = _left_to_xla(body)
    spare = spare_bytes(loop, body) - sum(bytes_of(v) for eqn in before for v in eqn.outvars)
    inputs = {
        layout: translation.inputs
        for translation in translations(body, around.reusable(loop))
        for layout in layouts(translation.kernel)
    }
    fitting = list(inputs)
    for holds, otherwise in (
        (lambda _: True, "a step's scalars do not fit in the registers"),
        (lambda each: each.arguments <= MOST_ARGUMENTS, "the kernel would have too many arguments"),
        (lambda each: each.blocks <= MOST_BLOCKS, "the grid would have too many blocks"),
        (lambda each: team_estimate(each).code_size <= _MOST_CODE, TOO_LARGE),
        (lambda each: each.workspace_bytes <= spare, NEEDS_MEMORY),
    ):
        if not (fitting := list(filter(holds, fitting))):
            raise Declined(
                "code_size"
                if otherwise == TOO_LARGE
                else "memory"
                if otherwise == NEEDS_MEMORY
                else "device_limit",
                otherwise,
            )
    candidates = (Candidate(layout, inputs[layout], seconds_of(layout)) for layout in fitting)
    return Shortlist(loop, sorted(candidates, key=lambda each: each.seconds), expanded, before)


def _plans(shortlists: Iterable[Shortlist], allowed: float, gpu: Gpu) -> Mapping[Eqn, Plan]:
    """A kernel for each loop, together within the `allowed` seconds."""
    accepted, slack = [], allowed
    for each in shortlists:
        if (slack := slack - each.candidates[0].seconds) < 0:
            raise Declined("large_step", _LARGE_STEPS)
        accepted.append(each)
    check_device(gpu)
    plans = {}
    for each in accepted:
        limit = each.candidates[0].seconds + slack
        chosen, launch = _first_to_fit([c for c in each.candidates if c.seconds <= limit], gpu)
        plans[each.loop], slack = _plan(each, chosen, launch), limit - chosen.seconds
    return plans


def _first_to_fit(candidates: Sequence[Candidate], gpu: Gpu) -> tuple[Candidate, Launch]:
    *earlier, last = candidates[:_MOST_TRIES]
    for candidate in earlier:
        with contextlib.suppress(launching.Spills):
            return candidate, launching.launch(candidate.layout, gpu)
    return last, launching.launch(last.layout, gpu)


def _plan(options: Shortlist, chosen: Candidate, launch: Launch) -> Plan:
    return Plan(
        chosen.inputs,
        options.loop.outvars,
        chosen.layout.kernel.aliases,
        lambda: launch,
        _describe(options.loop, chosen.layout),
        chosen.layout.workspace_bytes,
        options.expanded,
        options.before,
    )


def _check_product(product: Eqn) -> None:
    sides = sides_of(product)
    if min(sides.terms, sides.long) >= _LARGE_SIDE and sides.matrix_bytes >= _LARGE_MATRIX_BYTES:
        raise Declined("large_product", LARGE_PRODUCT)


def _left_to_xla(body: Body) -> list[Eqn]:
    """Takes out the copies of weights, which each block would otherwise make for itself."""
    others = {var for node in body.nodes if not isinstance(node, Eqn) for var in node.outvars}
    eqns = []
    for node in body.nodes:
        if isinstance(node, Eqn) and others.isdisjoint(variables(node.invars)):
            eqns.append(node)
        else:
            others.update(node.outvars)
    before = live_eqns(eqns, [eqn.outvars[0] for eqn in eqns if eqn in body.laid_out])
    body.nodes = [node for node in body.nodes if node not in before]
    return before


def _describe(loop: Eqn, layout: Layout) -> str:
    team = "a thread" if layout.team == 1 else f"a block of {layout.team} threads"
    return f"{describe(loop, layout.lanes)} GPU kernel, with {team}" + " each" * (layout.lanes > 1)
