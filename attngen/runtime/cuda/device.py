"""CUDA devices, through CuPy."""

import statistics
import threading
from collections.abc import Callable, Mapping
from functools import cache

import numpy as np

from attngen.base.arrays import Array, View
from attngen.base.errors import DeviceError, UnsupportedError
from attngen.program import Program
from attngen.program.arch import cuda_arch
from attngen.runtime import forking
from attngen.runtime.cuda import nvrtc

try:
    import cupy

    from attngen.runtime.cuda.context import Context, Contexts
    from attngen.runtime.cuda.faults import FaultFlag
    from attngen.runtime.cuda.launch import CudaExecutable
    from attngen.runtime.cuda.memory import (
        CudaMemory,
        CupyMemory,
        Gpu,
        TorchMemory,
        torch_chose_a_stream,
    )
    from attngen.runtime.cuda.module import Module
    from attngen.runtime.cuda.streams import Relay
except (ImportError, OSError) as error:
    raise DeviceError(f"CUDA is not available: {error}. {nvrtc.INSTALL_HINT}") from error

_opening = threading.Lock()
_Library = type[CudaMemory] | None
_MEMORIES: dict[str, _Library] = {"torch": TorchMemory, "cupy": CupyMemory, "host": CupyMemory}


def cuda_device_count() -> int:
    try:
        return int(cupy.cuda.runtime.getDeviceCount())
    except RuntimeError as error:
        raise DeviceError(f'CUDA finds no usable GPU: {error}. Use target="wgsl".') from error


def open_cuda(ordinal: int | None) -> "CudaDevice":
    """The GPU with this ordinal, or CuPy's current one."""
    forking.refuse_if_forked("cuda")
    if ordinal is None:
        cuda_device_count()
        try:
            ordinal = cupy.cuda.runtime.getDevice()
        except RuntimeError as error:
            raise DeviceError(f"CUDA failed: {error}") from error
    with _opening:
        return _open(ordinal)


@cache
def _open(ordinal: int) -> "CudaDevice":
    nvrtc.version()
    with Context(ordinal):
        return CudaDevice(ordinal)


@cache
def _libraries(home: str) -> tuple[_Library, _Library, bool]:
    """That of the call's stream, the other if it has arrays too, and whether any are ours."""
    first, second, *_ = names = [*home.split("+"), ""]
    return _MEMORIES.get(first), _MEMORIES.get(second), "ours" in names


class CudaDevice:
    def __init__(self, ordinal: int) -> None:
        properties = cupy.cuda.runtime.getDeviceProperties(ordinal)
        version = cupy.cuda.runtime.driverGetVersion()
        self.ordinal = ordinal
        self.name: str = properties["name"].decode()
        self.driver = f"CUDA {version // 1000}.{version % 1000 // 10}"
        self.capability: int = 10 * properties["major"] + properties["minor"]
        self.arch = cuda_arch(self.capability, properties["sharedMemPerBlockOptin"])
        self._cache_bytes: int = properties["l2CacheSize"]
        if nvrtc.version()[0] > version // 1000:
            raise DeviceError(
                f"The driver is for {self.driver}, and cannot load what NVRTC "
                f"{nvrtc.version()[0]} compiles. {nvrtc.INSTALL_HINT}"
            )
        chip, contexts = nvrtc.chip_name(self.capability, []), Contexts(ordinal)
        with contexts.primary:
            self._faults = FaultFlag(ordinal, chip)
        self._gpu = Gpu(contexts, self._faults, Relay(contexts.primary))
        # One library's calls on the default stream, which no graph captures, can all share one.
        self._usual: dict[str, CudaMemory] = {}
        self.values: Mapping[str, int] = {
            "multiprocessors": properties["multiProcessorCount"],
            "fault_address": self._faults.address,
        }

    def memory(self, home: str, checks_faults: bool = True) -> CudaMemory:
        if self._faults.word.value and checks_faults:
            self._faults.check()
        context, usual = self._gpu.contexts.for_this_thread(), self._usual.get(home)
        if usual and usual.context is context and not usual.current_stream(self.ordinal):
            return usual
        kind, other, has_ours = _libraries(home)
        chosen = kind or (TorchMemory if torch_chose_a_stream(self.ordinal) else CupyMemory)
        memory = chosen(self._gpu, context, has_ours)
        if other:
            memory.share_with(other)
        elif kind and not memory.stream:
            self._usual[home] = memory
        return memory

    def write(self, view: View, array: Array) -> None:
        self.memory("ours").write(view, array)

    def download(self, view: View) -> Array:
        forking.refuse_if_forked("cuda")
        # It checks after its wait. A kernel that is still running could set the flag again.
        return self.memory("ours", checks_faults=False).download(view)

    def load(self, program: Program) -> CudaExecutable:
        forking.refuse_if_forked("cuda")
        features = program.manifest["requires"]["features"]
        if missing := set(features) - set(self.arch.features):
            raise UnsupportedError(f"The kernel needs {', '.join(missing)}; {self.name} lacks it.")
        image = nvrtc.cached_cubin(program.source, nvrtc.chip_name(self.capability, features))
        with self._gpu.contexts.for_this_thread():
            return CudaExecutable(Module(image, self.ordinal), program.manifest)

    def flaw_of(self, program: Program) -> str | None:
        chip = nvrtc.chip_name(self.capability, program.manifest["requires"]["features"])
        return nvrtc.compile_into_cache(program.source, chip).flaw

    def seconds(self, call: Callable[[], object], repeats: int) -> float:
        with self.memory("cupy").context:
            # Clearing this evicts the inputs from L2, and lets the host run ahead of the device.
            ballast = cupy.empty(max(4 * self._cache_bytes, 2**28), np.uint8)
            events = [(cupy.cuda.Event(), cupy.cuda.Event()) for _ in range(repeats)]
            for start, end in events:
                # With three, an H100 reads every fourth timing of a short kernel 1 µs too long.
                for _ in range(4):
                    ballast.data.memset_async(0, ballast.nbytes)
                start.record()
                call()
                end.record()
            events[-1][1].synchronize()
            return statistics.median(float(cupy.cuda.get_elapsed_time(*e)) for e in events) / 1e3
