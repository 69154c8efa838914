"""Ordinary jobs whose hot loop a library writes: python -m benchmarks.jobs [NAME ...]

Each takes a size, and imports its own library. They need the `libraries` extra.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import typer
from jax import lax

from benchmarks.bodies import Case
from benchmarks.sweep import side_by_side
from cliffless.api.measure import warm_up


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape)


def _adaptive(field: Any, solver: Any, start: Any, args: Any, times: Any, **limits: Any) -> Any:
    return diffrax.diffeqsolve(
        *(diffrax.ODETerm(field), solver, 0.0, times[-1], 1e-4, start, args),
        saveat=diffrax.SaveAt(ts=times),
        max_steps=limits.pop("max_steps", 4096),
        stepsize_controller=diffrax.PIDController(**limits),
    ).ys


def diffrax_explicit(end: int) -> Case:
    def field(_: Any, y: Any, rates: Any) -> jax.Array:
        met = y[0] * y[1]
        return jnp.stack([rates[0] * y[0] - rates[1] * met, rates[3] * met - rates[2] * y[1]])

    def solve(*args: Any) -> jax.Array:
        return _adaptive(field, diffrax.Tsit5(), *args, rtol=1e-8, atol=1e-8, max_steps=50_000)

    return solve, (np.ones(2), np.array([1.5, 1, 3, 1]), np.linspace(0, end, 500))


def diffrax_ensemble(members: int) -> Case:
    def field(_: Any, y: Any, damping: Any) -> jax.Array:
        return jnp.stack([y[1], damping * (1 - y[0] ** 2) * y[1] - y[0]])

    def solve(*args: Any) -> jax.Array:
        return _adaptive(field, diffrax.Tsit5(), *args, rtol=1e-6, atol=1e-8)

    dampings = np.random.default_rng(0).uniform(0.2, 4, members)
    return jax.vmap(solve, (0, 0, None)), (_normal(members, 2), dampings, np.linspace(0, 30, 100))


def diffrax_stiff(decades: int) -> Case:
    def field(_: Any, y: Any, k: Any) -> jax.Array:
        slow, fast, back = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
        return jnp.stack([back - slow, slow - fast - back, fast])

    def solve(*args: Any) -> jax.Array:
        return _adaptive(field, diffrax.Kvaerno5(), *args, rtol=1e-10, atol=1e-12)

    return solve, (np.eye(3)[0], np.array([0.04, 3e7, 1e4]), np.logspace(-4, decades - 4, 50))


def diffrax_sde(paths: int) -> Case:
    def solve(key: jax.Array, start: jax.Array) -> jax.Array:
        motion = diffrax.VirtualBrownianTree(0.0, 2.0, tol=1e-3, shape=(), key=key)
        terms = diffrax.MultiTerm(
            diffrax.ODETerm(lambda t, y, _: y - y**3), diffrax.ControlTerm(lambda *_: 0.5, motion)
        )
        saved = diffrax.SaveAt(ts=jnp.linspace(0, 2, 21))
        return diffrax.diffeqsolve(terms, diffrax.Euler(), 0.0, 2.0, 0.01, start, saveat=saved).ys

    return jax.vmap(solve, (0, None)), (jax.random.split(jax.random.key(0), paths), np.float32(0.1))


def optimistix_fit(spectra: int) -> Case:
    import optimistix

    def peak(p: Any, x: Any) -> jax.Array:
        return p[0] * jnp.exp(-0.5 * ((x - p[1]) / p[2]) ** 2) + p[3]

    def fit(x: jax.Array, y: jax.Array) -> jax.Array:
        solver, start = optimistix.LevenbergMarquardt(1e-6, 1e-6), jnp.array([1.0, 0, 1, 0])
        return optimistix.least_squares(lambda p, y: peak(p, x) - y, solver, start, y).value

    x = np.linspace(-5, 5, 64)
    truths = np.random.default_rng(0).uniform([1, -1, 0.7, 0], [3, 1, 1.5, 0.4], (spectra, 4))
    return jax.vmap(fit, (None, 0)), (x, peak(truths.T[..., None], x) + _normal(spectra, 64) / 20)


def lineax_cg(points: int) -> Case:
    import lineax

    def solve(source: jax.Array) -> jax.Array:
        operator = lineax.FunctionLinearOperator(
            lambda u: 2.01 * u - jnp.roll(u, 1) - jnp.roll(u, -1),
            jax.ShapeDtypeStruct(source.shape, source.dtype),
            lineax.positive_semidefinite_tag,
        )
        return lineax.linear_solve(operator, source, lineax.CG(1e-10, 1e-10)).value

    return solve, (_normal(points),)


def scipy_cg(side: int) -> Case:
    def laplacian(u: jax.Array) -> jax.Array:
        p = jnp.pad(u, 1)
        return 4 * u - p[:-2, 1:-1] - p[2:, 1:-1] - p[1:-1, :-2] - p[1:-1, 2:]

    return lambda b: jax.scipy.sparse.linalg.cg(laplacian, b, tol=1e-10)[0], (_normal(side, side),)


def dynamax_smoother(steps: int) -> Case:
    from dynamax.linear_gaussian_ssm import LinearGaussianSSM

    def smooth(move: jax.Array, observations: jax.Array) -> Any:
        model = LinearGaussianSSM(4, 2)
        parameters, _ = model.initialize(
            jax.random.key(0),
            dynamics_weights=move,
            dynamics_covariance=0.01 * jnp.eye(4),
            emission_weights=jnp.eye(2, 4),
            emission_covariance=jnp.eye(2),
        )
        found = model.smoother(parameters, observations)
        return found.smoothed_means, found.smoothed_covariances

    return smooth, (np.eye(4) + np.eye(4, k=2) / 10, _normal(steps, 2).cumsum(0) / 10)


def jaxmd_fluid(steps: int) -> Case:
    from jax_md import energy, simulate, space

    def run(positions: jax.Array) -> jax.Array:
        displacement, shift = space.periodic(4.6)
        potential = energy.lennard_jones_pair(displacement, r_onset=1.8, r_cutoff=2.2)
        start, step = simulate.nve(potential, shift, dt=1e-3)
        state = start(jax.random.key(0), positions, kT=0.5)
        return lax.fori_loop(0, steps, lambda _, state: step(state), state).momentum

    return run, (1.15 * (np.indices((4, 4, 4)).reshape(3, -1).T + 0.5) + _normal(64, 3) / 50,)


def blackjax_hmc(draws: int) -> Case:
    import blackjax

    def sample(x: jax.Array, y: jax.Array) -> jax.Array:
        def log_density(w: jax.Array) -> jax.Array:
            logits = x @ w
            return jnp.sum(y * logits - jax.nn.softplus(logits)) - 0.5 * w @ w

        def draw(state: Any, key: jax.Array) -> Any:
            state, _ = sampler.step(key, state)
            return state, state.position

        sampler = blackjax.hmc(log_density, 0.05, jnp.ones(8), num_integration_steps=16)
        keys = jax.random.split(jax.random.key(0), draws)
        return lax.scan(draw, sampler.init(jnp.zeros(8)), keys)[1].mean(0)

    x = _normal(200, 8)
    return sample, (x, (x @ _normal(8) + _normal(200) > 0).astype(float))


def numpyro_nuts(draws: int) -> Case:
    import numpyro
    from numpyro import distributions
    from numpyro.infer import MCMC, NUTS

    def model(group: jax.Array, x: jax.Array, y: jax.Array) -> None:
        centre, slope = (numpyro.sample(name, distributions.Normal(0, 5)) for name in "cs")
        spread, noise = (numpyro.sample(name, distributions.HalfNormal(2)) for name in "dn")
        level = numpyro.sample("level", distributions.Normal(centre, spread).expand([12]))
        numpyro.sample("y", distributions.Normal(level[group] + slope * x, noise), obs=y)

    def sample(*data: jax.Array) -> Any:
        chain = MCMC(NUTS(model), num_warmup=draws, num_samples=draws, progress_bar=False)
        chain.run(jax.random.key(0), *data)
        return jax.tree.map(lambda values: values.mean(0), chain.get_samples())

    group, (x, noise) = np.arange(240, dtype=np.int32) % 12, _normal(2, 240)
    return sample, (group, x, _normal(12)[group] + 0.7 * x + noise / 2)


def optax_lbfgs(steps: int) -> Case:
    import optax

    def valley(y: jax.Array) -> jax.Array:
        return jnp.sum(10 * (y[1:] - y[:-1] ** 2) ** 2 + (1 - y[:-1]) ** 2)

    def step(_: Any, carry: Any) -> Any:
        y, state = carry
        value, slope = optax.value_and_grad_from_state(valley)(y, state=state)
        move, state = optax.lbfgs().update(
            slope, state, y, value=value, grad=slope, value_fn=valley
        )
        return y + move, state

    return lambda y: lax.fori_loop(0, steps, step, (y, optax.lbfgs().init(y)))[0], (np.zeros(30),)


def ott_sinkhorn(points: int) -> Case:
    from ott.geometry.pointcloud import PointCloud
    from ott.solvers.linear import solve

    clouds = tuple(_normal(2, points, 2))
    return lambda x, y: solve(PointCloud(x, y, epsilon=0.05)).reg_ot_cost, clouds


def tinygp_likelihood(points: int) -> Case:
    import tinygp

    def likelihood(times: jax.Array, y: jax.Array) -> jax.Array:
        kernel = tinygp.kernels.quasisep.Matern32(1.5)
        return tinygp.GaussianProcess(kernel, times, diag=0.1).log_probability(y)

    return likelihood, (np.linspace(0, 100, points), _normal(points))


def gymnax_rollouts(episodes: int) -> Case:
    import gymnax

    def episode(key: jax.Array) -> jax.Array:
        def step(carry: Any, key: jax.Array) -> Any:
            push = (carry[0][2] > 0).astype(int)
            seen, state, reward, *_ = world.step(key, carry[1], push, rules)
            return (seen, state), reward

        world, rules = gymnax.make("CartPole-v1")
        return lax.scan(step, world.reset(key, rules), jax.random.split(key, 200))[1].sum()

    return jax.vmap(episode), (jax.random.split(jax.random.key(0), episodes),)


class Job(NamedTuple):
    """`small` is the size for the tests, which run in float64."""

    build: Callable[[int], Case]
    full: int
    small: int
    needs_x64: bool = True


JOBS = {
    job.build.__name__: job
    for job in (
        Job(diffrax_explicit, 1500, 10),
        Job(diffrax_ensemble, 256, 19),
        Job(diffrax_stiff, 9, 4),
        Job(diffrax_sde, 64, 16, needs_x64=False),
        Job(optimistix_fit, 200, 9),
        Job(lineax_cg, 2000, 100),
        Job(scipy_cg, 96, 20),
        Job(dynamax_smoother, 5000, 30, needs_x64=False),
        Job(jaxmd_fluid, 500, 10),
        Job(blackjax_hmc, 1000, 10, needs_x64=False),
        Job(numpyro_nuts, 300, 5, needs_x64=False),
        Job(optax_lbfgs, 150, 8),
        Job(ott_sinkhorn, 60, 20),
        Job(tinygp_likelihood, 5000, 50),
        Job(gymnax_rollouts, 128, 128, needs_x64=False),
    )
}


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Of: {', '.join(JOBS)}.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Time spent on each timing.")] = 2,
) -> None:
    if unknown := set(names or ()) - JOBS.keys():
        raise typer.BadParameter(f"no job is called {min(unknown)!r}.")
    warm_up()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; cliffless / stock")
    for name in names or JOBS:
        with jax.enable_x64(JOBS[name].needs_x64):
            side_by_side(name, *JOBS[name].build(JOBS[name].full), seconds)


if __name__ == "__main__":
    typer.run(main)
