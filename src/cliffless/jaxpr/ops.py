"""What is known about each primitive: one `Op`, by name, since the objects differ between versions.

A primitive without an entry is opaque. No pass enters it, it ties all axes of its operands and
results together, and it is counted as what it lowers to.
"""

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from cliffless.compat.jaxprs import Eqn, Jaxpr, Var
from cliffless.jaxpr import arithmetic, axes, formulas
from cliffless.jaxpr.arithmetic import on_shapes
from cliffless.jaxpr.atoms import size_of
from cliffless.jaxpr.axes import AxisMap, Link
from cliffless.jaxpr.work import FLOP, NOTHING, TRANSCENDENTAL, Work


class Kind(enum.Enum):
    IDENTITY = "returns its operand"
    ELEMENTWISE = "computes each element from those at the same position"
    VIEW = "picks each element from its operand, at a position that is known beforehand"
    LOOKUP = "gives any one element cheaply, from positions or from parts of elements"
    JOIN = "puts its operands side by side"
    UPDATE = "changes windows of its first operand"
    REDUCTION = "combines the elements along some axes"
    SEARCH = "finds the position of the best element along an axis"
    CUMULATIVE = "keeps a running total along an axis"
    PRODUCT = "multiplies matrices, or convolves"
    LINEAR_ALGEBRA = "factorises a matrix, or solves a system"
    RANDOM = "hashes keys"
    ORDER = "puts elements in order"
    CALLBACK = "calls a Python function"
    CALL = "runs its body once on its operands, and means nothing more"
    LOOP = "runs its bodies at each step"
    CONTROL = "runs its bodies in some other way, on its last operands"
    WRAPPER = "runs a body whose arguments are not simply its operands"
    PALLAS = "is a Pallas kernel, whose back end restricts what its body may hold"
    OTHER = "is known only by its work"


@dataclass(frozen=True)
class Op:
    """The facts about one primitive. Each default is the cautious answer.

    Attributes:
        work: Its textbook arithmetic: for each element of the results, or a rule for all of it.
        axes: Which axes of the operands are which of a result.
        view: For a view, where each element comes from.
        bodies: The parameters that may hold the jaxprs that it runs.
        combine: The elementwise primitive with which it reduces, searches or updates.
        cycles: What an elementwise one takes on a CPU, for each vector register.
    """

    kind: Kind = Kind.OTHER
    work: Work | Callable[[Eqn], Work | float | None] | None = None
    axes: Callable[[Eqn, Var], Iterable[Link]] | None = None
    view: Callable[..., AxisMap | None] | None = None
    bodies: tuple[str, ...] = ()
    combine: str | None = None
    cycles: float = 0


def op_of(eqn: Eqn) -> Op:
    return OPS.get(eqn.primitive.name, _OPAQUE)


def axis_map(view: Eqn, result: Var) -> AxisMap | None:
    """Where a view's elements come from. None for a reshape that merges or splits axes."""
    rule = op_of(view).view
    return rule(view, result, **view.params) if rule else None


def work_of(eqn: Eqn) -> Work | None:
    """Its textbook arithmetic, or None if there is no rule for it."""
    work = op_of(eqn).work
    if isinstance(work, Work):
        return work * sum(map(size_of, eqn.outvars)) if work.computes else work
    total = None if work is None else work(eqn)
    return total if total is None or isinstance(total, Work) else Work(total)


def _applied(function: Jaxpr, times: int) -> Work | None:
    """The work of a scalar function, such as a reduction's. None unless it is plain arithmetic."""
    each = NOTHING
    for eqn in function.eqns:
        op = op_of(eqn)
        work = _applied(eqn.params[op.bodies[0]], 1) if op.kind is Kind.CALL else work_of(eqn)
        if work is None:
            return None
        each += work
    return each * times


def _each(names: str, op: Op) -> dict[str, Op]:
    return dict.fromkeys(names.split(), op)


def _view(rule: Callable[..., AxisMap | None]) -> Op:
    return Op(Kind.VIEW, NOTHING, lambda eqn, out: axes.viewed(eqn, axis_map(eqn, out)), rule)


def _combining(prefix: str, names: str, op: Op) -> dict[str, Op]:
    spelled = {"sum": "add", "prod": "mul"}
    return {prefix + name: replace(op, combine=spelled.get(name, name)) for name in names.split()}


def _matrix(formula: Callable[..., float], *positions: int) -> Op:
    return Op(Kind.LINEAR_ALGEBRA, on_shapes(formula, *positions or (0,)))


_OPAQUE, _FREE = Op(), Op(work=NOTHING)
_SIMPLE = Op(Kind.ELEMENTWISE, FLOP, axes.aligned, cycles=0.5)
_FUNCTION = Op(Kind.ELEMENTWISE, TRANSCENDENTAL, axes.aligned, cycles=10)
_UNVECTORISED = replace(_FUNCTION, cycles=200)
_REDUCTION = Op(Kind.REDUCTION, arithmetic.combined, axes.reduced)

# fmt: off
OPS: dict[str, Op] = {
    **_each("copy name pvary stage stop_gradient", Op(Kind.IDENTITY, NOTHING, axes.aligned)),

    **_each("add add_any sub mul mulhi neg abs sign max min clamp square", _SIMPLE),
    **_each("floor ceil round is_finite nextafter real imag complex conj", _SIMPLE),
    **_each("eq ne lt le gt ge eq_to le_to lt_to select_n bitcast_convert_type", _SIMPLE),
    **_each("and or xor not shift_left shift_right_arithmetic shift_right_logical", _SIMPLE),
    **_each("population_count clz", _SIMPLE),
    **_each("fma fmuladd one_minus_square", replace(_SIMPLE, work=Work(2))),
    "convert_element_type": replace(_SIMPLE, work=arithmetic.conversion),
    "integer_pow": replace(_SIMPLE, work=arithmetic.integer_power),
    "polynomial": replace(_SIMPLE, work=arithmetic.polynomial),
    "reduce_precision": replace(_SIMPLE, work=NOTHING),  # JAX puts it on what a checkpoint saves
    "cliffless_fence": replace(_SIMPLE, work=NOTHING),
    **_each("div reciprocal", replace(_SIMPLE, cycles=4)),
    "rem": replace(_SIMPLE, cycles=60),
    "sqrt": replace(_FUNCTION, cycles=6),
    **_each("rsqrt exp exp2 exp2m1 expm1 log log2 log2p1 log1p logistic tanh", _FUNCTION),
    **_each("sinh cosh asinh acosh atanh erf erfc erf_inv lgamma digamma", _FUNCTION),
    **_each("sin cos sinpi cospi", replace(_FUNCTION, cycles=16)),
    **_each("asin acos atan asinpi acospi atanpi", replace(_FUNCTION, cycles=16)),
    **_each("pow cbrt tan tanpi atan2 atan2pi bessel_i0e bessel_i1e", _UNVECTORISED),
    **_each("igamma igammac igamma_grad_a polygamma zeta", _UNVECTORISED),
    "regularized_incomplete_beta": _UNVECTORISED,

    **_each("reshape squeeze", _view(axes.of_reshape)),
    "broadcast_in_dim": _view(axes.of_broadcast),
    "transpose": _view(axes.of_transpose),
    "rev": _view(axes.of_reversal),
    "slice": _view(axes.of_slice),
    "split": _view(axes.of_split),
    "unstack": _view(axes.of_unstack),

    "iota": Op(Kind.LOOKUP, NOTHING, axes.aligned),
    "dynamic_slice": Op(Kind.LOOKUP, NOTHING, axes.leading),
    "gather": Op(Kind.LOOKUP, NOTHING, axes.windowed),
    "cliffless_strided": Op(Kind.LOOKUP, NOTHING, axes.strided),
    **_each("random_wrap random_unwrap", Op(Kind.LOOKUP, NOTHING, axes.leading)),
    "concatenate": Op(Kind.JOIN, NOTHING, axes.concatenated),
    "stack": Op(Kind.JOIN, NOTHING, axes.stacked),
    "pad": Op(Kind.JOIN, NOTHING, axes.padded),
    **_each("dynamic_update_slice scatter", Op(Kind.UPDATE, NOTHING)),
    **_combining("scatter-", "add sub mul min max", Op(Kind.UPDATE, arithmetic.size_of_operand(2))),

    **_combining("reduce_", "sum prod max min and or xor", _REDUCTION),
    "argmax": replace(_REDUCTION, kind=Kind.SEARCH, combine="gt"),
    "argmin": replace(_REDUCTION, kind=Kind.SEARCH, combine="lt"),
    **_combining("cum", "sum prod max min", Op(Kind.CUMULATIVE, FLOP, axes.accumulated)),
    "cumlogsumexp": Op(work=Work(3, 2)),
    "reduce": Op(work=lambda eqn: _applied(eqn.params["jaxpr"], arithmetic.combined(eqn))),
    "reduce_window": Op(work=lambda eqn: _applied(eqn.params["jaxpr"], arithmetic.pooled(eqn))),
    **_combining("reduce_window_", "sum max min", Op(work=arithmetic.pooled)),
    "select_and_gather_add": Op(work=arithmetic.pooled),
    "select_and_scatter_add": Op(work=arithmetic.unpooled),
    "sort": Op(Kind.ORDER, arithmetic.sort),
    "top_k": Op(Kind.ORDER, arithmetic.top_k),
    "approx_top_k": Op(work=arithmetic.top_k),

    "dot_general": Op(Kind.PRODUCT, arithmetic.product, axes.contracted),
    "conv_general_dilated": Op(Kind.PRODUCT, arithmetic.convolution),
    "scaled_dot": Op(work=arithmetic.product),
    "ragged_dot_general": Op(work=arithmetic.ragged_product),
    "fft": Op(work=arithmetic.fft),
    "lu": _matrix(formulas.lu),
    "lu_pivots_to_permutation": Op(Kind.LINEAR_ALGEBRA, NOTHING),
    "cholesky": _matrix(formulas.cholesky),
    "cholesky_update": _matrix(formulas.cholesky_update),
    "triangular_solve": _matrix(formulas.triangular_solve, 0, 1),
    "tridiagonal_solve": _matrix(formulas.tridiagonal_solve, 3),
    **_each("geqrf geqp3", _matrix(formulas.qr)),
    "householder_product": _matrix(formulas.reflectors_to_matrix, 0, 1),
    "ormqr": _matrix(formulas.apply_reflectors, 0, 1, 2),
    "tridiagonal": _matrix(formulas.tridiagonalise),
    "hessenberg": _matrix(formulas.hessenberg),
    "eigh": _matrix(formulas.eigh),
    "qr": Op(Kind.LINEAR_ALGEBRA, arithmetic.qr),
    **_each("eig schur", Op(Kind.LINEAR_ALGEBRA, arithmetic.eig)),
    "svd": Op(Kind.LINEAR_ALGEBRA, arithmetic.svd),

    **_each("random_bits threefry2x32", Op(Kind.RANDOM, TRANSCENDENTAL)),
    **_each("random_seed random_split random_fold_in iota_2x32_shape", Op(Kind.RANDOM, NOTHING)),
    **_each("random_gamma random_gamma_grad random_poisson", _OPAQUE),  # counted as lowered
    "rng_uniform": Op(work=TRANSCENDENTAL),

    **_each("jit remat2", Op(Kind.CALL, bodies=("jaxpr",))),
    **_each("closed_call eval_jaxpr", Op(Kind.CALL, bodies=("call_jaxpr",))),
    **_each("custom_jvp_call custom_vjp_call", Op(Kind.CALL, bodies=("call_jaxpr",))),
    "scan": Op(Kind.LOOP, bodies=("jaxpr",)),
    "while": Op(Kind.LOOP, bodies=("cond_jaxpr", "body_jaxpr")),
    "cond": Op(Kind.CONTROL, bodies=("branches",)),
    "shard_map": Op(Kind.CONTROL, bodies=("jaxpr",)),
    "custom_vmap_call": Op(Kind.CONTROL, bodies=("call",)),
    "custom_linear_solve": Op(Kind.WRAPPER),  # its body is `jaxprs.solver_of`
    "custom_partitioning": Op(Kind.WRAPPER, bodies=("call",)),
    "linear_call": Op(Kind.WRAPPER, bodies=("callee",)),
    "remat_opt": Op(Kind.WRAPPER, bodies=("fwd_jaxpr",)),
    "composite": Op(Kind.WRAPPER, bodies=("jaxpr", "call_jaxpr")),
    **_each("compute_on xla_metadata_call custom_fusion", Op(Kind.WRAPPER, bodies=("jaxpr",))),
    **_each("fusible run_scoped run_state", Op(Kind.WRAPPER, bodies=("jaxpr",))),
    **_each("pallas_call core_map", Op(Kind.PALLAS, bodies=("jaxpr",))),
    "mpmd_map": Op(Kind.PALLAS, bodies=("jaxprs",)),

    **_each("stochastic_round psum psum_invariant pmax pmin", Op(work=FLOP)),
    "reduce_scatter": Op(work=arithmetic.size_of_operand(0)),
    **_each("all_gather all_gather_invariant all_to_all ppermute pbroadcast axis_index", _FREE),
    **_each("tile empty empty2 device_put reshard sharding_constraint layout_constraint", _FREE),
    **_each("optimization_barrier xla_metadata_value platform_index create_token", _FREE),
    **_each("after_all random_clone check", _FREE),
    **_each("debug_callback debug_print", Op(Kind.CALLBACK, NOTHING)),
    **_each("pure_callback io_callback", Op(Kind.CALLBACK)),
    "cliffless_routine": Op(axes=axes.batched),

    # References, and what a Pallas kernel uses to move data and to wait for it.
    "addupdate": Op(work=arithmetic.size_of_operand(1)),
    "atomic_rmw": Op(work=FLOP),
    "wgmma": Op(work=on_shapes(lambda total, lhs: formulas.product(lhs, [-1], total), 0, 1)),
    **_each("get swap new_ref empty_ref free_ref freeze masked_load masked_swap", _FREE),
    **_each("program_id num_programs multiple_of max_contiguous roll bitcast repeat", _FREE),
    **_each("broadcast_to dma_start dma_wait semaphore_read semaphore_signal", _FREE),
    **_each("semaphore_wait get_barrier_semaphore debug_barrier delay prng_seed", _FREE),
    **_each("copy_gmem_to_smem copy_smem_to_gmem wait_smem_to_gmem commit_smem", _FREE),
    **_each("layout_cast barrier_wait barrier_arrive wgmma_wait wgmma_accumulator_deref_p", _FREE),
}
# fmt: on


def named(*kinds: Kind) -> frozenset[str]:
    """The primitives of these kinds."""
    return frozenset(name for name, op in OPS.items() if op.kind in kinds)


IDENTITIES, ELEMENTWISE = named(Kind.IDENTITY), named(Kind.IDENTITY, Kind.ELEMENTWISE)
MATHS = frozenset(name for name in ELEMENTWISE if OPS[name].cycles > _SIMPLE.cycles)
ARITHMETIC = ELEMENTWISE - IDENTITIES - MATHS
VIEWS, JOINS = named(Kind.VIEW), named(Kind.JOIN)
ORDERING, PALLAS_KERNELS = named(Kind.ORDER), named(Kind.PALLAS)
