"""The CUDA context that a call runs in: the caller's own, or else the device's primary one.

Nothing here uses cudaSetDevice, which replaces a green context, and which makes a context on
whichever device it is asked to return to.
"""

import contextlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import cupy
from cuda.bindings import driver

from attngen.base.errors import DeviceError, Error
from attngen.runtime.device import Overrides

_current_handle = cupy.cuda.driver.ctxGetCurrent
_FIRST_DRIVER_WITH_GREEN_CONTEXTS = 12040


def checked(result: tuple[Any, ...]) -> Any:
    """What a function of `cuda.bindings.driver` returns after its status."""
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"CUDA failed: {result[0].name}.")
    return result[-1]


@contextlib.contextmanager
def outside_any_graph() -> Iterator[None]:
    """For set-up that is no part of a graph, and that a capture under way would forbid."""
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(mode)


class Context:
    """Inside its block it is current, and the driver's errors become DeviceError."""

    def __init__(
        self, ordinal: int, *, to_push: Any = None, key: int = 0, overrides: Overrides = ()
    ) -> None:
        """`to_push` is None if it is current already. `key` is 0 for the primary context."""
        self.ordinal, self.key, self.overrides = ordinal, key, overrides
        self._to_push, self.is_current = to_push, to_push is None

    def __enter__(self) -> None:
        if self._to_push is not None:
            checked(driver.cuCtxPushCurrent(self._to_push))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._to_push is not None:
            driver.cuCtxPopCurrent()
        if error and isinstance(error, RuntimeError | MemoryError) and not isinstance(error, Error):
            raise DeviceError(f"CUDA device {self.ordinal} failed: {error}") from error


class Contexts:
    """Those of one device."""

    def __init__(self, ordinal: int) -> None:
        handle = checked(driver.cuDevicePrimaryCtxRetain(ordinal))
        self.ordinal, self._primary_handle = ordinal, int(handle)
        self.primary = Context(ordinal, to_push=handle)
        self._current_primary = Context(ordinal)

    def for_this_thread(self) -> Context:
        handle = _current_handle()
        if handle == self._primary_handle:
            return self._current_primary
        if not handle or int(checked(driver.cuCtxGetDevice())) != self.ordinal:
            return self.primary
        # Unlike a handle, an id is never used again.
        return _callers_context(self.ordinal, handle, int(checked(driver.cuCtxGetId(handle))))


@lru_cache(maxsize=64)
def _callers_context(ordinal: int, handle: int, unique_id: int) -> Context:
    overrides: Overrides = ()
    if checked(driver.cuDriverGetVersion()) >= _FIRST_DRIVER_WITH_GREEN_CONTEXTS:
        kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        resource = checked(driver.cuCtxGetDevResource(handle, kind))
        overrides = (("multiprocessors", resource.sm.smCount),)
    return Context(ordinal, key=1 + unique_id, overrides=overrides)
