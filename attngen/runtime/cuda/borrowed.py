"""Keep another library's arrays alive while kernels read them, without making the caller wait."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import cupy

from attngen.runtime.cuda.context import Contexts, outside_any_graph

_runtime = cupy.cuda.runtime
_waiter = ThreadPoolExecutor(1, "attngen-borrowed-arrays")
_contexts = cache(Contexts)


def hold_until_done(arrays: list[Any]) -> None:
    """Until CuPy's stream has done its work so far. Their owner knows nothing of that stream."""
    contexts = _contexts(ordinal := arrays[0].device.id)
    with contexts.for_this_thread():
        event = _runtime.eventCreateWithFlags(
            _runtime.eventBlockingSync | _runtime.eventDisableTiming
        )
        _runtime.eventRecord(event, cupy.cuda.get_current_stream(ordinal).ptr)
    _waiter.submit(_release_after, event, contexts, arrays)


def _release_after(event: int, contexts: Contexts, arrays: list[Any]) -> None:
    with contexts.primary, outside_any_graph():
        _runtime.eventSynchronize(event)
        _runtime.eventDestroy(event)
        arrays.clear()
