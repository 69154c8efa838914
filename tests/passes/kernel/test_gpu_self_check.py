"""What the self-check covers, and what it says of each kind of fault."""

import threading
import warnings
from dataclasses import replace

import jax
import pytest
from backends import CPU, RUNS, TESTS_ON, needs_gpu_backend, on_the_host
from helpers import indrnn_args, indrnn_scan

import cliffless
from benchmarks.gpu_check import device, emulator
from cliffless.codegen.gpu import launching, layouts, maths, probes, self_check, toolkit
from cliffless.codegen.gpu.emitter import LIBRARY_PREFIX, thread_module
from cliffless.compat.gpus import Gpu
from cliffless.jaxpr.findings import Declined

pytestmark = [pytest.mark.on_device, needs_gpu_backend]


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(self_check, "_faults", {})
    if CPU:
        monkeypatch.setattr(launching, "launch", emulator.launch)
    return device.current(rehearse=TESTS_ON != "device")


@pytest.mark.skipif(not RUNS, reason="it needs a device")
def test_it_runs_once_and_covers_what_kernels_use(unchecked, monkeypatch):
    launched, real = [], launching.launch
    monkeypatch.setattr(launching, "launch", lambda *args: launched.append(args[0]) or real(*args))
    if CPU:
        monkeypatch.setattr(toolkit, "libdevice", lambda: "the C library stands in for it")
    with jax.checking_leaks():
        jax.jit(lambda: self_check.check_device(unchecked))()
        self_check.check_device(unchecked)
        self_check.check_device(Gpu(90))
    block, thread = launched
    assert block.team > 32
    assert block.blocks > 1
    assert block.shared_bytes
    assert block.workspace_bytes
    assert block.kernel.aliases
    assert thread.team == 1
    assert thread.blocks > 1
    assert (LIBRARY_PREFIX in thread_module(thread)) == bool(toolkit.libdevice())
    assert maths.INSTRUCTION_PREFIX in thread_module(thread)


def turns_kernels_off(gpu, cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            with pytest.raises(Declined, match=cause):
                self_check.check_device(gpu)
    (warning,) = caught
    assert warning.category is cliffless.CliffWarning
    assert "Results are unaffected" in str(warning.message)


@on_the_host
def test_an_old_driver_is_refused_before_any_launch(unchecked, monkeypatch):
    monkeypatch.delattr(launching, "launch")
    turns_kernels_off(replace(unchecked, driver=11040), "CUDA 11.8, and this is for CUDA 11.4")


@on_the_host
def test_a_kernel_that_cannot_be_launched(unchecked, monkeypatch):
    monkeypatch.undo()  # the CPU is asked to launch PTX
    monkeypatch.setattr(self_check, "_faults", {})
    turns_kernels_off(unchecked, "a test kernel failed")


@on_the_host
def test_a_wrong_answer_from_a_block(unchecked, monkeypatch):
    monkeypatch.setattr(layouts, "with_barriers", lambda body, _: body)
    turns_kernels_off(unchecked, "wrong answer")


@on_the_host
def test_a_wrong_answer_from_a_thread(unchecked, monkeypatch):
    monkeypatch.setattr(maths, "_TANH_Q", [1.001 * term for term in maths._TANH_Q])
    turns_kernels_off(unchecked, "wrong answer")


@on_the_host
def test_a_graph_that_keeps_its_first_buffers(unchecked, monkeypatch):
    real, recorded = probes.programs, []

    def programs(gpu):
        alone, in_graph = real(gpu).values()
        replayed = lambda given: recorded.append(given) or in_graph(recorded[0])  # noqa: E731
        return dict(zip(probes.ROUNDS, (alone, replayed), strict=True))

    monkeypatch.setattr(probes, "programs", programs)
    turns_kernels_off(unchecked, "wrong answer")


@pytest.fixture
def hang(monkeypatch):
    """A function that returns only when the test is over."""
    over = threading.Event()
    monkeypatch.setattr(self_check, "_MOST_SECONDS", 1)
    yield lambda *_: over.wait()
    over.set()


@on_the_host
def test_a_kernel_that_hangs_on_a_device_that_still_works(unchecked, hang, monkeypatch):
    monkeypatch.setattr(probes, "programs", lambda _: {1: hang})
    turns_kernels_off(unchecked, "did not finish in 1 s")


@on_the_host
def test_the_users_own_queued_work_is_no_hang(unchecked, monkeypatch):
    monkeypatch.setattr(self_check, "_MOST_SECONDS", 0.2)
    monkeypatch.setattr(self_check, "_run_stock", lambda _: threading.Event().wait(0.4))
    monkeypatch.setattr(probes, "programs", lambda _: {})
    self_check.check_device(unchecked)
    assert self_check._faults == {unchecked.device: None}


def illegal_address(*_):
    raise jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS")


@on_the_host
@pytest.mark.parametrize("cause", ["ILLEGAL_ADDRESS", "did not finish"])
def test_a_lost_device_is_an_error_in_every_mode(cause, unchecked, hang, monkeypatch):
    fault = hang if cause == "did not finish" else illegal_address

    def kill(_):
        monkeypatch.setattr(self_check, "_run_stock", fault)
        fault()

    monkeypatch.delenv("CLIFFLESS")
    monkeypatch.setattr(probes, "programs", lambda _: {1: kill})
    for _ in range(2):
        with emulator.targeting(unchecked), pytest.raises(RuntimeError, match=cause) as raised:
            cliffless.jit(lambda *args: indrnn_scan(*args))(*indrnn_args())
        assert "disable='kernel'" in str(raised.value)
        assert "unaffected" not in str(raised.value)


@on_the_host
def test_a_loop_that_is_declined_does_not_pay_for_it(unchecked):
    with emulator.targeting(unchecked):
        cliffless.jit(indrnn_scan).lower(*indrnn_args(steps=4))
    assert not self_check._faults
