"""CUDA devices, through CuPy."""

import statistics
import threading
from collections.abc import Callable, Mapping
from functools import cache

import numpy as np

from attngen import dtypes
from attngen.arch import cuda_arch
from attngen.arrays import Array, View
from attngen.errors import DeviceError, UnsupportedError
from attngen.program import Program
from attngen.runtime import nvrtc

try:
    import cupy

    from attngen.runtime.cuda_launch import CudaExecutable
    from attngen.runtime.cuda_memory import (
        CudaMemory,
        CupyMemory,
        OnDevice,
        TorchMemory,
        torch_chose_a_stream,
    )
except (ImportError, OSError) as error:
    raise DeviceError(f"CUDA is not available: {error}. {nvrtc.INSTALL_HINT}") from error

_opening = threading.Lock()


def cuda_device_count() -> int:
    try:
        return int(cupy.cuda.runtime.getDeviceCount())
    except RuntimeError as error:
        raise DeviceError(f'CUDA finds no usable GPU: {error}. Use target="wgsl".') from error


def open_cuda(ordinal: int | None) -> "CudaDevice":
    """The GPU with this ordinal, or CuPy's current one."""
    if ordinal is None:
        cuda_device_count()
        try:
            ordinal = cupy.cuda.runtime.getDevice()
        except RuntimeError as error:
            raise DeviceError(f"CUDA failed: {error}") from error
    with _opening:
        return _open(ordinal)


@cache
def _open(ordinal: int) -> "CudaDevice":
    nvrtc.version()
    with OnDevice(ordinal):
        return CudaDevice(ordinal)


class CudaDevice:
    def __init__(self, ordinal: int) -> None:
        properties = cupy.cuda.runtime.getDeviceProperties(ordinal)
        version = cupy.cuda.runtime.driverGetVersion()
        self.ordinal = ordinal
        self.name: str = properties["name"].decode()
        self.driver = f"CUDA {version // 1000}.{version % 1000 // 10}"
        self.capability: int = 10 * properties["major"] + properties["minor"]
        self.arch = cuda_arch(self.capability, properties["sharedMemPerBlockOptin"])
        self.values: Mapping[str, int] = {"multiprocessors": properties["multiProcessorCount"]}
        self._cache_bytes: int = properties["l2CacheSize"]

    def memory(self, home: str) -> CudaMemory:
        by_torch = home == "torch" or (home == "ours" and torch_chose_a_stream(self.ordinal))
        return (TorchMemory if by_torch else CupyMemory)(self.ordinal)

    def write(self, view: View, array: Array) -> None:
        self._copy(view.address, array.ctypes.data, view.nbytes)

    def download(self, view: View) -> Array:
        array = np.empty(view.shape, dtypes.numpy_dtype(view.dtype))
        self._copy(array.ctypes.data, view.address, view.nbytes)
        return array

    def _copy(self, destination: int, source: int, nbytes: int) -> None:
        runtime, stream = cupy.cuda.runtime, self.memory("ours").stream
        if nbytes:
            with OnDevice(self.ordinal):
                runtime.memcpyAsync(destination, source, nbytes, runtime.memcpyDefault, stream)
                runtime.streamSynchronize(stream)

    def load(self, program: Program) -> CudaExecutable:
        features = program.manifest["requires"]["features"]
        if missing := set(features) - set(self.arch.features):
            raise UnsupportedError(f"The kernel needs {', '.join(missing)}; {self.name} lacks it.")
        cubin = nvrtc.cached_cubin(program.source, nvrtc.chip_name(self.capability, features))
        with OnDevice(self.ordinal):
            return CudaExecutable(cubin, program.manifest)

    def flaw_of(self, program: Program) -> str | None:
        chip = nvrtc.chip_name(self.capability, program.manifest["requires"]["features"])
        return nvrtc.compile_into_cache(program.source, chip).flaw

    def seconds(self, call: Callable[[], object], repeats: int) -> float:
        with OnDevice(self.ordinal):
            # Clearing this evicts the inputs from L2, and lets the host run ahead of the device.
            ballast = cupy.empty(max(4 * self._cache_bytes, 2**28), np.uint8)
            events = [(cupy.cuda.Event(), cupy.cuda.Event()) for _ in range(repeats)]
            for start, end in events:
                # With three, an H100 reads every fourth timing of a short kernel 1 µs too long.
                for _ in range(4):
                    ballast.data.memset_async(0, ballast.nbytes)
                start.record()
                call()
                end.record()
            events[-1][1].synchronize()
            return statistics.median(float(cupy.cuda.get_elapsed_time(*e)) for e in events) / 1e3
