"""Launch CUDA programs. All that shapes decide is done once, so a launch takes microseconds."""

import ctypes
import struct
import threading
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import cupy
from cuda.bindings import driver

from attngen import formula
from attngen.errors import DeviceError
from attngen.program import Record
from attngen.runtime.cuda_memory import CudaMemory, OnDevice
from attngen.runtime.device import Grid, Launch, Scratch

_MAX_DYNAMIC_SHARED_SIZE = 8
_FORMATS = {"i64": "<q", "i32": "<i", "f32": "<f"}
_SCRATCH_ALIGNMENT = 256


class CudaExecutable:
    def __init__(self, ordinal: int, cubin: bytes, manifest: Record) -> None:
        self.ordinal, self.manifest = ordinal, manifest
        self._module = cupy.cuda.Module()
        self._module.load(cubin)
        self.functions = [self._module.get_function(p["entry"]).ptr for p in manifest["passes"]]
        for function, launch in zip(self.functions, manifest["passes"], strict=True):
            size = launch["dynamic_shared"]
            cupy.cuda.driver.funcSetAttribute(function, _MAX_DYNAMIC_SHARED_SIZE, size)

    def prepare(
        self, values: Mapping[str, Any], grids: list[Grid], scratch: list[Scratch]
    ) -> Launch:
        return _Launch(self, values, grids, scratch)


class _Launch:
    def __init__(
        self,
        executable: CudaExecutable,
        values: Mapping[str, Any],
        grids: list[Grid],
        scratch: list[Scratch],
    ) -> None:
        # The executable keeps the module loaded.
        self._executable, manifest = executable, executable.manifest
        self._params = (ctypes.c_uint64 * (manifest["params"]["bytes"] // 8))()
        self._pointers = []
        for field in manifest["params"]["fields"]:
            name, kind, offset = field["name"], field["type"], field["offset"]
            if kind == "pointer":
                self._pointers.append((offset // 8, name))
            else:
                struct.pack_into(_FORMATS[kind], self._params, offset, values[name])

        # All scratch is one allocation, whose first bytes are those to clear.
        self._scratch, self._scratch_bytes, self._zeroed_bytes = [], 0, 0
        for name, nbytes, zeroed in sorted(scratch, key=lambda item: not item.zeroed):
            self._scratch.append((name, self._scratch_bytes))
            self._scratch_bytes += (nbytes // _SCRATCH_ALIGNMENT + 1) * _SCRATCH_ALIGNMENT
            self._zeroed_bytes = self._scratch_bytes if zeroed else self._zeroed_bytes

        self._steps = [
            self._step(function, launch, grid, values)
            for function, launch, grid in zip(
                executable.functions, manifest["passes"], grids, strict=True
            )
            if 0 not in grid
        ]
        self._lock = threading.Lock()

    def _step(self, function: int, launch: Record, grid: Grid, values: Mapping[str, Any]) -> Any:
        bindings = launch["bindings"]
        arguments = (ctypes.c_void_p * len(bindings))(
            *[ctypes.addressof(self._params)] * len(bindings)
        )
        maps = [
            (index, binding["array"], _tensor_map_maker(binding, values))
            for index, binding in enumerate(bindings)
            if binding["kind"] == "tensor_map"
        ]
        shape = (function, *grid, *launch["block"], launch["dynamic_shared"])
        return shape, arguments, ctypes.addressof(arguments), maps

    def __call__(self, memory: CudaMemory, handles: Mapping[str, int]) -> None:
        if self._scratch:
            # Freed on return, which is safe: the caller's allocator reuses it in stream order.
            _block, start = memory.allocate((self._scratch_bytes,), "uint8")
            handles = dict(handles)
            for name, offset in self._scratch:
                handles[name] = start + offset
        params, stream = self._params, memory.stream
        with self._lock, OnDevice(self._executable.ordinal):
            for index, name in self._pointers:
                params[index] = handles[name]
            if self._zeroed_bytes:
                cupy.cuda.runtime.memsetAsync(start, 0, self._zeroed_bytes, stream)
            for shape, arguments, arguments_address, maps in self._steps:
                for index, name, make in maps:
                    arguments[index] = ctypes.addressof(make(handles[name]))
                cupy.cuda.driver.launchKernel(*shape, stream, arguments_address, 0)


def _tensor_map_maker(binding: Record, values: Mapping[str, Any]) -> Callable[[int], Any]:
    """From an address to a tensor map. The cache also keeps the map alive until the launch."""
    sizes, strides = (
        [formula.evaluate(item, values) for item in binding[key]]
        for key in ("sizes", "byte_strides")
    )
    return lru_cache(maxsize=256)(partial(_encode_tensor_map, binding, sizes, strides))


def _encode_tensor_map(binding: Record, sizes: list[int], strides: list[int], address: int) -> Any:
    bits, swizzle = 8 * binding["element_bytes"], binding["swizzle_bytes"]
    status, tensor_map = driver.cuTensorMapEncodeTiled(
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{bits}"),
        len(sizes),
        address,
        [driver.cuuint64_t(size) for size in sizes],
        [driver.cuuint64_t(stride) for stride in strides],
        [driver.cuuint32_t(size) for size in binding["box"]],
        [driver.cuuint32_t(1)] * len(sizes),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(
            f"No tensor map describes sizes {sizes} with byte strides {strides}: {status.name}."
        )
    return (ctypes.c_uint64 * 16).from_buffer_copy(ctypes.string_at(tensor_map.getPtr(), 128))
