"""Calls of FFI handlers, whose operands and results are dense arrays in memory."""

import numpy as np

from cliffless.codegen import ir
from cliffless.codegen.lower.memory import Memory
from cliffless.codegen.lower.places import Place
from cliffless.codegen.lower.program import Call
from cliffless.compat.jaxprs import Atom, aval_of
from cliffless.compat.kernel_call import routine_p
from cliffless.compat.lowerings import CALLBACK_TARGET, ordered_effects
from cliffless.jaxpr.atoms import shape_of


def call(memory: Memory, node: Call) -> None:
    """Writes the call, in a loop over each batch axis that is not one of lanes."""
    eqn, params = node.eqn, node.eqn.params
    is_routine, batch = eqn.primitive is routine_p, params.get("batch", 0)

    def dense(atom: Atom) -> Place:
        rank = len(shape_of(atom))
        order = [*range(batch), *range(batch, rank)[:: -1 if is_routine else 1]]
        return Place.dense(atom, memory.lanes, order)

    results = [memory.own(dense(var)) for var in eqn.outvars]
    operands, in_place = [], dict(params.get("in_place", ()))
    for position, atom in enumerate(eqn.invars):
        if position in in_place:
            place = results[in_place[position]]
        elif not (place := dense(atom)).is_laid_out_like(given := memory.place_of(atom)):
            given = None
        if position in in_place or given is None:
            memory.write(given := place, atom)
        operands.append(given)

    sizes = memory.lanes.own_shape(eqn.invars[0])[:batch] if batch else ()
    counters = list(map(ir.Axis, sizes))
    index = [ir.Affine.of(counter) * (counter.extent > 1) for counter in counters]

    def arrays(places: list[Place], atoms: list[Atom]) -> tuple[ir.Array, ...]:
        token = [ir.Array(None, ir.Affine(), None, ())] * bool(ordered_effects(eqn))
        return *token, *(
            ir.Array(place.buffer, place.address(index), _dtype(place, x), shape_of(x)[batch:])
            for place, x in zip(places, atoms, strict=True)
        )

    if node.index is None:
        target, attributes = params["target"], dict(params["attributes"])
    else:
        words = memory.stored(node.index.outvars[0]).buffer
        number = ir.Array(words, ir.Affine(), np.dtype(np.uint64), ())
        target, attributes = CALLBACK_TARGET, {"index": number}
    given_and_made = arrays(operands, eqn.invars), arrays(results, [*eqn.outvars])
    statement: ir.Statement = ir.Call(target, *given_and_made, attributes, node.index is not None)
    for counter in reversed(counters):
        statement = ir.Loop(counter, (), (statement,)) if counter.extent > 1 else statement
    memory.statements.append(statement)
    for var, place in zip(eqn.outvars, results, strict=True):
        memory.bind(var, place)


def _dtype(place: Place, atom: Atom) -> np.dtype:
    """Only our own handlers are given keys, and they ask for no type."""
    dtype = aval_of(atom).dtype
    return dtype if isinstance(dtype, np.dtype) else place.buffer.dtype
