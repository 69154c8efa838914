"""What a loop is expected to take as XLA runs it on a GPU: some launches at every step."""

from collections.abc import Sequence

from cliffless.codegen.ir import ASSUMED_TRIPS
from cliffless.codegen.lower.fusion import is_on_demand
from cliffless.codegen.lower.program import Body, Branching, Loop, Node, name_of
from cliffless.compat.jaxprs import Eqn
from cliffless.decompositions.expansions import LINEAR_ALGEBRA
from cliffless.jaxpr.atoms import bytes_of, size_of
from cliffless.jaxpr.dataflow import variables
from cliffless.jaxpr.ops import JOINS
from cliffless.jaxpr.primitives import sides_of

_LAUNCH_SECONDS, _LAUNCHES_PER_TRIP = 2e-6, 3
_OPERATION_SECONDS = 5e-9  # in a fusion, each waits for the one before
_HOST_SECONDS = 8e-6  # to read a predicate back
_BYTES_PER_SECOND, _MULTIPLIES_PER_SECOND, _ELEMENTS_PER_SECOND = 2e12, 30e12, 5e12


def seconds_of(body: Body, expanded: Sequence[Eqn], unroll: int) -> float:
    """`body` ends with the loop, whose steps make the `expanded` calls."""
    *_, loop = body.nodes
    assert isinstance(loop, Loop)
    calls = sum(eqn.primitive.name in LINEAR_ALGEBRA for eqn in expanded)
    return _loop(loop, unroll or loop.length) + _trips(loop) * calls * _LAUNCH_SECONDS


def _trips(loop: Loop) -> int:
    return loop.length if loop.test is None else ASSUMED_TRIPS


def _loop(loop: Loop, unroll: int = 1) -> float:
    stacked = len(loop.outvars) - len(loop.carries)
    step = (_LAUNCHES_PER_TRIP + stacked) * _LAUNCH_SECONDS / unroll + _HOST_SECONDS * (
        loop.test is not None
    )
    step += sum(_node(node) for body in loop.bodies for node in body.nodes)
    written = {var for node in loop.body.nodes if isinstance(node, Eqn) for var in node.outvars}
    moved = [*loop.rows, *written.intersection(variables(loop.body.results))]
    return _trips(loop) * (step + sum(map(bytes_of, moved)) / _BYTES_PER_SECOND)


def _node(node: Node) -> float:
    if isinstance(node, Loop):
        return _loop(node)
    if isinstance(node, Branching):
        return _HOST_SECONDS + min(sum(map(_node, body.nodes)) for body in node.bodies)
    if not isinstance(node, Eqn):
        return _LAUNCH_SECONDS
    if name_of(node) == "dot_general":
        multiplies = size_of(node.outvars[0]) * sides_of(node).terms
        return 2 * _LAUNCH_SECONDS + multiplies / _MULTIPLIES_PER_SECOND
    fuses = is_on_demand(node) or name_of(node) in (*JOINS, "reshape")
    return (_OPERATION_SECONDS if fuses else _LAUNCH_SECONDS) + size_of(
        node.outvars[0]
    ) / _ELEMENTS_PER_SECOND
