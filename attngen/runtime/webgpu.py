"""Load and launch WGSL programs through wgpu-py."""

import contextlib
import math
import re
import struct
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np
import wgpu

from attngen import dtypes
from attngen.arch import Arch
from attngen.arrays import Array, View, packed_strides
from attngen.errors import DeviceError, UnsupportedError
from attngen.program import Program, Record
from attngen.runtime.device import Grid
from attngen.runtime.stopwatch import Stopwatch

_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_BUFFER_TYPES = {"read": "read-only-storage", "read_write": "storage"}
_FORMATS = {"i32": "<i", "f32": "<f"}
_WARM_UP_SECONDS, _IDLE_SECONDS = 0.3, 0.02

_WIDEN = """
@group(0) @binding(0) var<storage, read> pairs: array<u32>;
@group(0) @binding(1) var<storage, read_write> wide: array<vec2f>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) grid: vec3u) {
  let i = id.y * grid.x * 256u + id.x;
  if (i < arrayLength(&wide)) { wide[i] = WIDENED; }
}
"""
_WIDENED = {
    "float16": "unpack2x16float(pairs[i])",
    "bfloat16": "bitcast<vec2f>(vec2u(pairs[i] << 16u, pairs[i] & 0xffff0000u))",
}


@contextlib.contextmanager
def device_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except (wgpu.GPUError, wgpu.GPUPipelineError) as error:
        raise DeviceError(f"WebGPU failed while {doing}: {error}") from error


class WebGpuDevice:
    """Also its own Memory, since WebGPU has one queue and one allocator."""

    def __init__(self, handle: Any, arch: Arch) -> None:
        info = handle.adapter.info
        self.handle, self.arch = handle, arch
        self.name: str = info["device"]
        self.driver = f"{info['backend_type']}, {info['description']}"
        self.values: Mapping[str, int] = {}
        limits = handle.limits
        # Offsets in a kernel have 31 bits, and elements at least two bytes.
        self.largest_array: int = min(
            limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**32 - 16
        )
        self._timing, self._last_timed = threading.local(), -math.inf
        self._pipeline = cache(self._compile_utility)

    def memory(self, home: str) -> "WebGpuDevice":
        return self

    def load(self, program: Program) -> "WebGpuExecutable":
        requires = program.manifest["requires"]
        missing = set(requires["features"]) - set(self.arch.features)
        # wgpu checks neither of these, and a kernel that exceeds them gives wrong numbers.
        if requires["shared_bytes"] > self.arch.shared_bytes:
            missing.add(f"{requires['shared_bytes']} bytes of workgroup memory")
        if requires["subgroup_size"] > self.arch.subgroup_size:
            missing.add(f"subgroups of {requires['subgroup_size']}")
        if missing:
            raise UnsupportedError(f"The kernel needs {', '.join(missing)}; {self.name} lacks it.")
        with device_errors("compiling a kernel"):
            return WebGpuExecutable(self, program)

    def buffer(self, nbytes: int, *, mapped: bool = False) -> Any:
        size = max(16 * math.ceil(nbytes / 16), 16)
        if size > self.largest_array:
            raise UnsupportedError(
                f"An array of {nbytes} bytes exceeds the {self.largest_array} that {self.name} "
                "can bind. Split the call along the batch or the heads."
            )
        with device_errors(f"allocating {nbytes} bytes"):
            return self.handle.create_buffer(size=size, usage=_USAGE, mapped_at_creation=mapped)

    def empty(self, shape: tuple[int, ...], dtype: str, *, mapped: bool = False) -> View:
        buffer = self.buffer(math.prod(shape) * dtypes.itemsize(dtype), mapped=mapped)
        return View(buffer, "wgsl", dtype, shape, packed_strides(shape), device=self)

    def zeros(self, shape: tuple[int, ...], dtype: str) -> View:
        """WebGPU clears new buffers."""
        return self.empty(shape, dtype)

    def upload(self, array: Array) -> View:
        view = self.empty(array.shape, array.dtype.name, mapped=True)
        packed = np.asarray(array, dtypes.numpy_dtype(view.dtype), order="C")
        content = packed.reshape(-1).view(np.uint8)
        if content.size:
            # Mappings are written in whole words.
            view.data.write_mapped(
                np.pad(content, (0, -content.size % 4)) if content.size % 4 else content
            )
        view.data.unmap()
        return view

    def download(self, view: View) -> Array:
        with device_errors("reading an array back"):
            content = self.handle.queue.read_buffer(view.data)
        return np.frombuffer(content, dtypes.numpy_dtype(view.dtype), view.size).reshape(view.shape)

    def packed_copy(self, view: View, dtype: str, *, clamp: bool) -> View:
        """Buffers are always packed, so this only ever widens 16-bit floats."""
        copy = self.empty(view.shape, dtype)
        groups = math.ceil(view.size / 512)
        grid = (min(groups, 65535), math.ceil(groups / 65535), 1)
        self.run_utility(_WIDEN.replace("WIDENED", _WIDENED[view.dtype]), [view, copy], grid)
        return copy

    def assign(self, destination: View, source: View) -> None:
        with self.commands() as encoder:
            encoder.copy_buffer_to_buffer(source.data, 0, destination.data, 0, source.data.size)

    @contextlib.contextmanager
    def commands(self) -> Iterator[Any]:
        with device_errors("running a kernel"):
            encoder = self.handle.create_command_encoder()
            yield encoder
            self.handle.queue.submit([encoder.finish()])

    def dispatch(self, encoder: Any, pipeline: Any, buffers: Mapping[int, Any], grid: Grid) -> None:
        entries = [{"binding": index, "resource": {"buffer": b}} for index, b in buffers.items()]
        layout = pipeline.get_bind_group_layout(0)
        stopwatch = getattr(self._timing, "stopwatch", None)
        compute = encoder.begin_compute_pass(timestamp_writes=stopwatch and stopwatch.next_pass())
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, self.handle.create_bind_group(layout=layout, entries=entries))
        compute.dispatch_workgroups(*grid)
        compute.end()

    def run_utility(self, source: str, views: list[View], grid: Grid = (1, 1, 1)) -> None:
        """Run the `main` of a small shader whose bindings are `views`, in order."""
        with self.commands() as encoder:
            buffers = {index: view.data for index, view in enumerate(views)}
            self.dispatch(encoder, self._pipeline(source), buffers, grid)

    def _compile_utility(self, source: str) -> Any:
        stage = {"module": self.handle.create_shader_module(code=source), "entry_point": "main"}
        return self.handle.create_compute_pipeline(layout="auto", compute=stage)

    def seconds(self, call: Callable[[], object], repeats: int) -> float:
        if "timestamp-query" not in self.handle.features:
            raise UnsupportedError(f"{self.name} has no timestamp queries to time kernels with.")
        # An idle GPU drops its clock, and takes a while under load to raise it again.
        marker, now = self.empty((1,), "int32"), time.perf_counter()
        warm_at = now + _WARM_UP_SECONDS * (now - self._last_timed > _IDLE_SECONDS)
        while time.perf_counter() < warm_at:
            for _ in range(repeats):
                call()
            self.download(marker)
        stopwatch = Stopwatch(self.handle)
        self._timing.stopwatch = stopwatch
        try:
            for _ in range(repeats):
                call()
        finally:
            self._timing.stopwatch = None
        calls = stopwatch.seconds().reshape(repeats, -1).sum(axis=1)
        self._last_timed = time.perf_counter()
        return float(np.median(calls))


class WebGpuExecutable:
    def __init__(self, device: WebGpuDevice, program: Program) -> None:
        self._device, self._manifest = device, program.manifest
        source = re.sub(r"(?m)^enable subgroups;", "", program.source)
        module = device.handle.create_shader_module(code=source)
        self._pipelines = [self._pipeline(module, launch) for launch in self._manifest["passes"]]

    def _pipeline(self, module: Any, launch: Record) -> Any:
        # An automatic layout would drop the bindings that a pass happens not to read.
        entries = [
            {
                "binding": binding["binding"],
                "visibility": wgpu.ShaderStage.COMPUTE,
                "buffer": {"type": _BUFFER_TYPES.get(binding.get("access"), "uniform")},
            }
            for binding in launch["bindings"]
        ]
        handle = self._device.handle
        groups = [handle.create_bind_group_layout(entries=entries)]
        return handle.create_compute_pipeline(
            layout=handle.create_pipeline_layout(bind_group_layouts=groups),
            compute={"module": module, "entry_point": launch["entry"]},
        )

    def launch(
        self, memory: Any, values: Mapping[str, Any], grids: list[Grid], views: Mapping[str, View]
    ) -> None:
        passes, values = self._manifest["passes"], dict(values)
        groups = {
            tuple(b["arrays"]) for launch in passes for b in launch["bindings"] if "arrays" in b
        }
        with self._device.commands() as encoder:
            buffers = {names: self._storage(encoder, names, views, values) for names in groups}
            buffers[()] = self._params(values)
            for pipeline, launch, grid in zip(self._pipelines, passes, grids, strict=True):
                if 0 not in grid:
                    bound = {
                        b["binding"]: buffers[tuple(b.get("arrays", ()))]
                        for b in launch["bindings"]
                    }
                    self._device.dispatch(encoder, pipeline, bound, grid)

    def _storage(
        self, encoder: Any, names: tuple[str, ...], views: Mapping[str, View], values: Record
    ) -> Any:
        """One binding's buffer. Arrays that share it lie end to end, at `<name>_start` words."""
        parts = [views[name].data for name in names]
        if len(parts) == 1:
            return parts[0]
        pool, start = self._device.buffer(sum(part.size for part in parts)), 0
        for name, part in zip(names, parts, strict=True):
            encoder.copy_buffer_to_buffer(part, 0, pool, start, part.size)
            values[f"{name}_start"] = start // 4
            start += part.size
        return pool

    def _params(self, values: Mapping[str, Any]) -> Any:
        layout = self._manifest["params"]
        content = bytearray(layout["bytes"])
        for field in layout["fields"]:
            struct.pack_into(
                _FORMATS[field["type"]], content, field["offset"], values[field["name"]]
            )
        return self._device.handle.create_buffer_with_data(
            data=content, usage=wgpu.BufferUsage.UNIFORM
        )
