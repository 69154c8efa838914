"""What a selection kernel is asked for, on any target.

Each row has `length` *items*. An item is its keys followed by its position, so no two are equal
and ties need no special care. The kernel writes the position of the item at each wanted rank.
"""

import math
from dataclasses import dataclass

from cliffless.codegen import ir
from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.memory import Memory
from cliffless.codegen.lower.stages import StageWriter
from cliffless.codegen.region import Region
from cliffless.compat.jaxprs import Atom
from cliffless.jaxpr.atoms import shape_of


@dataclass(frozen=True)
class Keys:
    """A stage that gives the integer keys of one item, the most significant first.

    Axes of size 1 are left out of `before` and `after`, which lie around the sorted axis.
    """

    inputs: tuple[ir.Buffer, ...]
    before: tuple[ir.Axis, ...]
    position: ir.Axis
    after: tuple[ir.Axis, ...]
    stage: ir.Stage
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


def keys_of(region: Region, axis: int) -> tuple[Keys, list[Atom]]:
    """For a region whose results are arrays of keys. Also gives the atoms that it reads."""
    memory, arrays = Memory(Lanes(), region), [result.value for result in region.results]
    memory.lazy.update(region.makers)
    writer = StageWriter(memory)
    index = writer.over(arrays[0])
    values = tuple(writer.evaluate(array, index) for array in arrays)
    stage, at = writer.finish(), sum(size > 1 for size in shape_of(arrays[0])[:axis])
    before, position, after = stage.axes[:at], stage.axes[at], stage.axes[at + 1 :]
    return Keys(memory.buffers, before, position, after, stage, values), memory.operands
