"""From a profile to a cure: following a drifting tone through noise with a Kalman filter.

    python examples/track_a_tone.py [FRAMES]

`track` is the natural program. Its profile shows that the loop spends its time launching tiny
operations, and that the FFT is what keeps it from becoming a kernel. `track_hoisted` follows that
advice.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import cliffless

SAMPLES = 32  # in a frame
MOTION = np.array([[1.0, 1.0], [0.0, 1.0]], np.float32)  # the state is a frequency and its drift
PROCESS_NOISE, READING_NOISE = np.diag([1e-4, 1e-8]).astype(np.float32), 0.25
START = np.array([8.0, 0.0], np.float32), np.eye(2, dtype=np.float32)


def frequency_of(frames: jax.Array) -> jax.Array:
    """The centre of each frame's spectrum, weighted towards its peak."""
    weights = jnp.abs(jnp.fft.rfft(frames)) ** 4
    return weights @ jnp.arange(weights.shape[-1]) / weights.sum(-1)


def filtered(state: tuple, reading: jax.Array) -> tuple[tuple, jax.Array]:
    mean, spread = MOTION @ state[0], MOTION @ state[1] @ MOTION.T + PROCESS_NOISE
    gain = jnp.linalg.solve(spread[:1, :1] + READING_NOISE, spread[:1])[0]
    mean = mean + gain * (reading - mean[0])
    return (mean, spread - jnp.outer(gain, spread[0])), mean[0]


def track(frames: jax.Array) -> jax.Array:
    return jax.lax.scan(lambda s, frame: filtered(s, frequency_of(frame)), START, frames)[1]


def track_hoisted(frames: jax.Array) -> jax.Array:
    return jax.lax.scan(filtered, START, frequency_of(frames))[1]


def recording(count: int) -> jax.Array:
    cycles = 8 + 3 * np.sin(np.arange(count) / 2000)[:, None]
    noise = np.random.default_rng(0).normal(0, 0.5, (count, SAMPLES))
    return jnp.asarray(np.sin(2 * np.pi * cycles * np.arange(SAMPLES) / SAMPLES) + noise)


def main(count: int = 50_000) -> None:
    frames = recording(count)
    before, after = cliffless.profile(track)(frames), cliffless.profile(track_hoisted)(frames)
    np.testing.assert_allclose(cliffless.jit(track_hoisted)(frames), track(frames), rtol=1e-4)
    print(before, after, sep="\n\n")
    print(f"\nThe same track, {before.seconds / after.seconds:.0f}× as fast.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
