"""The CPU that this process runs on."""

import functools
import os
from dataclasses import dataclass

from llvmlite import binding

from cliffless.ir.findings import Declined


@dataclass(frozen=True)
class Host:
    triple: str
    cpu: str
    features: str
    vector_bytes: int


@functools.cache
def host() -> Host:
    """Raises `Declined` where generated kernels cannot run."""
    triple = binding.get_process_triple()
    if os.name != "posix" or not triple.startswith(("x86_64", "aarch64", "arm64")):
        raise Declined(f"kernels do not support this system ({triple})")
    try:
        features = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on some Arm systems; the CPU's name implies them
        features = binding.FeatureMap()
    vector_bytes = 16
    if triple.startswith("x86_64"):
        if not (features.get("avx2") and features.get("fma")):
            raise Declined("kernels need a CPU with AVX2 and FMA")
        vector_bytes = 64 if features.get("avx512bw") else 32
    return Host(triple, binding.get_host_cpu_name(), features.flatten(), vector_bytes)
