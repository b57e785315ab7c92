"""CUDA arrays, allocated by the caller's own library so that they are safe on its stream."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache
from typing import Any

import cupy
import numpy as np

from attngen import dtypes
from attngen.arrays import Array, View, as_torch, cuda_tensor_view, cupy_view
from attngen.errors import DeviceError, Error

_INT32 = np.iinfo(np.int32)
# A graph writes to these on every replay. CuPy's pool, unlike torch's, would hand them out again.
_in_graphs: list[Any] = []
# For each device, stream and role of scratch: its size, and its array and address.
_kept: dict[tuple[int, int, str], tuple[int, tuple[Any, int]]] = {}
_NOTHING = (0, (None, 0))
_KEPT_BYTES, _KEPT_BLOCKS = 2**24, 24
# One handle for a different stream in each thread.
_PER_THREAD_STREAM = 2


def _is_capturing(stream: int) -> bool:
    return stream != 0 and bool(cupy.cuda.runtime.streamIsCapturing(stream))


class OnDevice:
    """Makes a GPU current for a block, and turns the driver's errors into DeviceError."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal = self._previous = ordinal

    def __enter__(self) -> None:
        try:
            self._previous = cupy.cuda.runtime.getDevice()
            # Even if it is current already: this also gives a new thread its context.
            cupy.cuda.runtime.setDevice(self._ordinal)
        except RuntimeError as error:
            raise DeviceError(f"CUDA device {self._ordinal} failed: {error}") from error

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._previous != self._ordinal:
            cupy.cuda.runtime.setDevice(self._previous)
        if isinstance(error, RuntimeError | MemoryError) and not isinstance(error, Error):
            raise DeviceError(f"CUDA device {self._ordinal} failed: {error}") from error


class CudaMemory(ABC):
    home: str
    ordinal: int
    stream: int

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, int]: ...

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str) -> View: ...

    @abstractmethod
    def upload(self, array: Array) -> View: ...

    @abstractmethod
    def _own(self, view: View) -> Any:
        """The array of `view` as this library's, with no copy."""

    @abstractmethod
    def _clamped(self, array: Any, dtype: str) -> Any:
        """Integers of type `dtype`, within the range of int32."""

    def scratch(self, wanted: list[tuple[str, int]]) -> list[tuple[Any, int]]:
        """An array and its address for each role and size. Calls on a stream share them.

        A graph may be replayed on any stream, so a call that is being captured gets its own.
        """
        stream, blocks = self.stream, []
        shares = wanted and stream != _PER_THREAD_STREAM and not _is_capturing(stream)
        for role, nbytes in wanted:
            key = (self.ordinal, stream, role)
            size, block = _kept.get(key, _NOTHING) if shares else _NOTHING
            if size < nbytes:
                block = self.allocate((nbytes,), "uint8")
            if role == "zeroed_scratch" or (role == "counters" and size < nbytes):
                cupy.cuda.runtime.memsetAsync(block[1], 0, nbytes, stream)
            if shares and size < nbytes <= _KEPT_BYTES:
                if len(_kept) >= _KEPT_BLOCKS:
                    _kept.clear()
                _kept[key] = (nbytes, block)
            blocks.append(block)
        return blocks

    def zeros(self, shape: tuple[int, ...], dtype: str) -> View:
        view = self.empty(shape, dtype)
        with OnDevice(self.ordinal):
            cupy.cuda.runtime.memsetAsync(view.address, 0, view.nbytes, self.stream)
        return view

    def packed_copy(self, view: View, dtype: str, *, clamp: bool) -> View:
        copy = self.empty(view.shape, dtype)
        with OnDevice(self.ordinal):
            source = self._own(view)
            wide = clamp and view.dtype in ("int64", "uint32", "uint64")
            copy.data[...] = self._clamped(source, view.dtype) if wide else source
        return copy

    def assign(self, destination: View, source: View) -> None:
        with OnDevice(self.ordinal):
            self._own(destination)[...] = source.data


class CupyMemory(CudaMemory):
    home = "cupy"

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.stream = cupy.cuda.get_current_stream(ordinal).ptr

    def allocate(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
        with OnDevice(self.ordinal):
            array = cupy.ndarray(shape, dtypes.numpy_dtype(dtype))
            if _is_capturing(self.stream):
                _in_graphs.append(array)
        return array, array.data.ptr

    def empty(self, shape: tuple[int, ...], dtype: str) -> View:
        return cupy_view(self.allocate(shape, dtype)[0])

    def upload(self, array: Array) -> View:
        view = self.empty(array.shape, array.dtype.name)
        with OnDevice(self.ordinal):
            view.data.set(np.asarray(array, dtypes.numpy_dtype(view.dtype), order="C"))
        return view

    def _own(self, view: View) -> Any:
        return view.data if view.home == "cupy" else cupy.from_dlpack(view.data.detach())

    def _clamped(self, array: Any, dtype: str) -> Any:
        return array.clip(_INT32.min if dtype == "int64" else 0, _INT32.max)


class TorchMemory(CudaMemory):
    home = "torch"

    def __init__(self, ordinal: int) -> None:
        self._torch = sys.modules["torch"]
        self.ordinal = ordinal
        self.stream = _torch_stream_reader()(ordinal)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> tuple[Any, int]:
        try:
            tensor = _empty_tensor(self.ordinal, dtype).new_empty(shape)
        except RuntimeError as error:
            raise DeviceError(f"CUDA device {self.ordinal} failed: {error}") from error
        return tensor, tensor.data_ptr()

    def empty(self, shape: tuple[int, ...], dtype: str) -> View:
        return cuda_tensor_view(self.allocate(shape, dtype)[0])

    def upload(self, array: Array) -> View:
        view = self.empty(array.shape, array.dtype.name)
        # A copy, since torch warns of read-only arrays and refuses negative strides.
        host = as_torch(np.array(array, dtypes.numpy_dtype(view.dtype), order="C"))
        with OnDevice(self.ordinal):
            view.data.copy_(host)
        return view

    def _own(self, view: View) -> Any:
        return view.data if view.home == "torch" else self._torch.from_dlpack(view.data)

    def _clamped(self, array: Any, dtype: str) -> Any:
        return array.long().clamp(int(_INT32.min), int(_INT32.max))


def drop_kept_scratch(ordinal: int) -> None:
    """Lets go of the scratch of torch's current stream, unless that is the default one."""
    if stream := TorchMemory(ordinal).stream:
        for key in list(_kept):
            if key[:2] == (ordinal, stream):
                _kept.pop(key, None)


def torch_chose_a_stream(ordinal: int) -> bool:
    """Whether the caller is inside `torch.cuda.stream` or a capture, which CuPy cannot see."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized() and _torch_stream_reader()(ordinal))


@cache
def _empty_tensor(ordinal: int, dtype: str) -> Any:
    """Its `new_empty` has no keywords to parse, which makes it the quickest way to allocate."""
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=getattr(torch, dtype), device=ordinal)


@cache
def _torch_stream_reader() -> Callable[[int], int]:
    """The public way builds a Stream object, which takes as long as a launch."""
    torch = sys.modules["torch"]
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return raw or (lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream)
