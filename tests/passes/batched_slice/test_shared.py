"""Scatters whose indices a batch shares, on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bitwise import awkward, rewritten_for
from helpers import assert_same, check, normal, rewrite
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import cliffless

ROWS, SIZE = 128, 24
TRIANGLE = np.tril_indices(SIZE)
PACKED = awkward((ROWS, len(TRIANGLE[0])))
REPEATING = np.random.default_rng(0).integers(-450, 450, 300).astype(np.int32)


def unpack(packed):
    return jax.vmap(lambda v: jnp.zeros((SIZE, SIZE), v.dtype).at[TRIANGLE].add(v))(packed)


def updating(op, **options):
    return lambda x, u, at: jax.vmap(lambda x, u: getattr(x.at[at], op)(u, **options))(x, u)


def cured(fn, *args, by="kernel", **options):
    outcome = check(fn, *args, exact=True, **options)
    assert by in " ".join(finding.detail for finding in outcome.applied("batched_slice"))
    return outcome


@pytest.mark.parametrize(("disable", "by"), [((), "kernel"), ("kernel", "gathers")])
def test_a_packed_triangle(disable, by):
    outcome = cured(unpack, PACKED, by=by, disable=disable)
    assert outcome.temporary_bytes <= 1.05 * PACKED.nbytes * bool(disable) + 10_000


@pytest.mark.parametrize("op", ["set", "add", "subtract", "multiply", "min", "max"])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_repeated_and_stray_indices_keep_their_order(op, dtype):
    x, u = awkward((ROWS, 400), dtype), awkward((ROWS, 300), dtype, seed=1)
    cured(updating(op), x, u, REPEATING)


def test_overwriting_needs_no_kernel_even_with_repeats():
    x, u = awkward((ROWS, 400), "float16"), awkward((ROWS, 300), "float16", seed=1)
    cured(updating("set", mode="clip"), x, u, REPEATING, by="gathers")


@pytest.mark.applies("batched_slice")
def test_the_callers_array_is_not_overwritten():
    x = jnp.ones((ROWS, 400))
    cliffless.jit(updating("add"))(x, normal(ROWS, 300), REPEATING).block_until_ready()
    assert (x == 1).all()


def test_under_grad_vmap_and_scan():
    def loss(x):
        return (jax.vmap(lambda row: row[REPEATING])(x) ** 3).sum()

    assert check(jax.grad(loss), normal(ROWS, 400)).applied("batched_slice")
    cured(jax.vmap(unpack), np.stack([PACKED, -PACKED]))
    cured(
        lambda x, us: jax.lax.scan(lambda x, u: (updating("add")(x, u, REPEATING), None), x, us)[0],
        normal(ROWS, 400),
        normal(3, ROWS, 300),
    )


@given(st.data(), st.sampled_from(["set", "add", "max"]), st.sampled_from(["clip", "drop"]))
def test_random_shared_scatters(data, op, mode):
    slots = tuple(data.draw(st.lists(st.integers(2, 30), min_size=1, max_size=2)))
    run = tuple(data.draw(st.lists(st.integers(1, 19), max_size=1)))
    grid = data.draw(st.sampled_from([(257,), (20, 15)]))
    dtype = data.draw(st.sampled_from(["float32", "int16", "uint32"]))
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    at = tuple(rng.integers(-size - 2, size + 2, grid) for size in slots)
    x, u = awkward((130, *slots, *run), dtype), awkward((130, *grid, *run), dtype, seed=1)
    disable = data.draw(st.sampled_from([(), "kernel"]))
    outcome = check(updating(op, mode=mode), x, u, at, exact=True, disable=disable)
    assert disable or outcome.applied("batched_slice")


@pytest.mark.parametrize(("slots", "cause"), [(400, "order"), (4000, "slower")])
def test_declines_without_a_kernel(slots, cause):
    args = normal(ROWS, slots), normal(ROWS, 300), REPEATING
    assert cause in check(updating("add"), *args, disable="kernel").causes("batched_slice")


def test_the_gpu_gathers_and_leaves_windows_alone():
    results, changed = rewritten_for("cuda", unpack, PACKED)
    assert changed
    assert_same(results[0], jax.jit(unpack)(PACKED), exact=True)
    at = np.zeros((9000, 1), np.int32)
    jaxpr = jax.make_jaxpr(jax.vmap(jax.lax.dynamic_update_slice))(
        normal(9000, 48), normal(9000, 4), at
    )
    assert rewrite(jaxpr, "cuda") is jaxpr
    assert rewrite(jaxpr, "cpu") is jaxpr


@pytest.mark.parametrize(
    "shapes",
    [((4, 400), (4, 300)), ((ROWS, 400, 64), (ROWS, 300, 64))],
    ids=["few rows", "long runs"],
)
def test_what_is_already_fast_gets_no_finding(shapes):
    assert check(updating("add"), *(normal(*shape) for shape in shapes), REPEATING).findings == ()


def test_a_sharded_batch_gathers_on_each_device():
    with jax.set_mesh(jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))):
        outcome = cured(unpack, jax.device_put(PACKED, P("data")), by="gathers")
        assert "all-" not in outcome.compiled.as_text()
        outcome = check(unpack, jax.device_put(PACKED, P(None, "data")))
    assert "sharding" in outcome.causes("batched_slice")
