"""The translator: an opened region, with the loops and branches in it, as one kernel."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, cast

from cliffless.codegen import ir
from cliffless.codegen.ir import Affine
from cliffless.codegen.lower import calls, counters, reductions, writes
from cliffless.codegen.lower.fusion import loose_indices, stored_in
from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.memory import Memory
from cliffless.codegen.lower.places import Place
from cliffless.codegen.lower.program import (
    Body,
    Branching,
    Call,
    Loop,
    Node,
    Update,
    every_node,
    is_on_demand,
    kind_of,
)
from cliffless.codegen.region import Region
from cliffless.codegen.unrolling import short_axis
from cliffless.codegen.verify import verify
from cliffless.compat.jaxprs import Atom, Eqn, Var
from cliffless.jaxpr.atoms import identity_of, size_of
from cliffless.jaxpr.dataflow import variables
from cliffless.jaxpr.ops import VIEWS, Kind, named
from cliffless.perf.machine import ASSUMED_TRIPS

RULES: dict[str, Callable[[Memory, Eqn], None]] = {
    **dict.fromkeys(named(Kind.REDUCTION), reductions.reduction),
    **dict.fromkeys(named(Kind.SEARCH), reductions.search),
    **dict.fromkeys(named(Kind.CUMULATIVE), reductions.running_total),
    "dot_general": reductions.product,
    **dict.fromkeys(("concatenate", "stack"), writes.join),
    "pad": writes.pad,
    "reshape": writes.relabel,
}

MOST_COPIED = 256  # elements of a carry that is kept in scratch memory, close at hand
_MOST_IN_REGISTERS = 16
_REJECTION_ROUNDS = 3  # the only loops in a map are those of samplers
_MOST_TRANSPOSED = 2**15  # elements of a carry that is kept there for its short axis to come first
_MOST_NODES_TRIED_TWICE, _FEWEST_LANES, _FEWEST_SHARED_WEIGHTS = 150, 8, 256


class Translation(NamedTuple):
    kernel: ir.Kernel
    operands: list[Atom]


def translate(region: Region, body: Body, lanes: Lanes, strict: bool) -> Translation:
    """The kernel for a region that has been opened as `body`."""
    memory = Memory(lanes, region)
    places = [Place.argument(result.parts, result.permutation) for result in region.results]
    translator = _Translator(
        memory, list(zip(places, body.results, strict=True)), region.reusable, loose_indices(body)
    )
    for operand in body.outer() if lanes.fill_vectors else ():
        if any(lanes.of(operand)) and 1 < memory.size(operand) <= MOST_COPIED:
            readers = sum(any(x is operand for x in node.invars) for node in body.nodes)
            if readers > 1 and operand not in lanes.recomputed:  # so that it is gathered only once
                memory.save(operand)
    translator.run(body)
    memory.write_all(translator.unwritten)
    outputs, statements = tuple(place.buffer for place in places), tuple(memory.statements)
    is_repeatable = lanes.is_a_map and body.loop is None
    kernel = ir.Kernel(
        memory.buffers, outputs, lanes.axes, statements, translator.in_place, is_repeatable
    )
    if strict:
        verify(kernel)
    return Translation(kernel, memory.operands)


def translations(region: Region, body: Body, strict: bool) -> Iterator[Translation]:
    """The kernel with its lanes apart, and as one lane unless that has nothing to gain."""
    if (lanes := Lanes(body)).axes:
        yield translate(region, body, lanes, strict)
    if not lanes.axes or _may_be_better_as_one(list(every_node(body.nodes)), lanes):
        yield translate(region, body, Lanes(body, at_most_one=True), strict)


def _may_be_better_as_one(nodes: Sequence[Node], lanes: Lanes) -> bool:
    """Not if lanes hold only scalars. A large body is translated again only for a reason."""
    whole = math.prod(axis.extent for axis in lanes.axes)
    computed = (n for n in nodes if isinstance(n, Eqn) and kind_of(n) is not Kind.VIEW)
    arrays = (var for node in computed for var in node.outvars)
    if all(size_of(var) in (1, whole) and math.prod(lanes.own_shape(var)) == 1 for var in arrays):
        return False
    if len(nodes) <= _MOST_NODES_TRIED_TWICE or whole < _FEWEST_LANES or lanes.repeats_work:
        return True
    factors = (x for node in nodes if kind_of(node) is Kind.PRODUCT for x in node.invars)
    return any(size_of(x) >= _FEWEST_SHARED_WEIGHTS and not any(lanes.of(x)) for x in factors)


class _Translator:
    def __init__(
        self,
        memory: Memory,
        outputs: list[tuple[Place, Atom]],
        reusable: Collection[Var],
        indices: Collection[Eqn],
    ) -> None:
        self.in_place: dict[ir.Buffer, ir.Buffer] = {}
        self.unwritten, self._memory, self._reusable = outputs, memory, reusable
        self._indices = indices

    def _outputs_for(self, var: Var) -> list[Place]:
        return [place for place, atom in self.unwritten if atom is var]

    def run(self, body: Body, carried: Sequence[Place] = ()) -> None:
        """Writes the body's nodes. Its first results will go to the `carried` places."""
        memory, indices = self._memory, self._indices
        stored = stored_in(body, memory.lanes, indices)
        last_uses = {var: i for i, node in enumerate(body.nodes) for var in variables(node.invars)}
        last_uses |= dict.fromkeys(variables(body.results), len(body.nodes))
        defined = {var: i for i, node in enumerate(body.nodes) for var in node.outvars}
        homes = {identity_of(x): place for x, place in zip(body.results, carried, strict=False)}

        def needed_after(i: int) -> list[Var]:
            return [var for var, last in last_uses.items() if defined.get(var, -1) < i < last]

        for i, node in enumerate(body.nodes):
            if isinstance(node, Update):
                writes.update(memory, node, needed_after(i))
            elif isinstance(node, Loop):
                self._loop(node, needed_after(i))
            elif isinstance(node, Call):
                calls.call(memory, node)
            elif isinstance(node, Branching):
                self._branching(node, needed_after(i))
            elif is_on_demand(node) or node in indices:
                memory.lazy.update(dict.fromkeys(node.outvars, node))
                result = node.outvars[0]
                if (counted := counters.followed(node, memory.counters)) is not None:
                    memory.counters[result] = counted
                elif (
                    result in stored
                    and result in homes
                    and memory.size(result) > _MOST_IN_REGISTERS
                ):
                    memory.save_over(homes[result], result, needed_after(i))
                elif node in body.laid_out:
                    memory.write(place := Place.aligned(result, memory.lanes), result)
                    memory.bind(result, place)
                elif result in stored:
                    memory.save(result)
            else:
                RULES[node.primitive.name](memory, node)

    def _loop(self, loop: Loop, needed: Sequence[Atom]) -> None:
        memory, count, operands = self._memory, len(loop.carries), loop.invars
        invariants = dict.fromkeys(variables(operands[count + len(loop.sequences) :]))
        copies = [(memory.allocate(v), v) for v in invariants if self._is_worth_a_register(v)]
        memory.write_all(copies)
        for place, var in copies:
            memory.bind(var, place)
        scalars = {i: memory.allocate(x) for i, x in enumerate(loop.initial) if memory.size(x) == 1}
        memory.write_all((place, loop.initial[i]) for i, place in scalars.items())
        places = [
            scalars.get(i) or self._carry_place(loop, i, [*needed, *operands[i + 1 :]])
            for i in range(count)
        ]
        stacks = [self._outputs_for(var) or [memory.allocate(var)] for var in loop.outvars[count:]]
        counter = ir.Axis(loop.length)
        row = Affine.of(counter) * -1 + (loop.length - 1) if loop.reverse else Affine.of(counter)
        for var, place in zip(loop.carries, places, strict=True):
            memory.bind(var, place)
        for var, sequence in zip(loop.rows, loop.sequences, strict=True):
            is_lazy = identity_of(sequence) in memory.lanes.recomputed
            if var in loop.ramps or (is_lazy and memory.place_of(sequence) is None):
                memory.rows[var] = sequence, row
            else:
                memory.bind(var, memory.stored(sequence).row(row))
        memory.counters |= {var: row * step + first for var, (first, step) in loop.ramps.items()}
        if loop.test is None:
            memory.counters.update(list(counters.carried_counters(loop, counter, memory.counters)))
        with memory.inner_body(places) as step:
            memory.ranges.update(() if loop.test is None else counters.tested_ranges(loop))
            self.run(loop.body, places)
            targets = [[p] for p in places] + [[p.row(row) for p in each] for each in stacks]
            pairs = zip(targets, loop.body.results, strict=True)
            memory.write_all((place, result) for each, result in pairs for place in each)
        if loop.test is None:
            memory.statements.append(ir.Loop(counter, (), tuple(step)))
        else:
            with memory.inner_body(()) as test:
                self.run(loop.test)
                flag = self._any(loop.test.results[0])
            trips = _REJECTION_ROUNDS if memory.lanes.is_a_map else ASSUMED_TRIPS
            memory.statements.append(ir.While(tuple(test), flag, tuple(step), trips))
        for var, place in zip(loop.outvars, (*places, *(each[0] for each in stacks)), strict=True):
            memory.bind(var, place)
        self.unwritten = [pair for pair in self.unwritten if not any(pair[0] in s for s in stacks)]

    def _is_worth_a_register(self, invariant: Var) -> bool:
        """LLVM cannot tell that an operand does not change, and would load it at every step."""
        memory, source = self._memory, cast(Atom, invariant)
        while isinstance(source, Var) and not memory.place_of(source) and source in memory.lazy:
            if memory.lazy[source].primitive.name not in VIEWS | {"dynamic_slice"}:
                return False
            source = memory.lazy[source].invars[0]
        place, most = memory.place_of(source), _MOST_IN_REGISTERS if source is invariant else 1
        is_operand = place is not None and place.buffer.lanes is None
        is_small = memory.size(invariant) <= most
        return is_operand and is_small and invariant not in memory.lanes.recomputed

    def _carry_place(self, loop: Loop, position: int, needed: Sequence[Atom]) -> Place:
        """A large carry of the outermost loop lives in its result, if lanes do not share it."""
        memory, initial, final = self._memory, loop.initial[position], loop.outvars[position]
        output, is_reusable = (
            next(iter(self._outputs_for(final)), None),
            identity_of(initial) in self._reusable,
        )
        is_private = set(memory.lanes.of(final)) >= set(memory.lanes.axes)
        is_only_updated = _origin(loop.body, loop.body.results[position]) is loop.carries[position]
        most = _MOST_IN_REGISTERS if is_only_updated else MOST_COPIED
        if not is_only_updated and short_axis(memory.lanes.own_shape(final)) is not None:
            most = _MOST_TRANSPOSED
        if output is None or not is_private or memory.size(final) <= most:
            return memory.claim(initial, needed)
        if is_reusable and output.strides == memory.stored(initial).strides:
            self.in_place[memory.stored(initial).buffer] = output.buffer
        else:
            memory.write(output, initial)
        return output

    def _any(self, flags: Atom) -> ir.Buffer:
        """A buffer that says whether any of this lane's flags is set."""
        memory = self._memory
        lanes, shape = tuple(filter(None, memory.lanes.of(flags))), memory.lanes.own_shape(flags)
        place = Place(ir.Buffer(ir.BOOL, 1, lanes=lanes), (), (0,))
        with memory.stage() as writer:

            def include(at: tuple[Affine, ...], found: ir.Item) -> list[ir.Item]:
                index = writer.over(flags, {a: i for a, i in enumerate(at) if shape[a] > 1})
                return [writer.do("or", found, writer.evaluate(flags, index))]

            writer.store(place, (), writer.fold(shape, include, [ir.Constant(ir.BOOL, False)])[0])
        return place.buffer

    def _branching(self, node: Branching, needed: Sequence[Atom]) -> None:
        memory, operands = self._memory, variables(node.invars)
        index = memory.copy(node.index)
        places, taken = [], {}
        for position, result in enumerate(node.outvars):
            origins = (_origin(body, body.results[position]) for body in node.bodies)
            old = next((v for v in variables(origins) if v in operands and v not in taken), None)
            if old is None or memory.size(result) <= _MOST_IN_REGISTERS:
                places.append(memory.allocate(result))
            else:  # the branches get the array to update, in the place of their result
                taken[old] = memory.claim(old, [*needed, *(v for v in operands if v is not old)])
                places.append(taken[old])
        branches = []
        for body in node.bodies:
            with memory.inner_body(taken.values()) as statements:
                for var, place in taken.items():
                    memory.bind(var, place)
                self.run(body)
                memory.write_all(zip(places, body.results, strict=True))
            branches.append(tuple(statements))
        memory.statements.append(ir.Switch(index.buffer, tuple(branches)))
        for var, place in zip(node.outvars, places, strict=True):
            memory.bind(var, place)


def _origin(body: Body, atom: Atom) -> Atom:
    """The array that `atom` is an updated form of."""
    for node in reversed(body.nodes):
        position = next((i for i, var in enumerate(node.outvars) if var is atom), None)
        if position is None:
            continue
        if isinstance(node, Update):
            atom = node.target
        elif isinstance(node, Loop) and position < len(node.initial):
            atom = node.initial[position]
        elif isinstance(node, Branching):
            origins = [_origin(inner, inner.results[position]) for inner in node.bodies]
            atom = next((x for x in variables(origins) if x in variables(node.invars)), atom)
    return atom
