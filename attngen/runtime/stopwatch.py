"""Time WebGPU compute passes on the device."""

from typing import Any

import numpy as np
import wgpu

from attngen.arrays import Array
from attngen.runtime.dawn_link import Remote


class Stopwatch:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._queries: list[Any] = []

    def next_pass(self) -> dict[str, Any]:
        """The `timestamp_writes` for one more pass."""
        self._queries.append(self._handle.create_query_set(type="timestamp", count=2))
        return {
            "query_set": self._queries[-1],
            "beginning_of_pass_write_index": 0,
            "end_of_pass_write_index": 1,
        }

    def seconds(self) -> Array:
        """How long each pass took."""
        handle, alignment = self._handle, 256
        usage = wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
        results = handle.create_buffer(size=alignment * max(len(self._queries), 1), usage=usage)
        encoder = handle.create_command_encoder()
        for index, query in enumerate(self._queries):
            encoder.resolve_query_set(query, 0, 2, results, index * alignment)
        handle.queue.submit([encoder.finish()])
        ticks = np.frombuffer(handle.queue.read_buffer(results), np.int64).reshape(
            -1, alignment // 8
        )
        return (ticks[:, 1] - ticks[:, 0]) * _tick_nanoseconds(handle) / 1e9


def _tick_nanoseconds(handle: Any) -> float:
    """Dawn converts ticks itself. wgpu's are 1 ns only on NVIDIA, and it hides their length."""
    if isinstance(handle, Remote):
        return 1
    from wgpu.backends.wgpu_native._ffi import lib  # noqa: PLC0415

    return float(lib.wgpuQueueGetTimestampPeriod(handle.queue._internal))
