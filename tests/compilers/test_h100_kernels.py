"""Generated kernels through NVIDIA's assembler and XLA's real GPU compiler. Nothing is run."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absent import spec
from flax import linen as nn
from jax import lax

import cliffless
from benchmarks import bodies
from benchmarks.gpu_check.launch_counts import launch_counts
from benchmarks.gpu_check.peers import pallas_indrnn
from benchmarks.programs import PROGRAMS
from cliffless.codegen.gpu import launching, probes, toolkit
from cliffless.codegen.llvm import scalar
from cliffless.compat.gpus import Gpu, driver_version
from cliffless.compat.targets import tracing_for
from cliffless.passes.kernel import gpu

KERNEL_NAME = r"cliffless_[0-9a-f]{16}"
NAMES = [
    "loop_indrnn",
    "unrolled_indrnn",
    "unrolled_returns",
    "loop_kalman_solve",
    "loop_metropolis",
]
NAMES += ["loop_hmm_forward", "loop_adaptive_ode", "loop_searchsorted", "loop_table_history"]
LOOPS = {name: (lambda p=PROGRAMS[name]: (p.fn, p.make_args()), 1) for name in NAMES} | {
    "map_coordinates": (lambda: bodies.advection(5000), 1),
    "gru": (lambda: bodies.gru(128, 64), 1),
    "gru gradient": (lambda: bodies.gru(64, 0, grad=True), 2),
    "batched gru gradient": (lambda: bodies.gru(32, 16, grad=True), 2),
    "equinox gru step": (lambda: bodies.equinox_step(32, 8), 2),
    "large gru gradient": (lambda: bodies.gru(64, 32, grad=True), 2 + 3),  # one for each weight
    "large equinox gru step": (lambda: bodies.equinox_step(128, 32), 2 + 4),
}


@pytest.fixture
def launched(monkeypatch):
    seen, real = [], launching.launch
    monkeypatch.setattr(
        launching, "launch", lambda layout, target: seen.append(layout) or real(layout, target)
    )
    return seen


def lowered(fn, args):
    return cliffless.jit(fn).lower(
        *jax.tree.map(lambda x: spec("h100", np.shape(x), x.dtype), args)
    )


def assert_no_spills(layout):
    for capability in (80, 90):
        kernel, usage = launching.assembled(layout, capability)
        assert f".target sm_{capability}" in kernel.text
        assert usage.spilled_bytes == 0
        assert 0 < usage.registers * layout.threads <= 65536


@pytest.mark.parametrize("name", LOOPS)
def test_each_loop_is_one_launch_without_spills(name, launched, tmp_path):
    make, loops = LOOPS[name]
    with jax.enable_x64(name in PROGRAMS and PROGRAMS[name].needs_x64):
        lowered(*make()).compile(compiler_options={"xla_dump_to": str(tmp_path)})
    (launches,) = (path.read_text() for path in tmp_path.glob("*thunk_sequence.txt"))
    assert "kWhile" not in launches
    assert len(re.findall(KERNEL_NAME, launches)) == len(launched) == loops
    for layout in launched:
        assert_no_spills(layout)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_every_function_assembles(dtype, launched):
    names = (scalar.EMITTERS.keys() & set(dir(lax))) - {
        "fma",
        "select",
        "clz",
        "population_count",
        "nextafter",
    }
    binary = {
        "add",
        "sub",
        "mul",
        "div",
        "rem",
        "max",
        "min",
        "pow",
        "atan2",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
    }

    def step(x):
        functions = [name for name in sorted(names) if not name.startswith("shift")]
        return (
            [getattr(lax, f)(*[x, x + 1][: 1 + (f in binary)]) for f in functions],
            jnp.round(x),
            lax.round(x),
            x.astype(np.int8),
        )

    with jax.enable_x64(True):
        lowered(lambda x: lax.map(step, x), [np.zeros((99, 64), jnp.dtype(dtype))])
    assert_no_spills(*launched)


@pytest.mark.parametrize(("cell", "hidden"), [(nn.GRUCell, 128), (nn.OptimizedLSTMCell, 64)])
def test_the_gradient_of_a_flax_rnn_has_no_loop(cell, hidden, launched):
    model, xs = nn.RNN(cell(hidden)), np.zeros((32, 100, 16), np.float32)
    params = jax.eval_shape(model.init, jax.random.key(0), xs)
    slopes = jax.grad(lambda *args: (model.apply(*args) ** 2).mean())
    assert " while(" not in lowered(slopes, (params, xs)).compile().as_text()
    for layout in launched:
        assert_no_spills(layout)


def test_a_block_takes_over_when_a_threads_registers_are_too_few(launched, monkeypatch):
    monkeypatch.setattr(gpu, "seconds_of", lambda layout: 1e-12 * layout.team)
    assert launching.TARGET in lowered(*bodies.gru(20, 3, steps=11)).as_text()
    assert launched[0].team == 1
    assert launched[-1].team > 1
    assert_no_spills(launched[-1])


def roundings(ptx):
    """The kinds of float instruction that round. Without `.rn`, a `mul` may be fused."""
    return set(re.findall(r"\b(?:fma|mul|div|rcp|sqrt|rsqrt|ex2|lg2)\.[\w.]*f(?:32|64)", ptx))


def constants(ptx):
    return {int(bits, 16) & 0x7FFFFFFF for bits in re.findall(r"\b0f(\w{8})", ptx)}


FORMS = {
    **{name: getattr(lax, name) for name in ("sqrt", "rsqrt", "tanh", "erf", "exp", "log", "sin")},
    "div": lambda x: x / (x + 3),
    "multiply and add": lambda x: x * x + 3,
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FORMS)
def test_arithmetic_has_xlas_instructions_and_constants(name, dtype, launched, tmp_path, x64):
    dump = {"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": ".*"}
    jax.jit(FORMS[name]).lower(spec("h100", (33,), dtype)).compile(compiler_options=dump)
    stock = "".join(file.read_text() for file in tmp_path.glob("*.ptx"))
    lowered(lambda x: lax.map(FORMS[name], x), [np.zeros((99, 33), dtype)])
    ours = launching.assembled(*launched, 90)[0].text
    assert roundings(ours) == roundings(stock) != set()
    if dtype == "float32" and name in ("tanh", "erf"):  # the others' are libdevice's
        assert constants(ours) == constants(stock)


def test_the_self_check_launches_alone_and_from_a_graph(launched, tmp_path):
    given = jax.tree.map(lambda x: spec("h100", x.shape, x.dtype), probes.inputs(0))
    for rounds, program in probes.programs(Gpu(90)).items():
        folder = tmp_path / str(rounds)
        program.lower(given).compile(compiler_options={"xla_dump_to": str(folder)})
        # The second file, which is after XLA has formed graphs, exists only if it has.
        thunks = max(folder.glob("*thunk_sequence*.txt")).read_text()
        assert len(re.findall(KERNEL_NAME, thunks)) == 2 * rounds
        assert ("kCommandBuffer" in thunks) == (rounds == max(probes.ROUNDS))
    for layout in launched:
        assert_no_spills(layout)


def test_the_plugin_tells_the_drivers_version():
    assert isinstance(driver_version(), int)


@pytest.mark.parametrize("jit", [jax.jit, cliffless.jit])
def test_launches_are_counted_as_xla_lists_them(jit, tmp_path):
    fn, args = bodies.gru(32, 4, steps=50)
    specs = jax.tree.map(lambda x: spec("h100", x.shape, x.dtype), args)
    compiled = jit(fn).lower(*specs).compile(compiler_options={"xla_dump_to": str(tmp_path)})
    (thunks,) = (path.read_text() for path in tmp_path.glob("*thunk_sequence.txt"))
    indents = re.findall(r"^( *)\d+: k(?!While|Async|DynamicSlice|Sequential)", thunks, re.M)
    assert launch_counts(compiled)["total"] == sum(50 if each else 1 for each in indents)


def test_the_pallas_peer_compiles():
    with tracing_for("h100"):
        peer = jax.jit(partial(pallas_indrnn, interpret=False))
        compiled = peer.lower(spec("h100", (1000, 32, 128)), spec("h100", (128,))).compile()
    assert launch_counts(compiled) == {"total": 1, "loops": []}


def test_the_assembler_refuses_what_xla_would_accept():
    with pytest.raises(RuntimeError, match="ptxas refused"):
        toolkit.assemble("not PTX", 90)


def test_taking_sums_out_of_a_loop_needs_no_more_memory():
    fn, args = bodies.gru(64, 64, grad=True)
    ours, stock = (
        cliffless.cost(jit(fn), target="h100")(*args) for jit in (cliffless.jit, jax.jit)
    )
    assert "cliffless_loop" in ours.by_operation
    assert ours.peak_memory <= 1.1 * stock.peak_memory
    assert ours.flops == pytest.approx(stock.model_flops, rel=0.02)


def test_a_kernel_carries_its_cost():
    fn, args = bodies.gru(32, 4)
    ours, stock = (
        cliffless.cost(jit(fn), target="h100")(*args) for jit in (cliffless.jit, jax.jit)
    )
    assert not ours.unknown
    assert ours.flops == pytest.approx(stock.flops, rel=0.05)


def test_explain_for_an_absent_h100():
    fn, args = bodies.lorenz(500)
    report = cliffless.explain(fn, target="h100")(*args)
    assert "GPU kernel" in report.findings[0].detail
    assert report.compiled.while_loops == 0
