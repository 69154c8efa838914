"""Every form gives stock's bits, for every type and on awkward data."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bitwise import (
    FLOATS,
    INTEGERS,
    PATTERNS,
    assert_same_bits,
    awkward,
    rewritten_for,
    selects,
)
from helpers import check, normal
from jax import lax

import cliffless
from cliffless.codegen.algorithms.select import few_ranks, long_rows


def sorted_at(*parts, axis=-1):
    def fn(x):
        iota = lax.broadcasted_iota(np.int32, x.shape, axis % x.ndim)
        results = lax.sort((x, iota), axis)
        return [jnp.moveaxis(each, axis, 0)[part] for each in results for part in parts]

    return fn


ENDS, MIDDLE = sorted_at(slice(6), slice(-5, None)), sorted_at(slice(2500, 2502))
SORTABLE = [*FLOATS, *INTEGERS, "bool", "complex64", "complex128"]
TINY_FLOATS = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3", "float8_e3m4"]


@pytest.mark.parametrize("dtype", [*SORTABLE, *TINY_FLOATS])
def test_sorts_of_every_type(dtype, x64):
    assert "kernel" in selects(sorted_at(slice(None, None, 3)), awkward((2, 5003), dtype))


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS, "float8_e4m3fn"])
def test_top_k_of_every_type(dtype, x64):
    def fn(x):
        return [each[:, ::3] for each in lax.top_k(x, 5000)]

    assert "kernel" in selects(fn, awkward((2, 5003), dtype))


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
def test_integers_of_four_bits(dtype):
    selects(lambda x: jnp.argsort(x.astype(dtype))[::40], awkward((5003,), "int8", "any bits"))


@pytest.mark.parametrize(
    "dtype", ["float32", "float64", "bfloat16", "uint8", "uint64", "complex64"]
)
def test_portable_forms(dtype, x64):
    assert "prefilter" in selects(ENDS, awkward((3, 20_003), dtype), disable="kernel")
    if np.dtype(jnp.dtype(dtype)).itemsize <= 4:
        assert "counting" in selects(MIDDLE, awkward((2, 5003), dtype), disable="kernel")


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((300_007,), 0),  # threads share the row
        ((3, 270_001), 1),  # and the rows
        ((700, 257), 1),
        ((257, 90), 0),
        ((5000, 3), 0),
        ((40, 49), 1),
        ((9001, 13), 1),  # a row in each lane
        ((13, 9001), 0),
        ((50, 13, 19), 1),
        ((50, 13, 3), 1),
    ],
)
def test_kernels_on_every_pattern(shape, axis):
    length = shape[axis]
    fn = sorted_at(slice(2), slice(length // 2, length // 2 + 2), -1, axis=axis)
    assert "kernel" in selects(fn, awkward(shape))
    ours, stock = cliffless.jit(fn), jax.jit(fn)
    for pattern in PATTERNS:
        x = awkward(shape, pattern=pattern, axis=axis)
        assert_same_bits(ours(x), stock(x))


@pytest.mark.parametrize("part", [slice(20), slice(-20, None), slice(30_000), slice(0, None, 997)])
def test_few_and_many_ranks_of_a_long_row(part):
    selects(sorted_at(part), awkward((100_003,), pattern="any bits"))


@pytest.mark.parametrize("part", [slice(2), slice(-2, None), 0, -2])
@pytest.mark.parametrize("shape", [(90, 257), (9, 4096)])
def test_one_or_two_ranks_at_an_end_take_a_pass_each(shape, part):
    fn = sorted_at(part)
    with mock.patch.object(few_ranks, "routine", wraps=few_ranks.routine) as routine:
        assert "kernel" in selects(fn, awkward(shape))
    assert routine.called
    ours, stock = cliffless.jit(fn), jax.jit(fn)
    for pattern in PATTERNS:
        x = awkward(shape, pattern=pattern)
        assert_same_bits(ours(x), stock(x))


def test_a_bracket_that_misses_or_overflows_is_drawn_again(monkeypatch):
    monkeypatch.setattr(long_rows, "_DEVIATIONS", 0.0)
    monkeypatch.setattr(long_rows, "_SLACK", 1)
    selects(sorted_at(slice(40), 3000), normal(100, 6001))


def test_a_workspace_that_cannot_be_allocated_is_an_error(monkeypatch):
    monkeypatch.setattr(long_rows, "FEW", 2**55)
    with pytest.raises(jax.errors.JaxRuntimeError, match="not enough memory for a selection"):
        cliffless.jit(lambda x: jnp.sort(x)[:, :3])(normal(3, 7001)).block_until_ready()


def test_an_unstable_sort_gives_the_stable_order():
    x = awkward((9000,), pattern="ties")
    ours = cliffless.jit(lambda x: jnp.argsort(x, stable=False)[:50])(x)
    np.testing.assert_array_equal(ours, np.argsort(x, stable=True)[:50])


def test_several_keys_of_mixed_types(x64):
    def fn(*operands):
        return [each[:, 4:9] for each in lax.sort(operands, num_keys=3)]

    types = [
        ("int8", "ties"),
        ("float64", "ties"),
        ("float16", "special"),
        ("complex64", "special"),
    ]
    operands = [awkward((3, 9001), *kind, seed=i) for i, kind in enumerate(types)]
    assert "kernel" in selects(fn, *operands)
    assert "prefilter" in selects(fn, *operands, disable="kernel")


def test_more_keys_than_a_kernel_takes():
    keys = awkward((9, 60_000), "int32", "ties")
    assert "prefilter" in selects(lambda keys: jnp.lexsort(tuple(keys))[:3], keys)


PRODUCERS = {
    "negation": lambda x, y: -x,
    "widening": lambda x, y: x.astype(np.float32),
    "distance": lambda x, y: jnp.abs(x - y[:, :1]),
    "square": lambda x, y: (x - y) ** 2,
    "mask": lambda x, y: jnp.where((y > 0) & (jnp.arange(x.shape[1]) > 9), x, -jnp.inf),
    "view": lambda x, y: x[::-1, :0:-2],
}


@pytest.mark.parametrize("name", PRODUCERS)
def test_a_kernel_does_not_store_its_producer(name):
    x = normal(4, 50_000, dtype=jnp.bfloat16 if name == "widening" else np.float32)
    y = normal(4, 50_000, seed=1)
    outcome = check(lambda x, y: lax.top_k(PRODUCERS[name](x, y), 9), x, y, exact=True)
    assert outcome.applied("select")
    assert outcome.temporary_bytes < x.size


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "producer",
    [
        lambda x: x * 0.3 + 100,
        lambda x: x + 100 + 0.37,
        lambda x: x / 0.7,
        lambda x: (x * x[::-1]).astype(np.float32),
        lambda x: x.astype(np.float32).astype(jnp.bfloat16),
        lambda x: -(jnp.tanh(x) + 50),
    ],
)
def test_near_ties_fall_as_xla_rounds_them(producer, dtype):
    def fn(x):
        top = lax.top_k(producer(x), 4000)[1] if producer(x).dtype == np.float32 else None
        return top, jnp.argsort(producer(x[::-1]))[:4000]

    selects(fn, normal(2, 10_000).astype(jnp.dtype(dtype)).ravel())


@pytest.mark.parametrize(
    ("producer", "dtype"),
    [
        (lambda x: jnp.minimum(x, x[::-1]), "float32"),
        (lambda x: jnp.maximum(x, 0), "float32"),
        (lambda x: x.astype(jnp.bfloat16), "float32"),
        (jnp.abs, "float32"),
        (jnp.negative, "bfloat16"),
        (lambda x: x.astype(np.float32), "bfloat16"),
    ],
)
def test_a_producers_nans_keep_their_place_in_a_top_k(producer, dtype):
    x = awkward((5000,), dtype)
    if producer is jnp.negative:  # some XLAs rewrite these NaNs' payloads, and keep their signs
        x = np.where(x != x, np.copysign(np.array(np.nan, x.dtype), x), x)
    selects(lambda x: lax.top_k(producer(x), 5000)[1][::3], x)


def test_top_k_of_computed_bfloat16_follows_the_rounded_values():
    """A newer XLA's CPU `top_k` truncates them instead, so the reference is one step at a time."""
    x = normal(20_000, dtype=jnp.bfloat16)
    assert check(lambda x: lax.top_k(x * 0.7, 500), x, exact=True, eager=True).applied("select")


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_accelerator_forms_run_on_the_cpu(platform, pattern):
    def fn(x):
        return ENDS(x), lax.top_k(-x, 40)

    x = awkward((2, 150_001), pattern=pattern)
    results, changed = rewritten_for(platform, fn, x)
    assert changed
    assert_same_bits(results, jax.jit(fn)(x))


def test_a_far_quantile_is_known_to_lie_near_an_end():
    x = normal(100_000)
    assert "prefilter" in selects(
        lambda x: jnp.quantile(x, 0.9995, method="lower"), x, disable="kernel"
    )
    assert "prefilter" in selects(
        lambda x: jnp.nanpercentile(x, 0.01, method="higher"), x, disable="kernel"
    )


def test_the_prefilter_does_not_store_its_producer():
    x = normal(2_000_003, dtype=jnp.bfloat16)
    outcome = check(lambda x: jnp.argsort(-x.astype(np.float32))[:10], x, disable="kernel")
    assert outcome.temporary_bytes < x.size / 2


@pytest.mark.applies("select")
def test_an_exported_selection_is_portable():
    x = awkward((100_000,))
    exported = jax.export.export(cliffless.jit(ENDS))(x)
    assert "cliffless_" not in exported.mlir_module()
    assert_same_bits(exported.call(x), jax.jit(ENDS)(x))


@pytest.mark.applies("select")
def test_calls_from_several_threads():
    ours = cliffless.jit(lambda x: jnp.argsort(x)[150_000:150_004])
    arrays = [normal(300_000, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: np.asarray(ours(x)), arrays * 8))
    expected = [np.argsort(x, stable=True)[150_000:150_004] for x in arrays]
    np.testing.assert_array_equal(results, expected * 8)
