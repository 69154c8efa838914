"""That `gpu_check` loses nothing when a case goes wrong. `make gpu-rehearsal` runs its stages."""

import json
import sys
import time

import jax
import jax.numpy as jnp
import pytest
from backends import needs_gpu_backend
from helpers import ROOT, indrnn_args, run_python

from benchmarks.gpu_check import cases, emulator, supervisor
from benchmarks.gpu_check.measuring import Measurement
from benchmarks.gpu_check.progress import Progress
from benchmarks.gpu_check.results import Results, has_passed
from benchmarks.gpu_check.summary import summary
from cliffless.codegen.gpu import launching
from cliffless.compat.gpus import Gpu

pytestmark = pytest.mark.any_jax
SHARED = {"stage": "speed", "device": "H100", "jax": "0", "rehearsal": False, "has_toolkit": True}


def case_that(does, use="BESIDE_OTHERS", limit=60):
    script = f"""
import os, pathlib, sys, time
sys.path.insert(0, {str(ROOT)!r})
from benchmarks.gpu_check import progress
case = progress.Progress(pathlib.Path(sys.argv[1]), {limit})
case.record["earlier"] = 7
with case.step("the launch", progress.{use}):
    {does}
case.finish("passed")
"""
    return [sys.executable, "-c", script]


def run(folder, commands, workers=1, seconds=600):
    results = Results(folder / "speed.json", SHARED)
    supervisor.run_cases(supervisor.Run(results, workers, time.time() + seconds, False), commands)
    return results


def test_a_crash_or_a_hang_is_recorded_and_the_next_case_runs(tmp_path):
    seen = f"case.record['seen'] = open({str(tmp_path / 'speed.json')!r}).read()"
    commands = {
        "crashes": case_that("os.abort()"),
        "hangs": case_that("time.sleep(600)", "ALONE", limit=0.5),
        "works": case_that(seen, "ALONE"),
    }
    results = run(tmp_path, commands)
    crashed, hung, worked = results.records
    assert [each["status"] for each in results.records] == ["failed", "hung", "passed"]
    assert crashed["step"] == hung["step"] == "the launch"
    assert crashed["earlier"] == hung["earlier"] == 7
    assert "line" in hung["output"]
    assert json.loads(worked["seen"])[0] == crashed
    assert "HUNG hangs in the launch" in summary(results)
    assert not has_passed(results.records)


def test_a_wrong_result_outlasts_a_later_crash(tmp_path):
    crash = "case.faults.append('it differs'); case.step('next').__enter__(); os.abort()"
    (record,) = run(tmp_path, {"crashes": case_that(crash)}).records
    assert (record["step"], record["faults"]) == ("next", ["it differs"])


def test_cases_beyond_the_stages_time_are_listed(tmp_path):
    results = run(tmp_path, {"slow": case_that("time.sleep(600)"), "last": ["false"]}, seconds=1)
    assert [record["status"] for record in results.records] == ["not run"] * 2
    assert "Out of time for: slow last" in summary(results)
    assert not has_passed(results.records)


def test_a_timing_has_the_device_to_itself(tmp_path):
    span = "case.record['span'] = time.time(), time.sleep(0.3) or time.time()"
    commands = {use: case_that(span, use) for use in ("BESIDE_OTHERS", "ALONE")}
    earlier, later = sorted(record["span"] for record in run(tmp_path, commands, 2).records)
    assert earlier[1] <= later[0]


def test_a_second_run_keeps_the_first_ones_results(tmp_path):
    run(tmp_path, {"first": case_that("os.abort()")})
    assert has_passed(run(tmp_path, {"second": case_that("pass")}).records)
    stored = json.loads((tmp_path / "speed.json").read_text())
    assert [record["case"] for record in stored] == ["first", "second"]


@pytest.mark.parametrize("content", [b"", b"{}", b"\xff\xfe["])
def test_another_file_is_not_overwritten(content, tmp_path):
    (file := tmp_path / "speed.json").write_bytes(content)
    with pytest.raises(ValueError, match="not a list of results"):
        Results(file, SHARED)
    assert file.read_bytes() == content


TESTS = """
import os, time, jax, pytest
pytestmark = pytest.mark.on_device
def test_crashes(): os.abort()
def test_hangs(): time.sleep(600)
def test_kills_the_context():
    def dead(*_): raise jax.errors.JaxRuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")
    jax.device_put = dead
    dead()
def test_works(): assert jax.device_put(1) == 1
"""


def statuses_of_tests(folder, only=(), seconds=600):
    (folder / "test_four.py").write_text(TESTS)
    results = Results(folder / "tests.json", SHARED)
    supervisor.run_tests(supervisor.Run(results, 1, time.time() + seconds, False), only, folder)
    return {each["case"].partition("::test_")[2]: each["status"] for each in results.records}


@pytest.mark.parametrize(
    "faults", [["crashes", "kills_the_context"], ["hangs"]], ids=["dies", "hangs"]
)
def test_a_test_that_ends_its_process_or_its_context_fails_alone(faults, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_TEST_SECONDS", 10)
    expected = {**dict.fromkeys(faults, "failed"), "works": "passed"}
    assert statuses_of_tests(tmp_path, list(expected)) == expected


def test_tests_are_chosen_by_name_and_not_started_too_late(tmp_path):
    assert statuses_of_tests(tmp_path, ["works"], seconds=0) == {"works": "not run"}


def test_without_a_gpu_it_says_so(tmp_path):
    done = run_python("-m", "benchmarks.gpu_check", "smoke", "--out", tmp_path, status=1)
    assert "no NVIDIA GPU. Use --rehearse" in done.stderr


def measured(case, tmp_path, launch=emulator.launch):
    progress = Progress(tmp_path / "case.json", 600)
    with emulator.targeting(Gpu(90)), pytest.MonkeyPatch.context() as patch:
        patch.setattr(launching, "launch", launch)
        Measurement(case, progress, Gpu(90), 0).run()
    return json.loads(json.dumps(progress.record)), progress.faults


def mirrored(x, weight):
    """A thread or a block can run each of its rows, and one block can run them all."""
    start = jnp.zeros(x.shape[1:])
    return jax.lax.scan(lambda h, row: (jnp.tanh(row + weight * h[:, ::-1]),) * 2, start, x)[1]


MIRRORED = cases.Case(lambda: (mirrored, indrnn_args(24, (2, 8))))


@needs_gpu_backend
def test_a_record_has_what_refitting_the_model_needs(tmp_path):
    record, faults = measured(MIRRORED, tmp_path)
    assert not faults
    (loop,) = record["loops"]
    assert loop["stock_estimate"] > 0
    assert [layout["chosen"] for layout in loop["layouts"]] == [True, False, False, False]
    for rank, layout in enumerate(loop["layouts"]):
        assert min(layout["estimate"], layout["seconds"], layout["busy_cycles"]) > 0
        assert layout["kernels"] == [[0, rank]]
    assert record["cliffless"]["launches"] == {"total": 1, "loops": []}
    assert record["stock"]["launches"]["loops"][0]["trips"] == 24
    assert record["stock"]["first_call"]["total"] > 0

    results = Results(tmp_path / "speed.json", SHARED)
    for number in range(99):
        status = {"status": "failed", "error": "a\n" * 99} if number % 2 else {"status": "passed"}
        results.append({**record, **status, "case": f"case {number}", "h100_target": 1e-9})
    text = summary(results)
    assert "MISSED" in text
    assert len(text.splitlines()) < 55


@needs_gpu_backend
def test_a_wrong_layout_or_peer_is_a_fault(tmp_path, monkeypatch):
    def launch(layout, gpu):
        with monkeypatch.context() as patch:
            if layout.team == layout.lanes == 1:
                patch.setattr("cliffless.codegen.gpu.maths._TANH_IS_X_BELOW", 9)
            return emulator.launch(layout, gpu)

    case = cases.Case(MIRRORED.make, peers={"a peer": lambda x, _: x}, floors={"a floor": jnp.add})
    record, faults = measured(case, tmp_path, launch)
    assert [fault.partition(" differs")[0] for fault in faults] == ["layout 3 of loop 0", "a peer"]
    assert record["peers"]["a floor"]["seconds"] > 0
