"""What is done at real sizes, and each precondition."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bitwise import cures
from helpers import check, explained, normal, rewrite
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

import cliffless


def spec(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def forces(p):
    offset = p[None] - p[:, None]
    return (offset / ((offset * offset).sum(-1, keepdims=True) + 1)).sum(1)


# Each function, with a shape that is a cliff and one that is too small to repay a kernel.
CASES = {
    "argmax": (jnp.argmax, (2**21,), (10_000,)),
    "sort": (jnp.sort, (100_000,), (1000,)),
    "cumsum": (jnp.cumsum, (2**20,), (10_000,)),
    "nonzero": (lambda x: jnp.nonzero(x > 2, size=100), (2**20,), (10_000,)),
    "isin": (lambda x: jnp.isin(x, x[:1000] + 1), (10_000,), (1000,)),
    "pairs": (forces, (1000, 3), (100, 3)),
    "convolve": (lambda x: jax.scipy.signal.convolve2d(x, x[:5, :5]), (500, 500), (50, 50)),
    "inv": (jnp.linalg.inv, (20_000, 2, 2), (100, 2, 2)),
    "histogram": (lambda x: jnp.histogram(x, 100, (-4, 4)), (2**20,), (1000,)),
}


@pytest.mark.parametrize("name", CASES)
def test_only_what_repays_a_kernel_gets_one(name):
    fn, large, small = CASES[name]
    assert any(each.applied for each in explained(fn, spec(*large)).findings)
    assert "array_ops" not in {each.kind for each in explained(fn, spec(*small)).findings}


@pytest.mark.parametrize("name", CASES)
def test_temporaries_do_not_grow_and_the_work_is_still_counted(name):
    fn, shape, _ = CASES[name]
    ours, stock = (jit(fn).lower(spec(*shape)).compile() for jit in (cliffless.jit, jax.jit))
    after, before = (each.memory_analysis().temp_size_in_bytes for each in (ours, stock))
    assert after <= before + 2**16
    assert ours.cost_analysis()["flops"] >= shape[0] - 1


def test_a_stored_result_is_not_stored_again_with_its_sign_changed():
    def nearest(queries, points):
        return lax.top_k(-((queries[:, None] - points) ** 2).sum(-1), 5)

    args = spec(500, 16), spec(5000, 16)
    assert "array_ops" in {each.kind for each in explained(nearest, *args).findings}
    compiled = cliffless.jit(nearest).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.1 * 4 * 500 * 5000


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jax.nn.softmax(jnp.where(jnp.tri(len(x), dtype=bool), x @ x.T, -9)) @ x,
        lambda x: (jax.nn.one_hot(x[:, 0].astype(int), 1024) * jax.nn.log_softmax(x)).sum(),
        lambda x: jnp.exp(x[0, :, None] - x[1]).sum(1),
        lambda x: lax.conv(x.reshape(4, 64, 64, 64), x[:36].reshape(64, 64, 3, 3), (1, 1), "SAME"),
    ],
)
def test_what_xla_does_well_has_no_finding(fn):
    assert explained(fn, spec(1024, 1024)).findings == ()


@pytest.mark.parametrize(
    ("fn", "argument", "cause"),
    [
        (jnp.sort, spec(10**5, dtype=np.float16), "dtype"),
        (jnp.cumprod, spec(2**20, dtype=np.complex64), "dtype"),
        (jnp.argmax, spec(2**21, dtype=np.float16), "dtype"),
        (lambda x: jnp.argsort(x, stable=False), spec(10**5), "order"),
        (lambda x: jnp.lexsort(list(x)), spec(8, 10**5), "parameter"),
        (lambda x: lax.conv(x, x[..., :3, :3], (3, 3), "SAME"), spec(8, 8, 256, 256), "slower"),
    ],
)
def test_declines(fn, argument, cause):
    found = explained(fn, argument)
    assert found.causes("array_ops") == {cause}
    assert not found.applied("array_ops")


def test_disabling():
    assert explained(jnp.cumsum, spec(2**20), disable="array_ops").findings == ()
    assert explained(jnp.cumsum, spec(2**20), disable="kernel").causes("array_ops") == {"disabled"}
    inner = cliffless.jit(jnp.cumsum, disable="array_ops")
    assert explained(lambda x: inner(x) + 1, spec(2**20)).findings == ()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", ["argmax", "cumsum", "isin", "pairs"])
def test_accelerators_are_left_alone(name, platform):
    fn, shape, _ = CASES[name]
    jaxpr = jax.make_jaxpr(fn)(spec(*shape))
    assert rewrite(jaxpr, platform) is jaxpr


def test_an_export_gets_only_portable_forms(found):
    def both(x):
        return jnp.isin(x[:10_000].round(2), x[-1000:].round(2)), x.argmax(), lax.cummax(x)

    x = normal(2**20)
    exported = jax.export.export(cliffless.jit(both))(x)
    assert [(each.applied, each.cause) for each in found] == [
        (True, ""),
        (True, ""),
        (False, "portable"),
    ]
    assert all(map(np.array_equal, exported.call(x), jax.jit(both)(x)))


def mesh():
    return jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))


def test_a_sharded_operand_is_not_gathered():
    x = jax.device_put(normal(8, 2**17), NamedSharding(mesh(), PartitionSpec("i")))
    assert check(lambda x: lax.cummax(x, 1), x).causes("array_ops") == {"sharding"}


@pytest.mark.usefixtures("everything_is_slow")
@pytest.mark.parametrize("name", CASES)
def test_inside_shard_map(name):
    fn, _, small = CASES[name]
    shape = (20_000,) if name == "histogram" else small
    each = jax.shard_map(
        lambda x: jax.tree.map(lambda y: y[None], fn(x[0])),
        mesh=mesh(),
        in_specs=PartitionSpec("i"),
        out_specs=PartitionSpec("i"),
    )
    x = normal(4, *shape) / 9 + (np.eye(2, dtype=np.float32) if name == "inv" else 0)
    cures(each, jax.device_put(x, NamedSharding(mesh(), PartitionSpec("i"))))


def test_in_a_loop_that_stays_with_xla():
    def step(x, _):
        return lax.cummax(jnp.fft.ifft(jnp.fft.fft(x)).real[::-1]), None

    cures(lambda x: lax.scan(step, x, length=2)[0], normal(2**18))
