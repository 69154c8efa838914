"""One application of a scan's function, at some level of its tree."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from cliffless.compat.jaxprs import Atom, Eqn, Literal, Var, aval_of
from cliffless.jaxpr.atoms import identity_of, resized, shape_of
from cliffless.jaxpr.compare import require
from cliffless.jaxpr.ops import VIEWS, Kind, op_of

_SHAPES = "shape", "new_sizes", "limit_indices"


class Leaf(NamedTuple):
    """An early or a late argument of the function: a `value` that is part of the `source`."""

    is_late: bool
    source: Var
    value: Var
    axis: int | None = None  # the scanned one


class Instance:
    """Reads expressions back to their leaves.

    `made` has the equations that may belong to it. Forms are numbered in `forms`, which instances
    share, so that equal expressions get one number whatever their length along the scanned axis.
    """

    def __init__(
        self,
        made: Mapping[Var, Eqn],
        leaf_of: Callable[[Var], Leaf | None],
        forms: dict[Hashable, int],
    ) -> None:
        self._made, self._leaf_of, self._forms = made, leaf_of, forms

    def form(self, root: Atom, axis: int, is_exact: bool) -> tuple[int, list[Leaf]]:
        """The expression's number, and its leaves in the order in which it meets them.

        An exact form shows that each position is computed by itself. JAX writes other views and
        products for one position alone, so such a level is compared by an inexact one.
        """
        leaves: dict[Leaf, int] = {}
        known: dict[tuple[Var, int | None], int] = {}

        def visit(atom: Atom, axis: int | None) -> int:
            if isinstance(atom, Literal):
                require(axis is None)
                return self._number(identity_of(atom))
            if (atom, axis) not in known:
                known[atom, axis] = self._number(described(atom, axis))
            return known[atom, axis]

        def described(var: Var, axis: int | None) -> Hashable:
            if (leaf := self._leaf_of(var)) is not None:
                require(not is_exact or axis == leaf.axis)
                return leaf.is_late, leaves.setdefault(leaf, len(leaves))
            if (eqn := self._made.get(var)) is None:
                require(axis is None)
                return var
            require(not eqn.effects)
            if not is_exact:
                operands = [visit(x, None) for x in eqn.invars]
                return (
                    _Same(operands[0])
                    if eqn.primitive.name in VIEWS
                    else (eqn.primitive, *operands)
                )
            operands = list(map(visit, eqn.invars, operand_axes(eqn, var, axis)))
            params = tuple(narrowed(eqn, axis).items())
            return (
                eqn.primitive,
                params,
                eqn.outvars.index(var),
                aval_of(var).dtype,
                axis,
                *operands,
            )

        return visit(root, axis if is_exact else None), list(leaves)

    def _number(self, key: Hashable) -> int:
        return (
            key.number if isinstance(key, _Same) else self._forms.setdefault(key, len(self._forms))
        )

    def for_one_position(
        self, roots: Mapping[Var, int], arguments: Mapping[tuple[bool, Var], Var]
    ) -> tuple[list[Eqn], list[Atom]]:
        """The expressions for one position, on an argument for each side and source."""
        eqns, known = list[Eqn](), dict[tuple[Var, int | None], Var]()

        def copied(atom: Atom, axis: int | None) -> Atom:
            if isinstance(atom, Literal) or (axis is None and atom not in self._made):
                return atom
            if (leaf := self._leaf_of(atom)) is not None:
                return arguments[leaf[:2]]
            if (atom, axis) not in known:
                eqn = self._made[atom]
                operands = list(map(copied, eqn.invars, operand_axes(eqn, atom, axis)))
                results = [resized(var, with_size(shape_of(var), axis, 1)) for var in eqn.outvars]
                eqns.append(
                    eqn.replace(invars=operands, outvars=results, params=narrowed(eqn, axis))
                )
                known.update(zip(((var, axis) for var in eqn.outvars), results, strict=True))
            return known[atom, axis]

        return eqns, [*map(copied, roots, roots.values())]


class _Same(NamedTuple):
    number: int


def with_size(shape: Sequence[int], axis: int | None, *sizes: int) -> tuple[int, ...]:
    """The shape with these sizes in the place of that axis, if there is one."""
    return tuple(shape) if axis is None else (*shape[:axis], *sizes, *shape[axis + 1 :])


def operand_axes(eqn: Eqn, result: Var, axis: int | None) -> list[int | None]:
    """Which axis of each operand is this one of the result. None where it does not vary."""
    axes: list[int | None] = [None] * len(eqn.invars)
    if axis is None:
        return axes
    op, length = op_of(eqn), shape_of(result)[axis]
    require(op.axes is not None and op.kind is not Kind.LOOKUP)
    for link in op.axes(eqn, result) if op.axes else ():
        own = next((a for a, target in link.kept.items() if target == axis), None)
        if own is not None and shape_of(eqn.invars[link.operand])[own] == length:
            axes[link.operand] = own
        else:
            require(link.spreads and axis not in link.shifted.values())
    return axes


def narrowed(eqn: Eqn, axis: int | None) -> dict[str, Any]:
    """Its parameters for one position along that axis of its result."""
    params = dict(eqn.params)
    for name in params.keys() & _SHAPES:
        params[name] = with_size(params[name], axis, 1)
    return params
