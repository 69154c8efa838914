"""Before the first GPU kernel of a process, the `probes` have to give the right answers.

The launch route is internal to XLA, and the driver compiles PTX only at a kernel's first run, when
there is no way back to stock's program.
"""

import threading
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from cliffless.codegen.gpu import probes
from cliffless.codegen.gpu.ptx import architecture_for
from cliffless.compat.gpus import Gpu
from cliffless.jaxpr.findings import CliffWarning, Declined, DeviceLost

_MOST_SECONDS = 30


class _Fault(NamedTuple):
    cause: str
    is_device_lost: bool = False


_lock = threading.Lock()
_faults: dict[Any, _Fault | None] = {}


def check_device(gpu: Gpu) -> None:
    """Raises `Declined` if kernels are off, and `DeviceLost` if nothing at all can run any more.

    A target without a device is taken on trust.
    """
    if gpu.device is None:
        return
    with _lock:
        if is_new := gpu.device not in _faults:
            _faults[gpu.device] = _fault_of(gpu)
    if (fault := _faults[gpu.device]) is None:
        return
    if fault.is_device_lost:
        raise DeviceLost(
            f"cliffless: {fault.cause}, and {gpu.device} no longer works in this process. "
            "Start again with disable='kernel', or with CLIFFLESS=off in the environment."
        )
    reason = f"GPU kernels are off, because {fault.cause}"
    if is_new:
        warnings.warn(f"cliffless: {reason}. Results are unaffected.", CliffWarning, stacklevel=2)
    raise Declined("self_check", reason)


def _fault_of(gpu: Gpu) -> _Fault | None:
    needed = architecture_for(gpu.capability).oldest_driver
    if gpu.driver is not None and gpu.driver < needed:
        return _Fault(
            f"they need a driver for {_cuda(needed)}, and this is for {_cuda(gpu.driver)}"
        )
    # The user's own work may be queued on the device, and must not count as a hang.
    _started(_run_stock, gpu).result()
    if (cause := _cause_of_failure(gpu)) is None:
        return None
    try:
        _started(_run_stock, gpu).result(_MOST_SECONDS)
    except Exception:  # an illegal access fails all later work, and a hung kernel holds it up
        return _Fault(cause, is_device_lost=True)
    return _Fault(cause)


def _cause_of_failure(gpu: Gpu) -> str | None:
    try:
        programs = _started(probes.programs, gpu).result()
        is_right = _started(_answers_are_right, programs, gpu).result(_MOST_SECONDS)
    except TimeoutError:
        return f"a test kernel did not finish in {_MOST_SECONDS} s"
    except Exception as error:  # XLA, the driver and the assembler each raise their own
        message = " ".join(str(error).split())[:200]
        return f"a test kernel failed ({type(error).__name__}: {message})"
    return None if is_right else "a test kernel gave a wrong answer"


def _answers_are_right(programs: Mapping[int, Any], gpu: Gpu) -> bool:
    """Each runs on two sets of buffers, since a CUDA graph is recorded once and then updated."""
    given = [probes.inputs(seed) for seed in range(2)]
    placed = jax.device_put(given, gpu.device)
    return all(
        probes.is_right(jax.device_get(program(on_device)), on_host, rounds)
        for rounds, program in programs.items()
        for on_host, on_device in zip(given, placed, strict=True)
    )


def _run_stock(gpu: Gpu) -> None:
    jax.device_get(-jax.device_put(np.int32(1), gpu.device))


def _started(work: Callable[..., Any], *args: Any) -> Future[Any]:
    """Runs it outside the caller's trace, mesh and configuration.

    An executor's thread would keep the process from exiting if the work hangs.
    """
    future: Future[Any] = Future()

    def run() -> None:
        try:
            with jax.transfer_guard("allow"), jax.disable_jit(False):
                future.set_result(work(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="cliffless self-check", daemon=True).start()
    return future


def _cuda(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"
