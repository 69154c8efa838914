"""Loops of many kinds and sizes, on both sides of the line where a kernel stops beating XLA."""

from collections.abc import Callable
from functools import partial
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.programs.rolling import draw

Case = tuple[Callable[..., Any], tuple[Any, ...]]


def gru_states(weights: Any, xs: jax.Array) -> jax.Array:
    def step(h: jax.Array, x: jax.Array) -> Any:
        given = jnp.split(weights["x"] @ x + weights["b"], 3)
        kept = jnp.split(weights["h"] @ h, 3)
        reset, update = (jax.nn.sigmoid(given[i] + kept[i]) for i in range(2))
        h = update * h + (1 - update) * jnp.tanh(given[2] + reset * kept[2])
        return h, h

    return lax.scan(step, jnp.zeros(weights["h"].shape[1]), xs)[1]


def gru(hidden: int, batch: int = 0, grad: bool = False, steps: int = 300) -> Case:
    weights = {"x": draw(3 * hidden, 8) / 3, "h": draw(3 * hidden, hidden) / hidden**0.5}
    states = jax.vmap(gru_states, (None, 0)) if batch else gru_states
    fn = jax.grad(lambda *args: (states(*args) ** 2).mean()) if grad else states
    return fn, (weights | {"b": draw(3 * hidden)}, draw(*[batch] * bool(batch), steps, 8))


def diffusion(*shape: int) -> Case:
    def step(_: Any, u: jax.Array) -> jax.Array:
        around = sum(jnp.roll(u, by, axis) for by in (-1, 1) for axis in range(u.ndim))
        return u + 0.1 * (around - 2 * u.ndim * u)

    return partial(lax.fori_loop, 0, 200, step), (draw(*shape),)


def normalising(*shape: int) -> Case:
    def step(h: jax.Array, x: jax.Array) -> Any:
        return jax.nn.softmax(h + x), None

    return lambda xs: lax.scan(step, xs[0], xs)[0], (draw(100, *shape),)


def viterbi(states: int) -> Case:
    def decode(moves: jax.Array, scores: jax.Array) -> Any:
        def step(best: jax.Array, score: jax.Array) -> Any:
            paths = best[:, None] + moves
            return paths.max(0) + score, paths.argmax(0)

        return lax.scan(step, scores[0], scores)

    return decode, (draw(states, states), draw(500, states))


def gravity(bodies: int) -> Case:
    def step(_: Any, state: Any) -> Any:
        gaps = state[0][None] - state[0][:, None]
        pull = (gaps * lax.rsqrt((gaps**2).sum(-1, keepdims=True) + 1) ** 3).sum(1)
        return state[0] + 0.01 * state[1], state[1] + 0.01 * pull

    return partial(lax.fori_loop, 0, 200, step), ((draw(bodies, 3), draw(bodies, 3) / 9),)


def lorenz(batch: int) -> Case:
    def slope(y: jax.Array) -> jax.Array:
        return jnp.array([10 * (y[1] - y[0]), y[0] * (28 - y[2]) - y[1], y[0] * y[1] - 2.6 * y[2]])

    def step(y: jax.Array, _: None) -> Any:
        return y + 1e-4 * slope(y + 5e-5 * slope(y)), y

    def solve(y: jax.Array) -> jax.Array:
        return lax.scan(step, y, length=1000 if batch else 20_000)[1]

    return (jax.vmap(solve), (draw(batch, 3),)) if batch else (solve, (draw(3),))


def random_walk(size: int) -> Case:
    def step(i: jax.Array, x: jax.Array) -> jax.Array:
        return 0.9 * x + jax.random.normal(jax.random.fold_in(jax.random.key(0), i), x.shape)

    return partial(lax.fori_loop, 0, 500, step), (draw(size),)


def newton(side: int, batch: int = 0) -> Case:
    def solve(a: jax.Array, b: jax.Array) -> jax.Array:
        def step(_: Any, x: jax.Array) -> jax.Array:
            return x - 0.1 * jnp.linalg.solve(a + jnp.diag(3 * x**2), a @ x + x**3 - b)

        return lax.fori_loop(0, 200, step, b)

    a = draw(side, side) / side + 2 * np.eye(side, dtype=np.float32)
    return (jax.vmap(solve, (None, 0)), (a, draw(batch, side))) if batch else (solve, (a, a[0]))


def escape_times(count: int) -> Case:
    def time(c: jax.Array) -> jax.Array:
        def goes_on(state: Any) -> jax.Array:
            return (state[1] < 200) & (state[0].real ** 2 + state[0].imag ** 2 < 4)

        return lax.while_loop(goes_on, lambda s: (s[0] * s[0] + c, s[1] + 1), (c, 0))[1] // 200

    return jax.vmap(time), (np.linspace(-0.7 + 0.1j, 0.2 + 0.3j, count, dtype=np.complex64),)


def search(table: int, queries: int) -> Case:
    return jnp.searchsorted, (np.sort(draw(table)), draw(queries) / 2)


def _dense_solve(solver: Callable[..., Any], side: int) -> Case:
    factor = draw(side, side)
    matrix = factor @ factor.T / side + np.eye(side, dtype=np.float32)
    return lambda a, b: solver(a, b, tol=1e-6)[0], (matrix, draw(side))


def conjugate_gradients(side: int) -> Case:
    return _dense_solve(jax.scipy.sparse.linalg.cg, side)


def gmres(side: int) -> Case:
    return _dense_solve(jax.scipy.sparse.linalg.gmres, side)


def power_iteration(side: int) -> Case:
    def iterate(a: jax.Array) -> jax.Array:
        return lax.fori_loop(0, 100, lambda _, v: (w := a @ v) / jnp.linalg.norm(w), a[0])

    return iterate, (abs(draw(side, side)),)


def layers(rows: int, width: int) -> Case:
    def apply(x: jax.Array, weights: jax.Array) -> jax.Array:
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0]

    return apply, (draw(rows, width), draw(24, width, width) / width**0.5)


def histogram(bins: int, chunk: int) -> Case:
    def count(samples: jax.Array) -> jax.Array:
        return lax.scan(lambda h, i: (h.at[i].add(1), None), jnp.zeros(bins, int), samples)[0]

    return count, (np.random.default_rng(0).integers(0, bins, (2000, chunk), np.int32),)


def advection(points: int) -> Case:
    def advect(image: jax.Array, start: jax.Array) -> Any:
        def step(places: jax.Array, _: None) -> Any:
            speed = jax.scipy.ndimage.map_coordinates(image, list(places), order=1, mode="nearest")
            return places + 0.01 * speed, None

        return lax.scan(step, start, length=100)[0]

    return advect, (abs(draw(64, 64)), 32 + 9 * draw(2, points))


def diffrax_solve(end: float, batch: int = 0) -> Case:
    """Lotka and Volterra's equations, with adaptive steps and 50 saved points."""

    def slope(_: Any, y: jax.Array, rates: jax.Array) -> jax.Array:
        return jnp.stack([y[0] * (rates[0] - y[1]), y[1] * (y[0] - rates[1])])

    def solve(start: jax.Array, rates: jax.Array) -> jax.Array:
        return diffrax.diffeqsolve(
            *(diffrax.ODETerm(slope), diffrax.Tsit5(), 0.0, end, 0.1, start, rates),
            saveat=diffrax.SaveAt(ts=np.linspace(0, end, 50)),
            stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-6),
        ).ys

    start, rates = np.array([1.0, 0.5]), np.array([1.1, 0.9])
    if batch:
        return jax.vmap(solve, (0, None)), (start + np.linspace(0, 1, batch)[:, None], rates)
    return solve, (start, rates)


def equinox_step(hidden: int, batch: int, steps: int = 100) -> Case:
    """One step of gradient descent on a GRU."""

    def loss(cell: Any, xs: jax.Array) -> jax.Array:
        def run(x: jax.Array) -> jax.Array:
            return lax.scan(lambda h, row: (cell(row, h), None), jnp.zeros(hidden), x)[0]

        return ((jax.vmap(run)(xs) - 0.5) ** 2).mean()

    def train(cell: Any, xs: jax.Array) -> Any:
        return jax.tree.map(lambda w, slope: w - 0.1 * slope, cell, jax.grad(loss)(cell, xs))

    return train, (eqx.nn.GRUCell(8, hidden, key=jax.random.key(0)), draw(batch, steps, 8))


def named(families: dict[Callable[..., Case], list[Any]]) -> dict[str, Callable[[], Case]]:
    """Each family's loop for each of its sizes."""
    return {
        f"{family.__name__}[{','.join(map(str, sizes))}]": partial(family, *sizes)
        for family, all_sizes in families.items()
        for sizes in all_sizes
    }


CASES = named(
    {
        gru: [
            *[(hidden, batch) for hidden in (8, 32, 128) for batch in (0, 4, 64)],
            *[(hidden, batch, True) for hidden in (8, 32, 128) for batch in (0, 32)],
            (512,),
        ],
        diffusion: [(100,), (10_000,), (32, 32), (256, 256)],
        normalising: [(10,), (1000,), (64, 10), (64, 1000)],
        viterbi: [(4,), (32,), (200,)],
        gravity: [(3,), (32,), (200,)],
        lorenz: [(0,), (5,), (500,)],
        random_walk: [(3,), (100,), (10_000,)],
        newton: [(2,), (4,), (10,), (3, 100)],
        escape_times: [(10_000,)],
        search: [(1000, 100), (100_000, 20_000)],
        power_iteration: [(6,), (64,), (500,)],
        conjugate_gradients: [(64,), (250,)],
        gmres: [(64,), (250,), (500,)],
        layers: [(4, 16), (32, 64), (128, 256)],
        histogram: [(1000, 1), (100_000, 50)],
        advection: [(10,), (5000,)],
        diffrax_solve: [(100,), (20, 200)],
        equinox_step: [(16, 8), (32, 32), (64, 16), (128, 32)],
    }
)
