"""A cost that is stored on an operation, so that it survives compiling and dumping.

It is the frontend attribute `cliffless_cost`, in the form of a URL's query:

    cliffless_cost="name=flash&flops=8192&elements=512"

A function of several operations has the mark on one of them. The others lie in a scope with the
mark's name, `with_cost[flash]`, and are covered by it.
"""

import math
import re
from dataclasses import asdict, dataclass, fields
from urllib.parse import parse_qsl, urlencode

from cliffless.jaxpr.work import Work

ATTRIBUTE = "cliffless_cost"
KERNEL = "cliffless_"  # how the names of our own kernels start, in marks and as calls' targets
_SCOPE = re.compile(r"with_cost\[([^\]]*)\]")


@dataclass(frozen=True)
class Mark:
    """A cost stored on an operation. A figure that is None is counted as usual.

    Attributes:
        elements: Of the marked operation's first result when it was marked, or 0 if the figures
            are final. `vmap` and partitioning change that size, and the cost in proportion.
        runs: How often the marked operation runs for these figures, in the function's own loops.
            It is 0 if that depends on data; those loops then count once.
        partial: 1 if the figures leave out a part that could not be counted.
        loops: How often it starts a loop whose trip count depends on data. The figures include one
            iteration each time, of `loop_flops` and `loop_transcendentals`.
    """

    name: str
    flops: float
    transcendentals: float | None = None
    bytes_accessed: float | None = None
    elements: int = 0
    runs: int = 1
    partial: int = 0
    loops: int = 0
    loop_flops: float = 0
    loop_transcendentals: float = 0

    def __str__(self) -> str:
        defaults = {field.name: field.default for field in fields(self)}
        return urlencode({k: v for k, v in asdict(self).items() if v != defaults[k]})

    @classmethod
    def parse(cls, text: str) -> "Mark":
        """Reads an attribute, and ignores keys that a later release may add."""
        given = dict(parse_qsl(text))
        try:
            figures = {f.name: _count(given[f.name]) for f in fields(cls)[1:] if f.name in given}
            return cls(given["name"], **figures)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the attribute {ATTRIBUTE}={text!r} is not a cost") from error

    @property
    def scope(self) -> str:
        return f"with_cost[{self.name}]"

    def share(self, elements: int, devices: int) -> float:
        """The part of the figures for one run of an operation with a result of this size."""
        # Rounding undoes the compiler's padding.
        scale = round(elements * devices / self.elements) / devices if self.elements else 1
        return scale / self.runs if self.runs > 1 else scale

    def replacing(self, counted: Work, share: float) -> Work:
        """`counted`, with this share of each figure that the mark has in place of its own."""
        return Work(
            self.flops * share,
            counted.transcendentals
            if self.transcendentals is None
            else self.transcendentals * share,
            counted.bytes_accessed if self.bytes_accessed is None else self.bytes_accessed * share,
        )


def safe_name(text: str) -> str:
    """The name without the slashes and brackets that scopes are written with."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text).strip("_") or "function"


def covering_names(scope: str) -> list[str]:
    """Of the marks whose scopes enclose this one, outermost first."""
    return _SCOPE.findall(scope) if "with_cost[" in scope else []


def _count(text: str) -> int:
    value = int(text) if text.isdecimal() else float(text)
    if not 0 <= value < math.inf:
        raise ValueError(text)
    return round(value)
