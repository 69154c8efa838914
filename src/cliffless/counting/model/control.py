"""Which jaxprs an equation runs, and how often."""

import math
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cliffless.compat.jaxprs import Eqn, Jaxpr, is_jaxpr
from cliffless.jaxpr.ops import PALLAS_KERNELS
from cliffless.jaxpr.primitives import bodies_of

# These hold a jaxpr that combines two scalars.
_REDUCTIONS = {"reduce", "reduce_window"}
_CALL_PARAMETERS = ("jaxpr", "call_jaxpr", "call", "callee", "fwd_jaxpr")


class Runs(NamedTuple):
    """`jaxprs` run one after another `trips` times, or one of them does if `is_choice`.

    For a while loop, `trips` is None: `trips.Loop` may find it.
    """

    jaxprs: tuple[Jaxpr, ...]
    trips: int | None = 1
    is_loop: bool = False
    is_choice: bool = False


def runs_of(eqn: Eqn, platform: str | None = None) -> Runs | None:
    name, params = eqn.primitive.name, eqn.params
    if name == "scan":
        return Runs((params["jaxpr"],), _static(params["length"]), is_loop=True)
    if name == "while":
        return Runs((params["body_jaxpr"], params["cond_jaxpr"]), None, is_loop=True)
    if name == "cond":
        branches = _branches_for(platform, params["branches"], params.get("branches_platforms"))
        return Runs(branches, is_choice=len(branches) > 1)
    if name in PALLAS_KERNELS:
        return Runs(bodies_of(eqn), _static(*_grid(eqn)), is_loop=True)
    if name == "shard_map":
        shards = math.prod(params["mesh"].shape[axis] for axis in params["newly_manual_axes"])
        return Runs((params["jaxpr"],), shards)
    if name == "custom_linear_solve":
        return Runs((params["jaxprs"].solve,))
    if name not in _REDUCTIONS:
        for key in _CALL_PARAMETERS:
            if is_jaxpr(params.get(key)):
                return Runs((params[key],))
    return None


def holds(jaxpr: Jaxpr, primitives: Container[str]) -> bool:
    return any(eqn.primitive.name in primitives for eqn in distinct_at_any_depth(jaxpr))


def distinct_at_any_depth(jaxpr: Jaxpr) -> Iterator[Eqn]:
    pending, seen = [jaxpr], {jaxpr}
    while pending:
        for eqn in pending.pop().eqns:
            yield eqn
            if eqn.params and (runs := runs_of(eqn)):
                pending += [inner for inner in runs.jaxprs if inner not in seen]
                seen.update(runs.jaxprs)


def _grid(kernel: Eqn) -> Sequence[Any]:
    if "grid_mapping" in kernel.params:
        return kernel.params["grid_mapping"].grid
    meshes = kernel.params.get("meshes") or [kernel.params["mesh"]]
    return [*meshes[0].shape.values()] if len(meshes) == 1 else [None]


def _static(*sizes: Any) -> int | None:
    is_static = all(isinstance(size, int | np.integer) for size in sizes)
    return math.prod(map(int, sizes)) if is_static else None


def _branches_for(platform: str | None, branches: Any, platforms: Any) -> tuple[Jaxpr, ...]:
    """`lax.platform_dependent` lowers only one. Its default has no platforms."""
    if platforms is None or platform is None:
        return tuple(branches)
    pairs = zip(branches, platforms, strict=True)
    return tuple(branch for branch, names in pairs if names is None or platform in names)[:1]
