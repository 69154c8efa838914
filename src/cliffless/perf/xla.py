"""What XLA is expected to take for a loop as it is written.

XLA fuses cheap operations into their users, and launches each fusion by itself. On a CPU it
spreads a large one over its threads. But a loop that calls no library becomes one function, which
has no launches and uses one core.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cliffless.compat.jaxprs import (
    LARGEST_ONE_FUNCTION_BYTES,
    Atom,
    Eqn,
    Jaxpr,
    Var,
    aval_of,
)
from cliffless.compat.kernel_call import kernel_call_p, routine_p
from cliffless.jaxpr.atoms import bytes_of, shape_of, size_of
from cliffless.jaxpr.ops import MATHS, Kind, op_of, work_of
from cliffless.jaxpr.primitives import sides_of
from cliffless.jaxpr.scans import Scan
from cliffless.jaxpr.walk import subjaxprs
from cliffless.jaxpr.work import NOTHING
from cliffless.perf.effort import VECTOR_BYTES, vector_cycles, vectors_in
from cliffless.perf.machine import ASSUMED_TRIPS, Machine, Usage

# A step waits for such a function of so few positions, however many could go in its vector.
SLOW_FUNCTIONS, FEW_POSITIONS = MATHS - {"rem", "div", "reciprocal"}, 4
CACHE_BYTES = 2**15

_FUSED = {Kind.ELEMENTWISE, Kind.VIEW, Kind.LOOKUP, Kind.JOIN}
_FUSING = _FUSED | {Kind.UPDATE, Kind.REDUCTION, Kind.SEARCH}
_LIBRARIES = "xla product", "xla library call", "xla scatter"
_ELEMENTS_PER_THREAD, _LARGEST_INLINE_PRODUCT, _LARGEST_INLINE_SUM = 2**15, 27, 4095
_NARROW = 16  # a side of a matrix that fills few vectors
SCALAR_CYCLES = 60  # a function that takes so long is a call for each element


@dataclass
class Step:
    """One run of a loop's body.

    Attributes:
        alone: What it uses as part of one function.
        launched: What it uses when each fusion is launched, and may get threads.
        moved_bytes: What its fusions read and write.
    """

    alone: Usage = field(default_factory=Usage)
    launched: Usage = field(default_factory=Usage)
    moved_bytes: int = 0
    is_threaded: bool = False

    @property
    def calls_a_library(self) -> bool:
        return any(map(self.alone.get, _LIBRARIES))

    @property
    def is_one_function(self) -> bool:
        return not self.calls_a_library and self.moved_bytes <= LARGEST_ONE_FUNCTION_BYTES


class _Use(NamedTuple):
    """An equation, with names for its arrays that hold across calls."""

    eqn: Eqn
    operands: list[Var]
    results: list[Var]


def usage_as_written(loop: Eqn, step: Step, machine: Machine) -> Usage:
    """What XLA uses for a scan or a while loop, whose `step_of` is given."""
    stacked = {"xla stacked byte": sum(map(bytes_of, _stacked(loop)))}
    return _of_all_steps(loop, step, machine) + streaming(loop) + stacked


def seconds_as_written(loop: Eqn, machine: Machine) -> float:
    return machine.seconds(usage_as_written(loop, step_of(loop, machine), machine))


def streaming(loop: Eqn) -> Usage:
    """The traffic of a scan's sequences and stacked results, which any form has."""
    sequences = Scan(loop).sequences if loop.primitive.name == "scan" else ()
    return Usage({"streamed byte": sum(map(bytes_of, (*sequences, *_stacked(loop))))})


def step_of(loop: Eqn, machine: Machine) -> Step:
    return _step(subjaxprs(loop), machine)


def _stacked(loop: Eqn) -> Sequence[Var]:
    return Scan(loop).stacked if loop.primitive.name == "scan" else ()


def _of_all_steps(loop: Eqn, step: Step, machine: Machine) -> Usage:
    steps = loop.params.get("length", ASSUMED_TRIPS)
    if step.is_one_function and machine.platform == "cpu":
        return step.alone * steps
    trips = steps / (loop.params.get("unroll", 1) or steps or 1)
    control = Usage({"xla trip": 1, "xla launch": len(_stacked(loop))})
    control["xla host read"] = loop.primitive.name == "while"
    return step.launched * steps + control * trips


def _opened(jaxpr: Jaxpr, operands: Sequence[Var | None], uses: list[_Use]) -> list[Var | None]:
    """Adds its equations, with those of its calls. Returns its results: None for a constant."""
    names: dict[Var, Var | None] = dict(zip(jaxpr.invars, operands, strict=True))

    def read(atoms: Sequence[Atom]) -> list[Var | None]:
        return [names.get(atom) if isinstance(atom, Var) else None for atom in atoms]

    for eqn in jaxpr.eqns:
        op, results = op_of(eqn), read(eqn.invars)
        if op.kind is Kind.CALL:
            results = _opened(eqn.params[op.bodies[0]], results, uses)
        elif op.kind is not Kind.IDENTITY:
            uses.append(_Use(eqn, list(filter(None, results)), [Var(v.aval) for v in eqn.outvars]))
            results = [*uses[-1].results]
        names.update(zip(eqn.outvars, results, strict=False))
    return read(jaxpr.outvars)


def _step(bodies: Sequence[Jaxpr], machine: Machine) -> Step:
    step, uses = Step(), list[_Use]()
    stored = {var for body in bodies for var in _opened(body, body.invars, uses)}
    stored.update(var for use in uses if op_of(use.eqn).kind not in _FUSING for var in use.operands)
    readers = Counter(var for use in uses for var in set(use.operands))
    for eqn, operands, results in uses:
        if subjaxprs(eqn):
            _add_inner(step, eqn, machine)
            continue
        kind, usage = op_of(eqn).kind, usage_of(eqn, machine)
        written = eqn.invars[1:] if kind is Kind.UPDATE else results
        is_shared = eqn.primitive.name in MATHS and readers[results[0]] > 1  # too dear to repeat
        if kind not in _FUSED or is_shared or not stored.isdisjoint(results):
            size = sum(map(bytes_of, written))
            usage["xla stored byte" if size > CACHE_BYTES else "xla cached byte"] = size
            usage["xla fusion"] = 1
            # A fusion's few results pass through memory, and it finds its own addresses.
            usage["scalar cycle"] += min(FEW_POSITIONS, sum(map(size_of, results))) + 3 * (
                kind is Kind.UPDATE
            )
            usage["xla array fusion"] = max(map(size_of, results), default=0) > FEW_POSITIONS
            step.moved_bytes += 2 * size
            step.launched["xla launch"] += 1
        is_turned = (
            eqn.primitive.name == "transpose"
            and sum(eqn.params["permutation"][-1:]) < len(shape_of(results[0])) - 1
        )
        if is_turned and stored.isdisjoint(results):  # a product would read it as it lies
            usage["xla strided element"] = size_of(results[0])
        read = () if kind in _FUSED or kind is Kind.UPDATE else operands
        largest = max(map(size_of, (*written, *read)), default=0)
        threads = machine.speed_up(largest // _ELEMENTS_PER_THREAD)
        step.is_threaded |= threads > 1
        for name, amount in usage.items():
            step.alone[name] += amount
            step.launched[name] += amount / threads
    return step


def _add_inner(step: Step, eqn: Eqn, machine: Machine) -> None:
    if op_of(eqn).kind is Kind.LOOP:
        inner = [step_of(eqn, machine)]
        step.alone += inner[0].alone * eqn.params.get("length", ASSUMED_TRIPS)
        step.launched += _of_all_steps(eqn, inner[0], machine)
    else:
        inner = [_step([body], machine) for body in subjaxprs(eqn)]
        for branch in inner:
            step.alone += branch.alone * (1 / len(inner))
            step.launched += branch.launched * (1 / len(inner))
        step.launched["xla host read"] += len(inner) > 1
    step.moved_bytes += sum(each.moved_bytes for each in inner)
    step.is_threaded |= any(each.is_threaded and not each.is_one_function for each in inner)


def usage_of(eqn: Eqn, machine: Machine) -> Usage:
    """What one operation uses, apart from its launch and from storing its results."""
    return Usage(_work(eqn, machine))


def _work(eqn: Eqn, machine: Machine) -> Iterator[tuple[str, float]]:
    op, name, size = op_of(eqn), eqn.primitive.name, sum(map(size_of, eqn.outvars))
    if op.kind is Kind.ELEMENTWISE:
        dtype = aval_of(eqn.outvars[0]).dtype
        vectors = vectors_in(eqn.outvars[0], min(machine.vector_bytes, VECTOR_BYTES))
        yield "xla operation", 1
        if size <= FEW_POSITIONS:  # its scalar code is a kernel's
            yield (
                ("lone function", 1)
                if name in SLOW_FUNCTIONS
                else ("scalar cycle", size * min(op.cycles, 4))
            )
        elif op.cycles >= SCALAR_CYCLES and getattr(dtype, "kind", "") == "f":
            yield "xla maths call", size * op.cycles / SCALAR_CYCLES
        elif name not in MATHS or (name in ("div", "rem") and size_of(eqn.invars[1]) == 1):
            yield "xla vector", vectors
        else:
            yield "xla function cycle", vectors * vector_cycles(name, dtype)
    elif op.kind is Kind.REDUCTION:
        terms = size_of(eqn.invars[0]) - size
        yield "xla reduced element" if op.combine == "add" else "xla extreme element", terms
        yield "xla summed row", size * (terms >= FEW_POSITIONS * size)
        if size_of(eqn.invars[0]) > _LARGEST_INLINE_SUM:
            yield from (("xla product", 1), ("xla reduced row", size))
    elif op.kind in (Kind.SEARCH, Kind.CUMULATIVE):
        yield "xla searched element", size_of(eqn.invars[0])
    elif name == "gather":
        yield from (("xla gathered row", size_of(eqn.invars[1])), ("xla moved element", size))
    elif name.startswith("scatter") and (rows := math.prod(shape_of(eqn.invars[1])[:-1])) > 1:
        yield from (("xla scatter", rows), ("xla moved element", size_of(eqn.invars[2])))
    elif op.kind is Kind.JOIN or name in ("transpose", "rev"):
        is_long = bytes_of(eqn.outvars[0]) > CACHE_BYTES  # its pieces' edges then matter less
        yield "xla moved element", size / 2 if is_long else size
    elif name == "dot_general":
        terms, short, long, _ = sides_of(eqn)
        is_call = min(terms, short) > 1 and terms * short * long > _LARGEST_INLINE_PRODUCT
        is_scalar = not is_call and size <= FEW_POSITIONS and terms <= _NARROW
        yield (
            "xla multiply" if is_call else "scalar cycle" if is_scalar else "xla inline multiply",
            terms * size,
        )
        yield (
            "xla narrow row",
            max(terms, size) * (not is_call and 1 < min(terms, size) < _NARROW < max(terms, size)),
        )
        yield "xla inline product", min(terms, size) > FEW_POSITIONS and not is_call
        if is_call:
            yield from (("xla product", 1), ("xla factor byte", sum(map(bytes_of, eqn.invars))))
    elif op.kind is Kind.CALLBACK:  # the function itself takes as long in any form
        yield "xla library call", 1
    elif op.kind is Kind.RANDOM:
        yield from (("xla hash", 1), ("xla hashed word", size))
    elif op.kind is Kind.ORDER:
        yield from (
            ("xla library call", 1),
            ("xla comparison", size_of(eqn.invars[0]) * comparisons_of(eqn)),
        )
    elif eqn.primitive is kernel_call_p:
        yield "xla library call", 1
    elif op.kind in (Kind.LINEAR_ALGEBRA, Kind.PRODUCT) or eqn.primitive is routine_p:
        yield "xla library call", 1
        yield "xla matrix", (count := math.prod(shape_of(eqn.invars[0])[:-2]))
        yield "xla column", count * min(shape_of(eqn.invars[0])[-2:], default=0)
        yield "xla inline multiply", (work_of(eqn) or NOTHING).flops


def comparisons_of(order: Eqn) -> float:
    """What a `sort` or `top_k` takes on a CPU for each entry, in calls of a comparator."""
    name, dtype = order.primitive.name, aval_of(order.invars[0]).dtype
    length = max(
        2, shape_of(order.invars[0])[order.params["dimension" if name == "sort" else "axis"]]
    )
    if name == "top_k" and dtype == np.float32:
        k = max(1, order.params["k"])  # a heap of k, which about k log(n / k) entries pass through
        return 1 / 4 + k * math.log2(k + 1) * (1 + math.log(length / k)) / length
    is_plain = name == "sort" and len(order.invars) == 1 and getattr(dtype, "kind", "f") in "iu"
    return math.log2(length) / (6 if is_plain else 1)
