"""Programs and kernels in the persistent cache."""

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, indrnn, indrnn_args, indrnn_scan, normal, run_python
from jax import lax
from jax.experimental.compilation_cache import compilation_cache

import cliffless
from cliffless.codegen.cache import Cache, current_cache
from cliffless.codegen.cpu import compiler
from cliffless.passes.pipeline import Pipeline

X, W = indrnn_args()


@pytest.fixture
def configure():
    before = dict(jax.config.values)
    changed = []
    yield lambda name, value: changed.append(name) or jax.config.update(name, value)
    for name in changed:
        jax.config.update(name, before[name])
    compilation_cache.reset_cache()


@pytest.fixture
def folder(tmp_path, configure):
    configure("jax_enable_compilation_cache", True)  # the demo and the benchmarks turn it off
    configure("jax_compilation_cache_dir", str(tmp_path))
    return tmp_path / "cliffless"


@pytest.fixture
def lower(folder, monkeypatch):
    """Lowers a function as a new process would, and says whether the passes and LLVM ran."""
    ran = set()
    for name, owner, attribute in (
        ("passes", Pipeline, "_apply"),
        ("LLVM", compiler, "compile_object"),
    ):
        real = getattr(owner, attribute)
        monkeypatch.setattr(owner, attribute, lambda *x, n=name, f=real: ran.add(n) or f(*x))

    def lowered(fn, *args, **options):
        ran.clear()
        monkeypatch.setattr(compiler, "_recent", {})
        return cliffless.jit(lambda *xs: fn(*xs), **options).lower(*args), set(ran)

    return lowered


def sampled(x, w):
    def step(h, row):
        key, h = jax.random.split(h[0]), jax.nn.relu(h[1] * w + row)
        return (key[0], h + jax.random.uniform(key[1])), h

    return lax.scan(step, (jax.random.key(0), x[0]), x)[1]


PROGRAMS = {
    "unrolled": (indrnn, X, W),
    "gradient": (jax.grad(lambda x, w: indrnn(x, w).sum(), (0, 1)), X, W),
    "random": (sampled, X, W),
    "median": (jnp.median, normal(500_000)),
    "solve": (lambda a: jnp.linalg.solve(a + 9 * jnp.eye(3), a), normal(20_000, 3, 3)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_is_rewritten_once(name, lower):
    fn, *args = PROGRAMS[name]
    (first, cold), (second, warm) = lower(fn, *args), lower(fn, *args)
    assert (cold, warm) == ({"passes", "LLVM"}, set())
    assert second.as_text() == first.as_text()
    assert_same(second.compile()(*args), jax.jit(fn)(*args))


def test_another_process_finds_it(tmp_path):
    script = """
import sys, cliffless, jax
from cliffless.passes.pipeline import Pipeline
from helpers import assert_same, indrnn, indrnn_args, indrnn_scan
if sys.argv[1] == "2":
    Pipeline._apply = None
assert_same(cliffless.jit(indrnn)(*indrnn_args()), indrnn_scan(*indrnn_args()))
"""
    for seed in "12":
        run_python("-c", script, seed, JAX_COMPILATION_CACHE_DIR=str(tmp_path), PYTHONHASHSEED=seed)
    kinds = sorted(file.name.split("-")[0] for file in (tmp_path / "cliffless").iterdir())
    assert kinds == ["kernel", "program"]


def variant(rate=0.5, table=W, first=0, function=jnp.tanh, swapped=False):
    def fn(x):
        h, out = x[0], []
        for t in range(first, first + 20):
            one, other = rate * table * h, x[t]
            out.append(h := function(other - one if swapped else one - other))
        return jnp.stack(out)

    return fn


@pytest.mark.parametrize(
    "change",
    [
        {"rate": 0.25},
        {"table": W[::-1]},
        {"first": 1},
        {"function": jnp.sin},
        {"function": jax.jit(lambda x: x * 2)},
        {"swapped": True},
    ],
    ids=["rate", "table", "first", "primitive", "call", "order"],
)
def test_any_change_is_a_miss(change, lower):
    lower(variant(), X)
    lower(variant(function=jax.jit(lambda x: x * 3)), X)
    lowered, ran = lower(variant(**change), X)
    assert "passes" in ran
    assert_same(lowered.compile()(X), variant(**change)(X))


def test_options_are_part_of_the_key(lower):
    lower(indrnn, X, W)
    assert "cliffless_" not in lower(indrnn, X, W, disable="kernel")[0].as_text()
    assert "passes" in lower(indrnn, X, W, donate_argnums=0)[1]


def test_a_kernel_is_found_from_another_program_and_with_a_callback(lower):
    def called_back(x, w):
        return jax.pure_callback(np.negative, jax.typeof(x), indrnn_scan(x, w))

    lower(indrnn_scan, X, W)
    assert [lower(called_back, X, W)[1] for _ in range(2)] == [{"passes"}] * 2


def test_findings_are_not_lost(lower):
    lower(indrnn, X, W)
    assert [each.kind for each in cliffless.explain(indrnn)(X, W).findings] == ["reroll", "kernel"]


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty", "swapped"])
def test_a_damaged_or_foreign_entry_is_a_miss(damage, lower, folder):
    lower(indrnn, X, W)
    files = sorted(folder.iterdir())
    contents = [file.read_bytes() for file in files]
    for file, own, other in zip(files, contents, contents[::-1], strict=True):
        flipped = own[:99] + bytes([own[99] ^ 1]) + own[100:]
        file.write_bytes(
            {"cut": own[:-1], "flipped": flipped, "empty": b"", "swapped": other}[damage]
        )
    assert [lower(indrnn, X, W)[1] for _ in range(2)] == [{"passes", "LLVM"}, set()]


def test_a_folder_that_cannot_be_written_is_no_error(lower, folder):
    folder.write_text("in the way")
    assert [lower(indrnn, X, W)[1] for _ in range(2)] == [{"passes", "LLVM"}] * 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("jax_enable_compilation_cache", False),
        ("jax_compilation_cache_max_size", 0),
        ("jax_compilation_cache_dir", "gs://bucket/cache"),
    ],
)
def test_it_follows_jaxs_settings(name, value, folder, configure):
    assert current_cache().folder == folder
    configure(name, value)
    assert current_cache() is None


def test_the_entries_that_were_used_last_are_kept(tmp_path):
    cache = Cache(tmp_path, 3500)
    for age, key in enumerate("abc"):
        cache.put(key, bytes(1000))
        os.utime(tmp_path / key, (age, age))
    assert cache.get("a") == bytes(1000)
    cache.put("d", bytes(1000))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a", "c", "d"]


def test_writers_do_not_tear_an_entry(tmp_path):
    def write_and_read(number):
        Cache(tmp_path, 2**30).put("key", bytes([number]) * 2**18)
        return len(set(Cache(tmp_path, 2**30).get("key")))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, range(64))) == {1}
