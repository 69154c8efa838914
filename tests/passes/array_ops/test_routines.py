"""Sorts, running totals, compaction and membership."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bitwise import INTEGERS, PATTERNS, assert_same_bits, awkward, cures
from helpers import check, normal
from hypothesis import given
from hypothesis import strategies as st
from jax import grad, lax, vmap

from cliffless.codegen.algorithms import phases
from cliffless.codegen.cpu import host

pytestmark = pytest.mark.usefixtures("everything_is_slow")

FLOATS = ["float32", "float64", "bfloat16"]


def arrays(data, shape, dtypes, axis=-1):
    dtype, pattern = (data.draw(st.sampled_from(each)) for each in (dtypes, PATTERNS))
    return awkward(shape, dtype, pattern, data.draw(st.integers(0, 99)), axis)


def has_stocks_bits(fn, *args):
    assert_same_bits(cures(fn, *args, exact=True).compiled(*args), jax.jit(fn)(*args))


@pytest.fixture(params=["own", "avx2"])
def each_width(request, monkeypatch):
    if request.param == "avx2" and (own := host.host()).vector_bytes == 64:
        monkeypatch.setattr(host, "_own_cpu", lambda: host.Host(own.triple, "x86-64-v3", "", 32))


SORTS = {
    "values": lambda x, y, axis: jnp.sort(x, axis),
    "in place": lambda x, y, axis: jnp.sort(x, axis, descending=True),
    "order": lambda x, y, axis: jnp.argsort(x, axis),
    "descending": lambda x, y, axis: jnp.argsort(x, axis, descending=True),
    "payload": lambda x, y, axis: lax.sort_key_val(x, y, axis),
    "payload in place": lambda x, y, axis: lax.sort_key_val(x[::-1], y[::-1], axis),
    "two keys": lambda x, y, axis: lax.sort((x, y, x), axis, num_keys=2),
}


@pytest.mark.usefixtures("each_width", "x64")
@given(st.data())
def test_random_sorts(data):
    length = data.draw(st.sampled_from([17, 33, 64, 129, 200, 256, 1000, 5001]))
    shape, axis = data.draw(
        st.sampled_from([((length,), 0), ((3, length), 1), ((2, length, 3), 1)])
    )
    x, y = (arrays(data, shape, [*FLOATS, *FLOATS, *INTEGERS, "bool"], axis) for _ in range(2))
    sort = SORTS[data.draw(st.sampled_from(list(SORTS)))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(phases, "_ENTRIES_PER_THREAD", data.draw(st.sampled_from([16, 2**15])))
        has_stocks_bits(lambda x, y: sort(x, y, axis), x, y)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_long_row_that_threads_share(pattern):
    has_stocks_bits(lambda x: (jnp.sort(x), jnp.argsort(x)), awkward((40_001,), "float32", pattern))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.unique(
            x.round(1), size=70, fill_value=9, return_inverse=True, return_counts=True
        ),
        lambda x: jax.random.permutation(jax.random.key(1), x),
        lambda x: lax.top_k(x.round(1).reshape(3, -1), 400),
        lambda x: jnp.sort(x.round(1).reshape(-1, 5)),
        lambda x: vmap(jnp.argsort, 1)(x.round(1).reshape(-1, 3)),
        lambda x: lax.sort_key_val(x, x + 1j),
        grad(lambda x: jnp.sort(x) @ jnp.arange(1500.0)),
    ],
)
def test_what_is_made_of_sorts(fn):
    cures(fn, normal(1500), exact=True)


@pytest.mark.usefixtures("x64")
@given(st.data())
def test_random_running_totals(data):
    shape = data.draw(
        st.sampled_from([(1003,), (64,), (3, 41), (41, 3), (2, 35, 150), (40, 1100), (50, 7)])
    )
    axis, reverse = data.draw(st.integers(0, len(shape) - 1)), data.draw(st.booleans())
    total = data.draw(st.sampled_from([lax.cumsum, lax.cumprod, lax.cummax, lax.cummin]))
    x = arrays(data, shape, ["float32", "float64", *INTEGERS], axis)
    if x.dtype.kind == "f":  # which float overflows first depends on the order
        x = np.where(np.isfinite(x) & (x != 0), np.copysign(1, x), x)
    check(lambda x: total(x[::-1], axis, reverse), x)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.cumsum(x + 1j * x[::-1], 1),
        lambda x: lax.cumlogsumexp(jnp.where(x > 1, -jnp.inf, x), 1),
        lambda x: lax.cumlogsumexp(x.at[1, 50].set(jnp.inf), 1, reverse=True),
        grad(lambda x: jnp.tanh(jnp.cumsum(x / 9, 1)).sum()),
        vmap(jnp.cumsum),
    ],
)
def test_running_totals(fn):
    cures(fn, normal(3, 101))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(200_000,), (50_000, 4)])
def test_a_long_sum_is_as_accurate_as_stocks(dtype, shape, x64):
    x = 1 + normal(*shape, dtype=dtype) / 3
    exact = np.cumsum(x.astype(np.longdouble), 0)
    ours, stock = cures(lambda x: x.cumsum(0), x).compiled(x), jax.jit(lambda x: x.cumsum(0))(x)
    assert np.abs(np.asarray(ours) - exact).max() <= np.abs(np.asarray(stock) - exact).max()


@pytest.mark.usefixtures("each_width")
@given(st.data())
def test_random_compactions(data):
    shape = data.draw(st.sampled_from([(7,), (1000,), (1003,), (30, 41)]))
    size, limit = (
        data.draw(st.sampled_from([1, 16, 100, 2000])),
        data.draw(st.sampled_from([-9, 0, 2, 9])),
    )
    compact = data.draw(
        st.sampled_from(
            [
                lambda x: jnp.nonzero(x > limit, size=size),
                lambda x: jnp.where(x > limit, size=size, fill_value=-1),
                lambda x: jnp.argwhere(x * (x > limit), size=size),
                lambda x: vmap(lambda x: jnp.flatnonzero(x > limit, size=size))(jnp.stack([x, -x])),
            ]
        )
    )
    with jax.enable_x64(data.draw(st.booleans())):
        assert "scatter" not in cures(compact, normal(*shape)).lowered.as_text()


@pytest.mark.parametrize(
    "fn",
    [
        lambda m: jnp.cumsum(jnp.bincount(jnp.cumsum(m * 2), length=50)),
        lambda m: jnp.cumsum(jnp.ones(50, int).at[jnp.cumsum(m)].add(1)),
        lambda m: jnp.cumsum(jnp.zeros(50, int).at[jnp.cumsum(m)].add(2)),
        lambda m: jnp.cumsum(jnp.zeros(50, int).at[jnp.cumsum(m)].add(1, mode="clip")),
        lambda m: jnp.cumsum(jnp.zeros(50, int).at[jnp.cumsum(m) - 1].add(1)),
        lambda m: lax.cumsum(jnp.bincount(jnp.cumsum(m), length=50), reverse=True),
    ],
)
def test_what_only_resembles_a_compaction(fn):
    assert not any("positions" in each.detail for each in check(fn, normal(500) > 0).findings)


@pytest.mark.usefixtures("x64")
@given(st.data())
def test_random_memberships(data):
    dtype = [data.draw(st.sampled_from(["float32", "float64", *INTEGERS]))]
    values, listed = arrays(data, (7, 100), dtype), arrays(data, (7, 520), dtype)
    invert, disable = data.draw(st.booleans()), data.draw(st.sampled_from([(), "kernel"]))
    is_in = data.draw(
        st.sampled_from(
            [
                lambda x, y: jnp.isin(x, y, invert=invert),
                vmap(lambda x, y: jnp.isin(x, y, invert=invert)),
                lambda x, y: vmap(jnp.isin, (0, None))(x, y),
                lambda x, y: (y[0, :, None] == x[0]).any(0),
            ]
        )
    )
    assert "looked up" in cures(is_in, values, listed, disable=disable).findings[0].detail


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: (x[:, None] == y).all(1),
        lambda x, y: (x[:, None] != y).any(1),
        lambda x, y: (x[:, None] == y).any(),
        lambda x, y: (x[:, None] + y == y).any(1),
        lambda x, y: (x[:, None, None] == y.reshape(2, -1)).any(2),
    ],
)
def test_what_only_resembles_a_membership(fn):
    x, y = (np.round(30 * normal(size)).astype(np.int32) for size in (100, 200))
    assert not any("looked up" in each.detail for each in check(fn, x, y).findings)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_search_without_a_kernel(pattern):
    x = awkward((2, 1031), "float32", pattern)
    x[1] = np.where(x[1] == x[1], x[1], 0)
    outcome = cures(lambda x: (x.argmax(1), x.T.argmin(0), x.argmax()), x, disable="kernel")
    assert "custom_call" not in outcome.lowered.as_text()
