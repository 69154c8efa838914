"""Calls of routines, whose operands and results are dense arrays in memory."""

import math
from collections.abc import Sequence

import numpy as np

from cliffless.codegen import ir
from cliffless.codegen.lower.memory import Memory
from cliffless.codegen.lower.places import Place
from cliffless.codegen.lower.program import Call
from cliffless.compat.jaxprs import Atom, Eqn, aval_of
from cliffless.compat.kernel_call import routine_p
from cliffless.compat.lowerings import CALLBACK_TARGET, ordered_effects
from cliffless.decompositions.routines import SORT
from cliffless.jaxpr.atoms import bytes_of, shape_of
from cliffless.perf import xla
from cliffless.perf.machine import Usage, machine_for

_TOKEN = ir.Array(None, ir.Affine(), None, ())
_DOUBT = 1.15  # so that a loop stays with XLA if its steps are nearly all such calls


def call(memory: Memory, node: Call) -> None:
    """Writes the call, in a loop over each batch axis that is not one of lanes."""
    eqn, batch = node.eqn, node.eqn.params.get("batch", 0)
    places = [memory.own(_dense(memory, eqn, var)) for var in eqn.outvars]
    given = [_operand(memory, eqn, position, places) for position in range(len(eqn.invars))]
    counters = (
        [ir.Axis(size) for size in memory.lanes.own_shape(eqn.invars[0])[:batch]] if batch else []
    )
    index = [ir.Affine.of(counter) * (counter.extent > 1) for counter in counters]

    def array(place: Place, atom: Atom) -> ir.Array:
        dtype = aval_of(
            atom
        ).dtype  # only our own handlers are given keys, and they ask for no type
        dtype = dtype if isinstance(dtype, np.dtype) else place.buffer.dtype
        return ir.Array(place.buffer, place.address(index), dtype, shape_of(atom)[batch:])

    operands, results = (*map(array, given, eqn.invars),), (*map(array, places, eqn.outvars),)
    statement: ir.Statement
    if node.index is not None:
        statement = _exit(memory, node.eqn, node.index, operands, results)
    else:
        target, attributes = eqn.params["target"], dict(eqn.params["attributes"])
        calls = math.prod(shape_of(eqn.invars[0])[:batch]) if batch else 1
        statement = ir.Call(target, operands, results, attributes, _usage(node) * (1 / calls))
    for counter in reversed(counters):
        statement = ir.Loop(counter, (), (statement,)) if counter.extent > 1 else statement
    memory.statements.append(statement)
    for var, place in zip(eqn.outvars, places, strict=True):
        memory.bind(var, place)


def _dense(memory: Memory, eqn: Eqn, atom: Atom) -> Place:
    batch, rank = eqn.params.get("batch", 0), len(shape_of(atom))
    own = range(batch, rank)[:: -1 if eqn.primitive is routine_p else 1]
    return Place.dense(atom, memory.lanes, [*range(batch), *own])


def _operand(memory: Memory, eqn: Eqn, position: int, results: Sequence[Place]) -> Place:
    """Where the routine finds it: in the result that overwrites it, where it is, or in a copy."""
    atom, overwritten = eqn.invars[position], dict(eqn.params.get("in_place", ())).get(position)
    place = _dense(memory, eqn, atom) if overwritten is None else results[overwritten]
    if overwritten is None and (own := memory.place_of(atom)) and place.is_laid_out_like(own):
        return own
    memory.write(place, atom)
    return place


def _exit(
    memory: Memory, eqn: Eqn, index: Eqn, operands: Sequence[ir.Array], results: Sequence[ir.Array]
) -> ir.Call:
    """The call of a callback, whose results are as `register_callback` makes them."""
    words = memory.stored(index.outvars[0]).buffer
    number = ir.Array(words, ir.Affine(), np.dtype(np.uint64), ())
    token = [_TOKEN] * len(ordered_effects(eqn))
    flat = (x._replace(shape=(math.prod(x.shape),)) for x in results if all(x.shape))
    arrays = (*token, *operands), (*token, *flat)
    return ir.Call(CALLBACK_TARGET, *arrays, {"index": number}, Usage(), is_exit=True)


def _usage(node: Call) -> Usage:
    """For the whole batch. A handler takes about as long as when XLA calls it."""
    if node.eqn.params["target"] != SORT:
        return xla.usage_of(node.written, machine_for("cpu")) * _DOUBT
    (rows,) = node.eqn.invars
    return Usage({"kernel sorted byte": bytes_of(rows) * math.log2(shape_of(rows)[-1])})
