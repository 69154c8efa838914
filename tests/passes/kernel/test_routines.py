"""LAPACK, sorts, selections and long running totals inside a CPU kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import ALONG_ARRAYS, CPU, fires, forced, whatever_xla_takes
from helpers import assert_same, check, explained, normal
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.lax import linalg

from cliffless.codegen.cpu import host


def mapped(step, *sequences, backend=ALONG_ARRAYS, **options):
    outcome = fires(
        backend, lambda *rows: lax.map(lambda row: step(*row), rows), *sequences, **options
    )
    assert "custom_call @lapack" not in outcome.lowered.as_text()
    return outcome


def matrices(*shape, dtype=np.float32):
    a = normal(8, *shape) + (1j * normal(8, *shape, seed=1) if np.dtype(dtype).kind == "c" else 0)
    return a.astype(dtype)


def solves(a):
    square = a[..., :14, :14]
    flags = [{}, {"lower": True, "transpose_a": True}, {"conjugate_a": True, "unit_diagonal": True}]
    left = [linalg.triangular_solve(square, a[..., :14, :3], left_side=True, **f) for f in flags]
    return left, linalg.triangular_solve(
        square, a[..., :2, :14], conjugate_a=True, transpose_a=True
    )


ROUTINES = {
    "lu": linalg.lu,
    "cholesky": lambda a: linalg.cholesky(a[..., :14, :] + 99 * jnp.eye(14, dtype=a.dtype)),
    "triangular_solve": solves,
    "qr": lambda a: (jnp.linalg.qr(a), jnp.linalg.qr(a.mT, "complete")),
    "eigh": lambda a: [linalg.eigh(a[..., :5, :5], lower=lower) for lower in (True, False)],
    "svd": lambda a: (linalg.svd(a), linalg.svd(a.mT, full_matrices=False), jnp.linalg.svdvals(a)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64])
@pytest.mark.parametrize("name", ROUTINES)
def test_lapack_gives_stocks_bits(name, dtype, x64):
    mapped(ROUTINES[name], matrices(2, 15, 14, dtype=dtype), exact=True)


def test_a_failure_is_nan_as_in_stock():
    a = matrices(14, 14)
    a[1] = np.nan
    mapped(lambda a: (linalg.cholesky(a), linalg.eigh(a)[1], linalg.lu(a)[0]), a, exact=True)


def test_members_call_lapack_on_threads_but_not_for_large_matrices():
    def fn(a):
        return lax.fori_loop(0, 40, lambda _, a: a + jnp.linalg.eigvalsh(a) / 99, a)

    for side, is_threaded in ((6, True), (70, False)):
        with whatever_xla_takes(), forced(ALONG_ARRAYS):
            (finding,) = explained(jax.vmap(fn), normal(40, side, side)).applied("kernel")
        assert ("thread pool" in finding.detail) == is_threaded
    with whatever_xla_takes():
        fires(ALONG_ARRAYS, jax.vmap(fn), normal(40, 6, 6) + 9 * np.diag(np.arange(6.0)))


def test_the_gradient_through_factorisations(x64):
    def loss(a):
        def step(total, a):
            spread = a @ a.T + jnp.eye(13)
            parts = (
                jnp.linalg.solve(spread, a[0]),
                jnp.linalg.eigvalsh(spread),
                jnp.linalg.qr(a[:, :3])[1],
            )
            return total + sum(part.sum() for part in parts) / 99, None

        return lax.scan(step, 0.0, a)[0]

    fires(ALONG_ARRAYS, jax.grad(loss), matrices(13, 13, dtype=np.float64))


@pytest.mark.parametrize("shape", [(1, 1), (4, 4), (3, 7), (40, 4), (2, 9, 5)])
@pytest.mark.parametrize("backend", CPU)
def test_a_small_qr_is_written_in_line(backend, shape, x64):
    def step(a):
        return jnp.linalg.qr(a), jnp.linalg.qr(a[..., :9, :], "complete"), jnp.linalg.qr(a, "raw")

    mapped(step, matrices(*shape, dtype=np.float64), backend=backend)


def test_a_small_qr_of_awkward_matrices():
    a = matrices(6, 3)
    a[0], a[1, :, 0], a[2, 1:, 0], a[3] = 0, 0, 0, np.triu(a[3])
    scales = np.array([1, 1, 1, 1, 1e30, 1e-30, 1e15, 1e-15], np.float32)
    mapped(lambda a, s: (lambda q, r: (q, r / s))(*jnp.linalg.qr(a * s)), a, scales)


@pytest.mark.parametrize("left", [True, False])
@pytest.mark.parametrize("side", [3, 14])
def test_products_with_the_orthogonal_factor(side, left, x64):
    def step(a, c):
        reflectors, taus = jnp.linalg.qr(a, "raw")
        c = c if left else c.T
        return [linalg.ormqr(reflectors.T, taus, c, left=left, transpose=t) for t in (True, False)]

    mapped(step, matrices(16, side, dtype=np.float64), matrices(16, 2, dtype=np.float64))


def test_an_algorithm_of_the_users_choice_is_declined():
    def fn(a):
        return lax.map(lambda a: linalg.svd(a, algorithm=linalg.SvdAlgorithm.QR), a)

    assert check(fn, matrices(5, 5)).causes("kernel") == {"primitive"}


AWKWARD = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1e-40, -1e-40, 1.0, -2.0]


@given(
    length=st.sampled_from([2, 17, 31, 32, 33, 64, 65, 200, 333]),
    dtype=st.sampled_from([np.float32, np.float64, jnp.bfloat16, np.int32, np.int64, np.uint8]),
    axis=st.integers(0, 1),
    seed=st.integers(0, 9),
)
def test_random_sorts(length, dtype, axis, seed):
    rng = np.random.default_rng(seed)
    x = (9 * rng.standard_normal((8, 2, length))).round(1)
    if jnp.issubdtype(dtype, jnp.floating):
        x = np.where(rng.random(x.shape) < 0.3, rng.choice(AWKWARD, x.shape), x)

    def step(x):
        x = x if axis else x.T
        ordered = jnp.sort(x, axis), jnp.argsort(x, axis), jnp.lexsort([x, x > 1], axis)
        return ordered, lax.top_k(x, 2, axis=axis)

    with jax.enable_x64(True):
        mapped(
            step, x.astype(int if np.dtype(dtype).kind == "u" else dtype).astype(dtype), exact=True
        )


def test_a_sort_with_narrower_vectors(monkeypatch):
    own = host.host()
    monkeypatch.setattr(host, "_own_cpu", lambda: host.Host(own.triple, own.cpu, own.features, 16))
    limits = np.iinfo(np.int32)
    x = np.random.default_rng(0).choice([limits.min, limits.max, 0, 5], (8, 77)).astype(np.int32)
    mapped(lambda x: (jnp.sort(x), jnp.argsort(x)), x)


def test_a_sort_under_grad_and_vmap():
    def loss(h, xs):
        return lax.scan(lambda h, x: (jnp.sort(h - x) / 2, None), h, xs)[0][::3].sum()

    fires(ALONG_ARRAYS, jax.vmap(jax.grad(loss), (0, None)), normal(3, 40), normal(9, 40))


@pytest.mark.parametrize(
    "select",
    [lambda x: lax.top_k(x, 4)[0], jnp.median, lambda x: lax.top_k(x, 4)[0] + jnp.median(x * x)],
    ids=["top_k", "median", "both"],
)
def test_a_kernel_calls_a_selection(select):
    def fn(x):
        return lax.fori_loop(0, 9, lambda _, x: x[::-1] - select(x).sum() / 8, x)

    assert fires(ALONG_ARRAYS, fn, normal(5001)).applied("select")


@pytest.mark.parametrize("length", [257, 1000, 70_001])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_running_total_is_as_accurate_as_stocks(length, reverse):
    def fn(xs):
        return lax.map(lambda x: (lax.cumsum(x, 1, reverse), x.sum(1), x.T.sum(0)), xs)

    xs = np.random.default_rng(0).random((8, 2, length), np.float32)
    exact = np.cumsum(xs[..., :: -1 if reverse else 1], -1, float)[..., :: -1 if reverse else 1]
    ours, stock = fires(ALONG_ARRAYS, fn, xs).compiled(xs), jax.jit(fn)(xs)
    for got, want, truth in zip(ours, stock, (exact, *[exact.max(-1)] * 2), strict=True):
        assert abs(got / truth - 1).max() <= max(2 * abs(want / truth - 1).max(), 2.5e-7)


def test_a_long_running_product():
    with forced(ALONG_ARRAYS):
        outcome = check(lambda xs: lax.map(jnp.cumprod, xs), xs := 1 + normal(8, 300, 2) / 99)
    assert outcome.applied("kernel")
    assert_same(outcome.compiled(xs)[0], jnp.cumprod(xs[0]))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_each_shard_calls_routines_for_its_own_members(kind):
    def fn(a):
        def step(_, a):
            sizes = abs(jnp.linalg.qr(a, "raw")[0]).sum(-1) + jnp.linalg.eigvalsh(a)
            return a + lax.optimization_barrier(sizes)[..., None] / 99

        return lax.fori_loop(0, 9, step, a)

    mesh = jax.make_mesh((2,), ("members",), axis_types=(kind,))
    a = jax.device_put(normal(8, 5, 5), jax.NamedSharding(mesh, jax.P("members")))
    with jax.set_mesh(mesh):
        assert "2 shards" in fires(ALONG_ARRAYS, fn, a).applied("kernel")[0].detail
