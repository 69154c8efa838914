"""The numbers that steer loops, as expressions of constants and of the loops' own carries.

A jaxpr and an HLO module are both read into this form. Operations have JAX's names.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

_MOST_OPERATIONS = 150  # in one expression
LONGEST_TABLE = 2**16


class NotFixed(Exception):
    """The program's text does not fix the value, or it would take too long to find."""


@dataclass(frozen=True)
class Carry:
    """What a loop holds in one position, as an iteration starts."""

    loop: Any
    position: int


@dataclass(frozen=True)
class Operation:
    name: str
    operands: tuple["Scalar", ...]
    dtype: np.dtype


@dataclass(frozen=True)
class Entry:
    """Of a constant vector."""

    table: tuple[Any, ...]
    index: "Scalar"
    dtype: np.dtype


Scalar: TypeAlias = np.generic | Carry | Operation | Entry
# Gives an operand's entry at an index, which only a vector needs.
OperandReader: TypeAlias = Callable[[int, "Scalar | None"], Scalar]


def _divide(x: Any, y: Any) -> Any:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod},
    **{"neg": np.negative, "abs": np.abs, "sign": np.sign, "floor": np.floor, "ceil": np.ceil},
    **{"max": np.maximum, "min": np.minimum, "clamp": lambda low, x, high: np.clip(x, low, high)},
    **{"eq": np.equal, "lt": np.less, "le": np.less_equal},
    **{"ne": np.not_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"shift_left": np.left_shift, "shift_right_arithmetic": np.right_shift},
    "shift_right_logical": lambda *xs: np.right_shift(*(x.view(f"u{x.itemsize}") for x in xs)),
    "select_n": lambda which, *cases: np.choose(which, cases, mode="clip"),
    "convert_element_type": lambda x: x,
    "square": np.square,
    "pow": np.power,
}
_KEEP_ENTRIES = {"broadcast_in_dim", "reshape", "squeeze"}
_INDEX = np.dtype(np.int64)


class Budget:
    """Ends the reading of one expression that has grown too large."""

    def __init__(self) -> None:
        self._left = _MOST_OPERATIONS

    def spend(self) -> None:
        self._left -= 1
        if self._left < 0:
            raise NotFixed


def index_into(shape: Sequence[int], dtype: Any, index: Scalar | None) -> Scalar | None:
    """The index that an array of this type needs. Raises unless it is a scalar or a vector."""
    size = math.prod(shape)
    is_plain = isinstance(dtype, np.dtype) and dtype.kind in "biuf"
    if not is_plain or size not in (1, max(shape, default=1)) or (size != 1 and index is None):
        raise NotFixed
    return None if size == 1 else index


def constant(array: np.ndarray, index: Scalar | None) -> Scalar:
    if index is None:
        return array.flat[0]
    if array.size > LONGEST_TABLE:
        raise NotFixed
    return Entry(tuple(array.ravel().tolist()), index, array.dtype)


def result_of(
    name: str,
    shapes: Sequence[Sequence[int]],
    dtype: np.dtype,
    index: Scalar | None,
    operand: OperandReader,
) -> Scalar:
    """One entry of the result of an operation whose operands have these shapes."""
    if name in _FUNCTIONS:
        return Operation(name, tuple(operand(i, index) for i in range(len(shapes))), dtype)
    if name in _KEEP_ENTRIES:
        return operand(0, index)
    if name == "iota":
        return Operation("convert_element_type", (np.int64(0) if index is None else index,), dtype)
    last = np.int64(math.prod(shapes[0]) - 1) if shapes else np.int64(0)
    if name == "rev" and index is not None:
        return operand(0, Operation("sub", (last, index), _INDEX))
    if name == "dynamic_slice" and index is None and shapes[0]:
        start = operand(1 + int(np.argmax(shapes[0])), None)
        return operand(0, Operation("clamp", (np.int64(0), start, last), _INDEX))
    raise NotFixed


def carries_in(scalar: Scalar) -> Iterator[Carry]:
    if isinstance(scalar, Carry):
        yield scalar
    elif isinstance(scalar, Entry):
        yield from carries_in(scalar.index)
    elif isinstance(scalar, Operation):
        for operand in scalar.operands:
            yield from carries_in(operand)


def evaluate(scalar: Scalar, carries: Mapping[Carry, np.ndarray]) -> np.ndarray:
    """For many iterations at once."""
    if isinstance(scalar, Carry):
        return carries[scalar]
    if isinstance(scalar, Entry):
        return np.array(scalar.table, scalar.dtype)[evaluate(scalar.index, carries)]
    if isinstance(scalar, Operation):
        operands = [evaluate(operand, carries) for operand in scalar.operands]
        try:
            return np.asarray(_FUNCTIONS[scalar.name](*operands)).astype(scalar.dtype)
        except (FloatingPointError, ValueError):  # XLA's answer would not be NumPy's
            raise NotFixed from None
    return np.asarray(scalar)
