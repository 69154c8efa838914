"""A program as the counters see it. A jaxpr and an HLO module are both read into this form."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from cliffless.counting.marks import Mark
from cliffless.jaxpr.work import NOTHING, Work

Node = TypeVar("Node")

RECOMPUTATION = "rematted_computation"  # JAX's scope for what `jax.checkpoint` computes again
OUTLINE = "cliffless_outline"
ROUNDS = "cliffless_rounds"  # around a loop whose calls of a kernel share out one loop's steps

_JITS = re.compile(r"\b(p?jit|pmap|xla_pmap)\([^()]*\)")
_TRANSFORMATIONS = re.compile(r"\b(jvp|transpose|vmap)\(|\)")
_STRUCTURE = re.compile(
    rf"(^|/)(while/(body_pred|body|cond)|cond/branch_\d+_fun|closed_call|eval_jaxpr|checkpoint"
    rf"|shard_map|{ROUNDS}|{OUTLINE}\[[^\]]*\]"
    rf"|{RECOMPUTATION})(?=/|$)"
)


@dataclass(slots=True)
class Entry:
    """One operation.

    Attributes:
        work: Its own, without its bodies'. None if no rule covers it.
        scope: JAX's name stack, with the transformations in it.
        source: Anything whose `str` is `file:line`. Finding that can be slow, so it may be lazy.
        elements: The size of its first result.
        is_call: Whether code outside XLA does the work.
        bodies: One, which runs `trips` times, or several, of which one runs.
        trips: On average. None if they depend on data.
        details: Further figures of its own, by name, which are added up as its work is.
        instruction: The one of an HLO module that it is, or that it is fused into.
    """

    name: str
    work: Work | None = NOTHING
    scope: str = ""
    source: Any = ""
    elements: int = 0
    mark: Mark | None = None
    is_call: bool = False
    bodies: tuple["Body", ...] = ()
    trips: float | None = 1
    is_loop: bool = False
    details: Mapping[str, float] | None = None
    instruction: Any = None


@dataclass(eq=False)
class Body:
    """The operations of a function. One that several share is counted only once."""

    ops: list[Entry] = field(default_factory=list)


def inside_out(root: Node, inner: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """Each node once, after those inside it. Calls may be nested deeper than Python's stack."""
    path, seen = [(root, iter(inner(root)))], {root}
    while path:
        if (node := next((x for x in path[-1][1] if x not in seen), None)) is None:
            yield path.pop()[0]
        else:
            seen.add(node)
            path.append((node, iter(inner(node))))


def bodies_in(root: Body) -> list[Body]:
    """Itself last, and each after those that it runs."""
    return [*inside_out(root, lambda body: (inner for op in body.ops for inner in op.bodies))]


def named_scope(scope: str) -> str:
    """Only the names that `jax.named_scope` gave, as Flax and Equinox do for their modules."""
    plain = _STRUCTURE.sub("", _TRANSFORMATIONS.sub("", _JITS.sub("", scope)))
    return "/".join(filter(None, plain.split("/")))
