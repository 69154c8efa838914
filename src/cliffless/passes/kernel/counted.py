"""A while loop that only counts up to a constant, as the scan that it is."""

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Literal, Var, aval_of
from cliffless.jaxpr.atoms import shape_of
from cliffless.jaxpr.dataflow import producers
from cliffless.jaxpr.values import Values


def as_a_scan(loop: Eqn, around: Values) -> Eqn:
    """The scan, if the test is `i < limit` and each step adds 1 to `i`. Otherwise the loop."""
    if loop.primitive.name != "while" or loop.params["cond_jaxpr"].effects:
        return loop
    test, step = loop.params["cond_jaxpr"], loop.params["body_jaxpr"]
    tests, steps = loop.params["cond_nconsts"], loop.params["body_nconsts"]
    invariants, initial = loop.invars[tests : tests + steps], loop.invars[tests + steps :]
    given = dict(zip(test.invars, [*loop.invars[:tests], *initial], strict=True))
    if (compared := _operands_of(test, test.outvars[0], "lt")) is None:
        return loop
    (counter, limit), carries = compared, test.invars[tests:]
    position = next((i for i, carry in enumerate(carries) if carry is counter), None)
    if position is None or shape_of(counter) or any(limit is carry for carry in carries):
        return loop
    added = _operands_of(step, step.outvars[position], "add")
    if added is None or added[0] is not step.invars[steps + position]:
        return loop
    outer = initial[position], limit if isinstance(limit, Literal) else given.get(limit, limit)
    first, last, gain = (around.constant(atom) for atom in (*outer, added[1]))
    if first is None or last is None or gain != 1 or aval_of(counter).dtype == bool:
        return loop
    length, operands = max(0, int(last) - int(first)), (invariants, initial, ())
    return jaxprs.scan_eqn(step, operands, loop.outvars, length=length, reverse=False, like=loop)


def _operands_of(jaxpr: Jaxpr, result: Atom, primitive: str) -> list[Atom] | None:
    eqn = producers(jaxpr.eqns).get(result) if isinstance(result, Var) else None
    return eqn.invars if eqn is not None and eqn.primitive.name == primitive else None
