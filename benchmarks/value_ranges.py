"""Whether a kernel's speed depends on the values that it meets.

    python -m benchmarks.value_ranges [--seconds S] [FUNCTION ...]

Each function runs in a scan, on values of many kinds. The table has the kind on which it does worst
against stock, beside how it does on values near 1.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import cliffless
from cliffless.api import measure

_ELEMENTS, _LANES = 2**17, (1, 64)
_BASELINE = "near 1"

FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    **{name: getattr(jnp, name) for name in ("sin", "cos", "tan", "exp", "expm1", "log", "log1p")},
    **{name: getattr(jnp, name) for name in ("tanh", "sqrt", "round", "sign", "arctan", "cbrt")},
    "erf": jax.scipy.special.erf,
    "erf_inv": jax.scipy.special.erfinv,
    "lgamma": jax.lax.lgamma,
    "sigmoid": jax.nn.sigmoid,
    "softplus": jax.nn.softplus,
    "reciprocal": lambda x: 1 / x,
    "power": lambda x: abs(x) ** 1.7,
    "remainder": lambda x: x % 6.283,
    "maximum": lambda x: jnp.maximum(x, jnp.floor(x)),
    "phasor": lambda x: jnp.exp(1j * x).real,
    "lookup": lambda x: jnp.linspace(0, 1, 64, dtype=x.dtype)[(30 * x).astype(np.int32)],
}


def kinds_of_values(dtype: Any) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(9)
    unit, mixed = rng.uniform(0.1, 1, _ELEMENTS), rng.random(_ELEMENTS) < 0.5
    scales = [-1e6, -1e3, 1e-30, 1e2, 1e6, 1e10, 1e14, 1e18, 1e30, *[1e200] * (dtype == np.float64)]
    kinds = {
        _BASELINE: unit,
        **{f"near {scale:g}": unit * scale for scale in scales},
        "denormal": unit * np.finfo(dtype).tiny,
        "negative": -unit,
        "either sign": np.where(mixed, unit, -unit),
        "zero": 0 * unit,
        **{f"half {x}": np.where(mixed, unit, x) for x in (0.0, 1e6, np.inf, np.nan)},
    }
    return {kind: values.astype(dtype) for kind, values in kinds.items()}


def speeds(function: Callable[[Any], Any], dtype: Any, lanes: int, seconds: float) -> Any:
    """Against stock, by kind of value. None if the loop gets no kernel."""

    def smoothed(rows: jax.Array) -> jax.Array:
        def step(level: jax.Array, row: jax.Array) -> Any:
            return (0.5 * level + function(row),) * 2

        return jax.lax.scan(step, jnp.zeros_like(rows[0]), rows)[1]

    shape = jax.ShapeDtypeStruct((_ELEMENTS // lanes, lanes), dtype)
    stock, ours = (jit(smoothed).lower(shape).compile() for jit in (jax.jit, cliffless.jit))
    if "cliffless_loop" not in ours.as_text():
        return None

    def speed(values: np.ndarray) -> float:
        rows = jax.device_put(values.reshape(shape.shape))
        before, after = measure.run_times([lambda: stock(rows), lambda: ours(rows)], seconds)
        return before / after

    return {kind: speed(values) for kind, values in kinds_of_values(dtype).items()}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("functions", nargs="*", default=list(FUNCTIONS))
    parser.add_argument("--seconds", type=float, default=0.05)
    options = parser.parse_args(arguments)
    print("| Function | Type | Lanes | Near 1 | Worst | On |\n|---|---|--:|--:|--:|---|")
    for name in options.functions:
        for dtype, lanes in ((d, n) for d in (np.float32, np.float64) for n in _LANES):
            with jax.enable_x64(dtype == np.float64):
                found = speeds(FUNCTIONS[name], dtype, lanes, options.seconds)
            if found is not None:
                worst = min(found, key=found.get)
                figures = f"{found[_BASELINE]:.2f}× | {found[worst]:.2f}× | {worst}"
                print(f"| `{name}` | {dtype.__name__} | {lanes} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
