"""What XLA's real GPU compiler makes of the rewritten programs. Nothing is run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absent import spec
from jax import lax

import cliffless
from benchmarks.programs.slices import unpack_triangles
from cliffless.compat.targets import compiler_options


def temporary_bytes(jit, fn, *specs):
    compiled = jit(fn).lower(*specs).compile(compiler_options("h100"))
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        (lambda x: lax.top_k(-x, 100), "float32"),
        (lambda x: jnp.argsort(x)[:100], "float32"),
        (lambda x: jnp.argsort(x, descending=True)[:100], "float32"),
        (lambda x: lax.top_k(x[1:].astype(np.float32), 100), "bfloat16"),
    ],
)
def test_a_hundred_of_a_billion_need_little_memory(fn, dtype):
    billion = spec("h100", (10**9,), dtype)
    assert temporary_bytes(cliffless.jit, fn, billion) <= 40e6
    assert temporary_bytes(jax.jit, fn, billion) >= 4e9


def test_the_gradient_of_a_selection_in_many_rows():
    fn, rows = jax.grad(lambda x: jnp.sort(x)[:, :10].sum()), spec("h100", (128, 200_000))
    assert temporary_bytes(cliffless.jit, fn, rows) < temporary_bytes(jax.jit, fn, rows) / 10


def test_a_scatter_with_shared_indices_becomes_one_pass():
    packed = spec("h100", (4000, 2080))
    ours = cliffless.jit(unpack_triangles).lower(packed).compile()
    assert ours.memory_analysis().temp_size_in_bytes < 2**20
    assert temporary_bytes(jax.jit, unpack_triangles, packed) > 2**24


def test_explain_compiles_in_a_child_process():
    scores = jax.ShapeDtypeStruct((10**9,), np.float32)
    report = cliffless.explain(lambda x: lax.top_k(x, 100), target="h100")(scores)
    assert "prefilter" in report.findings[0].detail
    assert report.compiled.temporary_bytes <= 40e6
    assert report.compiled.estimated_cycles is None
    assert "Compiled for h100" in str(report)
