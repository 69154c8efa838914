"""Random sorts, used in random ways, against stock."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bitwise import FLOATS, INTEGERS, PATTERNS, assert_same_bits, awkward, rewritten_for
from helpers import check
from hypothesis import event, given
from hypothesis import strategies as st
from jax import lax


@st.composite
def arrays(draw, fewest=1100):
    """An array and the axis to sort. Lengths gather around the kernels' thresholds."""
    length = draw(st.integers(2, 70) | st.integers(70, 5000) | st.integers(5000, 70_000))
    rows = draw(st.integers(0, 9)) + -(-fewest // length)
    shape, axis = draw(
        st.sampled_from([((rows, length), 1), ((length, rows), 0), ((2, length, rows), 1)])
    )
    dtype, pattern = draw(st.sampled_from(FLOATS * 2 + INTEGERS)), draw(st.sampled_from(PATTERNS))
    return awkward(shape, dtype, pattern, draw(st.integers(0, 99)), axis), axis


def ordering(kind, x, axis):
    if kind == "top_k":
        return lax.top_k(x, x.shape[axis], axis=axis)
    if kind == "two keys":
        iota = lax.broadcasted_iota(np.int32, x.shape, axis)
        return lax.sort((x, iota % 3, iota), axis, num_keys=2)[::2]
    descending = kind == "descending"
    order = jnp.argsort(x, axis, descending=descending)
    return jnp.take_along_axis(x, order, axis), order


KINDS = st.sampled_from(["ascending", "descending", "top_k", "two keys"])


def ranks_of(length):
    few = st.integers(1, max(1, min(40, length // 4)))
    return st.one_of(
        few.map(slice),
        few.map(lambda count: slice(-count, None)),
        st.builds(lambda a, n: slice(a, a + n), st.integers(0, length - 1), few),
        st.builds(slice, st.integers(0, length - 1), st.none(), st.integers(3, length + 3)),
        st.lists(st.integers(-length, length - 1), min_size=1, max_size=4).map(np.array),
    )


@pytest.mark.applies("select")
@given(arrays(), KINDS, st.sampled_from([(), (), "kernel"]), st.data())
def test_random_selections_have_stocks_bits(array, kind, disable, data):
    x, axis = array
    part, at_run_time = data.draw(ranks_of(x.shape[axis])), data.draw(st.booleans())
    per_row = np.random.default_rng(0).integers(-9, x.shape[axis] + 9, x.take([0], axis).shape)

    def fn(x, per_row):
        results = ordering(kind, x, axis)
        picked = jnp.take_along_axis(results[1], per_row, axis) if at_run_time else None
        return [jnp.moveaxis(each, axis, 0)[part] for each in results], picked

    with jax.enable_x64(x.dtype.itemsize == 8):
        outcome = check(fn, x, per_row, exact=True, disable=disable)
        assert_same_bits(outcome.compiled(x, per_row), jax.jit(fn)(x, per_row))
    event(f"applied: {bool(outcome.applied('select'))}")


@pytest.mark.applies("select")
@given(arrays(fewest=70_000), KINDS, st.sampled_from(["cuda", "tpu"]), st.data())
def test_random_selections_for_accelerators(array, kind, platform, data):
    x, axis = array
    part = data.draw(ranks_of(x.shape[axis]))
    if x.dtype == jnp.bfloat16 and kind == "top_k":
        x = np.where(x != x, 0, x).astype(x.dtype)  # an older XLA's CPU merges these NaNs

    def fn(x):
        return jnp.moveaxis(ordering(kind, x, axis)[1], axis, 0)[part]

    with jax.enable_x64(x.dtype.itemsize == 8):
        results, changed = rewritten_for(platform, fn, x)
        event(f"applied: {changed}")
        assert not changed or assert_same_bits(results, jax.jit(fn)(x)) is None


def _slice(draw, x, axis):
    size = x.shape[axis]
    start = draw(st.integers(0, size - 1))
    stop, step = draw(st.integers(start + 1, size)), draw(st.sampled_from([1, 1, 2, 7]))
    return lambda x, _: lax.slice_in_dim(x, start, stop, step, axis)


def _reshape(draw, x, axis):
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    factor = draw(st.sampled_from([n for n in (1, 2, 3, 5) if x.shape[axis] % n == 0]))
    shapes = [
        (*before, factor, -1, *after),
        (*before, -1, factor, *after),
        (*before, -1, *after[1:]),
    ]
    shape = draw(st.sampled_from(shapes))
    return lambda x, _: x.reshape(shape)


def _gather(draw, x, axis):
    size = x.shape[axis]
    places = np.array(draw(st.lists(st.integers(-size, size + 1), min_size=1, max_size=4)))
    moves, mode = draw(st.booleans()), draw(st.sampled_from(["clip", "fill"]))
    return lambda x, shift: jnp.take(
        x, places + shift if moves else places, axis, mode=mode, fill_value=0
    )


def _window(draw, x, axis):
    start, width = draw(st.integers(-2, x.shape[axis])), draw(st.integers(1, min(3, x.shape[axis])))
    return lambda x, shift: lax.dynamic_slice_in_dim(x, start + shift, width, axis)


def _per_row(draw, x, axis):
    rng = np.random.default_rng(draw(st.integers(0, 9)))
    places = rng.integers(0, x.shape[axis], (*x.shape[:axis], 2, *x.shape[axis + 1 :]))
    return lambda x, shift: jnp.take_along_axis(x, places + shift, axis, mode="clip")


STEPS = [
    _slice,
    _reshape,
    _gather,
    _window,
    _per_row,
    lambda _, x, axis: lambda x, _: jnp.flip(x, axis),
    lambda _, x, axis: lambda x, _: jnp.moveaxis(x, axis, 0),
    lambda _, x, axis: lambda x, _: x * 2 + lax.broadcasted_iota(x.dtype, x.shape, axis),
    lambda _, x, axis: lambda x, _: x - lax.slice_in_dim(x, 0, 1, axis=axis),
    lambda _, x, axis: lambda x, _: jnp.concatenate([x, -x], axis),
    lambda _, x, axis: lambda x, _: jnp.stack([x, jnp.ones_like(x)], axis),
    lambda _, x, axis: lambda x, _: jnp.roll(x, 2, axis),
]


@pytest.mark.applies("select")
@given(st.sampled_from([(1200,), (4, 300), (30, 2, 20)]), st.booleans(), st.data())
def test_random_uses_and_their_gradients(shape, with_gradient, data):
    """The values are small whole numbers, so every sum is exact."""
    x = np.random.default_rng(0).integers(0, 99, shape).astype(np.float32)
    axis, steps, value = int(np.argmax(shape)), [], jax.ShapeDtypeStruct(shape, x.dtype)
    for make in [*data.draw(st.lists(st.sampled_from(STEPS), max_size=4)), None]:
        make = make or data.draw(st.sampled_from(STEPS[:1] + STEPS[2:5]))
        longest = int(np.argmax(value.shape))
        along = data.draw(st.sampled_from([longest, longest, *range(value.ndim)]))
        steps.append(make(data.draw, value, along))
        value = jax.eval_shape(steps[-1], value, 1)

    def use(x, shift):
        x = jnp.sort(x, axis)
        for step in steps:
            x = step(x, shift)
        return x

    def with_slope(x, shift):
        result, pull_back = jax.vjp(lambda x: use(x, shift), x)
        return result, pull_back(result % 5 + 1)

    outcome = check(with_slope if with_gradient else use, x, 1, exact=True)
    event(f"applied: {bool(outcome.applied('select'))}, gradient: {with_gradient}")
