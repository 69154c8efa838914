"""The layouts that a kernel can have within the device's limits."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from cliffless.codegen import ir
from cliffless.codegen.gpu import prefetch
from cliffless.codegen.gpu.barriers import Span, unordered_outputs, with_barriers
from cliffless.codegen.gpu.estimate import MEMORY_LATENCY, team_estimate
from cliffless.codegen.gpu.layout import WARP, Layout
from cliffless.codegen.llvm import workspace
from cliffless.codegen.llvm.tiles import nearly_dividing

# Every device since Volta has these. A block of 512 leaves each thread 128 registers.
MOST_SHARED_BYTES, MOST_BLOCKS, MOST_ARGUMENTS, _LARGEST_TEAM = 48 * 1024, 2**31 - 1, 512, 512
_MOST_WORDS, _MOST_WORDS_IN_A_BLOCK = 160, 64  # of a thread's 255 registers, for its arrays

_MOST_REPLICATED = 2
_DEEPEST_CHUNK, _MOST_CHUNK_WORDS, _MOST_CHUNK_CODE, _MOST_CHUNK_BYTES = 16, 32, 1500, 12 * 1024
_ALIGNMENT = 16


def layouts(kernel: ir.Kernel) -> Iterator[Layout]:
    body = kernel.body
    spans = workspace.lifetimes(body)
    if _words(spans, spans) <= _MOST_WORDS:
        yield _layout(kernel, _prefetched_in_registers(_layout(kernel, body, 1)), 1)
    if _words([b for b in spans if b.size <= _MOST_REPLICATED], spans) > _MOST_WORDS_IN_A_BLOCK:
        return
    stages = (s for s in ir.walk(body) if isinstance(s, ir.Stage))
    widest = max(math.prod(axis.extent for axis in stage.axes) for stage in stages)
    if widest <= _MOST_REPLICATED:
        return
    most = min(_LARGEST_TEAM, math.ceil(widest / WARP) * WARP)
    prefetched = _prefetched_in_shared_memory(kernel)
    for team in sorted({min(size, most) for size in (WARP, 4 * WARP, 8 * WARP, _LARGEST_TEAM)}):
        yield _layout(kernel, prefetched, team)


def _words(buffers: Collection[ir.Buffer], spans: dict[ir.Buffer, tuple[int, int]]) -> int:
    """The registers that they need at once."""
    sizes = {buffer: buffer.size * math.ceil(buffer.dtype.itemsize / 4) for buffer in buffers}
    return workspace.packed(sizes, spans, alignment=1)[1]


def _layout(kernel: ir.Kernel, body: Sequence[ir.Statement], team: int) -> Layout:
    spans = workspace.lifetimes(body)
    private = frozenset(b for b in spans if team == 1 or b.size <= _MOST_REPLICATED)
    near = {b: b.bytes for b in sorted(spans, key=lambda b: b.bytes) if b not in private}
    far: dict[ir.Buffer, int] = {}
    # Buffers that share memory need more barriers, so they do only when it is short.
    shared, shared_bytes = workspace.packed(near, dict.fromkeys(spans, (0, 0)), _ALIGNMENT)
    while shared_bytes > MOST_SHARED_BYTES:
        shared, shared_bytes = workspace.packed(near, spans, _ALIGNMENT)
        if shared_bytes > MOST_SHARED_BYTES:
            far.update([near.popitem()])
    spilled, spilled_bytes = workspace.packed(far, spans)
    if team > 1:
        memory = {b: Span(b, 0, 1) for b in set(kernel.outputs) - unordered_outputs(kernel)}
        for name, offsets in (("shared", shared), ("spilled", spilled)):
            memory |= {b: Span(name, start, start + b.bytes) for b, start in offsets.items()}
        body = with_barriers(body, memory)
    return Layout(kernel, tuple(body), team, private, shared, shared_bytes, spilled, spilled_bytes)


def _prefetched_in_registers(plain: Layout) -> list[ir.Statement]:
    body: list[ir.Statement] = []
    spans = workspace.lifetimes(plain.body)
    room = min(_MOST_CHUNK_WORDS, (_MOST_WORDS - _words(spans, spans)) // 2)
    for statement in plain.body:
        if not isinstance(statement, ir.Loop):
            body.append(statement)
            continue
        streams, words = _fitting(prefetch.streams_of(statement, plain.kernel), 4 * room, 4)
        step = team_estimate(replace(plain, body=statement.body))
        enough = math.ceil(2 * MEMORY_LATENCY / max(1, step.busy_cycles))
        most = min(
            _DEEPEST_CHUNK, 4 * room // max(words, 1), _MOST_CHUNK_CODE // max(1, step.code_size)
        )
        depth = _depth(statement, max(1, min(enough, int(most))))
        body += prefetch.chunked(statement, streams, depth, in_registers=True)
    return body


def _prefetched_in_shared_memory(kernel: ir.Kernel) -> list[ir.Statement]:
    body: list[ir.Statement] = []
    for statement in kernel.body:
        if isinstance(statement, ir.Loop):
            streams, size = _fitting(prefetch.streams_of(statement, kernel), _MOST_CHUNK_BYTES, 1)
            if streams:
                depth = _depth(statement, min(2 * _DEEPEST_CHUNK, _MOST_CHUNK_BYTES // size))
                body += prefetch.chunked(statement, streams, depth, in_registers=False)
                continue
        body.append(statement)
    return body


def _fitting(
    streams: Sequence[prefetch.Stream], room: int, least_itemsize: int
) -> tuple[list[prefetch.Stream], int]:
    """As many as have a step's rows fit in `room` bytes, and the bytes that they take."""
    taken, total = [], 0
    for stream in streams:
        size = stream.slots * max(stream.buffer.dtype.itemsize, least_itemsize)
        if total + size <= room:
            taken.append(stream)
            total += size
    return taken, total


def _depth(loop: ir.Loop, most: int) -> int:
    """Steps that are left over need code of their own."""
    return nearly_dividing(loop.counter.extent, min(most, loop.counter.extent))
