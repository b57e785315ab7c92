"""Compiled CUDA code, loaded so that it launches in any context of its device."""

import weakref
from typing import Any

from cuda.bindings import driver

from attngen.runtime import forking
from attngen.runtime.cuda.context import checked, outside_any_graph

_SHARED_SIZE = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


class Module:
    def __init__(self, image: bytes, ordinal: int) -> None:
        """`image` is a cubin, or PTX."""
        self._ordinal = ordinal
        with outside_any_graph():
            self._library = checked(driver.cuLibraryLoadData(image, [], [], 0, [], [], 0))
        self._unloading = weakref.finalize(self, _unload, self._library)
        self._unloading.atexit = False

    def kernel(self, name: str, dynamic_shared: int = 0) -> int:
        """What cuLaunchKernel takes. A context of the device must be current."""
        with outside_any_graph():
            kernel = checked(driver.cuLibraryGetKernel(self._library, name.encode()))
            # The driver is lazy, and would otherwise load it, or fail to, at the first launch.
            checked(driver.cuKernelGetFunction(kernel))
            checked(
                driver.cuKernelSetAttribute(_SHARED_SIZE, dynamic_shared, kernel, self._ordinal)
            )
        return int(kernel)

    def keep_for_good(self) -> None:
        """A graph does not keep its kernels loaded, and nothing tells when the graph is gone."""
        self._unloading.detach()


def _unload(library: Any) -> None:
    if not forking.is_forked("cuda"):
        with outside_any_graph():
            driver.cuLibraryUnload(library)
