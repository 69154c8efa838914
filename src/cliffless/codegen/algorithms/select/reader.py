"""Computing keys from the kernel's operands, for one item or for a vector of them."""

from collections.abc import Mapping

from llvmlite import ir as llvm

from cliffless.codegen import ir
from cliffless.codegen.algorithms.select.items import LANES
from cliffless.codegen.algorithms.select.keys import Keys
from cliffless.codegen.cpu.handler import pointer_at
from cliffless.codegen.flatten import flattened
from cliffless.codegen.llvm.emitter import GroupEmitter, TileEmitter
from cliffless.codegen.llvm.tiles import Group, Tile
from cliffless.codegen.llvm.vectors import Code, Vector

Indices = Mapping[ir.Axis, Vector]


class KeyReader:
    """Computes keys from the kernel's first operands, whose pointers it loads once."""

    def __init__(self, code: Code, table: llvm.Value, keys: Keys) -> None:
        self._code, self._keys = code, keys
        self._inputs = {each: pointer_at(code, table, i) for i, each in enumerate(keys.inputs)}

    def read(
        self, fixed: Indices, along: tuple[ir.Axis, ...], first: Vector, count: int = LANES
    ) -> list[Vector]:
        """The keys of `count` items from `first` on, with the axes `along` flattened."""
        axis, (stage,) = flattened([self._keys.stage], along)
        assert isinstance(stage, ir.Stage)
        outer = GroupEmitter(
            self._code, Group(0), self._inputs, frozenset(), {**fixed, axis: first}
        )
        emitter = TileEmitter(outer, Tile({axis: count}, {}, stage.along, LANES))
        emitter.run(stage.body)
        return list(map(emitter.value_of, self._keys.values))

    def read_one(self, row: Indices, position: Vector) -> list[Vector]:
        return self.read(row, (self._keys.position,), position, 1)


class Operands(KeyReader):
    """Those of a selection, which also has the wanted ranks and a result."""

    def __init__(self, code: Code, table: llvm.Value, keys: Keys) -> None:
        super().__init__(code, table, keys)
        self.ranks, self.result = (pointer_at(code, table, len(keys.inputs) + i) for i in (0, 1))
