import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import cliffless
from cliffless.api.counting import of_executable
from cliffless.profiling import causes, peaks
from cliffless.profiling.launches import launches_of
from cliffless.profiling.ledger import Ledger

H100 = "NVIDIA H100 80GB HBM3"


def launches_and_cost(fn, *shape, dtype=jnp.float32):
    compiled = fn.lower(jax.ShapeDtypeStruct(shape, dtype)).compile()
    return [*launches_of(of_executable(compiled)).values()], cliffless.cost_of(compiled)


def timing(*, seconds, rest=0, device=H100, machines=1, cause=None, precision="bfloat16", **work):
    ledger = Ledger({}, 1, 0, device, machines)
    ledger.account("model.py:1").add_time(seconds, cause)
    ledger.account("model.py:1").figures.update(work)
    ledger.account("model.py:1").flops_by_precision[precision] = 1
    ledger.account("").add_time(rest)
    return ledger.timing([])


@pytest.mark.parametrize(
    ("figures", "is_flagged"),
    [
        ({"seconds": 1, "flops": 989e12 / 21}, True),
        ({"seconds": 1, "flops": 989e12 / 19}, False),
        ({"seconds": 1, "bytes_accessed": 3.35e12 / 19}, False),
        ({"seconds": 1, "bytes_accessed": 3e12, "avoidable_bytes": 2.9e12}, True),
        ({"seconds": 1, "rest": 8.9}, True),
        ({"seconds": 1, "rest": 9.1}, False),
        ({"seconds": 1e-5}, False),
        ({"seconds": 1, "unknown": 1}, False),
        ({"seconds": 1, "unknown": 1, "cause": causes.launches_per_step(9)}, True),
        ({"seconds": 1, "device": "Radeon"}, False),
    ],
)
def test_a_cliff_takes_over_a_tenth_and_runs_under_a_twentieth(figures, is_flagged):
    flagged = [line.source for line in timing(**figures).lines if line.cliff]
    assert flagged == ["model.py:1"] * is_flagged


@pytest.mark.parametrize(
    ("device", "precision", "peak"),
    [
        (H100, "bfloat16", 989e12),
        (H100, "float32", 495e12),
        ("NVIDIA A100-SXM4-80GB", "float64", 19.5e12),
        ("TPU v5 lite", "int8", 394e12),
        ("TPU v5 lite", "float32", 197e12),
    ],
)
def test_accelerators_peaks_are_by_precision_and_add_up(device, precision, peak):
    found = timing(seconds=1, flops=peak, device=device, precision=precision, machines=4)
    assert found.utilisation == pytest.approx(1 / 4)
    assert "data sheet" in found.peak.origin


def test_an_unknown_device_has_no_utilisation():
    found = timing(seconds=1, flops=1e9, device="Radeon")
    assert (found.utilisation, found.flops_per_second) == (None, 1e9)
    assert found.notes == ("The peak speeds of Radeon are not known.",)


def test_a_cpu_is_measured_again_only_if_a_program_beats_it(monkeypatch):
    speeds = iter([50, 100, 90])
    monkeypatch.setattr(peaks, "_measured", {})
    monkeypatch.setattr(peaks, "_product_speed", lambda _: next(speeds))
    found = [peaks.peak_of("cpu", "float32", achieved) for achieved in (10, 10, 80, 90, 120)]
    assert [peak.flops_per_second for peak in found] == [50, 50, 100, 100, 120]
    assert ["measured" in peak.origin for peak in found] == [True] * 4 + [False]


@pytest.mark.parametrize(
    ("dtype", "precision"), [(jnp.complex64, "float32"), (jnp.int32, "float32"), (float, "float64")]
)
def test_a_launch_has_the_precision_of_its_operands(dtype, precision, x64):
    launches, _ = launches_and_cost(jax.jit(lambda x: x * x), 64, 64, dtype=dtype)
    assert {each.precision for each in launches} == {precision}


def test_a_large_temporary_is_a_cause():
    def fn(x):
        pairs = jnp.exp(x[:, None] * x[None])
        return pairs @ x, x @ pairs

    launches, _ = launches_and_cost(jax.jit(fn), 2000)
    assert "it goes through a temporary of 16.0 MB" in {x.cause.detail for x in launches if x.cause}
    assert not any(each.cause for each in launches_and_cost(jax.jit(fn), 200)[0])


STEPS = [
    jnp.tanh,
    jnp.transpose,
    jnp.linalg.inv,
    lambda x: x @ x,
    lambda x: jnp.sort(x) + x.sum(0),
    lambda x: lax.scan(lambda h, row: (h * row + 1,) * 2, x[0], x)[1],
    lambda x: lax.fori_loop(0, 9, lambda _, h: jnp.fft.fft(h).real, x),
]


@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=3))
def test_random_programs_launch_all_that_they_cost(steps):
    def fn(x):
        for step in steps:
            x = step(x)
        return x

    launches, cost = launches_and_cost(cliffless.jit(fn), 24, 24)
    assert sum(each.work.flops * each.runs for each in launches) == pytest.approx(cost.flops, abs=1)
    assert sum(x.work.bytes_accessed * x.runs for x in launches) == cost.bytes_accessed
    assert all(each.source.startswith(__file__) for each in launches if each.work.flops)
