"""The FLOPs and transcendentals of XLA's own operations."""

import math
from collections.abc import Callable

from cliffless.counting.hlo.module import Computation, Convolution, Instruction
from cliffless.counting.tree import inside_out
from cliffless.jaxpr import formulas
from cliffless.jaxpr.work import FLOP, NOTHING, TRANSCENDENTAL, Work

_SIMPLE = (
    {"add", "subtract", "multiply", "divide", "remainder", "negate", "abs", "sign", "mulhi"}
    | {"maximum", "minimum", "clamp", "compare", "select", "is-finite", "real", "imag", "complex"}
    | {"floor", "ceil", "round-nearest-afz", "round-nearest-even", "reduce-precision"}
    | {"and", "or", "xor", "not", "popcnt", "count-leading-zeros", "shift-left"}
    | {"shift-right-arithmetic", "shift-right-logical"}
    | {"convert", "bitcast-convert", "stochastic-convert"}
)
_TRANSCENDENTAL = (
    {"exponential", "exponential-minus-one", "exp2", "log", "log-plus-one", "log2", "logistic"}
    | {"power", "sqrt", "rsqrt", "cbrt", "erf", "sine", "cosine", "tan", "sinh", "cosh", "tanh"}
    | {"asin", "acos", "atan2", "asinh", "acosh", "atanh", "rng"}
)
ELEMENTWISE = {
    "fma": Work(2),
    **dict.fromkeys(_SIMPLE, FLOP),
    **dict.fromkeys(_TRANSCENDENTAL, TRANSCENDENTAL),
}

# These give other names to values, or wait for them.
BOOKKEEPING = (
    {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "domain"}
    | {"after-all", "add-dependency", "partition-id", "replica-id", "get-dimension-size"}
    | {"set-dimension-size", "async-update", "async-done", "copy-done", "send-done", "recv-done"}
    | {"all-gather-done", "all-reduce-done", "collective-permute-done"}
)
_MOVES = (
    {"copy", "copy-start", "broadcast", "reshape", "dynamic-reshape", "transpose", "reverse"}
    | {"slice", "dynamic-slice", "dynamic-update-slice", "gather", "concatenate", "pad", "iota"}
    | {"all-gather", "all-gather-start", "all-to-all", "ragged-all-to-all", "collective-broadcast"}
    | {"collective-permute", "collective-permute-start", "send", "recv", "infeed", "outfeed"}
    | {"rng-get-and-update-state"}
)


def arithmetic(op: Instruction, *, textbook: bool) -> Work | None:
    """None for an operation that has no rule. `textbook` selects `model_flops`' conventions."""
    if op.opcode in ELEMENTWISE:
        return ELEMENTWISE[op.opcode] * op.shape.size
    if op.opcode in BOOKKEEPING or op.opcode in _MOVES:
        return NOTHING
    if op.opcode == "convolution":
        shapes = op.convolution(op.operands[0].shape, op.operands[1].shape, op.shape)
        return convolution_work(shapes, op.scope, textbook=textbook)
    if op.opcode == "reduce-window" and textbook and _is_cumulative(op):
        return _applied(op.called[0], op.shape.size)
    rule = _RULES.get(op.opcode)
    return rule(op) if rule else None


def convolution_work(shapes: Convolution, scope: str, *, textbook: bool) -> Work:
    taps = (
        formulas.padded_taps(sweep, is_gradient="transpose(" in scope)
        if textbook
        else formulas.real_taps(sweep)
        for sweep in shapes.sweeps
    )
    return Work(formulas.convolution(*shapes[:3], taps))


def _applied(function: Computation, times: int) -> Work | None:
    """A scalar function, such as a reduction's. None if it has a loop or an unknown call."""
    each: dict[Computation, Work] = {}
    for body in inside_out(function, lambda c: (x for op in c.instructions for x in op.called)):
        each[body] = NOTHING
        for op in body.instructions:
            if op.opcode in ("fusion", "call", "conditional"):
                work = max((each[inner] for inner in op.called), key=lambda work: work.flops)
            elif op.opcode in BOOKKEEPING or op.opcode in _MOVES or op.opcode in ELEMENTWISE:
                work = ELEMENTWISE.get(op.opcode, NOTHING) * op.shape.size
            else:
                return None
            each[body] += work
    return each[function] * times


def _is_cumulative(op: Instruction) -> bool:
    axes = zip(op.window, op.padding, op.operands[0].shape, strict=True)
    moving = [(size, sorted(padding), length) for size, padding, length in axes if size > 1]
    return len(moving) == 1 and moving[0] == (moving[0][2], [0, moving[0][2] - 1], moving[0][2])


def _select_and_scatter(op: Instruction) -> Work | None:
    windows = op.operands[1].shape.size
    select = _applied(op.called[0], (math.prod(op.window) - 1) * windows)
    scatter = _applied(op.called[1], windows)
    return select and scatter and select + scatter


def _normalisation(flops_per_element: int) -> Callable[[Instruction], Work]:
    """As XLA expands it, with a reciprocal square root for each feature."""
    return lambda op: Work(flops_per_element * op.shape.size, op.operands[1].shape.size)


def _fft(op: Instruction) -> Work:
    operand, lengths = op.operands[0].shape, op.fft_lengths
    batch = math.prod(operand[: -len(lengths)])
    return Work(formulas.fft(batch, lengths, is_real=operand.dtype != op.shape.dtype))


def _product(op: Instruction) -> Work:
    return Work(formulas.product(op.operands[0].shape, op.contracted, op.shape))


def _combines_devices(op: Instruction) -> Work:
    """Each device's part of the work is about one operation for each element that it brings."""
    return FLOP * sum(operand.shape.size for operand in op.operands)


_RULES: dict[str, Callable[[Instruction], Work | None]] = {
    "dot": _product,
    "scaled-dot": _product,
    "ragged-dot": lambda op: Work(
        formulas.ragged_product(op.operands[0].shape, op.contracted, op.ragged_axis, op.shape)
    ),
    "reduce": lambda op: _applied(op.called[0], max(0, op.operands[0].shape.size - op.shape.size)),
    "reduce-window": lambda op: _applied(op.called[0], (math.prod(op.window) - 1) * op.shape.size),
    "select-and-scatter": _select_and_scatter,
    "scatter": lambda op: _applied(op.called[0], op.operands[-1].shape.size),
    "map": lambda op: _applied(op.called[0], op.shape.size),
    "scan": lambda op: _applied(op.called[0], op.operands[0].shape.size),
    "batch-norm-inference": _normalisation(4),
    "batch-norm-training": _normalisation(7),
    "batch-norm-grad": _normalisation(10),
    "sort": lambda op: Work(formulas.comparisons(op.shape.size, op.shape[op.dimensions[0]])),
    "topk": lambda op: Work(formulas.comparisons(op.operands[0].shape.size, op.shape[-1])),
    "fft": _fft,
    "cholesky": lambda op: Work(formulas.cholesky(op.shape)),
    "triangular-solve": lambda op: Work(formulas.triangular_solve(op.operands[0].shape, op.shape)),
    "rng-bit-generator": lambda op: TRANSCENDENTAL * op.results[-1].size,
    **dict.fromkeys(
        ["all-reduce", "all-reduce-start", "reduce-scatter", "collective-reduce"], _combines_devices
    ),
}
