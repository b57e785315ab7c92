"""WebGPU devices and their buffers, through wgpu-py."""

import contextlib
import math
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
from attngen.errors import UnsupportedError
from attngen.program import Program
from attngen.runtime.device import Grid
from attngen.runtime.stopwatch import Stopwatch
from attngen.runtime.webgpu_launch import WebGpuExecutable, bind_group, device_errors

_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
# Scratch up to this size is kept however little of it a call needs.
_SMALL_SCRATCH = 2**26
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


class WebGpuDevice:
    """Also its own Memory, since WebGPU has one queue and one allocator."""

    home = "wgsl"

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
        self.launching = threading.Lock()
        self._scratch: dict[str, Any] = {}

    def memory(self, home: str) -> "WebGpuDevice":
        return self

    def load(self, program: Program) -> WebGpuExecutable:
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

    def flaw_of(self, program: Program) -> None:
        """WebGPU's compilers report nothing."""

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

    def allocate(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, Any]:
        buffer = self.buffer(math.prod(shape) * dtypes.itemsize(dtype))
        return buffer, buffer

    def zeros(self, shape: tuple[int, ...], dtype: str) -> View:
        """WebGPU clears new buffers."""
        return self.empty(shape, dtype)

    def upload(self, array: Array) -> View:
        view = self.empty(array.shape, array.dtype.name, mapped=True)
        if array.size:
            view.data.write_mapped(_words(array, view.dtype))
        view.data.unmap()
        return view

    def write(self, view: View, array: Array) -> None:
        if array.size:
            with device_errors("writing an array"):
                self.handle.queue.write_buffer(view.data, 0, _words(array, view.dtype))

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

    def dispatch(self, encoder: Any, steps: list[tuple[Any, Any, Grid]]) -> None:
        """Each step is a pipeline, its bind group and a grid, and sees what the last one wrote."""
        stopwatch = getattr(self._timing, "stopwatch", None)
        compute = encoder.begin_compute_pass(timestamp_writes=stopwatch and stopwatch.next_pass())
        for pipeline, group, grid in steps:
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, group)
            compute.dispatch_workgroups(*grid)
        compute.end()

    def run_utility(self, source: str, views: list[View], grid: Grid = (1, 1, 1)) -> None:
        """Run the `main` of a small shader whose bindings are `views`, in order."""
        with self.commands() as encoder:
            pipeline = self._pipeline(source)
            group = bind_group(self.handle, pipeline, {i: x.data for i, x in enumerate(views)})
            self.dispatch(encoder, [(pipeline, group, grid)])

    def scratch(self, name: str, nbytes: int) -> Any:
        """Calls run in order, so all programs share one buffer of each name. Hold `launching`."""
        held = self._scratch.get(name)
        if held is None or not nbytes <= held.size <= max(8 * nbytes, _SMALL_SCRATCH):
            held = self._scratch[name] = self.buffer(nbytes)
        return held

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


def _words(array: Array, dtype: str) -> Array:
    """The bytes of `array`, padded: buffers are written in whole words."""
    content = np.asarray(array, dtypes.numpy_dtype(dtype), order="C").reshape(-1).view(np.uint8)
    return np.pad(content, (0, -content.size % 4)) if content.size % 4 else content
