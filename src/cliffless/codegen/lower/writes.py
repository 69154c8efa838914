"""Stages that write parts of an array: joins, padding, updates and scatters."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cliffless.codegen import ir
from cliffless.codegen.ir import Affine
from cliffless.codegen.lower.memory import Memory
from cliffless.codegen.lower.places import strides_of
from cliffless.codegen.lower.program import Update
from cliffless.codegen.lower.stages import StageWriter
from cliffless.codegen.lower.views import Index
from cliffless.compat.jaxprs import Atom, Eqn
from cliffless.jaxpr.atoms import shape_of, size_of
from cliffless.jaxpr.indexing import indexing_of

_FEWEST_WITH_BORDERS = 256  # elements, for which stages for each border beat one that fills it all


def join(memory: Memory, eqn: Eqn) -> None:
    (result,), is_stack = eqn.outvars, eqn.primitive.name == "stack"
    whole, axis = memory.allocate(result), eqn.params["axis" if is_stack else "dimension"]
    step = whole.strides[axis]
    part = (
        replace(whole, strides=whole.strides[:axis] + whole.strides[axis + 1 :])
        if is_stack
        else whole
    )
    for operand in eqn.invars:
        memory.write(part, operand)
        part = replace(part, start=part.start + step * (1 if is_stack else shape_of(operand)[axis]))
    memory.bind(result, whole)


def pad(memory: Memory, eqn: Eqn) -> None:
    (operand, filler), (result,) = eqn.invars, eqn.outvars
    place = memory.allocate(result)
    config, shape = eqn.params["padding_config"], shape_of(result)
    borders: list[dict[int, range]] = [{}]  # all of it
    if memory.size(operand) >= _FEWEST_WITH_BORDERS and not any(gap for *_, gap in config):
        ends = (
            (a, (range(low), range(shape[a] - high, shape[a])))
            for a, (low, high, _) in enumerate(config)
        )
        borders = [
            {a: range(max(end.start, 0), min(end.stop, shape[a]))}
            for a, pair in ends
            for end in pair
            if end
        ]
    for border in borders:
        with memory.stage() as writer:
            writer.store(place, _over(writer, result, border), writer.evaluate(filler, ()))
    memory.bind(result, place)
    kept = {}  # negative padding cuts entries off
    for axis, (low, high, gap) in enumerate(eqn.params["padding_config"]):
        if low or high or gap:
            cut_before, cut_after = (max(0, -(int(width) // (gap + 1))) for width in (low, high))
            kept[axis] = range(cut_before, shape_of(operand)[axis] - cut_after)
    if all(kept.values()):
        with memory.stage() as writer:
            index = _over(writer, operand, kept)
            widths = zip(index, eqn.params["padding_config"], strict=True)
            spread = tuple(i * (gap + 1) + low for i, (low, _, gap) in widths)
            writer.store(place, spread, writer.evaluate(operand, index))


def _over(writer: StageWriter, atom: Atom, parts: Mapping[int, range]) -> Index:
    """An index that runs over these parts of some axes, and over all of the others."""
    lanes, sizes = writer.lanes.of(atom), enumerate(shape_of(atom))
    return tuple(
        Affine.of(lane) if lane else writer.axis(len(entries)) + entries.start
        for lane, entries in zip(lanes, (parts.get(a, range(n)) for a, n in sizes), strict=True)
    )


def relabel(memory: Memory, reshape: Eqn) -> None:
    (operand,), (result,), lanes = reshape.invars, reshape.outvars, memory.lanes
    place, shape = memory.stored(operand), lanes.own_shape(operand)
    step = next(
        (s for s, size in zip(place.strides[::-1], shape[::-1], strict=True) if size > 1), 1
    )
    if place.strides != strides_of(shape, step):
        place, step = memory.own(replace(memory.allocate(operand), strides=strides_of(shape))), 1
        memory.write(place, operand)
    memory.bind(result, replace(place, strides=strides_of(lanes.own_shape(result), step)))


def update(memory: Memory, node: Update, needed: Sequence[Atom]) -> None:
    """Writes an update in place. A scatter takes its windows in order."""
    eqn, place = node.eqn, memory.claim(node.target, [*needed, *node.invars[1:]])
    memory.bind(node.outvars[0], place)
    access = None if eqn.primitive.name == "dynamic_update_slice" else indexing_of(eqn)
    data, in_turn = eqn.invars[1 if access is None else 2], {}
    if not size_of(data) or not size_of(node.target):
        return
    if access is not None:
        apart = {access.index_axes[partner] for partner in access.batching.values()}
        sizes = {axis: shape_of(data)[axis] for axis in access.index_axes if axis not in apart}
        in_turn = {axis: ir.Axis(size) for axis, size in sizes.items() if size > 1}
    with memory.stage() as writer:
        index, do = writer.over(data, {a: Affine.of(x) for a, x in in_turn.items()}), writer.do
        if access is None:
            at, tests = writer.drive(writer.moved(index, eqn.invars[2:], node.target, data)), []
        else:
            at, tests = writer.drive(writer.windowed(access, index))
        for mask, wanted in node.masks:
            bit = writer.evaluate(mask, at if shape_of(mask) else ())
            tests.append(bit if wanted else do("not", bit))
        new = writer.evaluate(data, index)
        if node.combine:
            new = do(node.combine, writer.load(place, at), new)
        writer.store(
            place, at, new, functools.reduce(functools.partial(do, "and"), tests) if tests else None
        )
    for counter in reversed(in_turn.values()):
        memory.statements.append(ir.Loop(counter, (), (memory.statements.pop(),)))
