"""An HLO module. Every number here is a field of XLA's `hlo.proto` or `xla_data.proto`."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cliffless.compat.modules import dtype_of
from cliffless.compat.sources import is_library
from cliffless.counting.hlo.wire import Message, columns, unpacked
from cliffless.counting.marks import ATTRIBUTE
from cliffless.counting.scalars import LONGEST_TABLE
from cliffless.jaxpr.formulas import Sweep
from cliffless.jaxpr.work import Shape

_TUPLE = 13  # as an element type
_VARINT_LITERALS = {"bool": 2, "int32": 4, "int64": 5, "uint32": 6, "uint64": 7}
_RAW_LITERALS = {"uint8": 3, "float32": 8, "float64": 9, "int8": 15, "uint16": 16, "int16": 17}
_LONGEST_PRINTED_CONSTANT = 10


class Convolution(NamedTuple):
    batch: int
    features_per_group: int
    out_features: int
    sweeps: list[Sweep]


class Instruction:
    """`results` are the arrays of its shape, with tuples flattened."""

    def __init__(self, serialised: bytes, opcode: str, shape: bytes, parameter_number: int) -> None:
        self._serialised, self._shape = serialised, shape
        self.opcode, self.results = opcode, _arrays(shape)
        self.parameter_number = parameter_number
        self.operands: list[Instruction] = []
        self.called: list[Computation] = []
        self.scope = self.source = ""
        self.mark = self.frontend_attribute(ATTRIBUTE)

    @functools.cached_property
    def _fields(self) -> Message:
        """Most instructions are counted without any other of their fields."""
        return Message(self._serialised)

    @property
    def name(self) -> str:
        return self._fields.text(1)

    @property
    def shape(self) -> Shape:
        return self.results[0] if self.results else Shape((0,))

    @property
    def nbytes(self) -> int:
        return sum(result.nbytes for result in self.results)

    @property
    def fused(self) -> "list[Instruction]":
        """Those in a fusion, or else itself."""
        return self.called[0].instructions if self.opcode == "fusion" else [self]

    @property
    def picked(self) -> slice:
        """Which of its operand's `results` a get-tuple-element gives."""
        return self.operands[0].span([self._fields.integer(13)])

    def span(self, index: list[int]) -> slice:
        """Which of `results` lie under this index into nested tuples."""
        shape, start = self._shape, 0
        for position in index:
            elements, starts = _elements(shape)
            shape, start = elements[position], start + starts[position]
        return slice(start, start + len(_arrays(shape)))

    @property
    def aliases(self) -> dict[int, int]:
        """For each result that overwrites an operand, that operand's position."""
        return {self.span(a.integers(1)).start: a.integer(2) for a in self._fields.messages(74)}

    @property
    def dimensions(self) -> list[int]:
        return self._fields.integers(14)

    @property
    def window(self) -> list[int]:
        return [axis.integer(1) for axis in self._fields.message(15).messages(1)]

    @property
    def padding(self) -> list[tuple[int, int]]:
        return [(a.integer(3), a.integer(4)) for a in self._fields.message(15).messages(1)]

    @property
    def contracted(self) -> list[int]:
        """Axes of a product's first operand."""
        ragged = self.opcode == "ragged-dot"
        return (
            self._fields.message(90).message(1) if ragged else self._fields.message(30)
        ).integers(1)

    @property
    def ragged_axis(self) -> int:
        return self._fields.message(90).integers(2)[0]

    @property
    def fft_lengths(self) -> list[int]:
        return self._fields.integers(32)

    @property
    def has_sharding(self) -> bool:
        return bool(self._fields.data(40) or self.frontend_attribute("xla.sdy.sharding"))

    @property
    def comparison(self) -> str:
        return self._fields.text(63).lower()

    @property
    def target(self) -> str:
        return self._fields.text(28)

    @property
    def backend_config(self) -> str:
        return self._fields.text(43)

    @functools.cached_property
    def literal(self) -> np.ndarray | None:
        """A constant's entries, if they are known, few and of a common type."""
        if self.shape.size > LONGEST_TABLE:
            return None
        literal, dtype = self._fields.message(8), self.shape.dtype
        if dtype.name in _VARINT_LITERALS:
            entries = np.array(literal.integers(_VARINT_LITERALS[dtype.name])).astype(dtype)
        elif dtype.name in _RAW_LITERALS:
            entries = np.frombuffer(literal.data(_RAW_LITERALS[dtype.name]), dtype)
        else:
            return None
        return entries if entries.size == self.shape.size else None

    def frontend_attribute(self, key: str) -> str | None:
        if key.encode() not in self._serialised:
            return None
        entries = self._fields.message(68).messages(1)
        return next((entry.text(2) for entry in entries if entry.text(1) == key), None)

    def convolution(self, inputs: Shape, weights: Shape, outputs: Shape) -> Convolution:
        """Its window and axes, applied to arrays in these roles."""
        axes = self._fields.message(16)
        spatial = zip(axes.integers(11), axes.integers(6), axes.integers(12), strict=True)
        sweeps = [
            Sweep(inputs[i], weights[w], outputs[o], *map(window.integer, (2, 3, 5, 6)))
            for (i, w, o), window in zip(spatial, self._fields.message(15).messages(1), strict=True)
        ]
        return Convolution(
            outputs[axes.integer(9)], weights[axes.integer(3)], outputs[axes.integer(10)], sweeps
        )


@dataclass(eq=False)
class Computation:
    """The instructions are in the order of the text, in which they run if it is a schedule."""

    name: str
    instructions: list[Instruction]
    root: Instruction
    holds_a_loop: bool = False  # at any depth


@dataclass
class Module:
    """An entry computation, from which the others are reached.

    Attributes:
        donated: The entry's results that take an argument's place in memory.
        has_split_values: Whether it has notes for the partitioner, which has then yet to run.
    """

    entry: Computation
    is_scheduled: bool
    donated: list[int]
    has_split_values: bool


def read_module(
    serialised: bytes, *, is_scheduled: bool = False, is_abridged: bool = False, file: str = "-"
) -> Module:
    """`file` is the module's own, for operations that have no location but their place in it.

    The text of a module that `is_abridged` left out long constants, and the parser made them up.
    """
    module = Message(serialised)
    origins = _Origins(module.message(17), file)
    computations: dict[int, Computation] = {}
    bodies = module.messages(3)  # each comes after those that it calls
    schedule = {s.integer(1): s.message(2).integers(1) for s in module.message(7).messages(1)}
    every = [each for body in bodies for each in body.repeated(2)]
    rows = zip(every, *columns(every, (35, 9), (2, 3, 7, 36, 38)), strict=True)
    for body in bodies:
        made: dict[int, Instruction] = {}
        holds_a_loop = False
        own = itertools.islice(rows, len(body.repeated(2)))
        for whole, number, parameter, opcode, shape, metadata, operands, called in own:
            new = made[number] = Instruction(whole, opcode.decode(), shape, parameter)
            if operands:
                new.operands += map(made.__getitem__, unpacked(operands))
            if called:
                new.called += map(computations.__getitem__, unpacked(called))
                holds_a_loop |= any(inner.holds_a_loop for inner in new.called)
            new.scope, new.source = origins.of(metadata)
            if is_abridged and opcode == b"constant" and new.shape.size > _LONGEST_PRINTED_CONSTANT:
                new.literal = None
            holds_a_loop |= opcode == b"while"
        # A schedule leaves out only fusions and scalar functions, whose order does not matter.
        order = [*map(made.__getitem__, schedule.get(body.integer(5), made))]
        order = order if schedule else _as_written(made)
        computations[body.integer(5)] = Computation(
            body.text(1), order, made[body.integer(6)], holds_a_loop
        )
    for each in reversed(computations.values()):
        _return_marks(each)
    entry = computations[module.integer(6)]
    donated = [entry.root.span(alias.integers(1)).start for alias in module.message(8).messages(1)]
    is_split = (
        not is_scheduled
        and any(op.has_sharding for op in entry.instructions)
        and not module.data(12)
    )
    return Module(entry, is_scheduled, donated, is_split)


def _as_written(made: dict[int, Instruction]) -> list[Instruction]:
    """Numbers follow the text. The parser numbers an async call's own parameters after it."""
    numbers = {op: (op.opcode != "parameter", number) for number, op in made.items()}
    is_ordered = all(numbers[x] < numbers[op] for op in numbers for x in op.operands)
    return sorted(numbers, key=numbers.__getitem__) if is_ordered else list(numbers)


def _return_marks(computation: Computation) -> None:
    """A rewrite may leave a mark on a view of the result, and none on what computes it."""
    for view in reversed(computation.instructions):
        if view.mark and view.opcode in ("bitcast", "get-tuple-element", "fusion"):
            maker = view.called[0].root if view.called else view.operands[0]
            while view.called and maker.opcode == "bitcast":
                maker = maker.operands[0]
            if view.called and maker.opcode == "parameter":  # the whole fusion is a view
                maker = view.operands[maker.parameter_number]
            if not maker.mark and maker.scope in ("", view.scope):
                maker.mark, maker.scope, maker.source = view.mark, view.scope, view.source


class _Origins:
    """The scope and source line in an instruction's metadata."""

    def __init__(self, index: Message, own_file: str) -> None:
        self._own_file = own_file
        files = [name.decode(errors="replace") for name in index.repeated(1)]
        lines = [(files[at.integer(1) - 1], at.integer(3)) for at in index.messages(3)]
        # A frame stands for the innermost one, from it outward, that is not in a library.
        self._frames = [("", 0)]
        for frame in index.messages(4):
            own, parent = lines[frame.integer(1) - 1], frame.integer(2)
            outer = self._frames[parent] if 0 < parent < len(self._frames) else own
            self._frames.append(outer if is_library(own[0]) and not is_library(outer[0]) else own)
        self.of = functools.cache(self._of)

    def _of(self, serialised: bytes) -> tuple[str, str]:
        metadata = Message(serialised)
        file, line = metadata.text(3), metadata.integer(4)
        if 0 < metadata.integer(15) < len(self._frames):
            file, line = self._frames[metadata.integer(15)]
        file = self._own_file if file == "-" else file  # MLIR's name for text that it is handed
        # The name ends with the primitive's. A merged instruction lists several names.
        return metadata.text(2).partition(";")[0], f"{file}:{line}" if file else ""


@functools.lru_cache(maxsize=4096)
def _arrays(serialised: bytes) -> tuple[Shape, ...]:
    shape = Message(serialised)
    if shape.integer(2) == _TUPLE:
        return tuple(array for element in shape.repeated(4) for array in _arrays(element))
    return (Shape(shape.integers(3), dtype_of(shape.integer(2))),)


@functools.lru_cache(maxsize=256)
def _elements(serialised: bytes) -> tuple[list[Any], list[int]]:
    """A tuple's elements, and where each one's arrays start among all of them."""
    elements, starts = Message(serialised).repeated(4), [0]
    for element in elements:
        starts.append(starts[-1] + len(_arrays(element)))
    return elements, starts
