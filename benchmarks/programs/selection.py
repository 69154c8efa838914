"""Programs that sort everything to use a few entries. The peers use NumPy's partition."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.program import Program
from cliffless.cli.showcase import smallest_by_argsort

SELECT = ("select",)
K, NEIGHBOURS, TOKENS, RANK = 100, 10, 40, 3000

AWKWARD: dict[str, Callable[[np.ndarray], tuple[np.ndarray]]] = {
    "sorted": lambda x: (np.sort(x),),
    "reversed": lambda x: (np.sort(x)[..., ::-1].copy(),),
    "all equal": lambda x: (np.ones_like(x),),
    "tied": lambda x: (np.round(2 * x),),
}


def normal(*shape: int) -> Callable[[], tuple[np.ndarray]]:
    return lambda: (np.random.default_rng(shape).standard_normal(shape, dtype=np.float32),)


def smallest_by_top_k(scores: jax.Array) -> jax.Array:
    return jax.lax.top_k(-scores, K)[1]


def smallest_numpy(x: np.ndarray) -> np.ndarray:
    places = np.argpartition(x, K - 1)[:K]
    return places[np.lexsort((places, x[places]))]


def smallest_numpy_in_chunks(x: np.ndarray) -> np.ndarray:
    """One `argpartition` would need three times the array's memory."""
    starts = range(0, len(x), 10**7)
    places = np.concatenate([start + smallest_numpy(x[start : start + 10**7]) for start in starts])
    return places[np.lexsort((places, x[places]))[:K]]


def nearest(queries: jax.Array, points: jax.Array) -> jax.Array:
    distance = (points**2).sum(1) - 2 * queries @ points.T
    return jnp.argsort(distance, axis=1)[:, :NEIGHBOURS]


def smallest_of_rows(x: np.ndarray, count: int) -> np.ndarray:
    places = np.argpartition(x, count - 1, axis=1)[:, :count]
    return np.take_along_axis(places, np.take_along_axis(x, places, 1).argsort(1), 1)


def nearest_numpy(queries: np.ndarray, points: np.ndarray) -> np.ndarray:
    return smallest_of_rows((points**2).sum(1) - 2 * queries @ points.T, NEIGHBOURS)


def likeliest(logits: jax.Array) -> Any:
    return jax.lax.top_k(logits, TOKENS)


def likeliest_numpy(logits: np.ndarray) -> Any:
    places = smallest_of_rows(-logits.astype(np.float32), TOKENS)
    return np.take_along_axis(logits, places, 1), places


def median_numpy(x: np.ndarray) -> np.ndarray:
    half = len(x) // 2
    parted = np.partition(x, half)
    return (parted[:half].max() + parted[half]) / 2


def partition_numpy(rows: np.ndarray) -> np.ndarray:
    return np.partition(rows, RANK)[:, RANK]


def stack_with_gaps() -> tuple[np.ndarray]:
    (images,) = normal(16, 500, 500)()
    images[images > 1.3] = np.nan
    return (images,)


def nanquantile_numpy(images: np.ndarray) -> np.ndarray:
    """A partition cannot take a rank per pixel, and `np.nanquantile` loops over them in Python."""
    ordered = np.sort(images, axis=0)
    rank = np.float32(0.3) * (np.count_nonzero(images == images, axis=0) - 1).astype(np.float32)
    low, high = (
        np.take_along_axis(ordered, f(rank).astype(int)[None], 0)[0] for f in (np.floor, np.ceil)
    )
    return low + (high - low) * (rank - np.floor(rank))


PROGRAMS = [
    Program(
        "select_smallest_indices",
        smallest_by_argsort,
        normal(10**7),
        SELECT,
        smallest_numpy,
        {"run": 300, "peer": 5},
        other_data=AWKWARD,
    ),
    Program(
        "select_top_k_long",
        smallest_by_top_k,
        normal(8 * 10**6),
        SELECT,
        smallest_numpy,
        {"run": 5, "peer": 5},
        other_data=AWKWARD,
    ),
    Program(
        "select_knn_argsort",
        nearest,
        lambda: (*normal(128, 16)(), *normal(20_000, 16)()),
        SELECT,
        nearest_numpy,
        {"peer": 2},
    ),
    Program(
        "select_top_k_bfloat16",
        likeliest,
        lambda: (normal(64, 32_000)()[0].astype(jnp.bfloat16),),
        SELECT,
        likeliest_numpy,
        {"peer": 2},
        like_peer=lambda result: result[0],
    ),
    Program(
        "select_median",
        jnp.median,
        normal(4 * 10**6),
        SELECT,
        median_numpy,
        {"peer": 1},
        other_data=AWKWARD,
    ),
    Program(
        "select_partition",
        lambda rows: jnp.partition(rows, RANK)[:, RANK],
        normal(256, 10_000),
        SELECT,
        partition_numpy,
        {"peer": 1},
        other_data=AWKWARD,
    ),
    Program(
        "select_nanquantile",
        lambda images: jnp.nanquantile(images, 0.3, axis=0),
        stack_with_gaps,
        (*SELECT, "array_ops"),
        nanquantile_numpy,
        {"peer": 1},
    ),
    Program(
        "select_smallest_1e8",
        smallest_by_top_k,
        normal(10**8),
        SELECT,
        smallest_numpy,
        {"floor": 1 / 1.5},
        floor=np.max,
        is_large=True,
    ),
    Program(
        "select_smallest_1e9",
        smallest_by_argsort,
        normal(10**9),
        SELECT,
        smallest_numpy_in_chunks,
        {"floor": 1 / 1.5},
        with_stock=False,
        floor=np.max,
        is_large=True,
    ),
]
