"""Which arrays of a body get a stage of their own. The rest are computed where they are used."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection

from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.program import (
    Body,
    Branching,
    Loop,
    Update,
    every_node,
    is_on_demand,
    kind_of,
    name_of,
)
from cliffless.codegen.unrolling import LONG, short_axis
from cliffless.compat.jaxprs import Atom, Eqn, Var
from cliffless.jaxpr.atoms import shape_of, size_of
from cliffless.jaxpr.dataflow import variables
from cliffless.jaxpr.ops import ARITHMETIC, ELEMENTWISE, IDENTITIES, JOINS, VIEWS, Kind

_FREE = VIEWS | IDENTITIES | {"iota", "dynamic_slice", "random_wrap", "cliffless_strided"}
_KEEP_ORDER = {"broadcast_in_dim", "reshape", "slice", "squeeze"}  # if the long axes stay whole
_FEWEST_RECOMPUTED = 1024
_FEWEST_FUSED_TERMS = 64  # fewer are computed faster as one vector than term by term


def loose_indices(body: Body) -> set[Eqn]:
    """The joins of an index's components, if only gathers and scatters read it, and so by parts."""
    nodes, read = list(every_node(body.nodes)), set(variables(body.results))
    for node in nodes:
        if isinstance(node, Loop | Branching):
            given = [*node.initial, *node.sequences] if isinstance(node, Loop) else []
            read.update(variables([*given, *(x for inner in node.bodies for x in inner.results)]))
        else:
            name = name_of(node.eqn if isinstance(node, Update) else node)
            index = 1 if name.startswith(("gather", "scatter")) else None
            read.update(variables(x for i, x in enumerate(node.invars) if i != index))
    return {
        node
        for node in nodes
        if isinstance(node, Eqn) and name_of(node) == "concatenate" and node.outvars[0] not in read
        if all(shape_of(part)[node.params["dimension"] :] == (1,) for part in node.invars)
    }


def stored_in(body: Body, lanes: Lanes, indices: Collection[Eqn]) -> set[Var]:
    """The arrays to store: those that would otherwise be computed more than once."""

    @functools.cache
    def long_size(var: Var) -> int:
        """A stage writes out a short axis, so what its positions share is computed once."""
        shape = lanes.own_shape(var)
        return math.prod(n for a, n in enumerate(shape) if a != short_axis(shape))

    def size(var: Atom) -> int:
        return math.prod(lanes.own_shape(var))

    whole = size_of if lanes.is_a_map else size
    fewest_terms = 0 if lanes.fill_vectors else _FEWEST_FUSED_TERMS

    # For each array, the ways in which its elements are asked for. None stands for many ways.
    asks: defaultdict[Var, set[object]] = defaultdict(set)
    is_one_stage = all(size(result) <= 1 for result in body.results)  # see `Memory.write_all`
    for position, result in enumerate(body.results):
        if isinstance(result, Var):
            asks[result].add(0 if is_one_stage else position)
    constants: set[Var] = set()  # LLVM folds them, unless they pass through memory
    outer: set[Var] = set()  # one operation on smaller arrays, as the differences of all pairs are
    for node in body.nodes:
        if name_of(node) in ARITHMETIC or name_of(node) == "broadcast_in_dim":
            arrays, (result,) = variables(node.invars), node.outvars
            if all(x in constants if isinstance(x, Var) else size_of(x) == 1 for x in node.invars):
                constants.add(result)
            if whole(result) >= _FEWEST_RECOMPUTED and all(
                whole(x) * LONG <= whole(result) for x in arrays
            ):
                outer.add(result)
    stored: set[Var] = set()
    fusing = (Kind.REDUCTION, Kind.SEARCH) if lanes.is_a_map else (Kind.REDUCTION,)
    for node in reversed(body.nodes):
        name, is_lookup = name_of(node), is_on_demand(node) or node in indices
        ways: set[object] = {None}
        if is_lookup:
            result = node.outvars[0]
            ways = {way for var in node.outvars for way in asks[var]}
            is_free = name in _FREE or node in indices or result in lanes.recomputed
            is_free |= result in constants or result in outer
            if not is_free and (len(ways) > 1 or None in ways):
                stored.add(result)
                ways = {result}
            if name not in ELEMENTWISE and name not in _KEEP_ORDER:
                ways = {way if way is None else (way, node) for way in ways}
        elif isinstance(node, Update) or (
            kind_of(node) in fusing and size(node.invars[0]) >= fewest_terms
        ):
            ways = {node}
        for position, var in enumerate(variables(node.invars)):
            # A broadcast repeats elements, and a part is computed faster with the rest.
            is_uneven = is_lookup and long_size(var) != long_size(node.outvars[0])
            own = (
                {(node, position)} if name in JOINS and not is_lookup else ways
            )  # a stage for each
            asks[var] |= {None} if is_uneven and node not in indices else own
    return stored
