"""Selection on several devices: shards exchange candidates or counts, and never the operand."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bitwise import assert_same_bits, awkward
from helpers import check, normal
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import cliffless

X = awkward((8, 40_000))


def placed(x, spec, kind=AxisType.Auto):
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind,) * 2)
    return jax.device_put(x, NamedSharding(mesh, spec))


def largest_exchange(compiled):
    """The most entries that one collective of the program gives a device."""
    results = re.findall(r"= (.*?) (?:all-\w+|collective-permute)[\w-]*\(", compiled.as_text())
    shapes = [shape for result in results for shape in re.findall(r"\[([\d,]*)\]", result)]
    return max((math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes), default=0)


def run(fn, x, **options):
    outcome = check(fn, x, exact=True, **options)
    assert_same_bits(outcome.compiled(x), jax.jit(fn)(x))
    assert not outcome.causes("select")
    return " | ".join(f.detail for f in outcome.applied("select")), largest_exchange(
        outcome.compiled
    )


def _skip_if_stock_refuses(fn, x):
    try:
        jax.jit(fn).trace(x)
    except Exception as error:
        if type(error).__name__ != "ShardingTypeError":
            raise
        pytest.skip("this JAX cannot trace the function with explicit axes")


ENDS = {
    "argsort": lambda x: jnp.argsort(x)[:, :10],
    "both ends": lambda x: (lambda s: (s[:, :7], s[:, -3:]))(jnp.argsort(x)),
    "top_k": lambda x: lax.top_k(-x, 10),
    "descending": lambda x: jnp.argsort(x, descending=True)[:, :10],
    "transposed": lambda x: jnp.sort(x.T, axis=0)[-10:],
}


@pytest.mark.parametrize("name", ENDS)
@pytest.mark.parametrize("spec", [P(None, ("b", "a")), P("a", "b")], ids=str)
def test_a_sharded_axis_merges_candidates(name, spec):
    detail, exchanged = run(ENDS[name], placed(X, spec))
    assert "merged from 10 candidates" in detail
    assert exchanged <= 8 * 4 * 10


def test_a_flattened_array_keeps_its_shards():
    detail, exchanged = run(lambda x: lax.top_k(x.ravel(), 10), placed(X, P(("a", "b"))))
    assert "each of 4 shards" in detail
    assert exchanged <= 40


def test_a_sharding_constraint_says_how_an_intermediate_is_split():
    x = placed(X, P())

    def fn(x):
        split = lax.with_sharding_constraint(x, NamedSharding(x_mesh, P(None, "a")))
        return lax.top_k(split, 10)

    x_mesh = x.sharding.mesh
    assert "each of 2 shards" in run(fn, x, disable="kernel")[0]


@pytest.mark.parametrize(
    "fn", [lambda x: jnp.nanmedian(x, axis=1), lambda x: jnp.argsort(x)[:, 17_000]]
)
def test_the_middle_of_a_sharded_axis_is_found_by_counting(fn):
    x = np.where(normal(*X.shape) > 2, np.nan, normal(*X.shape, seed=1).round(1) + 5)
    detail, exchanged = run(fn, placed(x.astype(np.float32), P("b", "a")))
    assert "counting on 2 shards" in detail
    assert exchanged <= 64


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "fn",
    [
        *ENDS.values(),
        lambda x: jnp.nanmedian(jnp.abs(x), axis=1),
        lambda x: jnp.argsort(x)[:, np.array([4, 900, 77])],
        jax.grad(lambda x: jnp.sort(x)[:, :3].sum()),
    ],
)
def test_a_sharded_batch_runs_a_kernel_on_each_device(fn, kind):
    x = placed(X, P(("a", "b")), kind)
    with jax.set_mesh(x.sharding.mesh):
        _skip_if_stock_refuses(fn, x)
        detail, exchanged = run(fn, x)
        assert "from its own rows" in detail
        assert "stablehlo.sort" not in cliffless.jit(fn).lower(x).as_text()
        assert exchanged <= min(largest_exchange(jax.jit(fn).lower(x).compile()), len(X))


@pytest.mark.parametrize("spec", [P(("a", "b")), P(None, ("a", "b")), P("a", "b")], ids=str)
@pytest.mark.parametrize("part", [slice(10), 17_000], ids=["head", "middle"])
def test_an_unknown_sharding_never_gathers_the_operand(spec, part):
    def fn(x):
        return jnp.argsort(lax.optimization_barrier(x))[:, part]

    detail, exchanged = run(fn, placed(X, spec))
    assert detail
    assert exchanged <= X.size // 16


@pytest.mark.applies("select")
@pytest.mark.parametrize("disable", [(), "kernel"])
@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(disable, check_vma):
    x = placed(normal(*X.shape), P(("a", "b")))

    def local(x):
        slope = jax.grad(lambda y: jnp.sort(y)[:, :3].sum())(x)
        return lax.top_k(x.astype(np.float16), 4), jnp.median(x, axis=1), slope

    spec = x.sharding.spec
    fn = jax.shard_map(
        local, mesh=x.sharding.mesh, in_specs=spec, out_specs=spec, check_vma=check_vma
    )
    assert run(fn, x, disable=disable)[1] == 0


def test_an_axis_that_may_be_sharded_unevenly():
    outcome = check(lambda x: jnp.argsort(x[:, 1:])[:, :5], placed(X, P(None, "a")))
    assert "sharding" in outcome.causes("select")


def test_too_many_ranks_of_a_sharded_axis():
    outcome = check(lambda x: jnp.argsort(x)[:, ::4], placed(X, P(None, "a")))
    assert "sharding" in outcome.causes("select")
