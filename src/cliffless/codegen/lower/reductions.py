"""Stages that combine many elements into each result: reductions, products and running totals."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cliffless.codegen import ir
from cliffless.codegen.ir import Affine, Constant, Item
from cliffless.codegen.llvm.vectors import power_of_two
from cliffless.codegen.lower import elementwise
from cliffless.codegen.lower.memory import Memory
from cliffless.codegen.lower.places import Place
from cliffless.codegen.lower.stages import MOST_UNROLLED_TERMS, StageWriter
from cliffless.codegen.lower.views import Index, Shape
from cliffless.codegen.unrolling import LONG, short_axis
from cliffless.compat.jaxprs import Atom, Eqn, Var, aval_of
from cliffless.jaxpr.arrays import neutral
from cliffless.jaxpr.atoms import shape_of
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.ops import op_of
from cliffless.jaxpr.primitives import factor_axes, has_plain_precision

# Summed one by one, more terms than these would have a larger error than XLA's trees have.
_LONGEST_CHAIN, _BLOCK = 512, 128
_PARTIAL_TOTALS, _PARTIAL_TOTALS_OF_ONE = 8, 32
_LONG_CHAIN, _FEW_RESULTS, _INTERLEAVED = 64, 16, 4

_FEWEST_DEALT, _MOST_SEARCHES, _SEARCHES_THAT_MEET = 128, 64, 4

Term = Callable[[StageWriter, Index, Index], Item]
Entry = Callable[[StageWriter, Index, Affine], Sequence[Item]]  # a value and its position


def _combiner(eqn: Eqn) -> str:
    return op_of(eqn).combine or "add"


def _accumulator(var: Var) -> np.dtype:
    return ir.FLOAT32 if aval_of(var).dtype == ir.BFLOAT16 else aval_of(var).dtype


def _identity(op: str, dtype: np.dtype) -> Item:
    return elementwise.constant(dtype, neutral(op, dtype))


def _total(
    writer: StageWriter,
    op: str,
    dtype: np.dtype,
    extents: Shape,
    term: Callable[[Index], Item],
    is_costly: bool = False,
) -> Item:
    """A short total is a tree, which has the least latency."""
    if not all(extents):
        return _identity(op, dtype)
    if extents and extents[0] > _LONGEST_CHAIN:
        blocks, rest = divmod(extents[0], _BLOCK)
        whole = _total(
            writer,
            op,
            dtype,
            (blocks, _BLOCK, *extents[1:]),
            lambda at: term((at[0] * _BLOCK + at[1], *at[2:])),
        )
        if not rest:
            return whole
        after = _total(
            writer,
            op,
            dtype,
            (rest, *extents[1:]),
            lambda at: term((at[0] + blocks * _BLOCK, *at[1:])),
        )
        return writer.do(op, whole, after)
    if math.prod(extents) > (1 if is_costly else MOST_UNROLLED_TERMS):
        # Each run of the last axis gets a total of its own, so that errors do not pile up.
        def add(index: Index, total: Item) -> list[Item]:
            inner = _total(
                writer, op, dtype, extents[1:], lambda rest: term((*index, *rest)), is_costly
            )
            return [writer.do(op, total, inner)]

        return writer.fold(extents[:1], add, [_identity(op, dtype)], 1)[0]
    terms = [term(tuple(map(Affine, index))) for index in np.ndindex(*extents)]
    while len(terms) > 1:
        half = (len(terms) + 1) // 2
        terms = [
            functools.reduce(functools.partial(writer.do, op), terms[i::half]) for i in range(half)
        ]
    return terms[0]


def _reduce(
    memory: Memory,
    result: Var,
    op: str,
    extents: Shape,
    term: Term,
    is_last: bool,
    is_costly: bool = False,
) -> None:
    """`is_last` says that neighbouring terms are neighbours in memory.

    They are then taken a vector at a time, into partial totals that further stages combine. A term
    that `is_costly` is written only once.
    """
    dtype, place = _accumulator(result), memory.allocate(result)
    length, width = extents[-1] if extents else 1, 1
    if is_last and 1 < length < 2 * _PARTIAL_TOTALS <= math.prod(extents):
        width = length
    elif is_last and length >= 2 * _PARTIAL_TOTALS:
        is_long = memory.size(result) == 1 and length >= 4 * _PARTIAL_TOTALS_OF_ONE
        width = _PARTIAL_TOTALS_OF_ONE if is_long else _PARTIAL_TOTALS
    elif (
        not is_costly
        and len(extents) == 1
        and length >= _LONG_CHAIN
        and memory.size(result) <= _FEW_RESULTS
    ):
        width, is_last = _INTERLEAVED, False  # one chain would wait for each of its additions
    while width > 1:
        term = _partial_totals(memory, result, op, extents, term, width, is_last, is_costly)
        extents, is_costly = (width,), False
        width = _PARTIAL_TOTALS if width > 2 * _PARTIAL_TOTALS else 1
    with memory.stage() as writer:
        index = writer.over(result)
        total = _total(writer, op, dtype, extents, lambda at: term(writer, index, at))
        writer.store(place, index, writer.do.convert(total, aval_of(result).dtype))
    memory.bind(result, place)


def _partial_totals(
    memory: Memory,
    result: Var,
    op: str,
    extents: Shape,
    term: Term,
    width: int,
    is_last: bool,
    is_costly: bool,
) -> Term:
    """Deals the last axis out to `width` totals for each result, and returns how to read them."""
    dtype, model = _accumulator(result), Place.scratch(result, memory.lanes)
    size, (whole, rest) = memory.size(result), divmod(extents[-1], width)
    strides = (*(s * width for s in model.strides), 1) if is_last else (*model.strides, size)
    part_type = ir.parts_of(_identity(op, dtype))[0].dtype
    buffer = ir.Buffer(part_type, model.buffer.size * width, lanes=model.buffer.lanes)
    partials = Place(buffer, strides, tuple(offset * width for offset in model.scalars))
    with memory.stage() as writer:
        if is_last:
            index, slot = writer.over(result), writer.axis(width)
        else:
            slot, index = writer.axis(width), writer.over(result)

        def dealt(at: Index) -> Item:
            return term(writer, index, (*at[:-1], at[-1] * width + slot))

        def left_over(at: Index) -> Item:
            """From a last run that overlaps the one before it."""
            is_new = writer.do("ge", writer.position(slot), Constant(ir.INT64, width - rest))
            item = term(writer, index, (*at, slot + (extents[-1] - width)))
            return writer.do("select", is_new, item, _identity(op, dtype))

        def clamped(at: Index) -> Item:
            """From a run that overlaps the one before it, if it is the last."""
            wanted = writer.position(at[-1] * width)
            first = writer.do("min", wanted, Constant(ir.INT64, extents[-1] - width))
            item = term(writer, index, (*at[:-1], Affine.of(first) + slot))
            skipped = writer.do.convert(writer.do("sub", wanted, first), ir.INT32)
            is_new = writer.do("ge", writer.do.convert(writer.position(slot), ir.INT32), skipped)
            return writer.do("select", is_new, item, _identity(op, dtype))

        is_one_loop = is_costly and rest > 0
        runs = (*extents[:-1], whole + is_one_loop)
        total = _total(writer, op, dtype, runs, clamped if is_one_loop else dealt, is_costly)
        if rest and not is_one_loop:
            total = writer.do(op, total, _total(writer, op, dtype, extents[:-1], left_over))
        writer.store(partials, (*index, slot), total)
    return lambda writer, index, at: writer.load(partials, (*index, *at))


def _merged(index: Index, axes: Sequence[int], positions: Index) -> Index:
    """An operand's index, with `positions` along `axes` and the result's index along the rest."""
    given, rest = dict(zip(axes, positions, strict=True)), iter(index)
    return tuple(given[a] if a in given else next(rest) for a in range(len(index) + len(axes)))


def _is_innermost(memory: Memory, array: Atom, axis: int) -> bool:
    """Whether neighbours along the axis are neighbours in memory, or will be computed together."""
    shape, place = memory.lanes.own_shape(array), memory.place_of(array)
    if memory.lanes.fill_vectors:
        return False
    if place is not None and short_axis(shape) is not None:
        return place.strides[axis] == 1 and shape[axis] >= LONG
    return math.prod(shape[axis + 1 :]) == 1


def reduction(memory: Memory, eqn: Eqn) -> None:
    (operand,), (result,), axes = eqn.invars, eqn.outvars, sorted(eqn.params["axes"])
    shape = memory.lanes.own_shape(operand)

    def term(writer: StageWriter, index: Index, at: Index) -> Item:
        item = writer.evaluate(operand, _merged(index, axes, at))
        return writer.do.convert(item, _accumulator(result))

    is_last = bool(axes) and _is_innermost(memory, operand, axes[-1])
    op = _combiner(eqn)
    _reduce(
        memory,
        result,
        op,
        tuple(shape[axis] for axis in axes),
        term,
        is_last,
        memory.is_costly(operand),
    )


def product(memory: Memory, eqn: Eqn) -> None:
    if not has_plain_precision(eqn):
        raise Declined("parameter", "a product names its algorithm")
    (result,), summed = eqn.outvars, eqn.params["dimension_numbers"][0]
    factors = list(zip(eqn.invars, factor_axes(eqn), summed, strict=True))
    shape = memory.lanes.own_shape(result)

    def term(writer: StageWriter, index: Index, at: Index) -> Item:
        values = []
        for factor, kept, axes in factors:
            item = writer.evaluate(
                factor, _merged(tuple(index[kept[a]] for a in sorted(kept)), axes, at)
            )
            values.append(writer.do.convert(item, _accumulator(result)))
        return writer.do.term(*values)

    extents = tuple(shape_of(eqn.invars[0])[axis] for axis in summed[0])
    last = max((axis for axis, size in enumerate(shape) if size > 1), default=None)
    is_last = last is None or any(
        last in kept.values() and axes and _is_innermost(memory, x, axes[-1])
        for x, kept, axes in factors
    )
    _reduce(memory, result, "add", extents, term, is_last)


def search(memory: Memory, eqn: Eqn) -> None:
    """Writes an argmax or argmin. The first NaN wins, and otherwise the first of the best.

    A long row is dealt out to a vector of searches, whose winners then meet in a few rounds.
    """
    (operand,), (result,), (axis,) = eqn.invars, eqn.outvars, eqn.params["axes"]
    length, dtype, relation = shape_of(operand)[axis], aval_of(result).dtype, _combiner(eqn)

    def original(writer: StageWriter, index: Index, at: Affine) -> Sequence[Item]:
        value = writer.evaluate(operand, _merged(index, [axis], (at,)))
        return value, writer.do.convert(writer.position(at), dtype)

    entry: Entry = original
    width, is_dealt = min(_MOST_SEARCHES, power_of_two(math.isqrt(length))), False
    if _FEWEST_DEALT <= length <= np.iinfo(dtype).max and _is_innermost(memory, operand, axis):
        while width > 1:
            entry = _partial_searches(memory, eqn, entry, length, width, is_dealt)
            length, width, is_dealt = width, width // _SEARCHES_THAT_MEET, True
    place = memory.allocate(result)
    with memory.stage() as writer:
        index = writer.over(result)

        def compare(at: Index, *best: Item) -> list[Item]:
            return _better(writer, relation, entry(writer, index, at[0] + 1), best, is_dealt)

        writer.store(
            place, index, writer.fold((length - 1,), compare, entry(writer, index, Affine()))[1]
        )
    memory.bind(result, place)


def _better(
    writer: StageWriter, relation: str, new: Sequence[Any], old: Sequence[Any], may_precede: bool
) -> list[Item]:
    """Of two values with their positions. The new one comes later, unless it `may_precede`."""
    do = writer.do

    def beats(x: Any, y: Any) -> Item:
        if x.dtype not in ir.FLOATS:
            return do(relation, x, y)
        return do("and", do("not", do("le" if relation == "gt" else "ge", x, y)), do("eq", y, y))

    wins = beats(new[0], old[0])
    if may_precede:
        wins = do("or", wins, do("and", do("not", beats(old[0], new[0])), do("lt", new[1], old[1])))
    return [do("select", wins, *pair) for pair in zip(new, old, strict=True)]


def _partial_searches(
    memory: Memory, eqn: Eqn, entry: Entry, length: int, width: int, is_dealt: bool
) -> Entry:
    """Searches every `width`-th entry from each start, and returns how to read the winners."""
    (operand,), (result,), relation = eqn.invars, eqn.outvars, _combiner(eqn)
    model = Place.scratch(result, memory.lanes)
    strides, size = (*(stride * width for stride in model.strides), 1), model.buffer.size * width
    places = [
        Place(ir.Buffer(aval_of(x).dtype, size, lanes=model.buffer.lanes), strides, (0,))
        for x in (operand, result)
    ]
    with memory.stage() as writer:
        index, slot = writer.over(result), writer.axis(width)

        def compare(start: Affine, *best: Item) -> list[Item]:
            return _better(writer, relation, entry(writer, index, start + slot), best, is_dealt)

        best = writer.fold(
            (length // width - 1,),
            lambda at, *best: compare((at[0] + 1) * width, *best),
            entry(writer, index, slot),
            1,
        )
        if length % width:  # a last run overlaps the one before it
            best = compare(Affine(length - width), *best)
        for place, item in zip(places, best, strict=True):
            writer.store(place, (*index, slot), item)
    return lambda writer, index, at: [writer.load(place, (*index, at)) for place in places]


def running_total(memory: Memory, eqn: Eqn) -> None:
    (operand,), (result,), axis = eqn.invars, eqn.outvars, eqn.params["axis"]
    op, length = _combiner(eqn), shape_of(result)[axis]
    place, dtype = memory.allocate(result), _accumulator(result)
    with memory.stage() as writer:
        index = writer.over(result, {axis: Affine()})

        def advance(at: Index, total: Item) -> list[Item]:
            position = at[0] * -1 + (length - 1) if eqn.params["reverse"] else at[0]
            here = (*index[:axis], position, *index[axis + 1 :])
            total = writer.do(op, total, writer.do.convert(writer.evaluate(operand, here), dtype))
            writer.store(place, here, writer.do.convert(total, aval_of(result).dtype))
            return [total]

        writer.fold((length,), advance, [_identity(op, dtype)])
    memory.bind(result, place)
