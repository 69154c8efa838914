"""The two counts on the CPU, and what is reported with them."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from costed import PRODUCTS, ROUTINES, assert_counts, check_gpt2, convolve, layers, matrices, shaped
from helpers import indrnn, indrnn_args, indrnn_scan
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import cliffless
from benchmarks.programs.slices import unpack_triangles

PRODUCT = 2 * 64**3


@pytest.mark.parametrize("name", [*PRODUCTS, *ROUTINES])
def test_both_counts_match_the_textbook(name):
    case = (PRODUCTS | ROUTINES)[name]
    assert_counts(cliffless.cost(case.fn)(*case.shapes), case.flops, case.tolerance)


@pytest.mark.parametrize("scanned", [False, True])
def test_gpt2_matches_the_closed_formula(scanned):
    cost = check_gpt2(None, scanned)
    assert f"Model/{'layers' if scanned else 'layer_0'}/up" in "\n".join(cost.by_scope)
    assert "gpt2.py" in next(iter(cost.by_source))


def test_dead_code_is_written_and_not_executed():
    cost = cliffless.cost(lambda a: (a @ a, a.T @ a)[0])(*matrices(64))
    assert (cost.flops, cost.model_flops) == (PRODUCT, 2 * PRODUCT)


@pytest.mark.parametrize("policy", [None, jax.checkpoint_policies.dots_saveable])
@pytest.mark.parametrize("nested", [False, True])
def test_remat_raises_flops_and_leaves_model_flops(policy, nested):
    def counted(wrap):
        block = wrap(lambda x, w: jnp.sin(x @ w) @ w)
        pair = (wrap if nested else lambda f: f)(lambda x, w: block(block(x, w), w))

        def loss(w, x):  # outside a loop, JAX 0.10's CPU compiler undoes a remat
            return lax.scan(lambda x, _: (pair(x, w), None), x, length=2)[0].sum()

        return cliffless.cost(jax.value_and_grad(loss))(*matrices(64, 64))

    plain, remat = counted(lambda f: f), counted(lambda f: jax.checkpoint(f, policy=policy))
    assert remat.model_flops == plain.model_flops
    assert (remat.flops > plain.flops + PRODUCT / 2) == (policy is None)


def test_padded_taps_count_only_in_the_model():
    cost = cliffless.cost(lambda x, w: convolve(x, w, padding="SAME"))(
        shaped(1, 4, 4, 8), shaped(3, 3, 8, 8)
    )
    assert (cost.flops, cost.model_flops) == (2 * 64 * 10**2, 2 * 64 * 12**2)


def test_a_transposed_convolution_counts_each_weight_once_per_input():
    def enlarge(x, w):
        return lax.conv_transpose(x, w, (2, 2), "SAME")

    cost = cliffless.cost(enlarge)(shaped(1, 8, 8, 4), shaped(3, 3, 4, 5))
    assert cost.model_flops == 2 * 64 * 9 * 20


def test_a_cumulative_sum_is_one_addition_per_element():
    assert cliffless.cost(jnp.cumsum)(shaped(4096)).model_flops == 4096
    assert cliffless.cost_of(jax.jit(jnp.cumsum).lower(shaped(4096))).model_flops == 4096


def test_transcendentals_bytes_and_memory():
    fn, x = jax.jit(lambda x: jnp.exp(x) + 1), shaped(1000)
    cost = cliffless.cost(fn)(x)
    assert (cost.flops, cost.transcendentals, cost.bytes_accessed) == (1000, 1000, 8000)
    assert cost.peak_memory == 8000
    donating = jax.jit(fn, donate_argnums=0)
    assert cliffless.cost(donating)(x).peak_memory == 4000
    assert cliffless.cost_of(donating.lower(x).compile().as_text()).peak_memory == 4000


def test_a_loop_reads_a_row_at_each_step_and_not_the_whole_array():
    cost = cliffless.cost(indrnn_scan)(shaped(1000, 256), shaped(256))
    assert 2 <= cost.bytes_accessed / (1000 * 256 * 4) <= 10


def test_the_estimate_of_peak_memory_is_near_the_compilers():
    compiled = (
        jax.jit(jax.grad(lambda x, w: layers(x, w).sum(), 1))
        .lower(shaped(512, 64), shaped(24, 64, 64))
        .compile()
    )
    exact, estimated = cliffless.cost_of(compiled), cliffless.cost_of(compiled.as_text())
    assert estimated.peak_memory == pytest.approx(exact.peak_memory, rel=0.15)
    assert (bool(exact.notes), bool(estimated.notes)) == (False, True)


def test_a_model_far_larger_than_memory():
    cost = cliffless.cost(layers)(shaped(2**16, 2**16), shaped(1000, 2**16, 2**16))
    assert_counts(cost, 1000 * 2 * 2**48)
    assert cost.peak_memory > 17e12


def test_breakdowns_name_the_operation_the_scope_and_the_line():
    def model(x):
        with jax.named_scope("encoder"):
            x = lax.scan(jax.named_call(lambda x, _: (x @ x, None), name="layer"), x, length=3)[0]
        return jnp.linalg.matmul(x.T, x)

    cost, line = cliffless.cost(jax.vmap(model))(shaped(2, 64, 64)), model.__code__.co_firstlineno
    assert cost.by_operation["dot"].flops == 8 * PRODUCT
    assert cost.by_scope["encoder/layer"].flops == 6 * PRODUCT
    assert cost.by_source[f"{__file__}:{line + 3}"].flops == 2 * PRODUCT
    for parts in (cost.by_operation, cost.by_scope, cost.by_source):
        assert sum(part.flops for part in parts.values()) == cost.flops
        assert sum(part.bytes_accessed for part in parts.values()) == cost.bytes_accessed


@pytest.mark.parametrize("kind", ["automatic", "explicit", "manual", "replicated"])
def test_devices_share_the_work_or_repeat_it(kind):
    mesh = jax.make_mesh(
        (4,), ("rows",), (AxisType.Explicit if kind == "explicit" else AxisType.Auto,)
    )
    x, w = (
        jax.ShapeDtypeStruct((64, 64), np.float32, sharding=NamedSharding(mesh, spec))
        for spec in (P() if kind == "replicated" else P("rows"), P())
    )

    def wrapped(fn):
        manual = jax.shard_map(fn, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
        return jax.jit(manual if kind == "manual" else fn)

    cost, copies = cliffless.cost(wrapped(jnp.matmul))(x, w), 4 if kind == "replicated" else 1
    assert (cost.devices, cost.model_flops, cost.flops) == (4, PRODUCT, copies * PRODUCT)
    assert cost.per_device.flops == copies * PRODUCT // 4
    assert "On each of 4 devices" in str(cost)
    lowered = wrapped(jnp.matmul).lower(x, w)
    assert cliffless.cost_of(lowered.compile().as_text()).flops == cost.flops
    assert cliffless.cost_of(lowered.as_text()).flops == PRODUCT
    declared = cliffless.with_cost(jnp.matmul, flops=lambda x, w: 100 * x.size)
    assert cliffless.cost(wrapped(declared))(x, w).flops == copies * 100 * 64**2


def test_a_plain_function_is_costed_as_stock_compiles_it():
    args = indrnn_args(steps=40, lanes=(8, 64))
    plain, stock, ours = (
        cliffless.cost(f)(*args) for f in (indrnn, jax.jit(indrnn), cliffless.jit(indrnn))
    )
    assert plain == stock
    assert "cliffless_loop" not in plain.by_operation
    assert ours.by_operation["cliffless_loop"].transcendentals == 40 * 512
    assert ours.model_flops == plain.model_flops == 2 * 40 * 512
    assert_counts(ours, plain.model_flops)


@pytest.mark.parametrize(
    ("fn", "shapes", "name", "flops"),
    [
        (lambda x, w: indrnn_scan(x * 2, w), [shaped(100, 512), shaped(512)], "loop", 3 * 51200),
        (lambda x: jnp.argsort(x)[:16], [shaped(10**6)], "select", 10**6 + 16 * 4),
        (unpack_triangles, [shaped(4000, 2080)], "scatter", 4000 * 2080),
    ],
)
def test_our_kernels_keep_their_cost_in_a_dump(fn, shapes, name, flops):
    cost = cliffless.cost_of(cliffless.jit(fn).lower(*shapes).compile().as_text())
    assert cost.by_operation[f"cliffless_{name}"].flops == flops
    assert cost.unknown == ()


def test_static_arguments_and_keywords():
    fn = jax.jit(lambda a, *, power: jnp.linalg.matrix_power(a, power), static_argnames="power")
    assert cliffless.cost(fn)(*matrices(64), power=4).flops == 2 * PRODUCT


def test_another_librarys_primitive_costs_what_it_lowers_to():
    square = Primitive("matrix_square")
    square.def_abstract_eval(lambda a: a)
    mlir.register_lowering(square, mlir.lower_fun(lambda a: a @ a, multiple_results=False))
    assert_counts(cliffless.cost(square.bind)(*matrices(64)), PRODUCT, 0)


def test_common_functions_leave_nothing_unknown():
    def mixture(x, key):
        noise = jax.random.normal(key, x.shape) * jax.random.bernoulli(jax.random.split(key)[0])
        pooled = lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (2, 2), "VALID")
        special = jax.scipy.special.erf(x) + jax.scipy.special.gammaln(x) + jnp.arctan(x) ** 3
        picked = x.at[jnp.argmax(x, 0)].add(1)[jnp.argsort(x[0])].cumsum(0)
        return (noise * special * picked * jnp.linalg.inv(x)).sum() + pooled.std()

    cost = cliffless.cost(jax.value_and_grad(mixture))(shaped(8, 8), jax.random.key(0))
    assert cost.unknown == ()
    assert not cost.is_lower_bound


def test_the_table_shows_a_kernel_by_its_line():
    cost = cliffless.cost(cliffless.jit(indrnn_scan))(*indrnn_args())
    ((source, kernel),) = cost.by_kernel.items()
    assert kernel == cost.by_operation["cliffless_loop"]
    assert min(kernel.flops, kernel.bytes_accessed, kernel.peak_memory) > 0
    assert re.search(rf"^kernel at .*helpers.py:{source.rpartition(':')[2]} ", str(cost), re.M)
    assert "cliffless_" not in str(cost)


def test_the_table_the_json_and_the_roofline():
    cost = cliffless.cost(jnp.matmul)(*matrices(4096, 4096))
    assert cost.arithmetic_intensity == pytest.approx(2 * 4096 / 12)
    assert cost.roofline_seconds("h100") == pytest.approx(2 * 4096**3 / 989e12)
    assert cost.roofline_seconds((1e15, 1e9)) == pytest.approx(12 * 4096**2 / 1e9)
    assert "137 G" in str(cost)
    assert "h100 is 139 µs, set by compute" in cost.table("h100")
    assert json.loads(cost.to_json("tpu-v4"))["by_operation"]["dot"]["flops"] == cost.flops
    with pytest.raises(ValueError, match=r"Unknown device 'z80'.*h100"):
        cost.roofline_seconds("z80")
