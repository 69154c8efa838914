"""Jaxprs and their parts, the same on every supported JAX version."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax._src import ad_util, config, core, effects, linear_util, literals, shard_map, util
from jax._src.interpreters import partial_eval
from jax._src.lax import lax
from jax._src.lax.control_flow import loops
from jax.experimental.xla_metadata import set_xla_metadata

Var: TypeAlias = core.Var
Literal: TypeAlias = core.Literal
Eqn: TypeAlias = core.JaxprEqn
ShapedArray: TypeAlias = core.ShapedArray
Atom: TypeAlias = Var | Literal
# Open or closed: one class in JAX 0.12, two in 0.10. Both have invars, outvars and eqns.
Jaxpr: TypeAlias = Any

check_jaxpr = core.check_jaxpr
ShardingTypeError = core.ShardingTypeError
stacked_aval = core.unmapped_leading_aval
stack_p, unstack_p = lax.stack_p, lax.unstack_p

# XLA's CPU `top_k` of bfloat16 takes all NaNs of one sign as equal in older versions.
TOP_K_MERGES_BFLOAT16_NANS = jax.__version_info__ < (0, 11)
# The size of a complex number with an infinite part and a NaN is NaN in older versions.
SIZE_PREFERS_INFINITY = jax.__version_info__ >= (0, 12)
# XLA compiles a loop as one CPU function if a step reads and writes no more than this.
LARGEST_ONE_FUNCTION_BYTES = 2**30 if jax.__version_info__ >= (0, 12) else 2**10

_PLAIN_FUNCTIONS = re.compile(r"jax._src.(nn.functions|lax.other|ops.special|scipy.special)\.py")
_ClosedJaxpr: Any = getattr(core, "ClosedJaxpr", core.Jaxpr)
_SCAN_HAS_FLAT_TREES = "ft_in" in inspect.signature(loops._scan_impl).parameters


def is_jaxpr(value: object) -> bool:
    return isinstance(value, (core.Jaxpr, _ClosedJaxpr))


def aval_of(atom: Atom) -> Any:
    """The atom's type. It has a shape and a dtype unless it is a token or the like."""
    return atom.aval


def row_aval(stacked: Any) -> Any:
    return core.mapped_leading_aval(stacked.shape[0], stacked)


def constants_of(jaxpr: Jaxpr) -> dict[Var, Any]:
    return dict(zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=False))


def array_literal(array: np.ndarray) -> Literal:
    """A constant operand. Unlike a constvar it may stand in any jaxpr, open ones included."""
    aval = core.ShapedArray(
        array.shape,
        array.dtype,
        sharding=core.get_cur_mesh_sharding(jax.sharding.PartitionSpec(*[None] * array.ndim)),
    )
    return core.Literal(literals.TypedNdArray(array, aval), aval)


def index_literal(value: int) -> Literal:
    return array_literal(np.array(value, np.int32))


def new_eqn(
    primitive: Any, inputs: Sequence[Atom], outputs: Sequence[Var], params: Any, *, like: Eqn
) -> Eqn:
    """An equation without effects that has the source line and configuration of `like`."""
    return core.new_jaxpr_eqn(
        list(inputs), list(outputs), primitive, params, core.no_effects, like.source_info, like.ctx
    )


def new_jaxpr(inputs: Sequence[Var], outputs: Sequence[Atom], eqns: Sequence[Eqn]) -> Jaxpr:
    """A closed jaxpr without constants."""
    info = linear_util.DebugInfo("cliffless", "loop", None, None)
    return _ClosedJaxpr(core.Jaxpr([], inputs, outputs, eqns, _effects(inputs, eqns), info), [])


def _effects(inputs: Sequence[Var], eqns: Sequence[Eqn]) -> Any:
    """Those on a Ref that the equations make themselves are not seen outside."""
    given = set(inputs)
    return frozenset(
        effect
        for eqn in eqns
        for effect in eqn.effects
        if not isinstance(effect, effects.JaxprInputEffect) or effect.input in given
    )


def has_a_library_rule(custom_jvp: Eqn) -> bool:
    """Whether its rule is that of one of JAX's plain functions, such as `relu`."""
    rule, body = custom_jvp.params["jvp_jaxpr_fun"], custom_jvp.params["call_jaxpr"].jaxpr
    if _PLAIN_FUNCTIONS.search(rule.debug_info.func_src_info or ""):
        return True
    # `defjvps` hides where a rule is from. Wrapping `relu` again keeps its name, but adds a call.
    source = body.debug_info.func_src_info or ""
    is_wrapped = any(eqn.primitive is custom_jvp.primitive for eqn in body.eqns)
    return source.startswith(("relu ", "relu6 ")) and "functions.py" in source and not is_wrapped


def may_be_in_a_loop(eqn: Eqn) -> bool:
    return not effects.control_flow_allowed_effects.filter_not_in(eqn.effects)


def moved_effects(old: Any, before: Sequence[Atom], after: Sequence[Atom]) -> Any:
    """The effects, with each Ref among `before` replaced by the one in its place among `after`."""
    new = {var: atom for var, atom in zip(before, after, strict=True) if isinstance(var, Var)}
    return frozenset(
        effect.replace(new[effect.input])
        if isinstance(effect, effects.JaxprInputEffect)
        else effect
        for effect in old
    )


def rebuilt(
    jaxpr: Jaxpr, inputs: Sequence[Var], outputs: Sequence[Atom], eqns: Sequence[Eqn]
) -> Jaxpr:
    """A new jaxpr without constants, which is open if `jaxpr` is."""
    new = new_jaxpr(inputs, outputs, eqns)
    return new if isinstance(jaxpr, _ClosedJaxpr) else new.jaxpr


def with_eqns(jaxpr: Jaxpr, eqns: Sequence[Eqn]) -> Jaxpr:
    if not isinstance(jaxpr, core.Jaxpr):
        return _ClosedJaxpr(jaxpr.jaxpr.replace(eqns=eqns), jaxpr.consts)
    return jaxpr.replace(eqns=eqns)


def without_dead_code(closed: Jaxpr) -> Jaxpr:
    """Drop unused equations at every depth, and keep the signature.

    JAX makes the same cached call when it lowers, so an unchanged program does not pay twice.
    """
    opened = closed.jaxpr
    live = partial_eval.dce_jaxpr_consts(opened, [True] * len(opened.outvars))[0]
    return with_eqns(closed, live.eqns)


def with_replaced(jaxpr: Jaxpr, new: Mapping[Eqn, Sequence[Eqn]]) -> Jaxpr:
    """The jaxpr with these equations in the place of each key, or itself if there is none."""
    eqns = [eqn for old in jaxpr.eqns for eqn in new.get(old, [old])]
    return with_eqns(jaxpr, eqns) if new else jaxpr


def alone(eqn: Eqn, results: Sequence[Var] = ()) -> Jaxpr:
    """A jaxpr of this one equation, which gives the `results`, or else all of its own."""
    inputs = list(dict.fromkeys(atom for atom in eqn.invars if isinstance(atom, Var)))
    return new_jaxpr(inputs, results or eqn.outvars, [eqn])


def with_results(eqn: Eqn, wanted: Sequence[Var]) -> Eqn:
    """The equation without the work that `wanted` do not need. Its other results are new."""
    (pruned,) = without_dead_code(alone(eqn, wanted)).eqns
    return pruned.replace(outvars=[v if v in wanted else Var(v.aval) for v in pruned.outvars])


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """JAX's default rules, for the code that rewrites trace. Stricter ones are for the user's."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def trace(function: Callable[..., Any], atoms: Sequence[Atom]) -> Jaxpr:
    """The closed jaxpr of `function` on values of the atoms' types, whatever their width."""
    wide = any(getattr(aval_of(atom).dtype, "itemsize", 0) >= 8 for atom in atoms)
    with jax.enable_x64(wide or config.enable_x64.value):
        return jax.make_jaxpr(function)(*(atom.aval for atom in atoms))


def restate(eqn: Eqn, function: Callable[..., Any]) -> Jaxpr:
    """`function` traced on the equation's operands, unsharded, and its parameters.

    The result is shared, so it has to be copied before it is changed.
    """
    whole = jax.sharding.PartitionSpec()
    avals = (aval_of(atom) for atom in eqn.invars)
    types = tuple(aval.update(sharding=aval.sharding.update(spec=whole)) for aval in avals)
    with eqn.ctx.manager:
        return _restated(function, types, tuple(eqn.params.items()))


def _trace_restated(function: Callable[..., Any], types: tuple[Any, ...], params: Any) -> Jaxpr:
    return trace(functools.partial(function, **dict(params)), list(map(Var, types)))


_restated = util.cache(max_size=2048)(_trace_restated)  # its key includes JAX's configuration


def scan_arity(eqn: Eqn) -> tuple[int, int]:
    """How many of a scan's operands are invariants, and how many carries."""
    if _SCAN_HAS_FLAT_TREES:
        invariants, carries, _ = eqn.params["ft_in"].unpack()
        return len(invariants), len(carries)
    return eqn.params["num_consts"], eqn.params["num_carry"]


def solver_of(linear_solve: Eqn) -> tuple[Jaxpr, list[Atom]]:
    """What a `custom_linear_solve` runs, and on which operands. The rest is for derivatives."""
    counts, operands = linear_solve.params["const_lengths"], linear_solve.invars
    first = counts.matvec + counts.vecmat
    used = [*operands[first : first + counts.solve], *operands[sum(counts) :]]
    return linear_solve.params["jaxprs"].solve, used


def erf_inv_in_plain_operations(x: Any) -> Any:
    """By the polynomials that XLA uses, so that normal samples round alike."""
    from jax._src.pallas import utils

    return utils.erf_inv_lowering_helper(x)


def scan_eqn(
    body: Jaxpr,
    operands: tuple[Sequence[Atom], Sequence[Atom], Sequence[Atom]],
    outputs: Sequence[Var],
    *,
    length: int,
    reverse: bool,
    like: Eqn,
) -> Eqn:
    """A scan of `body` over (invariants, initial carries, sequences)."""
    invariants, carries, sequences = operands
    params: dict[str, Any] = {"jaxpr": body, "length": length, "reverse": reverse, "unroll": 1}
    if _SCAN_HAS_FLAT_TREES:
        trees = vars(loops)["ft"]
        stacked = len(outputs) - len(carries)
        params["ft_in"] = trees.pack(tuple(trees.nones(len(group)) for group in operands))
        params["ft_out"] = trees.pack((trees.nones(len(carries)), trees.nones(stacked)))
    else:
        params.update(num_consts=len(invariants), num_carry=len(carries))
    eqn = new_eqn(loops.scan_p, [*invariants, *carries, *sequences], outputs, params, like=like)
    return eqn.replace(effects=moved_effects(body.effects, body.invars, eqn.invars))


@contextlib.contextmanager
def inside_shard_map(eqn: Eqn) -> Iterator[None]:
    """Set the state that JAX needs to trace more code for the body of this `shard_map`."""
    axes = set(eqn.params["newly_manual_axes"])
    with (
        shard_map._extend_axis_env(eqn.params["mesh"], axes),
        config._check_vma(eqn.params["check_vma"]),
    ):
        yield


def is_fully_manual(eqn: Eqn) -> bool:
    """Whether the body of this `shard_map` sees one device's data along every mesh axis."""
    mesh = eqn.params["mesh"]
    manual = {*eqn.params["newly_manual_axes"], *mesh.manual_axes}
    return all(size == 1 or name in manual for name, size in mesh.shape.items())


def is_staging() -> bool:
    """Whether operations are being traced into a jaxpr, and not run."""
    return core.unsafe_am_i_under_a_jit()


def without_constants(closed: Jaxpr) -> Jaxpr:
    """For a jaxpr without arguments: its constants become them, and their values are dropped."""
    opened = closed.jaxpr
    info = opened.debug_info.with_unknown_names()
    return core.Jaxpr([], opened.constvars, opened.outvars, opened.eqns, opened.effects, info)


def evaluate(jaxpr: Jaxpr, values: Sequence[Any]) -> Sequence[Any]:
    """`values` are for its constants and then its arguments."""
    opened = jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr
    count = len(opened.constvars)
    return core.eval_jaxpr(opened, values[:count], *values[count:])


def instantiated(cotangent: Any) -> Any:
    is_zero = type(cotangent) is ad_util.SymbolicZero
    return ad_util.zeros_like_aval(cotangent.aval) if is_zero else cotangent


def with_jaxpr_swapped(eqn: Eqn, old: Jaxpr, new: Jaxpr) -> Eqn:
    def swapped(value: Any) -> Any:
        if isinstance(value, tuple) and any(item is old for item in value):
            items = [new if item is old else item for item in value]
            return tuple(items) if type(value) is tuple else type(value)(*items)
        return new if value is old else value

    return eqn.replace(params={key: swapped(value) for key, value in eqn.params.items()})


def metadata_of(eqn: Eqn) -> Mapping[str, Any]:
    """What becomes the frontend attributes of its operation."""
    return eqn.ctx.xla_metadata or {}


def with_metadata(eqn: Eqn, metadata: Mapping[str, str]) -> Eqn:
    with eqn.ctx.manager, set_xla_metadata(**metadata):
        return eqn.replace(ctx=core.JaxprEqnContext())
