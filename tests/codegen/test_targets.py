"""Vector widths and instruction sets other than this machine's."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from helpers import check, indrnn_args

import cliffless
from cliffless.codegen.cpu import compiler
from cliffless.codegen.cpu.host import Host, host
from cliffless.passes.kernel import cpu

pytestmark = pytest.mark.any_jax


def varied(x, w):
    def step(h, row):
        h = jax.nn.softplus(jnp.sin(row + w * h)) - jnp.maximum(jnp.tanh(h), row[:, :1])
        return h, (h, row > 0, row.astype(jnp.bfloat16), row.astype(jnp.int8) // 2)

    return jax.lax.scan(step, x[0], x)


@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_schedules_for_other_vector_widths_run_correctly(vector_bytes, monkeypatch):
    if vector_bytes > host().vector_bytes:
        pytest.skip("the widest schedules use instructions that only AVX-512 has")
    monkeypatch.setattr(cpu, "host", lambda: replace(host(), vector_bytes=vector_bytes))
    assert check(varied, *indrnn_args(21, (5, 150))).applied("kernel")


@pytest.mark.parametrize(
    ("other", "magic"),
    [
        (Host("x86_64-unknown-linux-gnu", "skylake-avx512", "", 64), b"\x7fELF"),
        (Host("aarch64-unknown-linux-gnu", "neoverse-n1", "", 16), b"\x7fELF"),
        (Host("arm64-apple-darwin", "apple-m1", "", 16), b"\xcf\xfa\xed\xfe"),
    ],
    ids=["avx512", "arm linux", "arm macos"],
)
@pytest.mark.parametrize(
    "fn",
    [varied, lambda x, _: jnp.median(x), lambda x, _: jnp.nanmedian(x, axis=1)],
    ids=["loop", "long row", "short rows"],
)
def test_kernels_compile_for_other_cpus(fn, other, magic, monkeypatch):
    modules = []
    monkeypatch.setattr("cliffless.codegen.cpu.host._own_cpu", lambda: other)
    monkeypatch.setattr(compiler, "object_code", lambda text, _: modules.append(text) or b"")
    cliffless.jit(lambda *args: fn(*args)).lower(*indrnn_args(400, (8, 70)))
    assert compiler.compile_object(modules[0], other).startswith(magic)
