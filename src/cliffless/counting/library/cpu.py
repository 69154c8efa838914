"""oneDNN, after XLA's `onednn_config.proto`. Eigen and YNNPACK run plain HLO operations."""

import math
from collections.abc import Mapping
from typing import Any

from cliffless.counting.call import Call, Rule
from cliffless.counting.library.epilogues import fused_steps
from cliffless.jaxpr import formulas
from cliffless.jaxpr.work import Work


def _fused(settings: Mapping[str, Any]) -> Work:
    return fused_steps(settings.get("fusions", {}).get("ops") or settings.get("fused_ops", ()))


def _matmul(call: Call) -> Work:
    """The weights may have been packed into a flat array, so their shape says nothing."""
    settings, result = call.settings("onednn_matmul_config"), call.results[0]
    contracted = -2 if settings.get("transpose_a") else -1
    flops = formulas.product(call.operands[0], [contracted], result)
    return Work(flops) + _fused(settings) * result.size


def _convolution(call: Call) -> Work:
    settings, result = call.settings("onednn_conv_config"), call.results[0]
    layout = settings["kernel"]["filter"]
    weights = [*map(int, layout.get("shape") or call.operands[1])]  # as they were before packing
    taps = math.prod(weights) // weights[int(layout.get("output_feature_dim", 0))]
    return (Work(2 * taps) + _fused(settings)) * result.size


RULES: dict[str, Rule] = {
    "__onednn$matmul": _matmul,
    "__onednn$matmul_reorder": lambda call: 0,
    "__onednn$convolution": _convolution,
    "__onednn$softmax": lambda call: Work(4, 1) * call.results[0].size,
    "__onednn$layernorm": lambda call: 7 * call.results[0].size,
}
