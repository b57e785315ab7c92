"""Load and launch CUDA programs through CuPy."""

import ctypes
import statistics
import struct
import threading
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any

import numpy as np

from attngen import formula
from attngen.arch import cuda_arch
from attngen.arrays import Array, View
from attngen.errors import DeviceError, UnsupportedError
from attngen.program import Program, Record
from attngen.runtime import nvrtc
from attngen.runtime.device import Grid

try:
    import cupy
    from cuda.bindings import driver

    from attngen.runtime.cuda_memory import CudaMemory, CupyMemory, OnDevice, TorchMemory
except (ImportError, OSError) as error:
    raise DeviceError(f"CUDA is not available: {error}. {nvrtc.INSTALL_HINT}") from error

_MAX_DYNAMIC_SHARED_SIZE = 8
_FORMATS = {"pointer": "Q", "i64": "q", "i32": "i", "f32": "f"}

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
        ordinal = cupy.cuda.runtime.getDevice()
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
        return (TorchMemory if home == "torch" else CupyMemory)(self.ordinal)

    def load(self, program: Program) -> "CudaExecutable":
        features = program.manifest["requires"]["features"]
        if missing := set(features) - set(self.arch.features):
            raise UnsupportedError(f"The kernel needs {', '.join(missing)}; {self.name} lacks it.")
        cubin = nvrtc.cached_cubin(program.source, nvrtc.chip_name(self.capability, features))
        with OnDevice(self.ordinal):
            return CudaExecutable(self.ordinal, cubin, program.manifest)

    def seconds(self, call: Callable[[], object], repeats: int) -> float:
        with OnDevice(self.ordinal):
            # Clearing this evicts the inputs from L2, and lets the host run ahead of the device.
            ballast = cupy.empty(max(4 * self._cache_bytes, 2**28), np.uint8)
            events = [(cupy.cuda.Event(), cupy.cuda.Event()) for _ in range(repeats)]
            for start, end in events:
                for _ in range(3):
                    ballast.data.memset_async(0, ballast.nbytes)
                start.record()
                call()
                end.record()
            events[-1][1].synchronize()
            return statistics.median(float(cupy.cuda.get_elapsed_time(*e)) for e in events) / 1e3


class CudaExecutable:
    def __init__(self, ordinal: int, cubin: bytes, manifest: Record) -> None:
        self._ordinal = ordinal
        self._module = cupy.cuda.Module()
        self._module.load(cubin)
        self._passes = [(self._function(launch), launch) for launch in manifest["passes"]]
        fields = manifest["params"]["fields"]
        layout, end = "<", 0
        for field in fields:
            layout += f"{field['offset'] - end}x{_FORMATS[field['type']]}"
            end = struct.calcsize(layout)
        self._struct = struct.Struct(f"{layout}{manifest['params']['bytes'] - end}x")
        self._fields = [(field["name"], field["type"] == "pointer") for field in fields]

    def _function(self, launch: Record) -> Any:
        function = self._module.get_function(launch["entry"])
        cupy.cuda.driver.funcSetAttribute(
            function.ptr, _MAX_DYNAMIC_SHARED_SIZE, launch["dynamic_shared"]
        )
        return function

    def launch(
        self,
        memory: CudaMemory,
        values: Mapping[str, Any],
        grids: list[Grid],
        views: Mapping[str, View],
    ) -> None:
        numbers = [
            views[name].address if pointer else values[name] for name, pointer in self._fields
        ]
        params = _by_value(self._struct.pack(*numbers))
        with OnDevice(self._ordinal):
            for (function, launch), grid in zip(self._passes, grids, strict=True):
                if 0 in grid:
                    continue
                arguments = [
                    params if binding["kind"] == "params" else _tensor_map(binding, values, views)
                    for binding in launch["bindings"]
                ]
                block = tuple(launch["block"])
                function(grid, block, tuple(arguments), launch["dynamic_shared"], memory.stream)


def _by_value(content: bytes) -> Array:
    """CuPy passes a one-element struct array to the kernel by value."""
    return np.frombuffer(content, _struct_type(len(content)))


@cache
def _struct_type(size: int) -> np.dtype[Any]:
    return np.dtype([("bytes", np.uint8, size)])


def _tensor_map(binding: Record, values: Mapping[str, Any], views: Mapping[str, View]) -> Array:
    return _encode_tensor_map(
        views[binding["array"]].address,
        binding["element_bytes"],
        tuple([formula.evaluate(size, values) for size in binding["sizes"]]),
        tuple([formula.evaluate(stride, values) for stride in binding["byte_strides"]]),
        tuple(binding["box"]),
        binding["swizzle_bytes"],
    )


@lru_cache(maxsize=1024)
def _encode_tensor_map(
    address: int,
    element_bytes: int,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    swizzle_bytes: int,
) -> Array:
    status, tensor_map = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}"),
        len(sizes),
        address,
        [driver.cuuint64_t(size) for size in sizes],
        [driver.cuuint64_t(stride) for stride in strides],
        [driver.cuuint32_t(size) for size in box],
        [driver.cuuint32_t(1)] * len(sizes),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle_bytes}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(
            f"No tensor map describes sizes {sizes} with byte strides {strides}: {status.name}."
        )
    return _by_value(ctypes.string_at(tensor_map.getPtr(), 128))
