"""How true and how dear a profile is: `python -m benchmarks.profiling shares|overhead`.

`shares` profiles programs whose lines can each be timed alone. `overhead` runs training scripts
under `cliffless run`, with `--profile` and without.
"""

import argparse
import functools
import inspect
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import cliffless
from cliffless.api import measure
from cliffless.counting.units import aligned, duration

Part = Callable[[Array], Array]


def sort(x: Array) -> Array:
    return jnp.sort(x.ravel()).reshape(x.shape)


def product(x: Array) -> Array:
    return x @ x.T @ x


def sines(x: Array) -> Array:
    return jnp.sin(x)


def kernel_loop(x: Array) -> Array:
    return x + lax.scan(lambda h, v: (jnp.sin(h + v), None), 0.0, x.ravel())[0]


def _spectral(h: Array, row: Array) -> Array:
    return jnp.fft.fft(h).real / 8 + row


def launching_loop(x: Array) -> Array:
    return x + lax.scan(lambda h, r: (_spectral(h, r), None), x[0, :4], x.reshape(-1, 4))[0][0]


def short_loop(x: Array) -> Array:
    return x + lax.scan(lambda h, r: (_spectral(h, r), None), x[0, :4], x[:, :4])[0][0]


def open_loop(x: Array) -> Array:
    def step(h: Array) -> Array:
        return (h @ x / 1e9).at[0, 0].add(h[0, 0] + 1)

    return lax.while_loop(lambda h: h[0, 0] < 9, step, 0 * x)


def eigenvalues(x: Array) -> Array:
    return x + jnp.linalg.eigvalsh(x[:256].reshape(-1, 4, 4)).mean()


PROGRAMS = [
    (product, sines),
    (sines, sort, product),
    (sort, kernel_loop),
    (launching_loop, product),
    (product, launching_loop, sort),
    (short_loop, sort, sines),
    (open_loop, sort),
    (eigenvalues, sines, product),
]


def lines_of(part: Part) -> set[str]:
    text, first = inspect.getsourcelines(part)
    own = {f"{__file__}:{first + i}" for i in range(len(text))}
    return own | (lines_of(_spectral) if "_spectral" in "".join(text[1:]) else set())


def in_turn(parts: tuple[Part, ...], x: Array) -> Array:
    for part in parts:
        x = lax.optimization_barrier(part(x))
    return x


def side_by_side(parts: tuple[Part, ...], x: Array) -> list[Array]:
    return [part(x) for part in parts]


def shares() -> None:
    x = jnp.asarray(np.random.default_rng(0).normal(size=(1024, 1024)), jnp.float32)
    rows = [["Program", "Order", "A call", "Alone", "Profiled", "Worst", "After the first call"]]
    for order, parts in itertools.product((in_turn, side_by_side), PROGRAMS):
        started = time.perf_counter()
        profile = cliffless.profile(functools.partial(order, parts))(x)
        extra = time.perf_counter() - started - sum(profile.report.stages.values())
        inputs = [in_turn(parts[:i], x) if order is in_turn else x for i in range(len(parts))]
        calls = list(map(functools.partial, map(cliffless.jit, parts), inputs))
        jax.block_until_ready([call() for call in calls])
        alone = measure.run_times(calls, 0.5)
        truth = np.divide(alone, sum(alone))
        seen = [sum(x.share for x in profile.lines if x.source in lines_of(p)) for p in parts]
        names = ", ".join(part.__name__ for part in parts), order.__name__
        both = (" ".join(f"{share:.0%}" for share in each) for each in (truth, seen))
        worst = f"{100 * np.abs(truth - seen).max():.0f} points"
        rows.append([*names, duration(profile.seconds), *both, worst, duration(extra)])
    print("\n".join(aligned(rows)))
    square = jnp.ones((2048, 2048))
    print(f"Utilisation of a 2048³ product: {cliffless.profile(product)(square).utilisation:.2f}")


TRAINING = """
import resource, sys, time
import jax, jax.numpy as jnp, numpy as np, optax

width, layers, steps = map(int, sys.argv[1:])
params = [jnp.full((width, width), 0.01) for _ in range(layers)]
optimiser = optax.adam(1e-3)

def loss(params, x):
    for weight in params:
        x = jnp.tanh(x @ weight)
    return (x**2).mean()

@jax.jit
def step(params, state, x):
    updates, state = optimiser.update(jax.grad(loss)(params, x), state)
    return optax.apply_updates(params, updates), state

state, random = optimiser.init(params), np.random.default_rng(0)
for _ in range(steps):
    params, state = step(params, state, random.random((width, width), np.float32))
jax.block_until_ready(params)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""
SIZES = "512 4 200", "128 4 4000", "128 48 500", "16 4 20000", "16 4 100000"


def overhead() -> None:
    rows = [
        [
            "Width",
            "Layers",
            "Steps",
            "Without",
            "With",
            "Ratio",
            "Of it, running",
            "Peak MB without, with",
        ]
    ]
    with tempfile.TemporaryDirectory() as folder:
        script, report = Path(folder, "train.py"), os.path.join(folder, "report.json")
        script.write_text(TRAINING)

        def timed(*arguments: str) -> tuple[float, float]:
            started = time.perf_counter()
            printed = subprocess.check_output(
                [sys.executable, "-m", "cliffless", "run", *arguments]
            )
            return time.perf_counter() - started, float(printed)

        for sizes in map(str.split, SIZES):
            flags = ("--quiet",), ("--quiet", "--profile", "--report", report)
            runs = [[timed(*each, str(script), *sizes) for each in flags] for _ in range(3)]
            (plain, plain_mb), (ours, our_mb) = np.median(runs, axis=0)
            ratio = statistics.median(with_[0] / without[0] for without, with_ in runs)
            running = json.loads(Path(report).read_text())["programs"][0]["seconds"]["running"]
            figures = duration(plain), duration(ours), f"{ratio:.2f}", duration(running)
            rows.append([*sizes, *figures, f"{plain_mb:.0f}, {our_mb:.0f}"])
    print("\n".join(aligned(rows)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["shares", "overhead"])
    {"shares": shares, "overhead": overhead}[parser.parse_args().which]()
