"""Each kind of operation in a general loop, in each layout, against stock JAX."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import fires, on_each_backend
from helpers import normal
from jax import lax

from cliffless.codegen.ir import BFLOAT16

pytestmark = [on_each_backend, pytest.mark.on_device]

STEPS, LANES = 9, 3


def each_step(backend, step, *rows, lanes=LANES, **options):
    """`step` on each row of each lane, in a loop that no elementwise kernel takes."""

    def loop(*sequences):
        def advance(count, row):
            return count[::-1] + 1, step(*row)

        return lax.scan(
            advance, jnp.arange(2) + jnp.zeros_like(sequences[0].ravel()[0], int), sequences
        )

    return fires(backend, jax.vmap(loop), *(row(lanes, STEPS) for row in rows), **options)


def floats(*shape, dtype=np.float32):
    return lambda *leading: normal(*leading, *shape).astype(dtype)


def whole(*shape, dtype=np.int32, low=-9, high=9):
    return lambda *leading: (
        np.random.default_rng(shape).integers(low, high, (*leading, *shape)).astype(dtype)
    )


def awkward(*shape, dtype=np.float32):
    values = np.array(
        [np.nan, np.inf, -np.inf, 0, -0.0, 1, 1, -2, -2, 3, 3, 0, -0.0, 5, 5, 7], dtype
    )
    return lambda *leading: np.random.default_rng(shape).choice(values, (*leading, *shape))


@pytest.mark.parametrize("shape", [(2, 3), (5, 37), (130, 2)], ids=str)
def test_sums_and_products(backend, shape):
    def step(x):
        return [f(x / 4 + 1, axis) for f in (jnp.mean, jnp.max) for axis in (0, 1, None)], x[
            :2, :2
        ].prod()

    each_step(backend, step, floats(*shape))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, bool], ids=lambda t: t.__name__)
def test_reductions_of_whole_numbers(backend, dtype):
    reducers = [lax.reduce_max, lax.reduce_min, lax.reduce_and, lax.reduce_or, lax.reduce_xor]
    reducers += [lax.reduce_sum, lax.reduce_prod] * (dtype is not bool)
    each_step(backend, lambda x: [f(x, (1,)) for f in reducers], whole(2, 19, dtype=dtype))


@pytest.mark.parametrize(
    "dtype", [np.float32, np.float64, BFLOAT16], ids=lambda t: np.dtype(t).name
)
def test_extremes_with_nans_ties_and_signed_zeros(backend, dtype, x64):
    def step(x):
        return [f(x, axis) for f in (jnp.max, jnp.min, jnp.argmax, jnp.argmin) for axis in (0, 1)]

    each_step(backend, step, awkward(3, 4, dtype=dtype), exact=True)


def test_running_totals(backend):
    def step(x, n):
        totals = [lax.cumsum(x, 1), lax.cumprod(x, 0, reverse=True), lax.cumsum(n, 0, reverse=True)]
        return *totals, lax.cummax(x, 1, reverse=True), lax.cummin(n, 0)

    each_step(backend, step, floats(3, 11), whole(12))


@pytest.mark.parametrize(
    ("rule", "left", "right"),
    [
        ("ij,jk->ik", (4, 4), (4, 4)),
        ("ij,j->i", (19, 33), (33,)),
        ("i,ij->j", (33,), (33, 50)),
        ("i,i->", (200,), (200,)),
        ("bij,bkj->bki", (2, 3, 5), (2, 4, 5)),
        ("ijk,kjl->il", (3, 2, 5), (5, 2, 18)),
        ("i,j->ij", (3,), (17,)),
        ("bik,bjk->bji", (2, 3, 1), (2, 5, 1)),
        ("ji,jk->ik", (9, 32), (9, 16)),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_products(backend, rule, left, right):
    weights = whole(*left)()

    def step(x, y):
        return jnp.einsum(rule, x, y), jnp.einsum(rule, weights, y)

    each_step(backend, step, whole(*left), whole(*right))


@pytest.mark.parametrize(
    "dtype", [np.float64, np.complex64, BFLOAT16], ids=lambda t: np.dtype(t).name
)
def test_products_of_other_types(backend, dtype, x64):
    each_step(
        backend,
        lambda x: (x * (1 + 1j if dtype is np.complex64 else 1)) @ x.T,
        floats(3, 10, dtype=dtype),
    )


def test_views_and_joins(backend):
    def step(x):
        a, b = jnp.split(x, 2, axis=1)
        return (
            jnp.concatenate([b, a[::-1], x[:, 1::3]], 1).T.reshape(-1),
            jnp.stack([a, -b], 1).reshape(6, 3)[1:],
            lax.reshape(x, (2, 9), (1, 0)),
            jnp.tile(a, (2, 1)) + jnp.arange(3),
            jnp.roll(x, 2, 1) * jnp.eye(3, 6, dtype=int),
            [*x],
        )

    each_step(backend, step, whole(3, 6))


def test_padding(backend):
    widths = [[(1, 2, 0), (0, 0, 0)], [(-1, 1, 1), (2, -3, 2)], [(0, 0, 0), (-4, 2, 0)]]
    each_step(backend, lambda x: [lax.pad(x, x[0, 0], each) for each in widths], whole(3, 4))


EXTREME = np.array([0, 1, 3, 4, 5, -1, -5, -6, 2**31 - 1, -(2**31), 2, 100], np.int32)


def indices(*shape):
    return lambda *leading: np.random.default_rng(shape).choice(EXTREME, (*leading, *shape))


@pytest.mark.parametrize("mode", ["clip", "fill"])
def test_reads_out_of_range(backend, mode):
    def step(x, i):
        window = lax.dynamic_slice(x, (i[0], i[1]), (2, 3))
        return (
            window,
            x.at[i].get(mode=mode),
            x.at[i, i[::-1]].get(mode=mode),
            x.at[:, i[0]].get(mode=mode),
        )

    each_step(backend, step, floats(5, 4), indices(3), exact=True)


@pytest.mark.parametrize("mode", ["clip", "drop"])
def test_writes_out_of_range(backend, mode):
    def step(x, i):
        changes = [
            getattr(x.at[i], op)(x[:3] + 1, mode=mode) for op in ("add", "multiply", "min", "max")
        ]
        window = lax.dynamic_update_slice(x, -x[:2, :3], (i[0], i[1]))
        return (
            *changes,
            window,
            x.at[i[0], i[1]].set(7, mode=mode),
            x.at[:, i[2]].subtract(1, mode=mode),
        )

    each_step(backend, step, whole(5, 4), indices(3))


@pytest.mark.parametrize(
    "dtype", [np.int8, np.uint8, np.uint32, np.int64, np.uint64], ids=lambda t: t.__name__
)
def test_index_types(backend, dtype, x64):
    def step(x, i):
        return x[i], x.at[i].add(1), lax.dynamic_slice_in_dim(x, i[0], 2)

    each_step(backend, step, whole(7), lambda *leading: indices(2)(*leading).astype(dtype))


def test_small_sorts(backend):
    def step(x, n):
        return jnp.sort(x), jnp.argsort(x, descending=True), lax.sort((n, x), num_keys=1)

    each_step(backend, step, awkward(5), whole(5, low=0, high=3), exact=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=lambda t: t.__name__)
def test_maths(backend, dtype, x64):
    names = ["exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "erf", "erfc", "erf_inv", "cbrt"]
    names += ["tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "exp2"]
    names += ["lgamma", "sqrt", "rsqrt", "logistic"]

    def step(x, y):
        unary = [getattr(lax, name)(z) for name in names for z in (x / 3, y)]
        return unary, [f(x, y) for f in (lax.pow, lax.atan2, lax.rem, lax.nextafter)]

    each_step(backend, step, floats(dtype=dtype), awkward(dtype=dtype), lanes=8)


def test_whole_numbers_where_llvm_defines_nothing(backend):
    def step(a, b, x):
        shifts = [
            f(a, b) for f in (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
        ]
        casts = [(x * 1e9).astype(to) for to in (np.int8, np.int32, np.uint32)]
        return lax.div(a, b), lax.rem(a, b), shifts, casts, lax.clz(a), lax.population_count(a)

    each_step(
        backend,
        step,
        indices(4),
        lambda *leading: indices(5)(*leading)[..., :4],
        awkward(4),
        lanes=8,
    )


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128], ids=lambda t: t.__name__)
def test_complex_numbers(backend, dtype, x64):
    def step(parts):
        z, w = lax.complex(*parts[:2]), lax.complex(*parts[2:])
        return (
            z * w,
            z / w,
            z - w.conj(),
            abs(z),
            jnp.exp(z),
            z == w,
            z**2,
            jnp.where(z.real > 0, z, w).sum(),
        )

    each_step(backend, step, floats(4, 3, dtype=np.finfo(dtype).dtype))


def test_complex_division_by_special_values(backend):
    parts = [0, -0.0, 1, np.inf, np.nan]
    values = np.array(list(itertools.product(parts, repeat=4)), np.float32)

    def step(x):
        z = lax.complex(x[0], x[1]) / lax.complex(x[2], x[3])
        return z.real, z.imag, abs(lax.complex(x[0], x[1]))

    each_step(backend, step, lambda lanes, steps: np.resize(values, (lanes, steps, 4)), lanes=70)


@pytest.mark.parametrize("partitionable", [True, False])
@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_random_bits(backend, make, partitionable):
    def chain(key):
        def step(key, i):
            key, *others = jax.random.split(key, 3)
            bits = [jax.random.bits(others[0], (3,), t) for t in (np.uint8, np.uint32)]
            return key, (bits, jax.random.uniform(jax.random.fold_in(others[1], i)), make(i))

        return lax.scan(step, key, jnp.arange(STEPS))

    with jax.threefry_partitionable(partitionable):
        outcome = fires(backend, jax.vmap(chain), jax.random.split(make(3), LANES), exact=True)
    assert outcome.applied("small_ops")


def test_distributions(backend):
    def step(seed):
        key = jax.random.key(seed)
        chosen = jax.random.categorical(key, jnp.arange(3.0))
        return jax.random.normal(key, (2,)), jax.random.randint(key, (), 0, 10), chosen

    each_step(backend, step, whole())
