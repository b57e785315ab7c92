"""What a WebGPU adapter's name and numbers tell of its GPU."""

from collections.abc import Mapping
from typing import Any

_INTEL, _NVIDIA = 0x8086, 0x10DE
# NVIDIA's PCI ids rise with each generation. From here on, every card does over 2 TFLOP/s.
_FIRST_AMPERE = 0x2000
# Dawn gives no ids. It has a name for each old generation, and may have none for a new one.
_BEFORE_AMPERE = ("fermi", "kepler", "maxwell", "pascal", "turing")


def is_intel(info: Mapping[str, Any]) -> bool:
    """Under Metal the vendor's id is 0."""
    return info.get("vendor_id") == _INTEL or "intel" in info["device"].lower()


def most_work(info: Mapping[str, Any]) -> int:
    """The operations in one submission, which a watchdog ends after 2 s.

    Speed is assumed, never measured: where slices are cut decides how results round. 2**37 takes
    0.7 s at 0.2 TFLOP/s, and 2**38 takes 1.4 s. The largest GPUs need more to stay filled.
    """
    if info.get("adapter_type") == "DiscreteGPU":
        is_fast = info.get("vendor_id") == _NVIDIA and info["device_id"] >= _FIRST_AMPERE
        return 2**40 if is_fast else 2**38
    is_fast = info.get("vendor") == "nvidia" and info["architecture"] not in _BEFORE_AMPERE
    return 2**39 if is_fast else 2**37
