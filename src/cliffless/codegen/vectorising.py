"""Loops over single entries as stages, which keep totals in registers and fill vectors.

    for k: c[i, j] += a[i, k] * b[k, j]     ->   one stage that loads c[i, j], sums, and stores it
    for j: (a stage that writes c[i, j])    ->   one stage with j among its axes

Each entry's own steps stay in their order.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from cliffless.codegen import ir

_MOST_IN_REGISTERS = 16


def vectorised(kernel: ir.Kernel) -> ir.Kernel:
    if kernel.lanes or not any(map(_updates_an_entry, ir.walk(kernel.body))):
        return kernel
    read = {each.buffer for each in ir.walk(kernel.body) if isinstance(each, ir.Load)}
    read |= {each.flag for each in ir.walk(kernel.body) if isinstance(each, ir.While)}
    read |= {each.index for each in ir.walk(kernel.body) if isinstance(each, ir.Switch)}
    read |= {
        array.buffer for call in ir.calls_in(kernel.body) for array in call.arrays if array.buffer
    }
    return replace(kernel, body=_block(kernel.body, read | set(kernel.outputs)))


def _updates_an_entry(each: ir.Statement) -> bool:
    """Whether it is a loop with a stage that has no axes, and writes into an array."""
    body = each.body if isinstance(each, ir.Loop | ir.While) else ()
    stages = (inner for inner in body if isinstance(inner, ir.Stage) and not inner.axes)
    return any(store.buffer.size > 2 for stage in stages for store in _stores(stage))


def _stores(stage: ir.Stage) -> list[ir.Store]:
    return [each for each in ir.walk(stage.body) if isinstance(each, ir.Store)]


def _block(body: Sequence[ir.Statement], read: set[ir.Buffer]) -> tuple[ir.Statement, ...]:
    """Also drops the stages that nothing reads, such as those that keep a loop's counter."""
    written: list[ir.Statement] = []
    for each in body:
        if isinstance(each, ir.Stage):
            written += [each] * any(store.buffer in read for store in _stores(each))
            continue
        each = ir.with_bodies(each, [_block(inner, read) for inner in ir.bodies_of(each)])
        match each:
            case ir.Loop(counter, _, (ir.Stage() as stage,)) if counter.extent > 1:
                each = _as_a_stage(counter, stage) or each
        written += _with_entries_held(each) if isinstance(each, ir.Loop | ir.While) else [each]
    return tuple(written)


def _with_entries_held(loop: ir.Loop | ir.While) -> list[ir.Statement]:
    """Each array of which the loop touches one fixed entry has that in a scalar meanwhile."""
    inside = list(ir.walk([loop]))
    own = {each.counter for each in inside if isinstance(each, ir.Loop)}
    own |= {axis for each in inside if isinstance(each, ir.Stage) for axis in each.axes}
    places = _places(inside)
    held = {
        store.buffer: (
            store.address,
            ir.Buffer(store.buffer.dtype, 1, lanes=store.buffer.lanes or ()),
        )
        for store in inside
        if isinstance(store, ir.Store)
        and store.buffer.size > _MOST_IN_REGISTERS
        and store.buffer.parts == 1
        if len(places[store.buffer]) == 1 and not ir.calls_in([loop])
        if all(isinstance(axis, ir.Axis) and axis not in own for axis, _ in store.address.terms)
    }

    def redirected(each: ir.Statement) -> ir.Statement:
        if isinstance(each, ir.Load | ir.Store) and each.buffer in held:
            return replace(each, buffer=held[each.buffer][1], address=ir.Affine())
        return each

    def move(source: ir.Buffer, there: ir.Affine, target: ir.Buffer, here: ir.Affine) -> ir.Stage:
        value = ir.Value(source.dtype)
        return ir.Stage((), (ir.Load(value, source, there), ir.Store(value, target, here)))

    before = [move(array, at, scalar, ir.Affine()) for array, (at, scalar) in held.items()]
    after = [move(scalar, ir.Affine(), array, at) for array, (at, scalar) in held.items()]
    return [*before, *(ir.rewritten([loop], redirected) if held else [loop]), *after]


def _places(statements: Iterable[ir.Statement]) -> dict[ir.Buffer, set[Hashable]]:
    places = defaultdict[ir.Buffer, set[Hashable]](set)
    for each in statements:
        if isinstance(each, ir.Load | ir.Store):
            places[each.buffer].add((each.address.offset, frozenset(each.address.terms), each.part))
    return places


def _as_a_stage(counter: ir.Axis, stage: ir.Stage) -> ir.Stage | None:
    """Needs each array that is written to be read and written at one known address."""
    stores, places = _stores(stage), _places(ir.walk(stage.body))
    for store in stores:
        is_known = all(isinstance(symbol, ir.Axis) for symbol, _ in store.address.terms)
        if (
            not is_known
            or len(places[store.buffer]) > 1
            or store.buffer.size == 1
            or store.part.terms
        ):
            return None
    if all(_is_distinct_along(store.address, (counter, *stage.axes)) for store in stores):
        return ir.Stage(_by_stride((counter, *stage.axes), stores[0].address), stage.body)
    is_fixed = not any(store.address.factor(counter) or store.guard for store in stores)
    if is_fixed and len(stores) == 1 and stage.body[-1] is stores[0]:
        return _accumulating(counter, stage, stores[0])
    return None


def _is_distinct_along(address: ir.Affine, axes: Sequence[ir.Axis]) -> bool:
    span = 0
    for axis in reversed(_by_stride(axes, address)):
        if abs(address.factor(axis)) <= span:
            return False
        span += abs(address.factor(axis)) * (axis.extent - 1)
    return True


def _by_stride(axes: Sequence[ir.Axis], address: ir.Affine) -> tuple[ir.Axis, ...]:
    return tuple(sorted(axes, key=lambda axis: -abs(address.factor(axis))))


def _accumulating(counter: ir.Axis, stage: ir.Stage, store: ir.Store) -> ir.Stage | None:
    """The stage with the loop inside it, and the stored entry as that loop's carry."""
    loads = [s for s in ir.walk(stage.body) if isinstance(s, ir.Load) and s.buffer is store.buffer]
    if len(loads) != 1 or loads[0] not in stage.body:
        return None
    first = replace(loads[0], result=ir.Value(store.buffer.dtype))
    carry = ir.Carry(loads[0].result, first.result, store.value)
    steps = ir.Loop(counter, (carry,), tuple(s for s in stage.body[:-1] if s is not loads[0]))
    return ir.Stage(stage.axes, (first, steps, replace(store, value=carry.current)))
