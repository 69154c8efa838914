"""The promise never to be worse, on made-up estimates."""

import pytest

from cliffless.jaxpr.findings import Declined
from cliffless.perf.choice import MOST_TRIES, Candidate, Estimate, Unfit, choose
from cliffless.perf.machine import machine_for

pytestmark = pytest.mark.any_jax

CPU, GPU = machine_for("cpu"), machine_for("gpu")
WRITTEN = Estimate(run_seconds=1, compile_seconds=0.1, peak_bytes=10**8)


def offer(form, *estimate, build=None):
    return Candidate(form, Estimate(*estimate), build or (lambda: form), Declined("slower", form))


def outcome(candidates, written=WRITTEN, machine=CPU, **options):
    try:
        return choose(written, candidates, machine, **options)
    except Declined as reason:
        return reason.cause


def test_each_limit_of_the_promise():
    assert outcome([offer("kernel", 1.04, 0.7, 109 * 10**6)]) == "kernel"
    assert outcome([offer("kernel", 1.06)]) == "slower"
    assert outcome([offer("kernel", 0.1, 0, 111 * 10**6)]) == "memory"
    assert outcome([offer("kernel", 0.1, 4.1)]) == "code_size"
    assert outcome([offer("kernel", 0.1, 4.1)], WRITTEN._replace(compile_seconds=30)) == "kernel"


def test_a_form_that_is_slow_to_compile_has_to_gain_clearly():
    assert outcome([offer("kernel", 0.7, 3.9)]) == "kernel"
    assert outcome([offer("kernel", 0.9, 3.9)]) == "code_size"
    assert outcome([offer("kernel", 0.9, 3.9)], WRITTEN._replace(compile_seconds=5)) == "kernel"


def test_a_small_program_may_take_ten_microseconds_and_a_megabyte_more():
    small, candidates = Estimate(1e-6, 0, 100), [offer("kernel", 10e-6, 0, 10**6)]
    assert outcome(candidates, small) == "kernel"
    assert outcome(candidates, small, repeated=True) == "slower"


def test_unfitted_rates_need_a_clear_gain():
    assert outcome([offer("kernel", 0.7)], machine=GPU) == "slower"
    assert outcome([offer("kernel", 0.6)], machine=GPU) == "kernel"


def test_the_fastest_wins_unless_it_is_slow_to_compile_or_too_large():
    assert outcome([offer("slow", 0.5), offer("fast", 0.4, 0.7)]) == "fast"
    assert outcome([offer("slow", 0.5), offer("fast", 0.4, 1.5)]) == "slow"
    assert outcome([offer("slow", 0.5), offer("fast", 0.1, 0, 10**9)]) == "slow"


def test_the_next_best_is_built_if_one_is_unfit():
    tried = []

    def spill():
        tried.append(None)
        raise Unfit("device_limit", "it spills")

    assert outcome([offer("best", 0.1, build=spill), offer("next", 0.2)]) == "next"
    assert outcome([offer("each", 0.1, build=spill)] * 9) == "device_limit"
    assert len(tried) == 1 + MOST_TRIES
