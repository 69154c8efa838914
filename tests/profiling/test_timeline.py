"""Made-up recordings, in which the true times are known."""

from types import SimpleNamespace

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cliffless.compat import profiler
from cliffless.compat.profiler import Event
from cliffless.jaxpr.work import Work
from cliffless.profiling.launches import Launch, Loop
from cliffless.profiling.recording import Recording, Stretch
from cliffless.profiling.timeline import samples_of

pytestmark = pytest.mark.any_jax
LOOP = Loop("loop", None)


def launch(name, flops=1e12, loop=None):
    return Launch(name, name, loop, 1, False, False, Work(flops), flops, False, "float32", 0, None)


LAUNCHES = {
    each.name: each
    for each in (launch("a", 2e12), launch("step", 1, LOOP), launch("b"), launch("copy", 1))
}


def ran(name, start, stop):
    return [Event(name, start, stop, False), Event(name, stop, stop, True)]


def steps(start, count):
    """Each takes 1 µs, after a gap of the same length."""
    times = ((start + 2e-6 * i + 1e-6, start + 2e-6 * (i + 1)) for i in range(count))
    return [event for span in times for event in ran("step", *span)]


def times(*stretches, stop, is_whole=False):
    samples = samples_of(Recording(0, stop, [Stretch(*x) for x in stretches], is_whole), LAUNCHES)
    total = samples.recorded_seconds + samples.paused_seconds + samples.overlapped_seconds * -1
    return {**total, "idle": samples.idle_seconds}


def test_launches_that_run_at_once_share_the_time():
    threads = [ran("a", 1, 7), ran("b", 3, 5)]
    assert times((0, 8, threads), stop=8, is_whole=True) == {"a": 5, "b": 1, "idle": 2}


def test_a_threaded_launch_lasts_until_its_end_on_another_thread():
    threads = [[Event("a", 1, 1.1, False)], [Event("a", 4, 4, True)]]
    assert times((0, 4, threads), stop=4, is_whole=True) == {"a": 3, "idle": 1}


def test_a_launch_from_an_earlier_session_began_when_the_last_ended():
    threads = [ran("a", 0, 1), [Event("b", 5, 5, True)]]
    assert times((0, 5, threads), stop=5) == {"a": 1, "b": 4, "idle": 0}


def test_pauses_go_to_the_loop_and_silence_to_the_next_large_launch():
    found = times(
        (0, 1.0002, [ran("a", 0, 1) + steps(1, 100)]),
        (2, 2.0002, [steps(2, 100)]),
        (3, 6, [ran("copy", 5.9999, 6)]),
        stop=6,
    )
    assert found == pytest.approx({"a": 1, "step": 1.5, "b": 3.5, "copy": 0, "idle": 0}, abs=1e-3)


def test_silence_that_no_launch_could_fill_is_idle():
    threads = [ran("a", 0, 0.01) + ran("b", 0.01, 0.02)]
    assert times((0, 5, threads), stop=5)["idle"] == pytest.approx(4.98)


@given(st.lists(st.tuples(st.sampled_from([*LAUNCHES]), st.integers(0, 90), st.integers(1, 9))))
def test_random_launches_and_the_idle_time_add_up(spans):
    threads = [ran(name, start, start + length) for name, start, length in spans]
    found = times((0, 100, threads), stop=100, is_whole=True)
    assert sum(found.values()) == pytest.approx(100)
    assert min(found.values()) >= 0


def test_an_end_that_is_noted_late_moves_to_the_start_of_what_followed():
    rows = [
        ("a", 0, 1),
        (profiler._NEW_TASK, 2, 2),
        ("b", 5, 9),
        ("end: b", 8, 9),
        ("end: a", 9, 10),
    ]
    events = [SimpleNamespace(name=n, start_ns=a * 1e9, end_ns=b * 1e9) for n, a, b in rows]
    read = profiler._of_a_thread(SimpleNamespace(events=events), LAUNCHES)
    assert [(each.name, each.stop) for each in read if each.is_end] == [("b", 9), ("a", 5)]


def test_an_accelerators_kernels_are_named_by_their_instructions():
    data = jax.profiler.ProfileData.from_text_proto("""planes {
        name: "/device:GPU:0"
        lines { name: "Stream #7" events {
            metadata_id: 1 offset_ps: 2000000 duration_ps: 3000000
            stats { metadata_id: 1 str_value: "a" }
        } }
        event_metadata { key: 1 value { id: 1 name: "sm90_gemm" } }
        stat_metadata { key: 1 value { id: 1 name: "hlo_op" } }
    }""")
    session = object.__new__(profiler.Session)
    session._session = SimpleNamespace(stop_and_get_profile_data=lambda: data)
    assert session.events(LAUNCHES, on_cpu=False) == [[Event("a", 2e-6, 5e-6, False)]]
