"""What is counted, and the shapes that it is counted from."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True, slots=True)
class Work:
    """Arithmetic operations, transcendental functions, and bytes read or written."""

    flops: float = 0
    transcendentals: float = 0
    bytes_accessed: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.flops + other.flops,
            self.transcendentals + other.transcendentals,
            self.bytes_accessed + other.bytes_accessed,
        )

    def __mul__(self, times: float) -> "Work":
        return Work(self.flops * times, self.transcendentals * times, self.bytes_accessed * times)

    def rounded(self) -> "Work":
        return Work(round(self.flops), round(self.transcendentals), round(self.bytes_accessed))

    @property
    def computes(self) -> bool:
        return bool(self.flops or self.transcendentals)


NOTHING, FLOP, TRANSCENDENTAL = Work(), Work(flops=1), Work(transcendentals=1)


class Shape(tuple[int, ...]):
    """An array's sizes. It also answers to `shape`, `dtype`, `ndim`, `size` and `nbytes`."""

    dtype: Any
    size: int
    nbytes: int

    def __new__(cls, sizes: Any, dtype: Any = None) -> Self:
        self = super().__new__(cls, sizes)
        self.dtype, self.size = dtype, math.prod(self)
        self.nbytes = self.size * getattr(dtype, "itemsize", 0)
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self)

    @property
    def ndim(self) -> int:
        return len(self)


def as_count(value: Any, what: str) -> int:
    number = value.item() if hasattr(value, "item") and value.shape == () else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{what} must be a number, not {value!r}.")
    if not 0 <= float(number) < float("inf"):
        raise ValueError(f"{what} must be finite and not negative, and is {value!r}.")
    return int(round(number))  # noqa: RUF046  (NumPy's scalars round to their own types)
