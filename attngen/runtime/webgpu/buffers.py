"""Move bytes to and from WebGPU buffers, and stand in for buffers that would be too large."""

from typing import Any

import numpy as np

from attngen.base import dtypes
from attngen.base.arrays import Array
from attngen.runtime.webgpu.slices import Window

# Each transfer is staged whole in memory of the driver's.
MOST_TRANSFERRED = 2**28


class HostBuffer:
    """A host array larger than any buffer. It visits the device one window at a time."""

    def __init__(self, content: Array) -> None:
        self.content = content


class Visit:
    """The windows of one HostBuffer during a call."""

    def __init__(self, queue: Any, array: HostBuffer, buffer: Any, *, is_written: bool) -> None:
        self._queue, self._content, self._is_written = queue, array.content, is_written
        self.buffer = buffer
        self._window: Window | None = None

    def move_to(self, window: Window | None) -> None:
        """None ends the visit. Outputs are uploaded too, since a window holds others' rows."""
        if window == self._window:
            return
        if self._window and self._is_written:
            read_into(self._queue, self.buffer, self._part(self._window))
        elif self._window:
            wait_for(self._queue, self.buffer)
        if window:
            write_from(self._queue, self.buffer, self._part(window))
        self._window = window

    def _part(self, window: Window) -> Array:
        return self._content[window.offset : window.offset + window.size]


def words(array: Array, dtype: str) -> Array:
    """The bytes of `array`, padded: buffers are written in whole words."""
    content = np.asarray(array, dtypes.numpy_dtype(dtype), order="C").reshape(-1).view(np.uint8)
    return np.pad(content, (0, -content.size % 4)) if content.size % 4 else content


def write_from(queue: Any, buffer: Any, content: Array) -> None:
    for start in range(0, content.size, MOST_TRANSFERRED):
        if start:
            wait_for(queue, buffer)
        queue.write_buffer(buffer, start, content[start : start + MOST_TRANSFERRED])


def read_into(queue: Any, buffer: Any, content: Array) -> None:
    for start in range(0, content.size, MOST_TRANSFERRED):
        part = content[start : start + MOST_TRANSFERRED]
        part[:] = np.frombuffer(queue.read_buffer(buffer, start, part.size), np.uint8)


def wait_for(queue: Any, buffer: Any) -> None:
    """Lets the driver free what it has staged."""
    queue.read_buffer(buffer, 0, 4)
