"""Time WebGPU compute passes on the device."""

from typing import Any

import numpy as np
import wgpu

from attngen.base.arrays import Array
from attngen.runtime.webgpu.dawn_link import Remote

# The most that WebGPU allows in a set. Metal lets only 32 sets live, so one is used over and over.
_QUERIES = 4096


class Stopwatch:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._queries = handle.create_query_set(type="timestamp", count=_QUERIES)
        self._used = 0
        self._ticks: list[int] = []

    def next_pass(self) -> dict[str, Any]:
        """The `timestamp_writes` for one more pass. The earlier ones must have been submitted."""
        if self._used == _QUERIES:
            self._collect()
        self._used += 2
        return {
            "query_set": self._queries,
            "beginning_of_pass_write_index": self._used - 2,
            "end_of_pass_write_index": self._used - 1,
        }

    def seconds(self) -> Array:
        """How long each pass took; 0 where a timestamp is missing. This ends its use."""
        self._collect()
        self._queries.destroy()
        starts, ends = np.array(self._ticks, np.int64).reshape(-1, 2).T
        ticks = np.where((starts != 0) & (ends > starts), ends - starts, 0)
        return ticks * _tick_nanoseconds(self._handle) / 1e9

    def _collect(self) -> None:
        if not self._used:
            return
        handle, usage = self._handle, wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
        results = handle.create_buffer(size=8 * self._used, usage=usage)
        encoder = handle.create_command_encoder()
        encoder.resolve_query_set(self._queries, 0, self._used, results, 0)
        handle.queue.submit([encoder.finish()])
        self._ticks += np.frombuffer(handle.queue.read_buffer(results), np.int64).tolist()
        self._used = 0


def _tick_nanoseconds(handle: Any) -> float:
    """Dawn converts ticks itself. wgpu's are 1 ns only on NVIDIA, and it hides their length."""
    if isinstance(handle, Remote):
        return 1
    from wgpu.backends.wgpu_native._ffi import lib  # noqa: PLC0415

    return float(lib.wgpuQueueGetTimestampPeriod(handle.queue._internal))
