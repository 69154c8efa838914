"""Bodies that the generator rewrites: empty arrays, constants, short axes and single entries."""

import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import ALONG_ARRAYS, ALONG_LANES, fires, on_each_backend, on_the_host
from helpers import explained, normal
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from benchmarks import bodies, routines
from cliffless.codegen import ir
from cliffless.codegen.cpu import emitter
from cliffless.passes.kernel import cpu

pytestmark = pytest.mark.on_device


def kernel_of(fn, *args, **options):
    """The CPU kernel's statements, once its results have been checked."""
    with mock.patch.object(cpu, "routine_of", side_effect=emitter.routine_of) as spy:
        fires(ALONG_ARRAYS, fn, *args, **options)
    return list(ir.walk(spy.call_args.args[0].kernel.body))


def operations_in(statements):
    return [each.op for each in statements if isinstance(each, ir.Compute)]


@on_each_backend
def test_empty_arrays(backend):
    def fn(weights, xs, nothing):
        def step(carries, rows):
            (h, none), (x, u) = carries, rows
            noise = jax.random.normal(jax.random.key(0), (0,))
            h = h + weights @ u + u.sum() + jnp.concatenate([none, x]) + jnp.pad(u, (1, 2))
            h = (
                h.at[u.astype(int)].add(noise) * u.prod()
                + lax.scan(lambda c, y: (c + y, y), 0.0, u)[0]
            )
            return (h, none + noise), (h, jnp.outer(h, u), (u > 0).all())

        return lax.scan(step, (xs[0], nothing[0]), (xs, nothing))

    fires(backend, fn, normal(3, 0), normal(9, 3), normal(9, 0))


@on_the_host
def test_the_gradient_of_a_float_power_calls_no_library():
    def fn(x):
        return lax.fori_loop(0, 9, lambda _, x: x - jax.grad(lambda x: (x**2.0).sum())(x) / 9, x)

    assert "pow" not in operations_in(kernel_of(fn, normal(40)))


@on_the_host
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_remainders_are_exact(dtype, x64):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    edges = [0, -0.0, np.inf, np.nan, info.max, info.tiny, 4.6, 1, 3, 2.0**info.nmant, -9.2, 1e-30]
    y = np.concatenate([np.tile(edges, 12), rng.normal(size=4000)]).astype(dtype)
    near = y[144:] * rng.integers(-(2**12), 2**12, 4000).astype(dtype) ** rng.integers(0, 3, 4000)
    near = np.nextafter(near.astype(dtype), rng.choice([-np.inf, np.inf], 4000).astype(dtype))
    x = np.concatenate(
        [
            np.repeat(edges, 12),
            near,
        ]
    ).astype(dtype)
    for shape in ((8, -1), (-1,)):
        rows = x.reshape(shape), y.reshape(shape)
        fires(ALONG_LANES, partial(lax.map, lambda r: (lax.rem(*r), r[0] % 4.6)), rows, exact=True)


@on_the_host
@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32])
def test_integer_divisions_in_vectors(dtype):
    info = np.iinfo(dtype)
    edges = np.array(
        [info.min, info.min + 1, info.max, info.max - 1, 0, 1, 3, info.max // 3], dtype
    )
    x, y = np.meshgrid(edges, np.concatenate([edges, ~edges]), indexing="ij")
    fires(ALONG_LANES, partial(lax.map, lambda r: (lax.div(*r), lax.rem(*r))), (x, y))


@on_each_backend
def test_nothing_fuses_across_a_barrier(backend):
    def step(x):
        square, count = lax.optimization_barrier((x * x, (x > 0).astype(int)))
        return square - 1, count

    fires(backend, partial(lax.map, step), 1 + normal(8, 20) / 999, eager=True, exact=True)


@on_the_host
@pytest.mark.parametrize("entries", [2, 3, 8, 12, 16])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_lookups_in_a_small_table(entries, dtype, x64):
    def fn(table, rows):
        return lax.scan(lambda own, i: (own[::-1] * 2, own[i] - table[i + 1]), table, rows)

    fires(
        ALONG_ARRAYS, fn, (9 * normal(entries)).astype(dtype), (9 * normal(8, 70)).astype(np.int32)
    )


@on_the_host
def test_differences_of_pairs_are_never_stored():
    fn, args = bodies.gravity(70)
    stores = (each for each in kernel_of(fn, *args) if isinstance(each, ir.Store))
    assert max(store.buffer.size for store in stores) < 70 * 70


SHORT = [
    lambda x: x - x.mean(0),
    lambda x: x * x.max(-1, keepdims=True) % 7,
    lambda x: (x[:, None] - x).sum(0) // 9,
    lambda x: ((x[:, None] - x) * abs(x[:, None] - x).sum(-1, keepdims=True)).sum(1) % 99,
    lambda x: x.reshape(-1)[::-1].reshape(x.shape),
    lambda x: x @ x[: x.shape[1]] % 13,
    lambda x: x.at[x[0, 0] % 5].add(x[3]),
    lambda x: jnp.concatenate([x[1:], x[:1]]) + x[:, :1],
    lambda x: lax.pad(x, x[0, 0], ((2, -1, 0), (1, 0, 0)))[1:, :-1],
    lambda x: x + (x > 0).all(-1, keepdims=True) + x.argmax(0).astype(x.dtype) + x.cumsum(1),
    lambda x: x[x[:, 0] % len(x)] - x.T.sum(1),
]


@given(
    steps=st.lists(st.sampled_from(SHORT), min_size=1, max_size=3),
    shape=st.tuples(st.sampled_from([16, 33, 70, 150]), st.integers(2, 4)),
    members=st.sampled_from([0, 3]),
)
@on_the_host
def test_random_bodies_on_coordinates(steps, shape, members):
    def step(x, _):
        for each in steps:
            x = each(x).astype(np.int32)
        return x, x

    def fn(x):
        return lax.scan(step, x, length=8)

    x = (9 * normal(*[members] * bool(members), *shape)).astype(np.int32)
    fires(ALONG_ARRAYS, jax.vmap(fn) if members else fn, x)


@on_each_backend
@pytest.mark.parametrize("length", [17, 100, 131, 5000])
def test_sums_whose_length_fills_no_vector(backend, length):
    def step(total, x):
        return total + jnp.exp(x).max() + jnp.tanh(x).mean() + x[:, 0] @ x / length, (x > 9).any()

    fires(backend, lambda xs: lax.scan(step, xs[0, 0], xs), normal(8, length, 2))


def with_density(x):
    def step(carries, _):
        x = jnp.sin(carries[0][::-1])
        return (x, jnp.exp(x).sum()), None

    return lax.scan(step, (x, 0.0), length=9)[0]


@on_each_backend
def test_a_carry_that_no_step_reads(backend):
    fires(backend, jax.vmap(with_density), normal(3, 40))
    fires(backend, jax.grad(lambda x: with_density(x)[1]), normal(40))


@on_the_host
def test_it_is_computed_only_at_the_last_step():
    (switch,) = (
        each for each in kernel_of(with_density, normal(40)) if isinstance(each, ir.Switch)
    )
    assert "exp" in operations_in(ir.walk(switch.branches[1]))


@on_the_host
def test_nested_loops_over_entries_become_one_stage():
    fn, args = routines.entry_by_entry(20)
    stages = [each for each in kernel_of(fn, *args) if isinstance(each, ir.Stage)]
    assert any(len(s.axes) == 2 and any(isinstance(x, ir.Loop) for x in s.body) for s in stages)
    fires(ALONG_ARRAYS, jax.grad(lambda *args: fn(*args).sum(), 1), *args)


@on_the_host
def test_an_entry_that_an_inner_while_updates_is_held_in_a_scalar():
    fn, args = routines.insertion(20)
    (loop,) = (each for each in kernel_of(fn, *args) if isinstance(each, ir.While))
    assert all(s.buffer.size == 1 for s in ir.walk(loop.body) if isinstance(s, ir.Store))


INDICES = [
    lambda i, j: i,
    lambda i, j: j,
    lambda i, j: i + j,
    lambda i, j: 2 * j - 1,
    lambda i, j: 3,
]


@given(
    written=st.tuples(*[st.sampled_from(INDICES)] * 2),
    read=st.tuples(*[st.sampled_from(INDICES)] * 2),
    reads_itself=st.booleans(),
    update=st.sampled_from(["add", "set", "max"]),
    is_triangular=st.booleans(),
)
@on_the_host
def test_random_loops_over_entries(written, read, reads_itself, update, is_triangular):
    def fn(table, other):
        def entry(i, j, table):
            new = (table if reads_itself else other)[read[0](i, j), read[1](i, j)] + i - j
            return getattr(table.at[written[0](i, j), written[1](i, j)], update)(new)

        def row(i, table):
            return lax.fori_loop(0, i if is_triangular else 9, partial(entry, i), table)

        return lax.fori_loop(0, 9, row, table)

    fires(ALONG_ARRAYS, fn, *(9 * normal(2, 20, 17)).astype(np.int32))


@pytest.mark.parametrize(
    ("test", "gain", "steps"),
    [
        (lambda i: i < 30, 1, "27 steps"),
        (lambda i: i < 30, 2, "a while loop's steps"),
        (lambda i: i <= 30, 1, "a while loop's steps"),
        (lambda i: i < 7, 1, "a while loop's steps"),
    ],
)
@on_each_backend
def test_a_while_loop_that_only_counts_is_a_scan(backend, test, gain, steps):
    def fn(x):
        return lax.while_loop(
            lambda s: test(s[0]), lambda s: (s[0] + gain, s[1] / 2 + s[0]), (3, x)
        )

    assert fires(backend, fn, normal(5)).applied("kernel")[0].detail.startswith(steps)


@on_the_host
def test_a_decline_lists_every_blocker_with_its_lines():
    from optax import l2_loss

    def step(h, x):
        h = jnp.fft.fft(h).real
        h = lax.zeta(h, x)
        return l2_loss(h.astype(jnp.float16)).astype(h.dtype), None

    (finding,) = explained(lambda xs: lax.scan(step, xs[0], xs), normal(9, 4)).findings
    first = step.__code__.co_firstlineno
    assert finding.cause == "primitive"
    assert f"`fft` (at test_forms.py:{first + 1})" in finding.detail
    assert f"`zeta` (at test_forms.py:{first + 2})" in finding.detail
    assert re.search(
        rf"float16 \(at optax/\S+:\d+, from test_forms.py:{first + 3}\)", finding.detail
    )
