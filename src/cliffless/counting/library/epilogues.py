"""The elementwise steps that libraries fuse into a product."""

from collections.abc import Iterable

from cliffless.jaxpr.work import FLOP, NOTHING, Work

# What a fused step adds for each element of the result: as much as it does unfused.
_STEPS = {
    "GELU": Work(8, 1),
    "SIGMOID": Work(3, 1),
    "SILU": Work(4, 1),
    "SWISH": Work(4, 1),
    "TANH": Work(0, 1),
    "ELU": Work(2, 1),
    "RELU6": Work(2),
    "LEAKYRELU": Work(3),
    **dict.fromkeys(["BIAS", "RELU", "ADD", "SUM", "LINEAR"], FLOP),
}


def fused_steps(names: Iterable[str]) -> Work:
    """From names such as BIAS_RELU or GELU_TANH."""
    words = (word for name in names for word in name.replace("GELU_TANH", "GELU").split("_"))
    return sum((_STEPS.get(word, NOTHING) for word in words), NOTHING)
