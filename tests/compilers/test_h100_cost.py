"""Counting what XLA's real GPU compiler makes. Nothing is run."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from absent import spec
from costed import (
    BLOCKED,
    DENSE,
    DENSE_FLOPS,
    PRODUCTS,
    ROUTINES,
    Case,
    assert_counts,
    blocked_product,
    check_declared_costs,
    check_gpt2,
    compiled_for,
    convolve,
    registered_targets,
    shaped,
)
from jax.experimental import pallas as pl
from jax.experimental import sparse
from jax.experimental.pallas import triton

import cliffless
from cliffless.counting import library

IS_BEFORE_0_12 = jax.__version_info__ < (0, 12)
CUBLAS = {"xla_gpu_enable_triton_gemm": False}
RESULT = 512 * 768
FP8 = [shaped(*each.shape, dtype="float8_e4m3fn") for each in DENSE[:2]] + [shaped()] * 3


def scaled_product(a, b, a_scale, b_scale, scale):
    y = (a.astype(float) * a_scale) @ (b.astype(float) * b_scale)
    return jnp.clip(y / scale, -448, 448).astype("float8_e4m3fn"), abs(y).max()


@pytest.mark.parametrize("name", [*PRODUCTS, *ROUTINES])
def test_the_count_matches_the_textbook(name):
    case = (PRODUCTS | ROUTINES)[name]
    assert_counts(cliffless.cost_of(compiled_for("h100", case)), case.flops, case.tolerance)


@pytest.mark.parametrize(
    ("case", "emitted", "options"),
    [
        (Case(jnp.matmul, DENSE[:2], DENSE_FLOPS), "__triton", {}),
        (Case(lambda x, w, b: x @ w + b, DENSE, DENSE_FLOPS + RESULT), '"BIAS"', CUBLAS),
        (
            Case(lambda x, w, b: jax.nn.relu(x @ w + b), DENSE, DENSE_FLOPS + 2 * RESULT),
            "BIAS_RELU",
            CUBLAS,
        ),
        (
            Case(lambda x, w, b: jax.nn.gelu(x @ w + b), DENSE, DENSE_FLOPS + 9 * RESULT),
            "BIAS_GELU",
            CUBLAS,
        ),
        (Case(scaled_product, FP8, DENSE_FLOPS + 3 * RESULT), '"damax_output":true', CUBLAS),
        (
            Case(
                lambda x, w, b: jax.nn.relu(convolve(x, w, padding="SAME") + b),
                [*PRODUCTS["convolution"].shapes, shaped(32)],
                8 * 32 * (2 * 16 * 94**2 + 2 * 32**2),
            ),
            "convBiasActivationForward",
            {},
        ),
    ],
)
def test_fused_epilogues(case, emitted, options):
    dump = compiled_for("h100", case, **options).as_text()
    assert emitted in dump
    assert_counts(cliffless.cost_of(dump), case.flops, 2e-3 if emitted == "__triton" else 1e-6)


def test_declared_costs_survive():
    """JAX 0.11 drops the mark when it turns a product with a vector into a sum."""
    check_declared_costs(partial(compiled_for, "h100"), with_vector=not IS_BEFORE_0_12)


@pytest.mark.parametrize("scanned", [False, True])
def test_gpt2_matches_the_closed_formula(scanned):
    assert "roofline time on h100" in str(check_gpt2("h100", scanned))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_pallas_kernel():
    kernel = partial(blocked_product, compiler_params=triton.CompilerParams())
    cost = cliffless.cost(kernel, target="h100")(*BLOCKED.shapes)
    assert_counts(cost, BLOCKED.flops, 0)
    assert (cost.bytes_accessed, cost.notes) == (4 * 128 * (2 * 512 + 128), ())
    estimated = partial(
        kernel, cost_estimate=pl.CostEstimate(flops=7, transcendentals=0, bytes_accessed=9)
    )
    assert_counts(cliffless.cost(estimated, target="h100")(*BLOCKED.shapes), 7, 0)


def test_fused_attention():
    def loss(*qkv):
        return jax.nn.dot_product_attention(*qkv, implementation="cudnn").astype(float).sum()

    shapes, pairs = [shaped(2, 256, 4, 64, dtype="bfloat16")] * 3, 2 * 4 * 256**2
    cost = cliffless.cost(jax.grad(loss, (0, 1, 2)), target="h100")(*shapes)
    assert cost.unknown == ()
    assert cost.model_flops == pytest.approx(12 * 64 * pairs, rel=0.02)
    assert cost.flops == pytest.approx(14 * 64 * pairs, rel=0.02)


def test_stablehlo_is_compiled_for_the_target():
    case = PRODUCTS["nested loops"]
    cost = cliffless.cost_of(jax.jit(case.fn).lower(*case.shapes).as_text(), target="h100")
    assert_counts(cost, case.flops, case.tolerance)
    assert cost.notes == ()


def test_each_target_that_the_plug_in_registers_has_a_rule():
    targets = registered_targets("jax_cuda13_plugin")
    assert "cuhybrid_geqp3" in targets
    # A sparse solve's work depends on its pattern, and a Pallas kernel brings its own figures.
    assert {name for name in targets - library.RULES.keys() if "triton" not in name} == {
        "cusolver_csrlsvqr_ffi"
    }


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_in_a_sliding_window(is_causal):
    attend = partial(
        jax.nn.dot_product_attention,
        implementation="cudnn",
        local_window_size=(127, 0),
        is_causal=is_causal,
    )
    cost = cliffless.cost(attend, target="h100")(*[shaped(2, 4096, 8, 64, dtype="bfloat16")] * 3)
    assert_counts(cost, 4 * 64 * 2 * 8 * 4096 * 128, 0.02)


@pytest.mark.parametrize(
    ("fn", "shapes", "flops"),
    [
        (jax.lax.linalg.cholesky_update, [shaped(64, 64), shaped(64)], 3 * 64**2),
        pytest.param(
            partial(sparse.csr._csr_matmat, shape=(64, 64)),
            [shaped(500), shaped(500, dtype="int32"), shaped(65, dtype="int32"), shaped(64, 8)],
            2 * 500 * 8,
            marks=pytest.mark.skipif(IS_BEFORE_0_12, reason="lowering it needs a device"),
        ),
    ],
    ids=["cholesky_update", "sparse product"],
)
def test_a_call_of_the_plug_in(fn, shapes, flops):
    lowered = jax.jit(fn).trace(*shapes).lower(lowering_platforms=("cuda",))
    assert_counts(cliffless.cost_of(lowered.as_text()), flops, 0)


def test_cost_analysis_without_a_device():
    case = PRODUCTS["nested loops"]
    specs = [spec("h100", each.shape) for each in case.shapes]
    compiled = cliffless.jit(case.fn).lower(*specs).compile()
    assert compiled.cost_analysis()["flops"] == pytest.approx(case.flops, rel=case.tolerance)
