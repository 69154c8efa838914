"""Rewrites of an opened region, so that a step costs what it touches."""

import math
from dataclasses import replace

from jax import lax

from cliffless.codegen.llvm.accesses import MOST_IN_A_REGISTER
from cliffless.codegen.lower.places import LINE_BYTES, LONG_ROW_BYTES
from cliffless.codegen.lower.program import Body, Branching, Loop, Node, Update, name_of
from cliffless.codegen.lower.sinking import sink_unread_carries
from cliffless.compat.jaxprs import Atom, Eqn, Literal, ShapedArray, Var, aval_of, index_literal
from cliffless.jaxpr.atoms import bytes_of, literal_value, shape_of, size_of
from cliffless.jaxpr.build import Builder
from cliffless.jaxpr.dataflow import in_dependency_order, live_eqns, use_counts, variables
from cliffless.jaxpr.primitives import factor_axes, sides_of

_FEWEST_READS_OF_A_COPY = 4
_STREAMED_BYTES = 2**16  # of a matrix that no first-level cache holds
_LONG_ROW, _VECTORISED_ROW = 128, 16


def tidied(body: Body, platform: str, changing: set[Var] | None = None) -> Body:
    """Hoists invariants, lays out factors and narrows updates, in inner bodies first.

    `changing` are the values that differ between the steps of the loops around the body.
    """
    body.nodes = _live(body)
    around = _varying(body, changing) if changing else set[Var]()
    nodes: list[Node] = []
    for node in body.nodes:
        if isinstance(node, Loop):
            sink_unread_carries(node)
        own = {*node.carries, *node.rows} if isinstance(node, Loop) else set()
        for inner in node.bodies if isinstance(node, Loop | Branching) else ():
            tidied(inner, platform, around | own)
            if isinstance(node, Loop):
                # An inner `while` may be over before a copy that is made for it has paid.
                _lay_out_factors(inner, own, around if node.test else set(), platform)
                nodes += _without_invariants(inner, own)
                body.laid_out |= inner.laid_out
        nodes.append(node)
    body.nodes = nodes
    _Narrowing(body).run()
    # Whatever can read an array before it is updated does, so that it needs no copy.
    body.nodes = in_dependency_order(_live(body), is_late=lambda node: not isinstance(node, Eqn))
    return body


def _live(body: Body) -> list[Node]:
    return live_eqns(body.nodes, body.results)


def _varying(body: Body, changing: set[Var]) -> set[Var]:
    """An inner loop counts as varying: it might not end if it ran when this one has no steps."""
    varying = set(changing)
    for node in body.nodes:
        if not isinstance(node, Eqn) or not varying.isdisjoint(variables(node.invars)):
            varying.update(node.outvars)
    return varying


def _varies(node: Node, varying: set[Var]) -> bool:
    return not isinstance(node, Eqn) or node.outvars[0] in varying


def _without_invariants(body: Body, changing: set[Var]) -> list[Node]:
    """Returns the nodes that it took out."""
    varying = _varying(body, changing)
    invariant = [node for node in body.nodes if not _varies(node, varying)]
    body.nodes = [node for node in body.nodes if _varies(node, varying)]
    return invariant


def _lay_out_factors(body: Body, changing: set[Var], short_lived: set[Var], platform: str) -> None:
    """A product is vectorised along its result's last axis, so that axis goes last in the factor.

    The copy pays if it is made once for all steps, or read several times.
    """
    varying = _varying(body, changing)
    body.nodes = [
        new
        for node in body.nodes
        for new in (
            _swapped(node)
            if isinstance(node, Eqn) and _has_batch_last(node, varying, platform)
            else [node]
        )
    ]
    varying = _varying(body, changing)
    makers = {node.outvars[0]: node for node in body.nodes if isinstance(node, Eqn)}
    nodes: list[Node] = []
    for node in body.nodes:
        if isinstance(node, Eqn) and (found := _factor_along_rows(node, varying)):
            (side, own), builder = found, Builder(node)
            factor, other = node.invars[side], node.invars[1 - side]
            if math.prod(shape_of(factor)[own + 1 :]) == 1:
                if isinstance(factor, Var) and name_of(makers.get(factor)) == "transpose":
                    body.laid_out.add(makers[factor])
                elif platform == "cpu" and _is_worth_aligning(factor, varying | short_lived):
                    operands = list(node.invars)
                    operands[side] = builder.apply(lax.copy_p.bind, factor)
                    node = node.replace(invars=operands)
                    nodes += builder.eqns
                    body.laid_out.update(builder.eqns)
            elif platform == "cpu" and _is_better_streamed(node, factor, short_lived):
                # Each row reads the vector, which may be a column of some other array.
                body.laid_out.update(makers[var] for var in variables([other]) if var in makers)
            else:
                node = _with_factor_transposed(node, side, builder)
                nodes += builder.eqns
                body.laid_out.update(builder.eqns)
        nodes.append(node)
    body.nodes = nodes


def _has_batch_last(eqn: Eqn, varying: set[Var], platform: str) -> bool:
    """As `vmap` leaves a product. A small batch fills no vector, and a block has one lane."""
    if name_of(eqn) != "dot_general":
        return False
    shape, (summed, batch) = shape_of(eqn.outvars[0]), eqn.params["dimension_numbers"]
    middle = len(shape_of(eqn.invars[0])) - len(summed[0])
    first, second = math.prod(shape[len(batch[0]) : middle]), math.prod(shape[middle:])
    has_weights_first = platform == "gpu" and varying.isdisjoint(variables(eqn.invars[:1]))
    return (
        first >= MOST_IN_A_REGISTER
        and second > 1
        and (second < MOST_IN_A_REGISTER or has_weights_first)
    )


def _swapped(node: Eqn) -> list[Node]:
    """The product with its factors the other way round, and then transposed back."""
    (result,), numbers = node.outvars, node.params["dimension_numbers"]
    shape, batch = shape_of(result), len(numbers[1][0])
    middle = len(shape_of(node.invars[0])) - len(numbers[0][0])
    order = [*range(batch), *range(middle, len(shape)), *range(batch, middle)]
    builder = Builder(node)
    swapped = Var(ShapedArray(tuple(shape[axis] for axis in order), aval_of(result).dtype))
    params = {**node.params, "dimension_numbers": tuple(pair[::-1] for pair in numbers)}
    back = tuple(map(order.index, range(len(order))))
    builder.apply(lambda x: lax.transpose_p.bind(x, permutation=back), swapped)
    product = node.replace(invars=node.invars[::-1], outvars=[swapped], params=params)
    return [product, builder.eqns[0].replace(outvars=[result])]


def _factor_along_rows(eqn: Eqn, varying: set[Var]) -> tuple[int, int] | None:
    """For a product: the operand that has the result's last axis, and that axis, if a copy pays."""
    if name_of(eqn) != "dot_general" or size_of(eqn.outvars[0]) == 1:
        return None
    summed, batch = eqn.params["dimension_numbers"]
    last = max(axis for axis, size in enumerate(shape_of(eqn.outvars[0])) if size > 1)
    if last < len(batch[0]):
        return None
    places = enumerate(factor_axes(eqn))
    side, own = next((i, a) for i, axes in places for a, b in axes.items() if b == last)
    factor = eqn.invars[side]
    reads = size_of(eqn.outvars[0]) * math.prod(shape_of(factor)[a] for a in summed[side])
    is_fixed = isinstance(factor, Literal) or factor not in varying
    is_reused = is_fixed or reads >= _FEWEST_READS_OF_A_COPY * size_of(factor)
    return (side, own) if is_reused and size_of(factor) > MOST_IN_A_REGISTER else None


def _is_worth_aligning(matrix: Atom, changing: set[Var]) -> bool:
    """Whether each step reads it from beyond the first-level cache, in rows that split lines."""
    row_bytes = shape_of(matrix)[-1] * aval_of(matrix).dtype.itemsize
    is_fixed = isinstance(matrix, Literal) or matrix not in changing
    is_far = len(shape_of(matrix)) == 2 and bytes_of(matrix) >= _STREAMED_BYTES // 2
    return is_fixed and is_far and row_bytes >= LONG_ROW_BYTES and row_bytes % LINE_BYTES > 0


def _is_better_streamed(product: Eqn, matrix: Atom, short_lived: set[Var]) -> bool:
    """Whether it applies a matrix to one vector, and is faster by rows than with a copy."""
    terms, vectors, _, matrix_bytes = sides_of(product)
    if isinstance(matrix, Var) and matrix in short_lived:
        return vectors == 1 and terms >= _VECTORISED_ROW
    return vectors == 1 and terms >= _LONG_ROW and matrix_bytes >= _STREAMED_BYTES


def _with_factor_transposed(product: Eqn, side: int, builder: Builder) -> Eqn:
    """The free axes go last, in their order, so the result's axes stay as they are."""
    summed, batch = (list(pair) for pair in product.params["dimension_numbers"])
    first, operands = [*batch[side], *summed[side]], list(product.invars)
    order = [*first, *(a for a in range(len(shape_of(operands[side]))) if a not in first)]
    operands[side] = builder.apply(
        lambda x: lax.transpose_p.bind(x, permutation=tuple(order)), operands[side]
    )
    for axes in (summed, batch):
        axes[side] = tuple(map(order.index, axes[side]))
    numbers = tuple(summed), tuple(batch)
    return product.replace(invars=operands, params={**product.params, "dimension_numbers": numbers})


class _Narrowing:
    """Operations on whole arrays that change only a window become updates of that window.

    where(ok, a.at[i].set(u), a)     ->   a.at[i].set(where(ok, u, a[i]))
    a + zeros.at[i].set(u)           ->   a.at[i].add(u)      in the gradient of a slice
    """

    def __init__(self, body: Body) -> None:
        self._body = body
        self._makers = {var: node for node in body.nodes for var in node.outvars}
        self._uses = use_counts(body.nodes, body.results)

    def run(self) -> None:
        nodes: list[Node] = []
        for node in self._body.nodes:
            new: list[Update] = []
            if isinstance(node, Eqn) and size_of(node.outvars[0]) > MOST_IN_A_REGISTER:
                if name_of(node) == "select_n":
                    new = self._masked(node)
                elif name_of(node) == "add_any":
                    new = self._added(*node.invars) or self._added(*node.invars[::-1])
            if new:
                new[-1].outvars = node.outvars
                self._makers.update((update.outvars[0], update) for update in new)
                self._uses.update(update.outvars[0] for update in new[:-1])
            nodes += new or [node]
        self._body.nodes = nodes

    def _chain(self, atom: Atom, stop: Atom | None = None) -> tuple[Atom, list[Update]]:
        """The updates that lead to `atom` and that nothing else sees, and what they start from."""
        chain: list[Update] = []
        while atom is not stop and isinstance(atom, Var) and self._uses[atom] == 1:
            maker = self._makers.get(atom)
            if isinstance(maker, Eqn) and name_of(maker) == "pad" and stop is None:
                window = _as_update(maker)
                return (maker.invars[1], [window, *chain]) if window else (atom, chain)
            if not isinstance(maker, Update):
                break
            atom, chain = maker.target, [maker, *chain]
        return atom, chain

    def _masked(self, select: Eqn) -> list[Update]:
        mask, *cases = select.invars
        for wanted in (True, False) if aval_of(mask).dtype == bool and len(cases) == 2 else ():
            start, chain = self._chain(cases[wanted], cases[not wanted])
            if chain and start is cases[not wanted]:
                self._uses.subtract(variables([start]))
                return _rebased(
                    [replace(u, masks=(*u.masks, (mask, wanted))) for u in chain], start
                )
        return []

    def _added(self, total: Atom, term: Atom) -> list[Update]:
        start, chain = self._chain(term)
        if not (chain and self._is_zero(start) and shape_of(total) == shape_of(term)):
            return []
        first = chain[0]
        if first.combine is None and first.eqn.params.get("unique_indices", True):
            chain[0] = replace(first, combine="add")
        return _rebased(chain, total) if all(u.combine == "add" for u in chain) else []

    def _is_zero(self, atom: Atom) -> bool:
        while (
            isinstance(atom, Var) and name_of(maker := self._makers.get(atom)) == "broadcast_in_dim"
        ):
            assert maker is not None
            atom = maker.invars[0]
        return isinstance(atom, Literal) and size_of(atom) == 1 and not literal_value(atom).any()


def _as_update(pad: Eqn) -> Update | None:
    widths = pad.params["padding_config"]
    if any(low < 0 or high < 0 or gap for low, high, gap in widths):
        return None
    operands = [pad.invars[1], pad.invars[0], *(index_literal(low) for low, _, _ in widths)]
    eqn = pad.replace(primitive=lax.dynamic_update_slice_p, invars=operands, params={})
    return Update(eqn, pad.invars[1], pad.outvars, None)


def _rebased(chain: list[Update], start: Atom) -> list[Update]:
    """The same updates, of another array, with new results."""
    rebased = []
    for update in chain:
        rebased.append(replace(update, target=start, outvars=[Var(update.outvars[0].aval)]))
        start = rebased[-1].outvars[0]
    return rebased
