"""Translating bodies, and the loops and branches in them, into one kernel."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from cliffless.codegen import ir
from cliffless.codegen.ir import Affine
from cliffless.codegen.lower import counters, reductions, writes
from cliffless.codegen.lower.fusion import is_on_demand, stored_in
from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.memory import Memory
from cliffless.codegen.lower.places import Place
from cliffless.codegen.lower.program import Body, Branching, Loop, Update
from cliffless.compat.jaxprs import Atom, Eqn, Var
from cliffless.jaxpr.atoms import identity_of
from cliffless.jaxpr.dataflow import variables
from cliffless.jaxpr.ops import Kind, named

RULES: dict[str, Callable[[Memory, Eqn], None]] = {
    **dict.fromkeys(named(Kind.REDUCTION), reductions.reduction),
    **dict.fromkeys(named(Kind.SEARCH), reductions.search),
    **dict.fromkeys(named(Kind.CUMULATIVE), reductions.running_total),
    "dot_general": reductions.product,
    "concatenate": writes.join,
    "stack": writes.join,
    "pad": writes.pad,
    "reshape": writes.relabel,
}

MOST_COPIED = 256  # elements of a carry that is kept in scratch memory, close at hand
_MOST_IN_REGISTERS = 16


@dataclass(frozen=True)
class Translation:
    kernel: ir.Kernel
    inputs: list[Atom]


def translate(body: Body, lanes: Lanes, reusable: Collection[Var] = ()) -> Translation:
    """`body` ends with the loop. `reusable` are operands whose memory nothing else needs."""
    memory, outputs = Memory(lanes), {var: Place.argument(var) for var in variables(body.results)}
    translator = _Translator(memory, outputs, reusable)
    translator.run(body)
    memory.write_all((place, var) for var, place in outputs.items())
    kernel = ir.Kernel(
        tuple(place.buffer for _, place in memory.inputs.values()),
        tuple(place.buffer for place in outputs.values()),
        (ir.Nest(lanes.axes, tuple(memory.statements)),),
        translator.in_place,
    )
    return Translation(kernel, [atom for atom, _ in memory.inputs.values()])


class _Translator:
    def __init__(
        self, memory: Memory, outputs: dict[Var, Place], reusable: Collection[Var]
    ) -> None:
        self.in_place: dict[ir.Buffer, ir.Buffer] = {}
        self._memory, self._outputs, self._reusable = memory, outputs, reusable

    def run(self, body: Body) -> None:
        memory, stored = self._memory, stored_in(body, self._memory.lanes)
        last_uses = {var: i for i, node in enumerate(body.nodes) for var in variables(node.invars)}
        last_uses |= dict.fromkeys(variables(body.results), len(body.nodes))
        defined = {var: i for i, node in enumerate(body.nodes) for var in node.outvars}
        for i, node in enumerate(body.nodes):
            if not isinstance(node, Eqn):
                needed = [var for var, last in last_uses.items() if defined.get(var, -1) < i < last]
                if isinstance(node, Update):
                    writes.update(memory, node, needed)
                elif isinstance(node, Loop):
                    self._loop(node, needed)
                else:
                    self._branching(node, needed)
            elif is_on_demand(node):
                memory.lazy.update(dict.fromkeys(node.outvars, node))
                if (counted := counters.followed(node, memory.counters)) is not None:
                    memory.counters[node.outvars[0]] = counted
                elif node.outvars[0] in stored or node in body.laid_out:
                    memory.save(node.outvars[0])
            else:
                RULES[node.primitive.name](memory, node)

    def _loop(self, loop: Loop, needed: Sequence[Atom]) -> None:
        memory, count, operands = self._memory, len(loop.carries), loop.invars
        for var in variables(operands[count + len(loop.sequences) :]):
            place = memory.place_of(var)  # LLVM cannot tell that an operand does not change
            if place and place.buffer.lanes is None and memory.size(var) <= _MOST_IN_REGISTERS:
                memory.save(var)
        places = [
            self._carry_place(initial, final, [*needed, *operands[i + 1 :]])
            for i, (initial, final) in enumerate(zip(loop.initial, loop.outvars, strict=False))
        ]
        stacks = [self._outputs.get(var) or memory.allocate(var) for var in loop.outvars[count:]]
        sequences = [memory.stored(sequence) for sequence in loop.sequences]
        counter = ir.Axis(loop.length)
        row = Affine.of(counter) * -1 + (loop.length - 1) if loop.reverse else Affine.of(counter)
        inner = [*places, *(place.row(row) for place in sequences)]
        for var, place in zip((*loop.carries, *loop.rows), inner, strict=True):
            memory.bind(var, place)
        memory.counters |= {var: row * step + first for var, (first, step) in loop.ramps.items()}
        if loop.test is None:
            memory.counters.update(list(counters.carried_counters(loop, counter, memory.counters)))
        with memory.inner_body(places) as step:
            memory.ranges.update(() if loop.test is None else counters.tested_ranges(loop))
            self.run(loop.body)
            targets = [*places, *(place.row(row) for place in stacks)]
            memory.write_all(zip(targets, loop.body.results, strict=True))
        if loop.test is None:
            memory.statements.append(ir.Loop(counter, (), tuple(step)))
        else:
            with memory.inner_body(()) as test:
                self.run(loop.test)
                flag = self._any(loop.test.results[0])
            memory.statements.append(ir.While(tuple(test), flag, tuple(step)))
        for var, place in zip(loop.outvars, (*places, *stacks), strict=True):
            memory.bind(var, place)

    def _carry_place(self, initial: Atom, final: Var, needed: Sequence[Atom]) -> Place:
        """A large carry of the outermost loop lives in its result, if lanes do not share it."""
        memory, output = self._memory, self._outputs.get(final)
        is_private = set(memory.lanes.of(final)) >= set(memory.lanes.axes)
        if output is None or not is_private or memory.size(final) <= MOST_COPIED:
            return memory.claim(initial, needed)
        if identity_of(initial) in self._reusable:
            self.in_place[memory.stored(initial).buffer] = output.buffer
        else:
            memory.write(output, initial)
        return output

    def _any(self, flags: Atom) -> ir.Buffer:
        """A buffer that says whether any of this lane's flags is set."""
        memory = self._memory
        lanes, shape = (
            tuple(filter(None, memory.lanes.of(flags))),
            memory.lanes.own_shape(flags),
        )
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
