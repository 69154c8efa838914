"""The instructions that XLA launches one by one, each with its source line and its work."""

import itertools
from dataclasses import dataclass

import jax.numpy as jnp

from cliffless.compat.collector import collection_paused
from cliffless.counting import library
from cliffless.counting.hlo.module import Instruction
from cliffless.counting.marks import KERNEL, covering_names
from cliffless.counting.summary import Program
from cliffless.counting.tally import counter_for
from cliffless.counting.tree import RECOMPUTATION, ROUNDS, Body, Entry
from cliffless.jaxpr.work import Work
from cliffless.profiling import causes
from cliffless.profiling.attribution import arithmetic_of, lines_of
from cliffless.profiling.causes import Cause

_DECIDING = "conditional", "while"
_PRECISIONS = {8: "float64", 4: "float32", 2: "bfloat16", 1: "float8"}


@dataclass(eq=False)
class Loop:
    """One that XLA's runtime runs. `launches` are those of a step, without its inner loops'."""

    source: str
    outer: "Loop | None"
    launches: int = 0

    @property
    def cause(self) -> Cause:
        return causes.launches_per_step(self.launches)


@dataclass(eq=False)
class Launch:
    """An instruction. Its figures are for one run, summed over the devices.

    Attributes:
        runs: In one call, where a loop that depends on data counts once.
        runs_vary: Whether data decides how often it runs.
        is_declared: Whether a mark gives its work for the whole call, however often it runs.
        model_flops: Without what `jax.checkpoint` computes again.
        temporary_bytes: The part of its traffic that is in large temporaries.
        cause: What would explain it, should it be slow.
    """

    name: str
    source: str
    loop: Loop | None
    runs: float
    runs_vary: bool
    is_declared: bool
    work: Work
    model_flops: float
    is_lower_bound: bool
    precision: str
    temporary_bytes: float
    cause: Cause | None

    @property
    def effort(self) -> float:
        """Enough to tell which of several launches is the longest."""
        return arithmetic_of(self.work) + self.work.bytes_accessed


@collection_paused()
def launches_of(program: Program) -> dict[str, Launch]:
    """By name, in the order of the schedule."""
    reader = _Reader(program)
    reader.read(program.executed, None, 1, False)
    return reader.launches


class _Reader:
    def __init__(self, program: Program) -> None:
        self.launches: dict[str, Launch] = {}
        self._copies, self._count = program.copies, counter_for(program.executed, program.copies)
        self._large = causes.size_of_a_large_temporary(program.module.entry)

    def read(self, body: Body, loop: Loop | None, runs: float, vary: bool) -> None:
        groups = {at: [*ops] for at, ops in itertools.groupby(body.ops, lambda op: op.instruction)}
        sources = lines_of(groups, loop.source if loop else "")
        for at, ops in groups.items():
            first = ops[0]
            if first.bodies and not at.frontend_attribute("xla_cpu_small_call"):
                inner = Loop(sources[at], loop) if at.opcode == "while" else loop
                is_fixed = first.trips is not None if first.is_loop else at.opcode not in _DECIDING
                times = 1 if first.trips is None else first.trips
                for each in first.bodies:
                    self.read(each, inner, runs * times, vary or not is_fixed)
            elif at.name in self.launches:  # in a function that is called from several places
                self.launches[at.name].runs += runs
            elif at.target not in library.FREE:
                self.launches[at.name] = self._launch(at, ops, sources[at], loop, runs, vary)
                if loop is not None:
                    loop.launches += 1

    def _launch(
        self,
        at: Instruction,
        ops: list[Entry],
        source: str,
        loop: Loop | None,
        runs: float,
        vary: bool,
    ) -> Launch:
        total = self._count(ops)
        recomputed = [op for op in ops if RECOMPUTATION in op.scope]
        repeated = self._count(recomputed).work.flops * self._copies if recomputed else 0
        work = total.work * self._copies
        arrays = (*at.results, *(array for operand in at.operands for array in operand.results))
        temporaries = [] if ops[0].bodies else [x.nbytes for x in arrays if x.nbytes > self._large]
        is_kernel = bool(ops[0].mark and ops[0].mark.name.startswith(KERNEL))
        return Launch(
            at.name,
            source,
            loop,
            runs,
            vary,
            is_declared=bool(covering_names(ops[0].scope)) or ROUNDS in ops[0].scope,
            work=work,
            model_flops=work.flops - repeated,
            is_lower_bound=bool(total.unknown),
            precision=_precision(at),
            temporary_bytes=min(sum(temporaries) * self._copies, work.bytes_accessed),
            cause=causes.of_instruction(at, max(temporaries, default=0), is_kernel),
        )


def _precision(at: Instruction) -> str:
    """Of a product's operands, or else of the largest float."""
    product = next((op for op in at.fused if op.opcode in ("dot", "convolution")), at)
    arrays = [array for operand in product.operands for array in operand.results]
    typed = [array for array in (*arrays, *at.results) if array.dtype is not None]
    if product.opcode in ("dot", "convolution") or product.target.startswith("__cu"):
        typed = typed[:1]
    elif floats := [array for array in typed if jnp.issubdtype(array.dtype, jnp.inexact)]:
        typed = floats
    else:
        return "float32"
    dtype = max(typed, key=lambda array: array.size).dtype
    if dtype == jnp.int8:
        return "int8"
    return _PRECISIONS.get(dtype.itemsize // (1 + (dtype.kind == "c")), "float32")
