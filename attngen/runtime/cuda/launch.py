"""Launch CUDA programs. All that shapes decide is done once, so a launch takes microseconds."""

import ctypes
import struct
from collections.abc import Mapping, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

import cupy

from attngen.program import Record
from attngen.runtime.cuda.memory import CudaMemory, launching
from attngen.runtime.cuda.module import Module
from attngen.runtime.cuda.tensor_maps import TensorMap
from attngen.runtime.device import Grid, Launch, scratch_arrays

_FORMATS = {"i64": "q", "i32": "i", "f32": "f", "pointer": "8x"}
_SCRATCH_ALIGNMENT = 256
_launch_kernel = cupy.cuda.driver.launchKernel


class CudaExecutable:
    """Launches go one at a time, so all of them fill in this one set of arguments."""

    def __init__(self, module: Module, manifest: Record) -> None:
        self.module, self._manifest = module, manifest
        self.scratch = [(x["name"], x["role"]) for x in scratch_arrays(manifest)]
        fields, size = manifest["params"]["fields"], manifest["params"]["bytes"]
        self._params = (ctypes.c_char * size)()
        self.param_bytes = memoryview(self._params).cast("B")
        self.param_words = self.param_bytes.cast("Q")
        self.pointers = [(x["offset"] // 8, x["name"]) for x in fields if x["type"] == "pointer"]
        self.maps: list[TensorMap] = []
        self.passes = [self._pass(launch) for launch in manifest["passes"]]

    def _pass(self, launch: Record) -> tuple[int, tuple[int, ...], int, Any]:
        addresses = []
        for binding in launch["bindings"]:
            if binding["kind"] == "tensor_map":
                self.maps.append(TensorMap(binding))
            is_params = binding["kind"] == "params"
            addresses.append(ctypes.addressof(self._params) if is_params else self.maps[-1].address)
        arguments = (ctypes.c_void_p * len(addresses))(*addresses)
        function = self.module.kernel(launch["entry"], launch["dynamic_shared"])
        shape = (*launch["block"], launch["dynamic_shared"])
        return function, shape, ctypes.addressof(arguments), arguments

    @cached_property
    def _packing(self) -> tuple[struct.Struct, Any]:
        """The parameters' layout, with gaps for the pointers, and what fills it."""
        layout, params = "<", self._manifest["params"]
        for field in params["fields"]:
            layout += f"{field['offset'] - struct.calcsize(layout)}x{_FORMATS[field['type']]}"
        names = [x["name"] for x in params["fields"] if x["type"] != "pointer"]
        layout += f"{params['bytes'] - struct.calcsize(layout)}x"
        return struct.Struct(layout), itemgetter(*names) if names[1:] else lambda v: [
            v[x] for x in names
        ]

    def prepare(
        self, values: Mapping[str, Any], grids: list[Grid], scratch_bytes: Sequence[int]
    ) -> Launch:
        layout, numbers = self._packing
        # Scratch of one role is one block.
        blocks: dict[str, int] = {}
        places = []
        for (name, role), nbytes in zip(self.scratch, scratch_bytes, strict=True):
            places.append((name, role, start := blocks.get(role, 0)))
            blocks[role] = start + nbytes + -nbytes % _SCRATCH_ALIGNMENT
        steps = [
            ((function, *grid, *shape), arguments)
            for (function, shape, arguments, _), grid in zip(self.passes, grids, strict=True)
            if 0 not in grid
        ]
        maps = [x.writer(values) for x in self.maps]
        return _Launch(self, layout.pack(*numbers(values)), blocks, places, maps, steps)


class _Launch:
    def __init__(self, executable: CudaExecutable, *parts: Any) -> None:
        self._executable, self._parts = executable, parts

    def __call__(self, memory: CudaMemory, handles: dict[str, int]) -> None:
        executable, (params, blocks, places, maps, steps) = self._executable, self._parts
        if memory.is_capturing:
            executable.module.keep_for_good()
        with launching, memory.context:
            is_awaited = memory.is_shared and memory.wait_for_others()
            if places:
                scratch = memory.scratch(blocks)
                for name, role, offset in places:
                    handles[name] = scratch[role][1] + offset
            executable.param_bytes[:] = params
            words = executable.param_words
            for index, name in executable.pointers:
                words[index] = handles[name]
            for write in maps:
                write(handles)
            for shape, arguments in steps:
                _launch_kernel(*shape, memory.stream, arguments, 0)
            if is_awaited:
                memory.make_others_wait()
