"""Checking the kernel IR, which strict mode does after each step that writes or rewrites it."""

from collections.abc import Sequence

from cliffless.codegen import ir
from cliffless.codegen.llvm.scalar import CASTS, EMITTERS

_IN_A_STAGE = ir.Compute, ir.Position, ir.Load, ir.Store, ir.Loop
_BETWEEN_STAGES = ir.Stage, ir.Loop, ir.While, ir.Switch, ir.Barrier, ir.Call


class InvalidKernel(AssertionError):
    """A fault of the generator's own."""


def verify(kernel: ir.Kernel) -> None:
    """Raises `InvalidKernel` at the first statement that breaks a rule of the IR."""
    _Verifier(kernel).block(kernel.body, set(kernel.lanes), in_stage=False)


def _require(holds: object, rule: str, statement: ir.Statement) -> None:
    if not holds:
        raise InvalidKernel(f"{rule}: {repr(statement)[:300]}")


class _Verifier:
    def __init__(self, kernel: ir.Kernel) -> None:
        self._kernel = kernel
        self._written = {*kernel.inputs, *kernel.in_place.values()}

    def block(self, body: Sequence[ir.Statement], known: set[object], in_stage: bool) -> None:
        """Adds what the statements define to `known`."""
        for each in body:
            allowed = _IN_A_STAGE if in_stage else _BETWEEN_STAGES
            _require(isinstance(each, allowed), "out of place", each)
            if isinstance(each, ir.Loop):
                self._loop(each, known, in_stage)
                continue
            _require(known.issuperset(ir.symbols_read(each)), "reads what is not defined", each)
            if isinstance(each, ir.Stage):
                self.block(each.body, known | set(each.axes), in_stage=True)
                continue
            if isinstance(each, ir.Call):
                self._written.update(array.buffer for array in each.results if array.buffer)
                given = (array.buffer for array in each.arrays if array.buffer and all(array.shape))
                _require(self._written.issuperset(given), "reads what is never written", each)
            if isinstance(each, ir.Switch):
                _require(each.index in self._written, "reads what is never written", each)
            for inner in ir.bodies_of(each):
                self.block(inner, known, in_stage)
            if isinstance(each, ir.While):
                _require(each.flag in self._written, "reads what is never written", each)
            elif isinstance(each, ir.Compute):
                _require(each.op in EMITTERS or each.op in CASTS, "unknown operation", each)
            elif isinstance(each, ir.Load | ir.Store):
                self._access(each)
            if isinstance(each, ir.Compute | ir.Position | ir.Load):
                _require(each.result not in known, "defines a value again", each)
                known.add(each.result)

    def _loop(self, loop: ir.Loop, known: set[object], in_stage: bool) -> None:
        _require(in_stage or not loop.carries, "only buffers pass values between stages", loop)
        inside = known | {loop.counter, *(carry.current for carry in loop.carries)}
        self.block(loop.body, inside, in_stage)
        for carry in loop.carries:
            for operand, scope in ((carry.initial, known), (carry.next, inside)):
                is_known = isinstance(operand, ir.Constant) or operand in scope
                _require(is_known and operand.dtype == carry.current.dtype, "bad carry", loop)
        known.update(carry.current for carry in loop.carries)

    def _access(self, access: ir.Load | ir.Store) -> None:
        buffer, kernel = access.buffer, self._kernel
        value = access.result if isinstance(access, ir.Load) else access.value
        _require(value.dtype == buffer.dtype, "the buffer has another type", access)
        if buffer.lanes is None:
            _require(buffer in (*kernel.inputs, *kernel.outputs), "no such argument", access)
        else:
            _require(set(buffer.lanes) <= set(kernel.lanes), "no such lanes", access)
        for address, size in ((access.address, buffer.size), (access.part, buffer.parts)):
            least, most = address.bounds()  # a computed index is clamped, and not negative
            is_guarded = isinstance(access, ir.Load) and access.guard is not None
            _require(is_guarded or (least >= 0 and most < size), "out of bounds", access)
        if isinstance(access, ir.Store):
            _require(buffer not in kernel.inputs, "writes an operand", access)
            self._written.add(buffer)
        _require(buffer in self._written, "reads what is never written", access)
