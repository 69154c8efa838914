"""Measure the error of the kernels' maths, and stock's, far more densely than the tests do.

    python tools/measure_maths.py    # about ten minutes

float32: every value with 2^-14 <= |x| < 2^17 and every 101st elsewhere, against float64.
float64: four million random values, against x86's 80-bit long double (erf: 40,000, by mpmath).
"""

from collections.abc import Callable, Iterator

import jax
import mpmath
import numpy as np
import scipy.special

import cliffless

BATCH = 2**20
REFERENCES = {
    name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tanh")
}
REFERENCES["logistic"] = lambda x: 1 / (1 + np.exp(-x))
REFERENCES["erf"] = lambda x: scipy.special.erf(x) if x.dtype == np.float64 else precise_erf(x)


def precise_erf(x: np.ndarray) -> np.ndarray:
    with mpmath.workprec(80):
        return np.array(
            [mpmath.nstr(mpmath.erf(float(v)), 22) for v in x.clip(-9, 9)], np.longdouble
        )


def float32_batches() -> Iterator[np.ndarray]:
    low, high = (int(np.float32(2.0**exponent).view(np.uint32)) for exponent in (-14, 17))
    dense = (np.arange(start, start + BATCH) for start in range(low, high, BATCH))
    sparse = (np.arange(s, s + 101 * BATCH, 101) % 2**31 for s in range(0, 2**31, 101 * BATCH))
    for batches in (dense, sparse):
        for bits in batches:
            x = bits.astype(np.uint32).view(np.float32)
            yield from (x, -x)


def float64_batches(size: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(0)
    yield from (rng.uniform(-high, high, size) for high in (1, 8, 710))
    yield np.ldexp(rng.uniform(-2, 2, size), rng.integers(-60, 60, size))


def largest_error(values: np.ndarray, exact: np.ndarray) -> float:
    """In units in the last place, over the results that are normal numbers."""
    info = np.finfo(values.dtype)
    normal = (np.abs(exact) > 4 * info.tiny) & (np.abs(exact) < info.max)
    places = np.frexp(exact[normal])[1] - 1 - info.nmant
    return float(np.ldexp(np.abs(values[normal] - exact[normal]), -places).max(initial=0))


def measure(name: str, batches: Iterator[np.ndarray], wider: type) -> list[float]:
    function: Callable[..., jax.Array] = getattr(jax.lax, name)
    ours = cliffless.jit(lambda x: jax.lax.map(function, x.reshape(8, -1)).ravel(), strict=True)
    errors = []
    for x in batches:
        x = np.where(np.abs(x) < np.finfo(x.dtype).tiny, 0, x)
        exact = REFERENCES[name](x.astype(wider))
        errors.append([largest_error(np.asarray(f(x)), exact) for f in (ours, function)])
    return np.max(errors, axis=0).tolist()


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    np.seterr(all="ignore")
    print("| function | float32 | stock | float64 | stock |")
    for name in REFERENCES:
        errors = measure(name, float32_batches(), np.float64)
        errors += measure(name, float64_batches(10_000 if name == "erf" else BATCH), np.longdouble)
        print(f"| `{name}` |", " | ".join(f"{error:.2f}" for error in errors), "|", flush=True)


if __name__ == "__main__":
    main()
