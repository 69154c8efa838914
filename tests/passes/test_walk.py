"""The passes reach a loop inside any of JAX's primitives, or say that they cannot."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import check, indrnn, indrnn_scan, normal
from jax import lax
from jax.experimental import compute_on
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.pallas import fuser
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.scipy.sparse import linalg

import cliffless

X, WEIGHT = normal(24, 3, 8), 0.5


def loop(x):
    return indrnn_scan(x, WEIGHT)


def partitioned(fn):
    wrapped = custom_partitioning(lambda x: fn(x))
    wrapped.def_partition(
        partition=lambda mesh, shapes, result: (mesh, fn, result.sharding, (shapes[0].sharding,)),
        sharding_rule="t b w -> t b w",
    )
    return wrapped


def on_the_host(fn):
    place = getattr(compute_on, "compute_on2", compute_on.compute_on)
    return place(fn, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)


def linear(fn):
    def scaled(given, x):
        return fn(given) * x

    return lambda x: jax.custom_derivatives.linear_call(scaled, scaled, x, x)


def with_optimised_remat(fn):
    custom = jax.custom_vjp(fn)
    custom.defvjp(lambda x: (fn(x), x), lambda x, slope: (slope * x,), optimize_remat=True)
    return lambda x: jax.vjp(custom, x)[0]


def with_metadata(fn):
    is_new = hasattr(jax.experimental.xla_metadata, "xla_metadata_call")
    module = f"jax.experimental.{'xla_metadata' if is_new else 'scheduling_groups'}"
    return importlib.import_module(module).xla_metadata_call(fn, group="a")


def into_a_ref(fn):
    def write(source, target):
        target[...] = fn(source[...])

    return write


def fused(fn):
    custom = fuser.custom_fusion(fn)
    custom.def_eval_rule(lambda _, x: (x,))
    custom.def_pull_block_spec(lambda blocks: blocks)
    return custom


WRAPPERS = {
    "composite": lambda fn: lax.composite(fn, "my.loop"),
    "compute_on": on_the_host,
    "custom_fusion": fused,
    "custom_linear_solve": lambda fn: (
        lambda x: lax.custom_linear_solve(lambda y: y, x, lambda _, y: fn(y))
    ),
    "custom_partitioning": partitioned,
    "custom_root": lambda fn: (
        lambda x: lax.custom_root(lambda y: y - x, x, lambda _, y: fn(y), lambda _, y: y)
    ),
    "fusible": lambda fn: fuser.fusible(lambda x, _: fn(x())),
    "linear_call": linear,
    "remat_opt": with_optimised_remat,
    "run_state": lambda fn: lambda x: pl.run_state(lambda refs: into_a_ref(fn)(*refs))((x, x))[1],
    "xla_metadata_call": with_metadata,
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_python_loop_inside_is_rolled_and_becomes_a_kernel(name):
    outcome = check(WRAPPERS[name](lambda x: indrnn(x, WEIGHT)), X)
    assert len(outcome.applied("reroll")) == len(outcome.applied("kernel")) == 1


def poisson(solver, source):
    def laplacian(u):
        padded = jnp.pad(u, 1)
        return 2.5 * u - padded[:-2] - padded[2:]

    return solver(laplacian, source, tol=1e-7)[0]


@pytest.mark.parametrize(
    "transform", [lambda fn: fn, jax.jacrev, jax.vmap], ids=["plain", "grad", "vmap"]
)
@pytest.mark.parametrize("solver", [linalg.cg, linalg.bicgstab])
def test_an_iterative_solver_is_a_kernel(solver, transform):
    source = normal(*[3] * (transform is jax.vmap), 24)
    (finding, *_) = check(transform(lambda b: poisson(solver, b)), source).applied("kernel")
    assert finding.source.startswith(__file__)


def test_install_enters_a_solver_that_is_called_eagerly(found):
    cliffless.install()
    try:
        poisson(linalg.cg, jnp.ones(24))
    finally:
        cliffless.uninstall()
    assert [finding.applied for finding in found if finding.kind == "kernel"] == [True]


def test_a_sharded_solve_keeps_its_result():
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    source = jax.device_put(normal(8, 24), jax.NamedSharding(mesh, jax.P("rows")))
    assert check(jax.vmap(lambda b: poisson(linalg.cg, b)), source).findings


def foreign(fn, lowered=lambda rule: rule, platform=None):
    call = Primitive("their_call")
    call.def_abstract_eval(lambda x, body: x)
    rule = lowered(mlir.lower_fun(lambda x, body: fn(x), multiple_results=False))
    mlir.register_lowering(call, rule, platform)
    return lambda x: call.bind(x, body=jax.make_jaxpr(jax.jit(fn))(x))


def interpreted(**options):
    return lambda x: pl.pallas_call(into_a_ref(loop), x, interpret=True, **options)(x)


BLOCKS = pl.BlockSpec((*X.shape[:-1], X.shape[-1] // 2), lambda i: (*[0] * (X.ndim - 1), i))


@pytest.mark.parametrize(
    "fn",
    [
        foreign(loop),
        foreign(foreign(loop)),
        lambda x: lax.scan(lambda h, row: (foreign(jnp.sin)(h + row), h), x[0], x),
        interpreted(),
        interpreted(grid=2, in_specs=[BLOCKS], out_specs=BLOCKS),
    ],
    ids=["primitive", "nested", "in a loop", "pallas", "pallas with a grid"],
)
def test_what_is_lowered_as_plain_jax_is_entered(fn):
    outcome = check(fn, X)
    assert outcome.applied("kernel")
    assert not outcome.causes("kernel")


def test_opening_alone_changes_nothing():
    fn = foreign(jnp.sin)
    assert check(fn, X).lowered.as_text() == jax.jit(fn).lower(X).as_text()


@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("their_call", foreign(loop, lambda rule: lambda *args, **params: rule(*args, **params))),
        ("their_call", foreign(loop, platform="cpu")),
        ("pallas_call", interpreted(cost_estimate=pl.CostEstimate(1, 1, 1))),
    ],
)
def test_a_loop_that_cannot_be_entered_is_a_finding(name, fn):
    (finding,) = check(fn, X).findings
    assert (finding.kind, finding.applied) == ("kernel", False)
    assert finding.cause == "unreachable"
    assert f"`{name}`" in finding.detail
    assert "helpers.py" in finding.source


def test_a_custom_partitioning_across_devices_is_a_finding():
    mesh = jax.make_mesh((2,), ("lanes",), axis_types=(jax.sharding.AxisType.Auto,))
    x = jax.device_put(
        np.ones((24, 4, 8), np.float32), jax.NamedSharding(mesh, jax.P(None, "lanes"))
    )
    (finding,) = cliffless.explain(partitioned(loop))(x).findings
    assert finding.cause == "unreachable"
