"""The textbook FLOPs of the primitives for which that is more than a count of elements."""

import math
from collections.abc import Callable

from cliffless.compat.jaxprs import Eqn, aval_of
from cliffless.jaxpr import formulas
from cliffless.jaxpr.atoms import shape_of, size_of


def on_shapes(formula: Callable[..., float], *positions: int) -> Callable[[Eqn], float]:
    """The rule that applies `formula` to the shapes of these operands."""
    return lambda eqn: formula(*(_in(eqn, position) for position in positions))


def size_of_operand(position: int) -> Callable[[Eqn], float]:
    return on_shapes(math.prod, position)


def _in(eqn: Eqn, position: int = 0) -> tuple[int, ...]:
    return shape_of(eqn.invars[position])


def _out(eqn: Eqn) -> tuple[int, ...]:
    return shape_of(eqn.outvars[0])


def combined(eqn: Eqn) -> int:
    return max(0, math.prod(_in(eqn)) - math.prod(_out(eqn)))


def pooled(eqn: Eqn) -> int:
    return (math.prod(eqn.params["window_dimensions"]) - 1) * size_of(eqn.outvars[0])


def unpooled(eqn: Eqn) -> int:
    return math.prod(eqn.params["window_dimensions"]) * size_of(eqn.invars[0])


def polynomial(eqn: Eqn) -> int:
    return 2 * max(0, len(eqn.invars) - 2) * size_of(eqn.outvars[0])


def conversion(eqn: Eqn) -> int:
    changes = aval_of(eqn.invars[0]).dtype != aval_of(eqn.outvars[0]).dtype
    return changes * size_of(eqn.outvars[0])


def integer_power(eqn: Eqn) -> int:
    """By repeated squaring, and a division for a negative power."""
    power = eqn.params["y"]
    products = max(0, power.bit_length() + power.bit_count() - 2)
    return (products + (power < 0)) * size_of(eqn.outvars[0])


def product(eqn: Eqn) -> int:
    return formulas.product(_in(eqn), eqn.params["dimension_numbers"][0][0], _out(eqn))


def ragged_product(eqn: Eqn) -> int:
    axes = eqn.params["ragged_dot_dimension_numbers"]
    contracted, ragged = axes.dot_dimension_numbers[0][0], axes.lhs_ragged_dimensions[0]
    return formulas.ragged_product(_in(eqn), contracted, ragged, _out(eqn))


def convolution(eqn: Eqn, is_gradient: bool = False) -> int:
    """Its FLOPs. `is_gradient` says that it is in a backward pass."""
    shapes = (_in(eqn), _in(eqn, 1), _out(eqn))
    inputs, weights, outputs = (
        [shape[axis] for axis in order]
        for shape, order in zip(shapes, eqn.params["dimension_numbers"], strict=True)
    )
    sweeps = (
        formulas.Sweep(*sizes)._replace(input_dilation=dilation)
        for *sizes, dilation in zip(
            inputs[2:], weights[2:], outputs[2:], eqn.params["lhs_dilation"], strict=True
        )
    )
    taps = (formulas.padded_taps(sweep, is_gradient=is_gradient) for sweep in sweeps)
    return formulas.convolution(outputs[0], weights[1], outputs[1], taps)


def fft(eqn: Eqn) -> float:
    lengths = eqn.params["fft_lengths"]
    is_real = aval_of(eqn.invars[0]).dtype != aval_of(eqn.outvars[0]).dtype
    return formulas.fft(math.prod(_in(eqn)[: -len(lengths)]), lengths, is_real=is_real)


def sort(eqn: Eqn) -> int:
    return formulas.comparisons(math.prod(_in(eqn)), _in(eqn)[eqn.params["dimension"]])


def qr(eqn: Eqn) -> float:
    rank = [min(_in(eqn)[-2:])]
    return formulas.qr(_in(eqn)) + formulas.reflectors_to_matrix(_out(eqn), rank)


def eig(eqn: Eqn) -> float:
    asked = ("compute_left_eigenvectors", "compute_right_eigenvectors", "compute_schur_vectors")
    return formulas.eig(_in(eqn), vectors=any(map(eqn.params.get, asked)))


def svd(eqn: Eqn) -> float:
    return formulas.svd(
        _in(eqn), vectors=eqn.params["compute_uv"], full=eqn.params["full_matrices"]
    )


def top_k(eqn: Eqn) -> int:
    return formulas.comparisons(math.prod(_in(eqn)), eqn.params["k"])
