"""Launch CUDA programs. All that shapes decide is done once, so a launch takes microseconds."""

import ctypes
import struct
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import cupy
from cuda.bindings import driver

from attngen.base.errors import DeviceError
from attngen.program import Record, formula
from attngen.runtime.cuda.memory import CudaMemory, launching
from attngen.runtime.cuda.module import Module
from attngen.runtime.device import Grid, Launch, Scratch

_FORMATS = {"i64": "<q", "i32": "<i", "f32": "<f"}
_SCRATCH_ALIGNMENT = 256
# Block 0 of scratch is for empty arrays, which are never read.
_EMPTY_BLOCK: list[tuple[Any, int]] = [(None, _SCRATCH_ALIGNMENT)]


class CudaExecutable:
    def __init__(self, module: Module, manifest: Record) -> None:
        self.module, self.manifest = module, manifest
        self.functions = [
            module.kernel(p["entry"], p["dynamic_shared"]) for p in manifest["passes"]
        ]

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
        self._module, manifest = executable.module, executable.manifest

        # Scratch of one role is one block. Each array has that block's number, and its offset.
        sizes = dict.fromkeys((role for _, nbytes, role in scratch if nbytes), 0)
        self._scratch = {name: (0, 0) for name, _, _ in scratch}
        for name, nbytes, role in scratch:
            if nbytes:
                self._scratch[name] = (1 + list(sizes).index(role), sizes[role])
                sizes[role] += nbytes + -nbytes % _SCRATCH_ALIGNMENT
        self._blocks = list(sizes.items())

        self._params = (ctypes.c_uint64 * (manifest["params"]["bytes"] // 8))()
        self._pointers, self._scratch_pointers = [], []
        for field in manifest["params"]["fields"]:
            name, kind, offset = field["name"], field["type"], field["offset"]
            if kind != "pointer":
                struct.pack_into(_FORMATS[kind], self._params, offset, values[name])
            elif name in self._scratch:
                self._scratch_pointers.append((offset // 8, *self._scratch[name]))
            else:
                self._pointers.append((offset // 8, name))

        self._steps = [
            self._step(function, launch, grid, values)
            for function, launch, grid in zip(
                executable.functions, manifest["passes"], grids, strict=True
            )
            if 0 not in grid
        ]

    def _step(self, function: int, launch: Record, grid: Grid, values: Mapping[str, Any]) -> Any:
        bindings = launch["bindings"]
        arguments = (ctypes.c_void_p * len(bindings))(
            *[ctypes.addressof(self._params)] * len(bindings)
        )
        maps = [
            (index, b["array"], self._scratch.get(b["array"]), _tensor_map_maker(b, values))
            for index, b in enumerate(bindings)
            if b["kind"] == "tensor_map"
        ]
        shape = (function, *grid, *launch["block"], launch["dynamic_shared"])
        return (
            partial(cupy.cuda.driver.launchKernel, *shape),
            arguments,
            ctypes.addressof(arguments),
            maps,
        )

    def __call__(self, memory: CudaMemory, handles: Mapping[str, int]) -> None:
        params, stream = self._params, memory.stream
        if memory.is_capturing:
            self._module.keep_for_good()
        with launching, memory.context:
            is_awaited = memory.is_shared and memory.wait_for_others()
            for index, name in self._pointers:
                params[index] = handles[name]
            blocks = _EMPTY_BLOCK + memory.scratch(self._blocks) if self._blocks else _EMPTY_BLOCK
            for index, block, offset in self._scratch_pointers:
                params[index] = blocks[block][1] + offset
            for launch, arguments, arguments_address, maps in self._steps:
                for index, name, place, make in maps:
                    address = blocks[place[0]][1] + place[1] if place else handles[name]
                    arguments[index] = make(address)[1]
                launch(stream, arguments_address, 0)
            if is_awaited:
                memory.make_others_wait()


def _tensor_map_maker(binding: Record, values: Mapping[str, Any]) -> Callable[[int], Any]:
    """From an address to a tensor map and its own. The cache keeps it alive until the launch."""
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
    copy = (ctypes.c_uint64 * 16).from_buffer_copy(ctypes.string_at(tensor_map.getPtr(), 128))
    return copy, ctypes.addressof(copy)
