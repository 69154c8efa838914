"""Two small loops with known answers, whose kernels use everything that a GPU kernel can."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cliffless.codegen.call import Plan
from cliffless.codegen.gpu import launching, toolkit
from cliffless.codegen.gpu.layouts import MOST_SHARED_BYTES, layouts
from cliffless.codegen.lower.lanes import Lanes
from cliffless.codegen.lower.opening import opened
from cliffless.codegen.lower.tidying import tidied
from cliffless.codegen.lower.translator import translate
from cliffless.codegen.region import Region
from cliffless.compat import jaxprs
from cliffless.compat.gpus import Gpu
from cliffless.jaxpr.context import Context

# XLA launches the kernels of one round by themselves, and those of three from a CUDA graph.
ROUNDS = 1, 3

_STEPS, _BLOCKS, _THREADS = 9, 3, 40
_NARROW, _WIDE = 300, MOST_SHARED_BYTES // 4 + 1

Arrays = Sequence[Any]


class Inputs(NamedTuple):
    """Of one scan."""

    state: Arrays
    rows: Any


def _mirror(_: Any, state: Arrays, row: Any) -> Arrays:
    """For a block. Each thread needs what one in another warp has just written.

    Both arrays are updated in place, one through shared memory and one through the workspace.
    """
    narrow, wide = state
    return [narrow[:, ::-1] * 3 + row, wide[:, ::-1] * 3 + narrow[:, :1]]


def _damp(xp: Any, state: Arrays, row: Any) -> Arrays:
    """For a thread. Without libdevice, no other kernel will call it either."""
    (level,) = state
    drive = row if toolkit.libdevice() is None else xp.sin(row)
    return [xp.tanh(drive + level / xp.sqrt(level * level + 4))]


_PROBES = (_mirror, max), (_damp, min)  # with the size of team that each gets


def inputs(seed: int) -> list[Inputs]:
    rng = np.random.default_rng(seed)
    whole = functools.partial(rng.integers, -99, 99, dtype=np.int32)
    real = functools.partial(rng.standard_normal, dtype=np.float32)
    return [
        Inputs(
            [whole((_BLOCKS, _NARROW)), whole((_BLOCKS, _WIDE))], whole((_STEPS, _BLOCKS, _NARROW))
        ),
        Inputs([real(_THREADS)], real((_STEPS, _THREADS))),
    ]


def is_right(results: Sequence[Arrays], given: Sequence[Inputs], rounds: int) -> bool:
    expected = [
        functools.reduce(functools.partial(step, np), [*rows] * rounds, state)
        for (step, _), (state, rows) in zip(_PROBES, given, strict=True)
    ]
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True)
    return all(np.allclose(result, answer, rtol=0, atol=1e-4) for result, answer in pairs)


def programs(gpu: Gpu) -> dict[int, Any]:
    """For each of `ROUNDS`, a jitted function of `inputs` that launches both kernels so often."""
    kernels = [_kernel(*probe, given, gpu) for probe, given in zip(_PROBES, inputs(0), strict=True)]

    def program(rounds: int) -> Any:
        def cliffless_self_check(given: Sequence[Inputs]) -> list[Arrays]:
            return [
                functools.reduce(kernel, [rows] * rounds, state)
                for kernel, (state, rows) in zip(kernels, given, strict=True)
            ]

        return jax.jit(cliffless_self_check)

    return {rounds: program(rounds) for rounds in ROUNDS}


def _kernel(
    step: Callable[..., Arrays], pick: Callable[..., Any], given: Inputs, gpu: Gpu
) -> Callable[[Arrays, Any], Arrays]:
    def scan(state: Arrays, rows: Any) -> Arrays:
        return jax.lax.scan(lambda state, row: (step(jnp, state, row), None), state, rows)[0]

    traced = jax.make_jaxpr(scan)(*given).jaxpr
    (loop,) = traced.eqns
    region = replace(Region.of([loop]), reusable=frozenset(traced.invars[:-1]))
    body = tidied(opened(region, Context("gpu"))[0], "gpu")
    translation = translate(region, body, Lanes(body), strict=False)
    layout = pick(layouts(translation.kernel), key=lambda each: each.team)
    launch = functools.partial(launching.launch, layout, gpu)
    aliases, scratch = layout.kernel.aliases, layout.workspace_bytes
    plan = Plan(translation.operands, loop.outvars, aliases, launch, "", scratch)
    program = jaxprs.new_jaxpr(traced.invars, traced.outvars, [plan.call(like=loop)])
    return lambda state, rows: jaxprs.evaluate(program, [*state, rows])
