"""The textbook FLOPs and transcendentals of JAX's primitives."""

import math
from collections.abc import Callable

from cliffless.compat.jaxprs import Atom, Eqn, Jaxpr, aval_of
from cliffless.jaxpr import formulas
from cliffless.jaxpr.atoms import shape_of, size_of
from cliffless.jaxpr.primitives import ARITHMETIC, IDENTITIES, MATHS, VIEWS, called_jaxpr
from cliffless.jaxpr.work import FLOP, NOTHING, TRANSCENDENTAL, Work

_SPECIAL = (
    {"igamma", "igammac", "igamma_grad_a", "polygamma", "zeta", "regularized_incomplete_beta"}
    | {"bessel_i0e", "bessel_i1e", "exp2m1", "log2p1", "sinpi", "cospi", "tanpi"}
    | {"asinpi", "acospi", "atanpi", "atan2pi"}
)
_SIMPLE = (
    {"div", "rem", "reciprocal", "real", "imag", "complex", "conj", "nextafter", "mulhi"}
    | {"eq_to", "le_to", "lt_to", "stochastic_round", "cumsum", "cumprod"}
    | {"cummax", "cummin", "psum", "psum_invariant", "pmax", "pmin"}
)
_PER_ELEMENT = {
    **dict.fromkeys(MATHS | _SPECIAL, TRANSCENDENTAL),
    **dict.fromkeys(ARITHMETIC | _SIMPLE, FLOP),
    **dict.fromkeys(["fma", "fmuladd", "one_minus_square"], Work(2)),
    **dict.fromkeys(["random_bits", "rng_uniform", "threefry2x32"], TRANSCENDENTAL),
    "cumlogsumexp": Work(3, 2),
}
_FREE = (
    IDENTITIES
    | VIEWS
    | {"concatenate", "stack", "pad", "tile", "iota", "gather", "dynamic_update_slice", "scatter"}
    | {"empty", "empty2", "device_put", "reshard", "sharding_constraint", "layout_constraint"}
    | {"reduce_precision"}  # JAX puts it on what a checkpoint saves
    | {"optimization_barrier", "xla_metadata_value", "platform_index", "create_token", "after_all"}
    | {"all_gather", "all_gather_invariant", "all_to_all", "ppermute", "pbroadcast", "axis_index"}
    | {"random_seed", "random_split", "random_fold_in", "random_wrap", "random_unwrap"}
    | {"random_clone", "lu_pivots_to_permutation", "debug_callback", "debug_print", "check"}
    # References, and what a Pallas kernel uses to move data and to wait for it.
    | {"get", "swap", "new_ref", "empty_ref", "free_ref", "freeze", "masked_load", "masked_swap"}
    | {"program_id", "num_programs", "multiple_of", "max_contiguous", "roll", "bitcast", "repeat"}
    | {"broadcast_to", "dma_start", "dma_wait", "semaphore_read", "semaphore_signal"}
    | {"semaphore_wait", "get_barrier_semaphore", "debug_barrier", "delay", "prng_seed"}
    | {"copy_gmem_to_smem", "copy_smem_to_gmem", "wait_smem_to_gmem", "commit_smem", "layout_cast"}
    | {"barrier_wait", "barrier_arrive", "wgmma_wait", "wgmma_accumulator_deref_p"}
)


def arithmetic(eqn: Eqn, *, is_gradient: bool) -> Work | None:
    """None for a primitive that has no rule. `is_gradient` says that it is in a backward pass."""
    name = eqn.primitive.name
    if name in _RULES:
        work = _RULES[name](eqn)
        return work if work is None or isinstance(work, Work) else Work(work)
    if name in _PER_ELEMENT:
        return _PER_ELEMENT[name] * sum(map(size_of, eqn.outvars))
    if name == "conv_general_dilated":
        return Work(_convolution(eqn, is_gradient))
    return NOTHING if name in _FREE else None


def is_elementwise(eqn: Eqn) -> bool:
    return eqn.primitive.name in _PER_ELEMENT


def _in(eqn: Eqn, position: int = 0) -> tuple[int, ...]:
    return shape_of(eqn.invars[position])


def _out(eqn: Eqn) -> tuple[int, ...]:
    return shape_of(eqn.outvars[0])


def _applied(function: Jaxpr, times: int) -> Work | None:
    """A scalar function, such as a reduction's. None unless it is plain arithmetic."""
    each = NOTHING
    for eqn in function.eqns:
        called = called_jaxpr(eqn)
        work = arithmetic(eqn, is_gradient=False) if called is None else _applied(called, 1)
        if work is None:
            return None
        each += work
    return each * times


def _combined(eqn: Eqn) -> int:
    return max(0, math.prod(_in(eqn)) - math.prod(_out(eqn)))


def _window_steps(eqn: Eqn, outputs: Atom) -> int:
    return (math.prod(eqn.params["window_dimensions"]) - 1) * size_of(outputs)


def _convert(eqn: Eqn) -> int:
    changes = aval_of(eqn.invars[0]).dtype != aval_of(eqn.outvars[0]).dtype
    return changes * size_of(eqn.outvars[0])


def _integer_power(eqn: Eqn) -> int:
    """By repeated squaring, and a division for a negative power."""
    power = eqn.params["y"]
    products = max(0, power.bit_length() + power.bit_count() - 2)
    return (products + (power < 0)) * size_of(eqn.outvars[0])


def _product(eqn: Eqn) -> int:
    return formulas.product(_in(eqn), eqn.params["dimension_numbers"][0][0], _out(eqn))


def _ragged_product(eqn: Eqn) -> int:
    axes = eqn.params["ragged_dot_dimension_numbers"]
    contracted, ragged = axes.dot_dimension_numbers[0][0], axes.lhs_ragged_dimensions[0]
    return formulas.ragged_product(_in(eqn), contracted, ragged, _out(eqn))


def _convolution(eqn: Eqn, is_gradient: bool) -> int:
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


def _fft(eqn: Eqn) -> float:
    lengths = eqn.params["fft_lengths"]
    is_real = aval_of(eqn.invars[0]).dtype != aval_of(eqn.outvars[0]).dtype
    return formulas.fft(math.prod(_in(eqn)[: -len(lengths)]), lengths, is_real=is_real)


def _sort(eqn: Eqn) -> int:
    return formulas.comparisons(math.prod(_in(eqn)), _in(eqn)[eqn.params["dimension"]])


def _qr(eqn: Eqn) -> float:
    rank = [min(_in(eqn)[-2:])]
    return formulas.qr(_in(eqn)) + formulas.reflectors_to_matrix(_out(eqn), rank)


def _eig(eqn: Eqn) -> float:
    asked = ("compute_left_eigenvectors", "compute_right_eigenvectors", "compute_schur_vectors")
    return formulas.eig(_in(eqn), vectors=any(map(eqn.params.get, asked)))


def _svd(eqn: Eqn) -> float:
    return formulas.svd(
        _in(eqn), vectors=eqn.params["compute_uv"], full=eqn.params["full_matrices"]
    )


_RULES: dict[str, Callable[[Eqn], Work | float | None]] = {
    "convert_element_type": _convert,
    "integer_pow": _integer_power,
    "polynomial": lambda eqn: 2 * max(0, len(eqn.invars) - 2) * size_of(eqn.outvars[0]),
    **dict.fromkeys(["dot_general", "scaled_dot"], _product),
    "ragged_dot_general": _ragged_product,
    **{f"reduce_{how}": _combined for how in ("sum", "prod", "max", "min", "and", "or", "xor")},
    **dict.fromkeys(["argmax", "argmin"], _combined),
    "reduce": lambda eqn: _applied(eqn.params["jaxpr"], _combined(eqn)),
    "reduce_scatter": lambda eqn: size_of(eqn.invars[0]),
    **dict.fromkeys(
        ["reduce_window_sum", "reduce_window_max", "reduce_window_min", "select_and_gather_add"],
        lambda eqn: _window_steps(eqn, eqn.outvars[0]),
    ),
    "reduce_window": lambda eqn: _applied(eqn.params["jaxpr"], _window_steps(eqn, eqn.outvars[0])),
    "select_and_scatter_add": lambda eqn: (
        _window_steps(eqn, eqn.invars[0]) + size_of(eqn.invars[0])
    ),
    **dict.fromkeys(
        [f"scatter-{how}" for how in ("add", "sub", "mul", "min", "max")],
        lambda eqn: size_of(eqn.invars[2]),
    ),
    "addupdate": lambda eqn: size_of(eqn.invars[1]),
    "atomic_rmw": lambda eqn: size_of(eqn.outvars[0]),
    "wgmma": lambda eqn: formulas.product(_in(eqn, 1), [-1], _in(eqn)),
    "sort": _sort,
    **dict.fromkeys(
        ["top_k", "approx_top_k"],
        lambda eqn: formulas.comparisons(math.prod(_in(eqn)), eqn.params["k"]),
    ),
    "fft": _fft,
    "cholesky": lambda eqn: formulas.cholesky(_in(eqn)),
    "cholesky_update": lambda eqn: formulas.cholesky_update(_in(eqn)),
    "lu": lambda eqn: formulas.lu(_in(eqn)),
    "qr": _qr,
    **dict.fromkeys(["geqrf", "geqp3"], lambda eqn: formulas.qr(_in(eqn))),
    "householder_product": lambda eqn: formulas.reflectors_to_matrix(_in(eqn), _in(eqn, 1)),
    "ormqr": lambda eqn: formulas.apply_reflectors(_in(eqn), _in(eqn, 1), _in(eqn, 2)),
    "triangular_solve": lambda eqn: formulas.triangular_solve(_in(eqn), _out(eqn)),
    "tridiagonal_solve": lambda eqn: formulas.tridiagonal_solve(_out(eqn)),
    "tridiagonal": lambda eqn: formulas.tridiagonalise(_in(eqn)),
    "hessenberg": lambda eqn: formulas.hessenberg(_in(eqn)),
    "eigh": lambda eqn: formulas.eigh(_in(eqn)),
    **dict.fromkeys(["eig", "schur"], _eig),
    "svd": _svd,
}
