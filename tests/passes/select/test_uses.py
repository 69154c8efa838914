"""Finding the positions that a program uses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bitwise import awkward, selects
from helpers import check, normal, rewrite
from jax import lax

import cliffless

N = 3000
VECTOR, MATRIX = awkward((N,)), awkward((6, N))
SMOOTH = normal(6, N)
ROWS = np.arange(6)


def both(x):
    return lax.sort_key_val(x, lax.iota(np.int32, N))


def order(x):
    return jnp.argsort(x)


OF_A_VECTOR = {
    "head": (lambda x: jnp.sort(x)[:7], 7),
    "tail": (lambda x: order(x)[-7:], 7),
    "middle": (lambda x: order(x)[1000:1010], 10),
    "strided": (lambda x: order(x)[5::100], 30),
    "one": (lambda x: order(x)[-2], 1),
    "both ends": (lambda x: (lambda v, i: (v[:3], i[-4:], i[1:5]))(*both(x)), 9),
    "reversed": (lambda x: order(x)[::-1][:5], 5),
    "reversed and strided": (lambda x: order(x)[::-7][2:6], 4),
    "descending argsort": (lambda x: jnp.argsort(x, descending=True)[:9], 9),
    "descending sort": (lambda x: jnp.sort(x, descending=True)[:9], 9),
    "top_k": (lambda x: lax.top_k(x, 50), 50),
    "last of top_k": (lambda x: lax.top_k(x, 2000)[0][-1], 1),
    "top_k of all": (lambda x: (lax.top_k(x, N)[1] + 1)[::-1][:100], 100),
    "elementwise": (lambda x: (order(x) * jnp.arange(N) % 7 > 2).astype(np.int8)[10:20], 10),
    "difference": (lambda x: jnp.diff(order(x))[:4], 5),
    "split axis": (lambda x: order(x).reshape(30, 100)[::10, :2], 6),
    "broadcast": (lambda x: (order(x)[None] + jnp.arange(3)[:, None]).T[:4], 4),
    "split": (lambda x: jnp.split(order(x), [10, 20])[1], 10),
    "unstack": (lambda x: jnp.unstack(order(x).reshape(100, 30))[3], 30),
    "concatenate": (lambda x: jnp.concatenate([jnp.arange(5), order(x), jnp.arange(5)])[2:9], 4),
    "stack": (lambda x: jnp.stack([order(x), jnp.arange(N)], 1)[:3], 3),
    "constant gather": (lambda x: order(x)[np.array([5, -1, 70, 5])], 3),
    "take out of range": (lambda x: jnp.take(jnp.sort(x), jnp.array([1, 2 * N, -2 * N])), 3),
    "take of a range": (lambda x: jnp.take(order(x), jnp.arange(8) * 2), 8),
    "permutation applied": (lambda x: jnp.arange(3 * N).reshape(N, 3)[order(x)][:6], 6),
    "nested jits": (lambda x: jax.jit(lambda s: s[:4])(jax.jit(lambda y: order(y) + 1)(x)), 4),
    "remat": (lambda x: jax.checkpoint(order)(x)[:4], 4),
    "partition": (lambda x: jnp.partition(x, 900)[900], 1),
    "beyond a partition": (lambda x: jnp.partition(x, 900)[-3:], 3),
    "argpartition": (lambda x: jnp.argpartition(x, 20)[:20], 20),
    "end of an argpartition": (lambda x: jnp.argpartition(x, -10)[-10:], 10),
    "an empty slice too": (lambda x: (lambda s: jnp.concatenate([s[:0], s[:3]]))(order(x)), 3),
    "lexsort": (lambda x: jnp.lexsort((x, x[::-1]))[:11], 11),
}
OF_A_MATRIX = {
    "columns": (lambda x: order(x)[:, :5], 5),
    "leading axis": (lambda x: jnp.argsort(x.T, axis=0)[:5], 5),
    "middle axis": (lambda x: jnp.argsort(x.reshape(3, 2, N).swapaxes(1, 2), axis=1)[:, -5:], 5),
    "flattened": (lambda x: jnp.argsort(x, axis=None)[:5], 5),
    "transposed": (lambda x: order(x).T[3:6, 1], 3),
    "a row first": (lambda x: order(x)[2][:5], 5),
    "rows gathered first": (lambda x: order(x)[np.array([4, 0, 4])][:, :5], 5),
    "rows regrouped": (lambda x: order(x).reshape(2, 3, N)[..., :5], 5),
    "merged axes": (lambda x: order(x).ravel()[N - 2 : N + 3], 5),
    "take_along_axis": (lambda x: jnp.take_along_axis(x[::-1], order(x), 1)[:, :5], 5),
    "iota joined": (lambda x: x[jnp.arange(6)[:, None], order(x)][:, :5], 5),
    "a constant per row": (lambda x: order(x)[ROWS, ROWS * 400], 1),
    "vmap": (lambda x: jax.vmap(lambda row: order(row)[:5])(x), 5),
    "partition": (lambda x: jnp.partition(x.T, 40, axis=0)[40], 1),
    "argpartition": (lambda x: jnp.argpartition(x.T, 9, axis=0)[:10], 10),
    "end of an argpartition": (lambda x: jnp.argpartition(x.reshape(2, 3, N), -4)[..., -4:], 4),
    "in a scan": (lambda x: lax.map(lambda row: order(row)[:5], x), 5),
    "in a cond": (
        lambda x: lax.cond(
            x[0, 0] > 1, lambda: order(x)[:, :2], lambda: ROWS[:, None] + jnp.zeros((6, 2), int)
        ),
        2,
    ),
}


@pytest.mark.parametrize("name", OF_A_VECTOR)
def test_uses_of_a_vector(name):
    fn, count = OF_A_VECTOR[name]
    assert f" {count} of 3,000 positions" in selects(fn, VECTOR)


@pytest.mark.parametrize("name", OF_A_MATRIX)
def test_uses_of_a_matrix(name):
    fn, count = OF_A_MATRIX[name]
    assert f"used at {count} of" in selects(fn, MATRIX)


AT_RUN_TIME = {
    "index": lambda x, i: order(x)[:, i[0]],
    "indices": lambda x, i: order(x)[:, i],
    "filled": lambda x, i: jnp.take(jnp.sort(x), i, axis=1),
    "clipped": lambda x, i: jnp.take(order(x), i.astype(np.uint32), axis=1, mode="clip"),
    "narrow type": lambda x, i: lax.dynamic_slice_in_dim(order(x), i[1].astype(np.uint8), 300, 1),
    "window": lambda x, i: lax.dynamic_slice(order(x), (i[1], i[2]), (2, 9)),
    "per row": lambda x, i: jnp.take_along_axis(order(x), i[:, None], 1),
    "per row, iota joined": lambda x, i: order(x)[jnp.arange(6), i],
    "window per row": lambda x, i: jax.vmap(lax.dynamic_slice, (0, 0, None))(
        order(x), i[:, None], (4,)
    ),
    "through views": lambda x, i: jnp.take_along_axis((order(x)[:, 9::2] * 2).T[::-1], i[None], 0),
    "through a gather": lambda x, i: jnp.take_along_axis(x[::-1], order(x), 1)[:, i],
    "through a reshape": lambda x, i: order(x).reshape(3, 2, N)[:, :, i],
    "through a stack": lambda x, i: (lambda s: jnp.stack([s, s + 1]))(order(x))[:, :, i],
    "with fixed ones": lambda x, i: (lambda s: (s[:, :3], s[:, i], s[ROWS, i]))(order(x)),
    "bounded": lambda x, i: order(x)[:, jnp.clip(i, 0, 3)],
}


@pytest.mark.parametrize("name", AT_RUN_TIME)
def test_positions_known_only_at_run_time(name):
    selects(AT_RUN_TIME[name], MATRIX, np.array([7, -3, N + 5, 1499, -2 * N, 7], np.int32))


def with_gaps(x):
    x = np.where(normal(*x.shape, seed=1) > 1, np.nan, x)
    x[..., 0], x[0] = np.nan, np.nan
    return x


@pytest.mark.parametrize(
    "fn",
    [
        jnp.median,
        lambda x: jnp.median(x, axis=1, keepdims=True),
        lambda x: jnp.quantile(x, jnp.array([0, 0.31, 1]), axis=1, method="nearest"),
        lambda x: jnp.percentile(x.reshape(2, 3, N), 99.9, axis=(0, 2), method="lower"),
        lambda x: jnp.nanmedian(x, axis=0),
        lambda x: jnp.nanmedian(x),
        lambda x: jnp.nanquantile(x, 0.3, axis=1, method="inverted_cdf"),
        lambda x: jnp.nanquantile(x, jnp.array([0.9, 0.1]), axis=1, method="higher"),
        lambda x: jnp.nanpercentile(x, 30, axis=0, keepdims=True, method="midpoint"),
    ],
)
def test_order_statistics(fn):
    selects(fn, SMOOTH)
    selects(fn, with_gaps(SMOOTH))


def test_an_interpolated_quantile_given_at_run_time():
    def fn(x, q):
        return jnp.quantile(x, q, axis=1), jnp.nanquantile(x, q, axis=0)

    assert len(check(fn, SMOOTH, np.float32([0.7, 0.2, 1.5, np.nan])).applied("select")) == 2


def test_a_count_of_numbers_that_rounds_is_summed_as_stock_sums_it():
    def fn(x):
        ordered = jnp.sort(x)
        return ordered[:, 0], lax.reduce_sum((~jnp.isnan(ordered)).astype(np.float16), (1,))

    selects(fn, with_gaps(SMOOTH))


GRADIENTS = {
    "head": lambda x: (jnp.sort(x)[:, :5] ** 2).sum(),
    "descending": lambda x: jnp.sin(jnp.sort(x, descending=True)[:, 3:40:9]).sum(),
    "scaled": lambda x: (2 * jnp.sort(x.T, axis=0) / 3)[-2].sum(),
    "two slices": lambda x: (lambda s: (s[:, :3] * s[:, -3:]).sum() + s[2, 1])(jnp.sort(x)),
    "split": lambda x: (jnp.split(jnp.sort(x), [4], axis=1)[0] ** 3).sum(),
    "gather": lambda x: (jnp.sort(x)[:, np.array([3, 3, 900])] ** 2).sum(),
    "window": lambda x: lax.dynamic_slice_in_dim(jnp.sort(x), jnp.argmax(x[0]), 3, 1).prod(),
    "top_k": lambda x: jax.nn.logsumexp(lax.top_k(x, 8)[0]),
    "last of top_k": lambda x: lax.top_k(x, N)[0][:, -1].prod(),
    "payload": lambda x: (lax.sort_key_val(x, jnp.cos(x))[1][:, :4] ** 2).sum(),
    "permutation applied": lambda x: (jnp.take_along_axis(x, order(x), 1)[:, :4] ** 2).sum(),
    "partition": lambda x: (jnp.partition(x, 1700)[:, 1700] ** 2).sum(),
    "median": lambda x: jnp.median(x[:, 1:], axis=1).prod() + jnp.median(x),
    "quantiles": lambda x: jnp.quantile(x, jnp.array([0.25, 0.25, 0.8]), axis=1).prod(),
    "nanmedian": lambda x: (jnp.nanmedian(x.T, axis=0) ** 2).sum(),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients(name):
    outcome = check(jax.value_and_grad(GRADIENTS[name]), SMOOTH)
    assert outcome.applied("select")
    assert not outcome.causes("select")


def test_a_gradient_follows_the_order_of_ties():
    selects(jax.grad(lambda x: jnp.sort(x)[:, 700:705].sum()), awkward((6, N), pattern="ties"))


def test_forward_mode():
    selects(lambda x: jax.jvp(lambda y: jnp.sort(y)[:, :4], (x,), (x[::-1],)), SMOOTH)


def test_transformations_outside_the_jit():
    def fn(x):
        return (jnp.sort(x)[:5] ** 2).sum()

    ours, stock = (jax.vmap(jax.grad(jit(fn))) for jit in (cliffless.jit, jax.jit))
    np.testing.assert_array_equal(ours(SMOOTH), stock(SMOOTH))
    assert "stablehlo.sort" not in jax.jit(jax.vmap(cliffless.jit(fn))).lower(SMOOTH).as_text()


def test_a_python_loop_over_the_first_entries_is_rolled_and_still_selected():
    def fn(x):
        ordered = jnp.sort(x)
        return jnp.stack([ordered[i] * ordered[i + 1] for i in range(60)])

    outcome = check(fn, SMOOTH[0], exact=True)
    assert outcome.applied("reroll")
    assert " 61 of 3,000" in outcome.applied("select")[0].detail


def test_a_sort_of_a_selection():
    def fn(x):
        nearest = order(x)[:, :1200]
        return jnp.sort(nearest)[:, 600]

    assert selects(fn, MATRIX).count("`sort`") == 2


@pytest.mark.applies("select")
@pytest.mark.parametrize("disable", [(), "kernel"])
def test_a_second_run_changes_nothing(disable):
    disable = [disable] if disable else []
    once = rewrite(jax.make_jaxpr(lambda x: order(x)[:, :2])(MATRIX), disable=disable)
    assert rewrite(once, disable=disable) is once


def test_the_finding_has_the_line_of_the_sort():
    (finding,) = cliffless.explain(lambda x: jax.jit(order)(x)[:3])(VECTOR).findings
    assert finding.source == f"{__file__}:{order.__code__.co_firstlineno + 1}"


def test_effects_keep_their_order():
    heard = []

    def fn(x, i):
        ordered = order(x)
        jax.debug.callback(lambda v: heard.append(("first", int(v))), ordered[0], ordered=True)
        jax.debug.callback(lambda: heard.append("second"), ordered=True)
        return ordered[i * 2]

    assert cliffless.explain(fn)(VECTOR, 3).findings[0].applied
    assert cliffless.jit(fn)(VECTOR, 3) == order(VECTOR)[6]
    jax.effects_barrier()
    assert heard == [("first", order(VECTOR)[0]), "second"]
