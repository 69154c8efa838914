"""Run a function's rewriter just before JAX lowers it.

A program is lowered either as a whole, by `pxla.lower_sharding_computation`, or as a call inside
a stock jit, by the lowering rule of `jit_p`. Both are wrapped, and the scope says who rewrites.
The rule that linearises a jit is wrapped too, because that splits its program in two.
So is `cost_analysis`, which XLA gets wrong for the loops and calls that rewrites make.
"""

import contextlib
import contextvars
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import dispatch, pjit, sharding_impls, stages, util
from jax._src.interpreters import ad, mlir, pxla

from cliffless.compat import scopes
from cliffless.compat.gpus import gpu_for
from cliffless.compat.jaxprs import Jaxpr
from cliffless.compat.tags import Lowering, Rewriter, Tag

_EXPECTED_PARAMETERS = {
    "closed_jaxpr",
    "fun_name",
    "in_shardings",
    "out_shardings",
    "donated_invars",
    "context_mesh",
    "lowering_platforms",
    "lowering_parameters",
}

_WATCH, _IS_OURS = "_cliffless_watch", "_cliffless_is_ours"

# Set while a rewritten program is lowered: its rewriter has seen the calls inside it already.
_rewritten = contextvars.ContextVar("rewritten", default=False)
# The program that is being lowered, and the stock ones that call a function of ours.
_program = contextvars.ContextVar[Jaxpr | None]("program", default=None)
_callers: weakref.WeakSet[Jaxpr] = weakref.WeakSet()


@functools.cache
def attach() -> None:
    """Wrap JAX's lowering, once. Raises AttributeError, and changes nothing, if it differs."""
    lower_program, lower_call = pxla.lower_sharding_computation, pjit._pjit_lowering
    linearize, compile_program = pjit._pjit_linearize, pxla.MeshComputation.compile
    signature = inspect.signature(lower_program)
    if missing := _EXPECTED_PARAMETERS - signature.parameters.keys():
        raise AttributeError(f"lower_sharding_computation lacks {', '.join(sorted(missing))}")

    @functools.wraps(lower_program)
    def program_hook(*args: Any, **kwargs: Any) -> Any:
        given, scope = signature.bind(*args, **kwargs).arguments, scopes.current()
        jaxpr, name = given["closed_jaxpr"], given["fun_name"]
        rewriter = scope.rewriter_for(jaxpr, _own_rewriter(name))

        def lower() -> Any:
            if rewriter is None:
                return _with_flag(False, lambda: lower_program(*args, **kwargs))
            return _lower(
                jaxpr,
                rewriter,
                lambda jaxpr: rewriter.rewrite(jaxpr, _describe_program(**given)),
                lambda jaxpr: lower_program(**{**given, "closed_jaxpr": jaxpr}),
            )

        watch = scope.watch(name, jaxpr, rewriter is not None)
        with _setting(_program, jaxpr):
            computation = lower() if watch is None else watch.lowering(lower)
        vars(computation).update({_WATCH: watch, _IS_OURS: watch is not None or jaxpr in _callers})
        return computation

    @functools.wraps(compile_program)
    def compile_hook(computation: Any, *args: Any, **kwargs: Any) -> Any:
        watch = vars(computation).pop(_WATCH, None)
        compile_ = functools.partial(compile_program, computation, *args, **kwargs)
        executable = compile_() if watch is None else watch.compiling(compile_)
        vars(executable)[_IS_OURS] = vars(computation).get(_IS_OURS)
        return executable

    def call_hook(ctx: Any, *args: Any, name: str, jaxpr: Jaxpr, **params: Any) -> Any:
        own = None if _rewritten.get() else _own_rewriter(name)
        if own is None or (rewriter := scopes.current().rewriter_for(jaxpr, own)) is None:
            return lower_call(ctx, *args, name=name, jaxpr=jaxpr, **params)
        if (program := _program.get()) is not None:
            _callers.add(program)
        return _lower(
            jaxpr,
            rewriter,
            lambda jaxpr: _rewrite_call(jaxpr, rewriter, _describe_call(ctx)) or jaxpr,
            lambda jaxpr: lower_call(ctx, *args, name=name, jaxpr=jaxpr, **params),
        )

    def linearize_hook(*args: Any, name: str, jaxpr: Jaxpr, **params: Any) -> Any:
        rewriter = scopes.current().rewriter_for(jaxpr, _own_rewriter(name))
        if rewriter is not None and _is_on_one_device(args):
            jaxpr = _before_differentiation(jaxpr, rewriter) or jaxpr
        return linearize(*args, name=name, jaxpr=jaxpr, **params)

    ad.primitive_linearizations[pjit.jit_p] = linearize_hook
    mlir.register_lowering(pjit.jit_p, call_hook, cacheable=False)
    pxla.lower_sharding_computation = program_hook
    pxla.MeshComputation.compile = compile_hook  # type: ignore[method-assign, assignment]
    for stage in (pxla.MeshComputation, pxla.MeshExecutable):
        stage.cost_analysis = _analysis_hook(stage.cost_analysis)  # type: ignore[method-assign]


def _analysis_hook(xlas_own: Callable[[Any], Any]) -> Any:
    @functools.wraps(xlas_own)
    def cost_analysis(stage: Any) -> Any:
        is_ours = vars(stage).get(_IS_OURS)
        return scopes.current().cost_analysis(stage, is_ours, functools.partial(xlas_own, stage))

    return cost_analysis


def _own_rewriter(name: str) -> Rewriter | None:
    return name.rewriter if type(name) is Tag else None


def _lower(
    jaxpr: Jaxpr,
    rewriter: Rewriter,
    rewrite: Callable[[Jaxpr], Jaxpr],
    lower: Callable[[Jaxpr], Any],
) -> Any:
    rewritten = None
    try:
        rewritten = rewrite(jaxpr)
        return _with_flag(rewriter.rewrites_calls, lambda: lower(rewritten))
    except Exception as error:
        if rewritten is jaxpr:
            raise
        failure = error
    # If the fault is the user's, this raises it exactly as stock does.
    stock = _with_flag(True, lambda: lower(jaxpr))
    rewriter.failed("lowering", failure)
    return stock


def _with_flag(rewritten: bool, lower: Callable[[], Any]) -> Any:
    with _setting(_rewritten, rewritten):
        return lower()


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@util.weakref_lru_cache
def _rewrite_call(jaxpr: Jaxpr, rewriter: Rewriter, lowering: Lowering) -> Jaxpr | None:
    """Cached, because a stock program may make the same call thousands of times."""
    rewritten = rewriter.rewrite(jaxpr, lowering)
    return None if rewritten is jaxpr else rewritten  # an entry must not keep its own key alive


@util.weakref_lru_cache
def _before_differentiation(jaxpr: Jaxpr, rewriter: Rewriter) -> Jaxpr | None:
    rewritten = rewriter.before_differentiation(jaxpr, jax.default_backend())
    return None if rewritten is jaxpr else rewritten


def _is_on_one_device(values: tuple[Any, ...]) -> bool:
    """While tracing, nothing says how values will be sharded."""
    arrays = [value for value in values if isinstance(value, jax.Array)]
    return jax.device_count() == 1 or not any(
        isinstance(x, jax.core.Tracer) or len(x.sharding.device_set) > 1 for x in arrays
    )


def _describe_program(
    closed_jaxpr: Jaxpr,
    in_shardings: Any,
    out_shardings: Any,
    donated_invars: Any,
    context_mesh: Any,
    lowering_platforms: tuple[str, ...] | None,
    lowering_parameters: Any,
    **_: Any,
) -> Lowering:
    inner = (sharding for sharding, _ in dispatch.get_intermediate_shardings(closed_jaxpr.jaxpr))
    shardings = list(dict.fromkeys(itertools.chain(in_shardings, out_shardings, inner)))
    backend, devices, device_count = pxla._get_and_check_device_assignment(
        [(sharding, stages.MismatchType.ARG_SHARDING, None) for sharding in shardings],
        context_mesh,
    )
    meshes = (context_mesh, *(getattr(sharding, "mesh", None) for sharding in shardings))
    platforms = lowering_platforms or (backend.platform,)
    return Lowering(
        platforms=platforms,
        for_export=lowering_parameters.for_export,
        partitioned=device_count > 1,
        mesh=next((mesh for mesh in meshes if mesh is not None and not mesh.empty), None),
        shardings=tuple(
            None if isinstance(sharding, sharding_impls.UnspecifiedValue) else sharding
            for sharding in in_shardings
        ),
        donated=tuple(donated_invars),
        gpu=gpu_for(platforms, backend, devices),
    )


def _describe_call(ctx: Any) -> Lowering:
    module, axes = ctx.module_context, ctx.module_context.axis_context
    if isinstance(axes, sharding_impls.SPMDAxisContext):
        mesh = axes.mesh
        partitioned = any(
            size > 1 and name not in axes.manual_axes for name, size in mesh.shape.items()
        )
    else:
        mesh, partitioned = axes.abstract_mesh, axes.num_devices > 1
    platforms = tuple(ctx.platforms or module.platforms)
    return Lowering(
        platforms=platforms,
        for_export=module.lowering_parameters.for_export,
        partitioned=partitioned,
        mesh=mesh,
        gpu=gpu_for(platforms, module.backend, getattr(axes, "device_assignment", None)),
    )
