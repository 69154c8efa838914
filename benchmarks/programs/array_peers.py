"""What the programs of `arrays` are compared with."""

import numba
import numpy as np
import scipy.ndimage

ALLELES, HOP = 4, 160


@numba.njit(error_model="numpy")
def gravity(position: np.ndarray) -> np.ndarray:
    x, y, z = position[:, 0].copy(), position[:, 1].copy(), position[:, 2].copy()
    ax, ay, az = np.zeros_like(x), np.zeros_like(x), np.zeros_like(x)
    for j in range(len(x)):
        for i in range(len(x)):
            dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
            squared = dx * dx + dy * dy + dz * dz + np.float32(0.01)
            weight = np.float32(1) / (squared * np.sqrt(squared))
            ax[i] += dx * weight
            ay[i] += dy * weight
            az[i] += dz * weight
    return np.stack((ax, ay, az), axis=1)


@numba.njit
def recurrence(decay: np.ndarray, drive: np.ndarray) -> np.ndarray:
    states = np.empty_like(drive)
    states[0] = drive[0]
    for t in range(1, len(drive)):
        for j in range(drive.shape[1]):
            states[t, j] = decay[t, j] * states[t - 1, j] + drive[t, j]
    return states


@numba.njit
def allele_counts(calls: np.ndarray) -> np.ndarray:
    counts = np.zeros((*calls.shape[:2], ALLELES), np.uint8)
    for variant in range(calls.shape[0]):
        for sample in range(calls.shape[1]):
            for copy in range(calls.shape[2]):
                counts[variant, sample, calls[variant, sample, copy]] += 1
    return counts


@numba.njit
def running_sum(x: np.ndarray) -> np.ndarray:
    sums, total = np.empty_like(x), 0.0
    for i in range(len(x)):
        total += x[i]
        sums[i] = total
    return sums


@numba.njit(fastmath=True)
def frame_gradient(signal: np.ndarray, window: np.ndarray) -> np.ndarray:
    gradient, weights = np.zeros_like(signal), window * window
    for start in range(0, len(signal) - len(window) + 1, HOP):
        frame, target = signal[start : start + len(window)], gradient[start : start + len(window)]
        energy = np.float32(0)
        for i in range(len(window)):
            energy += frame[i] * frame[i] * weights[i]
        scale = np.float32(2) / energy
        for i in range(len(window)):
            target[i] += scale * frame[i] * weights[i]
    return gradient


def stable_order(x: np.ndarray) -> np.ndarray:
    return np.argsort(x, kind="stable")


def large_values(x: np.ndarray) -> np.ndarray:
    return np.nonzero(x > 2)[0]


def histogram(x: np.ndarray) -> np.ndarray:
    return np.histogram(x, 100, (-4, 4))[0]


def filtered(image: np.ndarray, window: np.ndarray) -> np.ndarray:
    return scipy.ndimage.convolve(image, window, mode="constant")


def nucleus(logits: np.ndarray) -> np.ndarray:
    ordered = np.sort(logits, axis=-1)[:, ::-1]
    weights = np.exp(ordered - ordered[:, :1])
    mass = np.cumsum(weights / weights.sum(-1, keepdims=True), axis=-1)
    floor = np.take_along_axis(ordered, np.sum(mass < 0.9, axis=-1, keepdims=True), axis=-1)
    noise = np.random.default_rng(5).gumbel(size=logits.shape)
    return np.argmax(np.where(logits >= floor, logits, -np.inf) + noise, axis=-1)


def gamma(shape: np.ndarray) -> np.ndarray:
    return np.random.default_rng(0).standard_gamma(shape)
