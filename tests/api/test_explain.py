import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import indrnn, indrnn_args

import cliffless
from cliffless.jaxpr.walk import Pass
from cliffless.passes import pipeline

X, W = indrnn_args()


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def cell(h, x):
    return jnp.tanh(h + x)


def two_loops(x):
    h = x[0]
    for t in range(len(x)):
        h = cell(h, x[t])
    return jax.lax.scan(lambda h, x: (jnp.fft.fft(h + x).real, None), h, x)[0]


def test_findings_name_the_users_lines():
    report = cliffless.explain(two_loops)(X)
    python_loop, scan = line_of(two_loops, "cell("), line_of(two_loops, "scan(")
    assert [(f.kind, f.applied, f.source) for f in report.findings] == [
        ("reroll", True, python_loop),
        ("kernel", True, python_loop),
        ("kernel", False, scan),
    ]
    assert f"{scan}: kernel declined: kernels do not support `fft`" in str(report)


def test_a_loop_inside_a_jax_function_is_reported_at_its_call():
    def lookup(table, queries):
        return jnp.searchsorted(table, queries)

    (finding,) = cliffless.explain(lookup)(np.arange(999.0), W).findings
    assert finding.source == line_of(lookup, "searchsorted")


def test_a_loop_over_a_library_function_is_reported_in_the_users_code():
    library = {}
    source = "import jax\ndef cell(h, x): return jax.numpy.tanh(h + x)"
    exec(compile(source, "/lib/site-packages/cells.py", "exec"), library)

    def run(x):
        h = x[0]
        return jnp.stack([h := library["cell"](h, row) for row in jnp.unstack(x)])

    assert cliffless.explain(run)(X).findings[0].source == line_of(run, "jnp.stack")


def test_takes_shapes_and_runs_nothing():
    huge = jax.ShapeDtypeStruct((24, 10**6, 10**4), np.float32)
    report = cliffless.explain(indrnn)(huge, weight=jax.ShapeDtypeStruct((10**4,), np.float32))
    assert [f.applied for f in report.findings] == [True, True]


@pytest.mark.parametrize("jit", [jax.jit, cliffless.jit])
def test_keeps_the_options_of_a_jitted_function_and_reports_every_time(jit):
    jitted = jit(lambda x, steps: indrnn(x[:steps], W), static_argnums=1)
    jitted.lower(X, 20)
    for _ in range(2):
        assert "20 steps" in cliffless.explain(jitted)(X, 20).findings[0].detail


def test_respects_disable():
    findings = cliffless.explain(cliffless.jit(indrnn, disable="kernel"))(X, W).findings
    assert [finding.kind for finding in findings] == ["reroll"]


def test_a_program_without_a_cliff():
    report = cliffless.explain(jnp.sin)(X)
    assert report.findings == ()
    assert "No findings" in str(report)


def test_passes_are_told_the_platform_mesh_and_shardings(monkeypatch):
    contexts = []

    def spy(jaxpr, context):
        contexts.append(context)
        return jaxpr, []

    monkeypatch.setitem(pipeline.PASSES, "reroll", Pass(spy))
    mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    sharding = jax.NamedSharding(mesh, jax.P(None, None, "data"))
    cliffless.explain(lambda x, w: x * w)(jax.device_put(X, sharding), W)
    (context,) = contexts
    assert (context.platform, context.portable, context.mesh) == ("cpu", False, mesh)
    assert context.shardings == (sharding, None)
    assert [list(map(bool, axes)) for axes in context.split_axes] == [[False, False, True], [False]]


@pytest.mark.parametrize("target", ["a100", "TPU-V4", 4, ["h100"]])
def test_an_unknown_target(target):
    with pytest.raises(ValueError, match="The targets are: h100, tpu-v4, tpu-v5e, tpu-v6e"):
        cliffless.explain(jnp.sin, target=target)


@pytest.mark.parametrize(("target", "extra"), [("h100", "cuda"), ("tpu-v5e", "tpu")])
def test_a_missing_compiler_names_the_extra(target, extra, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install '\.\[{extra}\]'"):
        cliffless.explain(jnp.sin, target=target)
