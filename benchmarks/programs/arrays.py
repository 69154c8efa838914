"""Whole-array operations with no loop in them. The peers are NumPy, SciPy and Numba."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.program import Program
from benchmarks.programs import array_peers as peers
from benchmarks.programs.selection import AWKWARD

ARRAY_OPS = ("array_ops",)


def normal(*shapes: tuple[int, ...]) -> Callable[[], tuple[np.ndarray, ...]]:
    def make_args() -> tuple[np.ndarray, ...]:
        rng = np.random.default_rng(shapes[0])
        return tuple(rng.standard_normal(shape, dtype=np.float32) for shape in shapes)

    return make_args


def ids() -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(47)
    return tuple(rng.integers(0, 100_000, size, np.int32) for size in (100_000, 2000))


def gravity(position: jax.Array) -> jax.Array:
    offset = position[None] - position[:, None]
    squared = (offset * offset).sum(-1, keepdims=True) + 0.01
    return (offset / (squared * jnp.sqrt(squared))).sum(1)


def recurrence(decay: jax.Array, drive: jax.Array) -> jax.Array:
    def combine(early: Any, late: Any) -> Any:
        return early[0] * late[0], late[0] * early[1] + late[1]

    return jax.lax.associative_scan(combine, (decay, drive))[1]


def recurrence_args() -> tuple[np.ndarray, ...]:
    decay, drive = normal((16384, 128), (16384, 128))()
    return np.tanh(np.abs(decay)), drive


def allele_counts(calls: jax.Array) -> jax.Array:
    count = jax.vmap(jax.vmap(lambda call: jnp.bincount(call, length=peers.ALLELES)))
    return count(calls).astype(jnp.uint8)


def systems() -> tuple[np.ndarray, ...]:
    a, b = normal((100_000, 3, 3), (100_000, 3, 1))()
    return a + 9 * np.eye(3, dtype=np.float32), b


def nucleus(logits: jax.Array) -> jax.Array:
    ordered = jnp.sort(logits, axis=-1)[:, ::-1]
    mass = jnp.cumsum(jax.nn.softmax(ordered), axis=-1)
    floor = jnp.take_along_axis(ordered, jnp.sum(mass < 0.9, axis=-1, keepdims=True), axis=-1)
    return jax.random.categorical(jax.random.key(5), jnp.where(logits >= floor, logits, -jnp.inf))


def frame_energies(signal: jax.Array, window: jax.Array) -> jax.Array:
    starts = peers.HOP * jnp.arange((len(signal) - len(window)) // peers.HOP + 1)
    frames = jax.vmap(lambda at: jax.lax.dynamic_slice(signal, (at,), window.shape))(starts)
    return jnp.log(((frames * window) ** 2).sum(1)).sum()


def _program(name: str, fn: Any, args: Any, peer: Any, least: float, **options: Any) -> Program:
    usual = {"passes": ARRAY_OPS, "targets": {"peer": least}}
    return Program(name, fn, args, peer=peer, **(usual | options))


PROGRAMS = [
    _program("op_isin", jnp.isin, ids, np.isin, 0.8),
    _program("op_pairwise_forces", gravity, normal((3000, 3)), peers.gravity, 1, tolerance=0.02),
    _program("op_sort_rows", jnp.sort, normal((4000, 256)), np.sort, 0.8, other_data=AWKWARD),
    _program(
        "op_argsort", jnp.argsort, normal((10**6,)), peers.stable_order, 4, other_data=AWKWARD
    ),
    _program("op_argmax", jnp.argmax, normal((8_000_000,)), np.argmax, 0.9),
    _program(
        "op_nonzero",
        lambda x: jnp.nonzero(x > 2, size=100_000)[0],
        normal((4_000_000,)),
        peers.large_values,
        1,
        like_peer=lambda positions: positions[:80_000],
    ),
    _program(
        "op_associative_scan",
        recurrence,
        recurrence_args,
        peers.recurrence,
        0.8,
        passes=("reroll", "kernel"),
    ),
    _program(
        "slice_vmap_bincount",
        allele_counts,
        lambda: (np.random.default_rng(117).integers(0, peers.ALLELES, (1000, 1000, 2), np.int8),),
        peers.allele_counts,
        1,
    ),
    _program("op_cumsum", jnp.cumsum, normal((4_000_000,)), peers.running_sum, 1, tolerance=0.01),
    _program(
        "op_histogram",
        lambda x: jnp.histogram(x, 100, (-4, 4))[0],
        normal((2_000_000,)),
        peers.histogram,
        2,
        passes=("kernel", "array_ops"),
        tolerance=3,  # NumPy's edges round otherwise
    ),
    _program(
        "op_convolve2d",
        lambda image, window: jax.scipy.signal.convolve2d(image, window, "same"),
        normal((1024, 1024), (5, 5)),
        peers.filtered,
        5,
    ),
    _program("op_solve_batch", jnp.linalg.solve, systems, np.linalg.solve, 3),
    _program(
        "op_frames_grad",
        jax.grad(frame_energies),
        normal((2_000_000,), (400,)),
        peers.frame_gradient,
        1,
    ),
    # These peers use another generator, so only stock's values are compared.
    Program(
        "select_top_p",
        nucleus,
        lambda: (4 * normal((8, 50_000))()[0],),
        ARRAY_OPS,
        peers.nucleus,
        {"run": 5},
        like_peer=lambda tokens: np.int32(len(tokens)),
    ),
    Program(
        "op_gamma_samples",
        lambda shape: jax.random.gamma(jax.random.key(0), shape),
        lambda: (np.random.default_rng(9).uniform(0.5, 4, 200_000).astype(np.float32),),
        ARRAY_OPS,
        peers.gamma,
        {"run": 4},
        tolerance=0.02,
        like_peer=np.mean,
    ),
]
