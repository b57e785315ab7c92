"""Launch CUDA programs. All that lengths decide is a tuple of numbers, worked out beforehand."""

import ctypes
import struct
from collections.abc import Iterable
from functools import partial
from typing import Any

import cupy

from attngen.program import Record
from attngen.program.formula import Formula
from attngen.runtime.cuda.memory import CudaMemory, launching
from attngen.runtime.cuda.module import Module
from attngen.runtime.cuda.tensor_maps import TensorMap
from attngen.runtime.device import Launch, bytes_of, scratch_arrays

_FORMATS = {"i64": "q", "i32": "i", "f32": "f", "pointer": "8x"}
_SCRATCH_ALIGNMENT = 256
_launch_kernel = cupy.cuda.driver.launchKernel


class CudaExecutable:
    """Launches go one at a time, so all of them fill in this one set of arguments."""

    def __init__(self, module: Module, manifest: Record) -> None:
        self._module, self._manifest = module, manifest
        fields, layout = manifest["params"]["fields"], "<"
        for field in fields:
            layout += f"{field['offset'] - struct.calcsize(layout)}x{_FORMATS[field['type']]}"
        self._params = (ctypes.c_uint64 * (manifest["params"]["bytes"] // 8))()
        self._pack = partial(struct.Struct(layout).pack_into, self._params, 0)
        self._words = memoryview(self._params).cast("B").cast("Q")
        self._pointers = [(x["offset"] // 8, x["name"]) for x in fields if x["type"] == "pointer"]
        self._roles = {x["name"]: x["role"] for x in scratch_arrays(manifest)}
        self._maps: list[TensorMap] = []
        self._arguments = [self._arguments_of(launch) for launch in manifest["passes"]]
        self._kernels = [module.kernel(p["entry"], p["dynamic_shared"]) for p in manifest["passes"]]

    def _arguments_of(self, launch: Record) -> Any:
        addresses = []
        for binding in launch["bindings"]:
            if binding["kind"] == "params":
                addresses.append(ctypes.addressof(self._params))
            else:
                self._maps.append(TensorMap(binding))
                addresses.append(self._maps[-1].address)
        return (ctypes.c_void_p * len(addresses))(*addresses)

    def wants(self, names: Iterable[str]) -> Any:
        manifest = self._manifest
        # Scratch of one role is one block.
        blocks: dict[str, Formula] = {}
        offsets = {}
        for array in scratch_arrays(manifest):
            start = offsets[array["name"]] = blocks.get(array["role"], 0)
            lines = ["ceil_div", bytes_of(array), _SCRATCH_ALIGNMENT]
            blocks[array["role"]] = ["+", start, ["*", lines, _SCRATCH_ALIGNMENT]]
        passes = zip(self._kernels, manifest["passes"], self._arguments, strict=True)
        return (
            tuple(x["name"] for x in manifest["params"]["fields"] if x["type"] != "pointer"),
            blocks,
            offsets,
            {index: x.extents for index, x in enumerate(self._maps)},
            tuple(
                (
                    (kernel, *p["grid"], *p["block"], p["dynamic_shared"]),
                    ctypes.addressof(arguments),
                )
                for kernel, p, arguments in passes
            ),
        )

    def prepare(self, numbers: Any) -> Launch:
        return partial(self._launch, numbers)

    def _launch(self, numbers: Any, memory: CudaMemory, handles: dict[str, int]) -> None:
        params, blocks, offsets, extents, passes = numbers
        if memory.is_capturing:
            self._module.keep_for_good()
        with launching, memory.context:
            is_awaited = memory.is_shared and memory.wait_for_others()
            if blocks:
                scratch = memory.scratch(blocks)
                for name, role in self._roles.items():
                    handles[name] = scratch[role][1] + offsets[name]
            self._pack(*params)
            words = self._words
            for index, name in self._pointers:
                words[index] = handles[name]
            for index in extents:
                self._maps[index].point_at(handles, extents[index])
            for shape, arguments in passes:
                if shape[1]:
                    _launch_kernel(*shape, memory.stream, arguments, 0)
            if is_awaited:
                memory.make_others_wait()
