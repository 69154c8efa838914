"""Reading a jaxpr into the counters' tree."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from cliffless.compat import jaxprs, modules
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr
from cliffless.compat.sources import call_stack, is_library, scope_of
from cliffless.counting import library
from cliffless.counting.call import Call
from cliffless.counting.hlo import reader as hlo_reader
from cliffless.counting.hlo.module import read_module
from cliffless.counting.iterations import trips_of
from cliffless.counting.marks import ATTRIBUTE, Mark
from cliffless.counting.model import trips
from cliffless.counting.model.control import Runs, runs_of
from cliffless.counting.tally import tally
from cliffless.counting.tree import RECOMPUTATION, Body, Entry
from cliffless.jaxpr import ops
from cliffless.jaxpr.arithmetic import convolution
from cliffless.jaxpr.atoms import is_array, shape_of, size_of
from cliffless.jaxpr.compare import Structure
from cliffless.jaxpr.ops import PALLAS_KERNELS
from cliffless.jaxpr.work import NOTHING, Shape, Work

CALLBACKS = {"pure_callback", "io_callback"}


def read_tree(eqns: Iterable[Eqn], platform: str | None, around: Jaxpr | None = None) -> Body:
    """`platform` is JAX's name for the one that the program is lowered for, such as "cuda".

    The bounds of loops are looked for in `around`, the jaxpr that the equations are from.
    """
    return _Reader(platform).body(eqns, Entry(""), None if around is None else trips.Frame(around))


def mark_of(eqn: Eqn) -> Mark | None:
    text = jaxprs.metadata_of(eqn).get(ATTRIBUTE)
    return None if text is None else Mark.parse(text)


@dataclass(frozen=True, slots=True)
class _Source:
    """Inside JAX's or a library's jitted function, only the call has a line of the user's."""

    eqn: Eqn
    outer: object

    def __str__(self) -> str:
        stack = call_stack(self.eqn)
        own = "{}:{}".format(*stack[-1]) if stack else ""
        if own and not is_library(own):
            return own
        outer = str(self.outer)
        return own if own and (not outer or is_library(outer)) else outer


class _Reader:
    def __init__(self, platform: str | None) -> None:
        self._platform = platform
        self._done: dict[tuple[Jaxpr, str], Body] = {}
        self._structure, self._lowered = Structure(), dict[int, Work | None]()
        self._forward: Counter[Hashable] = Counter()
        self._loops_and_calls = 0

    def body(self, eqns: Iterable[Eqn], caller: Entry, frame: trips.Frame | None) -> Body:
        kept, forward, again = [], Counter[Hashable](), Counter[Hashable]()
        for eqn in eqns:
            op = self._op(eqn, caller, frame)
            is_recomputed = RECOMPUTATION in op.scope
            if _is_counted_by_element(eqn):
                # What only the derivative needs, as cos is for sin, is not computed twice.
                origin = eqn.primitive, eqn.source_info.traceback, shape_of(eqn.outvars[0])
                (again if is_recomputed else forward)[origin] += 1
                is_recomputed &= again[origin] <= max(self._forward[origin], forward[origin])
            if op.bodies or not is_recomputed:
                kept.append(op)
        for origin_of_one, count in forward.items():
            self._forward[origin_of_one] = max(count, self._forward[origin_of_one])
        return Body(kept)

    def _op(self, eqn: Eqn, caller: Entry, frame: trips.Frame | None) -> Entry:
        name, own = eqn.primitive.name, scope_of(eqn)
        scope = f"{caller.scope}/{own}" if own else caller.scope
        elements = size_of(eqn.outvars[0]) if eqn.outvars else 1
        op = Entry(name, NOTHING, scope, _Source(eqn, caller.source), elements, mark_of(eqn))
        if name == "conv_general_dilated":
            op.work = Work(convolution(eqn, is_gradient="transpose(" in scope))
        elif (work := ops.work_of(eqn)) is not None:
            op.work = work
        elif name in PALLAS_KERNELS and (op.mark or eqn.params["cost_estimate"]):
            op.work, op.is_call = estimate_of(eqn) or NOTHING, True
        elif runs := runs_of(eqn, self._platform):
            self._add_bodies(op, eqn, runs, frame)
        elif name == "ffi_call":
            op.name, op.is_call = eqn.params["target_name"], True
            config = {key: getattr(x, "val", x) for key, x in eqn.params["attributes"]}
            call = Call(op.name, _shapes(eqn.invars), _shapes(eqn.outvars), config, True)
            op.work = library.work_of(call)
        else:
            op.is_call = True
            op.work = None if name in CALLBACKS else self._as_lowered(eqn)
        self._loops_and_calls += name == "while" or op.trips is None or op.work is None
        return op

    def _add_bodies(self, op: Entry, eqn: Eqn, runs: Runs, frame: trips.Frame | None) -> None:
        op.trips, op.is_loop, op.mark = runs.trips, runs.is_loop, None
        if op.name == "while" or (op.name == "scan" and runs.trips is not None):
            loop = trips.Loop(eqn, frame)
            frames, op.trips = loop.frames, trips_of(loop)
        else:
            frames = trips.frames_of(eqn, runs.jaxprs, frame)
        bodies = [self._shared(inner, op) for inner in frames]
        if len(bodies) > 1 and not runs.is_choice:
            bodies = [Body([each for body in bodies for each in body.ops])]
        op.bodies = tuple(bodies)

    def _shared(self, frame: trips.Frame, caller: Entry) -> Body:
        """A body with a while loop or a call is read at each caller, for its bounds and line."""
        key, before = (frame.jaxpr, caller.scope), self._loops_and_calls
        if key in self._done:
            return self._done[key]
        body = self.body(frame.jaxpr.eqns, caller, frame)
        if self._loops_and_calls == before:
            self._done[key] = body
        return body

    def _as_lowered(self, eqn: Eqn) -> Work | None:
        """A primitive without a rule, such as another library's, costs what it lowers to."""
        key = self._structure.operation(eqn)
        if key not in self._lowered:
            self._lowered[key] = None
            if module := modules.lower_alone(eqn, self._platform):
                total = tally(hlo_reader.read_tree(read_module(module), textbook=True))
                self._lowered[key] = None if total.unknown else total.work
        return self._lowered[key]


def _is_counted_by_element(eqn: Eqn) -> bool:
    op = ops.op_of(eqn)
    return op.kind is ops.Kind.ELEMENTWISE or (isinstance(op.work, Work) and op.work.computes)


def estimate_of(kernel: Eqn) -> Work | None:
    """A Pallas call's own `CostEstimate`."""
    if (estimate := kernel.params["cost_estimate"]) is None:
        return None
    return Work(*map(int, (estimate.flops, estimate.transcendentals, estimate.bytes_accessed)))


def _shapes(atoms: Iterable[Atom]) -> tuple[Shape, ...]:
    return tuple(Shape(shape_of(a), jaxprs.aval_of(a).dtype) for a in atoms if is_array(a))
