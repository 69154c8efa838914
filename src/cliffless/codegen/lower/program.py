"""A region with its calls opened. A variable is defined once, and inner bodies see outer ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import TypeAlias

from cliffless.compat.jaxprs import Atom, Eqn, Var
from cliffless.jaxpr.dataflow import variables
from cliffless.jaxpr.ops import Kind, axis_map, op_of


@dataclass(eq=False)
class Body:
    """Nodes and their results. `laid_out` are transposes to store, for a product to read."""

    nodes: list["Node"]
    results: list[Atom]
    laid_out: set[Eqn] = field(default_factory=set)

    def outer(self, *bound: Var) -> list[Var]:
        """What it reads and does not define, apart from `bound`."""
        defined = {*bound, *(var for node in self.nodes for var in node.outvars)}
        read = variables([*(atom for node in self.nodes for atom in node.invars), *self.results])
        return [var for var in dict.fromkeys(read) if var not in defined]

    @property
    def loop(self) -> "Loop | None":
        """The region's own loop, which is the last."""
        return next((node for node in self.nodes[::-1] if isinstance(node, Loop)), None)


def _have_effects(bodies: Sequence[Body]) -> bool:
    return any(node.effects for body in bodies for node in body.nodes)


@dataclass(eq=False)
class Loop:
    """A scan, or with a `test` a while loop. Results are the carries, then the stacked values.

    `ramps` has the first value and the step of each row that comes from an `arange`.
    """

    body: Body
    carries: list[Var]
    initial: list[Atom]
    outvars: list[Var]
    test: Body | None = None
    rows: list[Var] = field(default_factory=list)
    sequences: list[Atom] = field(default_factory=list)
    length: int = 0
    reverse: bool = False
    ramps: dict[Var, tuple[int, int]] = field(default_factory=dict)

    @property
    def bodies(self) -> list[Body]:
        return [self.body] if self.test is None else [self.test, self.body]

    @property
    def invars(self) -> list[Atom]:
        outer = (var for body in self.bodies for var in body.outer(*self.carries, *self.rows))
        return [*self.initial, *self.sequences, *outer]

    @property
    def effects(self) -> bool:
        return _have_effects(self.bodies)

    def keep(self, kept: Sequence[bool]) -> None:
        """Drops the other results, and the carries among them."""
        self.body.results = list(compress(self.body.results, kept))
        self.carries = list(compress(self.carries, kept))
        self.initial = list(compress(self.initial, kept))
        self.outvars = list(compress(self.outvars, kept))


@dataclass(eq=False)
class Branching:
    index: Atom
    bodies: list[Body]
    outvars: list[Var]

    @property
    def invars(self) -> list[Atom]:
        return [self.index, *(var for body in self.bodies for var in body.outer())]

    @property
    def effects(self) -> bool:
        return _have_effects(self.bodies)


@dataclass(eq=False)
class Update:
    """`target` with the windows of a scatter or a `dynamic_update_slice` changed.

    Attributes:
        combine: The operation on the old and the new value, or None to take the new.
        masks: Arrays of the target's shape, with the value that each needs for an entry to change.
    """

    eqn: Eqn
    target: Atom
    outvars: list[Var]
    combine: str | None
    masks: tuple[tuple[Atom, bool], ...] = ()
    effects = False

    @property
    def invars(self) -> list[Atom]:
        return [self.target, *self.eqn.invars[1:], *(mask for mask, _ in self.masks)]


@dataclass(eq=False)
class Call:
    """An equation that a routine runs.

    Attributes:
        written: The equation for which XLA would call that routine.
        index: For a callback, the equation that says which function it is.
        is_fatal: The program ends with an error at this callback, or just before it.
    """

    eqn: Eqn
    written: Eqn
    index: Eqn | None = None
    is_fatal: bool = False

    @property
    def invars(self) -> list[Atom]:
        return [*self.eqn.invars, *(self.index.outvars if self.index else ())]

    @property
    def outvars(self) -> list[Var]:
        return self.eqn.outvars

    @property
    def effects(self) -> bool:
        return bool(self.eqn.effects)


Node: TypeAlias = Eqn | Loop | Branching | Update | Call


def name_of(node: Node | None) -> str:
    """The primitive, for a node that is an equation."""
    return node.primitive.name if isinstance(node, Eqn) else ""


def kind_of(node: Node | None) -> Kind | None:
    return op_of(node).kind if isinstance(node, Eqn) else None


def is_on_demand(node: Node) -> bool:
    """Whether an element can be computed without the others.

    A reshape that merges or splits axes has no affine index: it relabels stored elements.
    """
    if isinstance(node, Eqn) and name_of(node) == "reshape":
        return axis_map(node, node.outvars[0]) is not None
    return kind_of(node) in (Kind.IDENTITY, Kind.ELEMENTWISE, Kind.VIEW, Kind.LOOKUP)


def every_node(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for body in node.bodies if isinstance(node, Loop | Branching) else ():
            yield from every_node(body.nodes)
