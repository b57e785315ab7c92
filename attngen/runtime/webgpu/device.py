"""WebGPU devices and their buffers, through wgpu-py."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import wgpu

from attngen.base import dtypes
from attngen.base.arrays import Array, View, packed_strides
from attngen.base.errors import UnsupportedError
from attngen.program import Program
from attngen.program.arch import Arch
from attngen.runtime import forking
from attngen.runtime.device import Grid, Overrides
from attngen.runtime.webgpu import vendors
from attngen.runtime.webgpu.buffers import (
    MOST_TRANSFERRED,
    HostBuffer,
    read_into,
    words,
    write_from,
)
from attngen.runtime.webgpu.launch import WebGpuExecutable, bind_group, device_errors
from attngen.runtime.webgpu.slices import Window, padded
from attngen.runtime.webgpu.stopwatch import Stopwatch

_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
# Scratch up to this size is kept however little of it a call needs.
_SMALL_SCRATCH = 2**26
_WARM_UP_SECONDS, _IDLE_SECONDS = 0.3, 0.02

_WIDEN = """
@group(0) @binding(0) var<storage, read> pairs: array<u32>;
@group(0) @binding(1) var<storage, read_write> wide: array<vec2u>;

fn bytes(i: u32) -> vec2u {
  return (vec2u(pairs[i / 2u]) >> (vec2u(0u, 8u) + i % 2u * 16u)) % 256u;
}

fn e4m3(x: vec2u) -> vec2f {
  let halves = (x % 128u * 128u) | (x / 128u * 0x8000u) | ((x % 128u + 1u) / 128u * 0x4000u);
  return unpack2x16float(halves.x | (halves.y << 16u)) * 256.0;
}

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3u, @builtin(num_workgroups) grid: vec3u) {
  let i = id.y * grid.x * 256u + id.x;
  if (i < arrayLength(&wide)) { wide[i] = bitcast<vec2u>(WIDENED); }
}
"""
_WIDENED = {
    "float16": "unpack2x16float(pairs[i])",
    "bfloat16": "vec2u(pairs[i] << 16u, pairs[i] & 0xffff0000u)",
    "uint8": "bytes(i)",
    "int8": "(bytes(i) ^ vec2u(128u)) - 128u",
    dtypes.FLOAT8: "e4m3(bytes(i))",
}


def _abandon_driver() -> None:
    """In a forked child, releasing the parent's objects would wait for the parent's threads."""
    for kind in (wgpu.GPUObjectBase, wgpu.GPUAdapter):
        kind.__del__ = lambda _: None
    forking.skip_inherited_exit_handlers()


class WebGpuDevice:
    """Also its own Memory, since WebGPU has one queue and one allocator."""

    home = "wgsl"
    overrides: Overrides = ()

    def __init__(self, handle: Any, arch: Arch) -> None:
        info = handle.adapter.info
        self.handle, self.arch = handle, arch
        self.name: str = info["device"]
        self.driver = f"{info['backend_type']}, {info['description']}"
        self.largest_buffer: int = handle.limits["max-buffer-size"] // 16 * 16
        # Offsets in a kernel have 31 bits, and elements at least two bytes.
        binding = min(handle.limits["max-storage-buffer-binding-size"], 2**32 - 16)
        self.largest_binding: int = min(binding // 16 * 16, self.largest_buffer)
        self.values: Mapping[str, int] = {
            "max_binding_bytes": self.largest_binding,
            "max_work": vendors.most_work(info),
        }
        self._timing, self._last_timed = threading.local(), -math.inf
        self._pipeline = lru_cache(maxsize=16)(self._compile_utility)
        self.launching = threading.RLock()
        self._scratch: dict[str, Any] = {}
        forking.note_opening("wgsl", _abandon_driver)

    def memory(self, home: str) -> "WebGpuDevice | _HostCallMemory":
        forking.refuse_if_forked("wgsl")
        return _HostCallMemory(self) if home == "host" else self

    def load(self, program: Program) -> WebGpuExecutable:
        requires = program.manifest["requires"]
        lanes, matrix = requires["subgroup_size"], requires.get("matrix_size")
        missing = [name for name in requires["features"] if name not in self.arch.features]
        # wgpu checks none of these, and a kernel that exceeds them gives wrong numbers.
        if requires["shared_bytes"] > self.arch.shared_bytes:
            missing.append(f"{requires['shared_bytes']} bytes of workgroup memory")
        # Matrix kernels are laid out for one size of matrix and of subgroup.
        if matrix and matrix != self.arch.matrix_size:
            missing.append(f"subgroup matrices of {matrix} by {matrix}")
        if matrix and (kind := requires.get("matrix_type", "f16")) not in self.arch.matrix_types:
            missing.append(f"subgroup matrices of {kind}")
        if matrix and lanes != self.arch.subgroup_size:
            missing.append(f"subgroups of exactly {lanes}")
        elif lanes > self.arch.subgroup_size:
            missing.append(f"subgroups of {lanes}")
        if missing:
            raise UnsupportedError(f"The kernel needs {', '.join(missing)}; {self.name} lacks it.")
        with device_errors("compiling a kernel"):
            return WebGpuExecutable(self, program)

    def flaw_of(self, program: Program) -> None:
        """WebGPU's compilers report nothing."""

    def buffer(self, nbytes: int, *, mapped: bool = False) -> Any:
        size = padded(nbytes)
        if size > self.largest_buffer:
            raise UnsupportedError(
                f"An array of {nbytes} bytes exceeds the {self.largest_buffer} that a buffer on "
                f"{self.name} holds. Keep the call's arrays on the host, or split it."
            )
        with device_errors(f"allocating {nbytes} bytes"):
            return self.handle.create_buffer(size=size, usage=_USAGE, mapped_at_creation=mapped)

    def empty(self, shape: tuple[int, ...], dtype: str, *, mapped: bool = False) -> View:
        buffer = self.buffer(math.prod(shape) * dtypes.itemsize(dtype), mapped=mapped)
        return self.view_of(buffer, shape, dtype)

    def view_of(self, buffer: Any, shape: tuple[int, ...], dtype: str) -> View:
        return View(buffer, "wgsl", dtype, shape, packed_strides(shape), device=self)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, Any]:
        buffer = self.buffer(math.prod(shape) * dtypes.itemsize(dtype))
        return buffer, buffer

    def zeros(self, shape: tuple[int, ...], dtype: str) -> View:
        """WebGPU clears new buffers."""
        return self.empty(shape, dtype)

    def upload(self, array: Array) -> View:
        dtype = array.dtype.name
        with device_errors("writing an array"):
            if array.nbytes > self.largest_buffer:
                return self.view_of(HostBuffer(words(array, dtype)), array.shape, dtype)
            mapped = 0 < array.nbytes <= MOST_TRANSFERRED
            view = self.empty(array.shape, dtype, mapped=mapped)
            if mapped:
                view.data.write_mapped(words(array, dtype))
                view.data.unmap()
            else:
                self.write(view, array)
        return view

    def write(self, view: View, array: Array) -> None:
        with device_errors("writing an array"):
            write_from(self.handle.queue, view.data, words(array, view.dtype))

    def download(self, view: View) -> Array:
        with device_errors("reading an array back"):
            if isinstance(view.data, HostBuffer):
                content = view.data.content
            elif view.data.size <= MOST_TRANSFERRED:
                content = self.handle.queue.read_buffer(view.data)
            else:
                content = np.empty(view.data.size, np.uint8)
                read_into(self.handle.queue, view.data, content)
        return np.frombuffer(content, dtypes.numpy_dtype(view.dtype), view.size).reshape(view.shape)

    def packed_copy(self, view: View, dtype: str) -> View:
        """Buffers are always packed, so this only ever widens to 32 bits."""
        copy = self.empty(view.shape, dtype)
        source = _WIDEN.replace("WIDENED", _WIDENED[view.dtype])
        step, growth = self.largest_binding // 1024 * 1024, 4 // dtypes.itemsize(view.dtype)
        for start in range(0, copy.data.size, step):
            size = min(step, copy.data.size - start)
            groups = math.ceil(size / 2048)
            grid = (min(groups, 65535), math.ceil(groups / 65535), 1)
            windows = {0: Window(start // growth, padded(size // growth)), 1: Window(start, size)}
            self.run_utility(source, [view, copy], grid, windows)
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

    def run_utility(
        self,
        source: str,
        views: list[View],
        grid: Grid = (1, 1, 1),
        windows: Mapping[int, Window] | None = None,
    ) -> None:
        """Run the `main` of a small shader whose bindings are `views`, in order."""
        with self.commands() as encoder:
            pipeline = self._pipeline(source)
            buffers = {index: view.data for index, view in enumerate(views)}
            group = bind_group(self.handle, pipeline, buffers, windows)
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
        with device_errors("timing a kernel"):
            self._timing.stopwatch = stopwatch = Stopwatch(self.handle)
            start = time.perf_counter()
            try:
                for _ in range(repeats):
                    call()
            finally:
                self._timing.stopwatch = None
            calls = stopwatch.seconds().reshape(repeats, -1).sum(axis=1)
        self._last_timed = time.perf_counter()
        # Metal may leave every timestamp 0. Reading them waited for the calls.
        median = float(np.median(calls))
        return median if median > 0 else (self._last_timed - start) / repeats


class _HostCallMemory:
    """For a call on host arrays alone, whose results need not fit in a buffer."""

    def __init__(self, device: WebGpuDevice) -> None:
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def empty(self, shape: tuple[int, ...], dtype: str) -> View:
        device, nbytes = self._device, math.prod(shape) * dtypes.itemsize(dtype)
        if nbytes <= device.largest_buffer:
            return device.empty(shape, dtype)
        with device_errors(f"allocating {nbytes} bytes"):
            return device.view_of(HostBuffer(np.zeros(padded(nbytes), np.uint8)), shape, dtype)
