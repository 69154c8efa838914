"""Kernels without a loop: pairs, searches, windows, frames, counts and small problems."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bitwise import PATTERNS, awkward, cures
from helpers import check, normal
from hypothesis import given
from hypothesis import strategies as st
from jax import grad, lax, vmap

pytestmark = pytest.mark.usefixtures("everything_is_slow")


def squared_distances(a, b):
    return ((a[:, None] - b[None]) ** 2).sum(-1)


def forces(a, b):
    offset = b[None] - a[:, None]
    squared = (offset * offset).sum(-1, keepdims=True) + 1
    return (offset / (squared * jnp.sqrt(squared))).sum(1)


def energy(a, _):
    return (1 / (squared_distances(a, a) + jnp.eye(len(a)) + 1)).mean()


def separate_coordinates(a, b):
    dx, dy = a[:, None, 0] - b[:, 0], a[:, None, 1] - b[:, 1]
    weight = lax.rsqrt(dx * dx + dy * dy + 1)
    return (dx * weight).sum(1), (dy * weight).sum(1)


PAIRS = {
    "forces": forces,
    "distances": squared_distances,
    "nearest": lambda a, b: squared_distances(a, b).argmin(1),
    "closest pair": lambda a, b: squared_distances(a, b).argmin(),
    "rows and columns": lambda a, b: (lambda d: (d.min(0), d.min(1), d))(squared_distances(a, b)),
    "logsumexp": lambda a, b: jax.nn.logsumexp(-squared_distances(a, b), 1),
    "smoother": lambda a, b: jax.nn.softmax(-squared_distances(a, b)) @ b,
    "sinkhorn": lambda a, b: (lambda k: (k / k.sum(1, keepdims=True)).sum(0))(
        jnp.exp(-squared_distances(a, b) / 9)
    ),
    "count": lambda a, b: (a[:, None, 0] > b[:, 1]).sum(1),
    "gradient": jax.value_and_grad(energy),
    "computed points": lambda a, b: forces(*[jnp.tanh(a)[:, :2] * b[0, 0]] * 2),
    "coordinates": separate_coordinates,
    "double vmap": vmap(lambda p, b: vmap(lambda q: jnp.linalg.norm(p - q))(b).max(), (0, None)),
    "batch": lambda a, b: vmap(forces)(jnp.stack([a, -a]), jnp.stack([b, 2 * b])),
}


@pytest.mark.parametrize("name", PAIRS)
def test_all_pairs(name):
    cures(PAIRS[name], normal(83, 3), normal(70, 3))


STEPS = [
    lambda d, a, b: jnp.tanh(d),
    lambda d, a, b: d * a[:, :1] + b[:, 1],
    lambda d, a, b: d - d.max(1, keepdims=True),
    lambda d, a, b: d - d.mean(0),
    lambda d, a, b: d / (1 + jnp.abs(d).mean()),
    lambda d, a, b: d + d.T,
    lambda d, a, b: d[::-1] - jnp.roll(d, 1, 1),
    lambda d, a, b: jnp.pad(d[1:, 2:], ((0, 1), (1, 1)), constant_values=0.5),
    lambda d, a, b: jnp.where(jnp.tri(len(d), dtype=bool), d, 0),
    lambda d, a, b: d * jnp.cos(a[:, None, 2] + a[:, 0]),
    lambda d, a, b: jnp.cumsum(d, 1) / 9,
    lambda d, a, b: d + jnp.sort(d.min(1))[:, None],
    lambda d, a, b: d - jnp.take_along_axis(d, d.argmax(1, keepdims=True), 1),
    lambda d, a, b: d + (d @ b / 9).sum(1) + jnp.diagonal(d),
    lambda d, a, b: lax.reduce_window(d, 0.0, lax.add, (2, 3), (1, 1), "SAME") / 6,
]
ENDS = [jnp.mean, lambda d: d, lambda d: d.mean(0), lambda d: d.min(1), lambda d: d[3, 1:]]


@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.none() | st.sampled_from(ENDS)), max_size=4),
    st.booleans(),
)
def test_random_programs_on_pairs(steps, with_gradient):
    def program(a, b):
        d, results = squared_distances(a, b) / 9, []
        for step, end in steps:
            d = step(d, a, b)
            results += [end(d)] if end else []
        return d.mean(), results

    fn = jax.value_and_grad(program, has_aux=True) if with_gradient else program
    check(fn, normal(45, 3), normal(45, 3, seed=1))


def test_long_rows_of_pairs_are_read_from_a_transpose():
    assert "transpose" in cures(squared_distances, normal(83, 12), normal(70, 12)).lowered.as_text()


@given(st.data())
def test_random_searches(data):
    shape = data.draw(
        st.sampled_from([(1031,), (256,), (3, 700), (40, 130), (17, 5, 300), (600, 2)])
    )
    axis = data.draw(st.sampled_from([None, *range(len(shape))]))
    dtype = data.draw(st.sampled_from(["float32", "float64", "bfloat16", "int8", "uint32", "bool"]))
    x = awkward(shape, dtype, data.draw(st.sampled_from(PATTERNS)), data.draw(st.integers(0, 99)))
    if data.draw(st.booleans()):
        x = np.where(x == x, x, np.zeros_like(x))
    search = data.draw(st.sampled_from([jnp.argmax, jnp.argmin]))
    with jax.enable_x64(dtype == "float64"):
        assert not check(lambda x: search(x, axis), x).causes("array_ops") - {"dependency"}


@pytest.mark.parametrize("shape", [(10_000,), (200, 70), (30, 4, 100)])
def test_a_search_computes_its_operand_itself(shape):
    assert cures(lambda x: jnp.abs(x - 1).argmin(), normal(*shape)).temporary_bytes < 30_000


@pytest.mark.parametrize("reduce", [jnp.sum, jnp.any, jnp.all, lambda x: (x * 7).max()])
def test_long_counts(reduce):
    cures(lambda x: reduce(x > 2), normal(1000))


@st.composite
def windows(draw, rank):
    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    padding = tuple(zip(each(-1, 3), each(-1, 3), strict=True))
    return each(1, 4), each(1, 3), padding, each(1, 2), each(1, 2)


@given(st.data())
def test_random_convolutions(data):
    rank = data.draw(st.integers(1, 2))
    taps, strides, padding, base, gaps = data.draw(windows(rank))
    groups, inputs, outputs, batch = (data.draw(st.sampled_from([1, 1, 2, 3])) for _ in range(4))
    is_by_batch, spatial = data.draw(st.booleans()), "HW"[:rank]
    layout = data.draw(st.sampled_from([f"N{spatial}C", f"NC{spatial}", f"C{spatial}N"]))
    sizes = {
        "H": 13,
        "W": 37,
        "N": batch * groups**is_by_batch,
        "C": inputs * groups ** (not is_by_batch),
    }
    options = {"batch_group_count" if is_by_batch else "feature_group_count": groups}
    numbers = layout, f"{spatial}IO", layout

    def convolve(x, w):
        return lax.conv_general_dilated(x, w, strides, padding, base, gaps, numbers, **options)

    cures(convolve, normal(*map(sizes.get, layout)), normal(*taps, inputs, groups * outputs))


def depthwise(x, w, stride):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (stride,) * 2, "SAME", None, None, numbers, x.shape[-1])


@pytest.mark.parametrize("stride", [1, 2])
def test_the_gradients_of_a_depthwise_convolution(stride):
    gradients = grad(lambda x, w: jnp.tanh(depthwise(x, w, stride)).mean(), (0, 1))
    outcome = cures(gradients, normal(2, 9, 10, 20), normal(3, 3, 1, 20))
    assert "stablehlo.convolution" not in outcome.lowered.as_text()


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_a_batch_of_filters(dtype):
    x, taps = normal(3, 100).astype(dtype), normal(3, 40).astype(dtype)
    cures(vmap(lambda x, taps: jnp.convolve(x * x, taps / 40)), x, taps)


@given(st.data())
def test_random_poolings(data):
    taps, strides, padding, base, gaps = data.draw(windows(2))
    dtype, pattern = data.draw(
        st.sampled_from([("float32", "ties"), ("int8", "any bits"), ("uint32", "special")])
    )
    limits = np.iinfo(dtype) if "int" in dtype else None
    first, op = data.draw(
        st.sampled_from(
            [
                (0, lax.add),
                (limits.min if limits else -np.inf, lax.max),
                (limits.max if limits else np.inf, lax.min),
            ]
        )
    )
    options = taps, strides, padding, base, gaps
    x = awkward((19, 41), dtype, pattern)
    cures(lambda x: lax.reduce_window(x, np.array(first, dtype), op, *options), x, exact=True)


@given(st.data())
def test_random_gradients_of_pooling(data):
    taps, strides, *_ = data.draw(windows(2))
    padding = data.draw(st.sampled_from(["SAME", "VALID"]))
    first, op = data.draw(st.sampled_from([(-np.inf, lax.max), (np.inf, lax.min), (0.0, lax.add)]))
    x = awkward((11, 13, 17), "float32", data.draw(st.sampled_from(["ties", "special"])))

    def total(x):
        pooled = lax.reduce_window(x, first, op, (*taps, 1), (*strides, 1), padding)
        return (pooled * jnp.arange(pooled.size).reshape(pooled.shape)).sum()

    check(grad(total), x, exact=True)


@pytest.mark.applies("kernel")
def test_windows_in_a_loops_kernel(monkeypatch):
    def step(u, _):
        smooth = jnp.convolve(u, np.float32([0.25, 0.5, 0.25]), "same")
        return lax.reduce_window(smooth, -np.inf, lax.max, (2,), (1,), "SAME") * 0.9, u.argmax()

    check(vmap(lambda u: lax.scan(step, u, length=20)), normal(3, 150))


def by_slices(x, size, hop, start=0):
    starts = start + hop * jnp.arange((len(x) - start - size) // hop + 1)
    return vmap(lambda at: lax.dynamic_slice_in_dim(x, at, size))(starts)


def by_indices(x, size, hop, start=0, xp=jnp):
    return x[start + hop * xp.arange((len(x) - start - size) // hop + 1)[:, None] + xp.arange(size)]


def by_constants(*args):
    return by_indices(*args, xp=np)


@pytest.mark.parametrize("cut", [by_slices, by_indices, by_constants])
@pytest.mark.parametrize(
    ("shape", "size", "hop", "start"),
    [((700,), 40, 16, 0), ((701,), 32, 8, 5), ((300,), 20, 1, 0), ((400, 3), 9, 4, 2)],
)
def test_frames_and_their_gradient(cut, shape, size, hop, start):
    def loss(x):
        return jnp.log1p((cut(x, size, hop, start) ** 2).sum(1)).sum()

    assert "scatter" not in cures(jax.value_and_grad(loss), normal(*shape)).lowered.as_text()


def test_frames_that_are_clamped_stay_a_gather():
    def energies(x):
        return vmap(lambda at: lax.dynamic_slice_in_dim(x, at, 40))(jnp.arange(50) * 16).sum(1)

    assert "gather" in check(energies, normal(700)).lowered.as_text()


INDICES = np.random.default_rng(0).integers(-9, 19, (5003,), np.int32)


@pytest.mark.parametrize(
    "fn",
    [
        lambda i, _: jnp.bincount(i, length=12),
        lambda i, x: jnp.ones(12).at[i].add(x / 99),
        lambda i, x: jax.ops.segment_max(x, i, 25),
        lambda i, _: jnp.zeros(12, np.int8).at[i].min(i.astype(np.int8)),
        lambda _, x: jnp.histogram(jnp.where(x > 3, jnp.nan, x.round(1)), 10, (-2, 2))[0],
        lambda i, x: vmap(lambda i, x: jnp.bincount(i, x, length=30))(
            i[:5000].reshape(50, -1), x[:5000].reshape(50, -1)
        ),
        lambda i, x: vmap(lambda i, x: jnp.ones(30).at[i].mul(x))(
            i[:5000].reshape(500, -1), x[:5000].reshape(500, -1)
        ),
        lambda i, _: vmap(vmap(lambda i: jnp.bincount(i, length=4)))(i[:5000].reshape(50, -1, 2)),
        lambda i, _: vmap(lambda i: jnp.arange(7).at[i].add(i))(i[:5000].reshape(-1, 5)),
    ],
)
def test_counts(fn):
    cures(fn, INDICES, normal(5003))


def definite(side, dtype=np.float32):
    a = normal(37, side, side).astype(dtype)
    return a @ a.mT / side + np.eye(side, dtype=dtype)


@pytest.mark.parametrize(
    "fn",
    [
        jnp.linalg.solve,
        lambda a, b: jnp.linalg.inv(a[:, ::-1]),
        lambda a, b: jnp.linalg.cholesky(a),
        lambda a, b: jnp.linalg.slogdet(a)[1].sum(),
        lambda a, b: tuple(jnp.linalg.qr(a)),
        lambda a, b: jax.scipy.linalg.lu_factor(b @ b.mT + a),
        lambda a, b: vmap(jax.scipy.stats.multivariate_normal.logpdf)(b[..., 0], b[..., 1], a),
        grad(lambda a, b: jnp.tanh(jnp.linalg.solve(a, b)).sum(), (0, 1)),
    ],
)
@pytest.mark.parametrize("side", [3, 5])
def test_small_problems(fn, side):
    assert "lapack" not in cures(fn, definite(side), normal(37, side, 2)).lowered.as_text()


def test_a_failed_problem_spoils_no_other():
    a = definite(3)
    a[5], a[20, 0, 0] = -a[5], np.nan
    cures(jnp.linalg.cholesky, a)


@pytest.mark.parametrize(
    "sample",
    [
        lambda key, x: jax.random.gamma(key, x),
        lambda key, x: jax.random.loggamma(key, x[0, 0], (7, 9)),
        lambda key, x: vmap(jax.random.gamma)(jax.random.split(key, len(x)), x),
        lambda key, x: grad(lambda x: jax.random.gamma(key, x).mean())(x),
    ],
)
def test_gamma_has_stocks_bits(sample):
    cures(sample, jax.random.key(3), 0.3 + normal(20, 3) ** 2)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="a sample depends on all the others")
def test_poisson_has_stocks_bits():
    rates = np.float32([0, np.nan, 9.99, 10, *(12 * normal(96) ** 2)]).reshape(4, 25)
    cures(lambda key, x: jax.random.poisson(key, x), jax.random.key(3), rates)
