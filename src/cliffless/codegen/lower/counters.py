"""Integers that follow from the loops' counters alone, as the `i - 1` of a `fori_loop` does.

As affine functions they need no clamping, and a GPU can load ahead at the addresses that they give.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from cliffless.codegen.ir import Affine, Axis
from cliffless.codegen.lower.program import Body, Loop, Node, name_of
from cliffless.compat.jaxprs import Atom, Eqn, Literal, Var, aval_of
from cliffless.jaxpr.atoms import literal_value, shape_of
from cliffless.jaxpr.dataflow import variables


def carried_counters(
    loop: Loop, counter: Axis, known: Mapping[Var, Affine]
) -> Iterator[tuple[Var, Affine]]:
    """The carries that start from a known value and gain a constant at each step."""
    for carry, initial, step in _stepped_carries(loop):
        start, gain = _affine(initial, known), _affine(step.invars[1], {})
        if start is not None and gain is not None:
            sign = 1 if name_of(step) == "add" else -1
            value = start + Affine.of(counter) * (sign * gain.offset)
            if _fits(value, carry):
                yield carry, value


def tested_ranges(loop: Loop) -> Iterator[tuple[Var, range]]:
    """For a while loop: the carries that count up by one to a limit, and their values in the body.

    The test keeps each below its limit, so adding one cannot wrap.
    """
    assert loop.test is not None
    limits = dict(_upper_limits(loop.test))
    for carry, initial, step in _stepped_carries(loop):
        if carry in limits and name_of(step) == "add":
            match _affine(initial, {}), _affine(step.invars[1], {}):
                case Affine(first), Affine(1):
                    yield carry, range(first, limits[carry])


def _stepped_carries(loop: Loop) -> Iterator[tuple[Var, Atom, Node]]:
    """Each carry that is only added to or subtracted from, its first value, and that operation."""
    makers = {node.outvars[0]: node for node in loop.body.nodes if name_of(node) in ("add", "sub")}
    for carry, initial, result in zip(loop.carries, loop.initial, loop.body.results, strict=False):
        step = makers.get(result) if isinstance(result, Var) else None
        if step is not None and step.invars[0] is carry:
            yield carry, initial, step


def _upper_limits(test: Body) -> Iterator[tuple[Var, int]]:
    """The variables that are below a constant whenever the test holds."""
    makers = {var: node for node in test.nodes for var in node.outvars}
    needed = [] if shape_of(test.results[0]) else variables(test.results)
    for var in needed:  # it grows meanwhile
        if name_of(makers.get(var)) == "and":
            needed += variables(makers[var].invars)
        elif name_of(makers.get(var)) == "lt":
            tested, limit = makers[var].invars
            if isinstance(tested, Var) and (bound := _affine(limit, {})) is not None:
                yield tested, bound.offset


def followed(eqn: Eqn, known: Mapping[Var, Affine]) -> Affine | None:
    """The result, if it is one too. A comparison is 0 or 1 if it is the same at every step."""
    if not known or not _is_whole_number(eqn.outvars[0]):
        return None
    value = None
    match eqn.primitive.name, [_affine(operand, known) for operand in eqn.invars]:
        case "add", [Affine() as x, Affine() as y]:
            value = x + y
        case "sub", [Affine() as x, Affine() as y]:
            value = x + y * -1
        case "mul", [Affine() as x, Affine(factor, ())] | [Affine(factor, ()), Affine() as x]:
            value = x * factor
        case "convert_element_type", [Affine() as x] if aval_of(eqn.outvars[0]).dtype.kind != "b":
            value = x
        case "lt", [Affine() as x, Affine() as y]:
            least, most = (x + y * -1).bounds()
            value = Affine(1) if most < 0 else Affine(0) if least >= 0 else None
        case "select_n", [Affine(choice, ()), *cases] if 0 <= choice < len(cases):
            value = cases[choice]
    return value if value is not None and _fits(value, eqn.outvars[0]) else None


def _is_whole_number(atom: Atom) -> bool:
    return not shape_of(atom) and getattr(aval_of(atom).dtype, "kind", "f") in "biu"


def _affine(atom: Atom, known: Mapping[Var, Affine]) -> Affine | None:
    if isinstance(atom, Literal):
        return Affine(int(literal_value(atom))) if _is_whole_number(atom) else None
    return known.get(atom)


def _fits(value: Affine, var: Var) -> bool:
    """Otherwise the program's own arithmetic would wrap."""
    (least, most), dtype = value.bounds(), aval_of(var).dtype
    if dtype.kind == "b":
        return least == most and most in (0, 1)
    return max(np.iinfo(dtype).min, -(2**31)) <= least and most <= min(np.iinfo(dtype).max, 2**31)
