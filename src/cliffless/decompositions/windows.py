"""Convolutions and pooling as reductions over strided views, which only a CPU kernel can read.

Each function has its primitive's operands and parameters.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cliffless.compat.jaxprs import Eqn, aval_of
from cliffless.compat.kernel_call import strided_p
from cliffless.jaxpr.arrays import neutral
from cliffless.jaxpr.atoms import size_of
from cliffless.jaxpr.axes import Shape, Stride
from cliffless.jaxpr.primitives import has_plain_precision

_WINDOW_PARAMETERS = "window_strides", "rhs_dilation", "padding", "lhs_dilation"
_MOST_CHOICES = 64  # in a window of a pooling's gradient: they are written out


def stride(steps: Mapping[int, int], start: int = 0, divisor: int = 1) -> Stride:
    return Stride(tuple((int(a), int(n)) for a, n in steps.items() if n), int(start), int(divisor))


def strided(x: jax.Array, shape: Sequence[int], sources: Sequence[Stride], fill: Any = 0) -> Any:
    """An array of this shape that reads `x` at the `sources`, and has `fill` outside it."""
    plain = (
        each._replace(steps=tuple((a, n) for a, n in each.steps if shape[a] > 1))
        for each in sources
    )
    filler = fill if isinstance(fill, jax.Array) else np.asarray(fill, x.dtype)
    return strided_p.bind(x, filler, shape=tuple(map(int, shape)), sources=tuple(plain))


def grouped_convolution(x: jax.Array, weights: jax.Array, **params: Any) -> jax.Array:
    """The convolution, with two axes for its features: the group, and the place in that."""
    x_axes, weight_axes, result_axes = params["dimension_numbers"]
    groups = params["feature_group_count"] * params["batch_group_count"]
    sizes = list(
        jax.eval_shape(lambda: lax.conv_general_dilated_p.bind(x, weights, **params)).shape
    )
    sizes[result_axes[1] : result_axes[1] + 1] = groups, sizes[result_axes[1]] // groups
    batch, group, *places = (axis + (axis > result_axes[1]) for axis in result_axes)
    # Terms run in the order of the image's axes, so that neighbours are read together.
    summed = sorted(range(1, x.ndim), key=x_axes.__getitem__)
    channel, *taps = (len(sizes) + summed.index(i) for i in range(1, x.ndim))
    shape = [*sizes, *(weights.shape[weight_axes[i]] for i in summed)]
    windows = zip(places, taps, *(params[name] for name in _WINDOW_PARAMETERS), strict=True)
    of_x = [
        stride({batch: 1, group: shape[batch] * (params["batch_group_count"] > 1)}),
        stride({channel: 1, group: shape[channel] * (params["feature_group_count"] > 1)}),
        *(
            stride({place: step, tap: gap}, -low, divisor)
            for place, tap, step, gap, (low, _), divisor in windows
        ),
    ]
    of_weights = [stride({group: shape[group + 1], group + 1: 1})]
    of_weights += [stride({axis: 1}) for axis in (channel, *taps)]
    first, second = (
        strided(array, shape, [sources[axes.index(axis)] for axis in range(x.ndim)])
        for array, sources, axes in ((x, of_x, x_axes), (weights, of_weights, weight_axes))
    )
    return lax.reduce_sum(first * second, range(len(sizes), len(shape)))


def features_joined(grouped: jax.Array, *, dimension_numbers: Any, **_: Any) -> jax.Array:
    axis = dimension_numbers.out_spec[1]
    return lax.collapse(grouped, axis, axis + 2)


def _convolution(x: jax.Array, weights: jax.Array, **params: Any) -> list[jax.Array]:
    return [features_joined(grouped_convolution(x, weights, **params), **params)]


def _windows(x: jax.Array, fill: Any, **params: Any) -> jax.Array:
    """Has an axis for each of the result's, and then one for each of a window's that exceeds 1."""
    sizes, ones = params["window_dimensions"], (1,) * x.ndim
    divisors, gaps = (params.get(f"{name}_dilation", ones) for name in ("base", "window"))
    places, taps, sources = [], list[int](), []
    for axis, (low, high) in enumerate(params["padding"]):
        step, padded = params["window_strides"][axis], low + (x.shape[axis] - 1) * divisors[axis]
        places.append((padded + high - (sizes[axis] - 1) * gaps[axis]) // step + 1)
        steps = {axis: step, x.ndim + len(taps): gaps[axis] * (sizes[axis] > 1)}
        sources.append(stride(steps, -low, divisors[axis]))
        taps += [sizes[axis]] * (sizes[axis] > 1)
    return strided(x, (*places, *taps), sources, fill)


def _pooled(
    op: str, reduce: Callable[..., jax.Array], x: jax.Array, **params: Any
) -> list[jax.Array]:
    windows = _windows(x, neutral(op, x.dtype), **params)
    return [reduce(windows, range(x.ndim, windows.ndim))]


def _chosen_taps(x: jax.Array, *, select_prim: Any, **params: Any) -> jax.Array:
    """Which entry of each window gets the gradient of a pooling: the last that overtakes.

    JAX pads with the worst value, and padding that is chosen takes the gradient away.
    """
    windows = _windows(x, neutral("max" if select_prim.name == "ge" else "min", x.dtype), **params)
    entries = [windows]
    for size in windows.shape[x.ndim :]:
        entries = [
            lax.index_in_dim(each, i, x.ndim, False) for each in entries for i in range(size)
        ]
    best, chosen = entries[0], jnp.zeros(entries[0].shape, np.int32)
    for number, entry in enumerate(entries[1:], 1):
        stays = select_prim.bind(best, entry)
        best, chosen = jnp.where(stays, best, entry), jnp.where(stays, chosen, number)
    return chosen.astype(np.int8)


def _unpooled(source: jax.Array, chosen: jax.Array, shape: Shape, **params: Any) -> jax.Array:
    """Each entry sums the gradients of the windows that chose it."""
    taps, sources = list[int](), []
    for axis, size in enumerate(params["window_dimensions"]):
        steps = {axis: 1, len(shape) + len(taps): -(size > 1)}
        sources.append(stride(steps, params["padding"][axis][0], params["window_strides"][axis]))
        taps += [size] * (size > 1)
    gradients, choices = (strided(each, (*shape, *taps), sources) for each in (source, chosen))
    numbers = lax.full(gradients.shape, 0, np.int32)
    for axis, size in enumerate(taps, len(shape)):
        numbers = numbers * size + lax.broadcasted_iota(np.int32, gradients.shape, axis)
    is_chosen = choices.astype(np.int32) == numbers
    return lax.reduce_sum(jnp.where(is_chosen, gradients, 0), range(len(shape), gradients.ndim))


def _select_and_scatter_add(source: jax.Array, x: jax.Array, **params: Any) -> list[jax.Array]:
    return [_unpooled(source, _chosen_taps(x, **params), x.shape, **params)]


FUNCTIONS: dict[str, Callable[..., list[jax.Array]]] = {
    "conv_general_dilated": _convolution,
    "select_and_scatter_add": _select_and_scatter_add,
    "reduce_window_sum": partial(_pooled, "add", lax.reduce_sum),
    "reduce_window_max": partial(_pooled, "max", lax.reduce_max),
    "reduce_window_min": partial(_pooled, "min", lax.reduce_min),
}


def has_plain_arrays(eqn: Eqn) -> bool:
    """Whether they hold numbers of one type, and 32 bits are enough for their positions."""
    atoms = (*eqn.invars, *eqn.outvars)
    dtype, *others = {aval_of(atom).dtype for atom in atoms}
    return not others and isinstance(dtype, np.dtype) and all(0 < size_of(x) < 2**30 for x in atoms)


def applies_to(eqn: Eqn) -> bool:
    """Whether it has a function here, and types that a kernel rounds as XLA does."""
    if (name := eqn.primitive.name) not in FUNCTIONS or not has_plain_arrays(eqn):
        return False
    dtype = aval_of(eqn.outvars[0]).dtype
    if name == "conv_general_dilated":
        return dtype.kind in "fiuc" and dtype.itemsize >= 4 and has_plain_precision(eqn)
    if (
        name == "select_and_scatter_add"
        and math.prod(eqn.params["window_dimensions"]) > _MOST_CHOICES
    ):
        return False
    return dtype.kind in "biu" or dtype in (np.float32, np.float64)
