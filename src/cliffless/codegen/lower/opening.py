"""A region as a program for the translator: calls opened, and library calls expanded."""

from collections.abc import Callable, Hashable, Sequence
from itertools import zip_longest

import jax
import jax.numpy as jnp
from jax import lax

from cliffless.codegen.ir import BFLOAT16
from cliffless.codegen.lower import support
from cliffless.codegen.lower.folding import Folder, scalar
from cliffless.codegen.lower.places import scalars_in
from cliffless.codegen.lower.program import Body, Branching, Call, Loop, Node, Update
from cliffless.codegen.lower.pruning import prune
from cliffless.codegen.region import Region
from cliffless.codegen.unrolling import short_axis
from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Literal, Var, aval_of
from cliffless.compat.kernel_call import callback_index
from cliffless.compat.lowerings import always_raises
from cliffless.compat.tags import Tag
from cliffless.decompositions import restatements, routines
from cliffless.decompositions.expansions import expansion
from cliffless.jaxpr.atoms import identity_of, literal_value, shape_of
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import live_eqns, variables
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.ops import IDENTITIES, VIEWS, Kind, op_of
from cliffless.jaxpr.scans import Scan
from cliffless.perf.choice import TOO_LARGE

_MOST_NODES = 6000


def opened(
    region: Region, context: Context, check_product: Callable[[Eqn], None] = lambda _: None
) -> tuple[Body, list[Eqn]]:
    """The region's program, and the library calls that it expands.

    `check_product` may decline a large product, which spares a stack of layers the rest.
    """
    support.screen(list(dict.fromkeys(region.makers.values())), context, check_product)
    opener, names = _Opener(context), dict[Var, Atom]()

    def value_of(atom: Atom) -> Atom:
        if isinstance(atom, Literal) or (eqn := region.makers.get(atom)) is None:
            return atom
        # Sharing one constant would tie together the axes of all its users.
        if atom not in names or (eqn.primitive.name in VIEWS and not variables(eqn.invars)):
            results = opener.add(eqn, list(map(value_of, eqn.invars)))
            names.update(zip(eqn.outvars, results, strict=True))
        return names[atom]

    body = Body(opener.nodes, [value_of(result.value) for result in region.results])
    prune(body)
    if body.loop is None and any(op_of(eqn).kind is Kind.LOOP for eqn in region.makers.values()):
        raise Declined("empty", "no result depends on the loop's steps")
    if (loop := body.loop) is not None and loop.test is None:
        pairs = zip(loop.rows, map(identity_of, loop.sequences), strict=True)
        loop.ramps = {row: region.ramps[x] for row, x in pairs if x in region.ramps}
    return body, opener.expanded


def _reduces_a_short_axis(eqn: Eqn) -> bool:
    """As operations on its slices, such a reduction fuses with its users."""
    if op_of(eqn).kind is not Kind.REDUCTION or aval_of(eqn.invars[0]).dtype == BFLOAT16:
        return False
    return tuple(eqn.params["axes"]) == (short_axis(shape_of(eqn.invars[0])),)


class _Opener:
    def __init__(self, context: Context) -> None:
        self.nodes: list[Node] = []
        self.expanded: list[Eqn] = []
        self._context, self._folder, self._count, self._depth = context, Folder(), 0, 0
        self._restated: list[Eqn] = []  # those whose stand-ins are being opened
        self._seen: dict[Hashable, Sequence[Atom]] = {}

    def add(self, eqn: Eqn, operands: Sequence[Atom]) -> list[Atom]:
        name, params = eqn.primitive.name, eqn.params
        if name in IDENTITIES or restatements.changes_nothing(eqn):
            return list(operands)
        if type(tag := params.get("name")) is Tag and "kernel" in tag.rewriter.disabled:
            raise Declined("disabled", "the body calls a function that disables the pass")
        if support.is_idle(eqn) and name not in support.LOWERED:
            return self._empty(eqn, eqn.outvars)
        if name == "scan" and not params["length"]:
            stacked = self._empty(eqn, Scan(eqn).stacked)
            return [*Scan(eqn).split_inputs(operands)[1], *stacked]
        if support.is_expanded(eqn, self._context):
            return self._expand(eqn, operands)
        if (plain := support.stand_in(eqn, self._context)) is not None:
            self._restated.append(eqn)
            inlined = self._inline(plain, operands)
            self._restated.pop()
            return inlined
        if name == "platform_index":
            return [jaxprs.index_literal(self._branch_for_platform(params["platforms"]))]
        if name == "cond":
            return self._cond(eqn, operands)
        if _reduces_a_short_axis(eqn):
            return self._inline(
                jaxprs.restate(eqn, restatements.by_slices(eqn.primitive.name)), operands
            )
        if name in support.LOWERED:
            return self._computed(eqn, operands)
        results = [Var(var.aval) for var in eqn.outvars]
        new = eqn.replace(invars=list(operands), outvars=results)
        if name in ("scan", "while"):
            loop = self._scan(Scan(new)) if name == "scan" else self._while(new)
            return self._without_fixed_carries(loop, new)
        if op_of(eqn).kind is Kind.UPDATE:
            if name == "scatter" and params["update_jaxpr"] is not None:
                raise Declined("parameter", "a scatter applies a function; use `set` or `add`")
            self._append(Update(new, operands[0], results, op_of(eqn).combine))
        else:
            support.screen([eqn], self._context, lambda _: None, is_rare=True)
            self._append(self._call(new))
        return list(results)

    def _call(self, eqn: Eqn) -> Call:
        if op_of(eqn).kind is not Kind.CALLBACK:
            # A shard's loop is traced from an opened one, so it holds routines of its own.
            return Call(eqn, next(filter(routines.applies_to, self._restated[-1:]), eqn))
        is_too_late = any(isinstance(node, Call) and node.is_fatal for node in self.nodes)
        return Call(eqn, eqn, callback_index(eqn), is_too_late or always_raises(eqn))

    def _computed(self, eqn: Eqn, operands: Sequence[Atom]) -> list[Atom]:
        """Adds an equation that the translator has a rule for, unless its results are at hand."""
        name, results = eqn.primitive.name, [Var(var.aval) for var in eqn.outvars]
        if (same := self._folder.operand(eqn, operands)) is not None:
            return [same]
        if (number := self._folder.constant(eqn, operands)) is not None:
            literal, shape = scalar(number, results[0]), shape_of(results[0])
            if not shape:
                return [literal]
            self._folder.fill(results[0], number)
            spread = {"shape": shape, "broadcast_dimensions": (), "sharding": None}
            eqn, operands = eqn.replace(primitive=lax.broadcast_in_dim_p, params=spread), [literal]
        elif name == "convert_element_type" and aval_of(operands[0]).dtype == BFLOAT16:
            operands = [self._never_stored(operands[0])]
        if variables(operands):
            key = name, *map(identity_of, operands), *eqn.params.items()
            if key in self._seen:
                return list(self._seen[key])
            self._seen[key] = results
        self._append(eqn.replace(invars=list(operands), outvars=results))
        return list(results)

    def _empty(self, like: Eqn, arrays: Sequence[Var]) -> list[Atom]:
        types = [aval_of(var) for var in arrays]
        with like.ctx.manager, jax.enable_x64(True):
            zeros = jaxprs.trace(lambda: [jnp.zeros(t.shape, t.dtype) for t in types], [])
        return self._inline(zeros, [])

    def _never_stored(self, atom: Atom) -> Atom:
        """A copy with no other user. XLA widens a bfloat16 result before it is rounded."""
        maker = next(
            (n for n in reversed(self.nodes) if any(var is atom for var in n.outvars)), None
        )
        if not isinstance(maker, Eqn) or op_of(maker).kind is not Kind.ELEMENTWISE:
            return atom
        self._append(maker.replace(outvars=[copy := Var(atom.aval)]))
        return copy

    def _append(self, node: Node) -> None:
        self._count += 1
        if self._count > _MOST_NODES:
            raise Declined("code_size", TOO_LARGE)
        for result in node.outvars if isinstance(node, Eqn) else ():
            scalars_in(result)  # declines a type that kernels lack
        self.nodes.append(node)

    def _inline(self, jaxpr: Jaxpr, operands: Sequence[Atom]) -> list[Atom]:
        names: dict[Var, Atom] = dict(zip(jaxpr.invars, operands, strict=True))
        names |= {
            var: Literal(value, var.aval) for var, value in jaxprs.constants_of(jaxpr).items()
        }

        def renamed(atoms: Sequence[Atom]) -> list[Atom]:
            return [atom if isinstance(atom, Literal) else names[atom] for atom in atoms]

        for eqn in live_eqns(jaxpr.eqns, jaxpr.outvars):
            names.update(zip(eqn.outvars, self.add(eqn, renamed(eqn.invars)), strict=True))
        return renamed(jaxpr.outvars)

    def _expand(self, eqn: Eqn, operands: Sequence[Atom]) -> list[Atom]:
        self.expanded += [] if self._depth else [eqn]
        self._depth += 1
        results = self._inline(expansion(eqn), operands)
        self._depth -= 1
        return results

    def _body(self, jaxpr: Jaxpr, operands: Sequence[Atom]) -> Body:
        outer = self.nodes, self._seen
        self.nodes, self._seen = [], {}
        body = Body(self.nodes, self._inline(jaxpr, operands))
        self.nodes, self._seen = outer
        return body

    def _branch_for_platform(self, choices: Sequence[Sequence[str] | None]) -> int:
        name = "cuda" if self._context.platform == "gpu" else self._context.platform
        named = [i for i, names in enumerate(choices) if name in (names or ())]
        if not named and None not in choices:
            raise Declined("platform", "no branch is for this platform")
        return named[0] if named else choices.index(None)

    def _cond(self, eqn: Eqn, operands: Sequence[Atom]) -> list[Atom]:
        (index, *rest), branches = operands, eqn.params["branches"]
        if platforms := eqn.params.get("branches_platforms"):
            return self._inline(branches[self._branch_for_platform(platforms)], rest)
        if isinstance(index, Literal) and 0 <= literal_value(index) < len(branches):
            return self._inline(branches[int(literal_value(index))], rest)
        results = [Var(var.aval) for var in eqn.outvars]
        self._append(Branching(index, [self._body(branch, rest) for branch in branches], results))
        return list(results)

    def _scan(self, scan: Scan) -> Loop:
        invariants, initial, sequences = scan.split_inputs(scan.eqn.invars)
        _, carries, rows = scan.split_inputs([Var(var.aval) for var in scan.body.invars])
        body = self._body(scan.body, [*invariants, *carries, *rows])
        steps = [*rows], [*sequences], scan.length, scan.reverse
        return Loop(body, [*carries], [*initial], scan.eqn.outvars, None, *steps)

    def _without_fixed_carries(self, loop: Loop, like: Eqn) -> list[Atom]:
        """Adds the loop, and returns its results. JAX does not see through calls for these."""
        moves = [new is not old for new, old in zip_longest(loop.body.results, loop.carries)]
        results: list[Atom] = [*loop.outvars]
        for i in (i for i, moving in enumerate(moves) if not moving):
            results[i], carry = loop.initial[i], loop.carries[i]
            self._append(jaxprs.new_eqn(lax.copy_p, [results[i]], [carry], {}, like=like))
        loop.keep(moves)
        self._append(loop)
        return results

    def _while(self, eqn: Eqn) -> Loop:
        tests, steps = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        test, step = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        for_test, for_step = eqn.invars[:tests], eqn.invars[tests : tests + steps]
        carries = [Var(var.aval) for var in eqn.outvars]
        if shape_of(test.outvars[0]):
            step, for_step = restatements.holding_finished_lanes(eqn), [*for_test, *for_step]
        body, initial = self._body(step, [*for_step, *carries]), eqn.invars[tests + steps :]
        return Loop(body, carries, [*initial], eqn.outvars, self._body(test, [*for_test, *carries]))
