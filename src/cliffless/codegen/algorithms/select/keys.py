"""What a selection kernel is asked for, on any target.

Each row has `length` *items*. An item is its keys followed by its position, so no two are equal
and ties need no special care. The kernel writes the position of the item at each wanted rank.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cliffless.codegen import ir
from cliffless.codegen.lower import views
from cliffless.codegen.lower.elements import Elements, Inputs
from cliffless.compat.jaxprs import Atom, Eqn, Var
from cliffless.jaxpr.atoms import shape_of


@dataclass(frozen=True)
class Keys:
    """A scalar program that gives the int32 keys of one item, the most significant first.

    Axes of size 1 are left out of `before` and `after`, which lie around the sorted axis.
    """

    inputs: tuple[ir.Buffer, ...]
    before: tuple[ir.Axis, ...]
    position: ir.Axis
    after: tuple[ir.Axis, ...]
    body: tuple[ir.Statement, ...]
    values: tuple[ir.Operand, ...]

    @property
    def batch(self) -> tuple[ir.Axis, ...]:
        return (*self.before, *self.after)

    @property
    def rows(self) -> int:
        return math.prod(axis.extent for axis in self.batch)

    @property
    def length(self) -> int:
        return self.position.extent


@dataclass(frozen=True)
class Wanted:
    """What is known of the ranks, which are the kernel's last operand. All must be in range.

    Attributes:
        count: How many there are for each row.
        low, high: None lies outside these, inclusive.
        per_row: The operand is (count, rows). Otherwise all rows share one list.
        ascending: They are already in order.
    """

    count: int
    low: int
    high: int
    per_row: bool
    ascending: bool


def translate(
    keys: Sequence[Atom], axis: int, absorbed: Mapping[Var, Eqn]
) -> tuple[Keys, list[Atom]]:
    """The program for these arrays of keys, and the atoms that it reads."""
    shape, inputs = shape_of(keys[0]), Inputs()
    before = tuple(map(ir.Axis, views.without_unit_axes(shape[:axis])))
    after = tuple(map(ir.Axis, views.without_unit_axes(shape[axis + 1 :])))
    position = ir.Axis(shape[axis])
    index = views.with_unit_axes([ir.Affine.of(a) for a in (*before, position, *after)], shape)
    elements = Elements(absorbed, inputs)
    values = tuple(elements.evaluate(key, index) for key in keys)
    body = tuple(elements.statements)
    return Keys(inputs.buffers, before, position, after, body, values), inputs.atoms
