"""A region as a program for the translator: calls opened, and library calls expanded."""

from collections.abc import Callable, Hashable, Sequence

from cliffless.codegen.ir import BFLOAT16
from cliffless.codegen.lower import elementwise
from cliffless.codegen.lower.places import scalars_in
from cliffless.codegen.lower.program import Body, Branching, Loop, Node, Update
from cliffless.codegen.lower.translator import RULES
from cliffless.codegen.region import Region
from cliffless.compat import jaxprs
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Literal, Var, aval_of
from cliffless.compat.kernel_call import name_as_written
from cliffless.compat.tags import Tag
from cliffless.decompositions import restatements
from cliffless.decompositions.expansions import LINEAR_ALGEBRA, RANDOM, expansion
from cliffless.jaxpr.atoms import identity_of, literal_value, shape_of
from cliffless.jaxpr.context import Context
from cliffless.jaxpr.dataflow import live_eqns, variables
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.ops import IDENTITIES, VIEWS, Kind, named, op_of
from cliffless.jaxpr.primitives import called_jaxpr
from cliffless.jaxpr.scans import Scan
from cliffless.jaxpr.walk import subjaxprs
from cliffless.perf.choice import TOO_LARGE

LOWERED = elementwise.SUPPORTED | VIEWS | named(Kind.LOOKUP) | RULES.keys()
_REPLACED = {*IDENTITIES, *LINEAR_ALGEBRA, *RANDOM, *named(Kind.UPDATE), "platform_index"}
SUPPORTED = LOWERED | _REPLACED | restatements.FUNCTIONS.keys()  # some only at small sizes
_MOST_NODES = 6000


def opened(
    region: Region, context: Context, check_product: Callable[[Eqn], None] = lambda _: None
) -> tuple[Body, list[Eqn]]:
    """The region's program, and the library calls that it expands.

    `check_product` may decline at the first large product, which spares a stack of layers the rest
    of the work.
    """
    for eqn in dict.fromkeys(region.makers.values()):
        screen(eqn, check_product, set())
    opener, names = _Opener(context, check_product), dict[Var, Atom]()

    def value_of(atom: Atom) -> Atom:
        if isinstance(atom, Literal) or (eqn := region.makers.get(atom)) is None:
            return atom
        # Sharing one constant would tie together the axes of all its users.
        if atom not in names or (eqn.primitive.name in VIEWS and not variables(eqn.invars)):
            results = opener.add(eqn, list(map(value_of, eqn.invars)))
            names.update(zip(eqn.outvars, results, strict=True))
        return names[atom]

    body = Body(opener.nodes, [value_of(result.value) for result in region.results])
    if (loop := body.loop) is not None and loop.test is None:
        pairs = zip(loop.rows, map(identity_of, loop.sequences), strict=True)
        loop.ramps = {row: region.ramps[x] for row, x in pairs if x in region.ramps}
        if not set(loop.outvars) <= set(variables(body.results)):
            loop.keep(set(variables(body.results)))
    return body, opener.expanded


def _unsupported(eqn: Eqn) -> Declined:
    advice = "if it does not depend on the carry, apply it to the whole sequence outside the loop"
    return Declined("primitive", f"kernels do not support `{name_as_written(eqn)}`; {advice}")


def screen(eqn: Eqn, check_product: Callable[[Eqn], None], seen: set[Jaxpr]) -> None:
    """Declines what `_Opener` would, before it spends time on the rest of a large body."""
    name, bodies = eqn.primitive.name, list(subjaxprs(eqn))
    is_decided = name == "cond" and (
        eqn.params.get("branches_platforms") or isinstance(eqn.invars[0], Literal)
    )
    for body in () if is_decided else bodies:
        if body not in seen:
            seen.add(body)
            for inner in live_eqns(body.eqns, body.outvars):
                screen(inner, check_product, seen)
    if name == "dot_general":
        check_product(eqn)
    elif not (bodies or name in LOWERED or name in _REPLACED or restatements.applies_to(eqn)):
        raise _unsupported(eqn)


class _Opener:
    def __init__(self, context: Context, check_product: Callable[[Eqn], None]) -> None:
        self._check_product = check_product
        self.nodes: list[Node] = []
        self.expanded: list[Eqn] = []
        self._context, self._count, self._depth = context, 0, 0
        self._seen: dict[Hashable, Sequence[Atom]] = {}

    def add(self, eqn: Eqn, operands: Sequence[Atom]) -> list[Atom]:
        name, params = eqn.primitive.name, eqn.params
        if name in IDENTITIES or restatements.changes_nothing(eqn):
            return list(operands)
        if (
            called := params["call"] if name == "custom_vmap_call" else called_jaxpr(eqn)
        ) is not None:
            if type(tag := params.get("name")) is Tag and "kernel" in tag.rewriter.disabled:
                raise Declined("disabled", "the body calls a function that disables the pass")
            return self._inline(called, operands)
        if name == "custom_linear_solve":
            return self._inline(*jaxprs.solver_of(eqn.replace(invars=list(operands))))
        if name in LINEAR_ALGEBRA or name in RANDOM:
            return self._expand(eqn, operands)
        if (restated := restatements.restated(eqn)) is not None:
            return self._inline(restated, operands)
        if name == "platform_index":
            return [jaxprs.index_literal(self._branch_for_platform(params["platforms"]))]
        if name == "cond":
            return self._cond(eqn, operands)
        if name == "dot_general":
            self._check_product(eqn)
        if name == "convert_element_type" and aval_of(operands[0]).dtype == BFLOAT16:
            operands = [self._never_stored(operands[0])]
        results = [Var(var.aval) for var in eqn.outvars]
        new = eqn.replace(invars=list(operands), outvars=results)
        if name in ("scan", "while"):
            self._append(self._scan(Scan(new)) if name == "scan" else self._while(new))
        elif op_of(eqn).kind is Kind.UPDATE:
            if name == "scatter" and params["update_jaxpr"] is not None:
                raise Declined("parameter", "a scatter applies a function; use `set` or `add`")
            self._append(Update(new, operands[0], results, op_of(eqn).combine))
        elif name not in LOWERED:
            raise _unsupported(eqn)
        elif any(isinstance(operand, Var) for operand in operands):
            key = name, *map(identity_of, operands), *params.items()
            if key in self._seen:
                return list(self._seen[key])
            self._seen[key] = results
            self._append(new)
        else:
            self._append(new)
        return list(results)

    def _never_stored(self, atom: Atom) -> Atom:
        """A copy with no other user. XLA widens a bfloat16 result before it is rounded."""
        maker = next((n for n in reversed(self.nodes) if n.outvars[0] is atom), None)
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
        if "small_ops" in self._context.disabled:
            raise Declined("disabled", f"`{eqn.primitive.name}` needs `small_ops`, which is off")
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
        if not scan.length:
            raise Declined("empty", "an inner loop has no steps")
        invariants, initial, sequences = scan.split_inputs(scan.eqn.invars)
        _, carries, rows = scan.split_inputs([Var(var.aval) for var in scan.body.invars])
        body = self._body(scan.body, [*invariants, *carries, *rows])
        steps = [*rows], [*sequences], scan.length, scan.reverse
        return Loop(body, [*carries], [*initial], scan.eqn.outvars, None, *steps)

    def _while(self, eqn: Eqn) -> Loop:
        tests, steps = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
        test, step = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        for_test, for_step = eqn.invars[:tests], eqn.invars[tests : tests + steps]
        carries = [Var(var.aval) for var in eqn.outvars]
        if shape_of(test.outvars[0]):
            step, for_step = restatements.holding_finished_lanes(eqn), [*for_test, *for_step]
        body, initial = self._body(step, [*for_step, *carries]), eqn.invars[tests + steps :]
        return Loop(body, carries, [*initial], eqn.outvars, self._body(test, [*for_test, *carries]))
