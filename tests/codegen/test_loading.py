"""Kernels travel in their executables, and are freed with them."""

import gc
import threading
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, indrnn_args, indrnn_scan, run_python
from jax.experimental.serialize_executable import deserialize_and_load, serialize

import cliffless
from cliffless.codegen.cpu import compiler, host, loader

ARGS = indrnn_args()

SAVING = """
import pickle, sys, cliffless, jax, jax.numpy as jnp
from jax.experimental.serialize_executable import serialize
from helpers import indrnn_args, indrnn_scan, normal

def fn(x, w, matrices):
    step = lambda total, matrix: (total + jnp.linalg.eigvalsh(matrix + total), None)
    return indrnn_scan(x, w), jax.lax.scan(step, jnp.zeros(3), matrices)[0]

args = *indrnn_args(64, (64, 512)), 0.01 * normal(20, 3, 3)
compiled = cliffless.jit(fn).lower(*args).compile()
assert "lapack" not in compiled.as_text().replace("xla_handler.lapack", "")
with open(sys.argv[1], "wb") as file:
    pickle.dump((serialize(compiled), args, jax.device_get(jax.jit(fn)(*args))), file)
"""
LOADING = """
import pickle, sys, cliffless, jax, numpy as np
from jax._src import xla_bridge
from jax.experimental.serialize_executable import deserialize_and_load

assert not xla_bridge.backends_are_initialized()
with open(sys.argv[1], "rb") as file:
    stored, args, expected = pickle.load(file)
pairs = zip(*map(jax.tree.leaves, (deserialize_and_load(*stored)(*args), expected)))
print(all(np.allclose(*pair, atol=1e-4) for pair in pairs))
"""


def own_loop(x, rate):
    return jax.lax.scan(lambda h, row: (jnp.tanh(row + rate * h), None), x[0], x)[0]


def test_a_serialised_executable_loads_in_a_process_that_only_imported_cliffless(tmp_path):
    run_python("-c", SAVING, tmp_path / "executable")
    assert run_python("-c", LOADING, tmp_path / "executable").stdout == "True\n"


def test_a_cpu_that_lacks_a_feature_gets_an_error(monkeypatch):
    own = host.host()
    better = replace(own, features=own.features + ",+fast-gather")
    with monkeypatch.context() as patch:
        patch.setattr(host, "_own_cpu", lambda: better)
        stored = serialize(cliffless.jit(lambda x: own_loop(x, 0.5)).lower(ARGS[0]).compile())
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"another CPU.* lacks fast-gather"):
        deserialize_and_load(*stored, execution_devices=jax.devices()[:1])(ARGS[0])


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({}, "lacks `code`"),
        ({"code": 3, "needs": ""}, "lacks `code`"),
        ({"code": b"?", "needs": ""}, ""),
    ],
)
def test_a_damaged_call_is_an_error(attributes, message):
    call = jax.ffi.ffi_call(loader.TARGET, jax.ShapeDtypeStruct((), np.float32))
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"cliffless: .*{message}"):
        jax.jit(lambda: call(**attributes))().block_until_ready()


def test_a_kernel_is_freed_with_its_last_executable():
    def made(rate):
        return cliffless.jit(lambda x: own_loop(x, rate)).lower(ARGS[0]).compile()

    def linked():
        gc.collect()
        made(0.125)(ARGS[0]).block_until_ready()  # linking one frees those that were dropped
        return set(loader._libraries)

    before, first, second, other = linked(), made(0.3125), made(0.3125), made(0.4375)
    assert len(linked() - before) == 2
    del first, other
    assert len(linked() - before) == 1
    assert_same(second(ARGS[0]), own_loop(ARGS[0], 0.3125))
    del second
    assert not linked() - before


def test_a_kernel_outlives_those_that_were_linked_with_it(monkeypatch):
    monkeypatch.setattr(loader, "_LIBRARIES_PER_LINKER", 2)
    first = cliffless.jit(lambda x: own_loop(x, 0.5625)).lower(ARGS[0]).compile()
    for rate in (0.51, 0.52, 0.53, 0.54, 0.55):
        cliffless.jit(lambda x, rate=rate: own_loop(x, rate))(ARGS[0]).block_until_ready()
        gc.collect()
    assert_same(first(ARGS[0]), own_loop(ARGS[0], 0.5625))


def test_independent_kernels_compile_side_by_side(monkeypatch):
    both, real = threading.Barrier(2, timeout=60), compiler.compile_object
    monkeypatch.setattr(compiler, "_workers", compiler.ThreadPoolExecutor(2))
    monkeypatch.setattr(compiler, "compile_object", lambda *x: (both.wait(), real(*x))[1])

    def fn(x):
        return own_loop(x, 0.171875), own_loop(x, 0.203125)

    assert_same(cliffless.jit(fn)(ARGS[0]), jax.jit(fn)(ARGS[0]))


def test_a_module_that_is_counted_or_optimised_has_its_kernels_left_unlinked(monkeypatch):
    lowered = cliffless.jit(indrnn_scan).lower(*ARGS)
    text, hlo, instantiated = lowered.as_text(), lowered.compile().as_text(), []
    monkeypatch.setattr(loader, "_new_state", instantiated.append)
    assert loader.TARGET in cliffless.optimize_stablehlo(text, platform="cpu")
    assert cliffless.cost_of(text).flops > 0
    assert cliffless.cost_of(hlo).flops > 0
    assert not instantiated
