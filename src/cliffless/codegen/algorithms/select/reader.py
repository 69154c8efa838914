"""Computing keys from the kernel's operands, for one item or for a vector of them."""

from collections.abc import Mapping

from llvmlite import ir as llvm

from cliffless.codegen import ir
from cliffless.codegen.algorithms.select.items import LANES
from cliffless.codegen.algorithms.select.keys import Keys
from cliffless.codegen.cpu import abi
from cliffless.codegen.cpu.schedule import stride_along
from cliffless.codegen.llvm.statements import Emitter
from cliffless.codegen.llvm.vectors import Code, Vector, unravel

Indices = Mapping[ir.Value | ir.Axis, Vector]


class Operands:
    """The kernel's data pointers, loaded once at the start of a function."""

    def __init__(self, code: Code, table: llvm.Value, keys: Keys) -> None:
        *inputs, self.ranks, self.result = (
            abi.field(code, table, 8 * i) for i in range(len(keys.inputs) + 2)
        )
        self.code, self.keys = code, keys
        self.inputs = dict(zip(keys.inputs, inputs, strict=True))

    def read(self, fixed: Indices, along: tuple[ir.Axis, ...], first: Vector) -> list[Vector]:
        """The keys of the `LANES` items from `first` on, with the axes `along` flattened."""
        return _Reader(self, fixed, along, first, LANES).keys()

    def read_one(self, row: Indices, position: Vector) -> list[Vector]:
        return _Reader(self, row, (self.keys.position,), position, 1).keys()


class _Reader(Emitter):
    def __init__(
        self,
        operands: Operands,
        fixed: Indices,
        along: tuple[ir.Axis, ...],
        first: Vector,
        width: int,
    ) -> None:
        super().__init__(operands.code, width, ir.varying_along(operands.keys.body, along))
        self._operands, self._along, self._first = operands, along, first
        self.known.update(fixed)

    def keys(self) -> list[Vector]:
        self.run(self._operands.keys.body)
        return [self.read(value, self.width) for value in self._operands.keys.values]

    def _offset(self, address: ir.Affine, lane: Vector | int) -> Vector:
        total, stride = self.code.constant(address.offset), stride_along(address, self._along)
        symbols = self.known
        if stride is None:
            symbols = symbols | unravel(self._first + lane, self._along)
        else:
            total += (self._first + lane) * stride
        for symbol, factor in address.terms:
            if stride is None or symbol not in self._along:
                total += symbols[symbol] * factor
        return total

    def load(self, load: ir.Load) -> Vector:
        code, dtype, width = self.code, load.buffer.dtype, self.width_of(load.result)

        def at(lane: Vector | int, lanes: int = 1) -> Vector:
            start, offset = self._operands.inputs[load.buffer], self._offset(load.address, lane)
            return code.load(code.offset(start, offset, dtype.itemsize), dtype, lanes)

        stride = stride_along(load.address, self._along)
        if stride == 1 or width == 1:
            return at(0, width)
        if stride == -1:
            backwards = at(width - 1, width)
            return code.pack([backwards.lane(lane) for lane in reversed(range(width))])
        if stride is None:
            return code.assemble(dtype, width, at)
        return code.pack([at(lane) for lane in range(width)])

    def position(self, address: ir.Affine) -> Vector:
        if self.width == 1 or stride_along(address, self._along) == 0:
            return self._offset(address, 0)
        return self.code.pack([self._offset(address, lane) for lane in range(self.width)])

    def store(self, vector: Vector, store: ir.Store) -> None:
        raise AssertionError("a program of keys has no stores")
