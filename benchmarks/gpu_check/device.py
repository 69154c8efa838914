"""The device that a stage runs on: JAX's default one, or the emulator in a rehearsal."""

import datetime

import jax
import numpy as np

from benchmarks.gpu_check import emulator
from benchmarks.gpu_check.results import Record
from cliffless.codegen.gpu import toolkit
from cliffless.compat.gpus import Gpu, gpu_for


def current(rehearse: bool) -> Gpu:
    if rehearse:
        return emulator.device()
    first = jax.devices()[0]
    if (gpu := gpu_for((first.platform,), first.client, [first])) is None:
        raise OSError(
            f"JAX's default device is {first}, and no NVIDIA GPU. Use --rehearse to go without one."
        )
    return gpu


def description(rehearse: bool) -> Record:
    gpu = current(rehearse)
    return {
        "rehearsal": rehearse,
        "device": "the emulator" if rehearse else gpu.device.device_kind,
        "capability": gpu.capability,
        "driver": gpu.driver,
        "has_toolkit": bool(toolkit.ptxas() and toolkit.libdevice()),
        "jax": jax.__version__,
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
    }


def is_working() -> bool:
    try:
        return int(-jax.device_put(np.int32(1))) == -1
    except RuntimeError:
        return False
