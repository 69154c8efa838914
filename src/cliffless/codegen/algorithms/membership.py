"""Which integers are in a list, by a hash table with linear probing.

A free slot holds the list's first entry, so no value has to be kept back to mean "free".
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from llvmlite import ir as llvm

from cliffless.codegen.algorithms.phases import Job, Rows, phase, routine_by_rows, run_phase
from cliffless.codegen.cpu.handler import Routine
from cliffless.codegen.ir import INT64
from cliffless.codegen.llvm.vectors import Vector, power_of_two
from cliffless.perf.machine import Machine

_CACHED_SLOTS = 2**16


@dataclass(frozen=True)
class Membership:
    """Each of `rows` rows has `queries` integers, and a list of `listed`."""

    rows: int
    queries: int
    listed: int
    dtype: np.dtype

    @property
    def slots(self) -> int:
        """A sparse table mispredicts fewer branches, for as long as it stays in the cache."""
        sparse = min(16 * self.listed, _CACHED_SLOTS, self.queries)
        return power_of_two(max(2 * self.listed, sparse))


def _hashed(key: Vector) -> Vector:
    """Its high bits spread evenly spaced keys evenly: the factor is 2⁶⁴ over the golden ratio."""
    return key.resized(INT64) * 0x9E3779B97F4A7C15


def routine(membership: Membership, machine: Machine) -> Routine:
    dtype, slots = membership.dtype, membership.slots
    rows = Rows(membership.rows, membership.queries, machine.cores)

    def entries(job: Job, operand: int, count: int) -> Callable[[Vector | int], Vector]:
        start = job.code.offset(job.data(operand), job.row * count, dtype.itemsize)
        return lambda at: job.code.load(job.code.offset(start, at, dtype.itemsize), dtype)

    def probe(job: Job, key: Vector, free: Vector) -> tuple[llvm.Value, Vector]:
        """The slot that has the key, or else the first that is free, and what it holds."""

        def slot(number: Vector) -> llvm.Value:
            return job.code.offset(job.scratch, number & (slots - 1), dtype.itemsize)

        def visit(number: Vector) -> list[Vector]:
            return [number, job.code.load(slot(number), dtype)]

        number, held = job.code.repeat(
            lambda _, held: (held ^ key).bits().extremum("min", (held ^ free).bits()).ne(0),
            lambda number, _: visit(number + 1),
            visit(_hashed(key) >> 65 - slots.bit_length()),
        )
        return slot(number), held

    def look_up(job: Job, first: Vector, end: Vector) -> None:
        query, free = entries(job, 0, membership.queries), entries(job, 1, membership.listed)(0)
        answers = job.code.offset(job.data(2), job.row * membership.queries)

        def answer(at: Vector) -> None:
            key = query(at)
            job.code.store(probe(job, key, free)[1].eq(key), job.code.offset(answers, at))

        job.code.loop(first, end, answer)

    def run_row(job: Job) -> None:
        code, listed = job.code, entries(job, 1, membership.listed)
        free, width = listed(0), min(slots, 8)

        def clear(at: Vector) -> None:
            code.store(free.broadcast(width), code.offset(job.scratch, at, dtype.itemsize))

        code.loop(0, slots, clear, step=width)
        code.loop(
            0, membership.listed, lambda at: code.store(key := listed(at), probe(job, key, free)[0])
        )
        run_phase(job, rows, phase(code.builder.module, "look_up", look_up), membership.queries)

    return routine_by_rows(rows, 2, [0], slots * dtype.itemsize, run_row)
