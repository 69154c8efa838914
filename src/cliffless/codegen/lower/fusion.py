"""Which arrays of a body get a stage of their own. The rest are computed where they are used."""

import math
from collections import defaultdict

from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.program import Body, Update, is_on_demand, kind_of, name_of
from cliffless.compat.jaxprs import Atom, Eqn, Var
from cliffless.jaxpr.atoms import size_of
from cliffless.jaxpr.dataflow import variables
from cliffless.jaxpr.ops import ARITHMETIC, ELEMENTWISE, IDENTITIES, JOINS, VIEWS, Kind

_FREE = VIEWS | IDENTITIES | {"iota", "dynamic_slice", "random_wrap"}
_FEWEST_FUSED_TERMS = 64  # fewer are computed faster as one vector than term by term


def stored_in(body: Body, lanes: Lanes) -> set[Var]:
    """The arrays to store: those that would otherwise be computed more than once."""

    def size(var: Atom) -> int:
        return math.prod(lanes.own_shape(var))

    # For each array, the ways in which its elements are asked for. None stands for many ways.
    asks: defaultdict[Var, set[object]] = defaultdict(set)
    is_one_stage = all(size(result) <= 1 for result in body.results)  # see `Memory.write_all`
    for position, result in enumerate(body.results):
        if isinstance(result, Var):
            asks[result].add(0 if is_one_stage else position)
    constants: set[Var] = set()  # LLVM folds them, unless they pass through memory
    for node in body.nodes:
        is_simple = name_of(node) in ARITHMETIC or name_of(node) == "broadcast_in_dim"
        if is_simple and all(
            x in constants if isinstance(x, Var) else size_of(x) == 1 for x in node.invars
        ):
            constants.update(node.outvars)
    stored: set[Var] = set()
    for node in reversed(body.nodes):
        name = name_of(node)
        ways: set[object] = {None}
        if is_lookup := isinstance(node, Eqn) and is_on_demand(node):
            result = node.outvars[0]
            ways = {way for var in node.outvars for way in asks[var]}
            is_free = name in _FREE or result in lanes.recomputed or result in constants
            if not is_free and (len(ways) > 1 or None in ways):
                stored.add(result)
                ways = {result}
            if name not in ELEMENTWISE:
                ways = {way if way is None else (way, node) for way in ways}
        elif (
            isinstance(node, Update)
            or name in JOINS
            or (kind_of(node) is Kind.REDUCTION and size(node.invars[0]) >= _FEWEST_FUSED_TERMS)
        ):
            ways = {node}
        for var in variables(node.invars):
            # A broadcast repeats elements, and a part is computed faster with the rest.
            asks[var] |= {None} if is_lookup and size(var) != size(result) else ways
    return stored
