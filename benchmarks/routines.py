"""More loops for the sweep: other types, long vectors, single entries, and calls of routines."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.bodies import Case, named
from benchmarks.programs.rolling import draw


def rnn(hidden: int, batch: int, dtype: str = "float32") -> Case:
    def run(weights: jax.Array, xs: jax.Array) -> jax.Array:
        return lax.scan(lambda h, x: (jnp.tanh(h @ weights + x),) * 2, xs[0], xs)[1]

    args = draw(hidden, hidden) / (2 * hidden**0.5), draw(200, batch, hidden)
    return run, tuple(jnp.asarray(x, dtype) for x in args)


def smoothing(lanes: int, dtype: str) -> Case:
    def run(xs: jax.Array) -> jax.Array:
        return lax.scan(lambda h, x: ((h * 3 + x) / 4,) * 2, xs[0], xs)[1]

    return run, (jnp.asarray(draw(min(50_000, 2**21 // lanes), lanes), dtype),)


def wrapping(lanes: int, dtype: str) -> Case:
    def run(xs: jax.Array) -> jax.Array:
        return lax.scan(lambda angle, x: ((angle + x) % 6.25,) * 2, xs[0], xs)[1]

    return run, (np.round(8 * draw(min(50_000, 2**20 // lanes), lanes)).astype(dtype) / 8,)


def dividing(lanes: int, dtype: str) -> Case:
    def run(xs: jax.Array) -> jax.Array:
        return lax.scan(lambda c, v: (c // (v | 1) + v,) * 2, xs[0], xs)[1]

    return run, ((100 * draw(min(200_000, 2**20 // lanes), lanes)).astype(dtype),)


def square_roots(count: int, tested: bool) -> Case:
    def run(x: jax.Array) -> jax.Array:
        def goes_on(state: Any) -> jax.Array:
            return (state[0] < 300) & (abs(state[1] ** 2 - x).max() > -1 if tested else True)

        return lax.while_loop(goes_on, lambda s: (s[0] + 1, (s[1] + x / s[1]) / 2), (0, x))[1]

    return run, (1 + abs(draw(count)),)


def delay_line(length: int) -> Case:
    def run(line: jax.Array, samples: jax.Array) -> Any:
        return lax.scan(lambda c, x: (jnp.roll(c, 1).at[0].set(x), c[-1]), line, samples)

    return run, (draw(length), draw(500))


def entry_by_entry(side: int) -> Case:
    def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
        def entry(i: jax.Array, j: jax.Array, c: jax.Array) -> jax.Array:
            return lax.fori_loop(0, side, lambda k, c: c.at[i, j].add(a[i, k] * b[k, j]), c)

        return lax.fori_loop(0, side, lambda i, c: lax.fori_loop(0, side, partial(entry, i), c), a)

    return multiply, (draw(side, side), draw(side, side).T.copy())


def edit_distance(length: int) -> Case:
    def distance(one: jax.Array, other: jax.Array) -> jax.Array:
        def fill_row(i: jax.Array, table: jax.Array) -> jax.Array:
            def fill(j: jax.Array, table: jax.Array) -> jax.Array:
                changed = table[i - 1, j - 1] + (one[i] != other[j])
                return table.at[i, j].set(
                    jnp.minimum(changed, jnp.minimum(table[i - 1, j], table[i, j - 1]) + 1)
                )

            return lax.fori_loop(1, length, fill, table)

        return lax.fori_loop(1, length, fill_row, jnp.indices((length, length)).sum(0))[-1, -1]

    return distance, tuple((2 * draw(2, length)).astype(np.int32))


def insertion(length: int) -> Case:
    """Running totals of every prefix, by an inner loop whose length is data."""

    def run(x: jax.Array) -> jax.Array:
        def row(i: jax.Array, out: jax.Array) -> jax.Array:
            return lax.fori_loop(0, i, lambda j, out: out.at[i].add(x[j] * x[i - j]), out)

        return lax.fori_loop(0, length, row, x)

    return run, (draw(length),)


def particles(count: int, spectral: bool = False) -> Case:
    """A particle filter. With an FFT its outer loop stays with XLA, around an inner search."""

    def run(observations: jax.Array, noise: jax.Array) -> jax.Array:
        def step(x: jax.Array, y: jax.Array) -> Any:
            x = 0.9 * x + noise + (1e-6 * abs(jnp.fft.fft(x[:8])).sum() if spectral else 0)
            edges = jnp.cumsum(jax.nn.softmax(-((x - y) ** 2)))
            ancestors = jnp.searchsorted(edges, (jnp.arange(count) + 0.5) / count)
            return x[jnp.minimum(ancestors, count - 1)], y + 1e-4 * x.mean()

        return lax.scan(step, noise, observations)[1]

    return run, (draw(200), draw(count) / 3)


def factorising(routine: str, side: int, batch: int = 0) -> Case:
    functions: dict[str, Callable[[jax.Array], jax.Array]] = {
        "qr": lambda a: abs(jnp.linalg.qr(a)[1]).sum(0),
        "eigh": jnp.linalg.eigvalsh,
        "svd": jnp.linalg.svdvals,
        "solve": lambda a: jnp.linalg.solve(a, a[0]),
        "cholesky": lambda a: jnp.linalg.cholesky(a).sum(0),
    }

    def run(a: jax.Array) -> jax.Array:
        def step(_: Any, x: jax.Array) -> jax.Array:
            return jnp.tanh(functions[routine](a + jnp.diag(x**2)))

        return lax.fori_loop(0, 100, step, a[0])

    a = draw(batch or 1, side, side) / side
    a = a @ a.mT + np.eye(side, dtype=np.float32)
    return (jax.vmap(run), (a,)) if batch else (run, (a[0],))


def ranking(length: int, dtype: str = "float32") -> Case:
    def run(xs: jax.Array) -> jax.Array:
        return lax.scan(lambda h, x: (jnp.sort(h - x) // 2, None), xs[0], xs)[0]

    return run, ((99 * draw(100, length)).astype(dtype),)


def beam(width: int, words: int) -> Case:
    def run(scores: jax.Array) -> Any:
        def step(best: jax.Array, row: jax.Array) -> Any:
            return lax.top_k((best[:, None] + row).ravel(), width)

        return lax.scan(step, jnp.zeros(width), scores)

    return run, (draw(100, width, words),)


def integrating(length: int) -> Case:
    def run(xs: jax.Array) -> jax.Array:
        return lax.scan(lambda h, x: (jnp.cumsum(h + x) / length, None), xs[0], xs)[0]

    return run, (draw(100, length),)


def guarded(size: int) -> Case:
    def step(_: Any, h: jax.Array) -> jax.Array:
        return eqx.error_if(jnp.tanh(jnp.roll(h, 1)) + h / 2, h > 9, "it grew")

    return partial(lax.fori_loop, 0, 500, step), (draw(size),)


def clustering(points: int, centres: int, dimensions: int) -> Case:
    def run(x: jax.Array) -> jax.Array:
        def step(_: Any, means: jax.Array) -> jax.Array:
            shares = jax.nn.softmax(-((x[:, None] - means) ** 2).sum(-1))
            return shares.T @ x / shares.sum(0)[:, None]

        return lax.fori_loop(0, 20, step, x[:centres])

    return run, (draw(points, dimensions),)


def flocking(count: int, dimensions: int, dtype: str = "float32") -> Case:
    def step(_: Any, x: jax.Array) -> jax.Array:
        gaps = x - x.mean(0)
        return x - 0.01 * gaps / (1 + jnp.linalg.norm(gaps, axis=-1, keepdims=True))

    return partial(lax.fori_loop, 0, 200, step), (draw(count, dimensions).astype(dtype),)


def sinkhorn(side: int, dtype: str = "float32") -> Case:
    def run(cost: jax.Array) -> jax.Array:
        def step(_: Any, f: jax.Array) -> jax.Array:
            g = -jax.nn.logsumexp(f[:, None] - cost, 0)
            return -jax.nn.logsumexp(g - cost, 1)

        return lax.fori_loop(0, 50, step, cost[0])

    return run, (abs(draw(side, side)).astype(dtype),)


def descent(rows: int, weights: int) -> Case:
    def run(x: jax.Array, y: jax.Array) -> jax.Array:
        slope = jax.grad(lambda w: jax.nn.softplus(y * (x @ w)).mean())
        return lax.fori_loop(0, 100, lambda _, w: w - 0.1 * slope(w), x[0])

    return run, (draw(rows, weights), np.sign(draw(rows)))


CASES = named(
    {
        rnn: [
            *[(hidden, batch) for hidden in (200, 300, 350) for batch in (1, 2, 4, 8)],
            *[
                (side, batch, dtype)
                for side, batch in ((24, 3), (200, 2))
                for dtype in ("float64", "bfloat16")
            ],
        ],
        smoothing: [
            (1, "float64"),
            (1, "bfloat16"),
            (500, "bfloat16"),
            (1, "complex64"),
            (500, "complex64"),
        ],
        wrapping: [(1, "float32"), (1, "float64"), (300, "float64")],
        dividing: [(1, "int32"), (1, "int64"), (64, "int32"), (64, "int8")],
        square_roots: [(60_000, False), (100, True), (60_000, True), (500_000, True)],
        delay_line: [(100,), (5000,), (60_000,), (400_000,)],
        entry_by_entry: [(10,), (100,)],
        edit_distance: [(300,)],
        insertion: [(600,)],
        particles: [(100,), (1000,), (30_000,), (100, True), (1000, True), (10_000, True)],
        factorising: [
            *[(routine, side) for routine in ("qr", "eigh", "svd") for side in (4, 24)],
            *[("qr", 12), ("solve", 16), ("solve", 100), ("cholesky", 30)],
            *[("qr", 6, 50), ("eigh", 3, 50), ("solve", 20, 16)],
        ],
        ranking: [(12,), (50,), (5000,), (500, "int32"), (500, "float64")],
        beam: [(4, 30), (8, 2000)],
        integrating: [(200,), (3000,), (100_000,)],
        guarded: [(8,), (5000,), (200_000,)],
        clustering: [(200, 3, 2), (5000, 8, 3), (2000, 20, 16)],
        flocking: [(40, 2), (5000, 3), (100_000, 3), (1000, 4, "float64")],
        sinkhorn: [(20,), (150,), (700,), (100, "float64")],
        descent: [(100, 3), (2000, 10), (20_000, 4), (500, 200)],
    }
)
