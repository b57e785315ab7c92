"""CUDA arrays, allocated by the caller's own library so that they are safe on its stream."""

import contextlib
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import cupy
import numpy as np

from attngen.base import dtypes
from attngen.base.arrays import Array, View, packed_strides, view_of
from attngen.base.errors import DeviceError, InputError
from attngen.runtime.cuda import streams
from attngen.runtime.cuda.context import Context, Contexts
from attngen.runtime.cuda.faults import FaultFlag
from attngen.runtime.cuda.streams import PER_THREAD_STREAM, Relay

_INT32 = np.iinfo(np.int32)
# CuPy has no 8-bit floats.
_CUPY_TYPES = {dtypes.FLOAT8: "uint8"}
# A graph writes to these on every replay. CuPy's pool, unlike torch's, would hand them out again.
_in_graphs: list[Any] = []
# For each device, stream, context and role of scratch: its size, and its array and address.
_kept: dict[tuple[int, int, int, str], tuple[int, tuple[Any, int]]] = {}
# Empty scratch is never read, so any aligned address will do.
_NOTHING = (0, (None, 256))
_KEPT_BYTES, _KEPT_BLOCKS = 2**24, 24
# Launches fill shared structures, share scratch and pass the relay, so they go one at a time.
launching = threading.RLock()


class Gpu(NamedTuple):
    """What all the calls on a device share."""

    contexts: Contexts
    faults: FaultFlag
    relay: Relay


class CudaMemory(ABC):
    """One call's. Work on its arrays goes inside `with launching, memory.context`.

    It begins with `wait_for_others`, and ends with `make_others_wait`.
    """

    home: str
    _other_stream: int | None = None

    def __init__(self, gpu: Gpu, context: Context, has_device_arrays: bool) -> None:
        self._gpu, self.context = gpu, context
        self.ordinal, self.overrides = context.ordinal, context.overrides
        self.stream = stream = self.current_stream(self.ordinal)
        self.is_capturing = stream != 0 and streams.is_capturing(stream, context)
        # DeviceArrays belong to no stream, so the calls that have one keep their order.
        self.is_shared = self._in_relay = has_device_arrays and not self.is_capturing

    @staticmethod
    @abstractmethod
    def current_stream(ordinal: int) -> int: ...

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, int]: ...

    @abstractmethod
    def view_of(self, data: Any, shape: tuple[int, ...], dtype: str) -> View: ...

    def empty(self, shape: tuple[int, ...], dtype: str) -> View:
        return self.view_of(self.allocate(shape, dtype)[0], shape, dtype)

    @abstractmethod
    def _own(self, view: View) -> Any:
        """The array of `view` as this library's, with no copy."""

    @abstractmethod
    def _saturated(self, array: Any, dtype: str) -> Any:
        """Integers of type `dtype`, within the range of int32."""

    def share_with(self, other: type["CudaMemory"]) -> None:
        """Keep in step with the stream of another library, which has arrays in this call too."""
        stream = other.current_stream(self.ordinal)
        if stream == self.stream:
            return
        if streams.is_capturing(stream, self.context) == self.is_capturing:
            self.is_shared, self._other_stream = True, stream
        # A graph cannot wait for work outside it: whoever launches the graph sees to that.
        elif not self.is_capturing:
            raise InputError(
                f"{other.home} is capturing a graph, but this call would run outside it, on the "
                f"stream of its first array, which is from {self.home}. Make the capturing stream "
                "current in both libraries, or take all the arrays from one."
            )

    def wait_for_others(self) -> bool:
        """Whether any may need to wait in turn. It has nothing to do unless `is_shared`."""
        must_hand_on = self._in_relay and self._gpu.relay.take(self.stream, self.context)
        if self._other_stream is None:
            return must_hand_on
        streams.follow(self.stream, self._other_stream)
        return True

    def make_others_wait(self) -> None:
        """They may read what this call writes, and overwrite or free what it reads."""
        if self._other_stream is not None:
            streams.follow(self._other_stream, self.stream)
        if self._in_relay:
            self._gpu.relay.hand_on(self.stream, self.context)

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """For the libraries' own operations. A graph keeps the temporaries that CuPy makes."""
        with launching, self.context, contextlib.ExitStack() as stack:
            if self.is_capturing:
                allocate = cupy.cuda.get_allocator()
                stack.enter_context(cupy.cuda.using_allocator(lambda n: _for_good(allocate(n))))
            self.wait_for_others()
            yield
            self.make_others_wait()

    def report_if(self, condition: Any, fault: str) -> None:
        """Sets the device's flag to `fault` if `condition`, a 0-d boolean array there, is true."""
        view = view_of("condition", condition)
        if self.is_capturing and view.home == "cupy":
            _for_good(condition)
        with self.computing():
            self._gpu.faults.set_if(view.address, fault, self.stream)

    def scratch(self, role: str, nbytes: int) -> tuple[Any, int]:
        """An array and its address. Calls on a stream share one for each role.

        A graph may be replayed on any stream, so a call that is being captured gets its own.
        """
        key = (self.ordinal, self.stream, self.context.key, role)
        size, block = _NOTHING if self.is_capturing else _kept.get(key, _NOTHING)
        if is_new := size < nbytes:
            block = self.allocate((nbytes,), "uint8")
            if nbytes <= _KEPT_BYTES and self.stream != PER_THREAD_STREAM and not self.is_capturing:
                if len(_kept) >= _KEPT_BLOCKS:
                    _kept.clear()
                _kept[key] = (nbytes, block)
        if (is_new and role == "counters") or (role == "zeroed_scratch" and nbytes):
            cupy.cuda.runtime.memsetAsync(block[1], 0, nbytes, self.stream)
        return block

    def zeros(self, shape: tuple[int, ...], dtype: str) -> View:
        view = self.empty(shape, dtype)
        with self.context:
            cupy.cuda.runtime.memsetAsync(view.address, 0, view.nbytes, self.stream)
        return view

    def upload(self, array: Array) -> View:
        view = self.empty(array.shape, array.dtype.name)
        self.write(view, np.asarray(array, dtypes.numpy_dtype(view.dtype), order="C"))
        return view

    def write(self, view: View, array: Array) -> None:
        self._transfer(view.address, array.ctypes.data, view.nbytes)

    def download(self, view: View) -> Array:
        array = np.empty(view.shape, dtypes.numpy_dtype(view.dtype))
        self._transfer(array.ctypes.data, view.address, view.nbytes)
        self._gpu.faults.check()
        return array

    def _transfer(self, destination: int, source: int, nbytes: int) -> None:
        if self.is_capturing:
            raise InputError(
                "A CUDA graph is being captured, and it cannot copy to or from the host. Put "
                "every array of the call on the device before the capture begins."
            )
        with launching, self.context:
            self.wait_for_others()
        runtime = cupy.cuda.runtime
        if nbytes:
            with self.context:
                runtime.memcpyAsync(destination, source, nbytes, runtime.memcpyDefault, self.stream)
                runtime.streamSynchronize(self.stream)

    def packed_copy(self, view: View, dtype: str) -> View:
        copy = self.empty(view.shape, dtype)
        with self.computing():
            source = self._own(_as_bytes(view) if view.dtype == dtype else view)
            if view.dtype == dtypes.FLOAT8 != dtype and view.home == "cupy":
                codes = np.arange(256, dtype=np.uint8).view(dtypes.numpy_dtype(view.dtype))
                indices = source.long() if self.home == "torch" else source
                source = self.upload(codes.astype(dtype)).data[indices]
            wide = dtype == "int32" and view.dtype in ("int64", "uint32", "uint64")
            target = _as_bytes(copy).data
            target[...] = self._saturated(source, view.dtype) if wide else source
        return copy

    def assign(self, destination: View, source: View) -> None:
        with self.computing():
            self._own(_as_bytes(destination))[...] = _as_bytes(source).data


class CupyMemory(CudaMemory):
    home = "cupy"

    @staticmethod
    def current_stream(ordinal: int) -> int:
        stream: int = cupy.cuda.get_current_stream(ordinal).ptr
        return stream

    def allocate(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
        with self.context:
            array = cupy.ndarray(shape, dtypes.numpy_dtype(_CUPY_TYPES.get(dtype, dtype)))
        if self.is_capturing:
            _for_good(array)
        return array, array.data.ptr

    def view_of(self, data: Any, shape: tuple[int, ...], dtype: str) -> View:
        strides = packed_strides(shape)
        return View(data, self.home, dtype, shape, strides, data.data.ptr, self.ordinal)

    def _own(self, view: View) -> Any:
        return view.data if view.home == "cupy" else cupy.from_dlpack(view.data.detach())

    def _saturated(self, array: Any, dtype: str) -> Any:
        return array.clip(_INT32.min if dtype == "int64" else 0, _INT32.max)


class TorchMemory(CudaMemory):
    home = "torch"

    @staticmethod
    def current_stream(ordinal: int) -> int:
        return _torch_stream_reader()(ordinal)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
        try:
            tensor = _empty_tensor(self.ordinal, dtype).new_empty(*shape or [()])
        except RuntimeError as error:
            raise DeviceError(f"CUDA device {self.ordinal} failed: {error}") from error
        return tensor, tensor.data_ptr()

    def view_of(self, data: Any, shape: tuple[int, ...], dtype: str) -> View:
        strides = packed_strides(shape)
        return View(data, self.home, dtype, shape, strides, data.data_ptr(), self.ordinal)

    def _own(self, view: View) -> Any:
        return view.data if view.home == "torch" else sys.modules["torch"].from_dlpack(view.data)

    def _saturated(self, array: Any, dtype: str) -> Any:
        signed = array.long()
        if dtype == "uint64":
            signed = signed.masked_fill(signed < 0, int(_INT32.max))
        return signed.clamp(int(_INT32.min), int(_INT32.max))


def _as_bytes(view: View) -> View:
    """8-bit floats are copied as bytes, which both libraries have."""
    if view.dtype != dtypes.FLOAT8 or view.home != "torch":
        return view
    return replace(view, data=view.data.view(sys.modules["torch"].uint8))


def _for_good(allocation: Any) -> Any:
    _in_graphs.append(allocation)
    return allocation


def drop_kept_scratch(ordinal: int) -> None:
    """Lets go of the scratch of torch's current stream, unless that is the default one."""
    if stream := TorchMemory.current_stream(ordinal):
        for key in list(_kept):
            if key[:2] == (ordinal, stream):
                _kept.pop(key, None)


def torch_chose_a_stream(ordinal: int) -> bool:
    """Whether the caller is inside `torch.cuda.stream` or a capture, which CuPy cannot see."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized() and _torch_stream_reader()(ordinal))


@cache
def _empty_tensor(ordinal: int, dtype: str) -> Any:
    """Its `new_empty` is the quickest way to allocate, given sizes that are not in a tuple."""
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=getattr(torch, dtype), device=ordinal)


@cache
def _torch_stream_reader() -> Callable[[int], int]:
    """The public way builds a Stream object, which takes as long as a launch."""
    torch = sys.modules["torch"]
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return raw or (lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream)
