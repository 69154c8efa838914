"""Which NVIDIA GPU a program is lowered for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax._src import lib

_CAPABILITY_WHEN_UNKNOWN = 80


@dataclass(frozen=True)
class Gpu:
    """A target. The last two are None if the program is only compiled here.

    Attributes:
        capability: 90 for 9.0.
        device: One that this process can run on.
        driver: The newest CUDA that its driver supports, as 12080 for 12.8.
    """

    capability: int
    device: Any = None
    driver: int | None = None


def gpu_for(platforms: Sequence[str], backend: Any, devices: Sequence[Any] | None) -> Gpu | None:
    """The NVIDIA GPU that a program is lowered for, or None for any other platform."""
    if len(platforms) != 1 or platforms[0] not in ("cuda", "gpu"):
        return None
    if backend is None or backend.platform not in ("cuda", "gpu"):
        described = jax.sharding.get_abstract_mesh().abstract_device
        is_hopper = described is not None and re.search(r"H[12]00", described.device_kind)
        return Gpu(90 if is_hopper else _CAPABILITY_WHEN_UNKNOWN)
    devices = devices or backend.devices()
    versions = [str(getattr(device, "compute_capability", "")) for device in devices]
    found = [re.match(r"(\d+)\.(\d)", version) for version in versions]
    if not all(found):
        return None
    capability = min(int(match[1] + match[2]) for match in found if match)
    if backend.runtime_type == "compile_only_runtime":
        return Gpu(capability)
    return Gpu(capability, backend.local_devices()[0], driver_version())


def driver_version() -> int | None:
    """As `Gpu.driver`. None without JAX's CUDA plugin, and 0 without a driver."""
    return None if lib.cuda_versions is None else lib.cuda_versions.cuda_driver_get_version()
