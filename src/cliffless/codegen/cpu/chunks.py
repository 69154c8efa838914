"""The LLVM function that runs one chunk of a scheduled nest."""

from collections.abc import Callable, Sequence

from llvmlite import ir as llvm

from cliffless.codegen import ir
from cliffless.codegen.cpu.schedule import Access, Schedule, access_along, split_at_loop
from cliffless.codegen.llvm.statements import Emitter
from cliffless.codegen.llvm.vectors import I32, I64, POINTER, Code, Vector, unravel

_CACHE_LINE_BYTES, _PREFETCH_DISTANCE_BYTES, _SMALLEST_PREFETCHED_BYTES = 64, 512, 4 * 2**20


class _Block(Emitter):
    """The lanes of one block. Any padding repeats some of them, and is never stored."""

    def __init__(
        self,
        code: Code,
        plan: Schedule,
        start_of: Callable[[ir.Buffer, Vector], llvm.Value],
        number: Vector,
        lanes: int,
    ) -> None:
        super().__init__(code, plan.padded(lanes), plan.varying)
        self.number, self._lanes = number, lanes
        self._inner, self._start_of = plan.inner, start_of
        self._is_tiled = plan.steps_per_tile is not None
        self._first_lane = number % plan.blocks_per_row * plan.width
        self.known.update(unravel(number // plan.blocks_per_row, plan.outer))

    def _offset(self, address: ir.Affine, lane: Vector | None = None) -> Vector:
        """The address of one lane. Without one, of the first in a block that is not scattered."""
        total, symbols = self.code.constant(address.offset), self.known
        if lane is not None:
            symbols = symbols | unravel(self._first_lane + lane, self._inner)
        elif access_along(address, self._inner) is Access.CONTIGUOUS:
            total += self._first_lane
        for symbol, factor in address.terms:
            if lane is not None or symbol not in self._inner:
                total += symbols[symbol] * factor
        return total

    def _pointer(self, access: ir.Load | ir.Store, lane: Vector | None = None) -> llvm.Value:
        start = self._start_of(access.buffer, self._offset(access.part))
        offset = self._offset(access.address, lane)
        return self.code.offset(start, offset, access.buffer.dtype.itemsize)

    def load(self, load: ir.Load) -> Vector:
        code, dtype, access = self.code, load.buffer.dtype, access_along(load.address, self._inner)
        if access is Access.SCATTERED:
            return self._padded(
                code.assemble(
                    dtype, self._lanes, lambda i: code.load(self._pointer(load, i), dtype)
                )
            )
        pointer = self._pointer(load)
        if access is Access.SHARED:
            return code.load(pointer, dtype)
        self._prefetch(pointer, load.buffer, for_writing=False)
        return self._padded(code.load(pointer, dtype, self._lanes))

    def _padded(self, vector: Vector) -> Vector:
        return vector.shuffled(
            [i - self.width // 2 * (i >= self._lanes) for i in range(self.width)]
        )

    def store(self, vector: Vector, store: ir.Store) -> None:
        code = self.code
        if access_along(store.address, self._inner) is Access.SCATTERED:
            read = vector.lanes()
            code.loop(0, self._lanes, lambda i: code.store(read(i), self._pointer(store, i)))
        else:
            pointer = self._pointer(store)
            self._prefetch(pointer, store.buffer, for_writing=True)
            code.store(vector.shuffled(range(self._lanes)), pointer)

    def _prefetch(self, pointer: llvm.Value, buffer: ir.Buffer, *, for_writing: bool) -> None:
        """Fetch for the blocks that follow: the hardware is slow to pick up a tile's short runs."""
        if self._is_tiled and buffer.bytes * buffer.parts >= _SMALLEST_PREFETCHED_BYTES:
            hints = I32(int(for_writing)), I32(3), I32(1)  # into every cache level, as data
            for line in range(0, self._lanes * buffer.dtype.itemsize, _CACHE_LINE_BYTES):
                ahead = self.code.offset(pointer, _PREFETCH_DISTANCE_BYTES + line)
                self.code.call("llvm.prefetch.p0", llvm.VoidType(), ahead, *hints)

    def position(self, address: ir.Affine) -> Vector:
        if access_along(address, self._inner) is Access.SHARED:
            return self._offset(address)
        return self._padded(
            self.code.assemble(ir.INT64, self._lanes, lambda i: self._offset(address, i))
        )


def emit_chunk(
    module: llvm.Module, name: str, plan: Schedule, buffers: Sequence[ir.Buffer]
) -> llvm.Function:
    """chunk(buffers, first block, end block)."""
    code = Code.internal(module, name, POINTER, I64, I64)
    table, first, end = code.args[0], code.index(code.args[1]), code.index(code.args[2])
    firsts = ir.first_parts(buffers)

    def look_up(buffer: ir.Buffer, part: Vector) -> llvm.Value:
        return code.builder.load(code.offset(table, part + firsts[buffer], 8), typ=POINTER)

    # Loaded up front: LLVM cannot tell that the kernel's stores leave the table alone.
    whole = {buffer: look_up(buffer, code.constant(0)) for buffer in buffers if buffer.parts == 1}

    def start_of(buffer: ir.Buffer, part: Vector) -> llvm.Value:
        return whole[buffer] if buffer in whole else look_up(buffer, part)

    def for_each_block(run: Callable[[_Block], None]) -> None:
        def visit(number: Vector) -> None:
            last_width = plan.row_length % plan.width
            if not last_width:
                run(_Block(code, plan, start_of, number, plan.width))
                return
            is_last = (number % plan.blocks_per_row).eq(plan.blocks_per_row - 1)
            with code.builder.if_else(is_last.value) as branches:
                for branch, width in zip(branches, (last_width, plan.width), strict=True):
                    with branch:
                        run(_Block(code, plan, start_of, number, width))

        code.loop(first, end, visit)

    if plan.steps_per_tile is None:
        for_each_block(lambda block: block.run(plan.nest.body))
    else:
        _emit_tiles(code, plan, plan.steps_per_tile, first, for_each_block)
    code.builder.ret_void()
    return code.function


def _emit_tiles(
    code: Code,
    plan: Schedule,
    steps: int,
    first: Vector,
    for_each_block: Callable[[Callable[[_Block], None]], None],
) -> None:
    before, loop, after = split_at_loop(plan.nest)
    offsets, block_bytes = plan.spill_layout()
    scratch = code.stack(plan.largest_chunk * block_bytes)

    def slot(block: _Block, value: ir.Value) -> llvm.Value:
        return code.offset(scratch, (block.number - first) * block_bytes + offsets[value])

    def restore(block: _Block) -> None:
        block.run(list(ir.constant_values(before).values()))
        for value in offsets:
            block.known[value] = code.load(slot(block, value), value.dtype, block.width_of(value))

    def begin(block: _Block) -> None:
        block.run(before)
        block.start_carries(loop)
        for value in offsets:
            code.store(block.known[value], slot(block, value))

    def run_tile(start: Vector) -> None:
        stop = (start + steps).at_most(loop.counter.extent)

        def advance(block: _Block) -> None:
            restore(block)
            block.run_steps(loop, start, stop)
            for carry in loop.carries:
                code.store(block.known[carry.current], slot(block, carry.current))

        for_each_block(advance)

    def finish(block: _Block) -> None:
        restore(block)
        block.run(after)

    for_each_block(begin)
    code.loop(0, loop.counter.extent, run_tile, step=steps)
    if after:
        for_each_block(finish)
