"""The error bounds in docs/numerics.md, through real kernels."""

import re

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from backends import forced
from codegen.mapping import as_kernel
from helpers import assert_same

import cliffless
from cliffless.codegen.cpu import compiler

pytestmark = pytest.mark.any_jax
# name: (exact function, largest error in units in the last place for float32 and float64)
FUNCTIONS = {
    "exp": (mpmath.exp, 1.5, 1.5),
    "expm1": (mpmath.expm1, 1.5, 1.5),
    "log": (mpmath.log, 1, 1),
    "log1p": (mpmath.log1p, 1.5, 1.5),
    "logistic": (lambda x: 1 / (1 + mpmath.exp(-x)), 3, 3),
    "sin": (mpmath.sin, 1.5, 1.5),
    "cos": (mpmath.cos, 1.5, 1.5),
    "tanh": (mpmath.tanh, 6, 3),
    "erf": (mpmath.erf, 6, 1.5),
}


def neighbours(points, dtype):
    points = np.asarray(points, dtype)
    return np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, np.inf)])


def samples(dtype):
    """Every binade, the ranges where values vary, and the edges of each method's branches."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    exponents = np.arange(info.minexp, info.maxexp - 1)
    quarter_turns = np.concatenate(
        [np.arange(1, 40), rng.integers(40, 2**31, 60), 2 ** np.arange(40)]
    )
    edges = [0.5, 1, 2**0.5, 0.5**0.5, 3.92, 6, 9, 20, 40, 2**16, 2**30, np.log(2) / 2]
    magnitudes = [
        np.ldexp(rng.uniform(1, 2, len(exponents)), exponents),
        *(rng.uniform(0, high, 300) for high in (1, 4, 20, np.log(info.max), 2**16)),
        1 + rng.uniform(-1, 1, 100) * np.logspace(-15, -1, 100),
        neighbours([*edges, np.log(info.max), -np.log(info.tiny)], dtype),
        neighbours(quarter_turns * (np.pi / 2), dtype),
        [info.max],
    ]
    positive = np.concatenate(magnitudes).astype(dtype)
    return np.concatenate([positive, -positive])


def error_in_ulps(value, exact, info):
    if abs(exact) < 4 * info.tiny:  # denormals, and results that pass through one, flush to zero
        return 0 if abs(value) < 4 * info.tiny else np.inf
    if abs(exact) > info.max:
        return 0 if abs(value) >= info.max else np.inf
    return float(
        abs(float(value) - exact) / mpmath.ldexp(1, mpmath.frexp(exact)[1] - 1 - info.nmant)
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_error_bound_over_the_whole_range(name, dtype, x64):
    exact, *bounds = FUNCTIONS[name]
    x = samples(dtype)
    x = x[x > {"log": 0, "log1p": -1}.get(name, -np.inf)]
    values = as_kernel(getattr(jax.lax, name))(x)
    # Far outside the float range, mpmath would labour over results that are plainly 0, 1 or inf.
    points = x if name in ("sin", "cos", "log", "log1p") else x.clip(-1e4, 1e4)
    with mpmath.workprec(100):
        errors = [
            error_in_ulps(value, exact(mpmath.mpf(point)), np.finfo(dtype))
            for point, value in zip(points.tolist(), values.tolist(), strict=True)
        ]
    assert np.max(errors) <= bounds[dtype == np.float64], x[np.argmax(errors)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, jax.numpy.bfloat16])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_values(name, dtype, x64):
    function, info = getattr(jax.lax, name), jax.numpy.finfo(dtype)
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan], dtype)
    assert_same(as_kernel(function)(x), np.asarray(function(x)), exact=True)
    x = np.array([1, -1, -2, info.max, -info.max, info.tiny], dtype)
    assert_same(as_kernel(function)(x), np.asarray(function(x)))
    denormal, zero = np.array([[info.smallest_subnormal], [0]], dtype)
    assert_same(as_kernel(function)(denormal), np.asarray(function(zero)))


@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos", "logistic"])
def test_bounded_functions_stay_within_one(name):
    values = as_kernel(getattr(jax.lax, name))(np.linspace(-20, 20, 400_000, dtype=np.float32))
    assert np.abs(values).max() == 1


@pytest.mark.parametrize("lanes", [1, 3, 40])
@pytest.mark.parametrize(
    ("dtype", "hardest"),
    [(np.float32, 16367173 * 2.0**72), (np.float64, 6381956970095103 * 2.0**797)],
)
def test_large_angles_are_reduced_exactly_without_the_c_library(dtype, hardest, lanes, x64, loaded):
    """`hardest` is the float that lies nearest to a multiple of π/2."""
    rng = np.random.default_rng(1)
    exponents = np.resize(np.arange(10, np.finfo(dtype).maxexp - 1), (1200 // lanes, lanes))
    x = np.ldexp(rng.uniform(-2, 2, exponents.shape), exponents).astype(dtype)
    x.flat[:2] = hardest, -hardest
    with forced("cpu, vectors along lanes"):
        results = cliffless.jit(lambda x: jax.lax.map(lambda a: (jnp.sin(a), jnp.cos(a)), x))(x)
    (module,) = loaded
    assert not re.search(r'@"?(sin|cos)f?\b', module)
    for values, exact in zip(results, (mpmath.sin, mpmath.cos), strict=True):
        with mpmath.workprec(100):
            pairs = zip(np.ravel(values).tolist(), x.ravel().tolist(), strict=True)
            assert max(error_in_ulps(y, exact(at), np.finfo(dtype)) for y, at in pairs) <= 1.5


@pytest.fixture
def loaded(monkeypatch):
    """The LLVM modules that are loaded."""
    modules, real = [], compiler.object_code
    monkeypatch.setattr(compiler, "object_code", lambda *x: modules.append(x[0]) or real(*x))
    return modules


def test_a_huge_angle_does_not_change_its_neighbours():
    x = np.linspace(0, 9, 256, dtype=np.float32)
    mixed = np.where(np.arange(256) % 5 == 0, np.float32(1e30), x)
    sine = as_kernel(jax.lax.sin)
    np.testing.assert_array_equal(sine(mixed)[mixed < 10], sine(x)[mixed < 10])


def test_float32_powers_are_within_an_ulp():
    rng = np.random.default_rng(2)
    x = np.concatenate([samples(np.float32), 1 + rng.normal(size=500) * 1e-5], dtype=np.float32)
    y = (rng.uniform(-80, 80, len(x)) / np.maximum(abs(np.log(abs(x))), 1e-7)).astype(np.float32)
    y = np.where(x < 0, np.trunc(y), y)
    exact = np.float64(x) ** np.float64(y)
    np.testing.assert_array_max_ulp(as_kernel(jax.lax.pow)(x, y), np.float32(exact), 1)


def test_special_powers():
    sizes = np.array([0, 0.5, 1, 2, 2.5, 3, 2**24 - 1, 2**24, 3e38, np.inf, np.nan], np.float32)
    x, y = (grid.ravel() for grid in np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2))
    result, expected = as_kernel(jax.lax.pow)(x, y), np.asarray(jax.lax.pow(x, y))
    np.testing.assert_allclose(result, expected, rtol=2e-7)
    is_a_number = ~np.isnan(expected)
    assert np.array_equal(np.signbit(result[is_a_number]), np.signbit(expected[is_a_number]))
