"""Programs that reach each library, with their textbook FLOPs. Every compiler's tests use them."""

import importlib
import pkgutil
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import pytest
from jax import lax
from jax.experimental import pallas as pl

import cliffless
from benchmarks import gpt2
from cliffless.compat.targets import compiler_options


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def matrices(*sides):
    return [shaped(side, side) for side in sides]


class Case(NamedTuple):
    fn: object
    shapes: list
    flops: float
    tolerance: float = 0.02  # for the elementwise work around the call


def convolve(x, w, strides=(1, 1), padding="VALID", **options):
    axes = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=axes, **options)


def both_gradients(fn):
    return jax.grad(lambda *args: (fn(*args) ** 2).sum(), (0, 1))


def layers(x, weights):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0]


def nested_layers(x, weights):
    return lax.fori_loop(3, 10, lambda _, x: layers(x, weights), x)


def blocked_product(x, y, **options):
    def multiply(x_ref, y_ref, out_ref):
        out_ref[...] = x_ref[...] @ y_ref[...]

    rows, whole = (
        pl.BlockSpec((128, 128), lambda i: (i, 0)),
        pl.BlockSpec(y.shape, lambda i: (0, 0)),
    )
    specs = {"grid": (len(x) // 128,), "in_specs": [rows, whole], "out_specs": rows}
    return pl.pallas_call(multiply, shaped(*x.shape), **specs, **options)(x, y)


BLOCKED = Case(blocked_product, [shaped(512, 128), shaped(128, 128)], 2 * 512 * 128 * 128)
DENSE = [shaped(512, 1024), shaped(1024, 768), shaped(768)]
DENSE_FLOPS = 2 * 512 * 1024 * 768

PRODUCTS = {
    "dense": Case(lambda x, w, b: x @ w + b, DENSE, DENSE_FLOPS),
    "batched": Case(jnp.matmul, [shaped(4, 64, 8192), shaped(4, 8192, 64)], 2 * 4 * 64 * 64 * 8192),
    "convolution": Case(
        convolve, [shaped(8, 32, 32, 16), shaped(3, 3, 16, 32)], 2 * 8 * 900 * 9 * 512
    ),
    "strided gradients": Case(
        both_gradients(lambda x, w: convolve(x, w, (2, 2))),
        [shaped(8, 33, 33, 16), shaped(3, 3, 16, 32)],
        3 * 2 * 8 * 256 * 9 * 512,
    ),
    "grouped gradients": Case(
        both_gradients(lambda x, w: convolve(x, w, feature_group_count=4)),
        [shaped(8, 32, 32, 32), shaped(3, 3, 8, 32)],
        3 * 2 * 8 * 900 * 9 * 256,
    ),
    "nested loops": Case(
        nested_layers, [shaped(64, 128), shaped(24, 128, 128)], 7 * 24 * 128**3, 0.03
    ),
}

# On a TPU these are expanded into more work than the textbook's.
ROUTINES = {
    "cholesky solve": Case(
        lambda a, b: jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(a), b),
        [shaped(768, 768), shaped(768, 32)],
        768**3 / 3 + 2 * 768**2 * 32,
    ),
    "batched cholesky": Case(jnp.linalg.cholesky, [shaped(4, 1024, 1024)], 4 * 1024**3 / 3),
    "solve from the right": Case(
        lax.linalg.triangular_solve, [shaped(256, 256), shaped(32, 256)], 32 * 256**2
    ),
    "lu": Case(jnp.linalg.solve, [shaped(256, 256), shaped(256, 8)], 2 * 256**3 / 3 + 16 * 256**2),
    "qr": Case(jnp.linalg.qr, [shaped(384, 256)], 2 * (2 * 384 * 256**2 - 2 * 256**3 / 3)),
    "eigh": Case(jnp.linalg.eigh, matrices(128), 9 * 128**3),
    "svd": Case(
        lambda a: jnp.linalg.svd(a, full_matrices=False),
        [shaped(192, 128)],
        14 * 192 * 128**2 + 8 * 128**3,
    ),
    "singular values": Case(
        jnp.linalg.svdvals, [shaped(192, 128)], 4 * 192 * 128**2 - 4 * 128**3 / 3
    ),
    "tridiagonal": Case(
        lax.linalg.tridiagonal_solve, [*[shaped(128)] * 3, shaped(128, 64)], 8 * 8192, 0.15
    ),
    "fft": Case(jnp.fft.fft, [shaped(8, 1024, dtype="complex64")], 8 * 5 * 1024 * 10),
    "real fft": Case(jnp.fft.rfft2, [shaped(64, 64)], 2.5 * 4096 * 12),
    "sort": Case(lax.sort, [shaped(2**17, dtype="int32")], 2**17 * 17),
    "top_k": Case(lambda x: lax.top_k(x, 8), [shaped(8, 4096)], 8 * 4096 * 3),
}


def compiled_for(target, case, **options):
    from absent import spec

    specs = jax.tree.map(lambda each: spec(target, each.shape, each.dtype), case.shapes)
    return jax.jit(case.fn).lower(*specs).compile(compiler_options(target) | options)


def assert_counts(cost, flops, tolerance=0.02):
    assert cost.unknown == ()
    assert cost.flops == pytest.approx(flops, rel=tolerance)
    assert cost.model_flops is None or cost.model_flops == pytest.approx(flops, rel=tolerance)


def check_gpt2(target, scanned):
    plain, remat = (
        cliffless.cost(step, target=target)(*shapes)
        for step, shapes in (gpt2.training_step(scanned=scanned, remat=r) for r in (False, True))
    )
    assert plain.notes == remat.notes == ()
    assert_counts(plain, gpt2.FLOPS)
    assert remat.flops == pytest.approx(gpt2.FLOPS + gpt2.RECOMPUTED_FLOPS, rel=0.02)
    assert remat.model_flops == pytest.approx(plain.model_flops, rel=1e-3)
    return plain


def check_declared_costs(compile_case, with_vector=True):
    """For functions of ordinary operations, which each compiler rewrites in its own way."""
    for fn, shapes in [
        (lambda x, w: jax.nn.relu(x @ w), DENSE[:2]),
        (lambda x, w: x @ w, [shaped(64, 8192), shaped(8192, 64)]),
        *[(lambda x, w: x @ w, [shaped(512, 1024), shaped(1024)])] * with_vector,
        (lambda x, y: jax.nn.softmax(x / y), matrices(256, 256)),
        (layers, [shaped(64, 128), shaped(24, 128, 128)]),
        (convolve, PRODUCTS["convolution"].shapes),
    ]:
        declared = cliffless.with_cost(fn, flops=10**6)
        batch = [shaped(3, *shapes[0].shape), shapes[1]]
        for times, case in [
            (1, Case(declared, shapes, 0)),
            (3, Case(jax.vmap(declared, (0, None)), batch, 0)),
        ]:
            cost = cliffless.cost_of(compile_case(case).as_text())
            moved = sum(each.size for each in case.shapes)  # conversions that the compiler adds
            assert 0 <= cost.flops - times * 10**6 <= 2 * moved, (shapes, times, cost.by_operation)
            assert (
                cost.by_operation.get(declared.__name__.strip("<>"), cost).flops == times * 10**6
            ), shapes


def registered_targets(package):
    """Those of the libraries in one of JAX's compiled packages."""
    found = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
    modules = [importlib.import_module(each.name) for each in found if "._" in each.name]
    return {
        name for each in modules if hasattr(each, "registrations") for name in each.registrations()
    }
