"""Order work between CUDA streams, without making the host wait."""

import contextlib
from collections.abc import Iterator

import cupy

from attngen.runtime.cuda.context import Context

_runtime = cupy.cuda.runtime
# One handle for a different stream in each thread.
PER_THREAD_STREAM = 2


def is_capturing(stream: int, context: Context) -> bool:
    with context:
        return stream != 0 and bool(_runtime.streamIsCapturing(stream))


def follow(stream: int, leader: int) -> None:
    """What `stream` is given from now on waits for what `leader` has been given so far."""
    with _event_after(leader) as event:
        _runtime.streamWaitEvent(stream, event)


@contextlib.contextmanager
def _event_after(stream: int) -> Iterator[int]:
    event = _runtime.eventCreateWithFlags(_runtime.eventDisableTiming)
    try:
        _runtime.eventRecord(event, stream)
        yield event
    finally:
        _runtime.eventDestroy(event)


class Relay:
    """Runs calls in the order that they were made, whichever streams they are on.

    Its owner may destroy a stream or a context at any time, so a call leaves an event of the
    primary context behind. Only on the default stream can that wait until another needs it.
    """

    def __init__(self, primary: Context) -> None:
        self._primary, self._last_stream = primary, 0
        with primary:
            self._event = _runtime.eventCreateWithFlags(_runtime.eventDisableTiming)

    def take(self, stream: int, context: Context) -> bool:
        """Whether `hand_on` has anything to do."""
        if stream != self._last_stream or stream == PER_THREAD_STREAM or context.key:
            if not self._last_stream:
                with self._primary:
                    _runtime.eventRecord(self._event, 0)
            _runtime.streamWaitEvent(stream, self._event)
            return True
        return stream != 0

    def hand_on(self, stream: int, context: Context) -> None:
        if context.key:
            with _event_after(stream) as event, self._primary:
                _runtime.streamWaitEvent(0, event)
        elif stream:
            _runtime.eventRecord(self._event, stream)
        self._last_stream = 0 if context.key else stream
