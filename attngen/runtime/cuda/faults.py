"""A word of host memory in which a device's kernels report faults. Reading it waits for nothing."""

import ctypes
from functools import cached_property

import cupy
from cuda.bindings import driver

from attngen.base.errors import InputError
from attngen.program import faults
from attngen.runtime import forking
from attngen.runtime.cuda import nvrtc
from attngen.runtime.cuda.context import checked, outside_any_graph
from attngen.runtime.cuda.module import Module

_REPORT_IF = """
extern "C" __global__ void report_if(const bool* condition, volatile int* word, long long fault) {
  if (*condition) *word = fault;
}
"""


class FaultFlag:
    def __init__(self, ordinal: int, chip: str) -> None:
        self._ordinal, self._chip = ordinal, chip
        flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
        with outside_any_graph():
            host_address = int(checked(driver.cuMemHostAlloc(8, flags)))
            self.address = int(checked(driver.cuMemHostGetDevicePointer(host_address, 0)))
        self.word = ctypes.c_int32.from_address(host_address)
        self.word.value = 0
        forking.note_opening("cuda", self._abandon)

    def _abandon(self) -> None:
        """A child has no pinned memory. A word that stays set stops its calls at no extra cost."""
        self.word = ctypes.c_int32(-1)

    def check(self) -> None:
        if number := self.word.value:
            forking.refuse_if_forked("cuda")
            self.word.value = 0
            raise InputError(
                f"An earlier call on CUDA device {self._ordinal} gave wrong results: "
                f"{list(faults.FAULTS.values())[number - 1]}. Only the device could see that. "
                "Correct those values, then repeat that call and all that used its results. "
                "To find it, set CUDA_LAUNCH_BLOCKING=1: it is then the last call before this."
            )

    def set_if(self, condition_address: int, fault: str, stream: int) -> None:
        values = (condition_address, self.address, faults.number_of(fault))
        held = [ctypes.c_uint64(value) for value in values]
        arguments = (ctypes.c_void_p * len(held))(*map(ctypes.addressof, held))
        one = (1, 1, 1)
        cupy.cuda.driver.launchKernel(
            self._kernel, *one, *one, 0, stream, ctypes.addressof(arguments), 0
        )

    @cached_property
    def _kernel(self) -> int:
        module = Module(nvrtc.cached_cubin(_REPORT_IF, self._chip), self._ordinal)
        module.keep_for_good()
        return module.kernel("report_if")
