"""JAX's own `cost_analysis()`, on our objects and under `install`."""

import json

import jax
import jax.numpy as jnp
import pytest
from costed import layers, matrices, shaped
from jax import lax
from jax.experimental import serialize_executable

import cliffless
from cliffless.api import analysis, counting

SMALL = shaped(4, 8), shaped(100, 8, 8)
SMALL_FLOPS = 100 * 2 * 4 * 8 * 8
LARGE = shaped(256, 256), shaped(9, 256, 256)


def unrolled(x, weights):
    for w in weights:
        x = jnp.tanh(x @ w)
    return x


def totals(stage):
    found = stage.cost_analysis()
    return found["flops"], found["transcendentals"], found["bytes accessed"]


@pytest.fixture
def installed():
    cliffless.install()
    yield
    cliffless.uninstall()


@pytest.mark.parametrize(
    ("fn", "shapes", "flops"),
    [
        (unrolled, SMALL, SMALL_FLOPS),
        (lambda x, w: unrolled(x, w) @ w[0], SMALL, 1.01 * SMALL_FLOPS),
        (layers, LARGE, 9 * 2 * 256**3),
        (jnp.linalg.cholesky, matrices(768), 768**3 / 3),
        (lambda x: jnp.argsort(x)[:9], [shaped(10**6)], 10**6),
    ],
    ids=["kernel", "kernel among others", "scan", "library", "selection"],
)
def test_both_calls_give_the_true_totals_and_stocks_keys(fn, shapes, flops):
    ours, stock = (jit(fn).lower(*shapes) for jit in (cliffless.jit, jax.jit))
    cost = cliffless.cost(cliffless.jit(fn))(*shapes)
    assert cost.flops == pytest.approx(flops, rel=0.03)
    for stage, stocks in ((ours, stock), (ours.compile(), stock.compile())):
        assert totals(stage) == (cost.flops, cost.transcendentals, cost.bytes_accessed)
        found = stage.cost_analysis()
        assert found.keys() >= stocks.cost_analysis().keys()
        assert min(found.values()) >= 0
        parts = [x for key, x in found.items() if key.startswith("bytes") and key.endswith("}")]
        assert sum(parts) == cost.bytes_accessed
        assert json.loads(json.dumps(found)) == found


def test_an_operand_that_no_operation_has_is_zero():
    found = cliffless.jit(unrolled).lower(*SMALL).cost_analysis()
    assert found["utilization57{}"] == 0
    with pytest.raises(KeyError):
        found["seconds"]


def test_a_stock_program_keeps_xlas_figures():
    cliffless.jit(layers)
    assert jax.jit(layers).lower(*LARGE).compile().cost_analysis()["flops"] < 2.1 * 256**3


def test_under_install_any_jit_has_them(installed):
    for fn, shapes, flops in ((layers, LARGE, 18 * 256**3), (unrolled, SMALL, SMALL_FLOPS)):
        lowered = jax.jit(fn).lower(*shapes)
        assert totals(lowered) == totals(lowered.compile())
        assert totals(lowered)[0] == pytest.approx(flops, rel=1e-3)
    assert totals(jax.jit(jnp.linalg.cholesky).lower(*matrices(768)))[0] > 768**3 / 3


@pytest.mark.parametrize("disable", [(), "kernel"])
def test_a_stock_jit_that_calls_ours_has_them_each_time(disable):
    inner = cliffless.jit(unrolled, disable=disable)
    outer = jax.jit(lambda x, w: inner(x, w))
    for _ in range(2):  # the second lowering comes from JAX's cache
        lowered = outer.lower(*SMALL)
        assert totals(lowered.compile())[0] == pytest.approx(SMALL_FLOPS, rel=0.02)


def test_a_deserialised_kernel_has_them():
    compiled = cliffless.jit(unrolled).lower(*SMALL).compile()
    loaded = serialize_executable.deserialize_and_load(
        *serialize_executable.serialize(compiled), execution_devices=jax.devices()[:1]
    )
    assert totals(loaded) == totals(compiled)


def test_as_in_stock_a_lowering_has_all_devices_and_an_executable_one():
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    x = jax.device_put(jnp.ones((64, 64)), jax.NamedSharding(mesh, jax.P("rows")))
    ours, stock = (jit(jnp.matmul).lower(x, jnp.ones((64, 64))) for jit in (cliffless.jit, jax.jit))
    assert totals(ours)[0] == stock.cost_analysis()["flops"] == 2 * 64**3
    assert totals(ours.compile())[0] == stock.compile().cost_analysis()["flops"] == 2 * 64**3 / 4


def test_a_lower_bound_says_so():
    def converge(a):
        return lax.while_loop(lambda a: a[0, 0] > 1, lambda a: a @ a, a)

    assert cliffless.jit(converge).lower(*matrices(8)).cost_analysis()["unknown parts"] == 1
    assert "unknown parts" not in cliffless.jit(layers).lower(*SMALL).cost_analysis()


def test_a_program_that_cannot_compile_here_is_counted_as_written():
    def fn(a):
        return jax.ffi.ffi_call("not_loaded", a)(a @ a)

    assert totals(cliffless.jit(fn).lower(*matrices(8)))[0] == 2 * 8**3


def test_nothing_is_counted_until_it_is_asked_for(monkeypatch):
    def fail(*_, **__):
        raise OverflowError

    monkeypatch.setattr(analysis, "tally", fail)
    monkeypatch.setattr(counting, "read_module", fail)
    compiled = cliffless.jit(lambda a: a @ a).lower(*matrices(8)).compile()
    with pytest.warns(cliffless.CliffWarning, match="XLA's own .*OverflowError"):
        assert compiled.cost_analysis()["flops"] == 2 * 8**3
