"""Each way in which a general loop can be laid out, whatever the cost model would choose.

`GPU_TESTS_ON` says where the GPU's go. Unless it is "emulator", the CPU's are left out.

    emulator   The default. They run on the host, and need nothing of NVIDIA's.
    device     They run on the GPU.
    rehearsal  All goes as on a device, up to the launch, which the emulator takes.
    assembler  The kernels that a device would get are assembled, and nothing runs.
"""

import contextlib
import math
import os
import sys
from unittest import mock

import helpers
import pytest

import cliffless
from benchmarks.gpu_check import emulator
from cliffless.api.explain import observed
from cliffless.codegen.gpu import launching
from cliffless.compat.gpus import Gpu
from cliffless.passes.kernel import cpu, gpu
from cliffless.perf import xla
from cliffless.perf.machine import Usage

TESTS_ON = os.environ.get("GPU_TESTS_ON", "emulator")
if TESTS_ON not in ("emulator", "device", "rehearsal", "assembler"):
    raise pytest.UsageError(f"GPU_TESTS_ON cannot be {TESTS_ON!r}: see {__file__}")
RUNS, IS_EMULATED = TESTS_ON != "assembler", TESTS_ON in ("emulator", "rehearsal")

ALONG_ARRAYS, ALONG_LANES = "cpu, vectors along arrays", "cpu, vectors along lanes"
CPU = [ALONG_ARRAYS, ALONG_LANES] * (TESTS_ON == "emulator")
GPU = ["gpu, threads", "gpu, blocks"] * (sys.platform == "linux" or not IS_EMULATED)

on_each_backend = pytest.mark.parametrize("backend", CPU + GPU)
needs_gpu_backend = pytest.mark.skipif(not GPU, reason="the emulator needs POSIX barriers")
on_the_host = pytest.mark.skipif(not CPU, reason="this is about the CPU or the emulator")


def whatever_xla_takes():
    """Inside it, no loop is left to XLA for its speed."""
    return mock.patch.object(xla, "usage_as_written", return_value=Usage({"xla launch": 1e12}))


@contextlib.contextmanager
def as_gpu():
    """Inside it, programs get the kernels that an H100 would. A device's get them anyway."""
    with contextlib.ExitStack() as stack:
        if TESTS_ON in ("emulator", "assembler"):
            stack.enter_context(emulator.targeting(Gpu(90)))
        if TESTS_ON == "emulator":
            stack.enter_context(mock.patch.object(launching, "launch", emulator.launch))
        yield


def check(fn, *args, exact=False, eager=False, **options):
    """As `helpers.check`, but where nothing runs it only lowers."""
    if RUNS:
        return helpers.check(fn, *args, exact=exact, eager=eager, **options)
    jitted, reports = observed(cliffless.jit(fn, strict=True, **options))
    lowered = jitted.lower(*args)
    return helpers.Outcome(reports[-1].findings, lowered, None)


@contextlib.contextmanager
def forced(backend):
    """A loop that cannot have the layout gets the nearest."""
    if backend.startswith("cpu"):
        sign = -1 if backend.endswith("lanes") else 1

        def usage(_, schedule):
            order = 1 + 1e-3 * (sign * schedule.group.width - len(schedule.kernel.lanes) / 9)
            return Usage({"kernel stage": 1e-9 * order})

        with mock.patch.object(cpu, "usage_of", usage):
            yield
        return

    def seconds(layout):
        is_wanted = (layout.team == 1) == backend.endswith("threads")
        is_emulated_slowly = IS_EMULATED and layout.team > 1 and layout.lanes * layout.team > 2048
        order = 100 * (not is_wanted) + 200 * is_emulated_slowly - math.log(layout.lanes)
        return 1e-15 * (order + abs(layout.team - 128) / 1000)

    with as_gpu(), mock.patch.object(gpu, "seconds_of", seconds):
        yield


def fires(backend, fn, *args, **options):
    """Assert that every loop becomes a kernel, and that the results are stock's."""
    with forced(backend):
        outcome = check(fn, *args, **options)
    assert outcome.applied("kernel"), outcome.reasons("kernel")
    assert not outcome.causes("kernel"), outcome.reasons("kernel")
    return outcome
