"""Whether one equation is another with fewer positions along an independent axis.

If so, the wider one gives the narrower one's results on operands that are padded at the end.
"""

from collections.abc import Iterator, Sequence

from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Literal, aval_of
from cliffless.jaxpr import axes
from cliffless.jaxpr.atoms import is_array, shape_of
from cliffless.jaxpr.compare import Mismatch, Structure, require
from cliffless.jaxpr.ops import op_of
from cliffless.jaxpr.primitives import called_jaxpr

_SIZES = {"shape", "new_sizes", "limit_indices", "slice_sizes"}  # which the result's shape implies


def is_narrower(narrow: Eqn, wide: Eqn) -> bool:
    try:
        _Comparison().eqns(narrow, wide)
    except Mismatch:
        return False
    return True


def _pairs(narrow: Sequence[Atom], wide: Sequence[Atom]) -> list[tuple[Atom, Atom]]:
    require(len(narrow) == len(wide))
    return list(zip(narrow, wide, strict=True))


class _Comparison:
    def __init__(self) -> None:
        self._structure = Structure()
        self._sizes: tuple[int, int] | None = None

    def eqns(self, narrow: Eqn, wide: Eqn) -> None:
        require(narrow.primitive is wide.primitive and narrow.ctx == wide.ctx and not wide.effects)
        operands = [self._axis(*pair) for pair in _pairs(narrow.invars, wide.invars)]
        results = [self._axis(*pair) for pair in _pairs(narrow.outvars, wide.outvars)]
        if all(axis is None for axis in (*operands, *results)):
            require(self._structure.operation(narrow) == self._structure.operation(wide))
        elif wide.primitive.name == "scan":
            self._parameters(narrow, wide, {"jaxpr"})
            self._bodies(narrow.params["jaxpr"], wide.params["jaxpr"])
        elif (one := called_jaxpr(narrow)) and (other := called_jaxpr(wide)):
            self._bodies(one, other)
        else:
            self._parameters(narrow, wide, _SIZES)
            for eqn in (narrow, wide):  # a link may depend on two sizes being equal
                _require_independence(eqn, operands, results)

    def _axis(self, narrow: Atom, wide: Atom) -> int | None:
        """The axis along which they differ, if any."""
        require(is_array(narrow) and is_array(wide))
        require(aval_of(narrow).dtype == aval_of(wide).dtype)
        require(len(shape_of(narrow)) == len(shape_of(wide)))
        sizes = list(zip(shape_of(narrow), shape_of(wide), strict=True))
        differing = [axis for axis, (n, m) in enumerate(sizes) if n != m]
        for axis in differing:
            self._sizes = self._sizes or sizes[axis]
            require(sizes[axis] == self._sizes and 1 < sizes[axis][0] < sizes[axis][1])
        require(len(differing) <= 1)
        return differing[0] if differing else None

    def _parameters(self, narrow: Eqn, wide: Eqn, ignored: set[str]) -> None:
        one, other = (
            self._structure.parameter(
                [item for item in eqn.params.items() if item[0] not in ignored]
            )
            for eqn in (narrow, wide)
        )
        require(one == other)

    def _bodies(self, narrow: Jaxpr, wide: Jaxpr) -> None:
        require(len(narrow.eqns) == len(wide.eqns))
        one, other = (list(jaxprs.constants_of(each).values()) for each in (narrow, wide))
        require(self._structure.parameter(one) == self._structure.parameter(other))
        partner = dict(_pairs([*narrow.constvars, *narrow.invars], [*wide.constvars, *wide.invars]))

        def require_same_values(pairs: list[tuple[Atom, Atom]]) -> None:
            for x, y in pairs:
                if isinstance(x, Literal) and isinstance(y, Literal):
                    require(self._structure.literal(x) == self._structure.literal(y))
                else:
                    require(not isinstance(x, Literal) and partner[x] is y)

        for small, large in zip(narrow.eqns, wide.eqns, strict=True):
            require_same_values(_pairs(small.invars, large.invars))
            self.eqns(small, large)
            partner.update(_pairs(small.outvars, large.outvars))
        require_same_values(_pairs(narrow.outvars, wide.outvars))


def _require_independence(eqn: Eqn, operands: list[int | None], results: list[int | None]) -> None:
    """Each position of a result needs only that position of the operands that differ."""
    for result, axis in zip(eqn.outvars, results, strict=True):
        links = {link.operand: link for link in _links(eqn, result)}
        require(axis is not None and (links or eqn.primitive.name == "iota"))
        for position, own in enumerate(operands):
            link = links.get(position)
            if own is not None:
                require(link and link.kept.get(own) == axis)
            elif shape := shape_of(eqn.invars[position]):
                along = {**link.kept, **link.shifted}.items() if link else ()
                require(link and link.spreads and all(shape[a] == 1 for a, b in along if b == axis))


def _links(eqn: Eqn, result: jaxprs.Var) -> Iterator[axes.Link]:
    if eqn.primitive.name == "triangular_solve":
        *batch, rows, columns = range(len(shape_of(result)))
        free = columns if eqn.params["left_side"] else rows
        yield axes.Link(0, {axis: axis for axis in batch}, spreads=True)
        yield axes.Link(1, {axis: axis for axis in (*batch, free)})
    elif rule := op_of(eqn).axes:
        yield from rule(eqn, result)
