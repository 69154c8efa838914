"""The CPU that this process runs on."""

import functools
import os
import string
from dataclasses import dataclass

import jax

from cliffless.codegen.llvm.library import binding, check_llvm_loaded
from cliffless.jaxpr.findings import Declined

_LEAST_CPUS = "x86-64-v3", "generic"


@dataclass(frozen=True)
class Host:
    triple: str
    cpu: str
    features: str
    vector_bytes: int

    @property
    def needs(self) -> str:
        """What a CPU must have to run its code: the system, and then each feature."""
        features = [each[1:] for each in self.features.split(",") if each.startswith("+")]
        implied = [] if features or self.cpu in _LEAST_CPUS else [self.cpu]
        return " ".join([self.triple.rstrip(string.digits + "."), *features, *implied])


def host() -> Host:
    """Raises `Declined` where generated kernels cannot run.

    The processes of a distributed job all take the least CPU that kernels support. They then decide
    alike, and round alike, even on different machines.
    """
    return baseline() if jax.distributed.is_initialized() else _own_cpu()


def baseline() -> Host:
    triple, (x86, arm) = _own_cpu().triple, _LEAST_CPUS
    return Host(triple, x86, "", 32) if triple.startswith("x86_64") else Host(triple, arm, "", 16)


def check_runs_here(needs: str) -> None:
    own = _own_cpu()
    has = {own.cpu, *own.needs.split()}
    if missing := [each for each in needs.split() if each not in has]:
        raise ValueError(
            f"this executable has a kernel for another CPU, and this one lacks {', '.join(missing)}"
            '; compile it here, or with disable="kernel"'
        )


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
