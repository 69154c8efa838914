"""The CPU that this process runs on."""

import functools
import os
from dataclasses import dataclass

import jax

from cliffless.codegen.llvm.library import binding, check_llvm_loaded
from cliffless.jaxpr.findings import Declined


@dataclass(frozen=True)
class Host:
    triple: str
    cpu: str
    features: str
    vector_bytes: int


def host() -> Host:
    """Raises `Declined` where generated kernels cannot run.

    The processes of a distributed job all take the least CPU that kernels support. They then decide
    alike, and round alike, even on different machines.
    """
    own = _own_cpu()
    if not jax.distributed.is_initialized():
        return own
    if own.triple.startswith("x86_64"):
        return Host(own.triple, "x86-64-v3", "", 32)
    return Host(own.triple, "generic", "", 16)


@functools.cache
def _own_cpu() -> Host:
    check_llvm_loaded()
    triple = binding.get_process_triple()
    if os.name != "posix" or not triple.startswith(("x86_64", "aarch64", "arm64")):
        raise Declined("platform", f"kernels do not support this system ({triple})")
    try:
        features = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot list them on some Arm systems; the CPU's name implies them
        features = binding.FeatureMap()
    vector_bytes = 16
    if triple.startswith("x86_64"):
        if not (features.get("avx2") and features.get("fma")):
            raise Declined("platform", "kernels need a CPU with AVX2 and FMA")
        vector_bytes = 64 if features.get("avx512bw") else 32
    return Host(triple, binding.get_host_cpu_name(), features.flatten(), vector_bytes)
