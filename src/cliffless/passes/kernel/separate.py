"""Separate arrays, such as a list of layers' weights, as the rows of a loop that stays with XLA.

    scan(step, h, stack(w0, w1, ...))   ->   scan(λ h, t: step(h, pick(t, w0, w1, ...)), h, arange)

A step copies its own row, as it would from a stack, and so no stack is made. Stacked results that
are only taken apart again are written in the same way. Small rows are stacked, by one call.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cliffless.codegen import ir
from cliffless.codegen.algorithms import rows
from cliffless.codegen.call import cpu_launch
from cliffless.codegen.cpu.handler import Routine
from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Var, aval_of
from cliffless.counting.marking import with_mark
from cliffless.counting.marks import Mark
from cliffless.jaxpr.atoms import bytes_of
from cliffless.jaxpr.build import Builder, inline
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import live_eqns, producers, use_counts, variables
from cliffless.jaxpr.scans import Scan
from cliffless.passes.forms import FEWEST_STEPS
from cliffless.passes.kernel.availability import cpu_kernels_can_run

_BYTES_PER_OPERAND = 100  # that could be copied in the time that XLA takes to pass one


def can_copy_rows(context: Context) -> bool:
    return cpu_kernels_can_run(context) and not (context.partitioned or context.in_kernel)


class Separate(NamedTuple):
    """A scan's sequences that only a `stack` makes, and its results that only an `unstack` uses."""

    stacks: dict[Var, Eqn]
    unstacks: dict[Var, Eqn]

    @property
    def never_stored(self) -> set[Var]:
        return {var for var in (*self.stacks, *self.unstacks) if _is_large(var)}


def separate_rows(jaxpr: Jaxpr) -> dict[Eqn, Separate]:
    scans = [Scan(eqn) for eqn in jaxpr.eqns if eqn.primitive.name == "scan" and not eqn.effects]
    joins = [eqn for eqn in jaxpr.eqns if _is_copyable(eqn)] if scans else []
    if not joins:
        return {}
    uses = use_counts(jaxpr.eqns, jaxpr.outvars)
    scanned = Counter(var for scan in scans for var in variables(scan.sequences))
    stacks = producers(eqn for eqn in joins if eqn.primitive.name == "stack")
    unstacks = {eqn.invars[0]: eqn for eqn in joins if eqn.primitive.name == "unstack"}
    found = {
        scan.eqn: Separate(
            {
                v: stacks[v]
                for v in variables(scan.sequences)
                if v in stacks and uses[v] == scanned[v]
            },
            {v: unstacks[v] for v in scan.stacked if v in unstacks and uses[v] == 1},
        )
        for scan in scans
    }
    return {eqn: each for eqn, each in found.items() if each.stacks or each.unstacks}


def with_rows_apart(jaxpr: Jaxpr, loops: dict[Eqn, Separate]) -> Jaxpr:
    new: dict[Eqn, list[Eqn]] = {}
    for loop, (stacks, unstacks) in loops.items():
        picked, put = (
            {v: e for v, e in each.items() if _is_large(v)} for each in (stacks, unstacks)
        )
        new |= {eqn: [] for eqn in put.values()}
        new[loop] = _reading_in_place(Scan(loop), picked, put) if picked or put else [loop]
        for small in (stacks, unstacks):
            if joins := [
                eqn for var, eqn in small.items() if not _is_large(var) and eqn not in new
            ]:
                new |= {eqn: [] for eqn in joins}
                new[loop].insert(0 if small is stacks else len(new[loop]), copied(joins))
    return jaxprs.with_eqns(jaxpr, live_eqns(jaxprs.with_replaced(jaxpr, new).eqns, jaxpr.outvars))


def with_calls_for(jaxpr: Jaxpr, groups: Sequence[set[Var]]) -> Jaxpr:
    """One call makes each group of stacks, which have one length. Another takes them apart."""
    new: dict[Eqn, list[Eqn]] = {}
    copyable = list(filter(_is_copyable, jaxpr.eqns))
    for group in groups:
        own = [eqn for eqn in copyable if _whole(eqn) in group]
        for name, place in (("stack", -1), ("unstack", 0)):
            if joins := [eqn for eqn in own if eqn.primitive.name == name]:
                new |= {eqn: [] for eqn in joins} | {joins[place]: [copied(joins)]}
    return jaxprs.with_replaced(jaxpr, new)


def copied(joins: Sequence[Eqn]) -> Eqn:
    """One call for some stacks of one length, or for some unstacks."""
    routine = rows.stacking if joins[0].primitive.name == "stack" else rows.unstacking
    operands = [atom for eqn in joins for atom in eqn.invars]
    results = [var for eqn in joins for var in eqn.outvars]
    return _call(routine, list(map(_whole, joins)), operands, results, joins[0])


def _whole(join: Eqn) -> Var:
    return variables(join.outvars if join.primitive.name == "stack" else join.invars)[0]


def _is_copyable(eqn: Eqn) -> bool:
    if eqn.primitive.name not in ("stack", "unstack") or eqn.params["axis"]:
        return False
    is_long = len(variables((*eqn.invars, *eqn.outvars))) > FEWEST_STEPS
    is_plain = isinstance(eqn.invars[0], Var) and aval_of(eqn.invars[0]).dtype in ir.DTYPES
    return is_long and is_plain and bytes_of(eqn.invars[0]) > 0


def _is_large(stack: Var) -> bool:
    """Each step is passed every row."""
    return bytes_of(stack) >= _BYTES_PER_OPERAND * aval_of(stack).shape[0] ** 2


def _call(
    routine: Callable[[int, Sequence[int]], Routine],
    stacks: Sequence[Var],
    operands: Sequence[Atom],
    results: Sequence[Var],
    like: Eqn,
) -> Eqn:
    count, total = aval_of(stacks[0]).shape[0], sum(map(bytes_of, stacks))
    launch = cpu_launch(routine(count, [bytes_of(each) // count for each in stacks]))
    first = len(operands) - len(results)
    in_place = {first + i: i for i in range(len(results))} if routine is rows.putting else {}
    moved = 2 * (total // count if routine in (rows.picking, rows.putting) else total)
    return with_mark(launch.call(operands, results, in_place, like), _mark(moved))


def _mark(moved: int) -> Mark:
    return Mark("cliffless_rows", 0, 0, moved)


def _reading_in_place(scan: Scan, picked: dict[Var, Eqn], put: dict[Var, Eqn]) -> list[Eqn]:
    loop, (invariants, carries, sequences) = scan.eqn, scan.split_inputs(scan.eqn.invars)
    separate = [row for eqn in picked.values() for row in eqn.invars]
    finals = [row for eqn in put.values() for row in eqn.outvars]
    others = [x for x in sequences if not (isinstance(x, Var) and x in picked)]
    steps = Builder(loop).constant(np.arange(scan.length, dtype=np.int32))

    def fresh(atoms: Sequence[Atom]) -> list[Var]:
        return [Var(atom.aval) for atom in atoms]

    given, held, current = (fresh(each) for each in scan.split_inputs(scan.body.invars))
    inside, written, step = fresh(separate), fresh(finals), Var(jaxprs.row_aval(steps.aval))
    row_of = dict(zip(map(id, sequences), current, strict=True))
    eqns: list[Eqn] = []
    if picked:
        chosen = [row_of[id(var)] for var in picked]
        eqns.append(_call(rows.picking, [*picked], [step, *inside], chosen, loop))
    operands = [*given, *held, *(row_of[id(x)] for x in sequences)]
    carried, stacked = scan.split_outputs(inline(scan.body, operands, eqns))
    value_of, updated = dict(zip(scan.stacked, stacked, strict=True)), fresh(finals)
    before, blanks = list[Eqn](), fresh(finals)
    if put:
        values = [value_of[var] for var in put]
        eqns.append(_call(rows.putting, [*put], [step, *values, *written], updated, loop))
        before.append(with_mark(cpu_launch(rows.allocating()).call([], blanks, {}, loop), _mark(0)))
    kept = [var for var in scan.stacked if var not in put]
    read = list({id(x): x for x in others}.values())
    body = jaxprs.new_jaxpr(
        [*given, *inside, *held, *written, step, *(row_of[id(x)] for x in read)],
        [*carried, *updated, *(value_of[var] for var in kept)],
        eqns,
    )
    new = jaxprs.scan_eqn(
        body,
        ([*invariants, *separate], [*carries, *blanks], [steps, *read]),
        [*scan.split_outputs(loop.outvars)[0], *finals, *kept],
        length=scan.length,
        reverse=scan.reverse,
        like=loop,
    )
    return [*before, Scan(new).with_unroll(loop.params["unroll"])]
