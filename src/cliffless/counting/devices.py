"""Peak speeds for rooflines: dense bfloat16 products, and the bandwidth of main memory."""

from typing import NamedTuple


class Device(NamedTuple):
    flops_per_second: float
    bytes_per_second: float


# From NVIDIA's data sheets for the SXM cards, and from JAX's own table of TPU chips.
DEVICES = {
    "a100": Device(312e12, 2.039e12),
    "h100": Device(989e12, 3.35e12),
    "h200": Device(989e12, 4.8e12),
    "tpu-v4": Device(275e12, 1.23e12),
    "tpu-v5e": Device(197e12, 0.82e12),
    "tpu-v5p": Device(459e12, 2.46e12),
    "tpu-v6e": Device(920e12, 1.64e12),
}


def device_for(name: str | tuple[float, float]) -> Device:
    if isinstance(name, tuple) and len(name) == 2 and min(name) > 0:
        return Device(*name)
    if not isinstance(name, str) or name not in DEVICES:
        raise ValueError(f"Unknown device {name!r}. The devices are: {', '.join(DEVICES)}.")
    return DEVICES[name]
