"""Launch WGSL programs, reusing their pipelines, bind groups and scratch."""

import contextlib
import re
import struct
import weakref
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import wgpu

from attngen.errors import DeviceError
from attngen.program import Program, Record
from attngen.runtime.device import Grid, Launch, Scratch

_BUFFER_TYPES = {"read": "read-only-storage", "read_write": "storage"}
_FORMATS = {"i32": "<i", "f32": "<f"}
# For each pass. A model binds a cache of its own in every layer.
_MOST_BIND_GROUPS = 512


@contextlib.contextmanager
def device_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except (wgpu.GPUError, wgpu.GPUPipelineError) as error:
        raise DeviceError(f"WebGPU failed while {doing}: {error}") from error


def bind_group(handle: Any, pipeline: Any, buffers: Mapping[int, Any]) -> Any:
    entries = [{"binding": index, "resource": {"buffer": b}} for index, b in buffers.items()]
    return handle.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)


class _Pass:
    def __init__(self, handle: Any, module: Any, launch: Record) -> None:
        # An automatic layout would drop the bindings that a pass happens not to read.
        entries = [
            {
                "binding": binding["binding"],
                "visibility": wgpu.ShaderStage.COMPUTE,
                "buffer": {"type": _BUFFER_TYPES.get(binding.get("access"), "uniform")},
            }
            for binding in launch["bindings"]
        ]
        groups = [handle.create_bind_group_layout(entries=entries)]
        self.pipeline = handle.create_compute_pipeline(
            layout=handle.create_pipeline_layout(bind_group_layouts=groups),
            compute={"module": module, "entry_point": launch["entry"]},
        )
        self.arrays = {b["binding"]: tuple(b.get("arrays", ())) for b in launch["bindings"]}
        self._handle = handle
        self._groups: dict[tuple[int, ...], tuple[Any, list[Any]]] = {}

    def group(self, buffers: Mapping[tuple[str, ...], Any]) -> Any:
        bound = {index: buffers[names] for index, names in self.arrays.items()}
        key, groups = tuple(map(id, bound.values())), self._groups
        if (entry := groups.get(key)) is None:
            if len(groups) >= _MOST_BIND_GROUPS:
                groups.clear()
            # A group holds its buffers' memory, so it goes as soon as one of them is dropped.
            watchers = [weakref.ref(b, lambda _: groups.pop(key, None)) for b in bound.values()]
            entry = groups[key] = (bind_group(self._handle, self.pipeline, bound), watchers)
        return entry[0]


class WebGpuExecutable:
    def __init__(self, device: Any, program: Program) -> None:
        self._device, self._layout = device, program.manifest["params"]
        source = re.sub(r"(?m)^enable subgroups;", "", program.source)
        module = device.handle.create_shader_module(code=source)
        self._passes = [_Pass(device.handle, module, p) for p in program.manifest["passes"]]
        self._shared = {names for p in self._passes for names in p.arrays.values() if names[1:]}
        usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        self._uniform = device.handle.create_buffer(size=self._layout["bytes"], usage=usage)
        self._written = b""

    def prepare(
        self, values: Mapping[str, Any], grids: list[Grid], scratch: list[Scratch]
    ) -> Launch:
        steps = [(p, grid) for p, grid in zip(self._passes, grids, strict=True) if 0 not in grid]
        params = None if self._shared else self._packed(values)
        return partial(self._launch, values, params, steps, scratch)

    def _launch(
        self,
        values: Mapping[str, Any],
        params: bytes | None,
        steps: list[tuple[_Pass, Grid]],
        scratch: list[Scratch],
        memory: Any,
        handles: Mapping[str, Any],
    ) -> None:
        device = self._device
        buffers: dict[tuple[str, ...], Any] = {(name,): x for name, x in handles.items()}
        buffers[()] = self._uniform
        with device.launching, device.commands() as encoder:
            for name, nbytes, role in scratch:
                buffers[name,] = device.scratch(name, nbytes)
                if role != "scratch":
                    encoder.clear_buffer(buffers[name,])
            params = params or self._packed({**values, **self._pool(encoder, buffers)})
            if params != self._written:
                device.handle.queue.write_buffer(self._uniform, 0, params)
                self._written = params
            device.dispatch(encoder, [(p.pipeline, p.group(buffers), grid) for p, grid in steps])

    def _pool(self, encoder: Any, buffers: dict[tuple[str, ...], Any]) -> dict[str, int]:
        """Copies arrays that share a binding end to end, and returns each one's first word."""
        starts = {}
        for names in self._shared:
            parts, start = [buffers[name,] for name in names], 0
            buffers[names] = self._device.scratch("tables", sum(part.size for part in parts))
            for name, part in zip(names, parts, strict=True):
                encoder.copy_buffer_to_buffer(part, 0, buffers[names], start, part.size)
                starts[f"{name}_start"] = start // 4
                start += part.size
        return starts

    def _packed(self, values: Mapping[str, Any]) -> bytes:
        content = bytearray(self._layout["bytes"])
        for field in self._layout["fields"]:
            struct.pack_into(
                _FORMATS[field["type"]], content, field["offset"], values[field["name"]]
            )
        return bytes(content)
