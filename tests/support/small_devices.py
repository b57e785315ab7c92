"""WebGPU devices with limits so small that small arrays need slices."""

from functools import cache

import wgpu

from attngen.runtime import open_device
from attngen.runtime.webgpu.device import WebGpuDevice


@cache
def small_device(binding=2**27, buffer=2**28, work=2**39):
    """wgpu itself holds it to `binding` and `buffer`."""
    usual = open_device("wgsl")
    return device_like(
        usual, work, {"max-storage-buffer-binding-size": binding, "max-buffer-size": buffer}
    )


def device_like(usual, work=2**39, limits=None):
    info = usual.handle.adapter.info
    adapter = next(a for a in wgpu.gpu.enumerate_adapters_sync() if a.info == info)
    handle = adapter.request_device_sync(
        required_features=list(usual.handle.features),
        required_limits=dict(adapter.limits) | (limits or {}),
    )
    device = WebGpuDevice(handle, usual.arch)
    device.values = {**device.values, "max_work": work}
    return device


def use(monkeypatch, device):
    monkeypatch.setattr("attngen.dispatch.devices.open_device", lambda *which: device)
    return device


def is_cpu(device):
    return device.arch.target == "wgsl" and device.handle.adapter.info["adapter_type"] == "CPU"
