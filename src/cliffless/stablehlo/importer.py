"""A StableHLO function as a jaxpr. What has no rule becomes an opaque equation."""

import functools
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import primitives

from cliffless.codegen.ir import FLOATS
from cliffless.compat import foreign, jaxprs
from cliffless.compat.foreign import Foreign, Opaque
from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, Literal, ShapedArray, Var, aval_of
from cliffless.compat.sources import Origin
from cliffless.jaxpr.atoms import is_array, literal_value, shape_of
from cliffless.jaxpr.build import inline
from cliffless.jaxpr.findings import Declined
from cliffless.jaxpr.values import Values
from cliffless.stablehlo import indexing, linalg, rules, sorts
from cliffless.stablehlo.effects import Effects
from cliffless.stablehlo.operations import (
    attributes_of,
    body_of,
    copy_of,
    dictionaries,
    is_annotated,
    operations_in,
    structure_of,
)
from cliffless.stablehlo.origins import Origins
from cliffless.stablehlo.types import Types, constant_of

DEEPEST, MOST_INLINED = (
    32,
    5_000_000,
)  # calls and loops in one another; operations, with calls opened

_RULES = {**rules.RULES, "stablehlo.gather": indexing.gather}
# JAX would not lower these to what they were, so they stay imported only if a pass rewrites them.
_TENTATIVE: dict[str, Sequence[rules.Rule]] = {
    "stablehlo.sort": [],
    "stablehlo.scatter": [],
    "chlo.top_k": [sorts.top_k],
    "stablehlo.composite": [sorts.top_k],
    "stablehlo.custom_call": [sorts.top_k, linalg.lapack],
    "stablehlo.cholesky": [linalg.cholesky],
    "stablehlo.triangular_solve": [linalg.triangular_solve],
}
_SHARDINGS = ("mhlo.sharding", "sdy.sharding")


@dataclass
class _Body:
    """`names` has the atom for each MLIR value. `size` counts operations, with calls opened."""

    depth: int
    names: dict[Any, Atom] = field(default_factory=dict)
    eqns: list[Eqn] = field(default_factory=list)
    producers: dict[Var, Eqn] = field(default_factory=dict)
    size: int = 0
    height: int = 0


@dataclass(frozen=True)
class _Site:
    """An operation that is being imported."""

    op: Any
    attributes: Mapping[str, Any]
    operands: list[Atom]
    outvars: list[Var]
    body: _Body

    def add(
        self,
        primitive: Any,
        params: Any,
        inputs: Sequence[Atom] | None = None,
        has_effects: bool = False,
    ) -> list[Var]:
        inputs = self.operands if inputs is None else inputs
        self.body.eqns.append(
            foreign.equation(primitive, inputs, self.outvars, params, has_effects)
        )
        return self.outvars


@dataclass(frozen=True)
class _Function:
    jaxpr: Jaxpr
    size: int
    height: int


@dataclass(frozen=True)
class Tentative:
    """An operation, a key that its like share, and the equations that it became."""

    op: Any
    key: Hashable
    eqns: Sequence[Eqn]


class Importer:
    """For one module. The operations in `kept` are carried through, though they have a rule.

    Attributes:
        obstacles: For an operation that a pass would want and cannot have: the pass, and why not.
        opaque_callees: The functions that opaque calls name. They can be rewritten on their own.
    """

    def __init__(
        self, functions: Mapping[str, Any], origins: Origins, kept: Collection[Any] = ()
    ) -> None:
        self.types = Types()
        self.tentative: dict[Origin, Tentative] = {}
        self.obstacles: list[tuple[Any, str, Declined]] = []
        self.opaque_callees: list[str] = []
        self._functions, self._origins, self._kept = functions, origins, kept
        self._effects = Effects(functions)
        self._imported: dict[str, _Function | Declined] = {}
        self._traced: dict[Hashable, Jaxpr | None] = {}

    def function(self, name: str) -> Jaxpr:
        """The function as a jaxpr. Raises `Declined` if it has to stay as it is."""
        return self._function(name, 0).jaxpr

    def _function(self, name: str, depth: int) -> _Function:
        if name not in self._imported:
            self._imported[name] = Declined("structure", "it calls itself")
            try:
                if len(self._functions[name].regions[0].blocks) != 1:
                    raise Declined("structure", "it is not one block")
                body = _Body(depth)
                jaxpr = self._block(body_of(self._functions[name]), body, [])
                self._imported[name] = _Function(jaxpr, body.size, body.height)
            except Declined as reason:
                self._imported[name] = reason
        if isinstance(found := self._imported[name], Declined):
            raise Declined(found.cause, found.detail)
        return found

    def _block(self, block: Any, body: _Body, captured: Sequence[Any]) -> Jaxpr:
        """Its inputs are the `captured` values that `body` lacks, and then the block's own."""
        if body.depth > DEEPEST:
            raise Declined("code_size", f"calls and loops are nested more than {DEEPEST} deep")
        inputs = [value for value in (*captured, *block.arguments) if value not in body.names]
        invars = [Var(self.types.aval(value)) for value in inputs]
        body.names.update(zip(inputs, invars, strict=True))
        *ops, last = operations_in(block)
        for op in ops:
            first, origin = len(body.eqns), self._origins.of(op)
            results = self._operation(op, body, origin)
            body.names.update(zip(op.results, results, strict=True))
            source = foreign.source_named(origin)
            for eqn in body.eqns[first:]:
                eqn.source_info = source
                body.producers.update(dict.fromkeys(eqn.outvars, eqn))
        body.size += len(ops)
        if body.size > MOST_INLINED:
            raise Declined(
                "code_size", f"it has more than {MOST_INLINED:,} operations, with its calls opened"
            )
        return jaxprs.new_jaxpr(invars, [body.names[value] for value in last.operands], body.eqns)

    def _operation(self, op: Any, body: _Body, origin: Origin) -> Sequence[Atom]:
        operands = [body.names[value] for value in op.operands]
        outvars = [Var(self.types.aval(value)) for value in op.results]
        site, atoms = _Site(op, attributes_of(op), operands, outvars, body), (*operands, *outvars)
        results: Sequence[Atom] | None = None
        if op not in self._kept and not any(isinstance(atom.aval, Foreign) for atom in atoms):
            has_arrays = bool(outvars) and all(map(is_array, atoms))
            if op.name in _TENTATIVE:
                results = self._tentative(site, origin) if has_arrays else None
            elif is_annotated(site.attributes):
                results = None
            elif op.name == "func.call":
                results = self._call(site)
            elif op.name in ("stablehlo.while", "stablehlo.case", "stablehlo.if"):
                results = self._control(site)
            elif has_arrays:
                results = self._plain(site)
        return self._opaque(site) if results is None else results

    def _opaque(self, site: _Site) -> Sequence[Atom]:
        (key, captured), has_effects = structure_of(site.op), self._effects.of(site.op)
        copy = functools.partial(copy_of, site.op, captured)
        opaque = Opaque(key, tuple(var.aval for var in site.outvars), has_effects, copy)
        if site.op.name == "func.call":
            self.opaque_callees.append(site.attributes["callee"].value)
        inputs = [*site.operands, *(site.body.names[value] for value in captured)]
        return site.add(foreign.opaque_p, {"op": opaque}, inputs, has_effects)

    def _plain(self, site: _Site) -> Sequence[Atom] | None:
        op, attributes, operands, result = (
            site.op,
            site.attributes,
            site.operands,
            site.outvars[0].aval,
        )
        if op.name in ("stablehlo.constant", "chlo.constant"):
            return self._constant(site, constant_of(attributes["value"], result))
        if (direct := rules.direct_form(op.name, attributes)) is not None:
            return site.add(*direct)
        if op.name == "stablehlo.add" and any(_is_padded(atom, site.body) for atom in operands):
            return site.add(primitives.add_jaxvals_p, {})
        if op.name == "stablehlo.reduce" and len(operands) == 2:
            initial = literal_value(operands[1]) if isinstance(operands[1], Literal) else None
            key = structure_of(op)[0], None if initial is None else initial.tobytes()
            return self._apply(site, key, rules.reduction(op, attributes, initial))
        if op.name not in _RULES:
            return None
        return self._apply(
            site, (op.name, *attributes.items()), _RULES[op.name](op, attributes, result)
        )

    def _constant(self, site: _Site, array: np.ndarray | None) -> Sequence[Atom] | None:
        if array is None:
            return None
        literal, shape = jaxprs.array_literal(array), shape_of(site.outvars[0])
        if array.shape == shape:
            return [literal]
        return self._apply(
            replace(site, operands=[literal]), "splat", lambda x: lax.broadcast(x, shape)
        )

    def _tentative(self, site: _Site, origin: Origin) -> Sequence[Atom] | None:
        op, attributes, body = site.op, site.attributes, site.body
        is_a_call = op.name == "stablehlo.custom_call"  # its other attributes are its configuration
        is_placed = (
            any(key in attributes for key in _SHARDINGS) if is_a_call else is_annotated(attributes)
        )
        if is_placed or self._effects.of(op):
            return None
        (key, captured), first, operands = structure_of(op), len(body.eqns), list(site.operands)
        function: rules.Function | None
        try:
            if op.name == "stablehlo.sort":
                known = {value: body.names[value] for value in captured}  # hoisted constants
                if not all(isinstance(atom, Literal) for atom in known.values()):
                    raise Declined("structure", "the comparator uses values from outside")
                comparator = self._block(body_of(op), _Body(body.depth + 1, known), [])
                function, key = sorts.sort(comparator, attributes), (key, *captured)
            elif op.name == "stablehlo.scatter":
                found = indexing.scatter(op, attributes, operands, Values(body.producers, {}))
                function, key = (found[0], (key, found[1])) if found else (None, key)
            else:
                tried = (rule(op, attributes, site.outvars[0].aval) for rule in _TENTATIVE[op.name])
                function = next(filter(None, tried), None)
        except Declined as reason:
            kind = "select" if op.name == "stablehlo.sort" else "batched_slice"
            self.obstacles.append((op, kind, reason))
            return None
        results = self._apply(replace(site, operands=operands), key, function)
        if results is not None:
            self.tentative[origin] = Tentative(op, key, body.eqns[first:])
        return results

    def _apply(
        self, site: _Site, key: Hashable, function: rules.Function | None
    ) -> Sequence[Atom] | None:
        """Add the function's equations. Operations with one key and like types share a trace."""
        wanted = [var.aval for var in site.outvars]
        key = key, *(atom.aval for atom in site.operands), *wanted
        if key not in self._traced:
            self._traced[key] = _traced(function, site.operands, wanted)
        if (traced := self._traced[key]) is None:
            return None
        return inline(traced, site.operands, site.body.eqns, through_calls=True)

    def _control(self, site: _Site) -> Sequence[Atom] | None:
        op, body, operands = site.op, site.body, site.operands
        captured = structure_of(op)[1]
        known = {v: body.names[v] for v in captured if isinstance(body.names[v], Literal)}
        outer = [body.names[value] for value in captured if value not in known]
        if any(isinstance(atom.aval, Foreign) for atom in outer):
            return None
        bodies = [_Body(body.depth + 1, dict(known)) for _ in op.regions]
        regions = [self._block(body_of(op, i), each, captured) for i, each in enumerate(bodies)]
        body.size += sum(each.size for each in bodies)
        body.height = max(body.height, *(each.height + 1 for each in bodies))
        has_effects = any(region.effects for region in regions)
        if op.name == "stablehlo.while":
            params = {"cond_jaxpr": regions[0], "body_jaxpr": regions[1]}
            params |= {"cond_nconsts": len(outer), "body_nconsts": len(outer)}
            return site.add(lax.while_p, params, [*outer, *outer, *operands], has_effects)
        if op.name == "stablehlo.if":
            index = replace(site, outvars=[Var(ShapedArray((), np.dtype(np.int32)))])
            operands = list(self._apply(index, "if", lambda x: x.astype(np.int32)) or ())
            regions.reverse()
        return site.add(lax.cond_p, {"branches": tuple(regions)}, [*operands, *outer], has_effects)

    def _call(self, site: _Site) -> Sequence[Atom] | None:
        name, body = site.attributes["callee"].value, site.body
        own = attributes_of(self._functions[name])
        of_values = (
            d
            for key in ("arg_attrs", "res_attrs")
            for d in dictionaries(self._functions[name], key)
        )
        if "no_inline" in own or any(map(is_annotated, (own, *of_values))):
            return None
        if not foreign.may_be_a_jit(site.outvars):
            return None
        try:
            callee = self._function(name, body.depth + 1)
        except Declined:
            return None
        if body.depth + callee.height >= DEEPEST:
            return None
        body.size += callee.size
        body.height = max(body.height, callee.height + 1)
        body.eqns.append(foreign.call_equation(name, callee.jaxpr, site.operands, site.outvars))
        return site.outvars


def _is_padded(atom: Atom, body: _Body) -> bool:
    """A sum of padded floats is the gradient of slices, which `reroll` knows as `add_any`."""
    eqn = body.producers.get(atom) if isinstance(atom, Var) else None
    return (
        eqn is not None
        and eqn.primitive.name in ("pad", "add_any")
        and aval_of(atom).dtype in FLOATS
    )


def _traced(
    function: rules.Function | None, operands: Sequence[Atom], wanted: Sequence[Any]
) -> Jaxpr | None:
    """None if JAX refuses these types, as it does the sum of booleans, or gives others."""
    if function is None:
        return None
    try:
        traced = jaxprs.trace(function, operands)
    except (TypeError, ValueError, NotImplementedError):
        return None
    given = [(aval.shape, aval.dtype) for aval in traced.out_avals]
    return traced if given == [(aval.shape, aval.dtype) for aval in wanted] else None
