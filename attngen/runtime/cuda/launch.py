"""Launch CUDA programs. All that lengths decide is a tuple of numbers, worked out beforehand."""

import ctypes
import struct
from collections.abc import Iterable
from functools import partial
from operator import itemgetter
from typing import Any

import cupy

from attngen.program import Record
from attngen.program.formula import Formula
from attngen.runtime.cuda.memory import CudaMemory, launching
from attngen.runtime.cuda.module import Module
from attngen.runtime.cuda.tensor_maps import TensorMaps
from attngen.runtime.device import Launch, bytes_of, scratch_arrays

_FORMATS = {"i64": "q", "i32": "i", "f32": "f", "pointer": "Q"}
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
        self._pointers = [x["name"] for x in fields if x["type"] == "pointer"]
        # From the addresses and then the numbers, to the order of the fields.
        given = sorted(fields, key=lambda x: x["type"] != "pointer")
        self._in_order = itemgetter(*map(given.index, fields))
        self._roles = [(x["name"], x["role"]) for x in scratch_arrays(manifest)]
        passes = [launch["bindings"] for launch in manifest["passes"]]
        self._maps = TensorMaps(
            [x for bindings in passes for x in bindings if x["kind"] != "params"]
        )
        maps, params = iter(self._maps.addresses), ctypes.addressof(self._params)
        self._arguments = [
            (ctypes.c_void_p * len(bindings))(
                *(params if x["kind"] == "params" else next(maps) for x in bindings)
            )
            for bindings in passes
        ]
        self._kernels = [module.kernel(p["entry"], p["dynamic_shared"]) for p in manifest["passes"]]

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
            self._maps.extents,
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

    def _launch(self, numbers: Any, memory: CudaMemory, handles: dict[str, Any]) -> None:
        params, blocks, offsets, extents, passes = numbers
        if memory.is_capturing:
            self._module.keep_for_good()
        with launching, memory.context:
            is_awaited = memory.is_shared and memory.wait_for_others()
            for role in blocks:
                # No array is named like a role. This keeps the block until the passes are queued.
                handles[role] = memory.scratch(role, blocks[role])
            for name, role in self._roles:
                handles[name] = handles[role][1] + offsets[name]
            self._pack(*self._in_order((*map(handles.__getitem__, self._pointers), *params)))
            if extents:
                self._maps.point_at(handles, extents)
            for shape, arguments in passes:
                if shape[1]:
                    _launch_kernel(*shape, memory.stream, arguments, 0)
            if is_awaited:
                memory.make_others_wait()
