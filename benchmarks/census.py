"""Common calls beside NumPy and SciPy: python -m benchmarks.census [NAME ...]

It looks for cliffs that are left: the calls that are still over three times behind are listed last.
The exit status is 1 if a result differs from stock's.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.ndimage
import scipy.signal
import scipy.spatial
import scipy.special
import scipy.stats
import typer
from jax import lax, random

import cliffless
from cliffless.api.differences import largest_difference
from cliffless.api.measure import first_call, run_times, warm_up
from cliffless.counting.units import duration, ratio

BEHIND, TOLERANCE = 3, 1e-3  # of the largest result
MILLION = 10**6

_rng = np.random.default_rng(0)


def floats(*shape: int) -> Callable[[], np.ndarray]:
    return lambda: _rng.standard_normal(shape, dtype=np.float32)


def integers(limit: int, *shape: int) -> Callable[[], np.ndarray]:
    return lambda: _rng.integers(0, limit, shape, np.int32)


def positive(size: int) -> Callable[[], np.ndarray]:
    return lambda: _rng.uniform(0.5, 20, size).astype(np.float32)


def ascending(size: int) -> Callable[[], np.ndarray]:
    return lambda: np.sort(floats(size)())


def definite(count: int, side: int) -> Callable[[], np.ndarray]:
    def make() -> np.ndarray:
        a = floats(count, side, side)()
        return a @ a.mT + side * np.eye(side, dtype=np.float32)

    return make


class Call(NamedTuple):
    fn: Callable[..., Any]
    peer: Callable[..., Any]
    makers: tuple[Callable[[], np.ndarray], ...]


def alike(write: Callable[..., Any], *makers: Callable[[], np.ndarray]) -> Call:
    """`write(xp, *args)` is the call in either library."""
    return Call(partial(write, jnp), partial(write, np), makers)


def named(name: str, *makers: Callable[[], np.ndarray], **options: Any) -> Call:
    return alike(lambda xp, *args: getattr(xp, name)(*args, **options), *makers)


def beside(fn: Callable[..., Any], peer: Callable[..., Any], *makers: Any) -> Call:
    return Call(fn, peer, makers)


def sampled(draw: Callable[..., Any], peer: Callable[..., Any], *makers: Any) -> Call:
    return Call(lambda *args: draw(random.key(0), *args), peer, makers)


def pooled(x: jax.Array, size: int) -> jax.Array:
    return lax.reduce_window(x, -jnp.inf, lax.max, (size, size), (1, 1), "SAME")


VECTOR, MATRIX, POINTS = floats(2 * MILLION), floats(1500, 1500), floats(2000, 3)
CALLS = {
    "sum": named("sum", VECTOR),
    "max": named("max", VECTOR),
    "std": named("std", MATRIX, axis=0),
    "count_nonzero": alike(lambda xp, x: xp.count_nonzero(x > 1), VECTOR),
    "norm of rows of 3": alike(lambda xp, x: xp.linalg.norm(x, axis=1), floats(MILLION, 3)),
    "argmin of rows": named("argmin", MATRIX, axis=1),
    "argmax of columns": named("argmax", MATRIX, axis=0),
    "nanargmax": named("nanargmax", VECTOR),
    "cumsum of columns": named("cumsum", MATRIX, axis=0),
    "cumprod": alike(lambda xp, x: xp.cumprod(1 + x / 1e4), VECTOR),
    "cummax": beside(lax.cummax, np.maximum.accumulate, VECTOR),
    "cumlogsumexp": beside(lax.cumlogsumexp, np.logaddexp.accumulate, floats(MILLION)),
    "sort": named("sort", floats(MILLION)),
    "sort of integers": named("sort", integers(2**30, MILLION)),
    "sort of columns": named("sort", floats(1000, 1000), axis=0),
    "argsort of rows": named("argsort", floats(1000, 1000), stable=True),
    "lexsort": alike(lambda xp, *xs: xp.lexsort(xs), floats(300_000), integers(100, 300_000)),
    "median": named("median", VECTOR),
    "percentile": alike(lambda xp, x: xp.percentile(x, xp.arange(1, 100)), floats(MILLION)),
    "rankdata": beside(jax.scipy.stats.rankdata, scipy.stats.rankdata, floats(500_000)),
    "unique": beside(partial(jnp.unique, size=1000), np.unique, integers(1000, MILLION)),
    "isin": named("isin", integers(MILLION, 200_000), integers(MILLION, 1000)),
    "searchsorted": named("searchsorted", ascending(10_000), floats(MILLION)),
    "digitize": named("digitize", floats(MILLION), ascending(20)),
    "interp": named("interp", floats(MILLION), ascending(1000), floats(1000)),
    "nonzero": beside(
        lambda x: jnp.nonzero(x > 1, size=400_000), lambda x: np.nonzero(x > 1), MATRIX
    ),
    "bincount": beside(partial(jnp.bincount, length=256), np.bincount, integers(256, 2 * MILLION)),
    "histogram": named("histogram", VECTOR, bins=50),
    "histogram2d": named("histogram2d", floats(MILLION), floats(MILLION), bins=30),
    "repeat": beside(
        partial(jnp.repeat, total_repeat_length=MILLION),
        np.repeat,
        floats(500_000),
        integers(5, 500_000),
    ),
    "take": alike(lambda xp, x, i: x[i], floats(MILLION), integers(MILLION, MILLION)),
    "roll": named("roll", MATRIX, shift=7, axis=1),
    "tril": named("tril", MATRIX),
    "packbits": alike(lambda xp, x: xp.packbits(x > 0), VECTOR),
    "convolve": named("convolve", floats(MILLION), floats(64), mode="same"),
    "correlate": named("correlate", floats(5000), floats(5000), mode="full"),
    "correlate2d": beside(
        partial(jax.scipy.signal.correlate2d, mode="same"),
        scipy.ndimage.correlate,
        floats(1000, 1000),
        floats(3, 3),
    ),
    "maximum filter": beside(
        partial(pooled, size=7), partial(scipy.ndimage.maximum_filter, size=7), floats(1000, 1000)
    ),
    "distances": beside(
        lambda a, b: jnp.linalg.norm(a[:, None] - b, axis=-1),
        scipy.spatial.distance.cdist,
        POINTS,
        POINTS,
    ),
    "rfft": alike(lambda xp, x: xp.fft.rfft(x), floats(1000, 1024)),
    "polyval": named("polyval", floats(10), VECTOR),
    "arctan2": named("arctan2", floats(MILLION), floats(MILLION)),
    "power": alike(lambda xp, x: x**1.7, positive(MILLION)),
    "gammaln": beside(jax.scipy.special.gammaln, scipy.special.gammaln, positive(MILLION)),
    "logsumexp": beside(
        partial(jax.nn.logsumexp, axis=1), partial(scipy.special.logsumexp, axis=1), MATRIX
    ),
    "cross": named("cross", floats(500_000, 3), floats(500_000, 3)),
    "inv of 4×4": alike(lambda xp, a: xp.linalg.inv(a), definite(50_000, 4)),
    "cholesky of 6×6": alike(lambda xp, a: xp.linalg.cholesky(a), definite(20_000, 6)),
    "det of 5×5": alike(lambda xp, a: xp.linalg.det(a), definite(20_000, 5)),
    "eigvalsh of 3×3": alike(lambda xp, a: xp.linalg.eigvalsh(a), definite(20_000, 3)),
    "uniform": sampled(
        partial(random.uniform, shape=(MILLION,)), lambda: _rng.random(MILLION, np.float32)
    ),
    "normal": sampled(partial(random.normal, shape=(MILLION,)), floats(MILLION)),
    "randint": sampled(
        lambda key: random.randint(key, (MILLION,), 0, 1000), integers(1000, MILLION)
    ),
    "permutation": sampled(random.permutation, _rng.permutation, floats(500_000)),
    "choice": sampled(
        lambda key, p: random.choice(key, len(p), (200_000,), p=p / p.sum()),
        lambda p: _rng.choice(len(p), 200_000, p=p / p.sum()),
        positive(1000),
    ),
    "beta": sampled(random.beta, _rng.beta, positive(100_000), positive(100_000)),
    "poisson": sampled(random.poisson, _rng.poisson, positive(200_000)),
    "binomial": sampled(
        lambda key, n: random.binomial(key, n, 0.3),
        lambda n: _rng.binomial(n, 0.3),
        integers(100, 100_000),
    ),
}


def side_by_side(name: str, call: Call, seconds: float) -> tuple[float, bool]:
    """Prints the figures. Returns our time over the peer's, and whether we differ from stock."""
    on_host = [make() for make in call.makers]
    args = jax.device_put(on_host)
    jitted = cliffless.jit(lambda *xs: call.fn(*xs), strict=True), jax.jit(lambda *xs: call.fn(*xs))
    ours, stock = firsts = [first_call(each, args) for each in jitted]
    after, before = run_times([partial(each.compiled, *args) for each in firsts], seconds)
    (peer,) = run_times([partial(call.peer, *on_host)], seconds / 2)
    scale = max(np.abs(leaf).max() for leaf in jax.tree.leaves(stock.result))
    differs = bool(largest_difference(ours.result, stock.result) > TOLERANCE * scale)
    print(
        f"{name:20}{duration(after):>9}{ratio(before, after):>8}{ratio(peer, after):>8}"
        f"{ours.total - stock.total:+11.2f} s" + "  DIFFERS" * differs,
        flush=True,
    )
    return after / peer, differs


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Default: every call.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Time spent on each timing.")] = 0.5,
) -> None:
    if unknown := [name for name in names or () if name not in CALLS]:
        raise typer.BadParameter(f"no call {unknown[0]!r}. They are: {', '.join(CALLS)}.")
    warm_up()
    print(f"JAX {jax.__version__}; our speed against stock's and the peer's")
    print(f"{'':20}{'run':>9}{'stock':>8}{'peer':>8}{'first call':>13}")
    results = {name: side_by_side(name, CALLS[name], seconds) for name in names or CALLS}
    mean = math.exp(-np.mean([math.log(lag) for lag, _ in results.values()]))
    behind = [f"{name} ({lag:.1f}×)" for name, (lag, _) in results.items() if lag > BEHIND]
    print(f"geometric mean {mean:.2f}× the peers' speed")
    print(f"over {BEHIND}× behind: {', '.join(behind) or 'none'}")
    raise typer.Exit(int(any(differs for _, differs in results.values())))


if __name__ == "__main__":
    typer.run(main)
