import contextlib
import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cliffless.api.profiling import ProcessProfiler
from cliffless.api.recorder import Recorder
from cliffless.api.session import Session
from cliffless.compat import scopes
from cliffless.compat.profiler import own_lines_from_the_cache
from cliffless.passes.pipeline import Pipeline
from cliffless.profiling import meters

X = np.ones(3, np.float32)


@pytest.fixture
def watched():
    """A context in which programs are watched, and a function that gives their reports."""
    before, profiler = own_lines_from_the_cache.value, ProcessProfiler()
    jax.config.update(own_lines_from_the_cache.name, before)
    with Recorder(counts=False, on_compiled=profiler.watch) as recorder:
        session = Session(Pipeline(), recorder)

        def reports():
            return {each.name: each for each in profiler.with_times(recorder.reports)}

        yield lambda: scopes.in_thread(session), reports, profiler._meters


def with_a_callback(x):
    return jax.pure_callback(lambda v: np.asarray(jnp.sin(v) * 0 + v), x, x) + 1


def with_an_ordered_effect(x):
    jax.debug.callback(lambda _: None, x, ordered=True)
    return x + 1


def with_a_key(x):
    return jax.random.key(x[0].astype(int)), {"x": x + 1, "nothing": None}


def plain(x):
    return x + 1


@pytest.mark.parametrize("fn", [plain, with_a_callback, with_an_ordered_effect, with_a_key])
@pytest.mark.parametrize("is_compiled_ahead", [False, True])
def test_every_call_is_counted_and_gives_its_result(watched, fn, is_compiled_ahead, monkeypatch):
    scope, reports, _ = watched
    monkeypatch.setattr(meters, "_ALLOWANCE", 0)
    x = X
    with scope():
        jitted = jax.jit(fn).lower(x).compile() if is_compiled_ahead else jax.jit(fn)
        for _ in range(70):
            x = jitted(x)[1]["x"] if fn is with_a_key else jitted(x)
    np.testing.assert_array_equal(x, X + 70)
    report = reports()[fn.__name__]
    assert report.calls == 70
    assert report.stages["running"] == pytest.approx(70 * report.timing.seconds)


def test_short_calls_return_to_cpp_and_keep_no_memory(watched, monkeypatch):
    scope, reports, all_meters = watched
    monkeypatch.setattr(meters, "_LONG", 1e9)
    with scope():
        jitted, x = jax.jit(plain), jax.device_put(X)
        for _ in range(100):
            x = jitted(x)
        with contextlib.ExitStack() as stack:
            tracemalloc.start()
            stack.callback(tracemalloc.stop)
            for _ in range(5000):
                x = jitted(x)
            assert tracemalloc.get_traced_memory()[0] < 20_000
    assert max(reading.fast_calls for reading in all_meters._live) > 5000
    assert reports()["plain"].calls == 5100


def test_long_calls_are_timed_within_the_allowance_and_seldom_recorded(watched, monkeypatch):
    scope, reports, all_meters = watched
    monkeypatch.setattr(meters, "_LONG", 0)
    timed, time_it = [], meters._Meter._time
    monkeypatch.setattr(meters._Meter, "_time", lambda *call: timed.append(1) or time_it(*call))
    with scope():
        jitted = jax.jit(plain)
        for allowance, calls_timed in ((0, 3), (1e9, 103)):
            monkeypatch.setattr(meters, "_ALLOWANCE", allowance)
            for _ in range(100):
                jitted(X)
            assert len(timed) == calls_timed
    (reading,) = all_meters._live
    assert reading.measured._samples.calls == 3
    assert reports()["plain"].calls == 200


def test_dropped_executables_are_added_up_and_freed(watched):
    scope, reports, all_meters = watched
    with scope():
        for _ in range(12):

            def short_lived(x):
                return x + 1

            jax.jit(short_lived)(X)
            gc.collect(1)
    assert len(all_meters._live) < 6
    assert reports()["short_lived"].calls == 12


def test_threads_take_turns_at_timing(watched):
    scope, reports, _ = watched
    jitted = jax.jit(plain)

    def work(_):
        with scope():
            return [jitted(X) for _ in range(50)][-1]

    work(0)
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_array_equal([*pool.map(work, range(3))], [X + 1] * 3)
    assert reports()["plain"].calls == 200
