"""Accelerators' peak speeds: dense products, and the bandwidth of main memory."""

import re
from typing import NamedTuple


class Device(NamedTuple):
    flops_per_second: float
    bytes_per_second: float


# From NVIDIA's data sheets for the SXM cards, and from JAX's own table of TPU chips, for bfloat16.
DEVICES = {
    "a100": Device(312e12, 2.039e12),
    "h100": Device(989e12, 3.35e12),
    "h200": Device(989e12, 4.8e12),
    "tpu-v4": Device(275e12, 1.23e12),
    "tpu-v5e": Device(197e12, 0.82e12),
    "tpu-v5p": Device(459e12, 2.46e12),
    "tpu-v6e": Device(920e12, 1.64e12),
}

# Where another type has another peak. Products of float32 use TF32 on a GPU and bfloat16 on a TPU.
_HOPPER = {"float64": 67e12, "float32": 495e12, "float8": 1979e12, "int8": 1979e12}
_OTHER_TYPES = {
    "a100": {"float64": 19.5e12, "float32": 156e12, "int8": 624e12},
    "h100": _HOPPER,
    "h200": _HOPPER,
    "tpu-v5e": {"int8": 394e12},
    "tpu-v5p": {"int8": 918e12},
    "tpu-v6e": {"int8": 1840e12},
}
# How JAX's `device_kind` spells those that it does not spell as `DEVICES` does.
_KINDS = {"tpu-v5e": "tpu-v5-lite", "tpu-v6e": "tpu-v6-lite", "tpu-v5p": "tpu-v5$"}


def name_of(device_kind: str) -> str | None:
    """The key in `DEVICES` for JAX's name of a device."""
    kind = device_kind.lower().replace(" ", "-")
    return next((n for n in DEVICES if n in kind or re.search(_KINDS.get(n, n), kind)), None)


def at_precision(name: str, precision: str) -> Device:
    """`precision` is "float64", "float32", "bfloat16", "float8" or "int8"."""
    flops, bandwidth = DEVICES[name]
    return Device(_OTHER_TYPES.get(name, {}).get(precision, flops), bandwidth)


def device_for(name: str | tuple[float, float]) -> Device:
    if isinstance(name, tuple) and len(name) == 2 and min(name) > 0:
        return Device(*name)
    if not isinstance(name, str) or name not in DEVICES:
        raise ValueError(f"Unknown device {name!r}. The devices are: {', '.join(DEVICES)}.")
    return DEVICES[name]
