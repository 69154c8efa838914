"""The GPU's layouts, limits and arithmetic. Without a device, kernels run in the emulator."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends import CPU, RUNS, as_gpu, check, fires, needs_gpu_backend, on_the_host
from helpers import explained, indrnn, indrnn_args, indrnn_scan, normal
from jax import lax

import cliffless
from benchmarks import bodies
from benchmarks.gpu_check import emulator
from cliffless.api.explain import observed
from cliffless.codegen import ir
from cliffless.codegen.gpu import launching, layouts, ptx, toolkit
from cliffless.compat.gpus import Gpu, gpu_for
from cliffless.passes.kernel import gpu
from cliffless.perf.choice import MOST_TRIES, Unfit

pytestmark = [pytest.mark.on_device, needs_gpu_backend]


def causes(fn, *args, **options):
    with as_gpu():
        return explained(fn, *args, **options).causes("kernel")


def spilling(monkeypatch, does_it):
    """Makes the assembler say so of some layouts. Returns a list of those that it is given."""
    tried, module = [], emulator if CPU else launching
    real = module.launch

    def launch(layout, target):
        tried.append(layout)
        if does_it(layout):
            raise Unfit("device_limit", "a step does not fit in the registers")
        return real(layout, target)

    monkeypatch.setattr(module, "launch", launch)
    return tried


@pytest.fixture
def launched(monkeypatch):
    """The layouts that were compiled."""
    return spilling(monkeypatch, lambda _: False)


@pytest.mark.parametrize(
    "fn",
    [
        indrnn_scan,
        indrnn,
        lambda x, w: lax.fori_loop(0, 96, lambda i, h: jnp.tanh(x[i] + w * h), x[0]),
    ],
)
def test_independent_lanes_get_a_thread_each_and_load_ahead(fn, launched):
    with as_gpu():
        outcome = check(fn, *indrnn_args(96, (5, 40)), eager=fn is indrnn)
    assert (
        "200 lanes run as one GPU kernel, with a thread each" in outcome.applied("kernel")[0].detail
    )
    (steps,) = (s for s in ir.walk(launched[0].body) if isinstance(s, ir.Loop) and s.unrolled)
    assert steps.counter.extent >= 8
    moving = [
        s for s in ir.walk(steps.body) if isinstance(s, ir.Load) and s.address.factor(steps.counter)
    ]
    assert moving
    assert all(load.buffer in launched[0].private for load in moving)


def test_a_coupled_state_gets_a_block_for_each_batch_element(launched):
    fn, args = bodies.gru(32, 20, steps=8)
    with as_gpu():
        outcome = check(fn, *args)
    assert "20 lanes run as one GPU kernel, with a block" in outcome.applied("kernel")[0].detail
    assert 0 < launched[0].shared_bytes < args[0]["h"].nbytes  # the weights are not copied


def test_sums_that_the_assembler_may_not_unroll(monkeypatch):
    real = gpu.layouts
    monkeypatch.setattr(
        gpu, "layouts", lambda kernel: (replace(each, keeps_loops=True) for each in real(kernel))
    )
    fn, args = bodies.gru(24, 2, steps=8)
    fires("gpu, blocks", fn, *args)


def rotating(state, rows):
    return lax.scan(lambda h, x: (jnp.roll(h, 67) * 3 + x + h.sum(), None), state, rows)[0]


@on_the_host
@pytest.mark.parametrize("removed", [0, 1])
def test_the_emulator_fails_when_a_barrier_is_removed(removed, monkeypatch):
    def mirroring(state, other):
        def step(states, _):
            new = states[0] + states[1][::-1]
            return (new, states[1] + new[::-1]), None

        return lax.scan(step, (state, other), length=9)[0]

    def without_one(statement):
        if not isinstance(statement, ir.Loop):
            return statement
        position = [i for i, s in enumerate(statement.body) if s == ir.Barrier()][removed]
        return replace(statement, body=statement.body[:position] + statement.body[position + 1 :])

    args, real = (99 * normal(2, 128)).astype(np.int32), layouts.with_barriers
    fires("gpu, blocks", mirroring, *args)
    monkeypatch.setattr(layouts, "with_barriers", lambda *a: tuple(map(without_one, real(*a))))
    with pytest.raises(AssertionError, match="not equal"):
        fires("gpu, blocks", mirroring, *args)


def test_what_shared_memory_cannot_hold_goes_to_a_workspace(launched):
    def fn(x):
        return lax.map(lambda row: jnp.roll(jnp.roll(row, 1) + row[::-1], 2)[::999], x)

    fires("gpu, blocks", jax.vmap(fn), (99 * normal(2, 8, 9000)).astype(np.int32))
    assert launched[0].shared_bytes <= layouts.MOST_SHARED_BYTES
    assert launched[0].spilled_bytes


def test_large_steps_are_left_to_xla_and_unrolled_if_launches_dominate():
    fn, args = bodies.gru(1024)
    assert "large_product" in causes(fn, *args)
    fn, args = bodies.diffusion(200, 200)
    assert "large_step" in causes(fn, *args)
    with as_gpu():
        assert "unroll=" in check(fn, *args).applied("reroll")[0].detail
        assert not explained(fn, *args, disable="reroll").applied("reroll")
        assert not explained(fn, jax.ShapeDtypeStruct((4000, 4000), np.float32)).applied("reroll")


def test_declines_past_the_devices_limits(monkeypatch):
    def chain(*values):
        return lax.scan(
            lambda v, _: ([a * b for a, b in zip(v, v[1:] + v[:1], strict=True)], None),
            list(values),
            length=9,
        )[0]

    assert "device_limit" in causes(chain, *normal(200))
    tables = [normal(9, 2, seed=i) for i in range(520)]
    assert "device_limit" in causes(lambda *xs: lax.map(sum, xs), *tables, disable="reroll")
    monkeypatch.setattr(gpu, "MOST_BLOCKS", 0)
    assert "device_limit" in causes(indrnn_scan, *indrnn_args())


def lowered_for_cuda(fn, *args):
    jitted, reports = observed(fn)
    text = jitted.trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    return text, reports[0].findings[0]


def test_ptx_is_launched_through_xlas_own_call():
    text, _ = lowered_for_cuda(rotating, np.zeros(128, np.int32), np.zeros((9, 128), np.int32))
    assert all(
        word in text for word in (launching.TARGET, "bar.sync", ".maxntid", "shared_mem_bytes")
    )
    assert "stablehlo.while" not in text


def test_declines_without_libdevice_or_with_many_spills(monkeypatch):
    for cache in (ptx._library, ptx._compile):
        cache.cache_clear()
    monkeypatch.setattr(toolkit, "libdevice", lambda: None)
    assert lowered_for_cuda(lambda x: lax.map(jnp.sin, x), normal(9, 9))[1].cause == "toolchain"
    assert lowered_for_cuda(indrnn_scan, *indrnn_args())[1].applied
    monkeypatch.setattr(toolkit, "assemble", lambda *_: toolkit.Usage(255, 4000, 4000))
    assert lowered_for_cuda(rotating, normal(9), normal(9, 9))[1].cause == "device_limit"


class Device:
    def __init__(self, compute_capability):
        self.compute_capability = compute_capability


class Backend:
    platform, runtime_type = "gpu", "compile_only_runtime"


def test_the_capability_comes_from_the_devices():
    assert gpu_for(("cuda",), Backend(), [Device("12.0"), Device("8.6")]) == Gpu(86)
    assert gpu_for(("gpu",), Backend(), [Device("gfx90a")]) is None
    assert gpu_for(("cuda", "cpu"), Backend(), [Device("9.0")]) is None


@on_the_host
@pytest.mark.parametrize(
    ("capability", "header"), [(75, "6.3 75"), (86, "7.0 80"), (120, "7.8 90")]
)
def test_ptx_has_the_oldest_version_that_knows_its_architecture(capability, header):
    with emulator.targeting(Gpu(capability)):
        text = cliffless.jit(lambda x: rotating(x[0], x)).lower(normal(9, 9)).as_text()
    assert r".version {}\0A.target sm_{}\0A".format(*header.split()) in text


def test_the_next_layout_is_tried_when_the_best_spills(monkeypatch):
    tried = spilling(monkeypatch, lambda layout: layout.team == 1)
    fn, args = bodies.gru(6, 3, steps=9)
    assert "a block of" in fires("gpu, threads", fn, *args).applied("kernel")[0].detail
    assert tried[0].team == 1


def test_a_slower_layout_is_not_tried_if_xla_would_beat_it(monkeypatch):
    tried = spilling(monkeypatch, lambda _: True)
    monkeypatch.setattr(gpu, "seconds_of", lambda layout: 0 if layout.team == 1 else 1)
    assert "device_limit" in causes(rotating, normal(9), normal(9, 9))
    assert [layout.team for layout in tried] == [1]


def test_the_search_for_a_layout_that_fits_has_a_budget(monkeypatch):
    tried = spilling(monkeypatch, lambda _: True)
    monkeypatch.setattr(gpu, "seconds_of", lambda _: 0)
    assert "device_limit" in causes(jax.vmap(rotating), normal(2, 600), normal(2, 9, 600))
    assert len(tried) == MOST_TRIES


@pytest.mark.applies("kernel")
@pytest.mark.skipif(not RUNS, reason="this is about results")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_multiply_is_not_fused_with_an_add(dtype, x64):
    """XLA's is not either. A fused one leaves the rounding error of `b * b`, of either sign."""
    a = normal(9, 64, dtype=dtype)
    with as_gpu():
        gaps = cliffless.jit(lambda *xs: lax.map(lambda x: x[0] * x[0] - x[1] * x[1], xs))(a, a)
    assert not np.any(gaps)


def test_the_terms_of_a_product_are_fused():
    def fn(matrix, xs):
        return lax.scan(lambda h, x: (matrix @ h + x, None), xs[0], xs)[0]

    assert "fma.rn.f32" in lowered_for_cuda(fn, normal(12, 12), normal(99, 12))[0]


@pytest.mark.parametrize("name", ["tanh", "erf", "sqrt", "rsqrt", "reciprocal"])
def test_float32_functions_over_their_whole_range(name):
    magnitudes = [*np.logspace(-30, 30, 300), *np.linspace(0, 10, 1697), np.inf, np.nan, 4e-4]
    x = np.float32([magnitudes, np.negative(magnitudes)]).reshape(8, -1)
    function = getattr(lax, name)
    outcome = fires("gpu, threads", lambda x: lax.map(function, x), x)
    if RUNS:
        np.testing.assert_allclose(outcome.compiled(x), function(x), rtol=1e-6)
