"""What a benchmark program declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Program:
    """A function, its arguments, and what is expected of cliffless on it.

    Attributes:
        passes: Exactly the passes that must fire.
        peer: The same computation in Numba or NumPy.
        targets: The least speed-up over stock, for "first call" and "run".
        tolerance: The largest absolute difference from the reference result.
        with_stock: Off where stock would take many minutes. The peer is then the reference.
        repeats: For a program with no kernel, how often to time the first calls. The least counts.
        scales: A program with fewer steps, whose compile time this one's must match.
    """

    name: str
    fn: Callable[..., Any]
    make_args: Callable[[], tuple[Any, ...]]
    passes: tuple[str, ...]
    peer: Callable[..., Any]
    targets: Mapping[str, float] = field(default_factory=dict)
    tolerance: float = 1e-5
    with_stock: bool = True
    repeats: int = 1
    scales: str | None = None
