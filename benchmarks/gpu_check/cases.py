"""The programs of each stage, at the device's sizes or a rehearsal's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import accelerator, bodies
from benchmarks.gpu_check import peers
from benchmarks.programs import PROGRAMS, general, selection
from cliffless.cli.showcase import indrnn_args

Functions = Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class Case:
    """A program to run beside stock.

    Attributes:
        make: Gives the function and its arguments.
        peers: The same computation as an expert would write it.
        floors: Work that nothing could beat by much.
        target: Its seconds on an H100.
        compared: The part of a result that rounding cannot change much.
    """

    make: Callable[[], bodies.Case]
    peers: Functions = field(default_factory=dict)
    floors: Functions = field(default_factory=dict)
    target: float | None = None
    compared: Callable[[Any], Any] = lambda result: result
    needs_x64: bool = False


def _first(count: int, *positions: int) -> Callable[..., bodies.Case]:
    """Cuts those arguments short."""
    return lambda fn, args: (
        fn,
        tuple(x[:count] if i in positions else x for i, x in enumerate(args)),
    )


# Each loop, and how a rehearsal makes it small.
_LOOPS: dict[str, Callable[..., bodies.Case]] = {
    "loop_indrnn": lambda fn, _: (fn, indrnn_args(24, 2, 32)),
    "loop_searchsorted": _first(200, 0, 1),
    "loop_table_history": lambda fn, args: (partial(fn, rows=20), args),
    "loop_row_shift_grad": _first(10, 0, 1, 2),
    "loop_kalman_solve": _first(20, 0),
    "loop_metropolis": lambda fn, args: (partial(fn, steps=20), args),
    "loop_hmm_forward": _first(20, 2),
    "loop_adaptive_ode": lambda fn, _: (fn, general.ode_args(0.05)),
}
# The sweep's loops that the emulator runs in seconds. One is declined, and two have a gradient.
_SMALL_SWEEP: dict[str, Callable[[], bodies.Case]] = {
    "gru[8,2,True]": partial(bodies.gru, 8, 2, True, steps=9),
    "equinox_step[8,2]": partial(bodies.equinox_step, 8, 2, steps=9),
    **{name: bodies.CASES[name] for name in ("viterbi[4]", "layers[4,16]", "advection[10]")},
    "diffrax_solve[0.5]": partial(bodies.diffrax_solve, 0.5),
    "gru[512]": partial(bodies.gru, 512, steps=9),
}


def of_stage(stage: str, small: bool) -> Mapping[str, Case | None]:
    """Every process starts with the self-check, so that case has nothing else."""
    if stage == "sweep":
        return {
            name: Case(make) for name, make in (_SMALL_SWEEP if small else bodies.CASES).items()
        }
    loops = {name: _loop(name, small) for name in _LOOPS}
    selections = {
        f"select_{fn.__name__}": Case(lambda fn=fn, make=make: (fn, make()))
        for fn, make in accelerator.programs(10**6 if small else 10**9).items()
    }
    indrnn = loops.pop("loop_indrnn")
    top = selections.pop(f"select_{selection.smallest_by_top_k.__name__}")
    if stage == "speed":
        return loops | selections
    written_by_hand = {"Pallas": peers.pallas_indrnn, "unroll=True": peers.unrolled_indrnn}
    return {
        "self_check": None,
        "loop_indrnn": replace(indrnn, peers=written_by_hand, target=0.15e-3),
        "select_top_100": replace(top, floors={"one read": jnp.max}, target=1.6e-3),
    }


def _loop(name: str, small: bool) -> Case:
    program = PROGRAMS[name]

    def make() -> bodies.Case:
        whole = program.fn, program.make_args()
        return _LOOPS[name](*whole) if small else whole

    def compared(result: Any) -> Any:
        return program.like_peer(jax.tree.map(np.asarray, result))

    return Case(make, compared=compared, needs_x64=program.needs_x64)
