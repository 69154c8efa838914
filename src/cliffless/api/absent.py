"""Compiling for a GPU or TPU that is not here.

The compiler runs in a child process. The caller's own may be using a real device, whose runtime
must not be loaded twice or see the variables that keep libtpu offline.
"""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cliffless.compat.lowered import bytecode_of, partitions_of
from cliffless.compat.targets import OFFLINE_ENVIRONMENT, TARGETS, tracing_for
from cliffless.counting.tpu_cycles import estimated_cycles

_PLUG_INS = {"tpu": ("libtpu",), "cuda": ("jax_cuda13_plugin", "jax_cuda12_plugin")}
_ERROR_CHARACTERS = 2000


@dataclass(frozen=True)
class Compilation:
    """What the real compiler for a target made of a program. Nothing was run.

    Attributes:
        hlo: The optimised module.
        temporary_bytes: Per device.
        seconds: The time that compiling took.
        peak_bytes: Per device: the arguments, the results and the temporaries.
    """

    target: str
    hlo: str = field(repr=False)
    temporary_bytes: int
    seconds: float
    peak_bytes: int

    @property
    def while_loops(self) -> int:
        return self.hlo.count(" while(")

    @property
    def estimated_cycles(self) -> int | None:
        """The TPU compiler's estimate, not a timing. None for a GPU, or if a part has none."""
        return estimated_cycles(self.hlo) if TARGETS[self.target] == "tpu" else None

    def __str__(self) -> str:
        loops, cycles = self.while_loops, self.estimated_cycles
        return (
            f"Compiled for {self.target} in {self.seconds:.1f} s: "
            f"{loops or 'no'} while loop{'s' * (loops != 1)}, "
            f"{self.temporary_bytes:,} bytes of temporaries"
            + ("" if cycles is None else f", an estimated {cycles:,} cycles")
        )


def platform_of(target: str) -> str:
    """JAX's name for a target's platform. Raises unless its compiler is known and installed."""
    if not isinstance(target, str) or target not in TARGETS:
        raise ValueError(f"Unknown target {target!r}. The targets are: {', '.join(TARGETS)}.")
    platform = TARGETS[target]
    if not any(map(importlib.util.find_spec, _PLUG_INS[platform])):
        raise ModuleNotFoundError(
            f"The compiler for {target} is not installed. Install cliffless with its "
            f"`{platform}` extra: pip install '.[{platform}]' in a clone."
        )
    return platform


def tracing(target: str | None) -> contextlib.AbstractContextManager[Any]:
    """The context in which to trace and lower for a target, or for the default device."""
    return contextlib.nullcontext() if target is None else tracing_for(target)


def lower_for(target: str | None, traced: Any) -> Any:
    return traced.lower(lowering_platforms=None if target is None else (platform_of(target),))


def compile_for(target: str, module: Any) -> Compilation:
    """Compiles StableHLO that was lowered for the target's platform."""
    devices = partitions_of(module)
    with tempfile.TemporaryDirectory(prefix="cliffless-") as folder:
        source, result = Path(folder, "module.mlirbc"), Path(folder, "result.json")
        source.write_bytes(bytecode_of(module))
        child = [sys.executable, "-P", "-m", "cliffless.compat.absent_compiler"]
        done = subprocess.run(
            [*child, target, str(devices), source, result],
            env=child_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            last_words = done.stderr.strip()[-_ERROR_CHARACTERS:]
            raise RuntimeError(
                f"Compiling for {target} failed (status {done.returncode}):\n{last_words}"
            )
        return Compilation(target, **json.loads(result.read_text()))


def child_environment() -> dict[str, str]:
    """The compiler's variables, which hide any real TPU or GPU."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("TPU_", "MEGASCALE_", "CLOUD_TPU_")) or name == "TPU_LIBRARY_PATH"
    }
    search_path = os.pathsep.join(filter(None, sys.path))
    return {
        **inherited,
        **OFFLINE_ENVIRONMENT,
        "CLIFFLESS": "off",  # so that it cannot link a kernel that a module brings
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": search_path,
    }
