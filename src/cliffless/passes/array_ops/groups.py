"""Growing a group of equations around a cliff, so that its large values need never be stored."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from cliffless.codegen.lower.lanes import FEWEST_OF_A_MAP
from cliffless.codegen.lower.program import is_on_demand
from cliffless.codegen.lower.support import screen
from cliffless.compat.jaxprs import Atom, Eqn, Var, aval_of
from cliffless.decompositions import restatements, samplers, windows
from cliffless.decompositions.expansions import LARGEST_SIDE, LINEAR_ALGEBRA, side_of
from cliffless.jaxpr.atoms import shape_of, size_of
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import live_eqns, variables
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.indexing import indexing_of
from cliffless.jaxpr.ops import ARITHMETIC, Kind, op_of
from cliffless.jaxpr.primitives import sides_of
from cliffless.jaxpr.values import Values
from cliffless.passes.array_ops.parts import Part, part_of

FEWEST_PAIRS = 2**17
GROWTH, _FRAME_OVERLAP, _FEW_COLUMNS, _LONGEST_OWN_ROW = 8, 1.25, 8, 4096
_LONGEST_OWN_TOTAL = 32
_JOINING = Kind.REDUCTION, Kind.SEARCH, Kind.JOIN


class Seed(NamedTuple):
    """Where a group starts. Its values are *large* from `least` elements on.

    Attributes:
        admits: Whether a part that uses the group's results may join it.
        fuses: Whether the group also takes in the work that makes its operands.
    """

    subject: str
    least: float
    admits: Callable[[Part], bool]
    fuses: bool = True


def is_free(part: Part) -> bool:
    """Whether an element can be computed without the others."""
    return part.is_a_view or is_on_demand(part.eqn)


def matrices_in(eqn: Eqn) -> int:
    """How many problems it solves, if each is small enough to be written out. Otherwise 0."""
    name = eqn.primitive.name
    if name in LINEAR_ALGEBRA and side_of(eqn) <= LARGEST_SIDE:
        return math.prod(shape_of(eqn.invars[0])[: -1 if "permutation" in name else -2])
    is_small_qr = name == "qr" and not eqn.params["pivoting"] and side_of(eqn) <= LARGEST_SIDE
    if is_small_qr or (op_of(eqn).kind is Kind.LINEAR_ALGEBRA and restatements.applies_to(eqn)):
        return math.prod(shape_of(eqn.invars[0])[:-2])
    if name == "sort" and restatements.applies_to(eqn):
        return size_of(eqn.invars[0]) // max(1, shape_of(eqn.invars[0])[eqn.params["dimension"]])
    if op_of(eqn).kind is Kind.CUMULATIVE:
        length = shape_of(eqn.invars[0])[eqn.params["axis"]]
        return size_of(eqn.invars[0]) // length if 0 < length <= _LONGEST_OWN_TOTAL else 0
    if name.startswith("scatter-") and (access := indexing_of(eqn)).batching:
        rows = math.prod(shape_of(access.operand)[axis] for axis in access.batching)
        return rows * (size_of(access.operand) <= _LONGEST_OWN_ROW * rows)
    return 0


class Graph:
    """The dataflow among one jaxpr's equations, each as a part."""

    def __init__(
        self, eqns: Sequence[Eqn], results: Sequence[Atom], values: Values, context: Context
    ) -> None:
        self.parts = [part_of(eqn, values) for eqn in eqns]
        self._makers = {var: part for part in self.parts for var in part.outvars}
        self._places = {part: i for i, part in enumerate(self.parts)}
        self._users: defaultdict[Var, list[Part | None]] = defaultdict(list)
        for var in variables(results):
            self._users[var].append(None)
        for part in reversed(self.parts):
            if part.effects or any(map(self._users.get, part.outvars)):
                for var in variables(part.invars):
                    self._users[var].append(part)
                for var in variables(part.late):
                    self._users[var].append(None)
        self._sources: dict[Var, int] = {}
        for part in self.parts:
            if is_free(part) or op_of(part.eqn).kind is Kind.REDUCTION:
                most = max(map(self._source_size, part.invars), default=1)
                self._sources |= {var: min(most, size_of(var)) for var in part.outvars}
        self._is_supported = functools.cache(functools.partial(_is_supported, context=context))

    def _source_size(self, atom: Atom) -> int:
        """The elements of the largest stored array that it is computed from."""
        return self._sources.get(atom, size_of(atom)) if isinstance(atom, Var) else size_of(atom)

    def seed_at(self, part: Part, is_slow: bool) -> Seed | None:
        """`is_slow` says that the part is a cliff by itself."""
        eqn, name, size = (
            part.eqn,
            part.eqn.primitive.name,
            max(map(size_of, part.outvars), default=0),
        )
        source, kind = max(map(self._source_size, part.invars), default=1), op_of(eqn).kind
        if (
            name == "gather"
            and part.is_a_view
            and size >= max(FEWEST_PAIRS, _FRAME_OVERLAP * source)
        ):
            return Seed("overlapping frames", size, functools.partial(self._fuses, size))
        is_outer = kind is Kind.ELEMENTWISE and size >= max(FEWEST_PAIRS, GROWTH * source)
        if is_outer and sum(self._source_size(x) > 1 for x in part.invars) > 1:
            least = GROWTH * source / 2
            return Seed("work on all pairs", least, functools.partial(self._fuses, least))
        if not is_slow:
            return None
        if name in windows.FUNCTIONS:
            return Seed(f"`{name}`", size, functools.partial(_is_aligned, size), "reduce" in name)
        if name in samplers.SAMPLERS:
            return Seed(f"`{name}`", size, functools.partial(_is_aligned, size), fuses=False)
        is_a_count = kind is Kind.REDUCTION and aval_of(part.outvars[0]).dtype.kind in "biu"
        if kind is Kind.SEARCH or part.late or is_a_count:
            return Seed(f"`{name}`", math.inf, lambda _: False)
        if (count := matrices_in(eqn)) >= FEWEST_OF_A_MAP:
            return Seed(f"a batch of small `{name}`s", count, functools.partial(_is_batched, count))
        return None

    def _fuses(self, least: float, part: Part) -> bool:
        """For pairs and frames: it reads no large array from memory, and leaves enough lanes."""
        if any(self._source_size(x) >= least and not self._is_derived(x) for x in part.invars):
            return False
        kind = op_of(part.eqn).kind
        if part.eqn.primitive.name == "dot_general":
            kind = Kind.REDUCTION if sides_of(part.eqn).short <= _FEW_COLUMNS else kind
        has_lanes = size_of(part.outvars[0]) >= FEWEST_OF_A_MAP
        return is_free(part) or part.after is not None or (kind in _JOINING and has_lanes)

    def _is_derived(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and self._makers.get(atom) in self._derived

    def grown(self, first: Part, seed: Seed) -> list[Part]:
        """The parts that use its large results, directly or not, and those that feed them."""
        self._derived, outside = {first}, set(first.outvars if first.after else ())
        reached, end = set(first.outvars), self._last_user(first)
        anchors = [first]
        for position in range(self._places[first] + 1, len(self.parts)):
            part = self.parts[position]
            if position > end:
                break
            if reached.isdisjoint(read := variables((*part.invars, *part.late))):
                continue
            reached.update(part.outvars)
            is_clear = outside.isdisjoint(read) and any(map(self._users.get, part.outvars))
            if is_clear and not part.effects and seed.admits(part) and self._is_supported(part):
                self._derived.add(part)
                end = max(end, self._last_user(part))
                anchors += [part] * any(
                    self._is_derived(x) and size_of(x) >= seed.least for x in read
                )
            if part not in self._derived or part.after:
                outside.update(part.outvars)
        needed = [var for part in anchors for var in part.outvars]
        members = self._without_tails(live_eqns(self._in_order(self._derived), needed))
        return self.with_makers(members, None if seed.fuses else first)

    def _without_tails(self, members: Sequence[Part]) -> list[Part]:
        """Drops what XLA can compute on demand from a result that is stored anyway."""
        group = set(members)
        for part in reversed(members[1:]):
            users = (user for var in part.outvars for user in self._users[var])
            if is_free(part) and all(user and user not in group for user in users):
                own = [x for x in variables(part.invars) if self._makers.get(x) in group]
                if all(self._is_stored(x, group) for x in own):
                    group.remove(part)
        return self._in_order(group)

    def _is_stored(self, var: Var, group: set[Part]) -> bool:
        return not is_free(self._makers[var]) and not group.issuperset(self._users[var])

    def with_makers(self, members: Sequence[Part], unfused: Part | None = None) -> list[Part]:
        """Adds the work on their operands that XLA would fuse into them."""
        group = set(members)
        pending = [(part, 0) for part in members if part is not unfused]
        while pending:
            user, spread = pending.pop()
            spread = max(spread, *map(size_of, user.outvars))
            for var in variables(user.invars):
                maker = self._makers.get(var)
                if maker and maker not in group and self._is_worth_taking(maker, spread, group):
                    group.add(maker)
                    pending.append((maker, spread))
        return self._in_order(group)

    def _is_worth_taking(self, maker: Part, spread: int, group: Collection[Part]) -> bool:
        """Its result is broadcast to `spread` elements."""
        (result, *others), kind = maker.outvars, op_of(maker.eqn).kind
        is_unstored = self._source_size(result) * GROWTH <= size_of(result)
        if not (is_free(maker) or (is_unstored and not maker.after)) or others:
            return False
        if not self._is_supported(maker):
            return False
        if size_of(result) * GROWTH <= spread or size_of(result) == 1:
            return self._only_spreads(maker)  # other work would be repeated, for rows and columns
        if kind in (Kind.VIEW, Kind.IDENTITY) or self._only_spreads(maker):
            return True
        readers = self._users[result]
        is_cheap = maker.eqn.primitive.name in ARITHMETIC or maker.is_a_view
        return all(
            each in group or (each is not None and is_cheap and (is_free(each) or is_unstored))
            for each in readers
        )

    def cones(self, members: Sequence[Part], least: float) -> Iterator[list[Part]]:
        """A group for each small or stored result. Each computes the large values for itself."""
        inner = [
            part
            for part in members
            if not is_free(part) or size_of(part.outvars[0]) >= least or self._only_spreads(part)
        ]
        large = [p for p in inner if not p.after and (is_free(p) or size_of(p.outvars[0]) >= least)]
        stored = self.results_of(inner)
        for root in inner:
            if root not in large or any(var in stored for var in root.outvars):
                before = [part for part in large if self._places[part] < self._places[root]]
                yield live_eqns([*before, root], root.outvars)

    @staticmethod
    def _only_spreads(part: Part) -> bool:
        return part.eqn.primitive.name in ("broadcast_in_dim", "iota")

    def results_of(self, members: Sequence[Part]) -> list[Var]:
        """What others use, but for what XLA can still fuse into them from the operands."""
        group, worked = set(members), set[Var]()
        for part in members:
            if not is_free(part) or not worked.isdisjoint(variables(part.invars)):
                worked.update(part.outvars)
        defined = (var for part in members for var in part.outvars)
        return [var for var in defined if var in worked and not group.issuperset(self._users[var])]

    def readers_of(self, var: Var) -> int:
        return len(set(self._users[var]))

    def _last_user(self, part: Part) -> int:
        users = (user for var in part.outvars for user in self._users[var] if user)
        return max(map(self._places.__getitem__, users), default=0)

    def _in_order(self, parts: Iterable[Part]) -> list[Part]:
        return sorted(parts, key=self._places.__getitem__)


def _is_supported(part: Part, context: Context) -> bool:
    try:
        screen([part.eqn], context, lambda _: None)
    except Declined:
        return False
    return True


def _is_aligned(size: int, part: Part) -> bool:
    """For a window's results: elementwise work on them."""
    kind = op_of(part.eqn).kind
    return kind in (Kind.ELEMENTWISE, Kind.IDENTITY) and size_of(part.outvars[0]) == size


def _is_batched(count: int, part: Part) -> bool:
    """For small problems: more such work on each."""
    eqn, sizes = part.eqn, list(map(size_of, part.outvars))
    if not all(size and size % count == 0 for size in sizes) or part.after:
        return False
    if max(map(size_of, (*eqn.invars, *eqn.outvars))) > count * _LONGEST_OWN_ROW:
        return False
    is_small = max(sizes) <= count * LARGEST_SIDE**2
    is_plain = is_free(part) or op_of(eqn).kind in _JOINING or matrices_in(eqn) >= count
    return is_plain or (
        is_small and eqn.primitive.name in ("reshape", "dot_general", "custom_linear_solve")
    )
