"""Calls that no compiler in the tests emits, written as XLA's sources and older dumps have them."""

import json

import jax
import pytest
from costed import registered_targets, shaped

import cliffless
from cliffless.counting import library


def cost_of_call(target, operands, result, config):
    parameters = "".join(f"  p{i} = {shape} parameter({i})\n" for i, shape in enumerate(operands))
    names = ", ".join(f"p{i}" for i in range(len(operands)))
    call = (
        f'custom-call({names}), custom_call_target="{target}", backend_config={json.dumps(config)}'
    )
    return cliffless.cost_of(f"HloModule m\nENTRY e {{\n{parameters}  ROOT r = {result} {call}\n}}")


def attention(**settings):
    shape = {"intermediate_tensor_shape": {"dimensions": ["2", "4", "256", "256"]}}
    return {"cudnn_fmha_backend_config": shape | settings}


def grouped(contracted, ragged):
    axes = {
        "dot_dimension_numbers": {"lhs_contracting_dimensions": [str(contracted)]},
        "lhs_ragged_dimensions": [str(ragged)],
    }
    return {"grouped_gemm_backend_config": {"ragged_dot_dimension_numbers": axes}}


LSTM = ["f32[3,10,5]", "f32[1,3,8]", "f32[1,3,8]", f"f32[{4 * 8 * (5 + 8) + 8 * 8}]"]
TOKENS, HEADS, PAIRS = "bf16[2,256,4,64]", "bf16[2,4,256,64]", 2 * 4 * 256**2
KERNEL = {"filter": {"input_feature_dim": "2", "output_feature_dim": "3"}}


@pytest.mark.parametrize(
    ("target", "operands", "result", "config", "flops"),
    [
        (
            "__onednn$matmul",
            ["f32[2048,2048]"] * 2,
            "f32[2048,2048]",
            {"outer_dimension_partitions": []},
            2 * 2048**3,
        ),
        (
            "__onednn$matmul",
            ["f32[3,16,8]", "f32[9999]", "f32[4]"],
            "(f32[3,8,4], u8[64])",
            {
                "onednn_matmul_config": {
                    "transpose_a": True,
                    "fusions": {"ops": ["BIAS", "GELU_TANH"]},
                }
            },
            96 * (2 * 16 + 9),
        ),
        (
            "__onednn$convolution",
            ["f32[1,10,10,4]", "f32[3,3,4,5]"],
            "f32[1,8,8,5]",
            {"onednn_conv_config": {"kernel": KERNEL, "fusions": {"ops": ["RELU"]}}},
            320 * (2 * 36 + 1),
        ),
        ("__onednn$softmax", ["f32[4,8]"], "f32[4,8]", {}, 4 * 32),
        (
            "__cublas$gemm",
            ["f32[16,8]", "f32[16,4]", "f32[8,4]"],
            "f32[8,4]",
            {
                "alpha_real": 2,
                "beta": 1,
                "dot_dimension_numbers": {"lhs_contracting_dimensions": ["0"]},
            },
            32 * (2 * 16 + 2),
        ),
        (
            "__cusolver$cholesky",
            ["f32[2,9,9]"],
            "(f32[2,9,9], f32[64], s32[2])",
            {"lower": True},
            486,
        ),
        ("__cub$DeviceRadixSort", ["f32[1024]"], "(f32[1024], u8[9])", {}, 10240),
        (
            "__cudnn$fmhaSoftmax",
            [TOKENS] * 3,
            f"({HEADS}, u8[0])",
            attention(),
            PAIRS * (4 * 64 + 4),
        ),
        ("__cudnn$fmhaSoftmax", [TOKENS] * 3, f"({HEADS}, u8[0])", {}, PAIRS * (4 * 64 + 4)),
        (
            "__cudnn$fmhaScaleBiasSoftmaxDropout",
            [TOKENS] * 3,
            f"({HEADS}, u8[0])",
            attention(mask_type="CAUSAL"),
            PAIRS * 257 / 512 * (4 * 64 + 4),
        ),
        (
            "__cudnn$fmhaSoftmaxBackward",
            [TOKENS] * 3,
            f"({HEADS}, u8[0])",
            attention(),
            PAIRS * (10 * 64 + 8),
        ),
        *(
            (
                "__cudnn$fmhaSoftmax",
                [TOKENS] * 3,
                f"({HEADS}, u8[0])",
                attention(mask_type=mask, sliding_window_length=window),
                8 * sum(min(row + 1, window) for row in range(256)) * (4 * 64 + 4),
            )
            for mask, window in [("NO_MASK", 16), ("CAUSAL", 16), ("CAUSAL", 999)]
        ),
        *(
            (
                "__cudnn$norm",
                ["f32[4,8]", "f32[8]", "f32[8]"],
                "(f32[4,8], u8[0])",
                {"cudnn_norm_backend_config": {"kind": kind}},
                32 * each,
            )
            for kind, each in [("LAYER_FWD_TRAIN", 7), ("LAYER_BWD", 13)]
        ),
        (
            "__cublas$lt$groupedMatmul",
            ["f32[101,7]", "f32[2,7,40]", "s32[2]"],
            "(f32[101,40], s8[64])",
            grouped(contracted=1, ragged=0),
            2 * 101 * 7 * 40,
        ),
        (
            "__cublas$lt$groupedMatmul",
            ["f32[7,101]", "f32[101,40]", "s32[2]"],
            "(f32[2,7,40], s8[64])",
            grouped(contracted=1, ragged=1),
            2 * 101 * 7 * 40,
        ),
        # An LSTM of 8 cells on 5 inputs, over 3 sequences of 10.
        (
            "cudnn_rnn_ffi_v2",
            [*LSTM, "s32[3]"],
            "(f32[3,10,8], f32[1,3,8], f32[1,3,8], f32[99])",
            {},
            30 * (2 * 4 * 8 * (5 + 8) + 25 * 8),
        ),
        (
            "cudnn_rnn_bwd_ffi_v2",
            ["f32[3,10,8]", *LSTM[1:3], *LSTM, "f32[3,10,8]", "f32[99]", LSTM[3], "s32[3]"],
            f"({', '.join(LSTM)})",
            {},
            30 * (4 * 4 * 8 * (5 + 8) + 30 * 8),
        ),
        ("cusparse_coo_matvec_ffi", ["f32[50]", "s32[50]", "s32[50]", "f32[9]"], "f32[9]", {}, 100),
        ("cuhybrid_eig_real", ["f32[9,9]"], "(f32[9], f32[9])", {"right": True}, 25 * 9**3),
        ("cuhybrid_geqp3", ["f32[9,9]", "s32[9]"], "f32[9,9]", {}, 4 * 9**3 / 3),
        ("cu_cholesky_update_ffi", ["f32[9,9]", "f32[9]"], "(f32[9,9], f32[9])", {}, 3 * 81),
    ],
)
def test_a_library_call(target, operands, result, config, flops):
    cost = cost_of_call(target, operands, result, config)
    assert (cost.flops, cost.model_flops, cost.unknown) == (flops, None, ())


def test_a_workspace_is_not_traffic():
    cost = cost_of_call("__cublas$lt$matmul", ["f32[8,8]"] * 2, "(f32[8,8], s8[4194304])", {})
    assert cost.bytes_accessed == 3 * 256


@pytest.mark.parametrize(
    "target", ["__onednn$convolution", "__cudnn$fmhaSoftmax", "tpu_custom_call"]
)
def test_a_call_that_lacks_what_its_rule_needs_is_unknown(target):
    cost = cost_of_call(target, ["f32[8]"], "f32[8]", {})
    assert [call.name for call in cost.unknown] == [target]
    assert (cost.flops, cost.bytes_accessed) == (0, 64)


def test_each_target_that_jaxlib_registers_has_a_rule():
    targets = registered_targets("jaxlib.cpu")
    assert "lapack_sgetrf_ffi" in targets
    assert targets <= library.RULES.keys()


def test_the_cpus_sparse_product():
    def product(entries, starts, columns, dense):
        return jax.ffi.ffi_call("cpu_csr_sparse_dense_ffi", dense)(entries, starts, columns, dense)

    shapes = shaped(50), shaped(10, dtype="int32"), shaped(50, dtype="int32"), shaped(9, 4)
    cost = cliffless.cost(product)(*shapes)
    assert (cost.flops, cost.model_flops, cost.unknown) == (400, 400, ())
