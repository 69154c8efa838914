"""cuBLAS, cuDNN and CUB, after XLA's `cublas_cudnn.cc` and `backend_configs.proto`.

Triton and cuDNN fusions hold plain HLO operations, and are counted as any fusion is.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from cliffless.counting.call import Call, Rule
from cliffless.counting.hlo.arithmetic import convolution_work
from cliffless.counting.library.epilogues import fused_steps
from cliffless.jaxpr import formulas
from cliffless.jaxpr.work import Shape, Work


def _gemm(call: Call) -> Work:
    settings = call.settings("gemm_backend_config")
    contracted = settings.get("dot_dimension_numbers", {}).get("lhs_contracting_dimensions", [-1])
    flops = formulas.product(call.operands[0], map(int, contracted), call.results[0])
    return Work(flops) + _after_the_product(call, settings)


def _grouped_gemm(call: Call) -> Work:
    settings = call.settings("grouped_gemm_backend_config")
    axes = settings["ragged_dot_dimension_numbers"]
    contracted = [*map(int, axes["dot_dimension_numbers"]["lhs_contracting_dimensions"])]
    ragged = int(axes["lhs_ragged_dimensions"][0])
    flops = formulas.ragged_product(call.operands[0], contracted, ragged, call.results[0])
    return Work(flops) + _after_the_product(call, settings.get("gemm_backend_config", {}))


def _after_the_product(call: Call, settings: Mapping[str, Any]) -> Work:
    is_scaled = settings.get("alpha_real", 1) != 1 or call.target.endswith("$f8")
    extras = is_scaled + bool(settings.get("beta")) + 2 * bool(settings.get("damax_output"))
    return (Work(extras) + fused_steps([settings.get("epilogue", "")])) * call.results[0].size


def _convolution(call: Call, inputs: Shape, weights: Shape, outputs: Shape) -> Work:
    """A backward call carries the window and the axes of its forward convolution."""
    assert call._instruction is not None
    shapes = call._instruction.convolution(inputs, weights, outputs)
    return convolution_work(shapes, "", textbook=call.textbook)


def _forward_convolution(call: Call) -> Work:
    settings, result = call.settings("cudnn_conv_backend_config"), call.results[0]
    activation = str(settings.get("activation_mode", "")).removeprefix("k").upper()
    # The operands after the weights are a bias and a side input, or scales.
    extras = len(call.operands) - 2 + (settings.get("conv_result_scale", 1) != 1)
    each = Work(extras) + fused_steps([activation])
    return _convolution(call, call.operands[0], call.operands[1], result) + each * result.size


def _attention(call: Call) -> Work:
    """The backward pass has two products for each forward one, and computes the scores again."""
    settings, (query, key, value) = call.settings("cudnn_fmha_backend_config"), call.operands[:3]
    if shape := settings.get("intermediate_tensor_shape"):
        *heads, queries, keys = map(int, shape["dimensions"])
    else:  # the result is always in the order batch, heads, tokens, and the operands need not be
        *heads, queries, _ = call.results[0]
        keys = key[2 if query[:3] == call.results[0][:3] else 1]
    window = int(settings.get("sliding_window_length", 0))
    reach = min(window, keys) if window > 0 else keys
    pairs = queries * reach
    if (window > 0 or "CAUSAL" in str(settings.get("mask_type"))) and not call.textbook:
        pairs = _pairs_behind(queries, keys) - _pairs_behind(queries - window, keys) * (window > 0)
    scores, mixing = Work(2 * query[-1] + 4, 1), Work(2 * value[-1])
    each = scores + mixing
    if "Backward" in call.target:
        each = Work(4 * (query[-1] + value[-1]) + 4) + scores * (not call.textbook)
    return each * (math.prod(heads) * pairs)


def _pairs_behind(queries: int, keys: int) -> int:
    """Of a query and a key that does not come after it."""
    square = max(0, min(queries, keys))
    return square * (square + 1) // 2 + max(0, queries - square) * keys


def _norm(call: Call) -> int:
    is_backward = call.settings("cudnn_norm_backend_config").get("kind") in ("LAYER_BWD", 2)
    return (13 if is_backward else 7) * call.results[0].size


def _lstm(inputs: Shape, states: Shape, weights: Shape, *, is_backward: bool) -> Work:
    """Every sequence counts at its padded length. The weights include two biases for each gate."""
    tokens, cells = inputs[0] * inputs[1], states.size // inputs[0]
    products = 2 * (weights.size - 8 * cells)
    each = (
        Work(2 * products + 30 * cells) if is_backward else Work(products + 25 * cells, 5 * cells)
    )
    return each * tokens


def _sort(call: Call) -> int:
    keys = call.operands[0]
    return formulas.comparisons(keys.size, keys[-1])


_ATTENTION_VARIANTS = itertools.product(
    ["", "ScaleBias"], ["", "Dropout"], ["", "Backward"], ["", "F8"]
)
_RNN_VARIANTS = [*itertools.product(["cu", "hip"], ["ffi", "ffi_v2"])]

RULES: dict[str, Rule] = {
    **dict.fromkeys(["__cublas$gemm", "__cublas$lt$matmul", "__cublas$lt$matmul$f8"], _gemm),
    "__cublas$lt$groupedMatmul": _grouped_gemm,
    **dict.fromkeys(
        [f"__cudnn$conv{kind}" for kind in ("Forward", "ForwardGraph", "BiasActivationForward")],
        _forward_convolution,
    ),
    "__cudnn$convBackwardInput": lambda c: _convolution(
        c, c.results[0], c.operands[1], c.operands[0]
    ),
    "__cudnn$convBackwardFilter": lambda c: _convolution(
        c, c.operands[0], c.results[0], c.operands[1]
    ),
    "__cudnn$convReorderFilter": lambda call: 0,
    "__cudnn$convReorderFilterAndBias": lambda call: 0,
    "__cudnn$norm": _norm,
    **dict.fromkeys(
        [f"{vendor}dnn_rnn_{suffix}" for vendor, suffix in _RNN_VARIANTS],
        lambda c: _lstm(c.operands[0], c.operands[1], c.operands[3], is_backward=False),
    ),
    **dict.fromkeys(
        [f"{vendor}dnn_rnn_bwd_{suffix}" for vendor, suffix in _RNN_VARIANTS],
        lambda c: _lstm(c.operands[3], c.operands[4], c.operands[6], is_backward=True),
    ),
    **dict.fromkeys(
        ["__cudnn$blockScaledDot", "__op$block_scaled_dot"],
        lambda call: formulas.product(call.operands[0], [-1], call.results[0]),
    ),
    **{"__cudnn$fmha{}Softmax{}{}{}".format(*parts): _attention for parts in _ATTENTION_VARIANTS},
    **dict.fromkeys(
        ["__cub$DeviceRadixSort", "xla.gpu.ext.cub_sort_keys", "xla.gpu.ext.cub_sort_pairs"], _sort
    ),
    "xla.gpu.ext.cub_scan": lambda call: call.operands[0].size,
}
