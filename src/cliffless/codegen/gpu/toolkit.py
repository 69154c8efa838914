"""NVIDIA's maths library and assembler, from the packages or the CUDA toolkit that XLA uses."""

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    """Of one thread. The stack holds its spills, and any array that it indexes at run time."""

    registers: int
    spilled_bytes: int
    stack_bytes: int


def _roots() -> Iterator[Path]:
    for folder in filter(None, sys.path):
        yield from (Path(folder, "nvidia", package) for package in ("cu13", "cuda_nvcc"))
    named = re.findall(r"--xla_gpu_cuda_data_dir=(\S+)", os.environ.get("XLA_FLAGS", ""))
    named += [
        os.environ.get(name) for name in ("CUDA_ROOT", "CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")
    ]
    yield from map(Path, filter(None, named))
    if assembler := shutil.which("ptxas"):
        yield Path(assembler).resolve().parent.parent
    yield from map(Path, ("/usr/local/cuda", "/opt/cuda", "/usr/lib/cuda"))


@functools.cache
def _find(relative: str) -> Path | None:
    return next((root / relative for root in _roots() if os.path.isfile(root / relative)), None)


def libdevice() -> Path | None:
    return _find("nvvm/libdevice/libdevice.10.bc")


def ptxas() -> Path | None:
    return _find("bin/ptxas")


@functools.lru_cache(maxsize=64)
def assemble(ptx: str, capability: int) -> Usage | None:
    """What the PTX uses, if there is an assembler. Raises `RuntimeError` if that refuses it."""
    if (assembler := ptxas()) is None:
        return None
    with tempfile.TemporaryDirectory(prefix="cliffless-") as folder:
        source = Path(folder, "kernel.ptx")
        source.write_text(ptx)
        command = [
            assembler,
            "--verbose",
            f"--gpu-name=sm_{capability}",
            "-o",
            source.with_suffix(".cubin"),
            source,
        ]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")  # type: ignore[arg-type]
    if done.returncode:
        raise RuntimeError(f"ptxas refused a kernel: {done.stderr.strip()[:500]}")
    patterns = r"Used (\d+) registers", r"(\d+) bytes spill stores", r"(\d+) bytes stack frame"
    return Usage(*(sum(map(int, re.findall(pattern, done.stderr))) for pattern in patterns))
