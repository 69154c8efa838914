"""A slow line here outweighs the others a hundredfold, so no test depends on the machine's load."""

import inspect
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import indrnn_args, indrnn_scan, normal
from jax import lax

import cliffless
from cliffless.compat import profiler
from cliffless.profiling import peaks

X = jnp.asarray(normal(256, 256))


def profiled(fn, *args, **kwargs):
    return cliffless.profile(fn, seconds=0)(*args, **kwargs)


def line_of(profile, fn, text):
    lines, first = inspect.getsourcelines(fn)
    (number,) = (first + i for i, line in enumerate(lines) if text in line)
    (line,) = (each for each in profile.lines if each.source == f"{__file__}:{number}")
    return line


def slowest(profile):
    return next(line for line in profile.lines if line.source != "(unattributed)")


def sorting(x):
    small = jnp.tanh(x[0, :8])
    return small, jnp.sort(jnp.tile(x, (8, 1)).ravel())


def multiplying(x):
    small = jnp.tanh(x[0, :8])
    return small, jnp.tile(x, (4, 4)) @ jnp.tile(x, (4, 4))


def looping(x):
    small = jnp.tanh(x[0, :8])
    return small, lax.fori_loop(0, 10**6, lambda _, h: jnp.sin(h + 1), x[0, 0])


def launching(x):
    small = jnp.tanh(x[0, :8])
    return small, lax.fori_loop(0, 10**5, lambda _, h: jnp.fft.fft(h).real / 4, x[0, :4])


def factorising(x):
    small = jnp.tanh(x[0, :8])
    return small, jnp.linalg.svd(x.reshape(-1, 4, 4))


def calling_back(x):
    small = jnp.tanh(x[0, :8])
    return small, jax.pure_callback(lambda v: (time.sleep(0.05), v)[1], x[0], x[0])


@pytest.mark.parametrize(
    ("fn", "causes"),
    [
        (sorting, {"kernel"}),
        (multiplying, {"unknown"}),
        (looping, {"kernel"}),
        (launching, {"launches", "unknown"}),
        (factorising, {"tiny_matrices"}),
        (calling_back, {"callback"}),
    ],
)
def test_the_slow_line_comes_first_and_the_lines_add_up(fn, causes, monkeypatch):
    far_above = cliffless.Peak(1e15, 1e15, "float32", "made up")
    monkeypatch.setattr(peaks, "_of_this_cpu", lambda *_: far_above)
    profile = profiled(fn, X)
    line = line_of(profile, fn, "return")
    assert line is slowest(profile)
    assert line.cliff.cause in causes
    times = [each.seconds for each in profile.lines]
    assert times == sorted(times, reverse=True)
    assert sum(times) == pytest.approx(profile.seconds)
    assert profile.flops == profile.report.cost.flops
    assert profile.flops_per_second == profile.flops / profile.seconds
    assert ("sampled" in str(profile)) == (fn is launching)


def test_a_kernel_has_its_loops_line_work_and_findings():
    profile = profiled(indrnn_scan, *indrnn_args())
    line = slowest(profile)
    (finding,) = line.findings
    assert (finding.kind, finding.applied, finding.source) == ("kernel", True, line.source)
    assert (line.flops, line.bytes_accessed) == (profile.flops, profile.bytes_accessed)
    assert "cliffless_" not in str(profile)


def test_a_kernel_of_several_lines_has_the_line_of_its_finding():
    def forces(x):
        offsets = x[:, None] - x[None]
        weights = ((offsets * offsets).sum(-1) + 1) ** -2
        return (offsets * weights[..., None]).sum(1)

    (finding,) = slowest(profiled(forces, jnp.asarray(normal(3000, 3)))).findings
    assert (finding.kind, finding.applied) == ("array_ops", True)


def test_a_line_in_a_loop_has_the_loops_findings():
    def step(h, _):
        return jnp.fft.fft(h).real / 16, None

    profile = profiled(lambda x: lax.scan(step, x, length=20)[0], X)
    assert [each.cause for each in line_of(profile, step, "fft").findings] == ["primitive"]


def test_a_librarys_work_is_its_callers_and_recomputing_is_not_the_models():
    def loss(model, batch, *, scale):
        outputs = lax.map(jax.checkpoint(lambda x: jax.vmap(model)(x)), batch["x"])
        return scale * (outputs**2).sum()

    model = eqx.nn.MLP(256, 256, 256, 2, key=jax.random.key(0))
    step = eqx.filter_jit(eqx.filter_grad(loss), donate="all")
    profile = profiled(step, model, {"x": X.reshape(2, 128, 256)}, scale=2.0)
    assert not X.is_deleted()
    assert not any("site-packages" in line.source for line in profile.lines)
    line = line_of(profile, loss, "checkpoint")
    assert line.flops > 0.95 * profile.flops
    for each in (profile, line):
        assert each.model_utilisation / each.utilisation == pytest.approx(8 / 10, abs=0.02)


def test_state_that_a_function_changes_stays_as_it_was():
    norm, ref = nnx.BatchNorm(256, rngs=nnx.Rngs(0)), jax.new_ref(X)
    assert profiled(nnx.jit(lambda module, x: module(x)), norm, X).flops
    assert profiled(lambda r: r.__setitem__(..., r[...] + 1), ref).flops == X.size
    assert not norm.mean[...].any()
    np.testing.assert_array_equal(ref[...], X)


@pytest.mark.parametrize("how", ["sharded", "pmap"])
def test_several_devices_share_the_cpu_and_add_their_work(how):
    def product(x):
        return x @ X

    mesh = jax.make_mesh((4,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    split = jax.device_put(X, jax.NamedSharding(mesh, jax.P("rows")))
    call = (product, split) if how == "sharded" else (jax.pmap(product), X.reshape(4, 64, 256))
    profile = profiled(*call)
    assert line_of(profile, product, "@").flops == profile.flops == 2 * 256**3
    assert profile.peak.bytes_per_second == profiled(product, X).peak.bytes_per_second


@pytest.mark.parametrize(("steps", "takes_product"), [(3, True), (7, False)])
def test_loops_and_branches_count_as_they_ran(steps, takes_product):
    def fn(x, steps, takes_product):
        x = lax.fori_loop(0, steps, lambda _, h: h @ x, x)
        return lax.cond(takes_product, lambda: x @ x, lambda: x)

    profile = cliffless.profile(cliffless.jit(fn, disable="kernel"))(X, steps, takes_product)
    assert not profile.is_lower_bound
    for flops in (profile.flops, profile.model_flops):
        assert flops == pytest.approx((steps + takes_product) * 2 * 256**3, rel=0.01)


def test_work_that_is_not_known_is_a_lower_bound_and_no_cliff():
    profile = profiled(lambda x: lax.while_loop(lambda h: h[0] < 1e6, lambda h: h + 1, x), X[0])
    assert slowest(profile).is_lower_bound
    assert slowest(profile).cliff is None
    assert "≥" in str(profile)


def test_a_declared_cost_is_the_lines():
    product = cliffless.with_cost(lambda x: jnp.tanh(x @ x), flops=12345)
    assert profiled(product, X).flops == 12345


def test_the_peak_follows_the_precision(x64):
    assert profiled(lambda x: x @ x, X.astype(float)).peak.precision == "float64"
    assert "in float32" in str(profile := profiled(lambda x: x @ x, X))
    assert "this CPU" in profile.peak.origin
    assert 0 < profile.utilisation <= 1


def test_it_compiles_the_function_once():
    assert profiled(multiplying, X).report.compilations == 1


def halved(x):
    return jnp.fft.ifft(jnp.fft.fft(x)).real / 2


@pytest.mark.parametrize(
    "fn", [multiplying, lambda x: lax.while_loop(lambda h: abs(h).sum() > 1, halved, x)]
)
def test_totals_are_given_while_the_profiler_is_in_use(fn, tmp_path):
    with jax.profiler.trace(tmp_path):
        profile = profiled(fn, X)
    assert "already in use" in str(profile)
    assert [(x.source, x.seconds) for x in profile.lines] == [("(unattributed)", profile.seconds)]
    assert profile.flops == profile.report.cost.flops
    assert [*tmp_path.glob("**/*.xplane.pb")]


def test_totals_are_given_without_events(monkeypatch):
    monkeypatch.setattr(profiler, "_of_a_thread", lambda *_: ())
    profile = profiled(multiplying, X)
    assert "no events" in str(profile)
    assert profile.utilisation > 0


@pytest.mark.parametrize("call", [(lambda: None,), (lambda x: x, X), (jnp.cumsum, X)])
def test_programs_with_no_line_of_the_users(call):
    profile = profiled(*call)
    assert profile.seconds > 0
    assert "Profile of" in profile._repr_html_()
    assert "no events" not in str(profile)


def test_copying_numpy_arguments_is_named():
    assert "4.0 MB of NumPy arguments" in str(profiled(jnp.sum, np.ones(10**6, np.float32)))


def test_an_error_leaves_the_profiler_free():
    calls = []

    def fails_later(x):
        calls.append(x)
        if len(calls) > 2:
            raise ValueError("the third call")
        return x

    with pytest.raises(Exception, match="the third call"):
        profiled(lambda x: jax.pure_callback(fails_later, x, x), X)
    assert not profiled(multiplying, X).notes


def test_with_the_passes_off_it_profiles_stock(monkeypatch):
    monkeypatch.setenv("CLIFFLESS", "off")
    profile = profiled(factorising, X)
    assert not profile.report.findings
    assert slowest(profile) is line_of(profile, factorising, "return")


def test_bad_input():
    with jax.disable_jit(), pytest.raises(ValueError, match="Is jit disabled"):
        profiled(lambda x: x + 1, X)
    with pytest.raises(TypeError, match="profile takes a function, not int"):
        cliffless.profile(3)
    with pytest.raises(ValueError, match="seconds must be"):
        cliffless.profile(sorting, seconds=-1)
    with pytest.raises(TypeError, match="profile runs the function, so it needs arrays"):
        profiled(sorting, jax.ShapeDtypeStruct((4, 4), jnp.float32))
