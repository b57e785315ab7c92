"""Find a WebGPU adapter that computes correctly, and measure what it offers."""

import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import wgpu

from attngen.base.errors import DeviceError
from attngen.program.arch import Arch
from attngen.runtime import forking
from attngen.runtime.webgpu import cpu_driver, probes, vendors
from attngen.runtime.webgpu.dawn import start_dawn
from attngen.runtime.webgpu.dawn_link import DAWN
from attngen.runtime.webgpu.device import WebGpuDevice
from attngen.runtime.webgpu.launch import device_errors

_PREFERENCE = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}
_NATIVE_FEATURES = {"shader-f16": "shader-f16", "subgroups": "subgroup"}
_LIMITS = {
    "shared_bytes": "max-compute-workgroup-storage-size",
    "max_threads": "max-compute-invocations-per-workgroup",
    "storage_buffers": "max-storage-buffers-per-shader-stage",
}

_opening = threading.Lock()


def open_webgpu() -> WebGpuDevice:
    """The best sound adapter whose name holds the text in ATTNGEN_ADAPTER, if that is set."""
    forking.refuse_if_forked("wgsl")
    with _opening:
        return _dawn() if _dawn_is_wanted() else _best(os.environ.get("ATTNGEN_ADAPTER", ""))


def _dawn_is_wanted() -> bool:
    return os.environ.get("ATTNGEN_ADAPTER", "").lower() == DAWN.lower()


def open_dawn() -> WebGpuDevice:
    forking.refuse_if_forked("wgsl")
    with _opening:
        return _dawn()


@cache
def _dawn() -> WebGpuDevice:
    handle = start_dawn()
    device = WebGpuDevice(handle, _arch_of(handle.limits, **handle.subgroups()))
    if handle.adapter.info["adapter_type"] == "CPU":
        try:
            _check_loops(device)
        except DeviceError as error:
            raise DeviceError(f"Dawn's adapter, {device.name}, is refused: {error}") from error
    return device


@cache
def _best(wanted: str) -> WebGpuDevice:
    refusals = []
    for name, outcome in survey(wanted):
        if isinstance(outcome, WebGpuDevice):
            return outcome
        refusals.append(f" {name}: {outcome}")
    matching = f" matches ATTNGEN_ADAPTER={wanted!r}" if wanted else " was found"
    raise DeviceError(
        f"No sound WebGPU adapter{matching}.{''.join(refusals)} "
        "On a machine without a GPU, run `attngen setup-cpu`."
    )


def survey(wanted: str = "") -> Iterator[tuple[str, WebGpuDevice | DeviceError]]:
    """Each adapter's name with its device, or with why it is refused. Best first."""
    forking.refuse_if_forked("wgsl")
    if _dawn_is_wanted():
        yield DAWN, _dawn()
        return
    cpu_driver.activate()
    adapters = wgpu.gpu.enumerate_adapters_sync()
    for adapter in sorted(adapters, key=_rank):
        name = f"{adapter.info['device']} ({adapter.info['backend_type']})"
        if wanted.lower() in name.lower():
            try:
                yield name, open_adapter(adapter)
            except DeviceError as error:
                yield name, error


def _rank(adapter: Any) -> tuple[int, bool]:
    info = adapter.info
    return _PREFERENCE.get(info["adapter_type"], 2), info["backend_type"] == "OpenGL"


def open_adapter(adapter: Any) -> WebGpuDevice:
    features = {name: n for name, n in _NATIVE_FEATURES.items() if n in adapter.features}
    limits = dict(adapter.limits)
    timers = {"timestamp-query"} & set(adapter.features)
    try:
        handle = adapter.request_device_sync(
            required_features=[*features.values(), *timers], required_limits=limits
        )
    except RuntimeError as error:
        raise DeviceError(f"it cannot be opened: {error}") from error
    device = WebGpuDevice(handle, _arch_of(limits, features=tuple(features)))
    with device_errors("testing the adapter"):
        if adapter.info["adapter_type"] == "CPU":
            _check_loops(device)
        if "subgroups" in features:
            device.arch = replace(device.arch, subgroup_size=_lane_width(device))
    return device


def _arch_of(limits: Mapping[str, int], **offers: Any) -> Arch:
    offers |= {name: limits[limit] for name, limit in _LIMITS.items()}
    offers["max_threads"] = min(offers["max_threads"], limits["max-compute-workgroup-size-x"])
    return Arch(name="DEVICE.json", target="wgsl", **offers)


def _check_loops(device: WebGpuDevice) -> None:
    """Old releases of Mesa's llvmpipe end every loop after 65,535 rounds, without a word."""
    cells = device.upload(np.array([probes.COUNT, 0, 0], np.uint32))
    device.run_utility(probes.COUNTING, [cells])
    if (reached := device.download(cells)[1]) != probes.COUNT:
        raise DeviceError(f"it ends loops early (counted to {reached} of {probes.COUNT}).")


def _lane_width(device: WebGpuDevice) -> int:
    """How many consecutive invocations can shuffle. wgpu reports 4 to 128 for every adapter."""
    widths = device.empty((128,), "uint32")
    device.run_utility(probes.LANE_WIDTH, [widths])
    width = int(device.download(widths).min())
    # Intel's compiler picks 8, 16 or 32 lanes anew for each shader, and AMD's 32 or 64.
    return min(width, 8 if vendors.is_intel(device.handle.adapter.info) else 32)
