"""Who defines and who uses each variable."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from cliffless.compat.jaxprs import Atom, Eqn, Var


class Step(Protocol):
    """An equation, or something that stands among equations."""

    @property
    def invars(self) -> Sequence[Atom]: ...
    @property
    def outvars(self) -> Sequence[Var]: ...
    @property
    def effects(self) -> Any: ...


S = TypeVar("S", bound=Step)


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def producers(eqns: Iterable[Eqn]) -> dict[Var, Eqn]:
    return {var: eqn for eqn in eqns for var in eqn.outvars}


def use_counts(eqns: Iterable[Step], results: Iterable[Atom]) -> Counter[Var]:
    return Counter(variables([*results, *(atom for eqn in eqns for atom in eqn.invars)]))


def live_eqns(eqns: Sequence[S], results: Iterable[Atom]) -> list[S]:
    """The equations that have an effect or that the results depend on."""
    needed = set(variables(results))
    kept = []
    for eqn in reversed(eqns):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            needed.update(variables(eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def in_dependency_order(
    eqns: Sequence[S], is_late: Callable[[S], bool] = lambda _: False
) -> list[S]:
    """Each equation after those that it reads, and otherwise as given. Effects keep their order.

    A late one waits while any other can go. Equations on a cycle, and those that depend on one,
    are left out.
    """
    defined_at = {var: i for i, eqn in enumerate(eqns) for var in eqn.outvars}
    followers: defaultdict[int, list[int]] = defaultdict(list)
    waiting, last_effect = [], None
    for i, eqn in enumerate(eqns):
        before = {defined_at[var] for var in variables(eqn.invars) if var in defined_at}
        if eqn.effects:
            before |= set() if last_effect is None else {last_effect}
            last_effect = i
        waiting.append(len(before))
        for earlier in before:
            followers[earlier].append(i)
    ranks = [(is_late(eqn), i) for i, eqn in enumerate(eqns)]
    ready, ordered = sorted(rank for rank in ranks if not waiting[rank[1]]), []
    while ready:
        _, i = heapq.heappop(ready)
        ordered.append(eqns[i])
        for later in followers[i]:
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready, ranks[later])
    return ordered


def without_copies(eqns: Sequence[Eqn], results: Sequence[Atom]) -> tuple[list[Eqn], list[Atom]]:
    """Each user reads the original instead. Unlike `fold_copies`, this can change the results."""
    originals: dict[Var, Atom] = {}

    def read(atoms: Sequence[Atom]) -> list[Atom]:
        return [originals.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]

    kept = []
    for eqn in eqns:
        if eqn.primitive.name == "copy":
            originals[eqn.outvars[0]] = read(eqn.invars)[0]
        else:
            kept.append(eqn.replace(invars=read(eqn.invars)))
    return kept, read(results)


def read_past_copies(eqns: Sequence[Eqn], results: Sequence[Atom]) -> list[Eqn]:
    """As `without_copies`, with copies at the end for the results that need one."""
    kept, originals = without_copies(eqns, results)
    copies, needed = producers(eqns), dict(zip(map(id, results), originals, strict=True))
    ends = (copies[var] for var in dict.fromkeys(variables(results)) if needed[id(var)] is not var)
    return [*kept, *(eqn.replace(invars=[needed[id(eqn.outvars[0])]]) for eqn in ends)]


def fold_copies(eqns: Sequence[Eqn], results: Iterable[Atom]) -> list[Eqn]:
    """Where a value is only copied, let its producer write the copy's variable instead."""
    uses, defined = use_counts(eqns, results), producers(eqns)
    renamed: dict[Var, Var] = {}
    kept = []
    for eqn in reversed(eqns):
        if not renamed.keys().isdisjoint(eqn.outvars):
            eqn = eqn.replace(outvars=[renamed.get(var, var) for var in eqn.outvars])
        source = eqn.invars[0] if eqn.primitive.name == "copy" else None
        if isinstance(source, Var) and source in defined and uses[source] == 1:
            renamed[source] = eqn.outvars[0]
        else:
            kept.append(eqn)
    return kept[::-1]
